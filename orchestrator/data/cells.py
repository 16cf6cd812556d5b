"""Reads values as numbers, whether they are given in a numeric type or as text."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data import arrays, plain_text
from orchestrator.data.arrays import matches, refuse
from orchestrator.data.dialect import GROUPED
from orchestrator.data.rules import ValueRules

#: These texts count as missing only in a column of numbers. Among ids, NA may well be Namibia.
NO_NUMBER = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", "\\n")
NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_GROUP_SPACE = r"[ '\x{a0}\x{202f}]"
_SPACED_NUMBER = rf"^[-+]?\d{{1,3}}({_GROUP_SPACE}\d{{3}})+([.,]\d*)?$"


def as_numbers(values: pa.Array, rules: ValueRules, problem: str = "a number is needed") -> pa.Array:
    """Returns the values in a numeric type, with null for missing ones. Other types are left for the caller to refuse.

    `problem` is what the error says about text that is no number.
    """
    if rules.version == 1:
        return _parsed(values, rules, problem) if rules.dialect and arrays.is_text(values) else values
    if arrays.holds_text(values):
        return _without_markers(_parsed(values, rules, problem), rules)
    values = arrays.decoded(values)
    if isinstance(values.type, pa.Bool8Type):
        values = pc.not_equal(values.storage, 0)
    values = arrays.unwrapped(values)
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.large_string()).cast(pa.float64())  # Arrow's direct cast misses the nearest float
    return _without_markers(values, rules)


def are_missing(values: pa.Array, rules: ValueRules) -> np.ndarray:
    """Tells for each value whether it stands for a missing number. Unlike `as_numbers`, it refuses none."""
    values = arrays.plain(values)
    missing = ~arrays.present(values)
    if values.type == pa.large_binary():
        words = pc.ascii_trim_whitespace(values.view(pa.large_string()))
        for text, markers in ((pc.ascii_lower(words), NO_NUMBER), (words, rules.missing)):
            missing |= pc.is_in(text, pa.array(markers, text.type)).to_numpy(zero_copy_only=False)
    return missing


def numeric_markers(rules: ValueRules) -> list[float]:
    """The markers of `data.text.missing` that are numbers."""
    markers = []
    for marker in rules.missing:
        with suppress(ValueError):
            markers.append(float(marker.replace(rules.decimal or ".", ".")))
    return markers


def _without_markers(values: pa.Array, rules: ValueRules) -> pa.Array:
    """Makes null the values that `data.text.missing` lists. They are compared as numbers, so -999 is also -999.0."""
    markers = numeric_markers(rules)
    is_float = pa.types.is_floating(values.type)
    if not markers or not (is_float or pa.types.is_integer(values.type) or pa.types.is_boolean(values.type)):
        return values
    with np.errstate(over="ignore"):
        as_stored = np.array(markers, f"float{values.type.bit_width}" if is_float else "float64")
    amounts = arrays.numbers(values, "")
    return pa.array(amounts, mask=np.isnan(amounts) | np.isin(amounts, as_stored))


def _parsed(values: pa.Array, rules: ValueRules, problem: str) -> pa.Array:
    """Parses text as float64. It accepts digits grouped in thousands, the words for a missing number, and booleans."""
    cells = arrays.as_strings(values, problem)
    mark = rules.decimal or "."
    other_mark = "," if mark == "." else "."
    # Between semicolons, 1.234 is as likely a thousand as not, unless the file shows elsewhere which it means.
    has_semicolons = rules.dialect is not None and rules.dialect.separator == ";"
    if rules.decimal:
        possible_marks = []
    elif has_semicolons:
        possible_marks = [".", ","]
    else:
        possible_marks = ["."]
    if mark == "." and "," not in possible_marks:
        if (whole := plain_text.whole_numbers(cells)) is not None:
            return whole
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.float64())

    text = pc.utf8_trim_whitespace(cells)
    if rules.version > 1 and rules.missing:
        text = pc.if_else(pc.is_in(text, pa.array(rules.missing, text.type)), None, text)
    for possible in possible_marks:
        doubtful = matches(text, GROUPED[possible])
        refuse(cells, doubtful, "it could be a fraction or thousands; set data.text.decimal to '.' or ','")
    text = pc.replace_substring(pc.utf8_lower(text), "\u2212", "-")
    text = _without_group_spaces(text, rules)
    text = pc.if_else(pc.is_in(text, pa.array(NO_NUMBER, text.type)), None, text)
    text = pc.if_else(pc.match_substring_regex(text, GROUPED[mark]), pc.replace_substring(text, other_mark, ""), text)
    has_other_mark = matches(text, rf"^[-+]?[\d.,]*\{other_mark}[\d.,]*$")
    refuse(cells, has_other_mark, f"the decimal mark here is '{mark}' (data.text.decimal)")
    text = pc.replace_substring(text, mark, ".")
    for word, number in (("true", "1"), ("false", "0")):
        text = pc.if_else(pc.equal(text, word), pa.scalar(number, text.type), text)
    refuse(cells, text.is_valid().to_numpy(zero_copy_only=False) & ~matches(text, NUMBER), problem)
    return pc.utf8_ltrim(text, "+").cast(pa.float64())


def _without_group_spaces(text: pa.Array, rules: ValueRules) -> pa.Array:
    """Turns `1 234 567` into `1234567`. Version 1 also joins `11 1234`, which is a list and not a number."""
    if rules.version == 1:
        return pc.replace_substring_regex(text, rf"(\d){_GROUP_SPACE}(\d{{3}})", r"\1\2")
    spaced = matches(text, _SPACED_NUMBER)
    if not spaced.any():
        return text
    return pc.if_else(spaced, pc.replace_substring_regex(text, _GROUP_SPACE, ""), text)
