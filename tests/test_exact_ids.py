"""`ids: exact` and warm starts."""

import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import shardwise
from orchestrator.checkpoint.history import Choice, History
from orchestrator.data import id_counts, sources, vocabulary
from orchestrator.errors import DamagedError, UserError
from orchestrator.prepare import vocabularies
from orchestrator.serving.export import export
from orchestrator.sizing.dry_run import Options, dry_run
from shardwise import RowStore
from tests.support.reference import Reference
from tests.support.runs import ROOT, Case, assert_same, clicks
from tests.support.vocabularies import Updater, mapping

EXACT = {"ids": "exact", "rows": None}


def test_each_frequent_training_id_has_its_own_row_however_it_was_counted(tmp_path, monkeypatch):
    plain = EXACT | {"unknown_rate": 0}
    tables = {"user": plain, "it.em@": plain, "tags": EXACT | {"min_count": 3, "max_length": 2}}
    whole, cut = (Case(tmp_path / name, tables=tables, data={"eval_fraction": 0.3}) for name in "ab")
    whole.train(1)
    monkeypatch.setattr(sources, "STRIPE_BYTES", (1, 1))
    monkeypatch.setattr(vocabularies, "MERGED_ENTRIES", 100)
    cut.train(3, train__max_steps=7)
    cut.train(2)
    ids = mapping(whole)
    assert mapping(cut) == ids

    counts = Counter(str(tag) for tags in clicks(641)["tags"].to_pylist()[:449] for tag in tags[-2:])
    assert set(ids["tags"]) == {tag for tag, count in counts.items() if count >= 3}
    assert all(sorted(rows.values()) == list(range(1, len(rows) + 1)) for rows in ids.values())
    assert_same(cut.weights(), Reference(cut.job(), ids).train(20).weights())
    assert not (cut.run_dir / "cache" / "census").exists()


def test_ids_with_one_hash_are_still_told_apart(case, monkeypatch):
    for module in (vocabulary, id_counts):
        monkeypatch.setattr(module, "hashes_of", lambda text: np.array([len(one.as_py()) for one in text], np.uint64))
    known = [str(number).encode() for number in (1, 2, 3, 2**64 - 1, 2**64 - 2, -(2**63))]
    updater = Updater(case, rows=100)
    for some in (known[::2], known * 2):
        updater.add(some)
    rows = updater.vocabulary(pa.array([*known, b"4", b"x" * 30], pa.large_binary()))
    assert sorted(rows[:6]) == [1, 2, 3, 4, 5, 6] and rows[6:].tolist() == [0, 0]


def test_a_run_on_new_data_keeps_the_old_rows_and_adds_the_new_ids(tmp_path):
    monday, tuesday = (Case(tmp_path / name, tables={"tags": EXACT | {"unknown_rate": 0}}) for name in "ab")
    pq.write_table(clicks(300, seed=1), tuesday.folder / "clicks.parquet")
    monday.train(2, checkpoint__every_steps=2)
    tuesday.train(2, train__start_from=monday.run_dir)
    old, new = mapping(monday)["tags"], mapping(tuesday)["tags"]
    assert old.items() < new.items()
    assert set(new) == set(old) | {str(tag) for tags in clicks(300, seed=1)["tags"].to_pylist() for tag in tags}
    assert tuesday.events("ids")[0]["new"] == len(new) - len(old)
    reference = Reference(monday.job(), {"tags": new}).train(20)
    reference.go_on_with(tuesday.job().with_rows({"tags": len(new) + 1}))
    assert_same(tuesday.weights(), reference.train(20).weights())


def test_a_full_table_keeps_the_most_frequent_ids_and_says_so(case):
    case.train(1, tables__user__ids="exact", tables__user__rows=11, train__max_steps=0)
    counts, kept = Counter(clicks(641)["user"].drop_null().to_pylist()), mapping(case)["user"]
    assert len(kept) == 10 and min(counts[user] for user in kept) >= max(n for u, n in counts.items() if u not in kept)
    assert "table user is full, so the 50 rarest new ids share" in case.said and "rows: 61" in case.said

    next((case.run_dir / "checkpoints" / "ids").iterdir()).write_bytes(b"torn")
    vocabulary._open_cached.cache_clear()  # as in a new process
    with pytest.raises(DamagedError, match=r"checkpoints/ids/[\w-]+.arrow is damaged"):
        export(case.store, case.folder / "other", Choice(0))


