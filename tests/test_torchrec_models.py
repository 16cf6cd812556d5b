"""A model with TorchRec collections of its own trains as it is."""

import gzip
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

import shardwise
from orchestrator.errors import ModelError, UserError
from orchestrator.job.sections import Model
from orchestrator.models.torchrec_inspection import inspect_model
from orchestrator.tasks.model_size import size_of
from tests.support import torchrec_models
from tests.support.runs import Case, assert_same, clicks
from tests.test_tables import alone  # noqa: F401 - it is a fixture

ROWS = clicks(640).to_pylist()
TABLES = {"mixed": ("products", "wide", "tags"), "hashing": ("item", "flag")}


def case_of(folder, kind, **model):
    case = Case(folder, rows=640, data={"shuffle": False, "dense_transform": "none"})
    del case.document["embedding_dim"]
    case.document["tables"] = {name: {"ids": "index"} for name in TABLES.get(kind, ("products", "tags"))}
    if kind == "mixed":
        case.document["tables"]["wide"]["weights"] = "history_weights"
    rates = {"sparse": {"type": "sgd", "lr": 0.5}, "dense": {"type": "sgd", "lr": 0.1}}
    return case.update(
        model={"use": f"{torchrec_models.__file__}:build", "args": {"kind": kind}} | model, optimizer=rates
    )


def outputs_of(model, rows):
    """Run the unsharded model on features that are built by hand. Returns its loss and its probabilities."""
    dense = torch.tensor([[row["x"] or 0.0, row["row"]] for row in rows])
    labels = torch.tensor([float(row["label"]) for row in rows])
    bags = [[row["item"]] for row in rows] + [row[name] for name in ("history", "tags") for row in rows]
    weights = [1.0] * len(rows) + [weight for row in rows for weight in row["history_weights"]]
    ids = torch.tensor([one for bag in bags for one in bag])
    weights = torch.tensor(weights + [1.0] * (len(ids) - len(weights)))
    if not any("weighted" in name for name, _ in model.named_modules()):  # a sharded collection would apply them
        weights = None
    features = KeyedJaggedTensor(["item", "history", "tags"], ids, weights, torch.tensor(list(map(len, bags))))
    if type(model).__name__ == "DLRMTrain":
        loss, (_, logits, _) = model(SimpleNamespace(dense_features=dense, sparse_features=features, labels=labels))
        return loss, logits.sigmoid()
    outputs = model(dense, features).squeeze(1)
    if type(model).__name__ == "SimpleDeepFMNN":
        return binary_cross_entropy(outputs, labels), outputs
    return binary_cross_entropy_with_logits(outputs, labels), outputs.sigmoid()


def train_in_plain_torchrec(model):
    is_table = {name: "embedding_bags." in name or "embeddings." in name for name, _ in model.named_parameters()}
    groups = [{"params": [one], "lr": 0.5 if is_table[name] else 0.1} for name, one in model.named_parameters()]
    optimizer = torch.optim.SGD(groups)
    for step in range(20):
        optimizer.zero_grad()
        outputs_of(model, ROWS[32 * step : 32 * step + 32])[0].backward()
        optimizer.step()


def save(state, folder, form):
    if form == "dcp":
        dcp.save({"model": state, "step": 3}, checkpoint_id=folder / "saved", no_dist=True)
        return "saved"
    (safetensors.torch.save_file if form == "safetensors" else torch.save)(state, folder / f"saved.{form}")
    return f"saved.{form}"


