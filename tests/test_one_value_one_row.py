"""One table gets the same scores as text, as Parquet in any suitable type, and as Python values."""

import csv
import datetime
import json
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwise
from orchestrator.errors import UserError
from tests.support.runs import Case

MARKER = "NULL_ID"
#: The values of each column, as Python would most plainly hold them.
VALUES = {
    "user": [0, 1, 10, 15, 100, -7],
    "big": [2**53 + 1, 2**53 + 2, 2**63 - 1, 5],
    "job": ["clerk", "New York", "00123", "123", "1234e567", "Zoë", "it's", "NA"],
    "member": [True, False],
    "day": [datetime.date(2024, 1, 2), datetime.date(1999, 12, 31)],
    "seen": [datetime.datetime(2024, 1, 2), datetime.datetime(2024, 1, 2, 3, 4, 5, 120_000)],
    "device": [uuid.UUID(int=5), uuid.UUID(int=2**127 + 12345)],
    "price": [0.0, 2.5, -0.125, 1024.0],
}
ITEMS = [11, 12, 130, 14]
TAGS = ["a", "b c", "it's", "x,y", "007"]
WEIGHTS = [0.5, 1.0, 2.25]

TEXT_TYPES = [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()]
INTEGERS = [pa.int8(), pa.int16(), pa.int32(), pa.int64()]
FLOATS = [pa.float16(), pa.float32(), pa.float64()]
DECIMALS = [pa.decimal128(38, 9), pa.decimal128(25, 3), pa.decimal256(50, 18)]
ARROW_TYPES = {
    "user": INTEGERS + FLOATS + DECIMALS,
    "big": [pa.int64(), pa.uint64(), *DECIMALS],
    "job": TEXT_TYPES,
    "member": [pa.bool_(), pa.uint8(), pa.float32()],
    "day": [pa.date32(), pa.date64(), pa.timestamp("ms")],
    "seen": [pa.timestamp("ms"), pa.timestamp("ns"), pa.timestamp("us", "Asia/Tokyo")],
    "device": [pa.uuid()],
    "price": FLOATS + DECIMALS,
}
SPELLINGS = {
    "user": [str, "{}.0".format, "{:.9f}".format, "{:.18e}".format, "{:.2E}".format],
    "big": [str, "{}.000".format],
    "job": [str, lambda word: repr(word.encode())],
    "member": [str, lambda flag: str(flag).lower(), lambda flag: str(flag).upper(), "{:d}".format, "{:.1f}".format],
    "day": [str, "{} 00:00:00".format],
    "seen": [
        str,
        lambda moment: moment.isoformat(timespec="milliseconds") + "Z",
        lambda moment: f"{moment + datetime.timedelta(hours=9)}+09:00",
    ],
    "device": [str],
    "price": [str, "{:.6f}".format, "{:e}".format],
}
PYTHON_TYPES = {
    "user": [int, float, np.int16, np.float32, Decimal],
    "big": [int, np.uint64, Decimal, lambda number: 5.0 if number == 5 else number],
    "job": [str, str.encode, np.str_],
    "member": [bool, np.bool_, int, float],
    "day": [lambda day: day, np.datetime64],
    "seen": [lambda moment: moment, np.datetime64, lambda moment: moment.replace(tzinfo=datetime.UTC)],
    "device": [lambda key: key],
    "price": [float, np.float32, Decimal],
}
NUMBER_LISTS = [
    str,
    lambda items: json.dumps(items, separators=(",", ":")),
    lambda items: str(np.array(items)),
    lambda items: str(np.array(items, float)),
    lambda items: str(list(np.array(items))),
    lambda items: " ".join(map(str, items)),
]
WORD_LISTS = [str, json.dumps, lambda words: str(np.array(words))]
LIST_LAYOUTS = [pa.list_, pa.large_list]


@st.composite
def rows(draw):
    row = {name: draw(st.sampled_from([*values, None])) for name, values in VALUES.items()}
    row["items"] = draw(st.lists(st.sampled_from(ITEMS), max_size=3))
    row["weights"] = [draw(st.sampled_from(WEIGHTS)) for _ in row["items"]]
    row["tags"] = draw(st.lists(st.sampled_from(TAGS), max_size=3))
    return row


