"""The worker's side of `shardwise calibrate`: it times the real training step on synthetic jobs of many shapes."""

import gc
import itertools
import os
import statistics
import tempfile
import time
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist

from orchestrator.checkpoint.fill import fill
from orchestrator.data import records
from orchestrator.data.batches import Batch
from orchestrator.data.order import SampleOrder
from orchestrator.embeddings.collection import ShardedTables
from orchestrator.embeddings.storage.arena import Arena
from orchestrator.host import prepare_process
from orchestrator.job.schema import Job
from orchestrator.job.workload import workload_of
from orchestrator.models.build import build_model, model_class
from orchestrator.models.catalog import built_in_size
from orchestrator.step_monitor import StepMonitor
from orchestrator.worker.dense_trainer import DenseTrainer
from orchestrator.worker.process_groups import ProcessGroups
from orchestrator.worker.protocol import RendezvousStore
from orchestrator.worker.status import WorkerStatus
from orchestrator.worker.step import Stepper, pipelined
from planner.fitting import Observation
from planner.plan import Placement, Plan
from planner.specs import DenseSpec, Workload

_WARM_STEPS = 2
_TIMED_STEPS = 5
_LINK_FLOATS = 2**21
#: The most that a synthetic job's weights take on CPU workers.
_TABLE_BYTES = 2**27
#: The parts of the cost model that a timed step covers.
_STEP_PARTS = ("lookup", "update", "dense", "exchange", "all-reduce")


