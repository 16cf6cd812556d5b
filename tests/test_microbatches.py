"""With `train.microbatches`, a run gives the same bits on any workers and under any plan."""

import itertools

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

from orchestrator.checkpoint import fingerprint
from orchestrator.embeddings.backends.ordered_sum import Entries, sum_in_order, sum_in_order_on_device
from orchestrator.errors import UserError
from orchestrator.models.build import warnings_about
from orchestrator.worker.all_reduce import TreeSum, sum_subtrees
from orchestrator.worker.buffers import BufferMerger
from planner.microbatches import BatchSplit
from planner.plan import Rows
from planner.specs import TableSpec
from tests.support.reference import Reference
from tests.support.runs import MODELS, Case, assert_same, clicks, shardwise
from tests.test_optimizers_and_features import OPTIMIZERS

WHOLE, SPLIT = ["table_wise"] * 4, ["row_wise"] * 4
MIXED = ["table_wise", "row_wise", "row_wise", "table_wise"]
SEQUENCE = {"columns": ["item", {"name": "history", "pooling": "none", "max_length": 4}]}


def rough(folder, shardings, microbatches=5, **sections):
    """Batch norm, ReLU and dropout. Step 21 is the epoch's last, and has fewer samples than microbatches."""
    case = Case(folder, rows=643, shardings=shardings, model={"use": f"{MODELS}:Rough"})
    case.update(train={"microbatches": microbatches, "max_steps": 24}, data={"eval": "clicks.parquet"})
    return case.update(**sections)


@pytest.fixture(scope="module")
def on_one_worker(tmp_path_factory):
    case = rough(tmp_path_factory.mktemp("one"), WHOLE)
    return case, case.train(1)


@pytest.mark.parametrize(
    ("workers", "shardings", "exchange"), [(2, WHOLE, "rows"), (3, SPLIT, "auto"), (4, MIXED, "auto")]
)
def test_any_workers_and_plan_give_the_same_bits(tmp_path, on_one_worker, workers, shardings, exchange):
    first, expected = on_one_worker
    case = rough(tmp_path, shardings, tables={name: {"exchange": exchange} for name in first.document["tables"]})
    assert case.train(workers) == expected  # the fingerprint, and the evaluation's metrics
    assert_same(case.weights(), first.weights(), tolerance=0)
    assert [event["loss"] for event in case.events("step")] == [event["loss"] for event in first.events("step")]
    assert "depend" not in case.said


@pytest.mark.parametrize("peer_steps", [None, 2], ids=["storage", "peer memory"])
def test_a_resume_a_resize_and_a_kill_change_no_bit(tmp_path, on_one_worker, peer_steps):
    case = rough(tmp_path, MIXED, checkpoint={"every_steps": 5, "peer_every_steps": peer_steps, "memory": "1MiB"})
    case.scripted({"step": 8, "do": "resize 2"}, {"step": 13, "rank": 1, "do": "kill"})
    case.update(model={"args": {"rough": True}}, tables={"user": {"storage": "disk", "cache_fraction": 0.2}})
    case.train(1, train__max_steps=3)
    assert case.train("2:3") == on_one_worker[1]
    assert [change[0] for change in case.changes()] == ["resized", "recovered"]
    assert case.events("recovered")[0]["source"] == ("peers" if peer_steps else "storage")


def with_every_kind_of_table(case, sharding):
    data = clicks(643)
    tables = {}
    for number, optimizer in enumerate(OPTIMIZERS):
        data = data.append_column(f"c{number}", data["history"])
        tables[f"c{number}"] = {"rows": 97, "dim": [3, 16][number % 2], "sharding": sharding, "optimizer": optimizer}
    tables["c3"]["precision"] = "fp16"
    tables["c9"]["precision"] = "fp16"
    tables["c4"]["columns"] = [{"name": "c4", "weights": "history_weights"}]
    tables["tags"] = {"position_weights": True, "max_length": 3}
    tables["it.em@"] = SEQUENCE
    pq.write_table(data, case.folder / "clicks.parquet")
    return case.update(tables=tables, train={"max_steps": 8})


