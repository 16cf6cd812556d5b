"""`export --since`, and applying what it writes, against full exports."""

import json
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

import shardwise
from orchestrator.checkpoint.history import History
from orchestrator.checkpoint.manifest import saved_steps
from orchestrator.data import vocabulary
from orchestrator.errors import UserError
from orchestrator.serving import export
from orchestrator.store import FolderStore, scratch_arrays
from tests.support import runs
from tests.support.retrieval import RetrievalCase
from tests.support.runs import MODELS, ROOT, Case, in_soak
from tests.support.serving import exported, varied_case, varied_clicks

ROWS = varied_clicks(60, seed=5).to_pylist()
FIXTURES = ROOT / "tests" / "fixtures"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_update_gives_the_full_export(case, old, rows=ROWS, **options):
    """Returns the folders of the update and of the full export."""
    full = exported(case, f"{old.name}-full", **options)
    update = exported(case, f"{old.name}-update", since=old, **options)
    before = contents(old)
    shardwise.apply(old, update, case.folder / "patched")
    assert contents(case.folder / "patched") == contents(full)
    expected = shardwise.load(full)
    for memory_bytes in (0, 2**28):
        model = shardwise.load(old, memory_bytes)
        assert not np.array_equal(model.predict(rows), expected.predict(rows), equal_nan=True)
        assert model.apply(update) is model and model.step == expected.step
        np.testing.assert_array_equal(model.predict(rows), expected.predict(rows))
    assert contents(old) == before
    return update, full


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It has an export of steps 2 and 4 in each precision, and of its checkpoints only that of step 6 is left."""
    case = varied_case(tmp_path_factory.mktemp("run"), checkpoint={"keep": 1})
    for step in (2, 4):
        case.train(2, train__max_steps=step)
        for quantize in (None, "int8", "int4"):
            exported(case, f"{step}-{quantize}", quantize=quantize)
    case.train(1, train__max_steps=6)
    assert saved_steps(case.store) == [6]
    return case


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_an_update_gives_exactly_the_full_export_and_has_only_the_changed_rows(run, quantize):
    old = run.folder / f"2-{quantize}"
    update, full = assert_update_gives_the_full_export(run, old, quantize=quantize)
    (before,), (after,) = (load_file(folder / "table-2.safetensors").values() for folder in (old, full))
    changed = np.flatnonzero((before != after).any(axis=1))
    assert 0 < len(changed) < len(before) / 10
    assert pq.read_table(update / "table-2.parquet")["row"].to_pylist() == changed.tolist()
    assert not list(update.glob("ids-*"))


def test_updates_follow_each_other_in_memory_even_after_the_files_have_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch_arrays, "_MEMORY_BYTES", 0)
    monkeypatch.setattr(scratch_arrays, "_FILE_BYTES", 4096)
    case = varied_case(tmp_path)
    case.train(1, train__max_steps=1)
    model = shardwise.load(old := exported(case, "model"), 0)
    for step in (2, 3, 4):
        case.train(1, train__max_steps=step)
        update = exported(case, "update", since=old)
        assert shardwise.apply(old, update, old)["step"] == step
        model.apply(update)
    full = exported(case, "full")
    assert contents(old) == contents(full)
    np.testing.assert_array_equal(model.predict(ROWS), shardwise.load(full).predict(ROWS))


def test_an_update_from_the_run_before_has_new_ids_tables_and_code(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(vocabulary, "PARTITION_ENTRIES", 16)
    old = shutil.copytree(run.folder / "4-None", tmp_path / "old")
    case = varied_case(tmp_path, f"{MODELS}:Smooth", train={"start_from": str(run.run_dir), "max_steps": 3})
    data = varied_clicks(641, seed=1)
    pq.write_table(
        data.set_column(3, "user", [[f"u{n % 90 + 40}" for n in range(641)]]), case.folder / "clicks.parquet"
    )
    tables = case.document["tables"]
    del tables["flag"]
    tables["user"] |= {"rows": 300}
    case.document["tables"] = {"kind": {"ids": "exact"}} | tables
    case.update().train()
    update, _ = assert_update_gives_the_full_export(case, old)
    assert (update / "model.py").read_text() == MODELS.read_text()
    assert f"Running the model code in {update}/model.py." in capsys.readouterr().err
    assert {path.name for path in update.glob("ids-*")} == {"ids-0.changes.arrow", "ids-1.changes.arrow"}


def test_ids_that_were_evicted_leave_the_mapping(tmp_path):
    case = Case(tmp_path, tables={"user": {"ids": "exact", "rows": 40, "evict": True}})
    case.train()
    old = exported(case, "old")
    data = runs.clicks(641)
    pq.write_table(data.set_column(3, "user", [[f"new{n % 20}" for n in range(641)]]), case.folder / "clicks.parquet")
    case.run_dir = tmp_path / "next"
    case.train(train__start_from="run")
    update, _ = assert_update_gives_the_full_export(case, old)
    with pa.ipc.open_file(update / "ids-0.changes.arrow") as file:
        assert Counter(row == 0 for row in file.read_all()["row"].to_pylist()) == {True: 20, False: 20}


@pytest.mark.parametrize("task", ["retrieval", in_soak("next_item")])
def test_a_model_that_finds_items_recommends_anew_among_the_items_that_it_was_given(tmp_path, task):
    case = RetrievalCase(tmp_path, task, ids="exact")
    case.train(train__max_steps=3)
    old = exported(case, "old")
    case.train()
    rows = case.rows.to_pylist()[:20]
    update, full = assert_update_gives_the_full_export(case, old, rows)
    model, expected = shardwise.load(old), shardwise.load(full)
    for one in (model, expected):
        one.set_catalogue(list(range(20)))
    assert model.recommend(rows) != expected.recommend(rows)
    assert model.apply(update).recommend(rows) == expected.recommend(rows)


def test_an_update_for_another_export_and_a_damaged_one_are_refused_and_change_nothing(run, tmp_path):
    update = shutil.copytree(exported(run, "update", since=run.folder / "4-None"), tmp_path / "update")
    for other, message in (("2-None", "the export of step 4, and not for this one of step 2"), ("4-int8", "another")):
        with pytest.raises(UserError, match=f"is an update for {message}"):
            shardwise.load(run.folder / other).apply(update)
    with pytest.raises(UserError, match="applied already"):
        shardwise.load(run.folder / "4-None").apply(update).apply(update)
    with pytest.raises(UserError, match=r"is not an update. Make one by exporting with since"):
        shardwise.load(run.folder / "4-None").apply(run.folder / "2-None")
    with pytest.raises(UserError, match=r"is an update, and a full export is needed here. Apply it"):
        shardwise.load(update)

    edited = shutil.copytree(run.folder / "4-None", tmp_path / "edited")
    table = edited / "table-2.safetensors"
    table.write_bytes(table.read_bytes()[:-2000] + bytes(2000))
    with pytest.raises(UserError, match="has been damaged or edited"):
        shardwise.apply(edited, update, tmp_path / "patched")
    assert not (tmp_path / "patched").exists()
    with pytest.raises(UserError, match=r"table-2.safetensors has been damaged or edited"):
        exported(run, "unused", since=edited)
    with pytest.raises(UserError, match=r"table-2.safetensors has been damaged or edited"):
        shardwise.load(edited, memory_bytes=0, verify_all=True)
    model = shardwise.load(edited, memory_bytes=0)
    ids = edited / "ids-0.arrow"
    ids.write_bytes(ids.read_bytes().replace(b"u17", b"u71"))
    with pytest.raises(UserError, match=r"does not give the ids-0.arrow"):
        model.apply(update)
    with pytest.raises(UserError, match="The export would replace the update"):
        shardwise.apply(run.folder / "4-None", update, update)

    model = shardwise.load(run.folder / "4-None")
    before = model.predict(ROWS)
    for file in list(update.iterdir()):
        whole = file.read_bytes()
        file.write_bytes(whole[:-9])
        with pytest.raises(UserError, match=f"{file.name} is damaged"):
            model.apply(update)
        file.write_bytes(whole)
    assert model.step == 4 and (model.predict(ROWS) == before).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int4"}, "is in int8, and an update has the form of its export. Leave out quantize"),
        ({"format": "onnx"}, "Leave out format and eval_data"),
        ({}, "would replace"),
    ],
)
def test_options_that_do_not_suit_an_update_are_refused(run, options, message):
    with pytest.raises(UserError, match=message):
        exported(run, "unused" if options else "2-int8", since=run.folder / "2-int8", **options)


def test_an_export_without_checksums_takes_an_update(tmp_path):
    shutil.copytree(FIXTURES / "checkpoint-v1", tmp_path, dirs_exist_ok=True)
    case = Case(tmp_path / "unused")
    case.file, case.run_dir, case.folder = tmp_path / "job.yaml", tmp_path / "run", tmp_path
    old = shutil.copytree(FIXTURES / "export-v1" / "float", tmp_path / "old")
    case.train(1, train__max_steps=15)
    rows = json.loads((FIXTURES / "export-v1" / "expected.json").read_text())["rows"]
    assert_update_gives_the_full_export(case, old, rows)


def test_an_update_of_version_1_gives_the_same_scores(tmp_path):
    folder = FIXTURES / "update-v1"
    expected = json.loads((folder / "expected.json").read_text())
    shardwise.apply(folder / "export", folder / "update", tmp_path / "patched")
    for model in (shardwise.load(folder / "export").apply(folder / "update"), shardwise.load(tmp_path / "patched")):
        np.testing.assert_allclose(model.predict(expected["rows"]), expected["scores"], atol=1e-6, rtol=0)


def test_exporting_reads_each_file_once_however_small_its_chunks(tmp_path, monkeypatch):
    case = varied_case(tmp_path, checkpoint={"every_steps": 1}, train={"max_steps": 4})
    case.train(2)
    assert len(History(case.store, print).newest().layers) > 1
    whole = contents(exported(case, "whole"))
    reads = Counter()
    get = FolderStore.get
    monkeypatch.setattr(FolderStore, "get", lambda store, key: reads.update([key]) or get(store, key))
    monkeypatch.setattr(export, "_CHUNK_BYTES", 256)
    monkeypatch.setattr(scratch_arrays, "_MEMORY_BYTES", 0)
    monkeypatch.setattr(scratch_arrays, "_FILE_BYTES", 4096)
    assert contents(exported(case, "chunked")) == whole
    counts = [count for key, count in reads.items() if key.endswith((".safetensors", "layer.json"))]
    assert len(counts) > 4 and set(counts) == {1}


@pytest.mark.soak
def test_the_commands(run, tmp_path):
    old = run.folder / "4-None"
    made = runs.shardwise("export", run.run_dir, "-o", tmp_path / "update", "--since", old)
    assert "changed rows since step 4" in made.stdout
    assert runs.shardwise("apply", old, tmp_path / "update", "-o", tmp_path / "new").stdout.startswith("Wrote step 6")
    assert contents(tmp_path / "new") == contents(exported(run, "newest"))
