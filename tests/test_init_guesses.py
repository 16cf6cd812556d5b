"""What `init` guesses, and that it says so where it may be wrong."""

import csv
import json
import re
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.cli.drafting import draft
from orchestrator.data.decode import Skipped, decode
from orchestrator.data.pieces import read_pieces
from orchestrator.data.sources import open_sources
from orchestrator.errors import UserError
from orchestrator.job.data import Text
from orchestrator.job.load import load_job
from orchestrator.job.schema import Job

ROWS = 3000


@dataclass
class CheckpointDraft:
    job: Job
    said: str
    #: The job file's comments, as one line.
    comments: str

    def notes(self, pattern):
        return bool(re.search(pattern, self.said)) and bool(re.search(pattern, self.comments))

    def bags(self, column):
        sources = open_sources(self.job, "train")
        piece = next(read_pieces(sources.stripes[0], sources.layout.columns))
        return decode(piece, sources.layout, Skipped(0))[1][list(self.job.columns).index(column)]


def drafted(data, label="y", **text):
    file = data.parent / "job.yaml"
    content, said = draft(str(data), file, {"name": label}, Text(**text))
    file.write_text(content)
    return CheckpointDraft(load_job(file, []), said, " ".join(re.findall(r"(?m)^# +(.*)", content)))


def log(rows=ROWS, **columns):
    random = np.random.default_rng(0)
    return {"y": random.integers(2, size=rows), "user_id": random.integers(100, size=rows)} | columns


