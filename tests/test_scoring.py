"""What `eval` and `predict` tell their user and pass through, and what a plain TorchRec collection gives."""

import json
import shutil
from datetime import date, datetime, time
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from typer.testing import CliRunner

import shardwise
from orchestrator.checkpoint.history import History
from orchestrator.checkpoint.manifest import manifest_key
from orchestrator.cli import app
from orchestrator.data import sources
from orchestrator.serving import export
from shardwise import UserError
from tests.support.runs import ROOT, Case, clicks

FIXTURES = ROOT / "tests" / "fixtures"
TRAIN_ROWS = 640


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """One epoch over an exact, an index, a hashed and a frozen table. Only the first 50 items occur."""
    tables = {
        "user": {"ids": "exact", "rows": None},
        "it.em@": {"rows": 9_001},
        "tags": {"rows": 1_000_003, "precision": "fp16"},
        "flag": {"optimizer": {"type": "none"}},
    }
    case = Case(tmp_path_factory.mktemp("trained"), TRAIN_ROWS, tables=tables, train={"seed": 7})
    case.train(1)
    shardwise.export(case.run_dir, case.folder / "model")
    return case


def replaced(table, **columns):
    for name, values in columns.items():
        table = table.set_column(table.column_names.index(name), name, pa.array(values))
    return table


@pytest.fixture
def strange(tmp_path):
    """Of its ids, all users, a quarter of the items, none in the histories and half of the tags are new."""
    data = clicks(TRAIN_ROWS)
    tag = next(tags[0] for tags in data["tags"].to_pylist() if tags)
    data = replaced(
        data[:100],
        user=[f"user-{n}" for n in range(100)],
        item=[3, 4, 5, 9_000] * 25,
        tags=[[tag, 5_000 + n] for n in range(100)],
    )
    pq.write_table(data, tmp_path / "strange.parquet", row_group_size=30)
    return tmp_path / "strange.parquet"


SHARES = {"user": 1, "item": 0.25, "history": 0, "tags": 0.5, "flag": None}
SHOWN = "user 100.0%, item 25.0%, history 0.0%, tags 50.0%, flag not measured"
WARNING = "Warning: most ids are unknown to the model in these columns: user 100.0%. "


def test_eval_gives_each_columns_share_of_unknown_ids(trained, strange, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sources, "STRIPE_BYTES", (1, 1))
    monkeypatch.setattr(export, "_CHUNK_BYTES", 100_001)
    known = shardwise.evaluate(trained.run_dir, trained.folder / "clicks.parquet")
    assert known["unknown_ids"] == {"user": 0, "item": 0, "history": 0, "tags": 0, "flag": None}
    assert "Warning" not in capsys.readouterr().err
    assert shardwise.evaluate(trained.run_dir, strange)["unknown_ids"] == SHARES
    assert WARNING in capsys.readouterr().err
    shardwise.export(trained.run_dir, tmp_path / "int4", quantize="int4")
    assert shardwise.evaluate(tmp_path / "int4", strange)["unknown_ids"] == SHARES


def test_the_commands_print_the_shares(trained, strange, tmp_path):
    def run(command, *more):
        return CliRunner().invoke(app, [command, str(trained.folder / "model"), str(strange), *more])

    assert json.loads(run("eval", "--json").stdout)["unknown_ids"] == SHARES
    assert f"unknown ids: {SHOWN}" in run("eval").stdout
    said = run("predict", "-o", str(tmp_path / "p")).stderr
    assert SHOWN in said and WARNING in said


def test_an_export_of_version_1_can_tell_only_for_exact_ids(strange):
    found = shardwise.evaluate(FIXTURES / "export-v1" / "int8", FIXTURES / "checkpoint-v1" / "clicks.parquet")
    assert [name for name, share in found["unknown_ids"].items() if share is not None] == ["user"]


def test_rows_from_a_run_with_another_seed_are_not_taken_for_trained(trained, strange, tmp_path):
    child = Case(tmp_path / "child", TRAIN_ROWS, **trained.document)
    child.train(1, train__start_from=trained.run_dir, train__seed=8, train__max_steps=1)
    shares = shardwise.evaluate(child.run_dir, strange)["unknown_ids"]
    assert (shares["user"], shares["item"]) == (1, None)


