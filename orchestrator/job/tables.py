"""The job file's `tables` section."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from orchestrator.job.optimizers import SparseOptimizer
from orchestrator.job.values import Count, Dim, Name, Named, NonNegative, Positive, Section, Whole, listed
from planner.specs import Sharding

Pooling = Literal["sum", "mean", "none"]
Length = Annotated[Count, Field(le=16_384)]


class ColumnEntry(Named):
    """An entry in a table's `columns`. The settings that it leaves out come from the table."""

    #: The data column that this entry reads, if that is not `name`. So one data column can feed several tables.
    source: Name | None = None
    #: This overrides the table's `pooling` for this column.
    pooling: Pooling | None = None
    #: This overrides the table's `max_length` for this column.
    max_length: Length | None = None
    #: This overrides the table's `weights` for this column.
    weights: Name | None = None
    #: This overrides the table's `position_weights` for this column.
    position_weights: bool | None = None
    #: This overrides the table's `separator` for this column.
    separator: Name | None = None


@dataclass(frozen=True)
class Column:
    """An id column, with its table's settings filled in."""

    table: str
    pooling: Pooling
    max_length: int | None
    weights: str | None
    position_weights: bool
    separator: str | None
    source: str | None

    @property
    def positional(self) -> bool:
        """Whether each position in the list of ids is looked up apart from the others."""
        return self.pooling == "none" or self.position_weights