def as_arrays(state):
    return {name: tensor.detach().numpy() for name, tensor in state.items()}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("kind", "form"), [("dlrm", "pt"), ("dcn", "dcp"), ("deepfm", "safetensors"), ("mixed", "pt"), ("own_loss", "pt")]
)
def test_it_trains_as_under_torchrec_and_loads_back_into_its_class(tmp_path, kind, form):
    torch.manual_seed(5)
    stock = torchrec_models.build(kind)
    case = case_of(tmp_path, kind, weights=save(stock.state_dict(), tmp_path, form))
    case.update(model={"args": {"device": "meta" if form == "pt" else None}}, train={"microbatches": 4})
    if kind == "deepfm":
        case.update(model={"returns": "probabilities"})
    result = case.train(1)
    case.run_dir = tmp_path / "on-three"
    assert case.train(3) == result

    train_in_plain_torchrec(stock)
    shardwise.export(case.run_dir, tmp_path / "export")
    exported = shardwise.load(tmp_path / "export")
    assert_same(as_arrays(exported.state_dict()), as_arrays(stock.state_dict()))
    (fresh := torchrec_models.build(kind)).load_state_dict(exported.state_dict())
    np.testing.assert_allclose(exported.predict(ROWS[:50]), outputs_of(fresh, ROWS[:50])[1].detach(), atol=1e-6)
    if kind == "mixed":
        np.testing.assert_allclose(
            fresh(*exported.features(ROWS[:9])).sigmoid().detach()[:, 0], exported.predict(ROWS[:9]), atol=1e-6
        )
        assert {"tables.wide.weight", "dense.top.0.weight"} < case.weights().keys()


@pytest.mark.parametrize("kind", ["dlrm", "mixed"])
def test_it_carries_on_from_distributed_model_parallel_and_matches_its_fused_optimizer(tmp_path, alone, kind):  # noqa: F811
    torch.manual_seed(5)
    model = torchrec_models.build(kind)
    tables = [one for name, one in model.named_parameters() if "embedding_bags." in name or "embeddings." in name]
    _apply_optimizer_in_backward(RowWiseAdagrad, tables, {"lr": 0.05, "eps": 1e-3})
    fused = dict.fromkeys(["products", "tags", "wide"], ParameterConstraints(["table_wise"], ["fused"]))
    plan = EmbeddingShardingPlanner(Topology(1, "cpu"), constraints=fused).plan(model, get_default_sharders())
    stock = DistributedModelParallel(model, device=torch.device("cpu"), plan=plan, init_data_parallel=False)
    dcp.save(stock.state_dict(), checkpoint_id=tmp_path / "saved")
    case = case_of(tmp_path, kind, weights="saved")
    case.update(optimizer={"sparse": {"type": "rowwise_adagrad", "lr": 0.05, "eps": 1e-3}}).train(3)

    optimizer = torch.optim.SGD(dict(in_backward_optimizer_filter(stock.named_parameters())).values(), 0.1)
    for step in range(20):
        optimizer.zero_grad()
        outputs_of(stock, ROWS[32 * step : 32 * step + 32])[0].backward()
        optimizer.step()
    state = {
        name: one.local_tensor() if hasattr(one, "local_tensor") else one for name, one in stock.state_dict().items()
    }
    shardwise.export(case.run_dir, tmp_path / "export")
    assert_same(as_arrays(shardwise.load(tmp_path / "export").state_dict()), as_arrays(state))


def test_its_tables_need_no_job_keys_and_are_never_allocated_whole(tmp_path):
    case = case_of(tmp_path, "dlrm")
    del case.document["tables"]
    huge = case.update().job(model__args__rows=2 * 10**9)
    assert (huge.rows_of("products"), huge.columns_of("products"), huge.columns["tags"].pooling) == (
        2 * 10**9,
        ("item", "history"),
        "mean",
    )

    case.train(2, train__max_steps=0)
    weights = case.weights()
    assert 0.1 <= weights["tables.tags.weight"].min() < 0.101 and 0.299 < weights["tables.tags.weight"].max() <= 0.3
    assert 0.13 < np.abs(weights["tables.products.weight"]).max() <= 50**-0.5
    assert case.train(1, data__eval="clicks.parquet")["auc"] > 0
    case.file = case.run_dir / "resolved-job.yaml"
    assert case.job().tables.keys() == {"products", "tags"}


