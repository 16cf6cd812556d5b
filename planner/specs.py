"""The planner's inputs: a `Workload` is the work of one step, and a `Cluster` is the workers that are to do it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from planner.hardware import Hardware
from planner.rules import RULES
from planner.units import KIB, MIB

#: TorchRec's names, except that it calls a replicated table data-parallel. `planner/plan.py` describes each.
Sharding = Literal["table_wise", "row_wise", "table_row_wise", "column_wise", "replicated"]
#: The shardings that divide a table's rows among several ranks.
SPLIT_BY_ROWS: tuple[Sharding, ...] = ("row_wise", "table_row_wise")
#: How a table's values reach the model. `pooled`: the rows' owner sends the sum of each bag.
#: `rows`: it sends each row that is asked for once, and the worker that has the sample pools them or keeps a sequence.
Exchange = Literal["pooled", "rows"]
#: A worker's default memory budget for checkpoints, as a share of the size of its tables. The budget holds the rows
#: that are copied aside while a checkpoint is written, and the undo log.
CHECKPOINT_SHARE = 0.1
#: The default number of threads that read a worker's input. One thread cannot keep a GPU busy.
INPUT_THREADS = {"cpu": 1, "cuda": 4}
#: The most that one of them fetches from the cache at once, unless a single step is larger.
_READ_AHEAD_BYTES = 64 * MIB


@dataclass(frozen=True)
class Part:
    """One array of a table, with an entry for each row: the weights, or a piece of optimizer state."""

    name: str
    width: int
    padded_width: int
    dtype: Literal["float32", "float16", "uint8"] = "float32"

    @property
    def row_bytes(self) -> int:
        return self.padded_width * {"float32": 4, "float16": 2, "uint8": 1}[self.dtype]


@dataclass(frozen=True)
class ColumnBlock:
    """One of the equal blocks of columns into which a job cuts a table."""

    table: str
    number: int = 0
    count: int = 1

    def columns(self, width: int) -> slice:
        """This block's columns in an array of the whole table that is `width` wide."""
        return slice(self.number * width // self.count, (self.number + 1) * width // self.count)


def block_name(table: str, number: int, count: int) -> str:
    """The name under which plans and checkpoints know a block. A table that is not cut keeps its own."""
    return table if count == 1 else f"{table}[{number + 1}/{count}]"


@dataclass(frozen=True)
class TableSpec:
    """One embedding table, or one column block of it, and how much a step uses it.

    Workers treat each block as a table of its own, with its own optimizer state for each row.
    """

    name: str
    rows: int
    dim: int
    #: The sparse optimizer, as a key of `rules.RULES`.
    rule: str = "rowwise_adagrad"
    #: Whether the weights are fp16. Optimizer state is fp32 either way.
    half: bool = False
    #: The sharding that the job asks for. With None, the planner chooses.
    pin: Sharding | None = None
    #: The exchange that it must use. None leaves the choice to the planner.
    exchange: Exchange | None = None
    #: Whether the model gets a vector for each of its ids, and not only for each bag.
    positional: bool = False
    weighted: bool = False
    #: The number of columns that look up this table.
    bags_per_sample: int = 1
    ids_per_sample: float = 1.0
    #: The number of distinct rows that one global batch looks up. With None, ids are assumed to be spread evenly.
    distinct_per_batch: float | None = None
    #: The table is cut into equal row ranges, and this has each range's share of all lookups. Empty means even shares.
    load: tuple[float, ...] = ()
    #: The number of distinct rows grows as this power of the number of ids. It is 1 for even ids, and less for skewed.
    growth: float = 1.0
    storage: Literal["memory", "disk", "auto"] = "memory"
    #: The share of the rows that the job wants cached if the table is spilled. With None, the planner chooses.
    cache_fraction: float | None = None
    #: The share of the rows that is cached in memory. `tiers.tiered` sets it for the tables that it spills.
    cached: float | None = None
    column_blocks: int = 1
    #: The lowest and the highest initial weight, if they are not the usual ones.
    init_range: tuple[float, float] | None = None
    #: Set if this is one of another table's `blocks`.
    part_of: ColumnBlock | None = None

    @property
    def padded_dim(self) -> int:
        """The dim, with each block's rounded up to a multiple of 4 as fbgemm requires."""
        return self.column_blocks * -(-self.dim // self.column_blocks // 4) * 4

    @cached_property
    def block(self) -> ColumnBlock:
        """Which columns of which of the job's tables this is."""
        return self.part_of or ColumnBlock(self.name)

    @property
    def blocks(self) -> tuple["TableSpec", ...]:
        count = self.column_blocks
        if count == 1:
            return (self,)
        narrow = replace(self, dim=self.dim // count, column_blocks=1)
        return tuple(
            replace(narrow, name=block_name(self.name, number, count), part_of=ColumnBlock(self.name, number, count))
            for number in range(count)
        )

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """The table's arrays: first the weights, then the optimizer state."""
        rule = RULES[self.rule]
        return (
            Part("weight", self.dim, self.padded_dim, "float16" if self.half else "float32"),
            *(Part(name, self.dim, self.padded_dim) for name in rule.per_weight),
            *(Part(name, self.column_blocks, self.column_blocks) for name in rule.per_row),
        )

    @cached_property
    def row_bytes(self) -> int:
        return sum(part.row_bytes for part in self.parts)

    @property
    def weight_bytes(self) -> int:
        return self.rows * self.parts[0].row_bytes

    @property
    def total_bytes(self) -> int:
        return self.rows * self.row_bytes

    def requested_rows(self, batch: int, workers: int) -> float:
        """The rows that all workers together ask for in the rows exchange, where each asks for a row once."""
        if self.distinct_per_batch is None:
            return -workers * self.rows * math.expm1(-batch / workers * self.ids_per_sample / self.rows)
        return min(self.distinct_per_batch * workers ** (1 - self.growth), batch * self.ids_per_sample)

    def distinct_rows(self, batch: int) -> float:
        """The number of distinct rows that a batch looks up: as measured, or else as expected of evenly spread ids."""
        if self.distinct_per_batch is not None:
            return self.distinct_per_batch
        return -self.rows * math.expm1(-batch * self.ids_per_sample / self.rows)


@dataclass(frozen=True)
class DenseSpec:
    """The dense model, which every worker has in full. `flops` and `activations` are for one sample's forward pass."""

    parameters: int = 0
    flops: float = 0.0
    activations: float = 0.0
    #: If its operations could not be traced, the error that prevented it. The figures then come from its parameters.
    untraced: str | None = None


@dataclass(frozen=True)
class Workload:
    """The work of one training step."""

    tables: tuple[TableSpec, ...]
    global_batch: int
    dense: DenseSpec = DenseSpec()
    #: The job's `train.microbatches`.
    microbatches: int | None = None
    #: The floats of one sample's sequences, padded as the model gets them.
    padded_floats: int = 0
    #: Whether fbgemm applies the optimizer on CPUs too, as it always does on GPUs.
    fused_update: bool = False
    #: The number of floats that the dense optimizer keeps for each parameter.
    dense_states: int = 2
    #: The number of dense values and labels in one sample.
    input_floats: int = 1
    #: A worker reads the samples of this many steps at once, or for cached data of as many as `steps_read_at_once`
    #: says.
    read_ahead_steps: int = 1
    is_streamed: bool = False
    #: The job's `workers.input_threads`.
    input_threads: int | None = None
    #: The size of an id in the exchange between workers, including its weight if any column has weights.
    id_bytes: int = 8
    exchange_float_bytes: int = 4
    dense_precision: Literal["fp32", "tf32", "bf16"] = "fp32"
    #: A worker's memory budget for checkpoints. With None, it is `CHECKPOINT_SHARE` of the worker's tables.
    checkpoint_bytes: int | None = None
    #: Whether every worker also holds a replica of another worker's rows.
    has_replicas: bool = False
    #: The memory that a worker needs to rank all items, in a task that finds items.
    evaluation_bytes: int = 0

    @cached_property
    def table_bytes(self) -> int:
        return sum(table.total_bytes for table in self.tables)

    @cached_property
    def chunk_bytes(self) -> int:
        """The most bytes that are in flight at once when rows are saved, loaded or moved."""
        # The tables' size stands in for a worker's memory. A table that may be spilled says less, so an eighth counts.
        size_bytes = sum(table.total_bytes // (1 if table.storage == "memory" else 8) for table in self.tables)
        return min(max(size_bytes // 64, 256 * KIB), 64 * MIB, self.table_bytes)


@dataclass(frozen=True)
class Cluster:
    """The workers, in rank order. Those of one node have neighbouring ranks."""

    hardware: Hardware
    memory_bytes: tuple[int, ...]
    #: The number of each worker's node.
    nodes: tuple[int, ...]
    #: The factor by which all work takes longer. It is above 1 when workers outnumber the cores that they run on.
    oversubscription: float = 1.0
    #: The smallest disk space that any worker has, or None if that is not known.
    disk_bytes: int | None = None
    #: The smallest share of its host's memory that any GPU worker has, or None if that is not known.
    host_memory_bytes: int | None = None

    @property
    def workers(self) -> int:
        return len(self.memory_bytes)

    @cached_property
    def ranks_by_node(self) -> tuple[range, ...]:
        starts = [rank for rank, node in enumerate(self.nodes) if rank == 0 or node != self.nodes[rank - 1]]
        assert len(starts) == len(set(self.nodes)), "ranks must be ordered by node"
        return tuple(map(range, starts, [*starts[1:], self.workers]))

    def without(self, node: int) -> "Cluster":
        """The cluster that remains when one node is lost."""
        kept = [rank for rank, own in enumerate(self.nodes) if own != node]
        memory_bytes = tuple(self.memory_bytes[rank] for rank in kept)
        return replace(self, memory_bytes=memory_bytes, nodes=tuple(self.nodes[rank] for rank in kept))

    @staticmethod
    def uniform(hardware: Hardware, workers: int, memory_bytes: int, per_node: int = 0) -> "Cluster":
        """A cluster of equal workers, with `per_node` of them on each node. By default all are on one node."""
        nodes = tuple(rank // (per_node or workers) for rank in range(workers))
        return Cluster(hardware, (memory_bytes,) * workers, nodes)


def steps_read_at_once(most_steps: int, step_bytes: float | np.ndarray) -> np.ndarray:
    """The steps whose records a worker fetches from the cache together: a power of two, unless it is `most_steps`."""
    fitting_steps = np.maximum(_READ_AHEAD_BYTES // np.maximum(step_bytes, 1), 1)
    return np.minimum(2 ** np.floor(np.log2(fitting_steps)), most_steps)