def as_csv(folder, columns, header=True, delimiter=",", name="log.csv"):
    with open(folder / name, "w", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerows([list(columns)] if header else [])
        writer.writerows(zip(*columns.values(), strict=True))
    return folder / name


def as_parquet(folder, columns, name="log.parquet"):
    pq.write_table(pa.table(columns), folder / name)
    return folder / name


def by_popularity(items, exponent, rows=20_000):
    chances = np.arange(1.0, items + 1) ** -exponent
    return 1 + np.random.default_rng(1).choice(items, rows, p=chances / chances.sum())


@pytest.mark.parametrize(("items", "exponent"), [(200, 1.0), (2000, 0.8), (5000, 1.2), (500_000, 0.7)])
def test_items_numbered_by_popularity_become_a_table_and_counts_stay_dense(tmp_path, items, exponent):
    random = np.random.default_rng(2)
    counts = {"a": random.geometric(0.05, 20_000), "b": random.lognormal(2, 1.5, 20_000).astype(int)}
    found = drafted(as_csv(tmp_path, log(20_000, item=by_popularity(items, exponent), **counts), header=False), "c1")
    assert (list(found.job.tables), found.job.data.dense) == (["c2", "c3"], ("c4", "c5"))
    assert found.notes(r"Check c2, c3: a table.*remove it from tables and add it to data\.dense")
    assert found.notes(r"Check c4, c5: dense.*remove it from data\.dense")


def test_numbers_whose_click_rates_jump_are_ids(tmp_path):
    random = np.random.default_rng(3)
    numbers = 100 + random.geometric(0.05, 20_000)
    for rates, dense in ((random.random(1000), ()), (np.linspace(0, 3, 1000), ("n",))):
        clicks = (random.random(20_000) < rates[numbers]).astype(int)
        assert drafted(as_csv(tmp_path, log(20_000, y=clicks, n=numbers))).job.data.dense == dense


def test_recbole_headers_state_the_roles(tmp_path):
    numbers = np.random.default_rng(2).geometric(0.05, ROWS)
    columns = {
        "label:float": log()["y"],
        "thing:token": numbers,
        "year:float": 1990 + numbers % 5,
        "class:token_seq": ["Action Comedy" if n % 2 else "Drama" for n in numbers],
        "vector:float_seq": [f"{n} 2" for n in numbers],
        "timestamp:float": 1_700_000_000 + np.arange(ROWS),
    }
    found = drafted(as_csv(tmp_path, columns, delimiter="\t"), "label:float")
    assert (list(found.job.tables), found.job.data.dense) == (["thing:token", "class:token_seq"], ("year:float",))
    assert found.job.tables["class:token_seq"].separator == " "
    assert "Check thing" not in found.said and "Warning" not in found.said


def test_a_column_that_numbers_the_rows_is_left_out(tmp_path):
    shuffled = np.random.default_rng(0).permutation(ROWS)
    assert list(drafted(as_csv(tmp_path, log(a=shuffled, b=np.arange(ROWS)[::-1]))).job.columns) == ["user_id"]
    assert list(drafted(as_csv(tmp_path, log(30, a=np.arange(30)))).job.columns) == ["user_id"]
    (tmp_path / "parts").mkdir()
    for number in range(3):
        as_parquet(tmp_path / "parts", log(n=np.arange(ROWS), shop=np.arange(ROWS) % 200), f"{number}.parquet")
    found = drafted(tmp_path / "parts")
    assert (list(found.job.columns), found.job.data.dense) == (["user_id", "shop"], ())
    assert "left out n (a row number)" in found.said


def test_decimals_are_ids_and_lost_digits_are_said(tmp_path):
    users = log()["user_id"]
    exact = pa.array([Decimal(int(user)) for user in users], pa.decimal128(38, 9))
    found = drafted(as_parquet(tmp_path, log(user_id=exact, item_id=(users * 4 + 2**25).astype(np.float32))))
    assert list(found.job.tables) == ["user_id", "item_id"]
    assert found.notes("Warning: column item_id: its ids are stored as float32") and "user_id" not in found.said
    found = drafted(as_csv(tmp_path, log(item_id=[f"1.{user + 23401}E+11" for user in users])))
    assert found.notes(r"Warning: column item_id: its ids are written like 1\.2\d+E\+11")


@pytest.mark.parametrize(
    "written",
    [
        str,
        lambda items: str(np.array(items)),
        lambda items: json.dumps(items, separators=(",", ":")),
        lambda items: str([f"i {item}" for item in items]),
        lambda items: "[" + ", ".join(f"New {item}" for item in items) + "]",
        lambda items: " ".join(map(str, items)),
        lambda items: " ".join(f"i{item}" for item in items),
        lambda items: ",".join(map(str, items)),
        lambda items: ", ".join(map(str, items)),
    ],
)
@pytest.mark.parametrize("first_id", [11, 111])
@pytest.mark.parametrize("write", [as_csv, as_parquet])
def test_lists_in_cells_are_recognized(tmp_path, written, first_id, write):
    random = np.random.default_rng(0)
    lists = [(first_id + random.integers(30, size=n % 4)).tolist() for n in range(200)]
    cities = random.choice(["New York", "York", "San Francisco", "Rio de Janeiro", "Paris, Texas"], 200)
    postcodes = [f"SW{n % 9}A {n % 4}AA" for n in range(200)]
    found = drafted(write(tmp_path, log(200, seen=[written(items) for items in lists], city=cities, post=postcodes)))
    assert np.diff(found.bags("seen").offsets).tolist() == [len(items) for items in lists]
    assert re.search(r"seen: .*# about 3\d ids", (tmp_path / "job.yaml").read_text())
    assert found.job.tables["seen"].pooling == "mean"
    assert len(found.bags("city").rows) == len(found.bags("post").rows) == 200


def test_lists_that_are_not_ids(tmp_path):
    columns = log(200, w=[f"[0.{n + 1}, 2.5]" for n in range(200)], size=[f"{n + 1} 500.5" for n in range(200)])
    found = drafted(as_csv(tmp_path, columns))
    assert found.notes(r"Check w: left out.*`weights: NAME`") and found.job.data.dense == ("size",)
    with pytest.raises(UserError, match=r"line 4, column seen: .*cut short"):
        drafted(as_csv(tmp_path, log(200, seen=["[1 2]", "[3]", "[1 2 ... 9]", "[]"] * 50)))


def sorted_by(columns, key):
    order = np.argsort(key, kind="stable")
    return {name: np.asarray(values)[order] for name, values in columns.items()}


def test_an_order_that_spoils_the_evaluation_gets_a_warning(tmp_path):
    random = np.random.default_rng(1)
    columns = log(when=1_700_000_000 + random.integers(10**7, size=ROWS), price=random.random(ROWS))
    for key, warning in [
        (columns["user_id"], "grouped by user_id.*next to no user_id that training sees. Sort the rows by when"),
        (columns["y"], "sorted by the label y: the last tenth, which is held out, has only clicks"),
        (columns["price"], "sorted by price"),
        (-columns["when"], "sorted by when, newest first"),
    ]:
        assert drafted(as_csv(tmp_path, sorted_by(columns, key))).notes(f"Warning: .*{warning}.*data.eval")
    for key in (columns["when"], np.arange(ROWS)):
        assert "Warning" not in drafted(as_csv(tmp_path, sorted_by(columns, key))).said
    few_users = log(user_id=np.arange(ROWS) // 170)
    assert drafted(as_parquet(tmp_path, few_users)).notes("grouped by user_id.*Shuffle the rows")
    dated = sorted_by(columns | {"when": columns["when"].astype("datetime64[s]")}, -columns["when"])
    assert drafted(as_parquet(tmp_path, dated)).notes("sorted by when, newest first")


def test_the_guesses_hold_for_files_of_every_type(tmp_path):
    (folder := tmp_path / "parts").mkdir()
    big = 2**60 + np.arange(20) % 7
    usual = log(20, item_id=big, price=np.arange(20) % 5, site=[1] * 20, tags=[[1, 2]] * 20, odd=np.arange(20) % 3)
    for number in range(70):
        as_parquet(folder, usual, f"{number:02}.parquet")
    # An evenly spread sample passes over this file.
    other = {"item_id": big.astype(str), "price": np.arange(20) / 8, "site": ["web"] * 20, "tags": ["3|4"] * 20}
    as_parquet(folder, usual | other | {"y": usual["y"].astype(bool), "odd": [{"a": 1}] * 20}, "01.parquet")
    for number in range(2, 70, 2):
        as_parquet(folder, usual | {"tags": ["1|5"] * 20}, f"{number:02}.parquet")

    found = drafted(folder)
    assert (list(found.job.tables), found.job.data.dense) == (["user_id", "item_id", "site", "tags"], ("price",))
    assert found.job.tables["tags"].separator == "|"
    assert found.notes(r"Check item_id, site: its type differs between files \(text, int64\)")
    assert "odd (of types that do not go together" in found.said
    sources = open_sources(found.job, "train")
    pieces = read_pieces(sources.stripes[0], sources.layout.columns)
    assert len({row for piece in pieces for row in decode(piece, sources.layout, Skipped(0))[1][1].rows}) == 7
