"""The schema of a whole job file: the rules between its sections, and what follows from them.

The sections are in `data.py`, `tables.py`, `task.py`, `optimizers.py` and `sections.py`. The `#:` comment above a key
is its description for users, which `make docs` copies to the job reference and the JSON Schema.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from orchestrator.job.data import Data, Label, LabelKind
from orchestrator.job.optimizers import Optimizer, SparseOptimizer
from orchestrator.job.sections import Checkpoint, Evaluation, Model, Precision, Train, Workers
from orchestrator.job.tables import Column, ColumnEntry, Table
from orchestrator.job.task import MODELS, Task, check_task
from orchestrator.job.values import Dim, Name, Section
from planner.microbatches import usual_microbatches
from planner.specs import SPLIT_BY_ROWS, block_name

_UNKNOWN_RATE = 0.1
#: The default window of streamed data. The order of its samples depends on these, so they must not change.
_WINDOW_VALUES = 2**23
_FEWEST_WINDOW_STEPS = 4
#: The metrics by which checkpoints can be compared, apart from NDCG. The first of each kind is its default.
_METRICS: dict[LabelKind, tuple[str, ...]] = {
    "binary": ("auc", "user_auc", "logloss"),
    "soft": ("logloss", "auc", "user_auc"),
    "regression": ("rmse", "mae"),
    "multiclass": ("logloss", "accuracy"),
    "ranking": (),
}


class Job(Section):
    #: This section names the data files, and their label and dense columns.
    data: Data = Field(default_factory=Data)
    #: The embedding dimension of every table that does not set its own `dim`.
    embedding_dim: Dim = 16
    #: This section lists the embedding tables by name.
    tables: Annotated[dict[Name, Table], Field(min_length=1)]
    #: This section says what the model learns: labels, or which items to recommend.
    task: Task = Field(default_factory=Task)
    #: This section chooses the dense model, which turns embeddings and dense features into predictions.
    model: Model = Field(default_factory=Model, validate_default=True)
    #: This section sets the optimizers of the tables and of the dense model.
    optimizer: Optimizer = Field(default_factory=Optimizer)
    #: This section sets reduced precision for the tables, the exchange between workers, and the dense model.
    precision: Precision = Field(default_factory=Precision)
    #: This section sets the batch size, the length of the run and the seed.
    train: Train = Field(default_factory=Train, validate_default=True)
    #: This section sets up evaluation during training, early stopping, and the AUC per user.
    evaluation: Evaluation = Field(default_factory=Evaluation)
    #: This section sets the number of workers, their resources and their timeouts.
    workers: Workers = Field(default_factory=Workers)
    #: This section says when checkpoints are saved and how many are kept.
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    #: The version of the rules for reading ids, and of the built-in models' formulas. If it is left out, a new run
    #: takes the newest version, and a run that resumes or starts from another run keeps that run's version.
    behavior_version: Literal[1, 2] = 2

    @field_validator("task")
    @classmethod
    def _task_has_defaults(cls, task: Task, info: ValidationInfo) -> Task:
        return task.with_defaults(is_streamed="data" in info.data and info.data["data"].is_streamed)

    @field_validator("model")
    @classmethod
    def _model_follows_task(cls, model: Model, info: ValidationInfo) -> Model:
        task = info.data.get("task")
        if task is None or not task.finds_items or "use" in model.model_fields_set:
            return model
        return model.model_copy(update={"use": MODELS[task.type][0]})

    @field_validator("train")
    @classmethod
    def _has_microbatches_if_needed(cls, train: Train, info: ValidationInfo) -> Train:
        """Streams and negatives belong to microbatches."""
        data, task = info.data.get("data"), info.data.get("task")
        if train.microbatches or not ((data and data.is_streamed) or (task and task.finds_items)):
            return train
        return train.model_copy(update={"microbatches": usual_microbatches(train.global_batch)})

    @model_validator(mode="after")
    def _suits_streaming(self) -> Self:
        if not self.data.is_streamed:
            return self
        if self.train.drop_last:
            raise ValueError(
                "train.drop_last: streams may end at different steps, so it could drop many rows; remove it"
            )
        if self.data.follow and self.train.epochs > 1:
            raise ValueError("data.follow trains on each file once; remove train.epochs")
        if unsized := [name for name, table in self.tables.items() if table.rows is None]:
            raise ValueError(
                f"tables.{unsized[0]}.rows is missing: the ids of streamed data are not counted beforehand"
            )
        return self

    @model_validator(mode="after")
    def _can_use_its_columns(self) -> Self:
        if self.data.group and self.train.drop_last:
            raise ValueError("train.drop_last: with data.group, batches differ in size anyway; remove it")
        if self.data.extra_columns and ":" not in self.model.use:
            raise ValueError(
                f"data.extra_columns are for the loss of your own model, and {self.model.use} does not read them; "
                "remove them, or move them to data.dense"
            )
        return self

    @model_validator(mode="after")
    def _columns_have_one_role(self) -> Self:
        owners: dict[str, str] = {}
        for table in self.tables:
            for column in self.columns_of(table):
                if column in owners:
                    raise ValueError(
                        f"column {column} is listed under tables.{owners[column]} and again under "
                        f"tables.{table}; to look it up in both, give one entry another name, with source: {column}"
                    )
                owners[column] = table
        inputs = {*self.data.dense, *(column.weights for column in self.columns.values())}
        inputs |= {column.source or name for name, column in self.columns.items()}
        for label in self.data.label:
            if label.name in inputs:
                raise ValueError(f"the label {label.name} is also an input; remove it from the inputs")
        return self

    @model_validator(mode="after")
    def _settings_go_together(self) -> Self:
        for name, column in self.columns.items():
            if column.positional and column.max_length is None:
                raise ValueError(
                    f"tables.{column.table}: {name} has pooling: none or position_weights, so it needs a max_length"
                )
            if column.position_weights and column.pooling == "none":
                raise ValueError(f"tables.{column.table}: position_weights for {name} need pooling: sum or mean")
            if column.positional and self.tables[column.table].exchange == "pooled":
                raise ValueError(f"tables.{column.table}: {name} keeps its ids' positions, so it needs exchange: rows")
        for name, table in self.tables.items():
            if self.train.microbatches and table.sharding in SPLIT_BY_ROWS and table.exchange == "pooled":
                raise ValueError(
                    f"tables.{name}: a row-wise table's pooled sums depend on the number of workers, which "
                    "train.microbatches rules out; use exchange: rows or sharding: table_wise"
                )
        _ = self._optimizers  # resolving the optimizers also checks them
        return self

    @model_validator(mode="after")
    def _suits_the_model(self) -> Self:
        check_task(self)
        if self.model.weights and not self.model.torchrec:
            raise ValueError("model.weights is for a TorchRec model; use train.start_from, or a table's init")
        if ":" not in self.model.use and (self.model.torchrec or self.model.returns != "logits"):
            raise ValueError("model.torchrec and model.returns are for a model of your own; remove them")
        if self.model.returns == "probabilities" and any(label.type != "binary" for label in self.data.label):
            raise ValueError("model.returns: probabilities needs binary labels; have the model return logits")
        return self

    @model_validator(mode="after")
    def _column_blocks_are_possible(self) -> Self:
        for name in self.tables:
            dim = self.dim_of(name)
            count = self.column_blocks_of(name)
            if dim % count:
                divisors = ", ".join(str(number) for number in range(1, min(dim, 64) + 1) if dim % number == 0)
                raise ValueError(
                    f"tables.{name}: column_blocks ({count}) must divide the dim ({dim}); use one of {divisors}"
                )
            for number in range(count):
                if (taken := block_name(name, number, count)) != name and taken in self.tables:
                    raise ValueError(f"tables.{taken} has the name of one of {name}'s column blocks; rename it")
        return self

    @model_validator(mode="after")
    def _can_evaluate(self) -> Self:
        evaluation = self.evaluation
        labels = self.data.label
        has_eval_data = self.data.eval or self.data.eval_fraction or self.task.holdout
        needs_eval_data = evaluation.every_steps or (evaluation.user_column and not self.data.follow)
        if needs_eval_data and self.data.train and not has_eval_data:
            holdout = ", or task.holdout" * (self.task.type == "next_item")
            raise ValueError(f"evaluation needs data.eval or data.eval_fraction{holdout}")
        if self.task.holdout and self.data.follow:
            raise ValueError("task.holdout: data.follow scores each file before it trains on it; remove holdout")
        if self.task.finds_items and evaluation.metric and evaluation.metric not in self.comparable_metrics:
            raise ValueError(
                f"evaluation.metric: use one of {', '.join(self.comparable_metrics)}, or add to evaluation.k"
            )
        is_built_in = evaluation.metric in self.comparable_metrics
        if evaluation.mode and (is_built_in or ":" not in self.model.use):
            raise ValueError("evaluation.mode is for a metric of your own, from your model's batch_metrics; remove it")
        if evaluation.metric and not is_built_in and not evaluation.mode:
            needs = " (NDCG needs data.group, and its K in evaluation.k)" * evaluation.metric.startswith("ndcg")
            own = "; for a metric of your own, set evaluation.mode" * (":" in self.model.use)
            raise ValueError(
                f"evaluation.metric: the first label has no {evaluation.metric}{needs}; "
                f"use one of {', '.join(self.comparable_metrics)}, or leave it out{own}"
            )
        if evaluation.user_column and labels and all(label.kind not in ("binary", "soft") for label in labels):
            raise ValueError("evaluation.user_column is for the AUC per user, which needs a binary label without loss")
        if evaluation.k is not None and labels and not any(map(self.has_ndcg, labels)):
            raise ValueError("evaluation.k is for NDCG, which needs data.group and a label that is not multiclass")
        return self

    def has_ndcg(self, label: Label) -> bool:
        return self.data.group is not None and label.kind != "multiclass"

    @property
    def comparable_metrics(self) -> tuple[str, ...]:
        """The values that `evaluation.metric` may have. The first is its default."""
        if self.task.finds_items:
            return tuple(f"{name}@{k}" for name in ("ndcg", "recall") for k in self.evaluation.cutoffs)
        first = self.data.label[0] if self.data.label else Label(name="label")
        ndcg = ("ndcg", *(f"ndcg@{k}" for k in self.evaluation.cutoffs)) if self.has_ndcg(first) else ()
        return (*_METRICS[first.kind], *ndcg)

    @cached_property
    def columns(self) -> dict[str, Column]:
        """The id columns, in the job file's order."""
        keys = [key for key in ColumnEntry.model_fields if key != "name"]
        columns = {}
        for table_name, table in self.tables.items():
            inherited: dict[str, Any] = {key: getattr(table, key, None) for key in keys}
            if table.columns is None:
                columns[table_name] = Column(table_name, **inherited)
                continue
            for entry in table.columns:
                own = {key: value for key, value in entry if key in keys and value is not None}
                columns[entry.name] = Column(table_name, **(inherited | own))
        return columns

    @cached_property
    def _optimizers(self) -> dict[str | None, SparseOptimizer]:
        """The resolved optimizer of each table that has its own. Under None is the one for all other tables."""
        common = self.optimizer.sparse
        written: dict[str | None, SparseOptimizer] = {None: common}
        for table_name, table in self.tables.items():
            if table.optimizer is not None:
                written[table_name] = table.optimizer
        resolved = {}
        for name, optimizer in written.items():
            try:
                resolved[name] = optimizer.resolved(common)
            except ValueError as error:
                key = f"tables.{name}.optimizer" if name else "optimizer.sparse"
                raise ValueError(f"{key}: {error}") from None
        return resolved

    def sparse_of(self, table: str | None) -> SparseOptimizer:
        """A table's optimizer with every default filled in. With None, the optimizer that tables inherit."""
        return self._optimizers.get(table) or self._optimizers[None]

    def columns_of(self, table: str) -> tuple[str, ...]:
        return tuple(entry.name for entry in self.tables[table].columns or ()) or (table,)

    def rows_of(self, table: str) -> int:
        rows = self.tables[table].rows
        assert rows is not None, "a table without `rows` must first get them from `with_rows`"
        return rows

    def with_rows(self, rows: Mapping[str, int]) -> "Job":
        """A copy of this job in which each table that leaves out `rows` gets the number given here."""
        tables = {
            name: table.model_copy(update={"rows": table.rows or rows.get(name)}) for name, table in self.tables.items()
        }
        return self.model_copy(update={"tables": tables})

    def with_dense_widths(self, widths: Mapping[str, int]) -> "Job":
        """A copy of this job with these widths for the dense columns that `data.dense_widths` leaves out."""
        known = {**widths, **self.data.dense_widths}
        own = {name: known[name] for name in self.data.dense if name in known}
        return self.model_copy(update={"data": self.data.model_copy(update={"dense_widths": own})})

    def with_behavior_version_of(self, stored: "Job") -> "Job":
        """This job as it continues from `stored`: it takes that job's behavior version, unless it states its own."""
        if "behavior_version" in self.model_fields_set:
            return self
        return self.model_copy(update={"behavior_version": stored.behavior_version})

    def with_unknown_rates(self, resumed: "Job | None") -> "Job":
        """This job with each `unknown_rate` that it leaves out: the resumed run's, or else the default."""
        tables = dict(self.tables)
        for name, table in self.tables.items():
            if table.unknown_rate is not None or table.ids != "exact" or (table.min_count or 1) > 1:
                continue
            rate: float | None = None if self.sparse_of(name).rule == "none" else _UNKNOWN_RATE
            if self.task.finds_items and name == self.item_table:  # a target that counts as unknown teaches nothing
                rate = None
            if resumed:
                rate = resumed.tables.get(name, table).unknown_rate
            tables[name] = table.model_copy(update={"unknown_rate": rate})
        return self.model_copy(update={"tables": tables})

    def dim_of(self, table: str) -> int:
        return self.tables[table].dim or self.embedding_dim

    def column_blocks_of(self, table: str) -> int:
        return self.tables[table].column_blocks or 1

    def precision_of(self, table: str) -> str:
        return self.tables[table].precision or self.precision.tables

    @property
    def window_steps(self) -> int:
        """The number of steps whose samples are shuffled together when the data is streamed."""
        batch = self.train.global_batch
        if self.data.shuffle_window:
            return -(-self.data.shuffle_window // batch)
        ids = sum(column.max_length or 1 for column in self.columns.values())
        numbers = self.data.dense_values + len(self.data.extra_columns) + 1
        return max(_WINDOW_VALUES // (batch * (ids + numbers)), _FEWEST_WINDOW_STEPS)

    @property
    def embedding_dims(self) -> dict[str, int]:
        """The embedding dimension of each id column."""
        return {name: self.dim_of(column.table) for name, column in self.columns.items()}

    @property
    def sequences(self) -> dict[str, int]:
        """The maximum length of each column that is not pooled."""
        return {name: column.max_length or 1 for name, column in self.columns.items() if column.pooling == "none"}

    @property
    def item_table(self) -> str:
        return self.columns[self.task.item_column].table

    @property
    def item_columns(self) -> list[str]:
        """The id columns that describe an item, with its own id first."""
        return [self.task.item_column, *(name for name in self.columns if name in self.task.item_features)]

    @property
    def query_columns(self) -> list[str]:
        """The id columns that the model's `forward` gets. A `next_item` task has its items first."""
        if self.task.type == "retrieval":
            return [name for name in self.columns if name not in self.item_columns]
        return sorted(self.columns, key=lambda name: name != self.task.sequence)

    @property
    def item_dense_places(self) -> list[int]:
        """The places of an item's features among the dense features."""
        return [place for place, name in enumerate(self.data.columns_of_features) if name in self.task.item_features]

    @property
    def query_dense_places(self) -> list[int]:
        features = self.task.item_features
        return [place for place, name in enumerate(self.data.columns_of_features) if name not in features]

    @property
    def event_columns(self) -> list[str]:
        """The columns that have a value for each event of a `next_item` task, with its items first."""
        return [name for name in self.query_columns if name in self.sequences] if self.task.sequence else []

    @property
    def padded_floats(self) -> int:
        """The floats of one sample's padded sequences. TorchRec's models, `sasrec` and `hstu` take them jagged."""
        lengths = {} if self.model.torchrec or self.model.use in MODELS["next_item"] else self.sequences
        return sum(length * self.embedding_dims[column] for column, length in lengths.items())


def with_stored_version(document: Any) -> Any:
    """Fill in the behavior version of a job read from a checkpoint or an export. If it records none, it is 1."""
    return {"behavior_version": 1} | document if isinstance(document, dict) else document
