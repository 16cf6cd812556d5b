"""The driver's view of a group of workers: calls go out, and messages come back. Tests fake it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from orchestrator.worker.protocol import Answered, Assignment, Orders, Raised, Returned


@dataclass(frozen=True)
class Died:
    worker: int
    cause: str


Message = Returned | Raised | Answered | Died


class Group(Protocol):
    #: What one worker asks of the cluster, in words.
    worker_needs: str

    def now(self) -> float:
        """Seconds on a steady clock."""

    def share_out(
        self, function: Callable[..., Any], tasks: Sequence[tuple[Any, ...]], meanwhile: Callable[[], None]
    ) -> Iterator[Any]:
        """Call a function with each task's arguments, anywhere in the cluster. Results come as they are ready."""

    def brief(self, work: Assignment) -> None:
        """Say what the workers that are hired from now on are for."""

    def hire(self, worker: int) -> None:
        """Start a worker as soon as the cluster has room for it."""

    def dismiss(self, worker: int) -> None:
        """End a worker, or withdraw the request for it. Nothing more is heard from it."""

    def call(self, worker: int, call: int, method: str, arguments: tuple[Any, ...]) -> None:
        """A worker runs its calls one at a time, in order."""

    def ping(self, worker: int, orders: Orders) -> None:
        """Answered even during a call."""

    def receive(self, timeout_s: float) -> list[Message]: ...

    def set_gauges(self, run: str, values: Mapping[str, float]) -> None:
        """Show these numbers to whatever watches the cluster."""

    def capacity(self) -> int:
        """How many workers the nodes that are staying have resources for, if nothing else uses them."""

    def leaving_nodes(self) -> set[str]:
        """Nodes that are draining or dead."""

    def forget(self, generation: int) -> None:
        """Drop what a past generation needed to meet."""
