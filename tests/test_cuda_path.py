"""What can be shown of the CUDA path without a GPU."""

import inspect
import os
import sys
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torchrec.distributed import batched_embedding_kernel
from torchrec.distributed.types import ShardingEnv

from orchestrator.data.batches import Batch
from orchestrator.driver import hang_detection
from orchestrator.driver.worker_state import WorkerState
from orchestrator.embeddings import collection, sharding, torchrec_private
from orchestrator.embeddings.backends.zero_norm_guard import ZeroNormGuard
from orchestrator.embeddings.host_reads import HostReads
from orchestrator.embeddings.storage.arena import Arena
from orchestrator.embeddings.streams import SideStream
from orchestrator.embeddings.tracking import dirty_bits
from orchestrator.embeddings.tracking.undo_log import UndoLog
from orchestrator.job.schema import Job
from orchestrator.job.sections import Workers
from orchestrator.job.workload import block_specs
from orchestrator.models.build import build_model, model_class
from orchestrator.step_monitor import StepMonitor
from orchestrator.worker import device, torch_private
from orchestrator.worker.dense_trainer import DenseTrainer
from orchestrator.worker.process_groups import ProcessGroups
from orchestrator.worker.status import WorkerStatus
from orchestrator.worker.step import Stepper, pipelined
from planner.microbatches import BatchSplit
from planner.plan import Placement, Plan, Rows
from tests.support.as_gpu import gpu_patches
from tests.support.forked import forked_backend
from tests.support.reference import expected_weights
from tests.support.reference_rules import step_rows
from tests.support.runs import assert_same
from tests.test_optimizers_and_features import OPTIMIZERS

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
WORKERS, SAMPLES = 16, 4
EVERYONE = range(WORKERS)
PLAIN_SUM, TREE_SUM = {"allreduce in dense": 1}, {"alltoall_base in dense": 1, "allgather_base in dense": 1}
POOLED_ROW_WISE = {"alltoall_base in default": 3, "reduce_scatter_base in default": 1, "allgather_base in default": 1}


