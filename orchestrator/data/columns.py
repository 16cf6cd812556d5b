"""Turn one Arrow column into what training needs, and refuse the values that it cannot use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numba
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import types

from orchestrator.data import cells, ids, lists
from orchestrator.data.arrays import (
    BadValueError,
    buffers,
    by_sample,
    flattened,
    holds_text,
    numbers,
    plain,
    present,
    refuse,
    refuse_type,
    unwrapped,
)
from orchestrator.data.arrow_types import LIST_TYPES
from orchestrator.data.bags import Bags
from orchestrator.data.hashing import hashed_rows, hashes
from orchestrator.data.rules import ValueRules
from orchestrator.job.data import Label
from planner.units import counted

MAX_LIST_IDS = 100_000
_BINARY = (
    "a label must be 0 or 1; for others, give data.label a positive or a threshold, or else soft: true, "
    "type: multiclass or type: regression"
)
_MAY_BE_MISSING = "; if a row may lack it, give data.label optional: true"
_MOST_CLASSES_SHOWN = 12
_LARGEST = float(np.finfo(np.float32).max)
_LABEL = "a label must be a number"
_WEIGHT = "a sample's weight must be a number"
_EXTRA = "a column of data.extra_columns holds one number in each row"
_DENSE = "a dense column holds numbers; give it those, or a table if it holds ids"
_NO_WIDTH = "its width is not known; give the length of its lists in data.dense_widths"
#: Most dense values of click logs are small counts, whose `log1p` is quicker to look up than to compute.
_COUNTS = 2**14
_LOGARITHMS = np.log1p(np.arange(_COUNTS, dtype=np.float64)).astype(np.float32)
_FLOATS = types.Array(types.float64, 1, "C", readonly=True)


def labels(column: pa.Array, label: Label, rules: ValueRules) -> np.ndarray:
    """Returns a label column as float32. A binary label is 0 or 1, a class is its number, and a missing one is NaN."""
    if not label.optional:
        try:
            return _present_labels(column, label, rules)
        except BadValueError as error:
            with suppress(BadValueError):
                if _missing_labels(column.take(error.rows[:1]), label, rules)[0]:
                    error.args = (f"{error}{_MAY_BE_MISSING}",)
            raise
    values = np.full(len(column), np.nan, np.float32)
    rows = np.flatnonzero(~_missing_labels(column, label, rules))
    if len(rows):
        with _by_index_among(rows):
            values[rows] = _present_labels(column.take(rows), label, rules)
    return values


def _missing_labels(column: pa.Array, label: Label, rules: ValueRules) -> np.ndarray:
    """A label with named values is missing where an id would be, and any other where a number would be."""
    if label.positive or label.class_names:
        return ~present(plain(ids.as_words(column, rules)))
    return np.isnan(numbers(_parsed(column, rules, _LABEL), _LABEL))


def _present_labels(column: pa.Array, label: Label, rules: ValueRules) -> np.ndarray:
    if label.class_names:
        return _classes_by_name(column, label.class_names, rules)
    is_zero_or_one = label.type == "binary" and label.threshold is None and not label.soft
    if label.positive or (holds_text(column) and is_zero_or_one):
        if holds_text(column) and not pa.types.is_dictionary(column.type):
            encoded = plain(column).dictionary_encode("encode")
            with suppress(BadValueError):  # the whole column then names the rows
                return _labels_by_name(encoded.dictionary, label, rules)[encoded.indices.to_numpy()]
        return _labels_by_name(column, label, rules)
    column = _parsed(column, rules, _LABEL)
    values = numbers(column, _LABEL)
    if is_zero_or_one:
        refuse(column, (values != 0) & (values != 1), _BINARY)
    elif label.soft:
        refuse(column, ~((values >= 0) & (values <= 1)), "a soft label must be from 0 to 1")
    elif label.classes:
        is_class = (values >= 0) & (values < label.outputs) & (values == np.floor(values))
        problem = (
            f"a class is a whole number from 0 to {label.outputs - 1}; for others, list them in the label's classes"
        )
        refuse(column, ~is_class, problem)
    elif label.loss and label.threshold is None:
        refuse(column, values < 0, f"a label with loss: {label.loss} must not be negative")
    refuse(column, ~(np.abs(values) <= _LARGEST), "a label must be a finite number")
    values = values.astype(np.float32)
    return values if label.threshold is None else (values >= np.float32(label.threshold)).astype(np.float32)


def _labels_by_name(column: pa.Array, label: Label, rules: ValueRules) -> np.ndarray:
    """Returns 1 for the values that `label.positive` names, or for 1 and true if it names none, and otherwise 0."""
    words = ids.as_words(column, rules)
    refuse(column, ~present(plain(words if rules.version > 1 else column)), "a label is needed")
    positive = label.positive or ("1", "true")
    negative = label.negative if label.positive else ("0", "false")
    ones = is_named(words, positive, rules)
    if negative:
        problem = f"a label must be one of {', '.join(positive + negative)}" if label.positive else _BINARY
        refuse(column, ~(ones | is_named(words, negative, rules)), problem)
    return ones.astype(np.float32)


def _classes_by_name(column: pa.Array, names: tuple[str, ...], rules: ValueRules) -> np.ndarray:
    words = ids.as_words(column, rules)
    classes = pc.index_in(pc.utf8_lower(words), _comparable(names, words.type, rules), skip_nulls=True)
    shown = ", ".join(names[:_MOST_CLASSES_SHOWN]) + ", ..." * (len(names) > _MOST_CLASSES_SHOWN)
    refuse(column, ~present(classes), f"a label must be one of its classes, which are {shown}")
    return classes.to_numpy().astype(np.float32)


def is_named(words: pa.Array, names: tuple[str, ...], rules: ValueRules) -> np.ndarray:
    """Tells for each value that `ids.as_words` gave whether it is one that the job names, in any letter case."""
    wanted = _comparable(names, words.type, rules).drop_null()
    return pc.is_in(pc.utf8_lower(words), wanted).to_numpy(zero_copy_only=False)


def _comparable(names: tuple[str, ...], kind: pa.DataType, rules: ValueRules) -> pa.Array:
    """Returns the values that a job names as `ids.as_words` gives them, in lower case."""
    if rules.version == 1:
        return pa.array([name.lower() for name in names], kind)
    return pc.utf8_lower(ids.as_words(pa.array(names, kind), rules))


def _parsed(column: pa.Array, rules: ValueRules, problem: str) -> pa.Array:
    """Returns the column as numbers.

    In a text file, a cell that is no number is just a bad cell, and gets the general error. In a source with types,
    text suggests that the job gives the column the wrong role, so the error says `problem`.
    """
    return cells.as_numbers(column, rules) if rules.dialect else cells.as_numbers(column, rules, problem)


def sample_weights(column: pa.Array, rules: ValueRules) -> np.ndarray:
    column = _parsed(column, rules, _WEIGHT)
    values = numbers(column, _WEIGHT)
    refuse(column, ~((values >= 0) & (values <= _LARGEST)), "a sample's weight must be finite, and not negative")
    return values.astype(np.float32)


def extra(column: pa.Array, rules: ValueRules) -> np.ndarray:
    """Returns one of `data.extra_columns` as float32, with NaN for a missing value."""
    column = _parsed(column, rules, _EXTRA)
    values = numbers(column, _EXTRA)
    refuse(column, np.abs(values) > _LARGEST, "it must be finite in float32; make it null if it is unknown")
    return values.astype(np.float32)


def vector_items(column: pa.Array, rules: ValueRules) -> tuple[np.ndarray, pa.Array, np.ndarray]:
    """Returns where each row's items start, all items, and for each row whether its whole vector is missing."""
    cells_or_lists = unwrapped(lists.split(column, None, rules))
    offsets, items = flattened(cells_or_lists)
    is_missing = cells_or_lists.is_null().to_numpy(zero_copy_only=False)
    # Text has no lists of its own, so a missing cell arrives as one missing item.
    if len(single := np.flatnonzero(np.diff(offsets) == 1)):
        is_missing[single] = cells.are_missing(items.take(offsets[single]), rules)
    return offsets, items, is_missing


