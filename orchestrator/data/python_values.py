"""Turn Python's values into Arrow arrays without changing any of them."""

import datetime
import difflib
import math
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.arrays import BadValueError
from orchestrator.data.ids import NOT_WHOLE
from orchestrator.data.rules import ValueRules
from orchestrator.errors import UserError

_SEQUENCES = (list, tuple, set, frozenset, np.ndarray)
_ARROW_ERRORS = (pa.ArrowException, OverflowError, TypeError, UnicodeError)
#: Arrow converts a list of one of these types exactly, or fails. It changes values to fit other mixtures into a type.
_EXACT_TYPES = (str, bytes, bool, int, float, np.bool_, np.integer, np.floating)
#: The types of pandas.NA and pandas.NaT go by their names, since pandas may not be installed.
_MISSING_TYPES = ("NoneType", "NAType", "NaTType")


def column_names(rows: Any) -> Collection[str]:
    if isinstance(rows, Sequence) and all(isinstance(row, Mapping) for row in rows):
        return {name for row in rows for name in row}
    names = getattr(rows, "column_names", None) or (rows.keys() if hasattr(rows, "keys") else None)
    if names is None:
        raise UserError(f"Rows are a list of dicts, a dict of columns or a table, and not {rows!r:.60}.")
    return names


def as_batch(rows: Any, names: Sequence[str], numeric: Collection[str], rules: ValueRules) -> pa.RecordBatch:
    """Returns the named columns of a list of dicts, a dict of columns, a table or a frame.

    The columns in `numeric` hold numbers, and the others hold ids.
    """
    present = column_names(rows)
    if isinstance(rows, Sequence):
        present = present if rows else names
        rows = {name: [row.get(name) for row in rows] for name in present}
    if missing := [name for name in names if name not in present]:
        raise UserError(_without_columns(missing, [str(name) for name in present if name not in names]))
    columns = {}
    for name in names:
        if isinstance(rows[name], str | bytes) or not hasattr(rows[name], "__len__"):
            raise UserError(f"Column {name} is a single value. For one row, give a list of one dict.")
        try:
            columns[name] = as_array(rows[name], rules, are_ids=name not in numeric)
        except BadValueError as error:
            raise UserError(f"Row {error.rows[0] + 1}, column {name}: {error}.") from None
        except _ARROW_ERRORS as error:
            raise UserError(f"Column {name} cannot be read: {error}.") from None
    if len({len(values) for values in columns.values()}) > 1:
        lengths = ", ".join(f"{name} {len(values)}" for name, values in columns.items())
        raise UserError(f"The columns differ in length: {lengths}.")
    return pa.record_batch(columns)