@pytest.fixture
def one_of_16():
    """This process is rank 0 of a group whose collectives do nothing, and it takes the code paths of a GPU."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=WORKERS)
    with ExitStack() as patches:
        for patch in gpu_patches():
            patches.enter_context(patch)
        yield
    dist.destroy_process_group()


class Operations(TorchDispatchMode):
    """Logs each operator that would start work on a GPU, and stands in for the other ranks in each collective."""

    def __init__(self, dense_group):
        super().__init__()
        self.log = []
        self._dense_group = dense_group

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        name = operator.overloadpacket.__name__
        result = operator(*arguments, **(keywords or {}))
        if operator.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(one for one in arguments if isinstance(one, torch.ScriptObject)))
            name = f"{name.strip('_')} in {'dense' if group is self._dense_group else 'default'}"
            if isinstance(arguments[0], torch.Tensor):  # all other ranks send what this one sends to itself
                received, sent = arguments[:2]
                sizes = arguments[4] if len(arguments) > 4 and isinstance(arguments[4], list) else []
                own = sent[: sizes[0]] if sizes else sent if "gather" in name else sent[: len(sent) // WORKERS]
                received.copy_(torch.from_numpy(np.resize(own.numpy(), received.shape)))
        if not operator.is_view and not name.startswith(("empty", "_record_function", "lift_fresh", "_unsafe_view")):
            self.log.append(name)
        return result


class ReadsBack(TorchFunctionMode):
    """Counts the calls that would wait for a GPU: copies to the host, and results whose size depends on the values."""

    NAMES = ("cpu", "tolist", "item", "__bool__", "__int__", "nonzero", "unique", "unique_consecutive", "masked_select")

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        is_from_fbgemm = "fbgemm_gpu" in sys._getframe(1).f_code.co_filename  # it reads only its counters on the host
        self.count += function.__name__ in self.NAMES and not is_from_fbgemm
        return function(*arguments, **(keywords or {}))


def one_step(tables, placement_of, microbatches=None):
    """The operators and the reads back to the host of a step of DLRM, after two steps to warm up."""
    job = Job.model_validate(
        {
            "data": {"label": "y", "dense": ["x"]},
            "tables": {f"t{number}": {"rows": 64} for number in range(tables)},
            "train": {"global_batch": WORKERS * SAMPLES, "microbatches": microbatches},
        }
    )
    plan = Plan(WORKERS, {name: placement_of(number) for number, name in enumerate(job.tables)})
    undo_log = UndoLog(plan.held_by(0), 2**30)
    undo_log.add_savepoint(0)
    sharded = collection.ShardedTables(job, plan, Arena(block_specs(job)), CPU, undo_log)
    dense_group = dist.new_group()
    stepper = Stepper(job, sharded, DenseTrainer(job, build_model(job, model_class(job, None)), CPU), dense_group)
    floats = np.ones((SAMPLES, 1), np.float32)
    lengths = np.ones((tables, SAMPLES), np.int32)
    sizes = BatchSplit(WORKERS, job.train.microbatches).sizes(WORKERS * SAMPLES)
    batches = (Batch(floats, floats, lengths, np.full(lengths.size, step), sizes) for step in range(4))
    monitor = StepMonitor()
    inputs = pipelined(batches, sharded, monitor)
    unread = []
    for step in range(3):
        with Operations(dense_group) as operations, ReadsBack() as reads:
            unread.append(stepper.train(next(inputs), step, monitor, lambda: False))
            if step:
                unread[step - 1].read()
    return operations.log, reads.count


def collectives_in(log):
    return Counter(name for name in log if " in " in name)


@pytest.mark.parametrize(
    ("placement_of", "microbatches", "collectives"),
    [
        (lambda n: Placement.whole(64, n % WORKERS), None, {"alltoall_base in default": 5} | PLAIN_SUM),
        (lambda _: Placement(64, "row_wise", EVERYONE), None, POOLED_ROW_WISE | PLAIN_SUM),
        (lambda n: Placement.whole(64, n % WORKERS, "rows"), 16, {"alltoall_base in default": 5} | TREE_SUM),
        (
            lambda _: Placement(64, "row_wise", EVERYONE, exchange="rows"),
            16,
            {"alltoall_base in default": 5} | TREE_SUM,
        ),
        (
            lambda _: Placement(64, "replicated", EVERYONE, exchange="rows"),
            16,
            {"allgather_base in default": 3} | TREE_SUM,
        ),
    ],
    ids=["table-wise", "row-wise", "table-wise rows", "row-wise rows", "replicated"],
)
def test_a_step_of_one_rank_of_16(one_of_16, placement_of, microbatches, collectives):
    log, reads = one_step(26, placement_of, microbatches)
    assert (collectives_in(log), reads) == (collectives, 1)
    assert len(log) <= 150


def test_the_bottom_mlp_runs_while_the_embeddings_travel(one_of_16):
    order = []
    wait, encode = collection.Lookup.wait, model_class(Job(tables={"t": {"rows": 1}}), None).encode_dense
    with (
        mock.patch.object(collection.Lookup, "wait", lambda self: order.append("wait") or wait(self)),
        mock.patch("orchestrator.models.dlrm.Dlrm.encode_dense", lambda *a: order.append("encode") or encode(*a)),
    ):
        log, _ = one_step(2, lambda number: Placement.whole(64, number))
    assert order[:2] == ["encode", "wait"] and order.count("encode") == 3
    # The dense gradients set out before those of the embeddings, in a group of their own.
    assert [name for name in log if " in " in name][-2:] == ["allreduce in dense", "alltoall_base in default"]


class SlicingWithoutCuda(TorchFunctionMode):
    """Python's slicing selects the tensor's device first, which torch's CPU build cannot do even for a fake one."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.__getitem__ and isinstance(cut := arguments[1], slice):
            return torch.ops.aten.slice(arguments[0], 0, cut.start, cut.stop)
        return function(*arguments, **(keywords or {}))


PLACEMENTS = {
    "table-wise": Placement.whole(64, 0),
    "row-wise": Placement(64, "row_wise", range(WORKERS)),
    "row-wise rows": Placement(64, "row_wise", range(WORKERS), exchange="rows"),
    "within a node": Placement(64, "table_row_wise", range(8)),
    "within a node, rows": Placement(64, "table_row_wise", range(8), exchange="rows"),
    "replicated": Placement(64, "replicated", range(WORKERS), exchange="rows"),
}


