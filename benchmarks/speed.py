"""`shardwise train` beside a hand-written TorchRec loop. About 17 minutes."""

import itertools
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks.harness import BATCH, Shape, bars, publish, spread, table, write_job
from benchmarks.peers.loop import stock_loop
from orchestrator.job.load import load_job
from orchestrator.models.torch_private import onednn_linear
from tests.support.nodes import pids_of
from tests.support.runs import ROOT, Case, wait_until

SAMPLES, COMPARED_STEPS, ROUNDS, WINDOW_S = 32 * BATCH, 5, 7, 1.2
MODELS = {"built-in": "dlrm", "user's": f"{Path(__file__).parent / 'peers' / 'dlrm.py'}:Dlrm"}
_SIZES = np.linspace(100_000, 1_000_000, 26).astype(int).tolist()
_MLPERF = load_job(ROOT / "jobs" / "mlperf_dlrm_dcnv2.yaml").tables.values()
DATA = {
    "one id": [Shape(rows) for rows in _SIZES],
    "twenty ids": [Shape(rows, ids=20) for rows in _SIZES],
    "MLPerf's ids, Zipf": [Shape(min(t.rows, 10**6), ids=int(t.ids_per_sample), zipf=True) for t in _MLPERF],
}


class Run:
    """The real command, with its Ray. All its processes are frozen while another side has its turn."""

    def __init__(self, case: Case, process: subprocess.Popen[bytes]) -> None:
        self.case = case
        wait_until(lambda: process.poll() is not None or len(case.events("step")) >= 2 * COMPARED_STEPS, 300)
        assert process.poll() is None, (case.folder / "log").read_text()
        for core, pid in zip(sorted(os.sched_getaffinity(0)), pids_of(case.store), strict=False):
            for thread in psutil.Process(pid).threads():
                with suppress(OSError):
                    os.sched_setaffinity(thread.id, {core})
        self._processes = [root := psutil.Process(process.pid), *root.children(recursive=True)]
        self._each("suspend")

    def step_s(self) -> float:
        self._each("resume")
        began_at = time.time()
        wait_until(lambda: time.sleep(WINDOW_S) or len(self._steps_since(began_at)) > 3)
        self._each("suspend")
        times = self._steps_since(began_at)
        return (times[-1] - times[0]) / (len(times) - 1)

    def _steps_since(self, began_at: float) -> list[float]:
        return [event["time"] for event in self.case.events("step") if event["time"] > began_at]

    def _each(self, action: str) -> None:
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                getattr(process, action)()


@contextmanager
def started(case: Case, workers: int, *settings: str) -> Iterator[Run]:
    for made in ("checkpoints", "control"):
        shutil.rmtree(case.run_dir / made, ignore_errors=True)
    (case.run_dir / "events.jsonl").unlink(missing_ok=True)
    command = case.command(workers, *itertools.chain.from_iterable(("--set", setting) for setting in settings))
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch,
        open(case.folder / "log", "w") as log,
    ):
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"TMPDIR": scratch})
        try:
            yield Run(case, process)
        finally:
            for one in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    one.kill()
            process.wait()


def best_s(work: Any) -> float:
    times_s = []
    for _ in range(5):
        began_at = time.perf_counter()
        work()
        times_s.append(time.perf_counter() - began_at)
    return min(times_s)


