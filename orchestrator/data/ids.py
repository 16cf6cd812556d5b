"""Normalizes ids, so that an id has one canonical form whatever file format or type it comes in.

Stored runs depend on these rules, so the rules of a `behavior_version` never change.

`normalized` applies the rules and `as_text` gives the bytes that are hashed or looked up. `docs/job-file.md` lists the
rules of version 2. Version 1 takes text as it is written, except that a cell `260.0` of a text file is `260`.
"""

import math
import re
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal

import numba
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import types

from orchestrator.data import arrays
from orchestrator.data.rules import ValueRules

NOT_WHOLE = "an id is whole, or text"
_WRONG_TYPE = "an id is an integer or text"
#: By a float's width in bits, the power of 2 below which it holds every integer.
_EXACT_BITS = {16: 11, 32: 24, 64: 53}
_FLOAT64_DIGITS = 17
#: Spreadsheets and C's `%g` print six digits of a number.
_FIRST_SHORTENED = 10**6

_BOOLEANS = {"true": "1", "false": "0"}
_NAN = ("nan", "NaN")
_WHOLE = re.compile(r"(-?[1-9]\d*)\.0*|-?0(?:\.0*)?", re.ASCII)
#: It needs a point or a signed exponent, so that a hex id such as 1234e567 is not taken for a number.
_SCIENTIFIC = re.compile(r"-?\d(?:\.\d{0,80}[eE][-+]?|[eE][-+])\d{1,3}", re.ASCII)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.000", re.ASCII)
_TIME = re.compile(r"(\d\d:\d\d:\d\d)(\.\d{1,9})", re.ASCII)
_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d)?)(\.\d{1,9})?(Z|[-+]\d\d(?::?\d\d)?)?", re.ASCII)
_BYTES_LITERAL = re.compile(r"""b(['"])((?:[ -\[\]-~]|\\[\\'nrt]|\\x[0-9a-f]{2})*)\1""")
#: As a cell, `[deleted]` is a list of one id. It must be that same id as a key, or inside a list.
_WORD_IN_BRACKETS = re.compile(r"""\[([^\s,'"\[\]]+)\]""")

Warn = Callable[[str], None]


def _ignore(warning: str) -> None:
    pass


def normalized(values: pa.Array, rules: ValueRules, warn: Warn = _ignore) -> pa.Array:
    """Returns single ids in their canonical form, as integers or as large_binary. A missing id is null or empty.

    Version 1 leaves other types as they are, for `as_text`. `warn` is told if the ids may have lost digits.
    """
    if rules.version == 1:
        return _normalized_by_version_1(values, rules, warn)
    if arrays.holds_text(values):
        forms = _from_text(arrays.plain(values), rules.decimal, warn)
    else:
        forms = _from_other_type(values, warn)
    return _without_markers(forms, rules)


def as_text(ids: pa.Array) -> pa.Array:
    """Returns `normalized` ids as large_binary."""
    kind = ids.type
    if kind == pa.large_binary():
        return ids
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        ids = _from_floats(ids)  # only version 1 brings decimals here, and it tests them as floats
    elif pa.types.is_boolean(kind):
        ids = ids.cast(pa.int8())
    elif not pa.types.is_integer(kind) and not pa.types.is_null(kind):
        arrays.refuse_type(kind, _WRONG_TYPE)
    return ids.cast(pa.large_string()).view(pa.large_binary())


def as_words(values: pa.Array, rules: ValueRules) -> pa.Array:
    """Returns values as the text that a job file names them by. Unlike an id, such a value may be a fraction."""
    stored = arrays.unwrapped(values)
    if pa.types.is_nested(stored.type):
        arrays.refuse_type(values.type, "one value is needed")
    if rules.version == 1:
        return normalized(values, rules).cast(pa.large_string())
    if pa.types.is_floating(stored.type) or pa.types.is_decimal(stored.type):
        forms = _without_markers(_from_text(_printed(stored), "."), rules)
    else:
        forms = as_text(normalized(values, rules))
    words = arrays.as_strings(pc.if_else(arrays.present(forms), forms, None), "it is not UTF-8 text")
    mark = "[.,]" if rules.decimal == "," else r"\."
    return pc.replace_substring_regex(words, rf"^(-?\d+){mark}(\d*[1-9])0*$", r"\1.\2")


