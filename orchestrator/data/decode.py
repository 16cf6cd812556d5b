"""Turn a piece of a file into checked arrays, leaving out as many bad rows as the job allows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa

from orchestrator.data import arrays, cells, columns, ids, lists
from orchestrator.data.arrays import BadValueError
from orchestrator.data.columns import Bags
from orchestrator.data.dialect import Dialect
from orchestrator.data.layout import NO_USER, IdColumn, Layout
from orchestrator.data.pieces import Piece
from orchestrator.data.rules import ValueRules
from orchestrator.errors import UserError


@dataclass
class Skipped:
    """The bad rows so far, and the warnings about values that were read all the same."""

    limit: int
    count: int = 0
    first: str = ""
    way_out: str = "\n  data.skip_bad_rows can leave such rows out."
    #: The first warning about each column, as a line to print.
    warnings: dict[str, str] = field(default_factory=dict)

    def warn(self, column: str, problem: str) -> None:
        self.warnings.setdefault(column, f"Warning: column {column}: {problem}.")

    def add(self, count: int, describe: Callable[[], str]) -> None:
        self.count += count
        if count and self.count > self.limit:
            beyond = f"\n  That makes over {self.limit:,} bad rows (data.skip_bad_rows)."
            raise UserError(f"{describe()}.{beyond if self.limit else self.way_out}")
        self.first = self.first or (describe() if count else "")


class _BadColumnError(Exception):
    def __init__(self, column: str, cause: BadValueError) -> None:
        self.column, self.cause = column, cause


def decode(piece: Piece, layout: Layout, skipped: Skipped) -> tuple[np.ndarray, list[Bags]]:
    """The floats, with a row for each column, and each id column's bags."""
    return decode_good_rows(piece, layout, skipped)[1:]


def decode_good_rows(piece: Piece, layout: Layout, skipped: Skipped) -> tuple[Piece, np.ndarray, list[Bags]]:
    """The same, after the piece without its bad rows."""
    skipped.add(piece.ragged, piece.describe_ragged)
    rules = layout.rules.for_file(piece.dialect)
    while True:
        try:
            floats = _floats(piece.batch, layout, rules, skipped)
            return piece, floats, [_bags(piece.batch, column, rules, skipped) for column in layout.id_columns]
        except _BadColumnError as bad:
            rows, number = np.unique(bad.cause.rows), piece.numbers[bad.cause.rows[0]]
            problem = f"column {bad.column}: {bad.cause}"
            if bad.cause.whole_column:
                raise UserError(f"{piece.place(number)}, {problem}.") from None
            skipped.add(len(rows), lambda: f"{piece.place(number)}, {problem}")  # noqa: B023 - called at once
            piece = piece.only(np.setdiff1d(np.arange(len(piece.batch)), rows))


@contextmanager
def _column(name: str) -> Iterator[None]:
    try:
        yield
    except BadValueError as error:
        raise _BadColumnError(name, error) from None


def _floats(batch: pa.RecordBatch, layout: Layout, rules: ValueRules, skipped: Skipped) -> np.ndarray:
    floats = []
    for label in layout.labels:
        with _column(label.name):
            floats.append(columns.labels(batch[label.name], label, rules))
    if layout.weight:
        with _column(layout.weight):
            floats.append(columns.sample_weights(batch[layout.weight], rules))
    if layout.user:
        with _column(layout.user):
            floats.append(_users(batch[layout.user], rules, partial(skipped.warn, layout.user)).view(np.float32))
    for name, transform in layout.dense:
        with _column(name):
            floats.append(columns.dense(batch[name], transform, rules))
    return np.array(floats, np.float32).reshape(len(floats), len(batch))


def _users(column: pa.Array, rules: ValueRules, warn: ids.Warn) -> np.ndarray:
    if isinstance(column.type, arrays.LISTS):
        arrays.refuse_type("lists", "a sample has one user")
    bags = columns.bags(ids.normalized(column, rules, warn), "hash", NO_USER)
    users = np.full(len(column), NO_USER, np.uint32)
    users[np.diff(bags.offsets) > 0] = bags.rows
    return users


def _bags(batch: pa.RecordBatch, column: IdColumn, rules: ValueRules, skipped: Skipped) -> Bags:
    weights = None
    if column.weights:
        with _column(column.weights):
            weights = _id_weights(batch[column.weights], column.separator, rules)
    with _column(column.name):
        ids.check_field(batch.field(column.name), rules)
        values = lists.split(batch[column.name], column.separator, rules)
        warn = partial(skipped.warn, column.name)
        forms = lists.map_items(values, lambda items: ids.normalized(items, rules, warn))
        return columns.bags(forms, column.way, column.table_rows, column.max_length, weights)


def _id_weights(column: pa.Array, separator: str | None, rules: ValueRules) -> pa.Array:
    values = lists.split(column, separator, rules)
    if rules.version == 1 and not rules.dialect and separator and arrays.is_text(column):
        # This is the one case in which version 1 reads numbers from text outside a text file.
        rules = replace(rules, decimal=".", dialect=Dialect())
    return lists.map_items(values, lambda items: cells.as_numbers(items, rules))
