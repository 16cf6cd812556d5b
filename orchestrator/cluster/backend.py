"""The interface through which the driver uses a cluster: calls go out to workers, and messages come back.

`actors.RayBackend` implements it. The tests also have a backend with plain processes, and a simulated one.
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
    #: The resources that one worker needs, as text for messages: "2 CPU and 1 GPU".
    worker_needs: str

    def now(self) -> float:
        """Return the seconds on a monotonic clock."""

    def map_tasks(
        self, function: Callable[..., Any], tasks: Sequence[tuple[Any, ...]], meanwhile: Callable[[], None]
    ) -> Iterator[Any]:
        """Call a function with each task's arguments, anywhere in the cluster. Results come as they are ready.

        `meanwhile` is called regularly during the wait, and may raise to end it.
        """

    def set_context(self, context: TrainContext) -> None:
        """Set the context that is given to the workers that start from now on."""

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
        """Export these metrics to the cluster's monitoring, which on Ray is Prometheus."""

    def capacity(self) -> int:
        """Return how many workers fit on the nodes that are not leaving, if nothing else uses their resources."""

    def leaving_nodes(self) -> set[str]:
        """Return the ids of the nodes that are draining or dead."""

    def clear_rendezvous(self, generation: int) -> None:
        """Delete the addresses through which the workers of a past generation found each other."""
