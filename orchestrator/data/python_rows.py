"""Decodes the rows that a program passes to a model, with few calls however many columns there are.

A call that converts one column costs about 0.1 ms, whatever its length. So the columns that hold plain Python values
are laid end to end, and converted as one by the same functions that convert a file. All others go through `decode`.
"""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from orchestrator.data import arrays, columns, ids, python_values
from orchestrator.data.arrays import BadValueError
from orchestrator.data.bags import Bags
from orchestrator.data.decode import Skipped, decode
from orchestrator.data.layout import IdColumn, Layout
from orchestrator.data.pieces import Piece
from orchestrator.data.rules import ValueRules
from orchestrator.errors import UserError

_NUMBERS = {int, float, type(None)}
_TEXT = {str, type(None)}


class Decoded(NamedTuple):
    #: Shape [dense value, row].
    floats: np.ndarray
    bags: list[Bags]
    #: The columns whose values came from a context, and so are the same in all rows.
    shared: frozenset[str] = frozenset()


def piece_of(rows: Any, layout: Layout) -> Piece:
    batch = python_values.as_batch(rows, layout.columns, layout.numeric_columns, layout.rules)
    return Piece(batch, np.arange(len(batch)), lambda row: f"Row {row + 1}")


def decode_rows(rows: Any, layout: Layout, context: Mapping[str, Any] | None = None) -> Decoded:
    """`layout` has no labels. `context` has the values that all rows share, which are decoded once."""
    if context is not None:
        return _with_context(rows, layout, context)
    if by_column := _as_lists(rows, layout.columns):
        with suppress(BadValueError, ValueError, OverflowError):  # `decode` then names the row and the column
            return _stacked(by_column, layout)
    return _one_by_one(rows, layout)


def _one_by_one(rows: Any, layout: Layout) -> Decoded:
    skipped = Skipped(0, way_out="")
    floats, bags = decode(piece_of(rows, layout), layout, skipped)
    for line in skipped.warnings.values():
        warnings.warn(line.removeprefix("Warning: "), stacklevel=5)
    return Decoded(floats, bags)


def _as_lists(rows: Any, names: Sequence[str]) -> dict[str, Sequence[Any]] | None:
    """Returns the named columns of a list of dicts or a dict of lists, unless one is missing or they are empty."""
    if type(rows) is list and set(map(type, rows)) == {dict} and len(names) > 1:
        try:
            return dict(zip(names, zip(*map(itemgetter(*names), rows), strict=True), strict=True))
        except KeyError:
            has_all = set().union(*rows).issuperset(names)
            return {name: [row.get(name) for row in rows] for name in names} if has_all else None
    if type(rows) is dict and all(type(rows.get(name)) is list for name in names):
        lengths = {len(rows[name]) for name in names}
        return {name: rows[name] for name in names} if len(lengths) == 1 and 0 not in lengths else None
    return None


def _stacked(by_column: Mapping[str, Sequence[Any]], layout: Layout) -> Decoded:
    rules = layout.rules
    vectors = dict(layout.dense_widths)
    by_transform = defaultdict(list)
    for name, transform in layout.dense:
        if name not in vectors and _NUMBERS.issuperset(map(type, by_column[name])):
            by_transform[transform].append(name)
    floats: dict[str, np.ndarray] = {}
    for transform, names in by_transform.items():
        values = pa.array(np.array([by_column[name] for name in names], np.float64).ravel())
        floats.update(zip(names, columns.dense(values, transform, rules).reshape(len(names), 1, -1), strict=True))

    plain = [one for one in layout.id_columns if _holds_one_id(one, layout)]
    texts = [(one, text) for one in plain if (text := _as_text(by_column[one.data_column])) is not None]
    bags = _stacked_bags(texts, rules) if texts else {}

    if len(floats) < len(layout.dense) or len(bags) < len(layout.id_columns):
        rest = _without(layout, {*bags}, {*floats})
        _add(floats, bags, rest, _one_by_one(by_column, rest))
    return _joined(floats, bags, layout, len(next(iter(by_column.values()))))


def _holds_one_id(column: IdColumn, layout: Layout) -> bool:
    is_event = column.holds == "times" or column.name in layout.event_columns
    return not (column.separator or column.weights or is_event)


