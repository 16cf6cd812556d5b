"""Every key of a job file, with its type, default and limits. `make docs` copies the `#:` comments to the manual."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from orchestrator.job.data import Data
from orchestrator.job.optimizers import Optimizer, SparseOptimizer
from orchestrator.job.tables import Column, ColumnEntry, Table
from orchestrator.job.values import Count, Dim, Name, NonNegative, Positive, Section, Size, Whole


class Model(Section):
    #: `dlrm`, `dcn_v2`, `deepfm`, `din`, `./file.py:Class` or `package.module:Class`.
    use: Name = "dlrm"
    #: For the model's constructor.
    args: dict[str, Any] = Field(default_factory=dict)


class Precision(Section):
    #: Of the weights. Optimizer state stays fp32.
    tables: Literal["fp32", "fp16"] = "fp32"
    #: Of embeddings and their gradients between workers. `bf16` and `fp8` need GPUs.
    exchange: Literal["fp32", "fp16", "bf16", "fp8"] = "fp32"
    #: `bf16` runs the model under autocast.
    dense: Literal["fp32", "bf16"] = "fp32"


class Train(Section):
    #: Samples a step, over all workers. An epoch's last batch may be short, and is trained on.
    global_batch: Count = 512
    #: Leave that short batch out. With shuffling, other rows are left out in each epoch.
    drop_last: bool = False
    #: This or `max_steps`, whichever comes first, ends the run with a checkpoint.
    epochs: Count = 1
    #: 0 saves the initial model.
    max_steps: Whole | None = None
    #: Decides the initial weights and the order.
    seed: Whole = 0
    #: Steps between `step` events.
    log_every: Count = 50
    #: The first and the last step of a profiler trace. `--trace` sets it.
    trace_steps: tuple[Count, Count] | None = None
    #: Another run, whose model this one begins with.
    start_from: Name | None = None
    #: A kept checkpoint of that run other than the newest.
    start_from_step: Whole | None = None

    @model_validator(mode="after")
    def _step_of_a_run(self) -> Self:
        if self.start_from_step is not None and self.start_from is None:
            raise ValueError("start_from_step needs start_from, the run that it is a step of")
        if self.trace_steps and self.trace_steps[0] > self.trace_steps[1]:
            raise ValueError("trace_steps is the first step and the last, in that order")
        return self


class Workers(Section):
    #: The run starts once it has so many.
    min: Count = 1
    #: It takes up to so many; without this, `min`. `--workers` sets both.
    max: Count = 1
    #: For one worker: what it asks of Ray, and its threads.
    cpus: Positive = 1
    #: For one worker's tables, state and buffers. Otherwise 90% of its GPU, or its share of 80% of its machine.
    memory: Size | None = None
    #: For one worker's tables on disk. Otherwise its share of what is free.
    disk: Size | None = None
    #: Where they go, on each node's own disk. Otherwise `$TMPDIR` or `/var/tmp`.
    disk_dir: Name | None = None
    #: `auto` is `cuda` if the cluster has or can launch GPUs.
    device: Literal["auto", "cpu", "cuda"] = "auto"
    #: For the planner: a file from `calibrate`, or a built-in name. Otherwise the device's.
    profile: Name | None = None
    #: How long to wait with too few workers.
    wait_s: Positive = 1800
    #: After this a worker that is silent, or asleep while others wait for it, is ended.
    hang_timeout_s: Annotated[Positive, Field(ge=1)] = 25
    #: After this a worker that is busy but gets no further is ended.
    step_timeout_s: Positive = 900
    #: In a row, without a new furthest step or checkpoint.
    max_failures: Whole = 5

    @model_validator(mode="before")
    @classmethod
    def _max_follows_min(cls, value: Any) -> Any:
        return {"max": value["min"], **value} if isinstance(value, dict) and "min" in value else value

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))


class Checkpoint(Section):
    #: This or `every_s`, whichever comes first.
    every_steps: Count | None = None
    #: With neither: every 10 s, or as much less often as keeps saving to 1.5% of a worker's time.
    every_s: Positive | None = None
    #: A worker's budget for rows set aside and for its undo log. Otherwise a tenth of its tables.
    memory: Size | None = None
    #: How long the run stands still for failing storage before it gives up.
    retry_s: Positive = 60
    #: Also keep each worker's rows in another's memory, as of every so many steps.
    peer_every_steps: Count | None = None
    #: How many to keep, beside the best and one on another base.
    keep: Count = 3


class Evaluation(Section):
    #: Evaluate and save so often, and keep the best checkpoint. Otherwise only at the end.
    every_steps: Count | None = None
    #: Of the first label: what is best. Otherwise `auc`, or `rmse` for a regression.
    metric: Literal["auc", "user_auc", "logloss", "rmse", "mae"] | None = None
    #: Stop after so many evaluations in a row without a gain.
    patience: Count | None = None
    #: What counts as a gain, for `patience`.
    min_delta: NonNegative = 0
    #: Also give the mean of the AUCs within each value of this column, as `user_auc`.
    user_column: Name | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.metric or self.patience or self.min_delta) and not self.every_steps:
            raise ValueError("metric, patience and min_delta compare evaluations, so they need every_steps")
        if self.min_delta and not self.patience:
            raise ValueError("min_delta needs patience")
        if self.metric == "user_auc" and not self.user_column:
            raise ValueError("user_auc needs user_column")
        return self


class Job(Section):
    #: The files and their columns.
    data: Data = Field(default_factory=Data)
    #: The width of tables that state none.
    embedding_dim: Dim = 16
    #: The embedding tables, by name.
    tables: Annotated[dict[Name, Table], Field(min_length=1)]
    #: The part above the tables.
    model: Model = Field(default_factory=Model)
    #: How the tables and the model learn.
    optimizer: Optimizer = Field(default_factory=Optimizer)
    #: Smaller numbers.
    precision: Precision = Field(default_factory=Precision)
    #: Batches, length and seed.
    train: Train = Field(default_factory=Train)
    #: While training, and by user.
    evaluation: Evaluation = Field(default_factory=Evaluation)
    #: How many, and what each has.
    workers: Workers = Field(default_factory=Workers)
    #: When to save, and what to keep.
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    #: The rules for reading ids, and the maths of the built-in models. Left out, a new run takes the newest, and a
    #: run that resumes or starts from another keeps that run's.
    behavior_version: Literal[1, 2] = 2

    @model_validator(mode="after")
    def _columns_have_one_role(self) -> Self:
        owners: dict[str, str] = {}
        for table in self.tables:
            for column in self.columns_of(table):
                if column in owners:
                    raise ValueError(
                        f"column {column} is listed under tables.{owners[column]} and again under "
                        f"tables.{table}; a column looks up one table"
                    )
                owners[column] = table
        inputs = {*owners, *self.data.dense, *(column.weights for column in self.columns.values())}
        for label in (label.name for label in self.data.label if label.name in inputs):
            raise ValueError(f"the label {label} is also an input; remove it from the inputs")
        return self

    @model_validator(mode="after")
    def _settings_go_together(self) -> Self:
        for name, column in self.columns.items():
            if column.positional and column.max_length is None:
                raise ValueError(f"tables.{column.table}: {name} keeps its ids' positions, so it needs a max_length")
            if column.position_weights and column.pooling == "none":
                raise ValueError(f"tables.{column.table}: position_weights for {name} need pooling: sum or mean")
        _ = self._optimizers
        return self

    @model_validator(mode="after")
    def _can_evaluate(self) -> Self:
        wanted, binary = self.evaluation, not self.data.label or self.data.label[0].type == "binary"
        if (
            (wanted.every_steps or wanted.user_column)
            and self.data.train
            and not (self.data.eval or self.data.eval_fraction)
        ):
            raise ValueError("evaluation needs data.eval or data.eval_fraction")
        if wanted.metric and (wanted.metric in ("rmse", "mae")) == binary:
            raise ValueError(f"evaluation.metric: the first label has no {wanted.metric}; leave it out")
        if wanted.user_column and self.data.label and all(label.type != "binary" for label in self.data.label):
            raise ValueError("evaluation.user_column is for an AUC, and no label is binary")
        return self

    @cached_property
    def columns(self) -> dict[str, Column]:
        """The id columns, in the job file's order."""
        found = {}
        for name, table in self.tables.items():
            shared = {key: getattr(table, key) for key in ColumnEntry.model_fields if key != "name"}
            for column, entry in zip(self.columns_of(name), table.columns or (None,), strict=True):
                own = {
                    key: value
                    for key, value in (dict(entry) if entry else {}).items()
                    if key in shared and value is not None
                }
                found[column] = Column(name, **shared | own)
        return found

    @cached_property
    def _optimizers(self) -> dict[str | None, SparseOptimizer]:
        common, found = self.optimizer.sparse, dict[str | None, SparseOptimizer]()
        for name, own in [(None, common), *((name, table.optimizer) for name, table in self.tables.items())]:
            try:
                found |= {} if own is None else {name: own.over(common)}
            except ValueError as error:
                raise ValueError(f"{f'tables.{name}.optimizer' if name else 'optimizer.sparse'}: {error}") from None
        return found

    def sparse_of(self, table: str | None) -> SparseOptimizer:
        """A table's optimizer with every default filled in. For None, that of tables without their own."""
        return self._optimizers.get(table) or self._optimizers[None]

    def columns_of(self, table: str) -> tuple[str, ...]:
        return tuple(entry.name for entry in self.tables[table].columns or ()) or (table,)

    def rows_of(self, table: str) -> int:
        rows = self.tables[table].rows
        assert rows is not None, "`with_rows` comes first"
        return rows

    def with_rows(self, rows: Mapping[str, int]) -> "Job":
        """With these sizes for the tables that leave theirs out."""
        tables = {
            name: table.model_copy(update={"rows": table.rows or rows.get(name)}) for name, table in self.tables.items()
        }
        return self.model_copy(update={"tables": tables})

    def continuing(self, stored: "Job") -> "Job":
        """This job with the behavior version of a stored one, unless it states its own."""
        if "behavior_version" in self.model_fields_set:
            return self
        return self.model_copy(update={"behavior_version": stored.behavior_version})

    def dim_of(self, table: str) -> int:
        return self.tables[table].dim or self.embedding_dim

    def precision_of(self, table: str) -> str:
        return self.tables[table].precision or self.precision.tables

    @property
    def embedding_dims(self) -> dict[str, int]:
        return {name: self.dim_of(column.table) for name, column in self.columns.items()}

    @property
    def sequences(self) -> dict[str, int]:
        """The maximum length of each column that is not pooled."""
        return {name: column.features for name, column in self.columns.items() if column.pooling == "none"}


def with_stored_version(document: Any) -> Any:
    """A job as a checkpoint or an export holds it. One that records no behavior version was made under version 1."""
    return {"behavior_version": 1} | document if isinstance(document, dict) else document