@pytest.mark.parametrize("placement", PLACEMENTS.values(), ids=PLACEMENTS)
def test_the_real_cuda_modules_are_built_for_every_optimizer(one_of_16, placement, monkeypatch):
    """Each table has two column blocks, of which the second lies on another rank if the table is column-wise."""
    tables = {f"t{n}": {"rows": 64, "optimizer": one, "column_blocks": 2} for n, one in enumerate(OPTIMIZERS)}
    job = Job.model_validate({"tables": tables})
    blocks = block_specs(job)
    elsewhere = Placement.whole(64, 1) if placement.sharding == "table_wise" else placement
    plan = Plan(WORKERS, {block.name: elsewhere if block.block.number else placement for block in blocks})
    node_groups = torchrec_private.NodeGroups(dist.new_group(range(8)), dist.new_group([0, 8]))
    environment = ShardingEnv.from_process_group(dist.group.WORLD)
    backend = SimpleNamespace(in_arena=False, fused=True, host_reads=None)
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        SlicingWithoutCuda(),
        mock.patch.object(ShardingEnv, "from_process_group") as made,
    ):
        made.return_value = environment
        # TorchRec shows each table as a subclass of a parameter, which a fake tensor cannot become.
        monkeypatch.setattr(batched_embedding_kernel, "TableBatchedEmbeddingSlice", lambda **_: torch.nn.Parameter())
        builder = sharding.ModuleBuilder(job, plan, Arena(blocks), CUDA, backend, node_groups)
        if placement.sharding == "replicated":
            kernels = [builder.local_kernel(own) for own in builder.tables.values()]
        elif placement.exchange == "rows":
            kernels = torchrec_private.kernels_of(
                builder.unpooled([one for own in builder.tables.values() for one in own])
            )
        else:
            kernels = torchrec_private.kernels_of(builder.pooled({name: name for name in plan.tables}, False))
    held = plan.held_by(0)
    assert sorted(builder.names[alias] for kernel in kernels for alias in kernel.table_names) == sorted(held)
    for kernel in kernels:
        assert not kernel.use_cpu and kernel.weights_dev.device == CUDA
        own = [next(block for block in blocks if block.name == builder.names[alias]) for alias in kernel.table_names]
        # The kernel keeps on the GPU exactly the weights and the state that checkpoints and the planner expect.
        for part in ("weight", "momentum1", "momentum2"):
            widths = [(block, one.padded_width) for block in own for one in block.parts if one.name == part]
            values = getattr(kernel, "weights_dev" if part == "weight" else f"{part}_dev")
            assert values.numel() == sum(len(held[block.name]) * width for block, width in widths) or not widths


@pytest.mark.parametrize("seed", range(3))
def test_the_device_finds_the_first_touches_that_the_cpu_finds(seed):
    random = np.random.default_rng(seed)
    held = {name: Rows(name, 5, 5 + size) for name, size in (("a", 1), ("b", 30), ("c", 200))}
    on_device = dirty_bits.DeviceDirtyBits(held, CPU)
    on_cpu = {name: bits.copy_(torch.randint(16, bits.shape)).clone() for name, bits in on_device.by_table.items()}
    for _ in range(20):
        names = random.permutation(list(held))[: random.integers(1, 4)].tolist()
        rows = {name: torch.from_numpy(random.integers(len(held[name]), size=random.integers(9))) for name in names}
        first, counts = on_device.mark_changed(rows, HostReads(SideStream(CPU)))()
        for name, own in zip(counts, first.split(list(counts.values())), strict=True):
            assert own.tolist() == sorted(dirty_bits.mark_changed(on_cpu[name], rows[name]).tolist())
        assert all(torch.equal(on_cpu[name], bits) for name, bits in on_device.by_table.items())


@pytest.mark.parametrize(
    ("cues", "peer_steps", "recovered"),
    [
        ([{"step": 17, "rank": 0, "do": "kill"}], 8, (16, "peers")),
        ([{"step": 17, "rank": 2, "do": "deadlock"}], None, (10, "storage")),
        (
            [{"step": 2, "do": "resize 2"}, {"step": 12, "do": "resize 3"}, {"in": "save", "step": 20, "do": "kill"}],
            None,
            (10, "storage"),
        ),
    ],
    ids=["peer memory", "hang", "resizes and a save"],
)
def test_faults_with_a_gpus_tracking_staging_and_lag(case, cues, peer_steps, recovered):
    # The undo log has room for every row once, and not for the ids of eight steps.
    case.update(checkpoint={"every_steps": 10, "peer_every_steps": peer_steps, "memory": "110KiB"})
    case.update(workers={"hang_timeout_s": 2}, tables={"flag": {"sharding": "replicated"}}, data={"eval_fraction": 0.1})
    case.scripted(*cues).train("2:3", partial(forked_backend, as_gpu=True))
    case.assert_all_fired()
    assert [(event["step"], event["source"]) for event in case.events("recovered")] == [recovered]
    assert_same(case.weights(), expected_weights(case))


