"""What each value means under each behavior version. The literal values here are stored formats: they never change."""

import datetime
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.data import ids, python_values, vectors
from orchestrator.data.decode import Skipped, decode
from orchestrator.data.dialect import Dialect
from orchestrator.data.layout import IdColumn, Layout
from orchestrator.data.pieces import Piece
from orchestrator.data.rules import ValueRules
from orchestrator.errors import UserError
from orchestrator.job.data import Label, Text

CSV = Dialect()
MOMENT = datetime.datetime(2024, 1, 2, 3, 4, 5, 120_000)


def decoded(columns, version=2, dialect=None, missing=(), skipped=None, labels=(), dense=(), id_columns=()):
    layout = Layout(labels, None, dense, id_columns, Text(missing=missing), 0, version)
    batch = pa.record_batch(columns)
    piece = Piece(batch, np.arange(len(batch)), lambda row: f"row {row + 1}", dialect)
    return decode(piece, layout, skipped or Skipped(0))


def bags(values, separator=None, weights=None, **how):
    """Returns the text of each sample's ids as an exact table is asked for it, or their weights if there are any."""
    asked = []

    def vocabulary(text):
        asked.extend(raw.decode(errors="backslashreplace") for raw in text.to_pylist())
        return np.zeros(len(text), np.uint32)

    column = IdColumn("x", "x", "exact", 9, None, weights and "w", separator, vocabulary)
    _, (found,) = decoded({"x": values, "w": weights or values}, id_columns=(column,), **how)
    items = found.weights.tolist() if weights else asked
    return [items[start:stop] for start, stop in zip(found.offsets, found.offsets[1:], strict=False)]


def cells(*texts):
    return pa.array(texts, pa.large_string())


TEXT_FORMS = {
    "10": ["10", " 10", "10\t", "\u300010\xa0", "10.0", "10.", "10.000000000", "1e+01", "1.0E1", "1.e+01", "[10]"],
    "0": ["0.0", "-0.0", "-0", "0E-9", "False", "false", "FALSE"],
    "1": ["True", "true", "TRUE"],
    "-7": ["-7.0", "-7.000000000000000000e+00"],
    "123457000000": ["1.23457E+11"],
    "1152921504606846976": ["1.152921504606847e+18", "1152921504606846976.00"],
    "9007199254740993": ["9007199254740993.000000000", "9.007199254740993000e+15"],
    "2024-01-02": ["2024-01-02", "2024-01-02 00:00:00", "2024-01-02T00:00:00.000Z", "2024-01-01T19:00-05:00"],
    "2024-01-02 03:04:05.12": ["2024-01-02 03:04:05.120000", "2024-01-02 04:04:05.120000000+0100"],
    "03:04:00": ["03:04:00.000000"],
    "it's": ['b"it\'s"'],
    "Zoë": ["b'Zo\\xc3\\xab'"],
}
AS_WRITTEN = ["00123", "007.0", "1234e567", "1e5", "1E5", "1.10", "2.5", "1e-5", "1.0.0", "+5", "NA", "None", "Nan"]
AS_WRITTEN += ["New York", "ABC-def", "10,0", "2024-13-45 00:00:00", "1.5e+999", "[REC] 2 [2009]", "[a", "b'", "true."]


@pytest.mark.parametrize("dialect", [None, CSV])
def test_version_2_gives_text_one_form(dialect):
    for form, spellings in TEXT_FORMS.items():
        assert bags(cells(*spellings), dialect=dialect) == [[form]] * len(spellings)
    assert bags(cells(*AS_WRITTEN), dialect=dialect) == [[text] for text in AS_WRITTEN]
    assert bags(cells("", " ", None, "nan", "NaN"), dialect=dialect) == [[]] * 5


def test_with_a_decimal_comma_a_point_may_mark_thousands():
    found = bags(cells("10,0", "10.0", "1,000", "1.000", "1,5E+03"), dialect=Dialect(separator=";", decimal=","))
    assert found == [["10"], ["10"], ["1"], ["1.000"], ["1500"]]


