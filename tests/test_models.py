import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from orchestrator.models.build import build_model, model_class
from orchestrator.models.catalog import built_in_size
from orchestrator.tasks import metrics
from tests.support.runs import RANKING_MODELS, ROOT, Case


@pytest.mark.parametrize("dense", ["[]", "[x, row]"])
@pytest.mark.parametrize("model", RANKING_MODELS)
def test_the_planner_knows_a_built_in_models_size_without_building_it(case, model, dense):
    sequence = {"tables__tags__pooling": "none", "tables__tags__max_length": 3} if model == "din" else {}
    job = case.job(model__use=model, data__dense=dense, data__label="[label, other]", **sequence)
    assert built_in_size(job).parameters == sum(
        one.numel() for one in build_model(job, model_class(job, None)).parameters()
    )


@pytest.mark.parametrize("spread", [3.0, 1e-4, 0.0])
def test_auc_in_bounded_memory_agrees_with_scikit_learn(monkeypatch, spread):
    monkeypatch.setattr(metrics, "_MOST_BINS", 2**14)
    random = np.random.default_rng(0)
    signal = random.normal(size=300_000)
    labels, logits = (
        (signal + random.normal(size=len(signal)) > 1).astype(np.float32),
        np.float32(spread * signal - 1),
    )
    total = metrics.BinaryMetrics()
    for share in np.split(np.arange(len(signal)), [0, 10, 200_000]):
        part = metrics.BinaryMetrics()
        for batch in np.array_split(share, 50):
            part.add(logits[batch], labels[batch])
            assert part._entries <= 2 * metrics._MOST_BINS
        total.merge(part)
    assert total.auc == pytest.approx(roc_auc_score(labels, logits), abs=1e-4)
    assert total.logloss == pytest.approx(log_loss(labels, 1 / (1 + np.exp(-np.float64(logits)))))


@pytest.mark.soak
@pytest.mark.parametrize(
    ("job", "data", "auc"),
    [
        ("movietweetings", "movietweetings/likes.parquet", 0.765),
        ("movietweetings_din", "movietweetings/likes.parquet", 0.765),
        ("criteo", "criteo/criteo_40k.parquet", 0.735),
    ],
)
def test_the_example_jobs_learn_real_data(tmp_path, public_data, job, data, auc):
    case = Case(tmp_path)
    case.file = ROOT / "jobs" / f"{job}.yaml"
    assert case.train(2, data__train=public_data / data)["auc"] >= auc


@pytest.mark.soak
def test_fp16_tables_learn_as_well_as_fp32(tmp_path, public_data):
    def auc(precision):
        case = Case(tmp_path / precision)
        case.file = ROOT / "jobs" / "movietweetings_din.yaml"
        return case.train(1, data__train=public_data / "movietweetings/likes.parquet", precision__tables=precision)[
            "auc"
        ]

    assert auc("fp16") == pytest.approx(auc("fp32"), abs=0.002)