@pytest.mark.parametrize("rule", ["lamb", "partial_rowwise_lamb", "lars_sgd"])
def test_a_zero_gradient_leaves_what_the_cpu_leaves(rule):
    settings = Job(tables={"t": {"rows": 4}}, optimizer={"sparse": {"type": rule}}).sparse_of("t")
    weight, gradient, rows = torch.randn(4, 8), torch.randn(4, 8), [0, 1, 3]
    gradient[1] = 0
    state = {"m": torch.randn(4, 8)} if rule == "lars_sgd" else {}
    parts = {"weight": weight.clone(), "momentum1": state.get("m", torch.zeros(4, 8)).clone()}
    as_fbgemm = dict.fromkeys(state, parts["momentum1"])
    guard = ZeroNormGuard(parts, settings.momentum)
    guard.before_update(torch.tensor([*rows, 1]))
    with mock.patch.object(torch.Tensor, "nan_to_num", lambda values, *_: values):  # fbgemm has no such guard
        step_rows(parts["weight"], gradient, rows, as_fbgemm, settings, 0, 0)
    assert parts["weight"][1].isnan().all()
    guard.after_update()
    step_rows(weight, gradient, rows, state, settings, 0, 0)
    assert torch.equal(parts["weight"], weight)
    assert rule != "lars_sgd" or torch.equal(parts["momentum1"], state["m"])


@pytest.mark.parametrize(("is_stuck", "stall"), [(True, "2 s (workers.hang_timeout_s)"), (False, None)])
def test_a_stuck_collective_is_noticed_although_the_host_spins(is_stuck, stall):
    status, watch, state = WorkerStatus("node"), device.CollectiveWatch(), WorkerState(0.0)
    stream = mock.Mock(**{"record_event.return_value.query.return_value": not is_stuck})
    with mock.patch.object(torch.cuda, "current_stream", lambda: stream):
        watch.mark()
    status.watch_gpu(watch.is_behind)
    state.on_call(0, "train", "working", 0.0)
    with status.running(0):  # the host is in the model's code, and uses a whole core
        for now in (0.0, 1.0, 2.0, 3.0):
            began_s = time.thread_time()
            while time.thread_time() < began_s + 0.01:
                pass
            state.on_heartbeat(status.heartbeat(), now)
    found = hang_detection.diagnose({0: state.health(3.0, 0.0)}, Workers(hang_timeout_s=2))
    assert found.stall == (stall and f"the workers stood still for {stall}")


def test_nccl_gets_the_nodes_interface_and_all_its_groups_are_aborted_together(one_of_16):
    with mock.patch.dict(os.environ):
        os.environ.pop("NCCL_SOCKET_IFNAME", None)
        ProcessGroups(None, WorkerStatus(""), CUDA, "127.0.0.1")
        assert os.environ["NCCL_SOCKET_IFNAME"] == "=lo"
    groups, calls = [dist.group.WORLD, dist.new_group()], []
    backend = SimpleNamespace(_group_start=partial(calls.append, "start"), _group_end=partial(calls.append, "end"))
    with (
        mock.patch.object(dist.ProcessGroup, "_get_backend", lambda *_: backend),
        mock.patch.object(dist.ProcessGroup, "abort", lambda group: calls.append(groups.index(group))),
    ):
        torch_private.abort_nccl_groups(CUDA)
    assert calls == ["start", 1, 0, "end"]
    theirs = inspect.getsource(dist.distributed_c10d._abort_process_group)
    assert all(name in theirs for name in ("_get_backend", "_group_start()", "_group_end()", "_world.pg_names"))


@pytest.mark.parametrize(("precision", "allowed"), [("tf32", True), ("fp32", False)])
def test_tf32_is_turned_on_only_where_the_job_asks(precision, allowed):
    try:
        with mock.patch.object(torch.cuda, "set_device"):
            device.set_up_gpu(Job(tables={"t": {"rows": 1}}, precision={"dense": precision}), CUDA)
        assert torch.backends.cuda.matmul.allow_tf32 == allowed
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
