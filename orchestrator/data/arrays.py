"""Helpers for Arrow arrays of any layout, and the error that names a bad value in one."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.arrow_types import LIST_TYPES

_TEXT = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())
_PLAIN = (pa.large_binary(), pa.float64())
#: With these bits set, any float64 is NaN.
_NAN_BITS = np.uint64(0x7FF8 << 48)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")


class BadValueError(Exception):
    """Some rows of a column hold unusable values. The message describes the first, and the caller adds its place."""

    def __init__(self, rows: np.ndarray, problem: str, whole_column: bool = False) -> None:
        super().__init__(problem)
        self.rows = rows
        #: Whether the column has the wrong type, in which case leaving rows out does not help.
        self.whole_column = whole_column


def refuse(values: pa.Array, wrong: np.ndarray, problem: str) -> None:
    """Raises an error about the values for which `wrong` is true, if there are any."""
    if wrong.any():
        _raise_about(values, np.flatnonzero(wrong), problem)


def refuse_type(kind: object, problem: str) -> NoReturn:
    """Raises an error about a whole column, which holds values of the wrong `kind`."""
    raise BadValueError(np.zeros(1, int), f"it holds {kind}, but {problem}", whole_column=True)


def _raise_about(values: pa.Array, rows: np.ndarray, problem: str, whole_column: bool = False) -> NoReturn:
    value = values[int(rows[0])].as_py()
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if value is None:
        shown = "null"
    elif isinstance(value, str):
        shown = repr(value)
    else:
        shown = str(value)
    raise BadValueError(rows, f"the value is {shown[:80]}: {problem}", whole_column)


@contextmanager
def by_sample(offsets: np.ndarray) -> Iterator[None]:
    """Turns an error about a flattened value into one about its sample."""
    try:
        yield
    except BadValueError as error:
        samples = np.searchsorted(offsets, error.rows, "right") - 1
        raise BadValueError(samples, str(error), error.whole_column) from None


def decoded(values: pa.Array) -> pa.Array:
    """Returns the values without their dictionary or run-end encoding."""
    if pa.types.is_dictionary(values.type):
        dictionary = values.dictionary
        if dictionary.type in _TEXT:  # Arrow cannot take values from the view layouts
            dictionary = dictionary.cast(pa.large_binary())
        return dictionary.take(values.indices)
    if pa.types.is_run_end_encoded(values.type):
        return pc.run_end_decode(values)
    return values


def unwrapped(values: pa.Array) -> pa.Array:
    """Returns the values as they are stored, without an encoding or an extension type."""
    values = decoded(values)
    return unwrapped(values.storage) if isinstance(values, pa.ExtensionArray) else values


def plain(values: pa.Array) -> pa.Array:
    """Returns the same values in fewer types: all text and bytes as large_binary, and all floats as float64."""
    if values.type in _PLAIN:
        return values
    if values.type == pa.large_string():
        return values.view(pa.large_binary())
    values = unwrapped(values)
    if values.type in _TEXT or pa.types.is_fixed_size_binary(values.type):
        return values.cast(pa.large_binary())
    return values.cast(pa.float64()) if pa.types.is_floating(values.type) else values


def is_text(values: pa.Array) -> bool:
    """Tells whether the values have one of Arrow's string or binary types, with or without a dictionary."""
    kind = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
    return kind in _TEXT


def holds_text(values: pa.Array) -> bool:
    """Tells whether the values are text or bytes in any layout, which includes JSON and bytes of a fixed size."""
    if is_text(values):
        return True
    values = decoded(values)
    if isinstance(values.type, pa.UuidType):
        return False
    if isinstance(values, pa.ExtensionArray):
        return holds_text(values.storage)
    return is_text(values) or pa.types.is_fixed_size_binary(values.type)


def readable(raw: bytes) -> str | None:
    """Returns the text of a value, or None for binary data such as a digest or a packed integer."""
    try:
        text = raw.decode()
    except UnicodeDecodeError:
        return None
    return None if _CONTROL_CHARACTER.search(text) else text


def is_utf8(text: pa.Array) -> np.ndarray:
    """Tells for each value of a large_binary array whether it is valid UTF-8."""
    try:
        text.cast(pa.large_string())
    except pa.ArrowInvalid:
        return np.array([raw is None or raw.decode(errors="ignore").encode() == raw for raw in text.to_pylist()])
    return np.ones(len(text), bool)


def as_strings(values: pa.Array, problem: str) -> pa.Array:
    """Returns text or bytes as large_string, and refuses bytes that are not UTF-8."""
    if values.type == pa.large_string():
        return values
    text = plain(values)
    refuse(text, ~is_utf8(text), problem)
    return text.view(pa.large_string())


def present(values: pa.Array) -> np.ndarray:
    """Tells for each value whether it is neither null, nor NaN, nor empty text. The values must come from `plain`."""
    if values.type != pa.large_binary() or not len(values):
        return ~values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    offsets = buffers(values)[1]
    filled = offsets[1:] > offsets[:-1]
    if values.null_count:
        filled &= _is_valid(values)
    return filled


def _is_valid(values: pa.Array) -> np.ndarray:
    """Unpacks the validity bitmap, which the array must have."""
    bitmap = np.frombuffer(values.buffers()[0], np.uint8, (values.offset + len(values) + 7) // 8)
    return np.unpackbits(bitmap, bitorder="little").view(bool)[values.offset : values.offset + len(values)]


def buffers(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bytes of a large_binary or large_string array, and where each value starts in them."""
    _, offsets, content = text.buffers()
    starts = np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1]
    return np.frombuffer(content or b"", np.uint8), starts


def has_byte(text: pa.Array, character: str) -> bool:
    """Tells whether any value may hold an ASCII character. This is far faster than a regular expression."""
    content = text.buffers()[2]
    return content is not None and character.encode() in content.to_pybytes()


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    """Tells for each value whether the pattern occurs in it. A null does not match."""
    return pc.match_substring_regex(text, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def flattened(column: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Returns where each sample's values start, and all values. A column without lists has one value a sample."""
    offsets = np.arange(len(column) + 1, dtype=np.int64)
    lists = unwrapped(column)
    if not isinstance(lists.type, LIST_TYPES):
        return offsets, column
    np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy(), out=offsets[1:])
    return offsets, lists.flatten()


def numbers(column: pa.Array, problem: str) -> np.ndarray:
    """Returns a column of a numeric type as float64, with NaN for null."""
    values = plain(column)
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    if values.null_count == len(values):
        return np.full(len(values), np.nan)
    if not any(is_kind(values.type) for is_kind in kinds):
        rows = np.flatnonzero(values.is_valid())
        _raise_about(values, rows, f"it holds {column.type}, but {problem}", whole_column=True)
    floats = values if values.type == pa.float64() else values.cast(pa.float64(), safe=False)
    if not floats.null_count:
        return floats.to_numpy()
    # Arrow's own conversion decides for each value in turn, which takes several times as long.
    stored = np.frombuffer(floats.buffers()[1], np.uint64, len(floats), 8 * floats.offset)
    return (stored | ~_is_valid(floats) * _NAN_BITS).view(np.float64)
