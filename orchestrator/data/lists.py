"""Lists that are written into one text cell: `a|b`, `[11, 12]`, `[11 12]` or `['a', 'b']`."""

import ast
import json
import re
import warnings
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data import arrays
from orchestrator.data.arrow_types import LIST_TYPES
from orchestrator.data.rules import ValueRules

_LIST_TYPE = pa.large_list(pa.large_binary())
#: Python, JSON, numpy and pandas write a missing item as one of these, without quotes.
_NO_ITEM = frozenset(("None", "null", "NULL", "<NA>", "NaT"))
_QUOTED = r"""b?(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_BARE = r"""[^\s,'"\[\]()]++"""
#: Python prints the items of a list with their types, as in `np.int64(11)` and `Decimal('15')`.
_ITEM = re.compile(
    rf"(?:np\.\w++|Decimal|UUID|Timestamp)\(({_QUOTED}|{_BARE})(?:, tz={_QUOTED})?\)|np\.(True|False)_"
    rf"|({_QUOTED}|{_BARE})"
)
_ITEMS = re.compile(rf"[\s,]*+(?:(?>{_ITEM.pattern})(?:[\s,]++|$))*+")
_PYTHON_SYNTAX = re.compile(r"""['"(]|np\.""")
_NESTED = re.compile(r"""\s*(?:\[\s*[-\d'"\]]|array\(\[)""")
_NUMBERS = re.compile(r"(?:[-+\d.eE\s]|nan)*")


class _BadListError(Exception):
    pass


def split(column: pa.Array, separator: str | None, rules: ValueRules) -> pa.Array:
    """Returns a column of text as lists, if it has a separator or cells in brackets. Other columns stay as they are."""
    if rules.version == 1:
        return _split_by_version_1(column, separator) if separator and arrays.is_text(column) else column
    if not arrays.holds_text(column):
        return column
    cells = arrays.plain(column)
    bracketed = _bracketed_lists(cells, separator, rules)
    if not bracketed and not separator:
        return cells
    if not bracketed:
        return _split_at(cells, separator, rules)

    rows = np.fromiter(bracketed, np.int64)
    sources = np.arange(len(cells))
    sources[rows] = len(cells) + np.arange(len(rows))
    others = _split_at(pc.if_else(sources < len(cells), cells, None), separator, rules)
    return pa.concat_arrays([others, pa.array(list(bracketed.values()), _LIST_TYPE)]).take(sources)


def map_items(column: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Applies a function to the items of a column of lists, or to the values of any other column."""
    if not isinstance(arrays.unwrapped(column).type, LIST_TYPES):
        return change(column)
    offsets, items = arrays.flattened(column)
    with arrays.by_sample(offsets):
        return pa.LargeListArray.from_arrays(offsets, change(items))


def _split_by_version_1(column: pa.Array, separator: str) -> pa.Array:
    def trimmed(items: pa.Array) -> pa.Array:
        items = pc.utf8_trim_whitespace(items)
        return pc.if_else(pc.equal(items, ""), None, items)

    return map_items(pc.split_pattern(arrays.as_strings(column, "it is not UTF-8 text"), separator), trimmed)


def _split_at(cells: pa.Array, separator: str | None, rules: ValueRules) -> pa.Array:
    if separator is None:
        return pa.LargeListArray.from_arrays(np.arange(len(cells) + 1), cells)
    text = pc.ascii_trim_whitespace(cells.view(pa.large_string()))
    absent = pc.is_in(text, pa.array(["", *rules.missing], text.type))
    text = pc.if_else(absent, None, text)
    lists = pc.ascii_split_whitespace(text) if separator == " " else pc.split_pattern(text, separator)
    return map_items(lists, lambda items: pc.ascii_trim_whitespace(items).view(pa.large_binary()))


def _bracketed_lists(cells: pa.Array, separator: str | None, rules: ValueRules) -> dict[int, list[str | None]]:
    """Returns the items of each cell that is a list in brackets, by the cell's row."""
    if not arrays.has_byte(cells, "["):
        return {}
    rows = np.flatnonzero(arrays.matches(cells, r"^[\s\x80-\xff]*\["))
    found = {}
    wrong = np.zeros(len(cells), bool)
    first_problem = ""
    for row, raw in zip(rows.tolist(), cells.take(rows).to_pylist(), strict=True):
        cell = (arrays.readable(raw) or "").strip()
        if cell in rules.missing or not (cell.startswith("[") and cell.endswith("]")):
            continue
        try:
            items = _items(cell[1:-1], separator)
        except _BadListError as error:
            wrong[row] = True
            first_problem = first_problem or str(error)
            continue
        if items is not None:
            found[row] = items
    arrays.refuse(cells, wrong, first_problem)
    return found


def _items(inner: str, separator: str | None) -> list[str | None] | None:
    """Returns the items between a cell's brackets, or None for text such as `[REC] 2 [2009]`, which is no list."""
    if _NESTED.match(inner):
        raise _BadListError("it is a list of lists; write one flat list")
    if "datetime." in inner and re.match(r"(?:None, )*datetime\.\w+\(", inner):
        raise _BadListError("it holds Python's own text for times; write each with isoformat()")
    if _PYTHON_SYNTAX.search(inner) and _ITEMS.fullmatch(inner):
        words = [typed or boolean or other for typed, boolean, other in _ITEM.findall(inner)]
        _check_complete(words)
        return [None if word in _NO_ITEM else _unquoted(word) for word in words]
    if "[" in inner or "]" in inner:
        return None
    words = _bare_words(inner, separator)
    _check_complete(words)
    return [None if word in _NO_ITEM else word for word in words]


def _bare_words(inner: str, separator: str | None) -> list[str]:
    if separator and separator != " " and separator in inner:
        return [word.strip() for word in inner.split(separator)]
    if "," in inner:
        return [word.strip() for word in inner.split(",")]
    if separator == "," and not _NUMBERS.fullmatch(inner):
        return [inner.strip()]  # Spark writes a list of one city as [New York]
    return inner.split()


def _check_complete(words: list[str]) -> None:
    if "..." in words and len(words) > 1:
        raise _BadListError(
            "the list was cut short when it was written, as numpy does with long arrays; write the file again with "
            "tolist() or as Parquet"
        )


def _unquoted(word: str) -> str:
    if word[0] not in "'\"":
        return word
    if "\\" not in word:
        return word[1:-1]
    try:
        text = json.loads(word)
    except ValueError:
        try:
            with warnings.catch_warnings(action="ignore"):
                text = ast.literal_eval(word)
        except (ValueError, SyntaxError):
            raise _BadListError("an item has a backslash that neither JSON nor Python can read") from None
    return text.encode(errors="backslashreplace").decode()  # half of a surrogate pair cannot be stored