NUMBER_TYPES = [pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMBER_TYPES += [pa.float16(), pa.float32(), pa.float64(), pa.decimal128(38, 9), pa.decimal256(60, 20)]
NUMBER_TYPES += [pa.string(), pa.large_string(), pa.string_view()]
TYPED_FORMS = [
    *((pa.array([15, None]).cast(kind), "15") for kind in NUMBER_TYPES),
    *((pa.array([b" 15 ", None], kind), "15") for kind in (pa.binary(), pa.binary(4), pa.binary_view())),
    (pa.array([Decimal(15), None], pa.decimal32(8, 2)), "15"),
    (pa.array([Decimal(0), None], pa.decimal64(18, 9)), "0"),
    (pa.array([Decimal(15 * 10**29), None], pa.decimal128(8, -29)), "15" + "0" * 29),
    (pa.array([Decimal(2**53 + 1), None], pa.decimal128(38, 9)), "9007199254740993"),
    (pa.array([2**64 - 1, None], pa.uint64()), "18446744073709551615"),
    (pa.array([2.0**60, float("nan")]), "1152921504606846976"),
    (pa.array([True, None]), "1"),
    (pa.array([2, None], pa.int8()).cast(pa.bool8()), "1"),
    (pa.array([MOMENT.date(), None], pa.date32()), "2024-01-02"),
    (pa.array([MOMENT.date(), None], pa.date64()), "2024-01-02"),
    (pa.array([MOMENT, None], pa.timestamp("ns")), "2024-01-02 03:04:05.12"),
    (pa.array([MOMENT, None], pa.timestamp("ms", "Europe/Berlin")), "2024-01-02 03:04:05.12"),
    (pa.array([MOMENT.time(), None], pa.time32("ms")), "03:04:05.12"),
    (pa.array([datetime.time(3, 4), None], pa.time64("ns")), "03:04:00"),
    (pa.array([uuid.UUID(int=171).bytes, None], pa.uuid()), "00000000-0000-0000-0000-0000000000ab"),
    (pa.array(["15.0", None], pa.json_()), "15"),
    (pa.array([15, None]).cast(pa.opaque(pa.int64(), "key", "vendor")), "15"),
    (pa.array([15.0, None]).dictionary_encode(), "15"),
    (pa.array([" a", None], pa.string_view()).dictionary_encode(), "a"),
    (pa.RunEndEncodedArray.from_arrays([1, 2], ["True", None]), "1"),
    (pa.array([b" \x00\x00\x00", None]), " \x00\x00\x00"),
    (pa.array([b"[\xff\x85]", None]), "[\\xff\\x85]"),
]


@pytest.mark.parametrize(("values", "form"), TYPED_FORMS, ids=[str(values.type) for values, _ in TYPED_FORMS])
def test_version_2_gives_every_type_one_form(values, form):
    assert bags(values) == [[form], []]
    assert bags(values.slice(1)) == [[]]
    assert bags(pa.ListArray.from_arrays([0, 2, 2], values)) == [[form], []]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (pa.array([1, 2.5]), "row 2, column x: the value is 2.5: an id is whole"),
        (pa.array([Decimal(1), Decimal("1E-9")]), "row 2, column x: the value is 1E-9: an id is whole"),
        (pa.array([Decimal("9007199254740993.5")]), "row 1, column x: .*an id is whole"),
        (pa.array([datetime.timedelta(1)]), "it holds duration"),
        (pa.array([{"a": 1}]), "it holds struct"),
        (cells("[1]", "[1 2 ... 9]"), "row 2, column x: .*cut short"),
        (cells("['a' 'b' ... 'z']"), "cut short"),
        (cells("[1, 2, ...]"), "cut short"),
        (cells("[[1, 2], [3]]"), "a list of lists"),
        (cells(str([MOMENT])), "isoformat"),
        (cells("['\\x']"), "a backslash"),
    ],
)
def test_what_is_no_id_is_refused(values, message):
    with pytest.raises(UserError, match=message):
        bags(values)


def test_a_marker_is_missing_in_every_type():
    for values in (cells("-1", "-1.0", " -1"), pa.array([-1] * 3), pa.array([-1.0] * 3), cells("?", " ? ", "[?]")):
        assert bags(values, missing=("-1", "?")) == [[]] * 3
        if values[2].as_py() != "[?]":
            floats, _ = decoded({"x": values}, missing=("-1", "?"), dense=(("x", "later"),))
            assert np.isnan(floats).all()
    assert bags(cells("not set", "a -1 b", "[no id]"), " ", missing=("not set", "-1", "[no id]")) == [
        [],
        ["a", "b"],
        [],
    ]
    assert bags(pa.nulls(1), missing=("-1",)) == [[]]


