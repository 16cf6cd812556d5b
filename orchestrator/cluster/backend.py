"""What the driver needs of a cluster: calls go out to workers, and messages come back.

`actors.RayBackend` implements this. The tests also have one with plain processes, and a simulated one.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from orchestrator.worker.protocol import CallError, CallResult, Interrupts, PingReply, TrainContext


@dataclass(frozen=True)
class WorkerDied:
    worker: int
    cause: str


Message = CallResult | CallError | PingReply | WorkerDied


class ClusterBackend(Protocol):
    #: What one worker asks of the cluster, in words.
    worker_needs: str

    def now(self) -> float:
        """Seconds on a steady clock."""

    def map_tasks(
        self, function: Callable[..., Any], tasks: Sequence[tuple[Any, ...]], meanwhile: Callable[[], None]
    ) -> Iterator[Any]:
        """Call a function with each task's arguments, anywhere in the cluster. Results come as they are ready."""

    def set_context(self, context: TrainContext) -> None:
        """Set what the workers that start from now on are told."""

    def start_worker(self, worker: int) -> None:
        """Start a worker as soon as the cluster has room for it."""

    def remove_worker(self, worker: int) -> None:
        """End a worker, or withdraw the request for it. Nothing more is heard from it."""

    def call(self, worker: int, call: int, method: str, arguments: tuple[Any, ...]) -> None:
        """Send a call. A worker runs its calls one at a time, in order."""

    def ping(self, worker: int, interrupts: Interrupts) -> None:
        """Send a ping. A worker answers it even during a call."""

    def receive(self, timeout_s: float) -> list[Message]:
        """Wait for replies. A call or ping to a worker whose process has ended comes back as `WorkerDied`."""

    def set_gauges(self, run: str, values: Mapping[str, float]) -> None:
        """Show these numbers to whatever monitors the cluster."""

    def capacity(self) -> int:
        """How many workers the nodes that are staying have resources for, if nothing else uses them."""

    def leaving_nodes(self) -> set[str]:
        """The nodes that are draining or dead."""

    def clear_rendezvous(self, generation: int) -> None:
        """Delete the addresses through which the workers of a past generation found each other."""
