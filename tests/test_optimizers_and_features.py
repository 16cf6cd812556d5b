"""Every rule and every kind of feature against plain PyTorch, through a resume at step 5 and a live resize."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from orchestrator.embeddings.backends import cpu_kernel
from orchestrator.errors import UserError
from orchestrator.job.optimizers import SparseOptimizer
from orchestrator.job.workload import workload_of
from planner.rules import RULES
from planner.specs import DenseSpec
from tests.support.reference import Reference, expected_weights
from tests.support.runs import MODELS, Case, assert_same, clicks

DECAY, COSINE = {"weight_decay": 0.01}, {"warmup_steps": 3, "decay": "cosine", "decay_steps": 7, "final_factor": 0.1}
ROWWISE = {"type": "rowwise_adagrad"} | DECAY
OPTIMIZERS = [
    {"type": "none"},
    {"type": "sgd", "lr": 2, "max_norm": 0.03} | DECAY,
    {"type": "adagrad", "weight_decay_mode": "decoupled", "schedule": COSINE} | DECAY,
    ROWWISE | {"max_gradient": 0.0005, "max_norm": 0.1},
    ROWWISE | {"weight_decay_mode": "decoupled", "schedule": {"decay": "linear", "decay_steps": 9}},
    ROWWISE | {"counter": {"halflife": 3, "adjustment_iter": 2}},
    ROWWISE | {"weight_decay_mode": "adagradw", "counter": {"adjustment_iter": 3}},
    ROWWISE
    | {
        "weight_decay_mode": "decoupled",
        "counter": {"halflife": 2, "learning_rate_mode": "counter_sgd", "tail_id_threshold": 1.9},
    },
    ROWWISE | {"counter": {"cowclip": {"weight_norm_coefficient": 0.01, "lower_bound": 1e-4}}},
    {"type": "adam", "beta1": 0.8, "schedule": COSINE} | DECAY,
    {"type": "partial_rowwise_adam", "beta2": 0.9} | DECAY,
    {"type": "lamb"} | DECAY,
    {"type": "partial_rowwise_lamb", "lr": 0.1},
    {"type": "lars_sgd", "lr": 5, "eta": 0.01, "momentum": 0.5} | DECAY,
]


def disturbed(case, **settings):
    """12 steps: on 2 workers, resumed on 3, then resized to 2."""
    case.update(train={"max_steps": 12}, data={"eval_fraction": 0.1}).scripted({"step": 8, "do": "resize 2"})
    case.train(2, train__max_steps=5, **settings)
    result = case.train("2:3", **settings)
    assert case.changes() == [("resized", 9, 2)]
    return result


def test_every_rule_has_a_case():
    assert {SparseOptimizer(**settings).rule for settings in OPTIMIZERS} == set(RULES)


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise"])
def test_each_optimizer(case, sharding):
    data, tables = clicks(641), {}
    for number, optimizer in enumerate(OPTIMIZERS):
        data = data.append_column(f"c{number}", data["history"])
        dim = [3, 16, 22][number % 3]
        tables[f"c{number}"] = {"rows": 97, "dim": dim, "sharding": sharding, "optimizer": optimizer}
    pq.write_table(data, case.folder / "clicks.parquet")
    case.update(tables=tables, optimizer={"sparse": {"eps": 1e-4}, "dense": {"schedule": COSINE}})
    disturbed(case, workers__cpus=2 if sharding == "row_wise" else 1)
    expected, initial = expected_weights(case), Reference(case.job()).weights()
    assert_same(case.weights(), expected)
    moved = [np.abs(expected[f"tables.{name}.weight"] - initial[f"tables.{name}.weight"]).max() for name in tables]
    assert moved[0] == 0
    assert min(moved[1:]) > 1e-3


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise"])
@pytest.mark.parametrize(
    ("columns", "tags", "kernel_name"),
    [
        (
            ["item", {"name": "history", "pooling": "none", "max_length": 4}],
            {"position_weights": True, "max_length": 3},
            "auto",
        ),
        (
            [
                {"name": "item", "weights": "item_weight"},
                {"name": "history", "weights": "history_weights", "pooling": "mean"},
            ],
            {"pooling": "none", "max_length": 5},
            "auto",
        ),
        (
            ["item", {"name": "history", "weights": "history_weights", "position_weights": True, "max_length": 4}],
            {"pooling": "none", "max_length": 2},
            "fbgemm",
        ),
    ],
    ids=["sequence", "weights", "both-on-fbgemm"],
)
def test_each_kind_of_feature_with_several_labels(tmp_path, sharding, columns, tags, kernel_name):
    labels = ["label", {"name": "spent", "type": "regression", "weight": 0.3}]
    case = Case(tmp_path, shardings=[sharding] * 4, tables={"it.em@": {"columns": columns}, "tags": tags})
    result = disturbed(case.update(data={"label": labels}, optimizer={"kernel": kernel_name, "sparse": {"eps": 1e-5}}))
    reference = Reference(case.job()).train(12)
    assert_same(case.weights(), reference.weights())
    held_out = reference.samples[reference.train_rows :]
    errors = reference.logits(held_out)[:, 1] - torch.tensor([sample["spent"] for sample in held_out])
    assert result["tasks"] == {
        "label": {name: result[name] for name in ("auc", "logloss", "calibration")},
        "spent": pytest.approx({"rmse": errors.square().mean().sqrt().item(), "mae": errors.abs().mean().item()}, 1e-4),
    }


@pytest.mark.parametrize("model", [{"use": f"{MODELS}:OwnParts"}, {"use": "din", "args": {"activation": "tanh"}}])
def test_din_and_a_model_with_its_own_embedding_and_loss(case, model):
    case.update(model=model, tables={"tags": {"pooling": "none", "max_length": 4}}, optimizer={"sparse": {"eps": 1e-5}})
    case.train(3)
    assert_same(case.weights(), expected_weights(case))


@pytest.mark.parametrize("precision", [{"tables": "fp16"}, {"exchange": "fp16"}, {"dense": "bf16"}], ids=str)
def test_smaller_numbers_take_effect_and_stay_close(case, precision):
    case.update(optimizer={"sparse": {"eps": 1e-3}}, precision=precision)
    disturbed(case)
    found, exact = case.weights(), expected_weights(case)
    assert 1e-6 < max(np.abs(found[name] - exact[name]).max() for name in exact) < 5e-3
    plain = case.job(precision="{}")
    assert workload_of(case.job(), DenseSpec()) != workload_of(plain, DenseSpec())


def test_stochastic_rounding_keeps_steps_that_fp16_would_lose_however_rows_are_shared_out():
    def stepped(shares):
        weight, ids, gradient = np.ones((500, 4), np.float16), np.arange(500), np.ones((1, 4), np.float32)
        shard = cpu_kernel.ShardAddresses(
            cpu_kernel.RULE_CODES["sgd"], dim=4, padded_dim=4, half=1, weight=weight.ctypes.data
        )
        for step in range(100):
            for share in range(shares):
                settings = cpu_kernel.Settings(step=step + 1.0, lr=1e-4)
                cpu_kernel.update_bags(
                    shard, settings, ids, np.array([0, 500]), np.float32([]), np.int32([]), gradient, share, shares
                )
        return weight

    assert np.float16(1 - 1e-4) == 1
    assert stepped(1).mean(dtype=np.float64) == pytest.approx(0.99, abs=2e-4)
    assert np.array_equal(stepped(1), stepped(3))


def test_weights_must_match_their_ids(case):
    data = clicks(641)
    weights = data["history_weights"].to_pylist()
    weights[300] += [1.0]
    pq.write_table(data.append_column("w", pa.array(weights)), case.folder / "clicks.parquet")
    case.update(tables={"it.em@": {"columns": ["item", {"name": "history", "weights": "w"}]}})
    with pytest.raises(UserError, match=r"clicks.parquet, row 301, column history: it has \d ids and \d weights"):
        case.train(1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer__kernel": "fbgemm", "optimizer__sparse__type": "adam"}, "no adam. Use optimizer.kernel: auto"),
        ({"optimizer__kernel": "fbgemm", "precision__tables": "fp16"}, "no stochastic rounding"),
        ({"precision__exchange": "bf16"}, "only between GPUs. Use fp16"),
        ({"workers__device": "cuda", "optimizer__sparse": "{type: sgd, weight_decay: 0.1}"}, "Use rowwise_adagrad"),
        ({"workers__device": "cuda", "optimizer__sparse": "{type: adam, max_norm: 1}"}, "only rowwise_adagrad"),
        ({"workers__device": "cuda", "optimizer__sparse__type": "partial_rowwise_adam"}, "Use 8 for it.em@"),
        ({"tables__user__optimizer__beta1": 0.5}, "tables.user.optimizer: rowwise_adagrad has no use for beta1"),
        ({"optimizer__sparse__counter__learning_rate_mode": "tail_id_lr_increase"}, "depend on the plan"),
        ({"optimizer__dense__schedule__decay": "cosine"}, "decay_steps"),
        ({"tables__tags__pooling": "none"}, "needs a max_length"),
    ],
)
def test_what_cannot_work_is_refused_when_the_job_is_read(case, settings, message):
    with pytest.raises(UserError, match=message):
        case.job(**settings)