def _as_text(values: Sequence[Any]) -> Sequence[str | None] | None:
    """Returns None unless each value is text, an int or missing."""
    if _TEXT.issuperset(map(type, values)):
        return values
    if all(type(one) in _TEXT or type(one) is int or (type(one) is float and one != one) for one in values):
        return [None if one is None or one != one else str(one) for one in values]
    return None


def _stacked_bags(texts: Sequence[tuple[IdColumn, Sequence[str | None]]], rules: ValueRules) -> dict[str, Bags]:
    def refuse(problem: str) -> NoReturn:
        raise ValueError(problem)

    text = pa.array(list(chain.from_iterable(own for _, own in texts)), pa.large_binary())
    if arrays.has_byte(text, "["):
        refuse("a value may be a list")
    text = ids.normalized(text, rules, warn=refuse)
    count = len(text) // len(texts)
    is_present = arrays.present(text).reshape(-1, count)
    offsets = np.zeros((len(texts), count + 1), np.int64)
    np.cumsum(is_present, axis=1, out=offsets[:, 1:])
    table_rows = np.array([[column.table_rows] for column, _ in texts], np.uint64)
    hashed = (columns.hashes_of(text).reshape(-1, count) % table_rows).astype(np.uint32)
    all_rows, ends = hashed[is_present], [0, *offsets[:, -1].cumsum().tolist()]
    return {
        column.name: Bags(offsets[number], all_rows[ends[number] : ends[number + 1]])
        if column.way == "hash"
        else columns.bags(text.slice(number * count, count), column.way, column.table_rows)
        for number, (column, _) in enumerate(texts)
    }


def _with_context(rows: Any, layout: Layout, context: Mapping[str, Any]) -> Decoded:
    if not isinstance(context, Mapping):
        raise UserError(f"A context is a dict of the values that all rows share, and not {context!r:.60}.")
    if twice := sorted(set(layout.columns).intersection(context, python_values.column_names(rows))):
        raise UserError(f"Column {twice[0]} is both in the context and in the rows. Give it in one place.")
    sources = {one.name: one.data_column for one in layout.id_columns}
    together = [[one.data_column, one.weights] for one in layout.id_columns if one.weights]
    for names in [*together, [sources[name] for name in layout.event_columns]]:
        if len({name in context for name in names}) > 1:
            raise UserError(f"Columns {', '.join(names)} belong together. Give all in the context, or all in the rows.")
    shared = layout.only([name for name, source in sources.items() if source in context], context)
    own = _without(layout, {one.name for one in shared.id_columns}, set(context))
    if not own.columns:
        raise UserError("The context has all of the model's columns, so all rows would be alike. Give it as a row.")

    floats: dict[str, np.ndarray] = {}
    bags: dict[str, Bags] = {}
    decoded = decode_rows(rows, own)
    _add(floats, bags, own, decoded)
    firsts = np.zeros(decoded.floats.shape[1], np.int64)
    if shared.columns:
        try:
            once = decode_rows([dict(context)], shared)
        except UserError as error:
            raise UserError(str(error).replace("Row 1,", "The context,", 1)) from None
        _add(floats, bags, shared, Decoded(once.floats[:, firsts], [one.take(firsts) for one in once.bags]))
    shared_names = frozenset([*dict(shared.dense), *(one.name for one in shared.id_columns)])
    return _joined(floats, bags, layout, len(firsts))._replace(shared=shared_names)


def _without(layout: Layout, id_columns: set[str], dense: set[str]) -> Layout:
    kept = [one.name for one in layout.id_columns if one.name not in id_columns]
    return layout.only(kept, dict(layout.dense).keys() - dense)


def _add(floats: dict[str, np.ndarray], bags: dict[str, Bags], layout: Layout, decoded: Decoded) -> None:
    """Adds the columns of a part of the layout to those of the other parts."""
    widths = dict(layout.dense_widths)
    first = 0
    for name, _ in layout.dense:
        floats[name] = decoded.floats[first : first + widths.get(name, 1)]
        first += len(floats[name])
    bags.update(zip((one.name for one in layout.id_columns), decoded.bags, strict=True))


def _joined(floats: Mapping[str, np.ndarray], bags: Mapping[str, Bags], layout: Layout, count: int) -> Decoded:
    dense = np.concatenate([np.empty((0, count), np.float32), *(floats[name] for name, _ in layout.dense)])
    return Decoded(dense, [bags[one.name] for one in layout.id_columns])