def check_field(field: pa.Field, rules: ValueRules) -> None:
    """Refuses pandas' periods. They are stored as a count since 1970, which no text of theirs would match."""
    registered = getattr(field.type, "extension_name", "")
    unregistered = (field.metadata or {}).get(b"ARROW:extension:name", b"")
    if rules.version > 1 and (registered == "pandas.period" or unregistered == b"pandas.period"):
        arrays.refuse_type("pandas periods", f"{_WRONG_TYPE}; convert them with astype(str)")


def _normalized_by_version_1(values: pa.Array, rules: ValueRules, warn: Warn) -> pa.Array:
    _check_float_width(arrays.unwrapped(values), warn)
    values = arrays.plain(values)
    if rules.dialect and values.type == pa.large_binary():
        return _without_zero_fraction(values, rules.decimal or ".")
    return values


def _without_markers(forms: pa.Array, rules: ValueRules) -> pa.Array:
    """Makes null the ids that `data.text.missing` lists."""
    if not rules.missing:
        return forms
    markers = _from_text(pa.array(rules.missing, pa.large_binary()), rules.decimal)
    if pa.types.is_integer(forms.type) and not arrays.matches(markers, r"^-?\d+$").any():
        return forms
    return pc.if_else(pc.is_in(as_text(forms), markers), None, forms)


# Types other than text


def _from_other_type(values: pa.Array, warn: Warn) -> pa.Array:
    values = arrays.decoded(values)
    kind = values.type
    if pa.types.is_integer(kind):
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), pa.large_binary())
    if isinstance(kind, pa.UuidType):
        return _each_distinct(arrays.plain(values), lambda raw: str(uuid.UUID(bytes=raw)).encode())
    if isinstance(kind, pa.Bool8Type):
        return pc.not_equal(values.storage, 0).cast(pa.int8())
    if isinstance(values, pa.ExtensionArray):
        return _from_other_type(values.storage, warn)
    if pa.types.is_boolean(kind):
        return values.cast(pa.int8())
    if pa.types.is_floating(kind):
        _check_float_width(values, warn)
        return _from_floats(values)
    if pa.types.is_decimal(kind):
        forms = _from_text(_printed(values), ".")
        arrays.refuse(values, arrays.matches(forms, "[.E]"), NOT_WHOLE)
        return forms
    if pa.types.is_timestamp(kind):
        in_utc = values.cast(pa.timestamp(kind.unit))
        return _from_text(_printed(in_utc), ".")
    if pa.types.is_date(kind) or pa.types.is_time(kind):
        return _from_text(_printed(values), ".")
    arrays.refuse_type(kind, _WRONG_TYPE)


def _printed(values: pa.Array) -> pa.Array:
    """Returns Arrow's own text for the values, as large_binary."""
    if pa.types.is_decimal(values.type) and values.type.scale < 0:
        values = values.cast(pa.decimal256(76, 0))  # so that all digits are printed
    return values.cast(pa.large_string()).view(pa.large_binary())


def _from_floats(values: pa.Array) -> pa.Array:
    amounts = arrays.numbers(values, _WRONG_TYPE)
    missing = np.isnan(amounts)
    amounts = np.where(missing, 0, amounts)
    arrays.refuse(values, np.isinf(amounts) | (amounts != np.floor(amounts)), NOT_WHOLE)
    if np.abs(amounts).max(initial=0) < 2**53:
        return pa.array(amounts.astype(np.int64), mask=missing)
    digits = [None if absent else str(int(value)) for value, absent in zip(values.to_pylist(), missing, strict=True)]
    return pa.array(digits, pa.large_binary())