def test_what_is_not_honoured_is_said_and_changed_ids_are_refused(tmp_path, capsys):
    case = case_of(tmp_path, "hashing")
    job = case.job()
    said = capsys.readouterr().err
    assert "table item's init_fn is not run" in said and "not as INT8" in said and "flag" not in said
    assert (job.precision_of("flag"), job.sparse_of("flag").type) == ("fp16", "none")
    with pytest.raises(UserError, match="The model changes the ids or the weights of item"):
        case.train(1)


@pytest.mark.parametrize(
    ("kind", "model", "count"),
    [("deepfm", {}, 1), ("deepfm", {"returns": "probabilities"}, 0), ("dlrm", {}, 0)],
)
def test_probabilities_that_are_taken_for_logits_get_a_warning(tmp_path, kind, model, count):
    warnings = []
    size_of(case_of(tmp_path, kind, **model).job(), torchrec_models.build, may_run=False, warn=warnings.append)
    assert len(warnings) == count and all("set model.returns: probabilities" in one for one in warnings)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (
            "dlrm",
            {"tables__product__ids": "hash"},
            "tables.product: the model has no such table. Did you mean products",
        ),
        ("dlrm", {"tables__products__dim": 4}, "tables.products.dim is 4, but the model has 8"),
        ("dlrm", {"tables__products__columns": "[user]"}, "has no feature user"),
        ("dlrm", {"tables__products__weights": "item_weight"}, "its collection is not weighted"),
        ("dlrm", {"tables__products__ids": "hash", "model__weights": "saved.pt"}, "Set tables.products.ids: index"),
        ("dlrm", {"model__weights": "absent.pt"}, "model.weights: .*absent.pt: No such file"),
        ("dlrm", {"embedding_dim": 8}, "embedding_dim: a TorchRec model's tables have the dims"),
        ("dlrm", {"model__weights": "clicks.parquet"}, "cannot be read as a state_dict"),
        ("dlrm", {"model__weights": "saved.pt", "model__args__rows": 60}, r"has the shape \(50, 8\)"),
        ("dcn", {"model__weights": "saved.pt"}, "model.weights: .* has no tensor inter_arch"),
        ("dlrm", {"model__args__size": 1}, "model.args do not suit"),
        ("mixed", {"tables__wide__weights": "null"}, "Name a column in tables.wide.weights"),
        ("own_loss", {"data__weight": "row"}, "cannot see data.weight"),
    ],
)
def test_a_job_that_does_not_suit_the_model_is_refused(tmp_path, kind, settings, message):
    save(torchrec_models.build("dlrm").state_dict(), tmp_path, "pt")
    with pytest.raises(UserError, match=message):
        case_of(tmp_path, kind).train(1, **settings)


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_its_dense_modules_are_compiled(tmp_path):
    plain, compiled = (
        case_of(tmp_path / name, "own_loss", compile=name == "compiled") for name in ("plain", "compiled")
    )
    for case in (plain, compiled):
        case.update(train={"microbatches": 2, "trace_steps": [3, 3]}).train(1)
    assert_same(compiled.weights(), plain.weights())
    traces = [next((case.run_dir / "traces").iterdir()).read_bytes() for case in (plain, compiled)]
    traces = [gzip.decompress(trace) if trace.startswith(b"\x1f\x8b") else trace for trace in traces]
    assert [b"CompiledFunction" in trace for trace in traces] == [False, True]


def test_an_error_in_the_model_says_what_it_was_given(tmp_path):
    with pytest.raises(ModelError, match="by position: first the 1 dense values"):
        case_of(tmp_path, "dlrm").train(1, data__dense="[x]")


class WithOtherNames(torch.nn.Module):
    def __init__(self, numbers, widths, output_widths, item_dense_features, item_embedding_dims):
        super().__init__()


def test_a_class_with_other_names_for_its_sizes_may_need_any_offered_argument():
    assert inspect_model(Model(use=f"{__name__}:WithOtherNames"), None) is None
