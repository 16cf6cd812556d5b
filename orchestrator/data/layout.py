"""Which columns a job reads, and how. Equal layouts turn equal files into equal records."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.data.rules import ValueRules
from orchestrator.job.data import Label, Text
from orchestrator.job.schema import Job

#: A record keeps an id in 31 bits.
MAX_TABLE_ROWS = 2**31 - 1
NO_USER = 2**32 - 1


@dataclass(frozen=True)
class IdColumn:
    name: str
    table: str
    ids: str
    table_rows: int
    max_length: int | None
    weights: str | None
    separator: str | None
    #: For exact ids. Without it they are hashed, which does for a sample.
    vocabulary: Callable[[Any], Any] | None = None

    @property
    def way(self) -> str | Callable[[Any], Any]:
        """As `columns.bags` takes it."""
        return self.ids if self.ids != "exact" else "hash" if self.vocabulary is None else self.vocabulary


@dataclass(frozen=True)
class Layout:
    labels: tuple[Label, ...]
    weight: str | None
    #: Each column with `log1p`, `none`, or `later` for one that is transformed by its statistics.
    dense: tuple[tuple[str, str], ...]
    id_columns: tuple[IdColumn, ...]
    text: Text
    skip_bad_rows: int
    #: The job's `behavior_version`, which selects the rules for reading ids.
    behavior_version: int
    #: The column whose hash a record carries, for an AUC by user.
    user: str | None = None

    @staticmethod
    def of(job: Job, vocabularies: Mapping[str, Callable[[Any], Any]] | None = None) -> "Layout":
        data, tables = job.data, job.tables
        hows = (str(how) if how in ("log1p", "none") else "later" for how in map(data.transform_of, data.dense))
        id_columns = tuple(
            IdColumn(
                name=name,
                table=c.table,
                ids=tables[c.table].ids,
                table_rows=tables[c.table].rows or MAX_TABLE_ROWS,
                max_length=c.max_length,
                weights=c.weights,
                separator=c.separator,
                vocabulary=(vocabularies or {}).get(c.table),
            )
            for name, c in job.columns.items()
        )
        return Layout(
            data.label,
            data.weight,
            tuple(zip(data.dense, hows, strict=True)),
            id_columns,
            data.text,
            data.skip_bad_rows,
            job.behavior_version,
            job.evaluation.user_column,
        )

    def without_labels(self) -> "Layout":
        return replace(self, labels=(), weight=None, user=None)

    @property
    def rules(self) -> ValueRules:
        return ValueRules.of(self.text, self.behavior_version)

    @property
    def exact_tables(self) -> list[str]:
        return list(dict.fromkeys(column.table for column in self.id_columns if column.ids == "exact"))

    @property
    def words(self) -> int:
        """At the head of a record: labels, the sample's weight, its user, and dense values."""
        return len(self.float_columns) + bool(self.user)

    @property
    def float_columns(self) -> list[str]:
        weight = [self.weight] if self.weight else []
        return [*(label.name for label in self.labels), *weight, *(name for name, _ in self.dense)]

    @property
    def columns(self) -> list[str]:
        bags = (name for column in self.id_columns for name in (column.name, column.weights) if name)
        return list(dict.fromkeys([*self.float_columns, *bags, *filter(None, [self.user])]))

    @property
    def numeric_columns(self) -> set[str]:
        return {*self.float_columns, *(column.weights for column in self.id_columns if column.weights)}
