"""The collectives of workers on one node, beside gloo's, and what happens when a peer fails."""

import os
import signal
import socket
import threading
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

from orchestrator.worker.process_groups import ProcessGroups
from orchestrator.worker.protocol import Interrupts
from orchestrator.worker.shared_memory import links
from orchestrator.worker.status import WorkerStatus
from tests.support.forked import CONTEXT, FolderRendezvousStore


def joined(folder, rank, nodes, generation=0):
    status = WorkerStatus(nodes[rank])
    groups = ProcessGroups(FolderRendezvousStore(folder), status, torch.device("cpu"), "127.0.0.1")
    groups.join(generation, rank, len(nodes))
    return status, groups, groups.join_step_groups().tables


def on_ranks(function, folder, nodes):
    with ProcessPoolExecutor(len(nodes), CONTEXT) as processes:
        return list(processes.map(partial(function, folder, nodes), range(len(nodes))))


def begin_collective(kind, counts, dtype, seed, group):
    """`counts` has the rows that each rank sends to each. The values are whole, so sums have no rounding."""
    rank, size, width = dist.get_rank(), len(counts), int(counts[0, 0])
    values = partial(torch.randint, 20, dtype=dtype, generator=torch.Generator().manual_seed(seed + rank))
    options = {"group": group, "async_op": True}
    if kind == 0:
        sent, received = counts[rank].tolist(), counts[:, rank].tolist()
        output = torch.empty(sum(received), 3, dtype=dtype)
        return output, dist.all_to_all_single(output, values((sum(sent), 3)), received, sent, **options)
    if kind == 1:
        output = torch.empty(size * width, dtype=dtype)
        return output, dist.all_gather_into_tensor(output, values((width,)), **options)
    if kind == 2:
        output = torch.empty(width + 1, 2, dtype=dtype)
        return output, dist.reduce_scatter_tensor(output, values((size * (width + 1), 2)), **options)
    output = values((width,))
    return output, dist.all_reduce(output, **options)


def compare_with_gloo(folder, nodes, rank):
    """Several collectives are in flight at once, and are waited for in any order."""
    _, _, group = joined(folder, rank, nodes)
    random = np.random.default_rng(0)
    pending, compared = [], 0
    for seed in range(120):
        counts = random.integers(random.choice([1, 3, 5000]), size=(len(nodes), len(nodes)))
        arguments = random.integers(4), counts, [torch.float32, torch.int64, torch.float16][seed % 3], seed
        expected, work = begin_collective(*arguments, None)
        work.wait()
        pending.append((expected, *begin_collective(*arguments, group)))
        while len(pending) > random.integers(5):
            expected, output, work = pending.pop(random.integers(len(pending)))
            work.wait()
            work.wait()
            assert torch.equal(output, expected)
            compared += 1
    dist.barrier()
    return dist.get_backend(group), compared > 100


@pytest.mark.parametrize("nodes", ["aa", "aaa"])
def test_its_collectives_give_what_gloos_give(tmp_path, nodes):
    assert set(on_ranks(compare_with_gloo, tmp_path, nodes)) == {("shardwise_shared_memory", True)}


def backend_of(folder, nodes, rank, is_cut_off=False):
    if is_cut_off and rank == 1:
        mock.patch.object(socket.socket, "connect", side_effect=ConnectionRefusedError).start()
    _, _, group = joined(folder, rank, nodes)
    dist.all_reduce(total := torch.ones(1), group=group)
    dist.barrier()
    return dist.get_backend(group), total.item()


def test_gloo_serves_several_nodes_and_ranks_that_cannot_reach_each_other(tmp_path):
    assert on_ranks(backend_of, tmp_path / "nodes", "aab") == [("gloo", 3)] * 3
    assert on_ranks(partial(backend_of, is_cut_off=True), tmp_path / "cut off", "aaa") == [("gloo", 3)] * 3


def with_strangers(folder, nodes, rank):
    """Two other connections are queued before the peer's. One says nothing, and the other has a wrong password."""
    listen, strangers = socket.socket.listen, [links._new_socket(), links._new_socket()]

    def listen_and_intrude(listener, backlog):
        listen(listener, backlog)
        for stranger in strangers:
            stranger.connect(listener.getsockname())
        socket.send_fds(strangers[1], [bytes(16) + b"%d" % (1 - rank)], [0])

    with mock.patch.object(socket.socket, "listen", listen_and_intrude):
        return backend_of(folder, nodes, rank), [stranger.recv(1) for stranger in strangers]


def test_only_the_groups_ranks_can_connect(tmp_path):
    assert on_ranks(with_strangers, tmp_path, "aa") == [(("shardwise_shared_memory", 2), [b"", b""])] * 2


def memory_files():
    return {mapping.path: mapping.rss for mapping in psutil.Process().memory_maps() if "shardwise-ex" in mapping.path}


def use_and_leave(folder, nodes, rank):
    descriptors = []
    for generation in range(3):
        _, groups, group = joined(folder, rank, nodes, generation)
        never_waited_for = dist.all_reduce(torch.ones(10), group=group, async_op=True)
        for _ in range(50):
            dist.all_reduce(torch.ones(2**18), group=group)
        resident_bytes = sum(memory_files().values())
        dist.barrier()
        groups.leave()
        del group, groups, never_waited_for
        descriptors.append(sum("memfd:shardwise" in os.path.realpath(fd) for fd in os.scandir("/proc/self/fd")))
    return round(resident_bytes / 2**20), descriptors, memory_files()


def test_the_same_pages_serve_every_step_and_are_given_back(tmp_path):
    """Each of the two ranks' files holds two messages of 1 MiB at most."""
    assert on_ranks(use_and_leave, tmp_path, "aa") == [(4, [0, 0, 0], {})] * 2


def idle_peer(folder):
    held = joined(folder, 1, "aa")
    dist.all_reduce(torch.ones(1), group=held[2])
    threading.Event().wait()


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_wait_ends_when_the_peer_dies_or_the_driver_aborts(tmp_path, fault):
    peer = CONTEXT.Process(target=idle_peer, args=(tmp_path,), daemon=True)
    peer.start()
    status, groups, group = joined(tmp_path, 0, "aa")
    try:
        with status.running(0):
            dist.all_reduce(total := torch.ones(1), group=group)
            assert total == 2
            pending = dist.all_reduce(total, group=group, async_op=True)
            if fault == "frozen":
                os.kill(peer.pid, signal.SIGSTOP)
            end = peer.kill if fault == "killed" else partial(status.interrupt, Interrupts(abort_through=0))
            threading.Timer(0.1, end).start()
            with pytest.raises(ConnectionError, match="shared memory link to rank 1"):
                pending.wait()
            with pytest.raises(ConnectionError, match="shared memory link to rank 1"):
                dist.all_reduce(total, group=group)
    finally:
        groups.leave()
        peer.kill()
