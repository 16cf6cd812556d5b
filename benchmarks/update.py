"""The row-wise Adagrad update on one core, beside fbgemm's. Under a minute."""

import gc
import itertools
import os
import statistics
import time
from unittest import mock

import numba
import numpy as np
import torch
import torch.distributed as dist

from benchmarks.harness import Shape, publish, spread, table
from orchestrator.checkpoint.fill import fill
from orchestrator.embeddings import collection
from orchestrator.embeddings.backends.cuda import CudaBackend
from orchestrator.embeddings.collection import ShardedTables
from orchestrator.embeddings.features import IdBatch
from orchestrator.embeddings.storage.arena import Arena
from orchestrator.job.schema import Job
from orchestrator.job.workload import table_specs
from orchestrator.simd import prefetch
from orchestrator.step_monitor import StepMonitor
from planner.plan import Placement, Plan

BATCH, IDS, ROUNDS = 2048, 20, 7
ROWS = np.linspace(100_000, 1_000_000, 26).astype(int).tolist()


def built(dim: int, kernel: str, own_memory: bool) -> ShardedTables:
    tables = {f"t{number}": {"rows": rows} for number, rows in enumerate(ROWS)}
    job = Job.model_validate({"embedding_dim": dim, "tables": tables, "optimizer": {"kernel": kernel}})
    arena, plan = Arena(table_specs(job)), Plan(1, {name: Placement.whole(t.rows, 0) for name, t in job.tables.items()})
    for rows in plan.held_by(0).values():
        arena.claim(rows)
        fill(None, 0, arena.tables, [rows], arena.put)
    # The CUDA backend leaves the rows in fbgemm's own memory, also on a CPU.
    with mock.patch.object(collection, "backend_for", CudaBackend if own_memory else collection.backend_for):
        return ShardedTables(job, plan, arena, torch.device("cpu"))


@numba.njit
def touch(weights: np.ndarray, state: np.ndarray, ids: np.ndarray) -> None:
    """The least that any update must do: change each cache line of each row, and of its state."""
    for place, row in enumerate(ids):
        coming = ids[min(place + 24, len(ids) - 1)]
        prefetch(np.int64(state.ctypes.data) + 4 * coming)
        for column in range(0, weights.shape[1], 16):
            prefetch(np.int64(weights.ctypes.data) + weights.strides[0] * coming + 4 * column)
            weights[row, column] += 1
        state[row, 0] += 1


def floor_ns(tables: ShardedTables, values: np.ndarray) -> float:
    distinct = [np.random.default_rng(0).permutation(np.unique(own)) for own in values.reshape(26, -1)]
    parts = [tables._arena.view(rows) for rows in tables.shards.held.values()]
    touch(parts[0]["weight"], parts[0]["momentum1"], distinct[0][:1])
    began_at = time.perf_counter()
    for own, ids in zip(parts, distinct, strict=True):
        touch(own["weight"], own["momentum1"], ids)
    return (time.perf_counter() - began_at) * 1e9 / len(values)


def compare(sides: list[ShardedTables], dim: int, zipf: bool) -> tuple[object, ...]:
    random, times_ns = np.random.default_rng(0), [[] for _ in sides]
    for step in range(ROUNDS + 1):
        values = np.concatenate([Shape(rows, zipf=zipf).draw(random, BATCH * IDS) for rows in ROWS])
        ids = IdBatch(np.full((26, BATCH), IDS, np.int32), values, np.empty(0), np.array([BATCH]))
        gradient = torch.randn(BATCH, 26 * dim)
        for tables, taken_ns in zip(sides, times_ns, strict=True):
            output = tables.look_up(tables.start_input_dist(ids), step, StepMonitor()).wait()[0]._sums
            began_at = time.perf_counter()
            output.backward(gradient)
            taken_ns.append((time.perf_counter() - began_at) * 1e9 / len(values))
    ours, *theirs = (tables.shards.read(tables.shards.held["t0"])["weight"] for tables in sides)
    np.testing.assert_allclose([ours] * len(theirs), theirs, atol=1e-5)
    ours_ns, *theirs_ns = (taken_ns[1:] for taken_ns in times_ns)
    cells = [f"{spread(ns, 'ns')}: {statistics.median(ns) / statistics.median(ours_ns):.1f} times" for ns in theirs_ns]
    return dim, "Zipf" if zipf else "uniform", spread(ours_ns, "ns"), *cells, f"{floor_ns(sides[0], values):.0f} ns"


def main() -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    rows = []
    for dim, zipf in itertools.product((16, 64), (False, True)):
        sides = [built(dim, "auto", False), built(dim, "fbgemm", True), built(dim, "fbgemm", False)]
        rows.append(compare(sides, dim, zipf))
        del sides
        gc.collect()
    publish(
        "The sparse update",
        "update",
        "The table shows the time for each id in the backward pass of TorchRec's module. The setup is row-wise "
        "Adagrad on one thread, with 26 tables of 100,000 to 1,000,000 rows, batch 2,048 and 20 ids a feature. The "
        "kernels take turns, and end with equal results. fbgemm runs once in memory of its own, as under stock "
        "TorchRec, and once on Shardwise's huge pages.",
        table(["Dim", "Ids", "Shardwise", "fbgemm", "fbgemm on huge pages", "Touching the rows alone"], rows),
    )


if __name__ == "__main__":
    main()