class Prober:
    """A worker that runs probes. A probe is a few timed steps of one synthetic job."""

    def __init__(self, rendezvous: RendezvousStore, device: str, node: str, address: str, threads: int) -> None:
        prepare_process()
        torch.set_num_threads(threads)
        self._device = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
        self._groups = ProcessGroups(rendezvous, WorkerStatus(node), self._device, address)
        gc.freeze()

    def gpu(self) -> tuple[str, int] | None:
        """The name and the memory of this worker's GPU, or None for a CPU worker."""
        if self._device.type != "cuda":
            return None
        card = torch.cuda.get_device_properties(self._device)
        return card.name, card.total_memory

    def join(self, generation: int | None, rank: int, workers: int) -> None:
        self._groups.leave()
        self._groups.join(generation, rank, workers)
        self._step_groups = self._groups.join_step_groups()

    def link(self) -> tuple[float, float]:
        """Measure the link between the group's two halves: the seconds for a tiny collective, and for each byte."""
        workers = dist.get_world_size()
        medians_s = []
        for floats_for_each in (1, _LINK_FLOATS):
            sent, received = torch.zeros(2, workers * floats_for_each, device=self._device)
            times_s = []
            for _ in range(9):
                began_at = time.perf_counter()
                dist.all_to_all_single(received, sent, group=self._step_groups.tables)
                received[0].item()  # waits for the GPU
                times_s.append(time.perf_counter() - began_at)
            medians_s.append(statistics.median(times_s))
        small_s, large_s = medians_s
        sent_bytes = 4 * _LINK_FLOATS * (workers // 2) ** 2  # from each worker of one half to each of the other
        return small_s, max(large_s - small_s, 0) / sent_bytes

    def probe(self, seed: int) -> Observation:
        """Time the synthetic job that `seed` generates. Every worker of the group must make this call."""
        rank = dist.get_rank()
        workers = dist.get_world_size()
        job, ids_per_bag, skewed = _synthetic_job(seed, 16 if self._device.type == "cuda" else 1)
        workload = workload_of(job, built_in_size(job) or DenseSpec())
        plan = _synthetic_plan(seed, workload, workers)

        arena = Arena(workload.tables)
        for rows in plan.held_by(rank).values():
            arena.claim(rows)
        fill(None, 0, arena.tables, plan.held_by(rank).values(), arena.put)
        tables = ShardedTables(job, plan, arena, self._device, group=self._step_groups.tables)
        dense = DenseTrainer(job, build_model(job, model_class(job, None)), self._device)
        random = np.random.default_rng([seed, rank])
        samples = job.train.global_batch // workers
        batches = [_batch(random, workload, samples, ids_per_bag, skewed) for _ in range(_WARM_STEPS + _TIMED_STEPS)]

        taken_s: dict[tuple[str, ...], list[float]] = defaultdict(list)
        # Each phase is timed on its own, so a GPU must finish one before the next begins.
        monitor = StepMonitor(on_phase=lambda _: torch.cuda.synchronize() if self._device.type == "cuda" else None)
        stepper = Stepper(job, tables, dense, self._step_groups.dense)
        pipeline = pipelined(iter([*batches, batches[0]]), tables, monitor)
        for _ in batches:
            before_s = monitor.timer.totals_s()
            stepper.train(next(pipeline), 0, monitor, lambda: False)
            monitor.enter("other")
            parts_s = {phase: total_s - before_s.get(phase, 0) for phase, total_s in monitor.timer.totals_s().items()}
            taken_s[_STEP_PARTS].append(sum(parts_s.values()))
            if workers == 1:
                taken_s["dense",].append(parts_s["dense"])
                taken_s["lookup", "update"].append(sum(parts_s.values()) - parts_s["dense"])
        seconds = {parts: statistics.median(times[_WARM_STEPS:]) for parts, times in taken_s.items()}
        seconds["input",] = _input_s(batches[0], workload)
        del tables, stepper, pipeline
        gc.collect()

        global_batch = _batch(random, workload, job.train.global_batch, ids_per_bag, skewed)
        first_table_ids = global_batch.ids.reshape(len(job.tables), -1)[0]
        distinct = len(np.unique(first_table_ids))
        measured = [
            replace(table, ids_per_sample=ids_per_bag, distinct_per_batch=distinct) for table in workload.tables
        ]
        return Observation(replace(workload, tables=tuple(measured)), plan, seconds)


def _synthetic_job(seed: int, scale: int) -> tuple[Job, int, bool]:
    """A random job, the number of ids in each of its bags, and whether those ids are skewed.

    `scale` multiplies the batch and the limit on the tables' size.
    """
    random = np.random.default_rng(seed)
    while True:
        tables = int(random.choice([4, 10, 24]))
        dim = int(random.choice([8, 16, 32, 64, 128]))
        ids_per_bag = int(random.choice([1, 1, 5, 20]))
        batch = int(random.choice([256, 1024, 2048]))
        width = int(random.choice([32, 256, 512]))
        # Jobs with long steps are drawn again, so that the whole calibration stays under a minute.
        if tables * batch * ids_per_bag * (dim + 48) < 2.5e7 and tables * dim * batch * width < 6e8:
            break
    rows = int(random.choice([500, 10**7, 10**7, 10**7]).clip(max=scale * _TABLE_BYTES // (4 * dim * tables)))
    document = {
        "data": {"label": "y", "dense": [f"x{number}" for number in range(13)]},
        "embedding_dim": dim,
        "tables": {f"t{number}": {"rows": rows} for number in range(tables)},
        "model": {"use": ["dlrm", "dcn_v2", "deepfm"][seed % 3], "args": {"top": [width, width // 2]}},
        "train": {"global_batch": batch * scale},
    }
    return Job.model_validate(document), ids_per_bag, bool(random.random() < 0.4)


def _synthetic_plan(seed: int, workload: Workload, workers: int) -> Plan:
    """On two workers, successive seeds give these plans: row-wise, table-wise, row-wise, all on rank 0, mixed.

    Every other plan has its row-wise tables in the rows exchange.
    """
    patterns: list[list[int | None]] = [[None], [0, 1], [None], [0], [0, 1, None]] if workers > 1 else [[0]]
    placements = {}
    for table, owner in zip(workload.tables, itertools.cycle(patterns[seed % len(patterns)])):
        row_wise = Placement(table.rows, "row_wise", range(workers), exchange="rows" if seed % 2 else "pooled")
        placements[table.name] = row_wise if owner is None else Placement.whole(table.rows, owner)
    return Plan(workers, placements)


def _batch(random: np.random.Generator, workload: Workload, samples: int, ids_per_bag: int, skewed: bool) -> Batch:
    rows = workload.tables[0].rows
    draws = random.random(len(workload.tables) * samples * ids_per_bag)
    # Skewed ids are log-uniform, and a multiplicative hash scatters the frequent ones over the table.
    ids = (rows**draws).astype(np.int64) * 2_654_435_761 % rows if skewed else (rows * draws).astype(np.int64)
    floats = random.random((samples, workload.input_floats), np.float32)
    lengths = np.full((len(workload.tables), samples), ids_per_bag, np.int32)
    sizes = np.full(workload.global_batch // samples, samples)
    return Batch(floats[:, :1].round(), floats[:, 1:].copy(), lengths, ids, sizes)


def _input_s(batch: Batch, workload: Workload) -> float:
    """The time to find, read and unpack a batch whose records lie apart in a file."""
    count = batch.samples
    table_rows = np.array([table.rows for table in workload.tables])
    floats = np.zeros((workload.input_floats, count), np.uint32)
    ends = np.concatenate([[0], np.cumsum(batch.lengths)])
    offsets = np.stack([ends[column * count : (column + 1) * count + 1] for column in range(len(table_rows))])
    words, record_ends = records.pack(floats, offsets, batch.ids.astype(np.uint32))
    times_s = []
    with tempfile.TemporaryFile() as file:
        # The index has an empty record after each real one, so that no two real records are fetched in one read.
        index = records.index_entries(words, np.repeat(record_ends, 2), 0, 0)
        os.writev(file.fileno(), [words.data, bytes(8), index.data])
        for _ in range(3):
            began_at = time.perf_counter()
            SampleOrder(range(10**5), count, 0).rows_at(0, np.arange(count)).argsort()
            found, starts = records.fetch(file.fileno(), words.nbytes, 2 * np.arange(count))
            records.unpack(found, starts, len(floats), table_rows, count)
            times_s.append(time.perf_counter() - began_at)
    return statistics.median(times_s)