def _check_float_width(values: pa.Array, warn: Warn) -> None:
    """Warns if ids are stored as floats that are too narrow to tell them apart."""
    if not pa.types.is_floating(values.type):
        return
    bits = _EXACT_BITS[values.type.bit_width]
    amounts = arrays.numbers(values, _WRONG_TYPE)
    too_large = amounts[np.isfinite(amounts) & (np.abs(amounts) >= 2**bits)]
    if len(too_large):
        warn(
            f"its ids are stored as float{values.type.bit_width}, which rounds those above 2^{bits}, such as "
            f"{too_large[0]:.0f}. Different ids may have become one. Store them as integers or text"
        )


# Text


def _from_text(text: pa.Array, decimal: str | None, warn: Warn = _ignore) -> pa.Array:
    """Normalizes text. Most ids are canonical already, so only those that `_scan` picks out go through `_form`."""
    picked = _may_change(text)
    if picked.any() and arrays.has_byte(text, decimal or "."):
        text = _without_zero_fraction(text, decimal or ".")  # the commonest change, which Arrow makes faster
        picked = _may_change(text)
    if not picked.any():
        return text
    written = text.filter(picked)
    _check_scientific_notation(written, warn)
    forms = _each_distinct(written, lambda raw: _form(raw, decimal))
    return pc.replace_with_mask(text, picked, forms)


def _without_zero_fraction(text: pa.Array, mark: str) -> pa.Array:
    if not arrays.has_byte(text, mark):
        return text
    return pc.replace_substring_regex(text, rf"^(-?[1-9]\d*|0){re.escape(mark)}0+$", r"\1")


def _each_distinct(values: pa.Array, change: Callable[[bytes], bytes]) -> pa.Array:
    """Applies a Python function to every value, calling it once for each distinct one."""
    encoded = values.dictionary_encode()
    changed = [change(raw) for raw in encoded.dictionary.to_pylist()]
    return pa.array(changed, pa.large_binary()).take(encoded.indices)


def _form(raw: bytes, decimal: str | None) -> bytes:
    """Returns the canonical form of an id that is given as text. `_scan` must pick out all that this changes."""
    text = arrays.readable(raw)
    if text is None:
        return raw
    text = text.strip()
    if match := _BYTES_LITERAL.fullmatch(text):
        return _form(match[2].encode().decode("unicode_escape").encode("latin-1"), decimal)
    if match := _WORD_IN_BRACKETS.fullmatch(text):
        return _form(match[1].encode(), decimal)
    if text in _NAN:
        return b""
    form = _BOOLEANS.get(text.lower()) or _whole_number(text, decimal) or _point_in_time(text) or text
    return form.encode()


def _whole_number(text: str, decimal: str | None) -> str | None:
    """Returns the plain digits of a whole number such as `260.0` or `2.6e2`, or None for any other text."""
    if decimal == ",":
        if _THOUSANDS.fullmatch(text):
            return None
        text = text.replace(",", ".")
    if match := _WHOLE.fullmatch(text):
        return match[1] or "0"
    if not _SCIENTIFIC.fullmatch(text) or math.isinf(float(text)):
        return None
    number = Decimal(text)
    if number != int(number):
        return None
    if len(number.as_tuple().digits) <= _FLOAT64_DIGITS:
        return str(int(float(text)))  # this is how a float is printed, and it stands for that float's exact value
    return str(int(number))


def _point_in_time(text: str) -> str | None:
    """Returns the canonical form of a time or a timestamp, the latter in UTC, or None for any other text."""
    if match := _TIME.fullmatch(text):
        return match[1] + _shortest_fraction(match[2])
    match = _TIMESTAMP.fullmatch(text)
    if not match:
        return None
    try:
        moment = datetime.fromisoformat(match[1] + (match[3] or "Z")).astimezone(UTC)
    except (ValueError, OverflowError):
        return None
    form = moment.replace(tzinfo=None).isoformat(" ") + _shortest_fraction(match[2] or "")
    return form.removesuffix(" 00:00:00")  # pandas writes only the dates of a column that is all midnights


def _shortest_fraction(fraction: str) -> str:
    return fraction.rstrip("0").rstrip(".")


