"""What a checkpoint costs, beside torch.distributed.checkpoint. About 6 minutes."""

import itertools
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
import torch.distributed as dist

from benchmarks.harness import publish, quietly, spread, table, tables_of, write_job
from benchmarks.peers.stock import Samples, Trainer
from orchestrator.checkpoint.fill import fill
from orchestrator.checkpoint.manifest import CheckpointRef, Manifest, read_manifest, saved_steps
from orchestrator.checkpoint.reader import by_rank
from orchestrator.embeddings.storage.arena import Arena
from orchestrator.job.load import load_job
from orchestrator.job.workload import table_specs
from planner.plan import Placement, Plan
from tests.support.runs import Case

BATCH, EVERY, SAMPLES = 2048, 20, 2048 * 200
#: Enough for a base to be made, and for the chain on it to grow until the next.
STEPS = {512: 400, 5120: 1100}


def peer_stalls(rank: int, job_file: Path) -> dict[str, list[float]]:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{job_file.parent}/rendezvous", rank=rank, world_size=2)
    job, folder = load_job(job_file), job_file.parent / "peer"
    trainer, samples, stalls_s = Trainer(job), Samples(job), {"save": [], "save_in_background": []}
    for method in [*stalls_s] * 3:
        trainer.step(samples.batch(trainer.steps, rank, 2))
        began_at = time.perf_counter()
        pending = getattr(trainer, method)(folder)
        stall_s = torch.tensor(time.perf_counter() - began_at)
        dist.all_reduce(stall_s, dist.ReduceOp.MAX)
        stalls_s[method].append(stall_s.item())
        if pending:
            pending.result()
        dist.barrier()
        if rank == 0:
            shutil.rmtree(folder)
    return stalls_s


def load_s(case: Case, manifest: Manifest) -> tuple[float, float]:
    """The time to touch the rows' memory for the first time, and then to load them.

    A virtual machine may hand free memory back to its host within seconds. The first touch of such memory can take
    longer than the load, and in one figure it would count against whichever side happens to follow a pause.
    """
    for path in case.run_dir.rglob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    specs = table_specs(manifest.origin.job)
    plan = Plan(1, {spec.name: Placement.whole(spec.rows, 0) for spec in specs})
    arena, wanted = Arena(specs), plan.held_by(0).values()
    began_at = time.perf_counter()
    for rows in wanted:
        arena.claim(rows)
        for values in arena.view(rows).values():
            values.fill(0)
    touched_at = time.perf_counter()
    (source,) = by_rank(CheckpointRef(case.store.location, manifest), plan)
    fill(source, 0, arena.tables, wanted, arena.put)
    return touched_at - began_at, time.perf_counter() - touched_at


def changed_bytes(case: Case, manifest: Manifest, since: int) -> int:
    """Counted from the data itself."""
    data = pq.read_table(case.folder / "clicks.parquet")
    rows = np.arange(since * BATCH, manifest.step * BATCH) % SAMPLES
    specs = table_specs(manifest.origin.job)
    return manifest.dense.bytes + sum(len(np.unique(data[t.name].to_numpy()[rows])) * t.row_bytes for t in specs)


def measure(folder: Path, megabytes: int) -> list[str]:
    case = Case(folder)
    case.file = write_job(folder, tables_of(megabytes, zipf=True), SAMPLES, data={"shuffle": False})
    quietly(case, 2, train__max_steps=STEPS[megabytes], checkpoint__every_steps=EVERY, checkpoint__keep=999)
    manifests, saves = [read_manifest(case.store, step) for step in saved_steps(case.store)], case.events("checkpoint")
    written = [
        save["bytes"] / changed_bytes(case, after, before.step)
        for (before, after), save in zip(itertools.pairwise(manifests), saves[1:], strict=True)
        if after.deltas[:-1] == before.deltas and after.base == before.base
    ]
    longest = max(manifests, key=lambda manifest: sum(layer.bytes for layer in manifest.deltas))
    base = next(one.base for one in manifests if one.base)
    sides = [longest.model_copy(update={"base": base, "deltas": deltas}) for deltas in (longest.deltas, ())]
    touches_s, loads_s = zip(*(load_s(case, side) for side in sides * 5), strict=True)
    chain_s, base_s = loads_s[::2], loads_s[1::2]
    stalls_s = [save["stall_s"] for save in saves]

    shutil.rmtree(case.run_dir)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        theirs = pool.starmap(peer_stalls, [(rank, case.file) for rank in range(2)], chunksize=1)[0]
    best_s = min(map(statistics.median, theirs.values()))
    return [
        spread([1e3 * stall_s for stall_s in stalls_s], "ms"),
        *(spread([1e3 * stall_s for stall_s in found], "ms") for found in theirs.values()),
        f"1/{best_s / statistics.median(stalls_s):.0f}",
        spread(written, "times"),
        spread(touches_s),
        spread(base_s),
        f"{spread(chain_s)}, {len(longest.deltas)} deltas",
        f"{statistics.median(chain_s) / statistics.median(base_s):.2f} times",
    ]


def main() -> None:
    columns = []
    for megabytes in STEPS:
        with tempfile.TemporaryDirectory() as folder:
            columns.append(measure(Path(folder), megabytes))
            print(columns[-1], flush=True)
    names = ["Stall", "`dcp.save`", "`dcp.async_save`", "Stall over the better of the two"]
    names += ["Bytes of a delta over those of its rows and the dense state"]
    names += ["Touching the memory first", "Loading a base", "Loading the longest chain", "The chain over the base"]
    publish(
        "Checkpoints",
        "checkpoints",
        "The model is DLRM with 26 tables and Zipf ids, at batch 2,048 on two workers. It saves a checkpoint to a "
        f"local disk every {EVERY} steps, which is about every second. The peer is stock TorchRec with "
        "`torch.distributed.checkpoint`. The loading times are for one process that reads all rows from the disk, "
        "into memory that it has touched before. A resume adds the same time to both for its start and for that first "
        "touch, which is slow on a virtual machine that hands free memory back to its host. The longest stall is that "
        "of the run's last checkpoint, which includes a pass over all rows for the fingerprint.",
        table(["", *(f"{size:,} MB" for size in STEPS)], zip(names, *columns, strict=True)),
    )


if __name__ == "__main__":
    main()
