"""The quick ways through text give what Python's own `split` and `float` give, or nothing."""

import re

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.data.plain_text import split_lines, whole_numbers

CELLS = st.text("ab é\0", max_size=3) | st.text("xyz", min_size=14, max_size=70)


@given(st.lists(st.lists(CELLS, min_size=3, max_size=3), min_size=1, max_size=5), st.integers(1, 40), st.booleans())
def test_lines_of_one_width_are_split(rows, times, ends_its_line):
    rows *= times
    content = "\n".join(map(",".join, rows)) + "\n" * ends_its_line
    columns = split_lines(content.encode(), ",", 3, [2, 0])
    for column, field in zip(columns, (2, 0), strict=True):
        column.validate(full=True)
        assert column.to_pylist() == [row[field] or None for row in rows]


@settings(max_examples=300)
@given(st.text("a,\n", min_size=1, max_size=12))
def test_a_line_of_another_width_is_left_to_arrow(text):
    is_regular = all(line.count(",") == 1 for line in text.removesuffix("\n").split("\n"))
    assert (split_lines(text.encode(), ",", 2, [0]) is not None) == is_regular


@settings(max_examples=500)
@given(st.lists(st.none() | st.integers(-(10**9), 10**9).map(str) | st.text("-+0179/:.\0é", max_size=4), max_size=3))
def test_whole_numbers_are_read_and_nothing_else_is(cells):
    found = whole_numbers(pa.array(cells, pa.large_string()))
    if cells and all(cell is None or re.fullmatch(r"-?\d{1,8}", cell) for cell in cells):
        assert repr(found.to_pylist()) == repr([cell and float(cell) for cell in cells])  # `repr` tells -0.0 from 0.0
    else:
        assert found is None