def as_array(values: Any, rules: ValueRules, are_ids: bool) -> pa.Array:
    """Returns one column. Values that no single Arrow type holds become text, which is read as a file's text is."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _joined(values)
    if rules.version == 1:
        return _column_by_version_1(values)
    if hasattr(values, "detach"):
        values = values.detach().cpu().numpy()
    if getattr(values, "dtype", np.dtype(object)) != np.dtype(object):
        with suppress(*_ARROW_ERRORS):
            return _joined(pa.array(values, from_pandas=True))

    values = list(values)
    kinds = {type(item) for item in _items(values)} - {type(None)}
    if kinds <= {int, float} or (len(kinds) == 1 and issubclass(kinds.pop(), _EXACT_TYPES)):
        with suppress(*_ARROW_ERRORS):
            return _joined(pa.array(values, from_pandas=True))
    return _as_text(values, rules, are_ids)


def as_keys(keys: Any, rules: ValueRules) -> pa.Array:
    """Returns a flat list of ids."""
    if rules.version > 1 or isinstance(keys, pa.Array | pa.ChunkedArray):
        return as_array(keys, rules, are_ids=True)
    if hasattr(keys, "__array__") and np.asarray(keys).dtype.kind in "iuf":
        return pa.array(np.asarray(keys))
    return pa.array([_key_by_version_1(key, row) for row, key in enumerate(keys)], pa.large_binary())


def _without_columns(missing: Sequence[str], unused: Sequence[str]) -> str:
    message = f"The rows have no column {missing[0]}"
    if others := missing[1:]:
        message += f", nor {', '.join(others[:40])}{', ...' if others[40:] else ''}"
    if close := difflib.get_close_matches(missing[0].lower(), {name.lower() for name in unused}, n=1):
        given = next(name for name in unused if name.lower() == close[0])
        return f"{message}. They have {given}: if that is {missing[0]}, rename it."
    return f"{message}. Give each of the model's columns, if only as null."


def _joined(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def _items(values: list[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, np.ndarray) and value.dtype != object:
            yield from value.flat[:1]  # all its items have one type
        elif isinstance(value, _SEQUENCES):
            yield from value
        else:
            yield value


def _as_text(values: list[Any], rules: ValueRules, are_ids: bool) -> pa.Array:
    first_list = next((row + 1 for row, value in enumerate(values) if _is_list(value)), None)
    cells: list[Any] = []
    for row, value in enumerate(values):
        try:
            if _is_list(value):
                cells.append([_written(item, rules, are_ids) for item in value])
                continue
            text = _written(value, rules, are_ids)
            if first_list and text is not None:
                raise ValueError(f"row {first_list} holds a list, so give a list in all rows or in none")
            cells.append(text)
        except ValueError as error:
            raise BadValueError(np.array([row]), f"the value is {value!r:.60}: {error}") from None
    return pa.array(cells, pa.large_list(pa.large_binary()) if first_list else pa.large_binary())


def _is_list(value: Any) -> bool:
    return isinstance(value, _SEQUENCES) and getattr(value, "ndim", 1) > 0


def _written(value: Any, rules: ValueRules, is_id: bool) -> bytes | None:
    """Returns one value as the text that a file would hold for it, or None if it is missing."""
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if type(value).__name__ in _MISSING_TYPES:
        return None
    if isinstance(value, int | np.integer | np.bool_) and not isinstance(value, np.timedelta64):
        return str(int(value)).encode()
    if isinstance(value, float | np.floating | Decimal):
        return _written_number(value, rules, is_id)
    if isinstance(value, uuid.UUID):
        return str(value).encode()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat().encode()
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else str(np.datetime_as_string(value, "auto")).encode()
    raise ValueError(NOT_WHOLE if is_id else "a number is needed")


def _written_number(value: float | np.floating | Decimal, rules: ValueRules, is_id: bool) -> bytes | None:
    if math.isnan(value):
        return None
    is_whole = math.isfinite(value) and value == int(value)
    if is_id and not is_whole:
        raise ValueError(NOT_WHOLE)
    if is_whole and (isinstance(value, Decimal) or abs(int(value)) < 10**16):
        return str(int(value)).encode()
    # A larger float stays in scientific notation, so that the warning about lost digits finds it.
    return repr(float(value)).replace(".", rules.decimal or ".").encode()


def _column_by_version_1(values: Any) -> pa.Array:
    def whole_as_text(value: Any) -> Any:
        if isinstance(value, list | tuple | np.ndarray):
            return [whole_as_text(item) for item in value]
        is_whole = isinstance(value, int | np.integer) or (isinstance(value, float) and value.is_integer())
        return str(int(value)) if is_whole else value

    try:
        return _joined(pa.array(values, from_pandas=True))
    except _ARROW_ERRORS:
        return _joined(pa.array(whole_as_text(list(values)), from_pandas=True))


def _key_by_version_1(key: Any, row: int) -> bytes | None:
    if key is None or isinstance(key, bytes):
        return key
    if isinstance(key, str):
        return key.encode(errors="surrogatepass")
    is_whole_float = isinstance(key, float | np.floating) and float(key).is_integer()
    if is_whole_float or isinstance(key, int | np.integer | np.bool_):
        return str(int(key)).encode()
    raise BadValueError(np.array([row]), f"the value is {key!r:.60}: {NOT_WHOLE}")
