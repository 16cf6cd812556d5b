"""A worker's process groups. They are made anew for each generation, while the worker's process stays."""

import os
import socket
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from orchestrator.worker import torch_private
from orchestrator.worker.protocol import RendezvousStore
from orchestrator.worker.status import AbortedError, WorkerStatus

_CONNECT_TIMEOUT = timedelta(seconds=17)
#: The driver tells a slow peer from a hung one, so the collectives themselves wait without a limit.
_NO_TIMEOUT = timedelta(days=7)
#: Shardwise aborts NCCL itself. On a peer's failure, torch's watchdog would sleep for a minute and end the process.
_NCCL_WATCHDOG_SWITCHES = (
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS",
    "TORCH_NCCL_DUMP_ON_TIMEOUT",
    "TORCH_NCCL_ENABLE_MONITORING",
)


class TorchStore(dist.Store):
    """A `RendezvousStore` in the form that `torch.distributed` takes.

    Unlike `TCPStore`, it needs no port and no host that might die, asks no name server, and can be aborted.
    """

    def __init__(self, rendezvous: RendezvousStore, prefix: str, status: WorkerStatus) -> None:
        super().__init__()
        self._rendezvous = rendezvous
        self._prefix = prefix
        self._status = status
        self._seen: dict[str, bytes] = {}

    def set(self, key: str, value: str | bytes) -> None:
        self._rendezvous.post(self._prefix + key, value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._seen[self._prefix + key]

    def check(self, keys: Sequence[str]) -> bool:
        if any(self._prefix + key not in self._seen for key in keys):
            self._seen |= self._rendezvous.read(self._prefix)
        return all(self._prefix + key in self._seen for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        pause_s = 0.001
        while not self.check(keys):
            if self._status.aborted:
                raise AbortedError
            time.sleep(pause_s)
            pause_s = min(1.2 * pause_s, 0.05)


class ProcessGroups:
    """The default group, which TorchRec and the dense all-reduce use, and side groups for other traffic."""

    def __init__(self, rendezvous: RendezvousStore, status: WorkerStatus, device: torch.device, address: str) -> None:
        self._rendezvous = rendezvous
        self._status = status
        self._device = device
        #: torch keeps only the C++ half of a store alive, so the Python half is kept here.
        self._stores: list[TorchStore] = []
        self._side_groups: dict[str, Any] = {}
        status.on_abort(self._abort)
        # Left alone, gloo listens on whatever the host's name resolves to.
        if interface := _interface_of(address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        for switch in _NCCL_WATCHDOG_SWITCHES:
            os.environ.setdefault(switch, "0")

    def join(self, generation: int | None, rank: int, workers: int) -> None:
        """Join the default group. Without a generation, that is a group of this worker alone."""
        self._status.enter("peers")
        store = dist.HashStore() if generation is None else self._new_store(f"{generation}/train/")
        excepthook = sys.excepthook
        try:
            backend = "nccl" if self._device.type == "cuda" else "gloo"
            dist.init_process_group(backend, None, _CONNECT_TIMEOUT, workers, rank, store)
        except BaseException:
            torch_private.forget_failed_group()
            raise
        finally:
            sys.excepthook = excepthook  # torch wraps it once more on every call
        assert dist.group.WORLD is not None
        if self._device.type == "cuda":
            # NCCL connects at the first collective, and cannot be aborted while it does. So do that when all are here.
            store.set(f"here-{rank}", "yes")
            store.wait([f"here-{other}" for other in range(workers)])
            dist.all_reduce(torch.zeros(1, device=self._device))
        dist.group.WORLD.set_timeout(_NO_TIMEOUT)
        torch_private.lower_gloo_thread_priority()

    def join_side_group(self, name: str, generation: int, rank: int, workers: int) -> Any:
        """Join a gloo group for tensors in host memory."""
        self._status.enter("peers")
        group = dist.ProcessGroupGloo(self._new_store(f"{generation}/{name}/"), rank, workers, _CONNECT_TIMEOUT)
        group.set_timeout(_NO_TIMEOUT)
        torch_private.lower_gloo_thread_priority()
        self._side_groups[name] = group
        return group

    def close_side_group(self, name: str) -> None:
        """Call this only when every peer is known to be done with the group, or a slower one would be cut off."""
        self._side_groups.pop(name, None)

    def leave(self) -> None:
        self._abort()  # this frees any peer that still waits for this worker, and any of its own threads
        if dist.is_initialized():
            dist.destroy_process_group()
        self._side_groups.clear()
        self._stores.clear()

    def _abort(self) -> None:
        torch_private.shut_gloo_sockets(_CONNECT_TIMEOUT)
        if self._device.type == "cuda" and (group := dist.group.WORLD) is not None:
            group.abort()

    def _new_store(self, prefix: str) -> TorchStore:
        store = TorchStore(self._rendezvous, prefix, self._status)
        self._stores.append(store)
        return store


def _interface_of(address: str) -> str | None:
    for name, bound in psutil.net_if_addrs().items():
        if any(one.family in (socket.AF_INET, socket.AF_INET6) and one.address == address for one in bound):
            return name
    return "lo" if address.startswith("127.") else None
