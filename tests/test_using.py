"""From a run to a model in service: eval, predict, exports, and the ways out."""

import gzip
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed.checkpoint as dcp
from sklearn.metrics import log_loss, roc_auc_score

import shardwise
from orchestrator.data import sources
from orchestrator.serving import quantize
from shardwise import UserError
from tests.support.reference import Reference
from tests.support.runs import ROOT, Case, assert_same, clicks, in_soak
from tests.support.runs import shardwise as command

RICH = {
    "user": {"ids": "exact", "rows": None, "precision": "fp16"},
    "it.em@": {
        "columns": [
            {"name": "item", "weights": "item_weight"},
            {"name": "history", "pooling": "none", "max_length": 4, "weights": "history_weights"},
        ]
    },
    "tags": {"position_weights": True, "max_length": 3},
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    case = Case(tmp_path_factory.mktemp("plain"), data={"eval": "held-out.parquet"})
    pq.write_table(clicks(300, seed=1), case.folder / "held-out.parquet", row_group_size=70)
    case.result = case.train(2)
    shardwise.export(case.run_dir, case.folder / "model")
    return case


def test_predict_eval_and_a_new_process_agree_with_the_runs_own_evaluation(case, monkeypatch):
    labels = ["label", {"name": "spent", "type": "regression"}]
    case.update(tables=RICH, data={"eval": "new.parquet", "label": labels, "transforms": {"x": {"buckets": 3}}})
    pq.write_table(data := clicks(300, seed=1), case.folder / "new.parquet", row_group_size=70)
    result = case.update(evaluation={"user_column": "user"}).train(2)
    monkeypatch.setattr(sources, "STRIPE_BYTES", (1, 1))
    found = shardwise.evaluate(case.run_dir, case.folder / "new.parquet")
    assert found.pop("unknown_ids").keys() == {"user", "item", "history", "tags", "flag"}
    assert found.pop("tasks")["spent"] == pytest.approx(result["tasks"]["spent"], abs=1e-6)
    assert found == pytest.approx({name: result[name] for name in found}, abs=1e-6)

    pq.write_table(data.drop(["label", "spent"]), case.folder / "unlabelled.parquet", row_group_size=70)
    assert shardwise.predict(case.run_dir, case.folder / "unlabelled.parquet", case.folder / "p", keep=["row"]) == 300
    written = pq.read_table(case.folder / "p")
    assert written.column_names == ["row", "prediction", "prediction_label", "prediction_spent"]
    assert written["row"] == data["row"]
    chances, clicked, users = written["prediction"].to_numpy(), data["label"].to_numpy(), data["user"].to_numpy()
    assert log_loss(clicked, chances) == pytest.approx(result["logloss"], abs=1e-6)
    assert roc_auc_score(clicked, chances) == pytest.approx(result["auc"], abs=1e-6)
    assert chances.sum() / clicked.sum() == pytest.approx(result["calibration"], abs=1e-6)
    mixed = [users == user for user in set(users) - {None} if len(set(clicked[users == user])) == 2]
    by_user = np.average([roc_auc_score(clicked[own], chances[own]) for own in mixed], weights=np.sum(mixed, axis=1))
    assert by_user == pytest.approx(result["user_auc"], abs=1e-6)

    shardwise.export(case.run_dir, case.folder / "model")
    shutil.rmtree(case.run_dir)
    script = (
        "import json, sys, shardwise; sys.modules.update(ray=None, torchrec=None, fbgemm_gpu=None); "
        "print(shardwise.load('model', memory_bytes=0).predict(json.load(sys.stdin))[:, 0].tolist())"
    )
    rows = json.dumps(data.to_pylist())
    output = subprocess.check_output([sys.executable, "-c", script], input=rows, text=True, cwd=case.folder)
    np.testing.assert_allclose(json.loads(output), chances, atol=1e-6, rtol=0)
    assert str(case.folder) not in (case.folder / "model" / "shardwise.json").read_text()


def test_raw_rows_may_come_in_any_of_pythons_forms(plain):
    model, data = shardwise.load(plain.folder / "model"), clicks(20, seed=2)
    expected = Reference(plain.job()).train(20).logits(data.to_pylist()).sigmoid().detach().numpy()
    for rows in (data, data.to_pylist(), data.to_pydict(), data.to_pandas()):
        np.testing.assert_allclose(model.predict(rows), expected, atol=1e-5)
    row = data.to_pylist()[0]
    assert len(set(model.predict([row | {"user": user} for user in (7, "7", 7.0)]).round(6))) == 1
    assert model.predict([]).shape == (0,)
    for rows, message in [
        ([{"usr": 1}], "no column x"),
        (row, "Column x is a single value"),
        ([row, row | {"item": 50}], "Row 2, column item: the value is 50"),
        ("clicks.csv", "Rows are a list of dicts"),
    ]:
        with pytest.raises(UserError, match=message):
            model.predict(rows)


def test_text_gets_a_row_for_each_row_even_empty_or_bad_ones(tmp_path):
    case = Case(tmp_path, model={"use": "deepfm"}, data={"dense": ["x"]})
    case.document["tables"] = {"user": {"rows": 99}}
    case.update().train(1)
    (file := tmp_path / "new.csv").write_text("User;x;note\nu1;0,5;a\n;;\nu2;much;c\nu1;0,5;d\n")
    refused = command("predict", case.run_dir, file, "-o", tmp_path / "p")
    assert (refused.returncode, "line 4, column x" in refused.stderr, "--skip-bad-rows" in refused.stderr) == (2, 1, 1)
    assert not list(tmp_path.glob("*p")) and not list(tmp_path.glob(".p*"))
    shardwise.predict(case.run_dir, file, tmp_path / "p", keep="note", skip_bad_rows=1)
    written = pq.read_table(tmp_path / "p").to_pydict()
    assert written["note"] == ["a", None, "c", "d"]
    assert [value is None for value in written["prediction"]] == [False, False, True, False]
    assert written["prediction"][0] == pytest.approx(written["prediction"][3], abs=1e-7)
    with pytest.raises(UserError, match="is one of the input's files"):
        shardwise.predict(case.run_dir, file.rename(tmp_path / "new"), tmp_path / "new")


@pytest.mark.parametrize("text", [{}, {"names": ["c1", "c2", "c3", "c4"], "short_rows": True}])
def test_a_model_of_headerless_text_scores_files_with_a_header_or_without_the_label(case, text):
    rows = [(str(n % 2), f"u{n % 2}", f"i{n % 7}", "x") for n in range(60)]

    def written(name, columns, header="", suffix=""):
        lines = (",".join(row[n] + suffix * (n == 0) for n in columns) + "\n" for row in rows)
        (case.folder / name).write_text(header + "".join(lines))
        return case.folder / name

    case.document |= {"tables": {"c2": {"rows": 99}, "c3": {"rows": 99}}, "model": {"use": "deepfm"}}
    case.update(data={"train": str(whole := written("a", range(4))), "label": "c1", "dense": [], "text": text}).train(1)
    found = []
    for file in (whole, written("b", [1, 2, 3]), written("c", [2, 1], "c3,c2\n")):
        shardwise.predict(case.run_dir, file, case.folder / "p")
        found.append(pq.read_table(case.folder / "p")["prediction"].to_pylist())
    assert found[0] == found[1] == found[2] and len(set(found[0])) > 10
    other_words = {"data.label": {"name": "c1", "positive": "1!"}}
    assert shardwise.evaluate(case.run_dir, written("d", range(4), suffix="!"), overrides=other_words)["auc"] == 1
    with pytest.raises(UserError, match=r"only data.text and data.label"):
        shardwise.evaluate(case.run_dir, whole, overrides={"embedding_dim": 4})


@pytest.mark.parametrize(("bits", "dim"), [(8, 5), (4, 5), (4, 16)])
def test_quantized_rows_are_fbgemms(bits, dim):
    weights = np.random.default_rng(0).normal(size=(30, dim)).astype(np.float32)
    packed = quantize.quantized(weights, bits)
    theirs = torch.ops.fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat(torch.from_numpy(packed), bits)[:, :dim]
    assert packed.shape == (30, quantize.row_bytes(dim, bits))
    np.testing.assert_allclose(quantize.restored(packed, dim, bits), theirs, atol=1e-6)
    np.testing.assert_allclose(theirs, weights, atol=4 / 2**bits)


@pytest.mark.parametrize(("job", "file"), [("criteo", "criteo_40k"), in_soak("movietweetings", "likes")])
def test_int8_loses_under_a_thousandth_of_auc_on_real_data(case, public_data, job, file):
    case.file = ROOT / "jobs" / f"{job}.yaml"
    result = case.train(1, data__train=public_data / job / f"{file}.parquet")
    found = shardwise.export(case.run_dir, case.folder / "model", quantize="int8")
    print(found)
    assert found["unquantized_metrics"]["auc"] == pytest.approx(result["auc"], abs=1e-6)
    assert 0 < abs(found["metrics"]["logloss"] - result["logloss"]) < 0.001
    assert found["metrics"]["auc"] > result["auc"] - 0.001
    assert found["bytes"] < 0.4 * found["unquantized_bytes"]
    if job == "criteo":  # its test set has neither a header nor a label
        lines = gzip.decompress((public_data / job / f"{file}.tsv.gz").read_bytes()).decode().splitlines()[:50]
        (case.folder / "test.txt").write_text("".join(line.split("\t", 1)[1] + "\n" for line in lines))
        shardwise.predict(case.folder / "model", case.folder / "test.txt", case.folder / "p")
        expected = shardwise.load(case.folder / "model").predict(
            pq.read_table(public_data / job / f"{file}.parquet")[:50]
        )
        np.testing.assert_allclose(pq.read_table(case.folder / "p")["prediction"], expected, atol=1e-6)


def test_an_export_goes_into_plain_torchrec_and_into_torchs_own_checkpoints(plain, tmp_path):
    model, data = shardwise.load(plain.folder / "model"), clicks(20, seed=2)
    (dense, ids), tables = model.features(data), model.embedding_bag_collection()
    lengths = {name: jagged.lengths() for name, jagged in ids.to_dict().items()}
    chances = model.dense(dense, tables(ids).to_dict(), lengths).sigmoid().detach()
    np.testing.assert_allclose(chances, model.predict(data), atol=1e-6)

    for _ in range(2):  # the second replaces the first
        shardwise.export(plain.run_dir, tmp_path / "dcp", format="dcp")
    loaded = {name: torch.zeros(values.shape) for name, values in plain.weights().items()}
    dcp.load(loaded, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert_same(loaded, plain.weights(), tolerance=0)
    with pytest.raises(UserError, match=r"is for torch.distributed.checkpoint"):
        shardwise.load(tmp_path / "dcp")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("table-0.safetensors", None, "lacks table-0"),
        ("table-1.safetensors", b"torn", "has the wrong size"),
        ("dense.safetensors", b"torn", "dense.safetensors has been damaged or edited"),
        ("shardwise.json", b"{", "is damaged"),
        ("shardwise.json", b'{"version": 2}', "has a newer format"),
        ("shardwise.json", None, "is not an export"),
    ],
)
def test_a_damaged_export_is_named(plain, tmp_path, file, content, message):
    shutil.copytree(plain.folder / "model", folder := tmp_path / "model")
    (folder / file).unlink() if content is None else (folder / file).write_bytes(content)
    with pytest.raises(UserError, match=message):
        shardwise.load(folder)


