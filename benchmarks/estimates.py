"""Calibrated estimates against measurements, on jobs that the calibration has not seen. About 9 minutes."""

import contextlib
import io
import shutil
import statistics
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness import DLRM, Shape, publish, table, tables_of, write_job
from benchmarks.peers import torchrec_planner
from orchestrator.checkpoint.history import History
from orchestrator.job.hardware import hardware_of
from orchestrator.prepare import run_spec
from planner import search
from planner.cost import Costs
from planner.plan import Plan
from planner.specs import Cluster
from tests.support.runs import SHARDWISE, Case

#: One run's time varies by a tenth on a shared machine, so it takes many to tell plans apart that differ by less.
ROUNDS = 7
#: The estimate is of a run's usual step. Its first dozen steps take up to a seventh longer.
STEPS = 100
DCN = {"use": "dcn_v2", "args": {"top": [256, 128], "cross_rank": 64}}
FM = {"use": "deepfm", "args": {"top": [400, 400]}}
#: Tables, model, global batch, workers.
JOBS: dict[str, tuple[list[Shape], dict[str, Any], int, int]] = {
    "26 tables, one id": (tables_of(600), DLRM, 2048, 2),
    "26 tables, 10 Zipf ids": (tables_of(600, ids=10, zipf=True), DLRM, 1024, 2),
    "one hot table of 8": ([Shape(4_000_000, 32, 80), *[Shape(100_000, 32)] * 7], DCN, 2048, 2),
    "mixed dims and ids": ([Shape(400_000, dim, ids) for dim in (12, 48, 96) for ids in (1, 3, 12)], FM, 1536, 2),
    "3 wide tables": ([Shape(700_000, 128, 8, zipf=True)] * 3, DCN, 4096, 2),
    "40 tables, one worker": ([Shape(150_000, 24, 2)] * 40, FM, 768, 1),
}


def rivals(case: Case, workers: int) -> dict[str, Plan]:
    job = case.job(workers)
    workload, hardware = run_spec.check(job, History(case.store, print)).workload, hardware_of(job)
    assert hardware is not None
    cluster = Cluster.uniform(hardware, workers, 2**33)
    plans = {}
    for name, pin in (("chosen", None), ("table-wise", "table_wise"), ("row-wise", "row_wise")):
        pinned = replace(workload, tables=tuple(replace(spec, pin=pin) for spec in workload.tables))
        plans[name] = search.find_plan(pinned, cluster).plan
    plans["TorchRec"] = torchrec_planner.plan(workload, cluster)[0]
    return plans if workers > 1 else dict.fromkeys(plans, plans["chosen"])


def measure(case: Case, plan: Plan) -> dict[str, Any]:
    def forced(workload: Any, cluster: Cluster, _: Any) -> Any:
        costs = Costs(workload, cluster)
        return costs.estimate(costs.places_of(plan))

    shutil.rmtree(case.run_dir, ignore_errors=True)
    with mock.patch.object(search, "find_plan", forced), contextlib.redirect_stdout(io.StringIO()):
        case.train(plan.workers, train__max_steps=STEPS)
    return case.events("measured")[-1]


def row(folder: Path, profile: Path, name: str) -> tuple[str, ...]:
    shapes, model, batch, workers = JOBS[name]
    case = Case(folder)
    case.file = write_job(
        folder, shapes, STEPS * batch, model=model, train={"global_batch": batch}, workers={"profile": str(profile)}
    )
    plans = rivals(case, workers)
    runs: dict[str, list[dict[str, Any]]] = {repr(plan): [] for plan in plans.values()}
    for _ in range(ROUNDS):
        for key, plan in {repr(plan): plan for plan in plans.values()}.items():
            runs[key].append(measure(case, plan))
    step_s = {
        side: statistics.median(one["measured_step_s"] for one in runs[repr(plan)]) for side, plan in plans.items()
    }
    chosen = runs[repr(plans["chosen"])]
    memory = [
        predicted / measured - 1
        for one in chosen
        for predicted, measured in zip(one["predicted_memory_bytes"], one["measured_memory_bytes"], strict=True)
    ]
    return (
        name,
        f"{chosen[0]['predicted_step_s'] / step_s['chosen'] - 1:+.0%}",
        f"{min(memory):+.0%} to {max(memory):+.0%}",
        *(f"{seconds * 1e3:.1f}" for seconds in step_s.values()),
        f"{step_s['chosen'] / min(step_s.values()) - 1:+.0%}",
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        profile, began_at = Path(folder, "profile.json"), time.perf_counter()
        subprocess.run([*SHARDWISE, "calibrate", "-o", str(profile)], check=True)
        calibration_s = time.perf_counter() - began_at
        print(profile.read_text())
        header = [
            "Job",
            "Step estimate",
            "Memory estimate",
            "Chosen, ms",
            "Table-wise",
            "Row-wise",
            "TorchRec's",
            "Chosen, over the best",
        ]
        publish(
            "The planner's estimates",
            "estimates",
            f"The estimates use a profile from a `shardwise calibrate` that took {calibration_s:.0f} s. Jobs run on "
            "two workers unless stated. The errors of the estimates are for the plan that the planner chose. A step "
            f"time is the median of {ROUNDS} interleaved runs of {STEPS} steps, and identical plans share their runs. "
            "Memory is each worker's peak resident size, minus its size after warm-up. On a shared machine, the "
            "estimates of two calibrations can differ by a sixth. Plans whose estimates are closer than their errors "
            "may be ranked wrongly.",
            table(header, [row(Path(folder, str(number)), profile, name) for number, name in enumerate(JOBS)]),
        )


if __name__ == "__main__":
    main()
