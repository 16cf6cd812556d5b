"""Calibrated estimates against measurements, on jobs that the calibration has not seen. About 10 minutes."""

import contextlib
import io
import math
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness import DLRM, Shape, publish, table, tables_of, write_job
from benchmarks.peers import torchrec_planner
from orchestrator.checkpoint.history import History
from orchestrator.prepare import run_spec
from planner import search
from planner.cost import Costs, Estimate
from planner.hardware import Hardware
from planner.plan import Plan
from planner.specs import Cluster, Workload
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


@dataclass(frozen=True)
class Result:
    """What was measured of one job."""

    workload: Workload
    chosen: Plan
    #: The median step of each rival plan.
    step_s: dict[str, float]
    memory_errors: list[float]


def calibrate(profile: Path) -> tuple[Hardware, float]:
    began_at = time.perf_counter()
    subprocess.run([*SHARDWISE, "calibrate", "-o", str(profile)], check=True)
    print(profile.read_text())
    return Hardware.loads(profile.read_text()), time.perf_counter() - began_at


def cluster_of(hardware: Hardware, workers: int) -> Cluster:
    return Cluster.uniform(hardware, workers, 2**33)


def estimate(workload: Workload, cluster: Cluster, plan: Plan) -> Estimate:
    costs = Costs(workload, cluster)
    return costs.estimate(costs.places_of(plan))


def rivals(workload: Workload, cluster: Cluster) -> dict[str, Plan]:
    plans = {}
    for name, pin in (("chosen", None), ("table-wise", "table_wise"), ("row-wise", "row_wise")):
        pinned = replace(workload, tables=tuple(replace(spec, pin=pin) for spec in workload.tables))
        plans[name] = search.find_plan(pinned, cluster).plan
    plans["TorchRec"] = torchrec_planner.plan(workload, cluster)[0]
    return plans if cluster.workers > 1 else dict.fromkeys(plans, plans["chosen"])


def measure(case: Case, plan: Plan) -> dict[str, Any]:
    def forced(workload: Workload, cluster: Cluster, _: Any) -> Estimate:
        return estimate(workload, cluster, plan)

    shutil.rmtree(case.run_dir, ignore_errors=True)
    with mock.patch.object(search, "find_plan", forced), contextlib.redirect_stdout(io.StringIO()):
        case.train(plan.workers, train__max_steps=STEPS)
    return case.events("measured")[-1]


def measure_job(folder: Path, profile: Path, name: str) -> Result:
    shapes, model, batch, workers = JOBS[name]
    case = Case(folder)
    case.file = write_job(
        folder, shapes, STEPS * batch, model=model, train={"global_batch": batch}, workers={"profile": str(profile)}
    )
    workload = run_spec.check(case.job(workers), History(case.store, print)).workload
    cluster = cluster_of(Hardware.loads(profile.read_text()), workers)
    plans = rivals(workload, cluster)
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
    # The estimates that `row` makes must be those that a run makes.
    assert math.isclose(
        chosen[0]["predicted_step_s"], estimate(workload, cluster, plans["chosen"]).step_s, rel_tol=1e-3
    )
    return Result(workload, plans["chosen"], step_s, memory)


def row(name: str, result: Result, profiles: Sequence[Hardware]) -> tuple[str, ...]:
    step_s, plan = result.step_s, result.chosen
    estimates = [estimate(result.workload, cluster_of(hardware, plan.workers), plan) for hardware in profiles]
    step_errors = [one.step_s / step_s["chosen"] - 1 for one in estimates]
    return (
        name,
        *(f"{min(errors):+.0%} to {max(errors):+.0%}" for errors in (step_errors, result.memory_errors)),
        *(f"{seconds * 1e3:.1f}" for seconds in step_s.values()),
        f"{step_s['chosen'] / min(step_s.values()) - 1:+.0%}",
    )


def main() -> None:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder, "profile.json")
        calibrations = [calibrate(profile)]
        for number, name in enumerate(JOBS):
            results[name] = measure_job(Path(folder, str(number)), profile, name)
            if number % 3 == 2:
                calibrations.append(calibrate(Path(folder, f"profile-{number}.json")))
    profiles, calibrations_s = zip(*calibrations, strict=True)
    header = ["Job", "Step estimate", "Memory estimate", "Chosen, ms", "Table-wise", "Row-wise", "TorchRec's"]
    publish(
        "The planner's estimates",
        "estimates",
        f"`shardwise calibrate` ran {len(profiles)} times, before, between and after the jobs, and took at most "
        f"{max(calibrations_s):.0f} s. The planner chose its plan with the first profile. The errors are for that "
        "plan, and those of the step are the range over all profiles. Jobs run on two workers unless stated. A step "
        f"time is the median of {ROUNDS} interleaved runs of {STEPS} steps, and identical plans share their runs. "
        "Memory is each worker's peak resident size, minus its size after warm-up.",
        table([*header, "Chosen, over the best"], [row(name, result, profiles) for name, result in results.items()]),
    )


if __name__ == "__main__":
    main()