def test_a_table_larger_than_memory_is_scored_without_being_loaded(plain, tmp_path):
    shutil.copytree(plain.folder / "model", folder := tmp_path / "model")
    described = json.loads((folder / "shardwise.json").read_text())
    described["job"]["tables"]["user"]["rows"] = rows = 2**31 - 1
    (folder / "shardwise.json").write_text(json.dumps(described))
    with open(folder / "table-0.safetensors", "r+b") as file:
        file.truncate(8 + int.from_bytes(file.read(8), "little") + rows * 8 * 4)  # 64 GiB of zeros, sparse
    data = clicks(50)
    without = data.set_column(3, "user", pa.nulls(50))
    np.testing.assert_array_equal(
        shardwise.load(folder).predict(data), shardwise.load(plain.folder / "model").predict(without)
    )


@pytest.mark.soak
def test_a_script_plans_trains_and_predicts_with_and_without_its_own_ray(case):
    (case.folder / "script.py").write_text(
        """
import os, urllib.request, time, yaml, shardwise
job = yaml.safe_load(open("job.yaml"))
assert shardwise.plan(job, workers=2)["workers"] == 2
result = shardwise.train(job, "run", overrides={"train.max_steps": 5})
assert result == {"steps": 5, "samples": 160, "fingerprint": result["fingerprint"]}

import ray
from tests.support.nodes import free_port
open(os.path.expanduser("~/ray_bootstrap_config.yaml"), "w").write("{}")
ray.init(num_cpus=1, include_dashboard=False, _metrics_export_port=(port := free_port()), object_store_memory=2**27)
assert shardwise.train("job.yaml", "run")["steps"] == 20
assert shardwise.predict("run", "clicks.parquet", "shared.parquet", address="auto") == 641
assert ray.is_initialized()

from tests.support.runs import wait_until
def scraped():
    token = os.environ.get("RAY_AUTH_TOKEN") or open(os.path.expanduser("~/.ray/auth_token")).read().strip()
    request = urllib.request.Request(f"http://127.0.0.1:{port}", headers={"Authorization": f"Bearer {token}"})
    return urllib.request.urlopen(request).read().decode().splitlines()
wait_until(lambda: any(line.startswith("ray_shardwise_step{") and line.endswith(" 20.0") for line in scraped()), 60)
"""
    )
    done = subprocess.run(
        [sys.executable, "script.py"],
        cwd=case.folder,
        env=os.environ | {"HOME": str(case.folder)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    shardwise.predict(case.run_dir, case.folder / "clicks.parquet", case.folder / "here.parquet")
    np.testing.assert_allclose(
        *(pq.read_table(case.folder / f"{n}.parquet")["prediction"] for n in ("shared", "here")), atol=1e-6
    )
    assert not list(case.run_dir.glob("cache/export-*"))
