"""Read JSON Lines, in which each line is an object and each key is a column.

Values stay text, as the cells of a CSV file do, until a column's role says what they are. So an integer of any
length is exact, and a column's type does not depend on which values a block happens to hold.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.arrow_types import list_offsets

_TEXT = pa.large_string()
_LISTS = pa.large_list(_TEXT)
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda word: None if word == "NaN" else word)
_FLATTEN = "but a column holds single values or flat lists. Flatten it"


@dataclass(frozen=True)
class JsonKeys:
    """The keys that the start of a file shows. Later lines may have others."""

    names: tuple[str, ...]
    #: These keys hold a list in at least one line.
    lists: frozenset[str]


@dataclass
class JsonRows:
    """Some lines of a file. Line numbers count from 1 at the start of the block."""

    objects: list[dict[str, Any]] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    #: What is wrong with each line that makes no row.
    problems: dict[int, str] = field(default_factory=dict)


class _UnreadableValueError(Exception):
    pass


def detect_json_lines(sample: str) -> JsonKeys | None:
    """Return the sample's keys if at least half of its first lines are JSON objects."""
    first_lines = [line for line in sample.replace("\r", "\n").split("\n", 200)[:200] if line.strip()]
    if not any(line.lstrip().startswith("{") for line in first_lines):
        return None
    if 2 * len(parse_lines("\n".join(first_lines)).objects) < len(first_lines):
        return None
    objects = parse_lines(sample.replace("\r", "\n")).objects
    lists = {key for one in objects for key, value in one.items() if isinstance(value, list)}
    return JsonKeys(tuple(keys_of(objects)), frozenset(lists))


def parse_lines(text: str) -> JsonRows:
    """Parse each line that is not blank."""
    rows = JsonRows()
    for number, line in enumerate(text.split("\n"), 1):
        if not line or line.isspace():
            continue
        try:
            value = _DECODER.decode(line)
        except json.JSONDecodeError as error:
            rows.problems[number] = f"it is not valid JSON at character {error.pos + 1} ({error.msg})"
        except RecursionError:
            rows.problems[number] = "it is nested too deeply"
        else:
            if isinstance(value, dict):
                rows.objects.append(value)
                rows.lines.append(number)
            else:
                rows.problems[number] = 'it is not a JSON object, such as {"user": 7}'
    return rows


def keys_of(objects: Iterable[dict[str, Any]]) -> list[str]:
    """Return the keys in the order of their first use, without those that cannot be a column's name."""
    keys = dict.fromkeys(key for one in objects for key in one)
    return [key for key in keys if key and _is_valid_text(key)]


def in_parts(rows: JsonRows, most_rows: int) -> Iterator[JsonRows]:
    """Split the rows. The first part has all the problems, and exists even if there are no rows."""
    for start in range(0, max(len(rows.objects), 1), most_rows):
        own = slice(start, start + most_rows)
        yield JsonRows(rows.objects[own], rows.lines[own], {} if start else rows.problems)


def as_batch(
    rows: JsonRows, names: Sequence[str], lists: Collection[str], missing: Sequence[str]
) -> tuple[pa.RecordBatch, list[int], dict[int, str]]:
    """Return the named columns, the line of each row, and what is wrong with each line that makes no row."""
    problems = dict(rows.problems)
    arrays = []
    for name in names:
        array, faults = _column([one.get(name) for one in rows.objects], name in lists)
        arrays.append(_without_markers(array, missing))
        for row, fault in faults.items():
            problems.setdefault(rows.lines[row], f"{name} holds {fault}")
    batch = pa.RecordBatch.from_arrays(arrays, list(names))
    if len(problems) == len(rows.problems):
        return batch, rows.lines, problems
    good = [line not in problems for line in rows.lines]
    return batch.filter(pa.array(good)), [line for line in rows.lines if line not in problems], problems


def as_sample_batch(
    rows: JsonRows, names: Sequence[str], lists: Collection[str], missing: Sequence[str]
) -> pa.RecordBatch:
    """Return columns to guess roles from. Here a nested value does not spoil its line, as the job may not need it."""
    arrays = []
    for name in names:
        array, faults = _column([one.get(name) for one in rows.objects], name in lists)
        if 2 * len(faults) > len(array) - array.null_count + len(faults):
            arrays.append(pa.array([{} if row in faults else None for row in range(len(array))], pa.struct([])))
        else:
            arrays.append(_with_number_items(_without_markers(array, missing)))
    return pa.RecordBatch.from_arrays(arrays, list(names))


def _column(values: list[Any], is_list: bool) -> tuple[pa.Array, dict[int, str]]:
    """Return the values as text or lists of text, and what is wrong with the rows that have become null."""
    kinds = set(map(type, values)) - {type(None)}
    is_list = is_list or list in kinds
    if kinds <= ({list} if is_list else {str}):
        try:
            return pa.array(values, _LISTS if is_list else _TEXT), {}
        except (pa.ArrowException, UnicodeError):
            pass
    faults = {}
    cells: list[Any] = []
    for row, value in enumerate(values):
        try:
            if is_list and value is not None:
                cells.append([_text(item) for item in (value if isinstance(value, list) else [value])])
            else:
                cells.append(_text(value))
        except _UnreadableValueError as error:
            faults[row] = str(error)
            cells.append(None)
    return pa.array(cells, _LISTS if is_list else _TEXT), faults


def _text(value: Any) -> str | None:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, dict):
        raise _UnreadableValueError(f"an object, {_FLATTEN}")
    if isinstance(value, list):
        raise _UnreadableValueError(f"a list of lists, {_FLATTEN}")
    if value is not None and not _is_valid_text(value):
        raise _UnreadableValueError("half of a Unicode surrogate pair")
    return value


def _is_valid_text(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)


def _without_markers(values: pa.Array, missing: Sequence[str]) -> pa.Array:
    """Make null the values that the job declares missing."""
    if not missing:
        return values
    if values.type == _LISTS:
        return _with_items(values, _without_markers(values.flatten(), missing))
    return pc.if_else(pc.is_in(values, pa.array(missing, _TEXT)), None, values)


def _with_number_items(values: pa.Array) -> pa.Array:
    """Give a list of numbers a numeric type, so that a list of fractions is not taken for a list of ids."""
    if values.type != _LISTS:
        return values
    for kind in (pa.int64(), pa.float64()):
        try:
            return _with_items(values, values.flatten().cast(kind))
        except pa.ArrowInvalid:
            continue
    return values


def _with_items(lists: pa.Array, items: pa.Array) -> pa.Array:
    return pa.LargeListArray.from_arrays(list_offsets(lists), items, mask=lists.is_null())
