"""Describes which columns a job reads, and how it converts them.

Equal layouts turn equal files into equal records. The cache's folder is therefore named after a hash that includes the
layout's `repr`, so a change to the fields here makes every run decode its data again.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from orchestrator.data.rules import ValueRules
from orchestrator.job.conditions import Condition, parse_condition
from orchestrator.job.data import Data, Label, Role, Text
from orchestrator.job.schema import Job

#: A record keeps an id in 31 bits.
MAX_TABLE_ROWS = 2**31 - 1
#: A record has this in place of its user's hash if the user is missing.
NO_USER = 2**32 - 1


@dataclass(frozen=True)
class IdColumn:
    """A column of ids or of lists of ids, and the table that it looks up."""

    name: str
    table: str
    #: The table's id mode: `hash`, `index` or `exact`.
    ids: str
    table_rows: int
    max_length: int | None
    #: The name of the column that has a weight for each id.
    weights: str | None
    separator: str | None
    #: Maps exact ids to their rows. Without it they are hashed, which is good enough for estimates from a sample.
    vocabulary: Callable[[Any], Any] | None = None
    #: The table's `unknown_rate`. If it is not 0, the vocabulary may mark rare ids.
    unknown_rate: float = 0
    #: The data column that it reads, if that is not `name`.
    source: str | None = None
    #: A cell has any `ids`, or at most one `item`, or `times` in place of ids.
    holds: Literal["ids", "item", "times"] = "ids"
    #: This many ids at the end of each bag are held out of training, so they are not counted for a vocabulary.
    held_out: int = 0

    @property
    def data_column(self) -> str:
        return self.source or self.name

    @property
    def way(self) -> str | Callable[[Any], Any]:
        """How ids become table rows, in the form that `columns.bags` takes: `hash`, `index` or a vocabulary."""
        if self.ids != "exact":
            return self.ids
        return "hash" if self.vocabulary is None else self.vocabulary


@dataclass(frozen=True)
class Layout:
    """The parts of a job that decide how its files are decoded."""

    labels: tuple[Label, ...]
    #: The name of the column of sample weights.
    weight: str | None
    #: The name of each dense column, with the transform that decoding applies: `log1p`, `none` or `later`. A `later`
    #: column is cached as it is, and `statistics.apply` standardizes or buckets it in each batch.
    dense: tuple[tuple[str, str], ...]
    id_columns: tuple[IdColumn, ...]
    text: Text
    skip_bad_rows: int
    #: The job's `behavior_version`, which selects the rules for reading ids.
    behavior_version: int
    #: The name of the user column. Each record stores its hash, for the AUC by user.
    user: str | None = None
    #: The SQL condition that rows must meet.
    filter: str | None = None
    #: The name of each dense column that holds lists, with their length.
    dense_widths: tuple[tuple[str, int], ...] = ()
    #: The name of the group column. Each record stores its hash, in two words.
    group: str | None = None
    #: The names of the columns that are read for the user's own loss.
    extra_columns: tuple[str, ...] = ()
    #: The id columns whose bags must be equally long, since they have a value for each event.
    event_columns: tuple[str, ...] = ()

    @staticmethod
    def of(job: Job, vocabularies: Mapping[str, Callable[[Any], Any]] | None = None, role: Role = "train") -> "Layout":
        """Returns a job's layout. `vocabularies` has those of its exact tables, by table, once they are built."""
        data, task, events = job.data, job.task, job.event_columns
        # Evaluation needs all items that a row has seen, so the task cuts these columns for the model.
        uncut = {*events, task.item, task.seen}
        id_columns = tuple(
            IdColumn(
                name=name,
                table=column.table,
                ids=job.tables[column.table].ids,
                table_rows=job.tables[column.table].rows or MAX_TABLE_ROWS,
                max_length=None if name in uncut else column.max_length,
                weights=column.weights,
                separator=column.separator,
                vocabulary=(vocabularies or {}).get(column.table),
                unknown_rate=job.tables[column.table].unknown_rate or 0,
                source=column.source,
                holds="item" if name == task.item else "times" if name == task.times else "ids",
                held_out=task.held_out_items if name in events else 0,
            )
            for name, column in job.columns.items()
        )
        return Layout(
            labels=data.label,
            weight=data.weight,
            dense=tuple((name, _decoding_transform(data, name)) for name in data.dense),
            id_columns=id_columns,
            text=data.text,
            skip_bad_rows=data.skip_bad_rows,
            behavior_version=job.behavior_version,
            user=job.evaluation.user_column,
            filter=data.filter_of(role),
            dense_widths=tuple(data.dense_widths.items()),
            group=data.group,
            extra_columns=data.extra_columns,
            event_columns=tuple(events),
        )

    def without_labels(self) -> "Layout":
        """Returns the layout of the model's inputs alone."""
        return replace(self, labels=(), weight=None, user=None, group=None, extra_columns=())

    def only(self, id_columns: Sequence[str], dense: Collection[str]) -> "Layout":
        """Returns the layout of some of the model's inputs."""
        by_name = {column.name: column for column in self.id_columns}
        return replace(
            self.without_labels(),
            id_columns=tuple(by_name[name] for name in id_columns),
            dense=tuple(entry for entry in self.dense if entry[0] in dense),
            dense_widths=tuple(entry for entry in self.dense_widths if entry[0] in dense),
        )

    @property
    def rules(self) -> ValueRules:
        return ValueRules.of(self.text, self.behavior_version)

    @property
    def condition(self) -> Condition | None:
        return parse_condition(self.filter) if self.filter else None

    @property
    def exact_tables(self) -> list[str]:
        return list(dict.fromkeys(column.table for column in self.id_columns if column.ids == "exact"))

    @property
    def word_counts(self) -> list[int]:
        """The words that a record has for its labels, weight, user, group, extra columns and dense values."""
        dense = len(self.dense) + sum(width - 1 for _, width in self.dense_widths)
        group = 2 * bool(self.group)
        return [len(self.labels), bool(self.weight), bool(self.user), group, len(self.extra_columns), dense]

    @property
    def words(self) -> int:
        """The number of words before a record's bags."""
        return sum(self.word_counts)

    @property
    def group_words(self) -> slice:
        """Where a record has the hash of its group."""
        return slice(sum(self.word_counts[:3]), sum(self.word_counts[:4]))

    @property
    def float_columns(self) -> list[str]:
        weight = [self.weight] if self.weight else []
        return [*(label.name for label in self.labels), *weight, *self.extra_columns, *dict(self.dense)]

    @property
    def columns(self) -> list[str]:
        """The name of every column that is read, each once."""
        names = list(self.float_columns)
        for column in self.id_columns:
            names += filter(None, [column.data_column, column.weights])
        names += filter(None, [self.user, self.group])
        if self.condition:
            names += self.condition.columns
        return list(dict.fromkeys(names))

    @property
    def numeric_columns(self) -> set[str]:
        return {*self.float_columns, *(column.weights for column in self.id_columns if column.weights)}


def _decoding_transform(data: Data, column: str) -> str:
    transform = data.transform_of(column)
    return str(transform) if transform in ("log1p", "none") else "later"