def test_the_dry_run_estimates_rows_that_are_left_out(case):
    job = case.update(tables={"user": EXACT}).job()
    assert 55 < dry_run(case.file, job, Options())["tables"]["user"]["rows"] < 70
    with pytest.raises(UserError, match=r"tables.user.rows cannot be estimated"):
        dry_run(case.file, case.job(data__train="gone.parquet"), Options())
    with pytest.raises(UserError, match=r"tables.user: rows is missing"):
        case.job(tables__user__ids="hash")


@pytest.mark.soak
def test_movietweetings_learns_with_no_two_ids_in_one_row(case, public_data):
    case.file, data = ROOT / "jobs" / "movietweetings.yaml", public_data / "movietweetings" / "likes.parquet"
    exact = {
        f"tables__{name}__{key}": value
        for name in case.job().tables
        for key, value in (("ids", "exact"), ("rows", "null"))
    }
    assert case.train(1, data__train=data, **exact)["auc"] >= 0.765
    users = mapping(case)["user_id"]
    assert len(set(users.values())) == len(set(pq.read_table(data)["user_id"][:90_000].to_pylist()))


def vectors(path, ids, dim=8, **names):
    values = np.random.default_rng(0).normal(size=(len(ids), dim)).astype(np.float32)
    pq.write_table(pa.table({names.get("id", "id"): ids, names.get("vector", "vector"): values.tolist()}), path)
    return values


def test_a_warm_start_fills_rows_and_a_frozen_table_keeps_them(case):
    users = vectors(case.folder / "users.parquet", ["u1", "never seen", "u2", "u1"], id="name", vector="emb")
    items = vectors(case.folder / "items.parquet", [7, 3], dim=5)
    frozen = EXACT | {"init": "users.parquet", "optimizer": {"type": "none"}, "storage": "disk"}
    case.update(tables={"user": frozen, "it.em@": {"init": {"file": "items.parquet"}}})
    case.scripted({"in": "save", "step": 0, "do": "kill"}).train(2, train__max_steps=9)
    case.assert_all_fired()
    (case.folder / "items.parquet").unlink()
    case.train(1)

    np.testing.assert_array_equal(RowStore(case.run_dir).read("user", ["u1", "never seen", "u2"]), users[[3, 1, 2]])
    reference = Reference(case.job(), ids := mapping(case))
    reference.tables["user"].data[[ids["user"][key] for key in ("never seen", "u2", "u1")]] = torch.tensor(users[1:])
    reference.tables["it.em@"].data[[7, 3]] = torch.tensor(items)
    assert_same(case.weights(), reference.train(20).weights())
    assert not (case.run_dir / "cache" / "warm-start").exists()


def test_a_warm_start_from_another_runs_tables(tmp_path):
    old, new = Case(tmp_path / "a", tables={"user": EXACT}), Case(tmp_path / "b", train={"max_steps": 0, "seed": 1})
    old.train(1)
    init = {"init": {"run": str(old.run_dir)}}
    new.update(tables={"user": {"rows": 10**6} | init, "it.em@": EXACT | init, "tags": init}).train(1)
    for table, keys in (("user", ["u1", "u59"]), ("it.em@", range(50)), ("tags", range(99))):
        np.testing.assert_array_equal(*(RowStore(case.run_dir).read(table, keys) for case in (old, new)))
    assert History(new.store, print).newest().base is not None


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": [1], "vector": [[1.0, 2.0]]}, r"row 1: it has 2 values, and table user needs 8"),
        ({"id": [1, 2], "vector": [[0.0] * 8, [float("nan")] * 8]}, "row 2: its value nan is not finite"),
        ({"id": [1, None], "vector": [[0.0] * 8] * 2}, "row 2: the value is null: an id is needed"),
        ({"a": [1], "b": [1], "vector": [[0.0] * 8]}, "has a, b for its ids. Call that column id, or name it"),
        ({"id": [1], "vector": [["x"] * 8]}, "a vector holds numbers"),
    ],
)
def test_a_bad_file_of_vectors_is_refused_before_anything_starts(case, columns, message):
    pq.write_table(pa.table(columns), case.folder / "v.parquet")
    with pytest.raises(UserError, match=f"tables.user.init: .*v.parquet.*{message}"):
        case.train(1, tables__user__init="v.parquet")
    assert not case.run_dir.exists()


