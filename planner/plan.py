"""A sharding plan: which ranks hold which rows of each table.

| Sharding         | The rows are                                                |
|------------------|-------------------------------------------------------------|
| `table_wise`     | all on one rank                                             |
| `row_wise`       | divided among all ranks                                     |
| `table_row_wise` | divided among the ranks of one node                         |
| `replicated`     | all on every rank                                           |
| `column_wise`    | cut into the job's column blocks, which lie on several ranks |

A plan has a placement for each column block, under the block's name, so no placement is itself column-wise.
Checkpoints, resizes, replicas and exports see only ranges of rows, which they get from `Plan` and `Placement`.

A plan can describe a sharding in which the ranks of a table are consecutive, and each holds either all its rows or one
of equal blocks of them, in row order. Such a sharding needs no change in checkpoints, resizes or exports. Uneven or
interleaved shards are another matter: TorchRec, `worker/row_prefetcher.py` and `planner/move_cost.py` all find a row's
rank by dividing by `Placement.shard_rows`.

To add a sharding:

1. Name it in `Sharding` in `planner/specs.py`, and in `SPLIT_BY_ROWS` there if it divides the rows. The job's schema
   and `shardwise check` take the names from there. Describe it at `Table.sharding` in `orchestrator/job/tables.py`.
2. Give its rows in `Placement` below. If several ranks hold the same rows, `Plan.saved_by` must pick one of them to
   save them, and `PlanChange` in `planner/moves.py` one to send them. An exchange must keep the copies equal, as
   `orchestrator/embeddings/exchanges/replicated.py` does.
3. Let the planner choose it:
   - `planner/places.py`: its place, which is how the search writes it.
   - `planner/exchanges.py`: the exchanges that it can use.
   - `planner/table_cost.py`: its time and memory.
   - `Costs._spread_places_of` in `planner/cost.py`: the tables that may have it.
   - `_starting_points` in `planner/search.py`, if the search should also start from it.
4. Translate it to TorchRec's plan in `torchrec_plan` in `orchestrator/embeddings/sharding.py`.
5. Run `make docs`. `tests/test_shardings.py` trains with every name in `Sharding`, and under `make soak` resizes from
   each to every other. Test the planner's choice in `tests/test_planner.py`.
"""

import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from planner.specs import Exchange, Sharding, TableSpec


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
class Shard:
    """Some rows of one table or column block, and the ranks that hold them."""

    rows: Rows
    ranks: range

    @property
    def primary(self) -> int:
        """The one of its ranks that saves it, and that is asked for its rows."""
        return self.ranks[0]


@dataclass(frozen=True)
class Placement:
    """Where one table or column block is."""

    rows: int
    sharding: Sharding
    ranks: range
    #: For a table outside memory, the share of each shard that is cached in memory. None for a table in memory.
    cached: float | None = None
    exchange: Exchange = "pooled"

    @staticmethod
    def whole(rows: int, rank: int, exchange: Exchange = "pooled") -> "Placement":
        return Placement(rows, "table_wise", range(rank, rank + 1), exchange=exchange)

    @property
    def shard_rows(self) -> int:
        """The number of rows in each shard. The last shard may have fewer."""
        return self.rows if self.sharding == "replicated" else block_rows(self.rows, len(self.ranks))

    def rows_of(self, table: str, rank: int) -> Rows:
        start = 0 if self.sharding == "replicated" else (rank - self.ranks.start) * self.shard_rows
        return Rows(table, start, min(start + self.shard_rows, self.rows))

    def bounds(self, workers: int) -> tuple[np.ndarray, np.ndarray]:
        """`rows_of` for all ranks at once: where their rows start and stop. Both are 0 for a rank that has none."""
        places = np.arange(workers) - self.ranks.start
        starts = places * (0 if self.sharding == "replicated" else self.shard_rows)
        has_rows = (places >= 0) & (places < len(self.ranks))
        return starts * has_rows, np.minimum(starts + self.shard_rows, self.rows) * has_rows

    def ranks_with(self, rows: Rows) -> range:
        """The ranks that hold any of these rows."""
        if self.sharding == "replicated":
            return self.ranks
        return self.ranks[rows.start // self.shard_rows : (rows.stop - 1) // self.shard_rows + 1]

    def shards(self, table: str) -> list[Shard]:
        if self.sharding == "replicated":
            return [Shard(Rows(table, 0, self.rows), self.ranks)]
        return [Shard(self.rows_of(table, rank), range(rank, rank + 1)) for rank in self.ranks]


@dataclass(frozen=True)
class Plan:
    """The placement of every table or column block, for one number of workers."""

    workers: int
    tables: Mapping[str, Placement]
    #: How many steps ahead the workers learn which rows they will need from disk.
    lead_steps: int = 0

    def __reduce__(self) -> tuple[Callable[[bytes], "Plan"], tuple[bytes]]:
        """A resize sends the same plans to every worker, so their placements are pickled only once."""
        return _unpickle_plan, (self._pickled_fields,)

    @cached_property
    def _pickled_fields(self) -> bytes:
        return pickle.dumps([getattr(self, field.name) for field in fields(self)])

    @property
    def spilled(self) -> frozenset[str]:
        """The tables that are outside memory: on the local disk of CPU workers, or in the host memory of GPUs."""
        return frozenset(name for name, placement in self.tables.items() if placement.cached is not None)

    @property
    def node_size(self) -> int | None:
        """The workers on each node, if some table's sums are added up within a node before they leave it."""
        sizes = (len(placement.ranks) for placement in self.tables.values() if placement.exchange == "pooled")
        return next((size for size in sizes if 1 < size < self.workers), None)

    def shards(self, table: str) -> list[Shard]:
        """The table's shards, in row order."""
        return self.tables[table].shards(table)

    def held_by(self, rank: int) -> dict[str, Rows]:
        """The ranges that one rank holds, by table."""
        return {name: one.rows_of(name, rank) for name, one in self.tables.items() if rank in one.ranks}

    def saved_by(self, rank: int) -> dict[str, Rows]:
        """The ranges of which one rank is the primary. Over all ranks, these have every row once."""
        held = self.held_by(rank)
        return {name: rows for name, rows in held.items() if rank == 0 or self.tables[name].sharding != "replicated"}

    def sharding_of(self, table: TableSpec) -> Sharding:
        """The sharding of one of the job's tables, which follows from those of its blocks."""
        first, *others = (self.tables[block.name] for block in table.blocks)
        is_spread = any((other.sharding, other.ranks) != (first.sharding, first.ranks) for other in others)
        return "column_wise" if is_spread or table.pin == "column_wise" else first.sharding


def _unpickle_plan(pickled_fields: bytes) -> Plan:
    return Plan(*pickle.loads(pickled_fields))
