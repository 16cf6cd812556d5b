"""Each rank sends a tensor to every other rank of its node, through shared memory.

A rank copies what it sends into a memory file of its own, which its peers have mapped. A short message on a Unix socket
then tells each peer where its part lies. Receivers wait on those sockets, so they notice a dead peer at once. Neither
the files nor the sockets have a name in the file system, so a killed process leaves nothing behind.
"""

import itertools
import mmap
import os
import secrets
import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

#: A message has the start and the size of the receiver's part, and the number of rounds that the sender has read.
_MESSAGE = struct.Struct("qqq")
_ALIGNMENT = 64


class _MemoryFile:
    """A file in memory that only its creator writes to. It grows as needed, and only touched pages use memory."""

    def __init__(self, descriptor: int) -> None:
        self.file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115 - `close` closes it
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def grow_to(self, size: int) -> None:
        if size > len(self._bytes):
            self.file.truncate(2 * size)
            self._map()

    def part(self, start: int, size: int, dtype: torch.dtype) -> Tensor:
        if not size:
            return torch.empty(0, dtype=dtype)
        if start + size > len(self._bytes):
            self._map()
        return self._bytes[start : start + size].view(dtype)

    def close(self) -> None:
        self.file.close()
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def _map(self) -> None:
        self._bytes = torch.frombuffer(mmap.mmap(self.file.fileno(), 0), dtype=torch.uint8)


class _Peer(NamedTuple):
    outgoing: socket.socket
    incoming: socket.socket
    memory: _MemoryFile


class _Round(NamedTuple):
    """A round that this rank has begun, and has not yet read."""

    own_part: Tensor
    on_arrival: Callable[[list[Tensor]], None]


class SharedMemoryLinks:
    """All ranks must begin the same rounds in the same order. Only `abort` may be called from another thread."""

    def __init__(self, rank: int, memory: _MemoryFile, peers: dict[int, _Peer]) -> None:
        self.rank = rank
        self.size = len(peers) + 1
        self._memory = memory
        self._peers = peers
        self._unread: deque[_Round] = deque()
        self._rounds_read = 0
        self._rounds_read_by_peers = 0
        #: For each round that some peer may still read, its bytes in this rank's file.
        self._in_use: dict[int, range] = {}

    def begin_round(self, parts: Sequence[Tensor], on_arrival: Callable[[list[Tensor]], None]) -> int:
        """Send each rank its flat tensor. Returns the round's number, for `finish_round`.

        It waits only for a peer that is so many rounds behind that its socket is full, which takes hundreds.
        `on_arrival` later gets what each rank has sent to this one. Those tensors are valid only during that call.
        """
        number = self._rounds_read + len(self._unread)
        distinct = {id(parts[rank]): parts[rank] for rank in self._peers}  # an all-gather's part is written once
        sizes = [part.nbytes + -part.nbytes % _ALIGNMENT for part in distinct.values()]
        first = self._reserve(number, sum(sizes))
        starts = dict(zip(distinct, itertools.accumulate(sizes, initial=first), strict=False))
        for key, part in distinct.items():
            self._memory.part(starts[key], part.nbytes, part.dtype).copy_(part)
        for rank, peer in self._peers.items():
            try:
                message = _MESSAGE.pack(starts[id(parts[rank])], parts[rank].nbytes, self._rounds_read)
                peer.outgoing.send(message, socket.MSG_NOSIGNAL)
            except OSError:
                raise _lost(rank) from None
        self._unread.append(_Round(parts[self.rank], on_arrival))
        return number

    def finish_round(self, number: int) -> None:
        """Wait for a round, and for all earlier ones, and call their `on_arrival`."""
        while self._rounds_read <= number:
            own_part, on_arrival = self._unread[0]
            parts = [own_part] * self.size
            rounds_read = []
            for rank, peer in self._peers.items():
                message = b""
                with suppress(ConnectionError):
                    message = peer.incoming.recv(_MESSAGE.size)
                if not message:
                    raise _lost(rank)
                start, size, read = _MESSAGE.unpack(message)
                parts[rank] = peer.memory.part(start, size, own_part.dtype)
                rounds_read.append(read)
            on_arrival(parts)
            self._unread.popleft()
            self._rounds_read += 1
            self._rounds_read_by_peers = min(rounds_read)

    def abort(self) -> None:
        """From now on, make every call fail that would send or wait, and those of the peers too."""
        for peer in self._peers.values():
            for connection in (peer.outgoing, peer.incoming):
                with suppress(OSError):  # closed in the meantime
                    connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._unread.clear()
        self._memory.close()
        for peer in self._peers.values():
            for resource in peer:
                resource.close()

    def _reserve(self, number: int, size: int) -> int:
        """Returns the start of the first gap that is large enough. The same pages thus serve step after step."""
        self._in_use = {other: used for other, used in self._in_use.items() if other >= self._rounds_read_by_peers}
        start = 0
        for used in sorted(self._in_use.values(), key=lambda used: used.start):
            if start + size <= used.start:
                break
            start = max(start, used.stop)
        self._in_use[number] = range(start, start + size)
        self._memory.grow_to(start + size)
        return start