FRAGMENTS = [*"019.,-+eE: \t\n\xa0\u1680\u2003\u205f\u3000\x85[]'\"bTZé", "00", "nan", "True", "FALSE", "03:04:05"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*FRAGMENTS, "2024-01-02"]), max_size=6).map("".join), st.sampled_from([None, ","]))
def test_the_scan_misses_nothing_and_a_form_is_its_own_form(text, decimal):
    rules = ValueRules(decimal=decimal)
    form = ids.normalized(cells("x", text).slice(1), rules)
    assert form.to_pylist() == [ids._form(text.encode(), decimal)]
    assert ids.normalized(form, rules) == form


@pytest.mark.parametrize("separator", [None, " ", ",", "|"])
def test_cells_in_brackets_are_lists_with_any_separator(separator):
    numbers = ["[11, 12]", "[11 12]", "[11,12]", " [ 11\n  12]", "[11. 12.]", "[11.0, nan, None, 12.0]", '["11","12"]']
    numbers += ["[np.int64(11), np.float64(12.0)]", "[Decimal('11.00'), Decimal('12')]", "[11, null, 12]"]
    assert bags(cells(*numbers), separator) == [["11", "12"]] * len(numbers)
    words = cells("['a', 'b c']", "['a' 'b c']", "[a, b c]", "[b'a', np.str_('b c')]", "a", "[]", None)
    assert bags(words, separator) == [["a", "b c"]] * 4 + [["a"], [], []]
    escaped = cells("""["it's", 'a, "b"', 'None', '...', "\\u00eb\\/", 'a\\\\b', '[1 2]']""")
    assert bags(escaped, separator) == [["it's", 'a, "b"', "None", "...", "ë/", "a\\b", "[1 2]"]]


def test_separators_and_weights():
    assert bags(cells("11  12 ", "New York"), " ") == [["11", "12"], ["New", "York"]]
    assert bags(cells("[New York]", "[New York, Paris]"), ",") == [["New York"], ["New York", "Paris"]]
    assert bags(cells("[a|b]", "[a]|[b]"), "|") == [["a", "b"]] * 2
    weights = cells("[0.5, 2]", "[0.5 2. ]", "3", "", "[]")
    assert bags(cells("[1, 2]", "[1 2]", "7", "[]", None), weights=weights) == [[0.5, 2], [0.5, 2], [3], [], []]
    with pytest.raises(UserError, match=r"row 1, column x: it has 0 ids and 2 weights"):
        bags(cells("[]"), weights=cells("[1, 2]"))
    with pytest.raises(UserError, match=r"row 2, column w: .*cut short"):
        bags(cells("1", "[1 2 3]"), weights=cells("1", "[1 ... 3]"))


def test_numbers_and_labels_in_any_type():
    text = cells(" 2.5", "1 234 567", "N/A", "True", "")
    assert decoded({"x": text}, dense=(("x", "none"),))[0].tolist() == [[2.5, 1234567, 0, 1, 0]]
    for cell, message in (("11 1234", "a dense column holds numbers"), ("1,234", "set data.text.decimal")):
        with pytest.raises(UserError, match=message):
            decoded({"x": cells(cell)}, dense=(("x", "none"),))

    exact = pa.array([Decimal(1), Decimal(0)], pa.decimal128(38, 9))
    for values in (pa.array([True, False]), pa.array([1.0, 0.0]), exact, cells(" 1.0", "FALSE"), cells("True", "0")):
        for how in ({}, {"positive": "true"}, {"positive": "1", "negative": "0"}, {"threshold": 1}):
            assert decoded({"y": values}, labels=(Label(name="y", **how),))[0].tolist() == [[1, 0]]
    for values in (pa.array([4.1, 4], pa.float32()), cells("4.10", "4.0"), pa.array([Decimal("4.10"), Decimal(4)])):
        assert decoded({"y": values}, labels=(Label(name="y", positive="4.1"),))[0].tolist() == [[1, 0]]
    with pytest.raises(UserError, match=r"row 2, column y: .*a label is needed"):
        decoded({"y": cells("yes", "?")}, missing=("?",), labels=(Label(name="y", positive="yes"),))