def test_every_optimizer_precision_and_kind_of_column_gives_the_same_bits_with_any_cpus(tmp_path):
    whole = with_every_kind_of_table(rough(tmp_path / "whole", WHOLE, 2), "table_wise")
    split = with_every_kind_of_table(rough(tmp_path / "split", SPLIT, 2), "row_wise")
    assert split.train(3, workers__cpus=2) == whole.train(1)  # the third worker has no microbatch
    assert "runs on one thread" in split.said


def test_fbgemms_own_update_as_on_a_gpu_gives_the_same_bits(tmp_path):
    whole, split = (rough(tmp_path / how[0], how, optimizer={"kernel": "fbgemm"}) for how in (WHOLE, SPLIT))
    assert split.train(3) == whole.train(1)


@pytest.mark.parametrize("model", ["Normalized", "InBatch"])
def test_it_matches_pytorch_with_gradient_accumulation(case, model):
    case.update(model={"use": f"{MODELS}:{model}"}, train={"microbatches": 3}, tables={"it.em@": SEQUENCE})
    # Adam would turn the rounding of a gradient that is zero, such as a bias's before batch norm, into full steps.
    case.update(optimizer={"dense": {"type": "sgd", "lr": 0.05}, "sparse": {"type": "sgd", "lr": 0.05}})
    case.train(2)
    reference = Reference(case.job()).train(20)
    assert_same(case.weights(), reference.weights())
    assert [event["loss"] for event in case.events("step")] == pytest.approx(reference.losses, abs=1e-5)


@pytest.mark.parametrize(
    ("model", "arguments", "said"),
    [
        ("InBatch", {}, "depends on the other samples"),
        ("Smooth", {"dropout": 0.1}, "uses dropout"),
        ("Smooth", {}, None),
    ],
)
def test_without_microbatches_a_model_that_depends_on_the_workers_gets_a_warning(case, model, arguments, said):
    case.update(model={"use": f"{MODELS}:{model}", "args": arguments}).train(1, train__max_steps=2)
    assert said in case.said if said else "microbatches" not in case.said


def test_settings_that_cannot_be_exact_get_a_warning(case):
    case.update(
        train={"microbatches": 2, "max_steps": 1}, precision={"exchange": "fp16"}, optimizer={"kernel": "fbgemm"}
    )
    case.train(1, tables__flag__exchange="pooled")
    assert "precision.exchange: fp16 rounds" in case.said
    assert "tables.flag.exchange: pooled leaves" in case.said


def test_fp16_tables_get_a_warning_only_on_gpus(case):
    job = case.job(train__microbatches=2, tables__user__precision="fp16")
    assert warnings_about(job, nn.Module(), on_gpu=False) == []
    assert "fp16 tables" in warnings_about(job, nn.Module(), on_gpu=True)[0]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"train__microbatches": 33}, "above global_batch"),
        ({"train__microbatches": 2, "tables__user__exchange": "pooled"}, "use exchange: rows or sharding: table_wise"),
        ({"tables__tags__pooling": "none", "tables__tags__max_length": 16_385}, "16384"),
    ],
)
def test_settings_that_cannot_work_are_refused(case, settings, said):
    with pytest.raises(UserError, match=said):
        case.job(**settings)


def test_microbatches_cannot_change_on_a_resume(on_one_worker):
    with pytest.raises(UserError, match=r"train\.microbatches: 5 -> 4"):
        on_one_worker[0].train(1, train__microbatches=4, train__max_steps=30)


def test_checkpoints_shows_the_fingerprint_and_verify_computes_it_from_the_files(tmp_path, on_one_worker):
    case = rough(tmp_path, MIXED, checkpoint={"every_steps": 24})
    longer = case.train(2, train__max_steps=26)["fingerprint"]
    shorter = on_one_worker[1]["fingerprint"]
    assert shorter != longer
    assert f"fingerprint {longer}" in shardwise("checkpoints", case.run_dir).stdout
    lines = shardwise("checkpoints", case.run_dir, "--verify").stdout.splitlines()
    assert [line.partition("fingerprint ")[2] for line in lines] == [f"{shorter}: whole", f"{longer}: whole"]