def test_a_model_of_behavior_version_1_warns_of_another_kind_of_file(tmp_path, capsys):
    case = Case(tmp_path, model={"use": "deepfm"})
    case.document["tables"] = {"user": {"rows": 99}}
    pyarrow.csv.write_csv(clicks(20).select(["label", "x", "row", "user"]), tmp_path / "new.csv")
    case.update().train(1, behavior_version=1, train__max_steps=1)
    warning = f"trained on Parquet files, and {tmp_path / 'new.csv'} is text"
    shardwise.predict(case.run_dir, tmp_path / "new.csv", tmp_path / "p")
    assert warning in capsys.readouterr().err
    shardwise.evaluate(case.run_dir, tmp_path / "clicks.parquet")
    assert "trained on" not in capsys.readouterr().err
    shardwise.export(case.run_dir, tmp_path / "model")
    edit_job(tmp_path / "model", lambda job: job.update(behavior_version=2))
    shardwise.evaluate(tmp_path / "model", tmp_path / "new.csv")
    assert "trained on" not in capsys.readouterr().err


def edit_job(folder, edit):
    described = json.loads((folder / "shardwise.json").read_text())
    edit(described["job"])
    (folder / "shardwise.json").write_text(json.dumps(described))


def test_kept_columns_keep_their_types_and_values(trained, tmp_path):
    kept = {
        "decimal": pa.array([Decimal("12345678901234567890123456789.000000001"), None], pa.decimal128(38, 9)),
        "signed": pa.array([2**63 - 1, None]),
        "unsigned": pa.array([2**64 - 1, None], pa.uint64()),
        "nanoseconds": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "Europe/Paris")),
        "far": pa.array([datetime(9999, 12, 31), None], pa.timestamp("us")),
        "date": pa.array([date(2024, 2, 29), None]),
        "time": pa.array([time(1, 2, 3, 4), None]),
        "list": pa.array([[2**62 + 1, None], None]),
        "pair": pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)),
        "struct": pa.array([{"a": 2**62 + 1}, None]),
        "map": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int64())),
        "bytes": pa.array([b"\xff", None]),
        "uuid": pa.array([b"0123456789abcdef", None], pa.uuid()),
        "dictionary": pa.array([" a", None]).dictionary_encode(),
    }
    data = pa.table(dict(zip(clicks(2).column_names, clicks(2).columns, strict=True)) | kept)
    pq.write_table(data, tmp_path / "data.parquet")
    shardwise.predict(trained.folder / "model", tmp_path / "data.parquet", tmp_path / "p", keep=[*kept, "item"])
    expected = replaced(pq.read_table(tmp_path / "data.parquet"), dictionary=[" a", None]).select([*kept, "item"])
    assert pq.read_table(tmp_path / "p").drop(["prediction"]) == expected


@pytest.mark.parametrize("stripe_bytes", [1, 2**23])
@pytest.mark.parametrize(
    ("first", "second", "common"),
    [
        (pa.array([7], pa.int32()), pa.array([2**62 + 1]), pa.int64()),
        (pa.array([None]), pa.array([2**62 + 1]), pa.int64()),
        (pa.array([[]]), pa.array([[2**62 + 1]]), pa.list_(pa.int64())),
        (pa.array([7]), pa.array([0.5]), None),
        (pa.array([[7]]), pa.array([[0.5]]), None),
        (pa.array([Decimal("0.10000000000000000001")]), pa.array([0.5]), None),
        (pa.array([2**64 - 1], pa.uint64()), pa.array([-1]), None),
        (pa.array(["a"]), pa.array([b"a"]), None),
    ],
)
def test_a_kept_column_whose_files_differ_is_widened_exactly_or_refused(
    trained, tmp_path, monkeypatch, stripe_bytes, first, second, common
):
    monkeypatch.setattr(sources, "STRIPE_BYTES", (stripe_bytes, stripe_bytes))
    (tmp_path / "data").mkdir()
    for number, values in enumerate([first, second]):
        pq.write_table(clicks(1).append_column("order", values), tmp_path / "data" / f"{number}.parquet")
    arguments = trained.folder / "model", tmp_path / "data", tmp_path / "p"
    if common is None:
        with pytest.raises(UserError, match=r"keep order: it is .* in some files"):
            shardwise.predict(*arguments, keep="order")
        return
    shardwise.predict(*arguments, keep="order")
    found = pq.read_table(tmp_path / "p")["order"]
    assert (found.type, found.to_pylist()) == (common, first.to_pylist() + second.to_pylist())


