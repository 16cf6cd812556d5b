"""Rows by key, on checkpoints and on running jobs."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.checkpoint.history import History
from orchestrator.checkpoint.manifest import saved_points
from orchestrator.control import commands, holder
from orchestrator.control.lease import RunLease
from orchestrator.job.sections import Workers
from orchestrator.store.folder import FolderStore
from shardwise import RowStore, UserError
from tests.support.nodes import pids_of, status_of
from tests.support.reference import Reference
from tests.support.runs import Case, assert_same, shardwise, wait_until

LR, ROWS = 0.1, 997
#: Looks up a column that is always empty, so that only requests change it.
IDLE = {"rows": ROWS, "dim": 3, "columns": ["nothing"], "sharding": "row_wise", "optimizer": {"lr": LR}}
KEYS = st.lists(st.integers(0, 11) | st.sampled_from(["a", "b", "7", 2**70]), max_size=6)
CALLS = st.lists(st.tuples(st.sampled_from(["read", "write", "apply", "apply_async"]), KEYS), min_size=3, max_size=6)


class Dictionary:
    """The reference: row-wise Adagrad over a dict."""

    def __init__(self, store, table, row_of):
        self.store, self.table, self.row_of, self.random = store, table, row_of, np.random.default_rng(0)
        keys = [*range(12), "a", "b", 2**70]
        store.write(table, keys, np.zeros((len(keys), 3)))
        self.rows = {row_of(key): (np.zeros(3), 0.0) for key in keys}

    def follow(self, calls):
        for name, keys in calls:
            values, rows = self.random.normal(size=(len(keys), 3)), [self.row_of(key) for key in keys]
            if name == "read":
                self.check(keys)
                continue
            getattr(self.store, name)(self.table, keys, values)
            for row in set(rows):
                (weight, squares), own = self.rows[row], values[[row == other for other in rows]]
                squares += 0 if name == "write" else np.mean(own.sum(axis=0) ** 2)
                self.rows[row] = own[-1] if name == "write" else weight - LR * own.sum(axis=0) / squares**0.5, squares
        self.check([*range(12), "a", "b", 2**70])

    def check(self, keys):
        expected = np.reshape([self.rows[self.row_of(key)][0] for key in keys], (-1, 3))
        np.testing.assert_allclose(self.store.read(self.table, keys), expected, atol=1e-5)


def hashed(key):
    return xxhash.xxh64_intdigest(str(key).encode()) % ROWS


def with_idle_table(case, **settings):
    data = pq.read_table(case.folder / "clicks.parquet")
    pq.write_table(data.append_column("nothing", [[""] * len(data)]), case.folder / "clicks.parquet")
    return case.update(tables={"idle": IDLE | settings}, train={"max_steps": None, "epochs": 10**6, "log_every": 10**6})


@contextmanager
def running(case, workers, **settings):
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(case.train, workers, **settings)
        try:
            wait_until(lambda: run.done() or status_of(case.store)["state"] == "training")
            yield run
        finally:
            commands.request_stop(case.store)
            run.result()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    case = Case(
        tmp_path_factory.mktemp("trained"),
        tables={"tags": {"ids": "exact", "unknown_rate": 0}},
        train={"max_steps": 10},
    )
    case.update(optimizer={"sparse": {"type": "adam"}}, tables={"flag": {"optimizer": {"type": "none"}}})
    case.train(2, checkpoint__every_steps=5, checkpoint__keep=2)
    return case


@pytest.fixture
def copy(trained, tmp_path):
    case = Case(tmp_path, **trained.document)
    shutil.copytree(trained.run_dir, case.run_dir)
    return case


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_a_running_job_behaves_as_a_dictionary_and_so_does_its_checkpoint(case, storage):
    store = RowStore(with_idle_table(case, storage=storage).run_dir)
    with running(case, 2):
        model = Dictionary(store, "idle", hashed)
        settings(max_examples=4)(given(CALLS)(lambda calls: model.follow(calls)))()
        with pytest.raises(UserError, match="is running, so no table can be created in it"):
            store.create("other", 10, 3)
    assert case.events("edited")
    settings(max_examples=10)(given(CALLS)(lambda calls: model.follow(calls)))()


@pytest.mark.parametrize("ids", ["hash", "exact"])
def test_a_created_table_behaves_as_a_dictionary(tmp_path, ids):
    with RowStore(tmp_path / "store") as store:
        store.create("a/b", ROWS, 3, ids, optimizer={"lr": LR})
        model = Dictionary(store, "a/b", hashed if ids == "hash" else str)
        settings(max_examples=12)(given(CALLS)(lambda calls: model.follow(calls)))()
    assert len(History(store._created("a/b").store, print).newest().deltas) <= 16


@pytest.mark.parametrize("checkpoint", [{}, {"peer_every_steps": 1}])
def test_acknowledged_changes_survive_a_recovery_and_none_counts_twice(case, checkpoint):
    store = RowStore(with_idle_table(case).update(checkpoint=checkpoint | {"memory": "1MiB"}).run_dir)
    with running(case, 2):
        model = Dictionary(store, "idle", hashed)
        for failures, name in enumerate(["apply", "apply_async"]):
            pids = wait_until(lambda: len(pids := pids_of(case.store)) == 2 and pids)
            model.follow([(name, [1, 2, "a"])])
            getattr(store, name)("idle", [], [])
            os.kill(pids[failures], signal.SIGKILL)
            model.follow([("apply", [2, 3])])
            wait_until(lambda: len(case.events("recovered")) > failures)  # noqa: B023


def test_a_failure_between_a_change_and_its_checkpoint_applies_it_once(case):
    with_idle_table(case).update(checkpoint={"memory": "1MiB"})
    case.scripted().train(2, train__max_steps=3)
    store = RowStore(case.run_dir)
    model = Dictionary(store, "idle", hashed)
    case.scripted({"step": 4, "do": "hold"}, {"in": "save", "step": 5, "do": "kill"})
    with running(case, 2):
        wait_until(lambda: case.fired(0))
        model.follow([("apply", [1, 2])])
    case.assert_all_fired()
    assert (len(case.events("recovered")), len(case.events("edited"))) == (1, 1)


def test_an_edit_makes_a_new_checkpoint_from_which_training_goes_on(copy):
    before, store = copy.weights(), RowStore(copy.run_dir)
    for value in range(20):
        store.write("it.em@", [4, 9], np.full((2, 5), value / 100))
    store.apply("it.em@", [9, 9], np.ones((2, 5)))
    assert saved_points(copy.store) == [(5, 0), (10, 0), (10, 20), (10, 21)]
    np.testing.assert_array_equal(
        RowStore(copy.run_dir, edit=0).read("it.em@", range(50)), before["tables.it.em@.weight"]
    )
    assert status_of(copy.store)["state"] == "finished"

    ids = RowStore(copy.run_dir)._find("tags")[1].vocabulary.partition(0, 1).to_pylist()
    reference = Reference(copy.job(), {"tags": {entry["id"].decode(): entry["row"] for entry in ids}}).train(10)
    reference.tables["it.em@"].data[[4, 9]] = 0.19
    reference.apply("it.em@", [9], torch.full((50, 5), 2.0))
    copy.train(1, train__max_steps=15)
    assert_same(copy.weights(), reference.train(15).weights())


@pytest.mark.parametrize("table", ["user", "it.em@", "tags"])
def test_a_saved_table_loads_back_with_its_optimizer_state(copy, table):
    store, files = RowStore(copy.run_dir), [copy.folder / name for name in ("a.parquet", "b.parquet")]
    store.save(table, files[0])
    key = pq.read_table(files[0])["id"][0].as_py() if table == "tags" else 1
    before = store.read(table, [key])
    store.apply(table, [key], np.ones_like(before))
    assert (store.read(table, [key]) != before).all()
    store.load(table, files[0])
    store.save(table, files[1])
    assert pq.read_table(files[0]) == pq.read_table(files[1])
    assert pq.read_table(files[0]).column_names[1:] == ["vector", "momentum1", "momentum2"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.read("usr", [1]), "has no table usr. Did you mean user?"),
        (lambda s: s.write("user", [1], [[1, 2]]), r"has width 8: the rows given have shape \[1, 2\]"),
        (lambda s: s.write("user", [1, 2], np.ones((1, 8))), "there are 2 keys and 1 rows"),
        (lambda s: s.write("user", [1, 2], [[0] * 8, [np.inf] * 8]), "Key 2: its value inf is not finite"),
        (lambda s: s.apply_async("user", [1], [[np.nan] * 8]), "Key 1: its value nan is not finite"),
        (lambda s: s.apply("user", [1], [[1e30] * 8]), "would make a row infinite, so none was applied"),
        (lambda s: s.write("it.em@", [1, 50], np.ones((2, 5))), "the value is 50: with `ids: index`"),
        (lambda s: s.write("tags", ["new"], [[1]]), "has no row for the id new"),
        (lambda s: s.write("user", [1, None], np.ones((2, 8))), "Key 2: the value is null: an id is needed"),
        (lambda s: s.read("user", "u1"), "Keys are a flat list"),
        (lambda s: s.read("user", [0.5]), "Key 1: the value is 0.5: an id is whole, or text"),
        (lambda s: s.apply("flag", [1], np.ones((1, 4))), "is frozen"),
        (lambda s: s.wait(7), "7 is not a handle of this store"),
        (lambda s: s.wait(RowStore(s._run.store.location).apply_async("user", [], [])), "is not a handle"),
        (lambda s: s.create("user", 5, 4), "has a table user already"),
        (lambda s: s.create("new", 5, 0), "tables.new.dim is 0"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(trained, call, message):
    before = trained.store.list("checkpoints")
    with pytest.raises(UserError, match=message):
        call(RowStore(trained.run_dir))
    assert trained.store.list("checkpoints") == before


def test_editors_take_turns_and_leave_few_files(tmp_path):
    RowStore(tmp_path).create("t", 5, 1, optimizer={"type": "sgd", "lr": 1})
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda _: RowStore(tmp_path).apply("t", [1], [[1]]), range(48)))
    assert RowStore(tmp_path).read("t", [1]).round() == -48
    assert len(list(tmp_path.glob("tables/*/control/*"))) < 12


def test_an_editor_that_is_overtaken_by_many_others_leaves_no_claim_behind(tmp_path, monkeypatch):
    rows = RowStore(tmp_path)
    rows.create("t", 5, 1, optimizer={"type": "sgd", "lr": 1})
    put_if_absent = FolderStore.put_if_absent

    def claim_late(store, key, content):
        monkeypatch.undo()
        assert key.endswith("driver.json")
        for _ in range(8):
            RowStore(tmp_path).apply("t", [1], [[1]])
        assert put_if_absent(store, key, content), "the others have used this number and removed it again"
        return True

    monkeypatch.setattr(FolderStore, "put_if_absent", claim_late)
    rows.apply("t", [1], [[1]])
    assert rows.read("t", [1]).round() == -9
    assert len(list(tmp_path.glob("tables/*/control/*.driver.json"))) == 5


@pytest.mark.parametrize("has_exited", [False, True], ids=["alive", "exited"])
def test_a_holder_whose_files_later_editors_remove_is_not_taken_for_dead(tmp_path, monkeypatch, has_exited):
    store = FolderStore(tmp_path)
    watched = RunLease(store, Workers(), editor=True)
    looks = []

    def edit(lease):
        with lease.held():
            lease.publish("stopped", 0, [])

    def is_gone(claim):
        """Runs between two looks at the watched editor's status."""
        if not looks:
            edit(watched)
            for _ in range(6):
                edit(RunLease(store, Workers(), editor=True))
            assert not (tmp_path / watched.key).exists()
        looks.append(claim)
        return has_exited

    monkeypatch.setattr(holder, "_is_gone", is_gone)
    found = holder.find_holder(store)
    assert (found.number, found.liveness, len(looks)) == (7, "ended", 1)