def test_a_mapping_holds_text_and_keeps_ids_that_are_not_utf8(case):
    def exported():
        case.store.put("ids.arrow", vocabulary.as_one_file(updater.vocabulary.with_rows))
        return pa.ipc.open_file(case.store.local_path("ids.arrow")).read_all()

    updater = Updater(case, rows=100)
    updater.add(["Zoë", "7"])
    assert (exported().column_names, exported().schema.metadata) == (["hash", "id", "row"], {b"version": b"2"})
    names = pa.table({"id": pa.array(["Zoë"], pa.large_string())})
    assert len(exported().join(names, "id", join_type="inner")) == 1

    old = updater.vocabulary
    updater.add([b"\xff\xfe"])
    entries = {entry["row"]: (entry["id"], entry["id_bytes"]) for entry in exported().to_pylist()}
    assert entries[3] == (None, b"\xff\xfe") and {entries[1], entries[2]} == {("Zoë", None), ("7", None)}
    wanted = pa.array(["Zoë".encode(), b"7", b"\xff\xfe", b"\xff"], pa.large_binary())
    from_export = vocabulary.Vocabulary(case.store.location, ((vocabulary.VocabularyFile("ids.arrow"),),))
    assert updater.vocabulary(wanted).tolist() == from_export(wanted).tolist() == [*old(wanted[:2]), 3, 0]


def test_a_table_of_version_1_takes_new_ids_under_its_own_rules(tmp_path):
    store = RowStore(shutil.copytree(ROOT / "tests" / "fixtures" / "rows-v1", tmp_path / "store"))
    store.write("t", ["7.0"], [[8, 9]])
    assert store.read("t", ["a", 7, "b", "7.0"]).tolist() == [[1, 2], [2, 3], [5, 6], [8, 9]]


def test_a_warm_start_reads_keys_by_the_rules_of_the_run_that_it_starts(tmp_path):
    old, new = Case(tmp_path / "a", train={"max_steps": 0}), Case(tmp_path / "b", train={"max_steps": 0})
    values = vectors(old.folder / "users.parquet", ["10.0", " clerk", "True", "nan"])
    old.update(behavior_version=1, tables={"user": EXACT | {"init": "users.parquet"}}).train(1)
    assert {"10.0", " clerk", "True", "nan"} < set(mapping(old)["user"])

    flags = vectors(new.folder / "flags.parquet", ["TRUE", " 0.0"], dim=4)
    new.update(tables={"user": EXACT | {"init": {"run": str(old.run_dir)}}, "flag": {"init": "flags.parquet"}}).train(1)
    np.testing.assert_array_equal(RowStore(new.run_dir).read("user", [10, "clerk", 1]), values[:3])
    np.testing.assert_array_equal(RowStore(new.run_dir).read("flag", [1, 0]), flags)


def test_a_new_export_in_the_same_folder_brings_its_own_ids_and_leaves_a_loaded_model_alone(tmp_path):
    rows, scores, models = clicks(20), [], []
    for name, user in (("first", {"min_count": 1}), ("second", {"min_count": 12})):
        case = Case(tmp_path / name, tables={"user": {"ids": "exact", "rows": None} | user})
        case.train(1, train__max_steps=5)
        for folder in (name, "both"):
            shardwise.export(case.run_dir, tmp_path / folder / "model")
        models.append(shardwise.load(tmp_path / "both" / "model"))
        scores.append(shardwise.load(tmp_path / name / "model").predict(rows))
    np.testing.assert_array_equal([model.predict(rows) for model in models], scores)