def limit_s(shapes: list[Shape], workers: int) -> float:
    """Each layer's three products at the speed of its forward one, and each touched row read twice and written."""
    dim, random, total_s = shapes[0].dim, np.random.default_rng(0), 0.0
    for widths in ((13, 512, 256, dim), (dim + 351, 512, 256, 1)):
        for inputs, outputs in itertools.pairwise(widths):
            factors = torch.randn(BATCH // workers, inputs), torch.randn(outputs, inputs), None
            total_s += 3 * min(best_s(lambda: f(*factors)) for f in (onednn_linear, torch.nn.functional.linear))  # noqa: B023
    memory = np.ones((2, 2**28), np.uint8)
    byte_s = best_s(lambda: np.copyto(*memory)) / memory.size
    rows = sum(len(np.unique(shape.draw(random, BATCH * shape.ids))) for shape in shapes)
    return total_s + rows * (3 * 4 * dim + 8) * byte_s / workers


def compare(cases: dict[str, Case], shapes: list[Shape], workers: int, peer: Any) -> dict[str, list[float]]:
    """Seconds a step in each round, for the peer and each model."""
    settings = [f"tables.C{n}.dim={shape.dim}" for n, shape in enumerate(shapes)]
    told = [f"tables.C{n}.ids_per_sample={shape.ids}" for n, shape in enumerate(shapes)]
    job = load_job(cases["built-in"].file, [*settings, *told, "model.use=" + MODELS["user's"]])
    losses, steps = peer("build", job, SAMPLES, COMPARED_STEPS), int(WINDOW_S / peer("run", 2)) + 1
    with ExitStack() as stack:
        runs = {
            m: stack.enter_context(started(c, workers, *settings, f"model.use={MODELS[m]}")) for m, c in cases.items()
        }
        for run in runs.values():
            np.testing.assert_allclose([e["loss"] for e in run.case.events("step")[:COMPARED_STEPS]], losses, atol=1e-4)
        rounds = [{"peer": peer("run", steps)} | {m: run.step_s() for m, run in runs.items()} for _ in range(ROUNDS)]
    return {side: [times_s[side] for times_s in rounds] for side in rounds[0]}


def main() -> None:
    torch.set_num_threads(1)
    found, limits_s = {}, {}
    with tempfile.TemporaryDirectory() as name, stock_loop(1, Path(name)) as one, stock_loop(2, Path(name)) as two:
        for number, (data, shapes) in enumerate(DATA.items()):
            file = write_job(Path(name, str(number)), shapes, SAMPLES)
            cases = {
                model: Case(file.parent / str(n)) for n, model in enumerate(MODELS) if n == 0 or not shapes[0].zipf
            }
            for case in cases.values():
                case.file = file
            for dim, workers in itertools.product((16, 64), (1, 2)):
                key, wide = (data, dim, workers), [replace(shape, dim=dim) for shape in shapes]
                found[key], limits_s[key] = (
                    compare(cases, wide, workers, (one, two)[workers - 1]),
                    limit_s(wide, workers),
                )
                print(key, found[key], limits_s[key], flush=True)

    rows, gains = [], {}
    for (data, dim, workers), times_s in found.items():
        middle_s = {side: statistics.median(values) for side, values in times_s.items()}
        cells = [
            spread([1e3 * step_s for step_s in times_s[side]], "ms") if side in times_s else ""
            for side in ("peer", *MODELS)
        ]
        ratios = " and ".join(f"{middle_s['peer'] / middle_s[model]:.2f}" for model in MODELS if model in middle_s)
        scaling = statistics.median(found[data, dim, 1]["built-in"]) / middle_s["built-in"]
        nearness = f"{limits_s[data, dim, workers] / middle_s['built-in']:.0%}"
        rows.append([data, dim, workers, *cells, ratios, f"{scaling:.2f}" if workers > 1 else "", nearness])
        gains[f"{data}, dim {dim}, on {workers}"] = middle_s["peer"] / middle_s["built-in"]
    header = ["Ids a feature", "Dim", "Workers", "Peer", "Built-in `dlrm`", "User's model", "Times the peer"]
    publish(
        "Training speed",
        "speed",
        "The table shows the time of a step. The model is DLRM with 26 tables of 100,000 to 1,000,000 rows (MLPerf's "
        "are cut to a million) and MLPs of 512-256-dim and 512-256-1. The batch is 2,048, and each worker has one "
        "core. Shardwise runs as `shardwise train` on Ray, from shuffled Parquet with default checkpoints. The peer "
        "is a stock `DistributedModelParallel` loop with the user's model and its batches in memory. The first "
        f"{COMPARED_STEPS} losses of the two agree to 1e-4. The runs then take turns of {WINDOW_S:g} s while the "
        "others are frozen. The slowest turn is usually the first, which includes a checkpoint. Over a long run, the "
        "default schedule keeps checkpoints to 1.5% of the time. One worker and two workers are measured a minute "
        "apart, on a machine whose own speed drifts by a fifth. `Times the peer` is the speed-up of the built-in "
        "model and of the user's. The last column compares with the machine's limit, which is the time for the dense "
        "products alone, plus the touched rows at the speed of a memory copy.",
        bars("speed", "The built-in dlrm's speed, in times the peer's", gains, "{:.2f}"),
        table([*header, "Times one worker", "Of the limit"], rows),
    )


if __name__ == "__main__":
    main()