def test_hashed_rows_do_not_load_into_a_table_of_another_size(copy):
    (store := RowStore(copy.run_dir)).save("user", copy.folder / "users.parquet")
    store.create("larger", 500, 8)
    with pytest.raises(UserError, match="fit only a table with ids: hash and rows: 101"):
        store.load("larger", copy.folder / "users.parquet")


def test_no_keys_means_nothing_to_do(trained):
    before, store = trained.store.list(""), RowStore(trained.run_dir)
    store.write("user", [], [])
    store.apply("user", np.empty(0, int), np.empty((0, 8)))
    assert store.read("user", []).shape == (0, 8)
    assert trained.store.list("") == before


def test_the_command_needs_neither_ray_nor_torch(copy):
    (copy.folder / "ray.py").write_text("raise ImportError")
    (copy.folder / "torch.py").write_text("raise ImportError")

    def rows(*arguments):
        done = shardwise("rows", arguments[0], copy.run_dir, *arguments[1:], cwd=copy.folder)
        assert done.returncode == 0, done.stderr
        return done.stdout

    rows("create", "extra", "--rows", 10, "--dim", 2, "--ids", "exact", "--optimizer", "sgd", "--lr", 0.5)
    rows("write", "extra", "a=b=1,2")
    rows("apply", "extra", "a=b=1,-1")
    assert json.loads(rows("read", "extra", "a=b")) == {"id": "a=b", "vector": [0.5, 2.5]}
    assert [table["name"] for table in json.loads(rows("list", "--json"))] == [*copy.job().tables, "extra"]