class Init(Section):
    """Where a table's initial weights come from."""

    #: The Parquet data that holds ids and their vectors, as a file, a folder or a glob. `init: PATH` is short for
    #: `init: {file: PATH}`.
    file: Name | None = None
    #: The file's column of ids. It is needed only if several columns could be meant and none is named `id`.
    id_column: Name | None = None
    #: The file's column of vectors. It is needed only if several columns could be meant and none is named `vector`.
    vector_column: Name | None = None
    #: The name of the table's weight in `file`, which is then a `state_dict()` from `torch.save` or in a safetensors
    #: file, or the folder of a `torch.distributed.checkpoint`.
    tensor: Name | None = None
    #: The folder of another run to copy a table from. Use it instead of `file`.
    run: Name | None = None
    #: The name of the table in that run. By default it is this table's name.
    table: Name | None = None
    #: The step of that run's checkpoint to copy from. That run must still keep it. By default its newest checkpoint is
    #: used.
    step: Whole | None = None

    @model_validator(mode="before")
    @classmethod
    def _file_alone(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        uses_file = any(value is not None for value in (self.file, self.id_column, self.vector_column, self.tensor))
        uses_run = any(value is not None for value in (self.run, self.table, self.step))
        if (uses_file and uses_run) or (self.file is None and self.run is None):
            raise ValueError("give file (with id_column and vector_column), or run (with table and step)")
        if self.tensor and (self.id_column or self.vector_column):
            raise ValueError("a tensor has no columns to name; remove id_column and vector_column")
        return self


class Table(Section):
    #: The number of rows in the table, up to 2^31 - 1 for training. Only a table with `ids: exact` may leave it out,
    #: and then gets as many rows as its ids need.
    rows: Count | None = None
    #: The embedding dimension, which is the width of a row. By default it is the job's `embedding_dim`.
    dim: Dim | None = None
    #: The data columns whose ids are looked up in this table. A cell holds one id or a list of ids. By default the
    #: table has one column, which has the table's name.
    columns: Annotated[tuple[ColumnEntry, ...], BeforeValidator(listed), Field(min_length=1)] | None = None
    #: This says how an id is mapped to a row. `hash` hashes any integer or text to a row. `index` takes the id as the
    #: row's number, from 0 to `rows` - 1. `exact` gives each id a row of its own.
    ids: Literal["hash", "index", "exact"] = "hash"
    #: With `ids: exact`, an id gets its own row only if it occurs at least this many times in the training data. Rarer
    #: ids share one row.
    min_count: Count | None = None
    #: With `ids: exact`, a full table makes room for new ids by dropping those that it has not seen for longest.
    evict: bool = False
    #: With `ids: exact` and no `min_count`, this share of the lookups of ids that have occurred up to 10 times trains
    #: the row of unknown ids instead. By default it is 0.1 in a new run.
    unknown_rate: Annotated[NonNegative, Field(le=1)] | None = None
    #: This gives the table its initial weights from a file or from another run, as a warm start.
    init: Init | None = None
    #: The lowest and the highest of the table's random initial weights. By default they are -1/64 and 1/64.
    init_range: tuple[FiniteFloat, FiniteFloat] | None = None
    #: This says how the rows of a cell's ids are combined. `sum` and `mean` give one vector, which is zero for a cell
    #: without ids. `none` gives the model the sequence of rows.
    pooling: Pooling = "sum"
    #: The most ids to keep of a cell. A longer list keeps its last ids. It is required with `pooling: none` and with
    #: `position_weights`.
    max_length: Length | None = None
    #: A column that holds one number for each id, by which that id's row is multiplied. `mean` pooling still divides by
    #: the number of ids.
    weights: Name | None = None
    #: If true, each position in a list of ids gets a learned factor for its row. The factors start at 1, and the dense
    #: optimizer trains them.
    position_weights: bool = False
    #: If set, a text cell is split at this separator into a list of ids.
    separator: Name | None = None
    #: These optimizer settings override those of `optimizer.sparse` for this table.
    optimizer: SparseOptimizer | None = None
    #: The precision in which this table's weights are stored. By default it is `precision.tables`.
    precision: Literal["fp32", "fp16"] | None = None
    #: The average number of ids that a sample has in all of this table's columns together. Only the planner uses it. By
    #: default it is measured from the data.
    ids_per_sample: NonNegative | None = None
    #: `table_wise` puts the whole table on one worker, and `replicated` puts it on every worker. `row_wise` splits its
    #: rows over all workers, and `table_row_wise` over the workers of one node. `column_wise` puts its `column_blocks`
    #: on different workers. `auto` lets the planner choose. Rows are never split if a worker would get none.
    sharding: Literal["auto", Sharding] = "auto"
    #: The number of equal blocks that the table's columns are cut into, under any sharding. An optimizer that works on
    #: whole rows, such as `rowwise_adagrad`, then works on each block of a row by itself.
    column_blocks: Count | None = None
    #: What travels between workers. `pooled` sends each bag's sum, and `rows` sends each row that is asked for, once.
    #: `auto` lets the planner choose.
    exchange: Literal["auto", "pooled", "rows"] = "auto"
    #: `memory` keeps the table in memory, and `disk` keeps it on the workers' local disks behind a cache. `auto` lets
    #: the planner move it to disk when memory is short.
    storage: Literal["memory", "disk", "auto"] = "memory"
    #: For a table on disk, this is the share of its rows that is cached in memory. By default it is a tenth, or less if
    #: that does not fit.
    cache_fraction: Annotated[Positive, Field(le=1)] | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.ids != "exact" and self.rows is None:
            raise ValueError("rows is missing; only a table with ids: exact may leave it out")
        if self.ids != "exact" and self.min_count:
            raise ValueError("min_count needs ids: exact")
        if self.evict and (self.ids != "exact" or self.rows is None):
            raise ValueError("evict needs ids: exact, and rows to say when the table is full")
        if self.unknown_rate and (self.ids != "exact" or (self.min_count or 1) > 1):
            raise ValueError(
                "unknown_rate needs ids: exact, and no min_count, which itself trains the row of unknown ids"
            )
        if self.init_range and self.init_range[0] > self.init_range[1]:
            raise ValueError("init_range must give the lowest weight and then the highest")
        if self.init and self.init.tensor and self.ids != "index":
            raise ValueError("init.tensor has rows by their numbers, so it needs ids: index")
        if self.storage == "memory" and self.cache_fraction:
            raise ValueError("cache_fraction needs storage: disk or auto")
        if self.sharding == "column_wise" and (self.column_blocks or 1) < 2:
            raise ValueError("sharding: column_wise needs column_blocks of 2 or more, the blocks to cut each row into")
        if self.sharding == "replicated" and self.storage != "memory":
            raise ValueError("a replicated table is in every worker's memory; remove storage, or use another sharding")
        if self.sharding == "replicated" and self.exchange == "pooled":
            raise ValueError("a replicated table sends no sums; remove exchange: pooled, or use another sharding")
        return self
