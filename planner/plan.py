"""A sharding plan: which rank holds which range of rows of each table.

Checkpoints, resizes, replicas and exports see only the ranges, which they get from `Plan.shards` and `Plan.held_by`.
There are two sharding types, with TorchRec's names: `table_wise` and `row_wise`.

To add a sharding type:

1. Name it in `Sharding` in `planner/specs.py`, and in the `sharding` key of `Table` in `orchestrator/job/tables.py`.
2. In this file, let `Placement` describe it, and let `Plan.shards`, `Plan.held_by` and `Plan._range` give its ranges.
3. Give it a time and a memory cost in `Costs` in `planner/cost.py`. There, an array of owners holds a rank or `SPLIT`
   for each table, so the new type needs a code of its own. `disk_bytes` in `planner/tiers.py` counts its disk space.
4. Let the search choose it, in `planner/search.py`, `planner/packing.py` and `planner/exact.py`. Explain the choice in
   `planner/reasons.py`, and show it in `planner/render.py`.
5. Translate it to TorchRec's plan in `torchrec_plan` in `orchestrator/embeddings/sharding.py`.
6. Update the other code that reads `Placement.owner`: `orchestrator/embeddings/dtensors.py`,
   `orchestrator/worker/row_prefetcher.py`, and `orchestrator/telemetry/event_logger.py`, whose events
   `orchestrator/telemetry/report.html` shows.
7. Test it in `tests/test_planner.py` and `tests/test_equality.py`, and regenerate the job reference with
   `scripts/reference.py`.

These steps are enough if every row is on exactly one rank with all its columns, and a rank holds at most one range of
a table. A column-wise or data-parallel type breaks that assumption. It also needs changes to `Rows`, to
`planner/moves.py`, and to the callers of `Plan.shards` and `Plan.held_by`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from planner.specs import Exchange, Sharding


@dataclass(frozen=True, order=True)
class Rows:
    """The rows of one table from `start` up to, but not including, `stop`. An empty range is false."""

    table: str
    start: int
    stop: int

    def __len__(self) -> int:
        return max(0, self.stop - self.start)

    @property
    def numbers(self) -> np.ndarray:
        return np.arange(self.start, self.stop)

    def __and__(self, other: "Rows") -> "Rows":
        """The rows that are in both ranges."""
        stop = min(self.stop, other.stop) if self.table == other.table else 0
        return Rows(self.table, max(self.start, other.start), stop)

    def without(self, other: "Rows | None") -> list["Rows"]:
        """The parts of this range that are not in `other`."""
        if other is None or not self & other:
            return [self]
        before = Rows(self.table, self.start, other.start)
        after = Rows(self.table, other.stop, self.stop)
        return [side for side in (before, after) if side]

    def chunks(self, most: int) -> Iterator["Rows"]:
        """Cut this range into pieces of at most `most` rows."""
        for start in range(self.start, self.stop, most):
            yield Rows(self.table, start, min(start + most, self.stop))

    def within(self, outer: "Rows") -> slice:
        """Where these rows lie in an array that holds `outer`."""
        return slice(self.start - outer.start, self.stop - outer.start)


def block_rows(rows: int, workers: int) -> int:
    """The number of rows in each shard of a row-wise table. The last shard may have fewer.

    TorchRec routes ids by blocks of this size, so any other division of the rows gives wrong outputs.
    """
    return -(-rows // workers)


def can_split(rows: int, workers: int) -> bool:
    """Whether row-wise sharding would give every worker at least one row. fbgemm fails on an empty shard."""
    return block_rows(rows, workers) * (workers - 1) < rows


@dataclass(frozen=True)
class Placement:
    """Where one table is."""

    rows: int
    #: The rank that holds the whole table, or None when it is split over all ranks.
    owner: int | None
    #: For a table outside memory, the share of each shard that is cached in memory. None for a table in memory.
    cached: float | None = None
    exchange: Exchange = "pooled"

    @property
    def sharding(self) -> Sharding:
        return "row_wise" if self.owner is None else "table_wise"


@dataclass(frozen=True)
class Plan:
    """The placement of every table, for one number of workers."""

    workers: int
    tables: Mapping[str, Placement]
    #: How many steps ahead the workers learn which rows they will need from disk.
    lead_steps: int = 0

    @property
    def spilled(self) -> frozenset[str]:
        """The tables that are outside memory: on the local disk of CPU workers, or in the host memory of GPUs."""
        return frozenset(name for name, placement in self.tables.items() if placement.cached is not None)

    def shards(self, table: str) -> dict[int, Rows]:
        """The table's ranges by rank, in row order."""
        owner = self.tables[table].owner
        ranks = range(self.workers) if owner is None else [owner]
        return {rank: self._range(table, rank) for rank in ranks}

    def held_by(self, rank: int) -> dict[str, Rows]:
        """The ranges that one rank holds, by table."""
        names = [name for name, placement in self.tables.items() if placement.owner in (None, rank)]
        return {name: self._range(name, rank) for name in names}

    def _range(self, table: str, rank: int) -> Rows:
        placement = self.tables[table]
        if placement.owner is not None:
            return Rows(table, 0, placement.rows)
        block = block_rows(placement.rows, self.workers)
        return Rows(table, rank * block, min((rank + 1) * block, placement.rows))