def test_a_kept_text_cell_keeps_its_missing_marker(trained, tmp_path):
    users = ["NULL_ID", None, "007", "1.0"]
    lines = "".join(f"1,1,{user or ''},1,1,1,1,NULL_ID\n" for user in users)
    (tmp_path / "data.csv").write_text(f"x,row,user,item,history,tags,flag,note\n{lines}")
    arguments = trained.folder / "model", tmp_path / "data.csv", tmp_path / "p"
    shardwise.predict(*arguments, keep=["user", "note"], overrides={"data.text.missing": ["NULL_ID"]})
    written = pq.read_table(tmp_path / "p").to_pydict()
    assert (written["user"], written["note"]) == (users, ["NULL_ID"] * 4)
    assert written["prediction"][0] == pytest.approx(written["prediction"][1], abs=1e-7)
    assert written["prediction"][0] != pytest.approx(written["prediction"][2], abs=1e-7)


def scorers(run, data, folder):
    return [
        lambda: shardwise.evaluate(run, data),
        lambda: shardwise.predict(run, data, folder / "p"),
        lambda: shardwise.export(run, folder / "int8", quantize="int8", eval_data=data),
    ]


def test_code_that_the_run_folder_does_not_show_is_not_run(trained, tmp_path):
    case = Case(tmp_path)
    shutil.copytree(trained.run_dir, case.run_dir)
    manifest = History(case.store, print).newest()
    hidden = f"{manifest.origin.model_source}\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
    manifest = manifest.model_copy(update={"origin": manifest.origin.model_copy(update={"model_source": hidden})})
    case.store.put(manifest_key(*manifest.point), [manifest.dumps()])
    calls = scorers(case.run_dir, tmp_path / "clicks.parquet", tmp_path)
    for problem in ("differs from", "is missing"):
        for call in calls:
            with pytest.raises(UserError, match=f"run/model.py {problem}"):
                call()
        (case.run_dir / "model.py").unlink(missing_ok=True)

    shardwise.export(case.run_dir, tmp_path / "model")
    assert not (tmp_path / "ran").exists()
    shutil.copy(tmp_path / "model" / "model.py", case.run_dir)
    calls[0]()
    assert (tmp_path / "ran").exists()


def test_a_command_says_whose_code_it_runs(trained, tmp_path, capsys):
    def notices(call):
        call()
        return [line for line in capsys.readouterr().err.splitlines() if line.startswith("Running")]

    data = trained.folder / "clicks.parquet"
    places = [trained.run_dir, trained.run_dir, tmp_path / "int8"]
    for call, place in zip(scorers(trained.run_dir, data, tmp_path), places, strict=True):
        assert notices(call) == [f"Running the model code in {place}/model.py."]
    model = shutil.copytree(trained.folder / "model", tmp_path / "model")
    calls = [lambda: shardwise.evaluate(model, data), lambda: shardwise.load(model)]
    assert [notices(call) for call in calls] == [[f"Running the model code in {model}/model.py."]] * 2

    (model / "model.py").unlink()
    (model / "shardwise.json").write_text((model / "shardwise.json").read_text().replace('"model.py",', ""))
    edit_job(model, lambda job: job["model"].update(use="tests.support.models:Smooth"))
    named = f"Running the model code that {model} names: class Smooth of the installed module tests.support.models."
    assert [notices(call) for call in calls] == [[named]] * 2
    assert notices(lambda: shardwise.load(FIXTURES / "export-v1" / "float")) == []