def _lost(rank: int) -> ConnectionError:
    return ConnectionError(f"The shared memory link to rank {rank} was closed.")


def connect(node: str) -> SharedMemoryLinks | None:
    """Link all ranks of the default group. This is a collective call, which returns None on all ranks or on none.

    It returns None if the ranks are on several nodes, or in containers that cannot reach each other's sockets.
    """
    rank, size = dist.get_rank(), dist.get_world_size()
    # Any process on this host can connect to the address, but only the group's ranks learn the password.
    address, password = f"\0shardwise-{secrets.token_hex(16)}", secrets.token_bytes(16)
    everyone: list[Any] = [None] * size
    with ExitStack() as on_failure, _new_socket() as listener:
        listener.bind(address)
        listener.listen(2 * size)
        dist.all_gather_object(everyone, (node, address, password))
        if any(other_node != node for other_node, _, _ in everyone):
            return None

        memory = on_failure.enter_context(closing(_MemoryFile(os.memfd_create("shardwise-exchange"))))
        outgoing = {}
        with suppress(OSError):
            for other, (_, other_address, other_password) in enumerate(everyone):
                if other != rank:
                    connection = on_failure.enter_context(_new_socket())
                    connection.connect(other_address)
                    socket.send_fds(connection, [other_password + b"%d" % rank], [memory.file.fileno()])
                    outgoing[other] = connection
        unreached = torch.tensor([size - 1 - len(outgoing)])
        dist.all_reduce(unreached)
        if unreached:
            return None

        # Every peer's connection and greeting is now queued, so nothing here has to wait.
        listener.setblocking(False)
        peers: dict[int, _Peer] = {}
        while len(peers) < size - 1:
            connection = on_failure.enter_context(listener.accept()[0])
            if greeting := _read_greeting(connection, password):
                other, descriptor = greeting
                peers[other] = _Peer(outgoing[other], connection, _MemoryFile(descriptor))
            else:
                connection.close()
        on_failure.pop_all()
    return SharedMemoryLinks(rank, memory, peers)


def _new_socket() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.setblocking(True)  # whatever default time-out the user's code has set
    return connection


def _read_greeting(connection: socket.socket, password: bytes) -> tuple[int, int] | None:
    """Returns the sender's rank and the descriptor of its memory file, or None if it does not know the password."""
    connection.setblocking(False)
    try:
        greeting, descriptors, _, _ = socket.recv_fds(connection, 64, 1)
    except OSError:
        return None
    connection.setblocking(True)
    if secrets.compare_digest(greeting[: len(password)], password):
        return int(greeting[len(password) :]), descriptors[0]
    for descriptor in descriptors:
        os.close(descriptor)
    return None