@pytest.mark.parametrize(
    ("values", "warning"),
    [
        (pa.array([1, 2**24 + 2], pa.float64()).cast(pa.float32()), "float32, which rounds those above 2^24"),
        (pa.array([[2.0**53 + 2]]), "float64, which rounds those above 2^53"),
        (cells("7", "1.23457E+11"), "written like 1.23457E+11"),
        (cells("1.2345678901234568e+17"), "written like 1.2345678901234568e+17"),
        (python_values.as_array(["a", 2.0**60], ValueRules(), are_ids=True), "written like 1.152921504606847e+18"),
        (pa.array([2**24 - 1], pa.float32()), None),
        (cells("1.2345678E7", "1.2345679E7", "1.234568E7", "0E-9", "1234e567"), None),
        (pa.array([2**62 + 1]), None),
    ],
)
def test_ids_that_have_lost_digits_get_a_warning(values, warning):
    skipped = Skipped(0)
    bags(values, skipped=skipped)
    assert list(skipped.warnings) == (["x"] if warning else [])
    assert all(line.startswith("Warning: column x: ") and warning in line for line in skipped.warnings.values())


def test_python_values_go_through_no_lossy_type():
    def forms(*values):
        return bags(python_values.as_array(values, ValueRules(), are_ids=True))

    assert forms(2**53 + 1, 1.0, None, float("nan")) == [["9007199254740993"], ["1"], [], []]
    assert forms([2**70, 1.0, None], None, (np.uint64(2**64 - 1),)) == [[str(2**70), "1"], [], [str(2**64 - 1)]]
    assert forms(MOMENT.date(), MOMENT, 5) == [["2024-01-02"], ["2024-01-02 03:04:05.12"], ["5"]]
    with pytest.raises(UserError, match=r"Row 2, column x: the value is 2.5: an id is whole"):
        python_values.as_batch({"x": ["a", 2.5]}, ["x"], (), ValueRules())
    with pytest.warns(UserWarning, match="float32"):
        vectors.as_text(np.array([2**25], np.float32), str, ValueRules())


def test_version_1_keeps_its_rules():
    written = [" clerk", "10.0", "True", "NULL_ID", "nan", "[11, 12]", "1e+01", "-0.0", "10.", "2024-01-02 00:00:00"]
    assert bags(cells(*written), version=1, missing=("NULL_ID",)) == [[text] for text in written]
    in_a_text_file = ["10" if text == "10.0" else text for text in written[1:]]
    assert bags(cells(*written[1:]), version=1, dialect=CSV) == [[text] for text in in_a_text_file]
    assert bags(cells("10,0", "10.0"), version=1, dialect=Dialect(decimal=",")) == [["10"], ["10.0"]]
    assert bags(cells("[11, 12.0, 13]"), ",", version=1) == [["[11", "12.0", "13]"]]
    assert bags(cells("[11, 12.0, 13]"), ",", version=1, dialect=CSV) == [["[11", "12", "13]"]]
    assert bags(cells("a|b"), "|", cells("1,234| 2"), version=1) == [[1234, 2]]
    assert bags(pa.array([b"0123456789abcdef"], pa.uuid()), version=1) == [["0123456789abcdef"]]
    assert bags(pa.array([-1, 1]), version=1, missing=("-1",)) == [["-1"], ["1"]]
    assert bags(pa.array([True, None]), version=1) == [["1"], []]
    assert bags(pa.array([-0.0, 1e20]), version=1) == [["0"], ["1" + "0" * 20]]

    assert decoded({"x": pa.array([-1])}, 1, missing=("-1",), dense=(("x", "none"),))[0].tolist() == [[-1]]
    assert decoded({"x": cells("11 1234")}, 1, CSV, dense=(("x", "none"),))[0].tolist() == [[111234]]
    assert decoded({"y": pa.array([True])}, 1, labels=(Label(name="y", positive="1"),))[0].tolist() == [[0]]
    keys = vectors.as_text([" a", "10.0", 10.0, True, "True"], str, ValueRules(version=1))
    assert keys.to_pylist() == [b" a", b"10.0", b"10", b"1", b"True"]
