"""TorchRec's module over the arena, in this process. Covers the private names of TorchRec and fbgemm."""

import inspect
import sys
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

from orchestrator.checkpoint.fill import fill
from orchestrator.embeddings import collection, sharding, torchrec_private
from orchestrator.embeddings.backends.cuda import CudaBackend
from orchestrator.embeddings.collection import ShardedTables
from orchestrator.embeddings.features import IdBatch
from orchestrator.embeddings.storage.arena import Arena
from orchestrator.embeddings.torchrec_private import Kernel
from orchestrator.job.workload import table_specs
from orchestrator.step_monitor import StepMonitor
from orchestrator.worker.process_groups import ProcessGroups
from orchestrator.worker.status import WorkerStatus
from planner.plan import Placement, Plan, Rows
from planner.specs import TableSpec
from tests.support.forked import CONTEXT, FolderRendezvousStore
from tests.support.reference import Reference
from tests.support.runs import assert_same, wait_until
from tests.test_optimizers_and_features import OPTIMIZERS

CPU = torch.device("cpu")


@pytest.fixture
def alone(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def as_on_a_gpu(job, plan, arena):
    with mock.patch.object(collection, "backend_for", CudaBackend):
        return ShardedTables(job, plan, arena, CPU)


def stepped(job, staged):
    """Each table's parts after two generations of one step each."""
    arena = Arena(table_specs(job))
    plan = Plan(1, {name: Placement.whole(table.rows, 0) for name, table in job.tables.items()})
    for rows in plan.held_by(0).values():
        fill(None, 0, arena.tables, [rows], arena.put)
    for _ in range(2):
        tables = as_on_a_gpu(job, plan, arena) if staged else ShardedTables(job, plan, arena, CPU)
        ids = IdBatch(np.ones((5, 2), np.int32), np.arange(10) % 2, np.empty(0, np.float32), np.array([2]))
        lookup = tables.look_up(tables.start_input_dist(ids), 0, StepMonitor())
        sum((embedding - 1).square().sum() for embedding in lookup.embeddings(range(2)).values()).backward()
        tables.update(lookup, StepMonitor())
        tables.shards.return_to_arena()
        rows = plan.held_by(0)["user"]
        assert np.shares_memory(tables.shards["user"].parts["weight"].numpy(), arena.view(rows)["weight"]) != staged
    return {name: arena.padded(rows) for name, rows in plan.held_by(0).items()}


@pytest.mark.parametrize("rule", ["sgd", "adagrad", "rowwise_adagrad"])
def test_staging_through_the_arena_as_on_a_gpu_gives_the_same_rows(case, alone, rule):
    job = case.job(optimizer__sparse__type=rule, optimizer__kernel="fbgemm")
    in_place, staged = stepped(job, staged=False), stepped(job, staged=True)
    np.testing.assert_equal(staged, in_place)
    assert (in_place["user"]["weight"][:2] > 0.05).all()
    assert (in_place["user"]["weight"][2:] < 0.02).all()


@pytest.mark.parametrize("exchange", ["pooled", "rows"])
def test_on_cuda_every_rank_uses_its_own_first_gpu_and_the_fused_kernel(exchange):
    config, module, sharder = {
        "pooled": (EmbeddingBagConfig, EmbeddingBagCollection, EmbeddingBagCollectionSharder()),
        "rows": (EmbeddingConfig, EmbeddingCollection, EmbeddingCollectionSharder()),
    }[exchange]
    placements = {"a": Placement(10, "row_wise", range(4)), "b": Placement.whole(10, 2)}
    if exchange == "pooled":
        placements["c"] = Placement(10, "table_row_wise", range(2, 4))
    configs = [config(name=name, num_embeddings=10, embedding_dim=4) for name in placements]
    tables = [sharding.TorchRecTable(name, TableSpec(name, 10, 4), one) for name, one in placements.items()]
    plan = sharding.torchrec_plan(module(configs, device=torch.device("meta")), tables, 4, "cuda", sharder)
    for name, theirs in plan.items():
        assert theirs.compute_kernel == "fused"
        assert [(str(s.placement), s.shard_offsets[0], s.shard_sizes[0]) for s in theirs.sharding_spec.shards] == [
            (f"rank:{shard.primary}/cuda:0", shard.rows.start, len(shard.rows))
            for shard in placements[name].shards(name)
        ]


def test_the_arena_holds_only_the_rows_in_use():
    def resident_mib():
        return psutil.Process().memory_info().rss / 2**20

    before, arena = resident_mib(), Arena([TableSpec("t", 2**31 - 1, 64, "sgd")])
    held, kept = Rows("t", 10**9, 10**9 + 2**19), Rows("t", 10**9 + 1, 10**9 + 2**17)
    arena.claim(held)
    arena.view(held)["weight"][:] = 1
    assert resident_mib() - before == pytest.approx(128, abs=8)
    arena.keep_only({"t": kept})
    assert resident_mib() - before == pytest.approx(32, abs=8)
    assert arena.view(kept)["weight"].all()


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda optimizer: optimizer["type"])
def test_fbgemm_takes_each_rule_as_a_gpu_would_get_it_and_keeps_the_state_that_we_expect(
    case, alone, optimizer, monkeypatch
):
    job = case.update(tables={"user": {"optimizer": optimizer}}).job()
    # fbgemm refuses to build most rules for a CPU, in assertions. Without those it lays out their state all the same.
    scope = dict(vars(sys.modules[Kernel.__module__]))
    exec(compile(f"class {Kernel.__name__}:\n{inspect.getsource(Kernel.__init__)}", "", "exec", optimize=1), scope)
    unchecked = scope[Kernel.__name__].__init__
    unchecked.__closure__[0].cell_contents = Kernel  # what its super() refers to
    scope[Kernel.__name__] = Kernel
    monkeypatch.setattr(Kernel, "__init__", unchecked)
    arena, plan = Arena(table_specs(job)), Plan(1, {name: Placement.whole(t.rows, 0) for name, t in job.tables.items()})
    rows = plan.held_by(0)["user"]
    for number, values in enumerate(arena.view(rows).values()):
        values[:] = number
    tables = as_on_a_gpu(job, plan, arena)
    assert [np.unique(values).tolist() for values in tables.shards.read(rows).values()] == [
        [n] for n in range(len(arena.view(rows)))
    ]
    (group,) = tables._groups
    for update in group.updates:
        update.set_step(7, 0, None)
    kernel = next(k for k in torchrec_private.kernels_of(group.exchange.module) if "t0" in k.table_names)
    assert (kernel.iter.item(), kernel.iter_cpu.item()) == (7, 7)
    assert kernel.get_learning_rate() == pytest.approx(job.sparse_of("user").lr_at(7) * (optimizer["type"] != "none"))