def dense_vectors(column: pa.Array, width: int, transform: str, rules: ValueRules) -> np.ndarray:
    """Returns a dense column of lists as [position, sample]. All values of a missing list count as missing."""
    offsets, items, is_missing = vector_items(column, rules)
    lengths = np.diff(offsets)
    if len(wrong := np.flatnonzero(~is_missing & (lengths != width))):
        problem = f"it has {counted(lengths[wrong[0]], 'value')}, and the column's vectors have {width:,}"
        raise BadValueError(wrong, f"{problem}; give that many, or null if the vector is unknown")
    if rules.dialect or holds_text(column):  # programs write lists with decimal points, whatever the other cells have
        rules = replace(rules, decimal=".")
    with by_sample(offsets):
        values = _dense_values(items, transform, rules)
    vectors = np.full((len(column), width), np.nan if transform == "later" else 0, np.float32)
    vectors[~is_missing] = values[np.repeat(~is_missing, lengths)].reshape(-1, width)
    return vectors.T


def dense(column: pa.Array, transform: str, rules: ValueRules) -> np.ndarray:
    """Returns a dense column as float32. A missing value becomes 0, but stays NaN if `transform` is `later`."""
    if isinstance(column.type, LIST_TYPES) and column.null_count < len(column):
        refuse_type("lists", _NO_WIDTH)
    return _dense_values(column, transform, rules)


