"""What rows were before they changed, so that the survivors of a failure can go back without reading storage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from orchestrator.embeddings.gather import gather_each
from orchestrator.embeddings.storage.arena import Arena
from planner.plan import Rows

#: The memory that Python and torch add to each tensor.
_OVERHEAD_BYTES = 400


class Change(NamedTuple):
    """Rows of one table that are about to change. They count from the start of the shard."""

    table: str
    rows: Tensor
    #: Where their values lie in `parts`.
    places: Tensor
    parts: Mapping[str, Tensor]


class _Entry(NamedTuple):
    table: str
    #: These count from the start of the shard.
    rows: Tensor
    old_parts: dict[str, Tensor]


@dataclass
class _Segment:
    """The entries from one savepoint up to the next."""

    step: int
    entries: list[_Entry] = field(default_factory=list)
    bytes: int = 0


class UndoLog:
    """It reaches back to the last two savepoints, since the newer one may not be safely stored yet.

    When it runs out of memory it drops its oldest savepoint, and recovery then reads the rows from a checkpoint.
    """

    def __init__(self, held: Mapping[str, Rows], budget_bytes: int) -> None:
        self.held = held
        self.budget_bytes = budget_bytes
        self._lent_bytes = 0
        self._segments: list[_Segment] = []

    @property
    def savepoints(self) -> tuple[int, ...]:
        """The steps that it can roll back to."""
        return tuple(segment.step for segment in self._segments)

    def add_savepoint(self, step: int) -> None:
        self._segments = [*self._segments[-1:], _Segment(step)]

    def clear(self) -> None:
        self._segments.clear()

    def lend(self, size_bytes: int) -> None:
        """Give a part of the budget to a save in progress."""
        self._lent_bytes = size_bytes
        self._make_room(0)

    def end_loan(self) -> None:
        """The save's background thread calls this."""
        self._lent_bytes = 0

    def record(self, changes: Sequence[Change]) -> None:
        """Keep the present values of some rows."""
        if not self._segments:
            return
        wanted = [(part, change.places) for change in changes for part in change.parts.values()]
        size_bytes = sum(_OVERHEAD_BYTES + len(places) * part.stride(0) * part.itemsize for part, places in wanted)
        size_bytes += sum(_OVERHEAD_BYTES + change.rows.nbytes for change in changes)
        self._make_room(size_bytes)
        if self._segments:
            segment = self._segments[-1]
            copies = iter(gather_each(wanted))
            for change in changes:
                segment.entries.append(_Entry(change.table, change.rows, {name: next(copies) for name in change.parts}))
            segment.bytes += size_bytes

    def roll_back(self, step: int, arena: Arena) -> None:
        """Put the arena's rows back as they were at one of the savepoints."""
        for segment in reversed(self._segments[self.savepoints.index(step) :]):
            for entry in segment.entries:  # a row is in each segment at most once
                held = self.held[entry.table]
                rows, order = entry.rows.cpu().sort()
                old_parts = {
                    part.name: entry.old_parts[part.name].cpu()[order, : part.width].numpy()
                    for part in arena.tables[entry.table].parts
                }
                arena.put(held, held.start + rows.numpy(), old_parts)
        self.clear()

    def _make_room(self, size_bytes: int) -> None:
        available_bytes = self.budget_bytes - self._lent_bytes - size_bytes
        while self._segments and sum(segment.bytes for segment in self._segments) > available_bytes:
            del self._segments[0]