def _check_scientific_notation(text: pa.Array, warn: Warn) -> None:
    """Warns if ids in scientific notation seem to have lost digits.

    Spark and Arrow print whole floats in this notation too, but with all their digits, so those get no warning.
    """
    if not arrays.has_byte(text, "e") and not arrays.has_byte(text, "E"):
        return
    cells = (raw.decode(errors="replace").strip() for raw in text.unique().to_pylist())
    pointed = (cell.replace(",", ".") for cell in cells)
    numbers = {cell: Decimal(cell) for cell in pointed if _SCIENTIFIC.fullmatch(cell)}
    too_large = [cell for cell, number in numbers.items() if abs(number) >= 2**53]
    long = {cell: number for cell, number in numbers.items() if abs(number) >= _FIRST_SHORTENED}
    shortened = [cell for cell, number in long.items() if int(number.as_tuple().exponent) > 0]
    if too_large or 2 * len(shortened) > len(long):
        warn(
            f"its ids are written like {(too_large or shortened)[0]}, which may have lost digits. Different ids may "
            "have become one. Write the file again from its source, with all their digits"
        )


def _may_change(text: pa.Array) -> np.ndarray:
    return _scan(*arrays.buffers(text)) if len(text) else np.zeros(0, bool)


# Each byte belongs to one of these classes, or to none if numbers and times may hold it.
_OTHER, _PUNCTUATION, _MINUS = 1, 2, 4
_CLASSES = np.full(256, _OTHER, np.uint8)
_CLASSES[list(b"0123456789eETZ ")] = 0
_CLASSES[list(b".,:+")] = _PUNCTUATION
_CLASSES[ord("-")] = _MINUS
_LOWER_CASE = 0x20
_BYTES = types.Array(types.uint8, 1, "C", readonly=True)
_OFFSETS = types.Array(types.int64, 1, "C", readonly=True)


@numba.njit(inline="always")
def _starts_wide_space(first: int, second: int) -> bool:
    """Tells whether two bytes may begin one of the spaces beyond ASCII."""
    pair = first * 256 + second
    return pair == 0xC285 or pair == 0xC2A0 or pair == 0xE19A or pair == 0xE280 or pair == 0xE281 or pair == 0xE380


@numba.njit
def _only_hex_digits(content: np.ndarray) -> bool:
    """Tells whether all bytes are 0-9 or a-f. The loop vectorizes, so decimal and hex ids cost almost nothing."""
    other = False
    for at in range(len(content)):
        is_digit = np.uint8(content[at] - ord("0")) < 10
        is_letter = np.uint8(content[at] - ord("a")) < 6
        other |= not (is_digit | is_letter)
    return not other


@numba.njit(types.bool[::1](_BYTES, _OFFSETS), cache=True, nogil=True)
def _scan(content: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Picks out the values that `_form` may change, and a few more."""
    picked = np.zeros(len(offsets) - 1, np.bool_)
    if _only_hex_digits(content[offsets[0] : offsets[-1]]):
        return picked
    for index in range(len(picked)):
        start = offsets[index]
        stop = offsets[index + 1]
        length = stop - start
        if length == 0:
            continue
        first = content[start]
        last = content[stop - 1]
        classes = 0
        for at in range(start, stop):
            classes |= _CLASSES[content[np.uint64(at)]]

        padded = first <= ord(" ") or last <= ord(" ")
        if length >= 2 and (first | last) >= 0x80:
            padded |= _starts_wide_space(first, content[start + 1]) or _starts_wide_space(content[stop - 2], last)
            padded |= length >= 3 and _starts_wide_space(content[stop - 3], content[stop - 2])
        enclosed = last == ord("]") or last == ord("'") or last == ord('"')
        word = 3 <= length <= 5 and (last | _LOWER_CASE == ord("e") or last | _LOWER_CASE == ord("n"))
        # Without other punctuation, a minus matters only in short texts such as -0 and 0E-9.
        number_or_time = classes & (_OTHER | _PUNCTUATION) == _PUNCTUATION or (length <= 7 and classes == _MINUS)
        picked[index] = padded or enclosed or word or number_or_time
    return picked