def _dense_values(column: pa.Array, transform: str, rules: ValueRules) -> np.ndarray:
    column = _parsed(column, rules, _DENSE)
    values = numbers(column, _DENSE)
    if transform == "log1p":
        found, others = _logarithms_of_counts(values, _LOGARITHMS)
        if not len(others):
            return found
        found[others] = _transformed(values[others], transform)
    else:
        found = _transformed(values, transform)
    refuse(column, np.isinf(found), "a dense value must be finite in float32; make it null if it is unknown")
    return found


@numba.njit(types.Tuple((types.float32[::1], types.int64[::1]))(_FLOATS, types.float32[::1]), cache=True, nogil=True)
def _logarithms_of_counts(values: np.ndarray, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Looks up the values that are small counts or missing. Also returns the indexes of the others."""
    found = np.empty(len(values), np.float32)
    others = np.empty(len(values) + 1, np.int64)
    count = 0
    for index, value in enumerate(values):
        number = np.uint64(np.int64(np.fmin(abs(value), _COUNTS - 1))) * np.uint64(value == value)
        found[index] = table[number]
        others[count] = index
        # Only the bits tell -0.0 from 0.0.
        count += (np.float64(number).view(np.uint64) != np.float64(value).view(np.uint64)) & (value == value)
    return found, others[:count]


@np.errstate(over="ignore")
def _transformed(values: np.ndarray, transform: str) -> np.ndarray:
    """A result that float32 cannot hold is infinite."""
    # Round to float32 first where the value fits, so that a file of float64 gives the same result as one of float32.
    narrow = values.astype(np.float32)
    values = np.where(np.isinf(narrow), values, narrow)
    if transform != "later":
        values[np.isnan(values)] = 0.0
    if transform == "log1p":
        values = np.copysign(np.log1p(np.abs(values)), values)
    return values.astype(np.float32)


def bags(
    column: pa.Array,
    way: str | Callable[[pa.Array], np.ndarray],
    table_rows: int,
    max_length: int | None = None,
    weights: pa.Array | None = None,
) -> Bags:
    """Returns the table rows for a column of ids or of lists of ids, which have been through `ids.normalized`.

    Missing ids are left out, and a bag longer than `max_length` keeps its last ids. `way` is `hash`, `index`, or a
    function from the ids' text to their rows.
    """
    offsets, values = flattened(column)
    values = plain(values)
    if len(values) > MAX_LIST_IDS and (long := np.flatnonzero(np.diff(offsets) > MAX_LIST_IDS)).size:
        raise BadValueError(long, f"it has {np.diff(offsets)[long[0]]:,} ids, and the limit is {MAX_LIST_IDS:,}")
    kept = present(values)
    factors = None if weights is None else _weights(weights, offsets, kept)
    if max_length is not None:
        before = np.concatenate([[0], np.cumsum(kept)])
        ids_to_end_of_bag = np.repeat(before[offsets[1:]], np.diff(offsets)) - before[:-1]
        kept = kept & (ids_to_end_of_bag <= max_length)
    with by_sample(offsets):
        if not kept.any():
            rows = np.empty(0, np.uint32)
        elif way == "hash" and values.type == pa.large_binary():
            rows = hashed_rows(*buffers(values), kept, table_rows)
        else:
            with _by_index_among(np.flatnonzero(kept)):
                kept_values = values if kept.all() else values.filter(kept)
                if callable(way):
                    rows = way(ids.as_text(kept_values))
                elif way == "hash":
                    rows = hashed_rows(*buffers(ids.as_text(kept_values)), np.ones(len(kept_values), bool), table_rows)
                else:
                    rows = _indexes(kept_values, table_rows).astype(np.uint32)
    if len(rows) < len(values):
        offsets = _kept_before(kept, offsets)
        if factors is not None:
            factors = factors[kept]
    return Bags(offsets, rows, factors)


@numba.njit(types.int64[::1](types.bool[::1], types.int64[::1]), cache=True, nogil=True)
def _kept_before(kept: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Returns the number of kept values before each place."""
    before = np.empty(len(kept) + 1, np.int64)
    count = 0
    for index, is_kept in enumerate(kept):
        before[index] = count
        count += is_kept
    before[-1] = count
    found = np.empty_like(places)
    for index, place in enumerate(places):
        found[index] = before[np.uint64(place)]
    return found


@contextmanager
def _by_index_among(indexes: np.ndarray) -> Iterator[None]:
    """Turns an error's indexes among the values at `indexes` into indexes among all values."""
    try:
        yield
    except BadValueError as error:
        raise BadValueError(indexes[error.rows], str(error), error.whole_column) from None


def _weights(column: pa.Array, id_offsets: np.ndarray, needed: np.ndarray) -> np.ndarray:
    """Returns a weight for each id. `needed` tells which ids are present."""
    offsets, values = flattened(column)
    id_counts = np.diff(id_offsets)
    weight_counts = np.diff(offsets)
    equal = id_counts == weight_counts
    if not equal.all():
        # Formats differ in whether an empty cell is an empty list or one missing value.
        needed_before = np.concatenate([[0], np.cumsum(needed)])
        is_empty = (np.diff(needed_before[id_offsets]) == 0) & (id_counts <= 1) & (weight_counts <= 1)
        wrong = np.flatnonzero(~equal & ~is_empty)
        if len(wrong):
            counts = f"{id_counts[wrong[0]]} ids and {weight_counts[wrong[0]]} weights"
            raise BadValueError(wrong, f"it has {counts}; give one weight for each id")
    with by_sample(offsets):
        factors = numbers(values, "its weights must be numbers")
        used = np.zeros(len(values), bool)
        used[np.repeat(equal, weight_counts)] = needed[np.repeat(equal, id_counts)]
        refuse(values, used & ~(np.abs(factors) <= _LARGEST), "its weights must be finite numbers")
    weights = np.zeros(len(needed), np.float32)
    weights[needed] = factors[used]
    return weights


def hashes_of(text: pa.Array) -> np.ndarray:
    """Returns the 64-bit hash of each value of a large_binary array."""
    return hashes(*buffers(text)) if len(text) else np.empty(0, np.uint64)


def _indexes(values: pa.Array, table_rows: int) -> np.ndarray:
    """Returns the ids of an `ids: index` table as numbers, after checking that each is one of its rows."""
    problem = f"with `ids: index` an id is a whole number from 0 to {table_rows - 1}"
    if values.type == pa.large_binary():
        digits = pc.match_substring_regex(values, r"^[0-9]{1,18}$").to_numpy(zero_copy_only=False)
        refuse(values, ~digits, f"{problem}; use `ids: hash` for text")
        values = values.cast(pa.large_string()).cast(pa.int64())
    amounts = values.to_numpy() if pa.types.is_integer(values.type) else numbers(values, problem)
    wrong = (amounts < 0) | (amounts >= table_rows)
    if amounts.dtype.kind == "f":
        wrong |= amounts != np.floor(amounts)
    refuse(values, wrong, f"{problem}; raise the table's `rows`, or use `ids: hash`")
    return amounts