def test_the_fingerprint_keeps_its_meaning_and_notices_any_change():
    def of(weight, table="t", name="weight"):
        return fingerprint.combined([fingerprint.of_rows(TableSpec(table, 3, 2), Rows(table, 0, 3), {name: weight})])

    weight = np.arange(6, dtype=np.float32).reshape(3, 2)
    halves = (
        fingerprint.of_rows(TableSpec("t", 3, 2), Rows("t", a, b), {"weight": weight[a:b]}) for a, b in ((0, 1), (1, 3))
    )
    assert fingerprint.combined(halves) == of(weight) == "896a18d8d631dfa5"
    others = [of(weight[::-1]), of(weight[:, ::-1]), of(np.nextafter(weight, 9)), of(weight, "u"), of(weight, name="m")]
    assert len({of(weight), *others}) == 6


def tree_sum(values):
    while len(values) > 1:
        values = [sum(values[at + 1 : at + 2], values[at]) for at in range(0, len(values), 2)]
    return values[0]


def test_the_workers_subtrees_add_up_to_one_tree_whatever_their_number():
    generator = torch.Generator().manual_seed(0)
    for parts, workers in itertools.product(range(1, 20), range(1, 10)):
        values = torch.randn(parts, 64, generator=generator)
        split = BatchSplit(workers, parts)
        total, sums = TreeSum(), {}
        for subtree in itertools.chain(*split.subtrees):
            shared = sums[subtree.start] = tree_sum(list(values[subtree.start : subtree.stop].clone()))
            total.add(subtree.start, [shared, shared.view(-1)])  # as the gradients of two parameters that are added
        assert [torch.equal(one, tree_sum(list(values))) for one in (*total.total(), sum_subtrees(sums))] == [True] * 3
        assert [sample for rank in range(workers) for sample in split.share_of(rank, 17)] == list(range(17))


@pytest.mark.parametrize("seed", range(4))
def test_the_gpus_sum_of_gradients_has_the_order_of_the_cpus(seed):
    random = np.random.default_rng(seed)
    parts = np.sort(random.integers(3, [4, 5, 12, 40][seed], 40)).astype(np.int32)
    samples, sources = random.integers(40, size=(2, 300))
    targets = random.permutation(np.arange(300) % 7)
    weights = random.random(300, np.float32)
    gradient = torch.from_numpy(random.normal(size=(40, 8)).astype(np.float32))
    for entries in (Entries(sources, targets, samples), Entries(sources, targets, samples, weights)):
        on_cpu = sum_in_order(gradient, entries, parts, 7)
        assert torch.equal(sum_in_order_on_device(gradient, entries, parts, 7), on_cpu)
    weighted = gradient[sources] * torch.from_numpy(weights)[:, None]
    torch.testing.assert_close(on_cpu, torch.zeros(7, 8).index_add_(0, torch.from_numpy(targets), weighted))


def test_an_evaluation_changes_no_buffer(tmp_path):
    settings = {"model": {"use": f"{MODELS}:Counting"}, "evaluation": {"every_steps": 3}, "train": {"max_steps": 6}}
    one, two = (rough(tmp_path / name, WHOLE, 3, **settings) for name in "ab")
    assert two.train(2) == one.train(1)
    assert two.weights()["dense.calls"] == 6 * 3


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda model: model.queue.add_(1), "changed its buffer queue"),
        (lambda model: model.least.fill_(3), "buffer least changed from infinity"),
        (lambda model: model.own(torch.tensor([1])), r"changed its parameter own\.weight"),
    ],
)
def test_a_change_that_cannot_be_merged_is_refused(change, said):
    model = nn.ModuleDict({"own": nn.Embedding(3, 2, max_norm=0.01)})
    model.register_buffer("queue", torch.zeros(2**17))
    model.register_buffer("least", torch.tensor(torch.inf))
    merger = BufferMerger(model)
    merger.begin_step()
    merger.take_changes(torch.empty(1), 1, 0)
    change(model)
    with pytest.raises(UserError, match=said):
        merger.take_changes(torch.empty(1), 1, 0)


def test_only_a_dropout_layer_that_drops_gets_a_warning(case):
    model = nn.ModuleDict({"idle": nn.Dropout(0)})
    model.p = nn.Parameter(torch.ones(8))
    assert warnings_about(case.job(), model, on_gpu=False) == []