def chances_in_torchrec(model, data, with_lengths=False):
    dense, ids = model.features(data)
    embeddings = model.embedding_bag_collection()(ids).to_dict()
    more = {"lengths": {name: bags.lengths() for name, bags in ids.to_dict().items()}} if with_lengths else {}
    return model.dense(dense, embeddings, **more).float().sigmoid().detach().numpy()


def test_a_collection_gives_predicts_scores_however_the_job_pools_and_names_its_tables(tmp_path):
    case = Case(tmp_path, model={"use": "deepfm"}, optimizer={"dense": {"lr": 0.02}})
    history = {"name": "history", "pooling": "mean", "weights": "history_weights"}
    case.document["tables"] = {
        "a.b": {"rows": 50, "columns": [{"name": "item", "weights": "item_weight"}, history]},
        "a_b": {"rows": 37, "columns": ["tags"], "pooling": "mean", "position_weights": True, "max_length": 3},
        "items": {"rows": 99, "columns": ["user"]},
    }
    case.update().train(1)
    shardwise.export(case.run_dir, tmp_path / "model")
    data = clicks(50, seed=2)
    model = shardwise.load(tmp_path / "model")
    np.testing.assert_allclose(chances_in_torchrec(model, data), model.predict(data), atol=1e-6)
    assert list(model.embedding_bag_collection().embedding_bags) == ["a_b_", "a_b", "items_"]


def edited_model(trained, tmp_path, edit):
    edit_job(shutil.copytree(trained.folder / "model", tmp_path / "model"), edit)
    return shardwise.load(tmp_path / "model")


def test_a_collection_takes_a_sum_and_a_mean_from_one_table_and_insists_on_lengths(trained, tmp_path):
    model = edited_model(trained, tmp_path, lambda job: job["tables"]["it.em@"]["columns"][1].update(pooling="mean"))
    data = clicks(50, seed=2)
    np.testing.assert_allclose(chances_in_torchrec(model, data, with_lengths=True), model.predict(data), atol=1e-6)
    with pytest.raises(UserError, match="takes the lengths of its bags"):
        chances_in_torchrec(model, data)


def test_a_model_in_bfloat16_insists_on_autocast(trained, tmp_path):
    model = edited_model(trained, tmp_path, lambda job: job["precision"].update(dense="bf16"))
    data = clicks(50, seed=2)
    with pytest.raises(UserError, match=r"inside torch\.autocast"):
        chances_in_torchrec(model, data, with_lengths=True)
    with torch.autocast("cpu", torch.bfloat16):
        chances = chances_in_torchrec(model, data, with_lengths=True)
    np.testing.assert_allclose(chances, model.predict(data), atol=1e-6)


def test_a_collection_refuses_a_sequence(trained, tmp_path):
    model = edited_model(trained, tmp_path, lambda job: job["tables"]["tags"].update(pooling="none", max_length=1))
    with pytest.raises(UserError, match="Column tags is a sequence"):
        model.embedding_bag_collection()


def test_a_kept_column_that_is_text_in_one_file_and_typed_in_another_comes_out_as_text(trained, tmp_path):
    (tmp_path / "data").mkdir()
    row = clicks(1).append_column("order", pa.array([2**62 + 1]))
    pq.write_table(row, tmp_path / "data" / "a.parquet")
    (tmp_path / "data" / "b.jsonl").write_text(json.dumps(row.to_pylist()[0] | {"order": "007"}) + "\n")
    shardwise.predict(trained.folder / "model", tmp_path / "data", tmp_path / "p", keep="order")
    assert pq.read_table(tmp_path / "p")["order"].to_pylist() == [str(2**62 + 1), "007"]


def test_one_partition_can_be_scored_in_the_way_that_the_refusal_names(trained, tmp_path):
    for item in ("7", "70"):
        (tmp_path / "data" / f"item={item}").mkdir(parents=True)
        pq.write_table(clicks(3).drop(["item"]), tmp_path / "data" / f"item={item}" / "a.parquet")
    with pytest.raises(UserError, match="Only folders below the given path") as refusal:
        shardwise.predict(trained.folder / "model", tmp_path / "data" / "item=7", tmp_path / "p")
    assert shardwise.predict(trained.folder / "model", str(refusal.value).split("'")[1], tmp_path / "p") == 3