@pytest.fixture(scope="module", params=["hash", "exact"])
def export(request, tmp_path_factory):
    """The export of a model that was trained on text."""
    case = Case(tmp_path_factory.mktemp(request.param))
    with open(case.folder / "train.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["label", *VALUES, "items", "weights", "tags"])
        for n in range(64):
            singles = [values[n % len(values)] for values in VALUES.values()]
            writer.writerow([n % 3 == 0, *singles, [ITEMS[n % 4]], [1.0], [TAGS[n % 5]]])
    table = {"ids": request.param, "rows": 10_007}
    tables = {name: table for name in [*VALUES, "tags"] if name != "price"}
    case.document["tables"] = tables | {"items": table | {"separator": " ", "weights": "weights"}}
    case.update(data={"train": "train.csv", "dense": ["price"], "text": {"missing": [MARKER]}})
    case.update(model={"use": "deepfm"}).train(1, train__max_steps=4)
    shardwise.export(case.run_dir, case.folder / "model")
    return case.folder / "model"


def spelled(draw, name, value):
    if name not in VALUES:
        return draw(st.sampled_from(WORD_LISTS if name == "tags" else NUMBER_LISTS))(value)
    text = (
        draw(st.sampled_from(["", MARKER, "nan"])) if value is None else draw(st.sampled_from(SPELLINGS[name]))(value)
    )
    return draw(st.sampled_from(["{}", " {}", "{}\xa0 "])).format(text)


def in_arrow(draw, name, values):
    if draw(st.integers(0, 3)) == 0:
        text = pa.array([spelled(draw, name, value) for value in values])
        return text.dictionary_encode() if draw(st.booleans()) else text.cast(draw(st.sampled_from(TEXT_TYPES)))
    if name not in VALUES:
        item_types = {
            "items": [pa.int32(), pa.float64(), *DECIMALS],
            "weights": FLOATS + DECIMALS,
            "tags": [pa.binary()],
        }
        kind = draw(st.sampled_from([pa.string(), *item_types[name]]))
        plainest = {"items": pa.int64(), "weights": pa.float64(), "tags": pa.string()}[name]
        return pa.array(values, pa.list_(plainest)).cast(draw(st.sampled_from(LIST_LAYOUTS))(kind))
    kind = draw(st.sampled_from(ARROW_TYPES[name]))
    if name == "device":
        return pa.array([value and value.bytes for value in values], kind)
    if pa.types.is_decimal(kind):
        return pa.array([None if value is None else Decimal(value) for value in values], kind)
    return pa.array(values).cast(kind)


def in_python(draw, name, value):
    if name not in VALUES:
        return draw(st.sampled_from([list, tuple, np.array]))(value)
    if draw(st.integers(0, 3)) == 0:
        return spelled(draw, name, value)
    if value is None:
        return draw(st.sampled_from([None, float("nan")]))
    return draw(st.sampled_from(PYTHON_TYPES[name]))(value)


def scores_of_file(export, file):
    shardwise.predict(export, file, export.parent / "scores.parquet")
    return pq.read_table(export.parent / "scores.parquet")["prediction"].to_numpy()


@settings(max_examples=20)
@given(table=st.lists(rows(), min_size=2, max_size=6), data=st.data())
def test_every_format_and_type_gets_the_same_scores(export, table, data):
    model = shardwise.load(export)
    names = list(table[0])
    expected = model.predict(table)

    with open(export.parent / "rows.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(names)
        writer.writerows([spelled(data.draw, name, row[name]) for name in names] for row in table)
    np.testing.assert_array_equal(scores_of_file(export, export.parent / "rows.csv"), expected)

    typed = pa.table({name: in_arrow(data.draw, name, [row[name] for row in table]) for name in names})
    pq.write_table(typed, export.parent / "rows.parquet")
    np.testing.assert_array_equal(scores_of_file(export, export.parent / "rows.parquet"), expected)
    np.testing.assert_array_equal(model.predict(typed), expected)

    mixed = [{name: in_python(data.draw, name, row[name]) for name in names} for row in table]
    np.testing.assert_array_equal(model.predict(mixed), expected)


BASE = {name: values[0] for name, values in VALUES.items()} | {"items": [], "weights": [], "tags": []}


def test_different_values_get_different_scores(export):
    """Without this, equal scores would prove nothing: a model that knows no id gives them too."""
    model = shardwise.load(export)
    changes = [{name: value} for name, values in VALUES.items() for value in values[1:]]
    changes += [{name: None} for name in VALUES if name != "price"]
    changes += [{"tags": [tag]} for tag in TAGS]
    changes += [{"items": [item], "weights": [weight]} for item in ITEMS for weight in WEIGHTS]
    scores = model.predict([BASE, *(BASE | change for change in changes)])
    assert len(set(scores)) == len(scores)


def test_what_pandas_holds_and_writes(export):
    pytest.importorskip("pandas")
    model = shardwise.load(export)
    table = [BASE | {name: values[-1] for name, values in VALUES.items()}, BASE | {"user": None, "member": None}]
    table[0] |= {"items": [11, 130], "weights": [0.5, 1.0], "tags": ["b c", "it's"]}
    expected = model.predict(table)
    frame = pa.Table.from_pylist([row | {"device": str(row["device"])} for row in table]).to_pandas()
    frame.to_csv(export.parent / "pandas.csv", index=False)
    np.testing.assert_array_equal(scores_of_file(export, export.parent / "pandas.csv"), expected)
    for form in (frame, frame.convert_dtypes(), frame.astype({"job": "category"}), frame.to_dict("records")):
        np.testing.assert_array_equal(model.predict(form), expected)

    frame["day"] = frame["seen"].dt.to_period("D")
    with pytest.raises(UserError, match=r"column day: it holds pandas periods.*astype\(str\)"):
        model.predict(frame)


def test_values_in_the_names_of_folders(export):
    folder = export.parent / "partitioned" / "user=10.0" / "member=true" / f"job={MARKER}" / "price=2.5"
    folder.mkdir(parents=True)
    row = BASE | {"user": 10, "member": True, "job": None, "price": 2.5, "device": str(BASE["device"])}
    in_file = pa.Table.from_pylist([row]).drop_columns(["user", "member", "job", "price"])
    pq.write_table(in_file, folder / "part-0.parquet")
    found = scores_of_file(export, export.parent / "partitioned")
    np.testing.assert_array_equal(found, shardwise.load(export).predict([row]))


def test_keys_name_the_rows_that_the_data_does(export):
    with shardwise.RowStore(export.parent / "run") as store:
        same = store.read("user", [10, 10.0, " 10.0", "1e+01", Decimal("10.00"), np.int8(10), b"10"])
        assert (same == same[0]).all()
        assert (store.read("member", [True, "TRUE", "true"]) == store.read("member", [1])).all()
        assert (store.read("day", VALUES["day"]) == store.read("day", ["2024-01-02", "1999-12-31 00:00:00"])).all()
        assert (store.read("user", [15]) != same[0]).any()
        with pytest.raises(UserError, match=f"Key 2: the value is '{MARKER}': an id is needed, and this counts as"):
            store.read("user", [1, MARKER])