def save_as_dtensors(job, plan, rank, folder):
    groups = ProcessGroups(FolderRendezvousStore(folder / "rendezvous"), WorkerStatus(""), CPU, "127.0.0.1")
    groups.join(0, rank, 2)
    arena = Arena(table_specs(job))
    for rows in plan.held_by(rank).values():
        fill(None, 0, arena.tables, [rows], arena.put)
    dcp.save(ShardedTables(job, plan, arena, CPU).state_dict(), checkpoint_id=folder / "dcp")


def test_the_tables_are_dtensors_that_torchs_own_checkpointing_understands(case):
    job = case.job(tables__tags__pooling="none", tables__tags__max_length=2)
    placements = [
        Placement.whole(101, 1),
        Placement(50, "row_wise", range(2)),
        Placement(37, "row_wise", range(2), exchange="rows"),
        Placement(2, "replicated", range(2), exchange="rows"),
    ]
    plan = Plan(2, dict(zip(job.tables, placements, strict=True)))
    workers = [
        CONTEXT.Process(target=save_as_dtensors, args=(job, plan, rank, case.folder), daemon=True) for rank in (0, 1)
    ]
    for worker in workers:
        worker.start()
    wait_until(lambda: None not in [worker.exitcode for worker in workers], 60)
    expected = {name: tensor for name, tensor in Reference(job).weights().items() if name.startswith("tables.")}
    loaded = {name: torch.zeros(tensor.shape) for name, tensor in expected.items()}
    dcp.load(loaded, checkpoint_id=case.folder / "dcp", no_dist=True)
    assert_same(loaded, expected, tolerance=0)
