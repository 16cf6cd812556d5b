"""ONNX and `.pt2` exports, fed by the example program, against `predict`."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import shardwise
from examples import score_onnx
from orchestrator.errors import UserError
from tests.support import runs
from tests.support.retrieval import OWN, RetrievalCase
from tests.support.runs import MODELS, RANKING_MODELS, ROOT, in_soak
from tests.support.serving import exported, varied_case, varied_clicks
from tests.test_torchrec_models import case_of

ROWS = varied_clicks(40, seed=5).to_pylist()
ROWS += [ROWS[0] | {"x": -999, "row": -999, "user": "NA", "flag": -999}, {"user": "a stranger", "x": -3e6}]


class Pt2Model(score_onnx.Model):
    def open(self, path):
        module = torch.export.load(path).module()
        return SimpleNamespace(run=lambda _, inputs: [module(*map(torch.from_numpy, inputs.values())).detach().numpy()])


def portable(case, file_format, **options):
    folder = exported(case, file_format, format=file_format, **options)
    assert case.exported["largest_difference"] < 1e-5
    return (Pt2Model if file_format == "pt2" else score_onnx.Model)(folder)


def assert_scores_agree(graphs, model, rows=ROWS):
    expected = model.predict(rows).reshape(len(rows), -1)
    assert expected.std() > 1e-4
    np.testing.assert_allclose(graphs.run(rows), expected, rtol=0, atol=1e-5)
    alone = dict.fromkeys(rows[0]) | rows[-1]  # each column must be in some row, if only as null
    np.testing.assert_allclose(graphs.run([alone]), expected[-1:], rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def din(tmp_path_factory):
    labels = ["label", {"name": "spent", "type": "regression"}, {"name": "kind", "type": "multiclass", "classes": 3}]
    case = varied_case(tmp_path_factory.mktemp("din"), data={"label": labels})
    case.train()
    return case


def test_the_example_gives_the_scores_of_predict_without_torch_ray_or_shardwise(din):
    folder = exported(din, "onnx", format="onnx", graph_table_bytes=10_000)
    assert {path.name for path in folder.iterdir()} == {
        "shardwise.json",
        "model.onnx",
        "ids-0.arrow",
        "table-2.safetensors",
    }
    model = shardwise.load(exported(din, "model"))
    assert_scores_agree(score_onnx.Model(folder), model)
    forbid = "import runpy, sys; sys.modules.update(dict.fromkeys(['torch', 'ray', 'shardwise', 'orchestrator']))"
    script = f"{forbid}; runpy.run_path({str(ROOT / 'examples' / 'score_onnx.py')!r}, run_name='__main__')"
    lines = "\n".join(map(json.dumps, ROWS[:5]))
    printed = subprocess.run([sys.executable, "-c", script, folder], input=lines, text=True, stdout=-1, check=True)
    np.testing.assert_allclose(json.loads(printed.stdout), model.predict(ROWS[:5]), rtol=0, atol=1e-5)
    for rows, problem in (([{"x": 1}], "No row has the column"), ([ROWS[0] | {"item": 12.0}], "an int or as text")):
        with pytest.raises(ValueError, match=problem):
            score_onnx.Model(folder).run(rows)
    with pytest.raises(UserError, match="is for other runtimes"):
        shardwise.load(folder)


@pytest.mark.parametrize(
    ("file_format", "quantize"),
    [in_soak("pt2", "int4"), in_soak("onnx", "int4"), in_soak("onnx", "int8"), in_soak("pt2", "int8")],
)
def test_quantized_tables_in_the_graph_and_beside_it(din, file_format, quantize):
    graphs = portable(din, file_format, quantize=quantize, graph_table_bytes=5_000)
    assert list(graphs.stored) == ["tags"]
    assert_scores_agree(graphs, shardwise.load(exported(din, quantize, quantize=quantize)))


@pytest.mark.soak
def test_a_pt2_file_runs_without_shardwise(din):
    folder = exported(din, "pt2", format="pt2")
    script = (
        "import sys, torch; sys.modules.update(dict.fromkeys(['shardwise', 'orchestrator', 'torchrec']));"
        "program = torch.export.load(sys.argv[1]); print(program.module()(*program.example_inputs[0]).shape)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder / "model.pt2"]) == b"torch.Size([3, 5])\n"


@pytest.mark.soak
@pytest.mark.parametrize("use", [*RANKING_MODELS, f"{MODELS}:Transformer", f"{__name__}:JaggedSums"])
def test_each_ranking_model_in_both_formats(tmp_path, use):
    case = varied_case(tmp_path, use, embedding_dim=16)
    case.train()
    model = shardwise.load(exported(case, "model"))
    for file_format in ("onnx", "pt2"):
        assert_scores_agree(portable(case, file_format), model)


@pytest.mark.soak
@pytest.mark.parametrize("kind", ["dlrm", "deepfm", "mixed", "own_loss"])
def test_a_torchrec_model_in_both_formats(tmp_path, kind):
    case = case_of(tmp_path, kind, **{"returns": "probabilities"} if kind == "deepfm" else {})
    case.train()
    model = shardwise.load(exported(case, "model"))
    for file_format in ("onnx", "pt2"):
        assert_scores_agree(portable(case, file_format), model, ROWS[:-2])
    assert "ops.fbgemm" not in str(torch.export.load(tmp_path / "pt2" / "model.pt2").graph)


@pytest.mark.parametrize(
    ("task", "use", "ids", "file_format"),
    [
        ("next_item", "sasrec", "exact", "pt2"),
        in_soak("next_item", "sasrec", "hash", "onnx"),
        in_soak("next_item", "hstu", "exact", "onnx"),
        in_soak("next_item", "hstu", "index", "pt2"),
        in_soak("retrieval", "two_tower", "exact", "onnx"),
        in_soak("retrieval", "two_tower", "hash", "pt2"),
        in_soak("retrieval", f"{OWN}:Towers", "index", "onnx"),
    ],
)
def test_the_vectors_of_queries_and_items_give_the_scores_of_predict(tmp_path, task, use, ids, file_format):
    case = RetrievalCase(tmp_path, task, ids=ids, model={"use": use})
    case.train()
    model, graphs = shardwise.load(exported(case, "model")), portable(case, file_format)
    queries = items = rows = case.rows.to_pylist()[:30]
    if task == "next_item":
        queries = [row | {name: row[name][:-1] for name in ("items", "actions", "times")} for row in rows]
        items = [{"items": row["items"][-1] if row["items"] else None} for row in rows]
    vectors = {side: graphs.run(own, side) for side, own in (("query", queries), ("item", items))}
    np.testing.assert_allclose(vectors["query"], model.embed(queries, "query"), rtol=0, atol=1e-5)
    np.testing.assert_allclose(vectors["item"], model.embed(items, "item"), rtol=0, atol=1e-5)
    expected = model.predict(rows)
    has_score = ~np.isnan(expected)
    assert 15 < has_score.sum() < 30
    scores = (vectors["query"] * vectors["item"]).sum(axis=1)
    np.testing.assert_allclose(scores[has_score], expected[has_score], rtol=0, atol=1e-5)


class JaggedSums(nn.Module):
    """It takes jagged sequences and the whole batch, and asks for lengths with `len`."""

    def __init__(self, dense_features, embedding_dims):
        super().__init__()
        self.top = nn.Linear(embedding_dims["history"], 1)

    def forward(self, dense, embeddings, offsets, batch):
        values = embeddings["history"] * (1 + batch.ids["history"][:, None] % 3)
        sums = nn.functional.pad(values.cumsum(0), (0, 0, 1, 0))[offsets["history"]]
        return self.top(sums[1:] - sums[:-1]).reshape(len(batch)) + torch.ones(len(dense))


class ActsOtherwiseInAGraph(JaggedSums):
    def forward(self, dense, embeddings):
        return self.top(embeddings["history"].sum(dim=1)) + 0.01 * torch.compiler.is_exporting()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (f"{MODELS}:Smooth", r"cannot be exported as model.pt2: .*\n  At model.py, line \d+: if \(unusual"),
        (f"{__name__}:ActsOtherwiseInAGraph", r"model.pt2 differ from the model's by 0.002\d, so it was not kept"),
    ],
)
def test_a_model_that_cannot_be_traced_faithfully_is_refused_and_the_earlier_export_stays(tmp_path, use, message):
    case = varied_case(tmp_path, use, train={"max_steps": 1})
    case.train()
    before = {path.name: path.read_bytes() for path in exported(case, "model").iterdir()}
    with pytest.raises(UserError, match=message):
        exported(case, "model", format="pt2")
    assert {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()} == before


@pytest.mark.soak
def test_the_command_says_that_bf16_becomes_float32(tmp_path):
    case = varied_case(tmp_path, "dlrm", precision={"dense": "bf16"})
    case.train()
    done = runs.shardwise("export", case.run_dir, "-o", tmp_path / "onnx", "--format", "onnx", "--graph-tables", "0")
    assert done.returncode == 0 and "differ from the model's by at most" in done.stdout
    assert done.stderr.startswith("Warning: the graph computes in float32") and done.stderr.count("\n") == 1
    graphs = score_onnx.Model(tmp_path / "onnx")
    assert len(graphs.stored) == 4
    np.testing.assert_allclose(graphs.run(ROWS)[:, 0], shardwise.load(exported(case, "model")).predict(ROWS), atol=0.02)


def test_the_size_of_a_graphs_tables_needs_a_graph(din):
    with pytest.raises(UserError, match=r"^graph_table_bytes is for the formats onnx and pt2"):
        exported(din, "unused", graph_table_bytes=0)
