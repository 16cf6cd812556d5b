"""A worker's process groups. They are made anew for each generation, while the worker's process stays."""

import os
import socket
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

from orchestrator.embeddings.torchrec_private import NodeGroups
from orchestrator.worker import torch_private
from orchestrator.worker.protocol import RendezvousStore
from orchestrator.worker.shared_memory import group as shared_memory_group
from orchestrator.worker.shared_memory import links
from orchestrator.worker.status import WorkerStatus
from orchestrator.worker.torch_store import TorchStore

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


class StepGroups(NamedTuple):
    """The groups of a step's collectives. Each has all members, with their ranks in the default group."""

    tables: Any
    dense: Any


class ProcessGroups:
    """The default group, the groups of a step, and further groups for other traffic."""

    def __init__(self, rendezvous: RendezvousStore, status: WorkerStatus, device: torch.device, address: str) -> None:
        self._rendezvous = rendezvous
        self._status = status
        self._device = device
        #: torch keeps only the C++ half of a store alive, so the Python half is kept here.
        self._stores: list[TorchStore] = []
        self._side_groups: dict[str, Any] = {}
        self._links: links.SharedMemoryLinks | None = None
        status.on_abort(self._abort)
        # Left alone, gloo listens on whatever the host's name resolves to, and NCCL may pick a container's bridge.
        if interface := _interface_of(address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        for switch in _NCCL_WATCHDOG_SWITCHES:
            os.environ.setdefault(switch, "0")

    def join(self, generation: int | None, rank: int, workers: int) -> None:
        """Join the default group. Without a generation, that is a group of this worker alone."""
        store = self._default_store = self._new_store(generation, "train", rank)

        def create() -> Any:
            backend = "nccl" if self._device.type == "cuda" else "gloo"
            own_store = dist.HashStore() if generation is None else store
            dist.init_process_group(backend, None, _CONNECT_TIMEOUT, workers, rank, own_store)
            return dist.group.WORLD

        excepthook = sys.excepthook
        try:
            self._connect(create, range(workers))
        except BaseException:
            if not dist.is_initialized():
                torch_private.forget_failed_group()
            raise
        finally:
            sys.excepthook = excepthook  # torch wraps it once more on every call

    def join_step_groups(self) -> StepGroups:
        """Choose the fastest groups that the workers can have. They must have joined the default group."""
        workers = dist.get_world_size()
        if workers == 1:
            return StepGroups(dist.group.WORLD, dist.group.WORLD)
        if self._device.type == "cpu":
            self._status.enter("peers")
            self._links = links.connect(self._status.node)
            self._status.enter("peers")  # this raises after an abort that came too early to cut the links
            if self._links:
                shared = shared_memory_group.new_group(self._links)
                return StepGroups(shared, shared)
        # The collectives of one NCCL group cannot overlap, so the dense all-reduce gets a group of its own.
        return StepGroups(dist.group.WORLD, self._join_subgroup(range(workers)))

    def join_node_groups(self, node_size: int) -> NodeGroups:
        """All nodes must have `node_size` workers."""
        place = dist.get_rank() % node_size
        first = dist.get_rank() - place
        within_node = self._join_subgroup(range(first, first + node_size))
        return NodeGroups(within_node, self._join_subgroup(range(place, dist.get_world_size(), node_size)))

    def join_side_group(self, name: str, generation: int, rank: int, workers: int) -> Any:
        """Join a gloo group for tensors in host memory."""
        self._status.enter("peers")
        store = self._new_store(generation, name, rank)
        with store.shared_among(range(workers)):
            group = dist.ProcessGroupGloo(store, rank, workers, _CONNECT_TIMEOUT)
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
        if self._links:
            self._links.close()
            self._links = None
        self._side_groups.clear()
        self._stores.clear()

    def _join_subgroup(self, ranks: range) -> Any:
        return self._connect(
            lambda: dist.new_group(list(ranks), _CONNECT_TIMEOUT, use_local_synchronization=True), ranks
        )

    def _connect(self, create: Callable[[], Any], ranks: Sequence[int]) -> Any:
        """Create a group on the default group's store, and make all its connections."""
        self._status.enter("peers")
        store = self._default_store
        if self._device.type == "cuda":
            group = create()
            # NCCL connects at a collective's first use, and cannot be aborted meanwhile. So do that when all are here.
            with store.shared_among(ranks):
                store.set("here", b"")
            values = torch.zeros(len(ranks), device=self._device)
            dist.all_reduce(values, group=group)
            dist.all_to_all_single(torch.empty_like(values), values, group=group)
        else:
            with store.shared_among(ranks):
                group = create()
        group.set_timeout(_NO_TIMEOUT)
        torch_private.lower_gloo_thread_priority()
        return group

    def _abort(self) -> None:
        torch_private.shut_gloo_sockets(_CONNECT_TIMEOUT)
        if own_links := self._links:
            own_links.abort()
        if self._device.type == "cuda":
            torch_private.abort_nccl_groups(self._device)

    def _new_store(self, generation: int | None, name: str, rank: int) -> TorchStore:
        store = TorchStore(self._rendezvous, f"{generation}/{name}/", rank, self._status)
        self._stores.append(store)
        return store


def _interface_of(address: str) -> str | None:
    for name, bound in psutil.net_if_addrs().items():
        if any(one.family in (socket.AF_INET, socket.AF_INET6) and one.address == address for one in bound):
            return name
    return "lo" if address.startswith("127.") else None
