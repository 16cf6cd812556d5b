"""`shardwise train` beside a stock and a tuned TorchRec loop. About 75 minutes."""

import itertools
import math
import os
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks.harness import BATCH, Shape, bars, clear_run, publish, table, write_job
from benchmarks.limit import limit_s, onednn_saving_s
from benchmarks.peers.loop import peer_ranks
from orchestrator.host import prepare_process
from orchestrator.job.load import load_job
from tests.support.nodes import pids_of
from tests.support.runs import ROOT, Case, wait_until

SAMPLES = 32 * BATCH
#: All sides' losses are compared at this step, and their timing starts after it. Later they may drift apart, once
#: rounding has switched a ReLU on one side and not on the other.
WARM_STEPS = 5
TIMED_S = 60
USERS_MODEL = f"model.use={Path(__file__).parent / 'peers' / 'dlrm.py'}:Dlrm"
#: The settings of each way to run Shardwise.
SIDES = {"built-in": [], "user's": [USERS_MODEL], "microbatches": [USERS_MODEL, "train.microbatches=8"]}
_SIZES = np.linspace(100_000, 1_000_000, 26).astype(int).tolist()
_MLPERF = load_job(ROOT / "jobs" / "mlperf_dlrm_dcnv2.yaml").tables.values()
DATA = {
    "one id": [Shape(rows) for rows in _SIZES],
    "twenty ids": [Shape(rows, ids=20) for rows in _SIZES],
    "MLPerf's ids, Zipf": [Shape(min(t.rows, 10**6), ids=int(t.ids_per_sample), zipf=True) for t in _MLPERF],
}


class Peer:
    """It runs in several turns, so that a drift of the machine's own speed is the same for it and for Shardwise."""

    def __init__(self, ranks: Any, job: Any, is_tuned: bool) -> None:
        self._ranks = ranks
        ranks("build", job, SAMPLES, is_tuned)
        self.loss = ranks("run", WARM_STEPS)[1]
        self._estimate_s = self._try_steps()
        self.is_compiled = False
        if is_tuned:
            ranks("set_compiled", True)
            ranks("run", 3)
            compiled_s = self._try_steps()
            self.is_compiled = compiled_s < self._estimate_s
            if not self.is_compiled:
                ranks("set_compiled", False)
        self._steps = 0
        self._taken_s = 0.0

    @property
    def step_s(self) -> float:
        return self._taken_s / self._steps

    def run_until(self, total_s: float) -> None:
        while self._taken_s < total_s:
            steps = math.ceil((total_s - self._taken_s) / self._estimate_s)
            self._taken_s += self._ranks("run", steps)[0]
            self._steps += steps

    def _try_steps(self) -> float:
        return min(self._ranks("run", 5)[0] for _ in range(3)) / 5


def shardwise_step_s(case: Case, workers: int, settings: list[str], expected_loss: float) -> float:
    """Run the real command, with its Ray. Returns the wall time over the steps."""
    clear_run(case)
    command = case.command(workers, *itertools.chain.from_iterable(("--set", setting) for setting in settings))
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch,
        open(case.folder / "log", "w") as log,
    ):
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"TMPDIR": scratch})
        try:
            wait_until(lambda: process.poll() is not None or case.events("step"), 300)
            assert process.poll() is None, (case.folder / "log").read_text()
            for core, pid in zip(sorted(os.sched_getaffinity(0)), pids_of(case.store), strict=False):
                for thread in psutil.Process(pid).threads():
                    with suppress(OSError):
                        os.sched_setaffinity(thread.id, {core})
            first = case.events("step")[0]
            time.sleep(TIMED_S)
            last = wait_until(lambda: [one for one in case.events("step") if one["time"] > first["time"] + TIMED_S])[0]
        finally:
            for one in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    one.kill()
            process.wait()
    assert first["step"] == WARM_STEPS
    assert any(first["step"] < saved["step"] < last["step"] for saved in case.events("checkpoint"))
    np.testing.assert_allclose(first["loss"], expected_loss, atol=1e-4)
    return (last["time"] - first["time"]) / (last["step"] - first["step"])


@dataclass(frozen=True)
class Result:
    #: Seconds a step, by peer and by side.
    step_s: dict[str, float]
    is_compiled: bool
    limit_s: float
    onednn_saving_s: float


def compare(case: Case, shapes: list[Shape], workers: int, sides: list[str]) -> Result:
    dims = [f"tables.C{n}.dim={shape.dim}" for n, shape in enumerate(shapes)]
    told = [f"tables.C{n}.ids_per_sample={shape.ids}" for n, shape in enumerate(shapes)]
    job = load_job(case.file, [*dims, *told, USERS_MODEL])
    step_s = {}
    with peer_ranks(workers) as stock_ranks, peer_ranks(workers) as tuned_ranks:
        peers = {"stock": Peer(stock_ranks, job, False), "tuned": Peer(tuned_ranks, job, True)}
        np.testing.assert_allclose(peers["tuned"].loss, peers["stock"].loss, atol=1e-4)
        for turn, side in enumerate([*sides, None], 1):
            for peer in peers.values():
                peer.run_until(TIMED_S * turn / (len(sides) + 1))
            if side:
                step_s[side] = shardwise_step_s(case, workers, dims + SIDES[side], peers["stock"].loss)
    step_s |= {name: peer.step_s for name, peer in peers.items()}
    return Result(step_s, peers["tuned"].is_compiled, limit_s(shapes, workers), onednn_saving_s(shapes[0].dim, workers))


def main() -> None:
    prepare_process()
    torch.set_num_threads(1)
    results = {}
    for data, shapes in DATA.items():
        with tempfile.TemporaryDirectory() as folder:
            case = Case(Path(folder))
            write_job(case.folder, shapes, SAMPLES, train={"log_every": WARM_STEPS})
            for dim, workers in itertools.product((16, 64), (1, 2)):
                sides = ["built-in"] if shapes[0].zipf else list(SIDES)
                result = compare(case, [replace(shape, dim=dim) for shape in shapes], workers, sides)
                results[data, dim, workers] = result
                print(data, dim, workers, result, flush=True)
    publish_results(results)


def publish_results(results: dict[tuple[str, int, int], Result]) -> None:
    speeds, shares, gains = [], [], {}
    for (data, dim, workers), result in results.items():
        step_s = result.step_s
        cells = {side: f"{BATCH / seconds:,.0f}" for side, seconds in step_s.items()}
        cells["tuned"] += ", compiled" if result.is_compiled else ""
        for side in SIDES.keys() & step_s.keys():
            cells[side] += f" ({step_s['stock'] / step_s[side]:.2f}, {step_s['tuned'] / step_s[side]:.2f})"
        speeds.append([data, dim, workers, *(cells.get(side, "") for side in ("stock", "tuned", *SIDES))])
        own_s = step_s["built-in"]
        scaling = f"{results[data, dim, 1].step_s['built-in'] / own_s:.2f}" if workers > 1 else ""
        onednn_share = result.onednn_saving_s / (step_s["stock"] - own_s)
        limits = f"{result.limit_s / own_s:.0%}", f"{step_s['stock'] / result.limit_s:.1f}"
        shares.append([data, dim, workers, scaling, *limits, f"{onednn_share:.0%}"])
        gains[f"{data}, dim {dim}, on {workers}"] = step_s["stock"] / own_s
    case_header = ["Ids a feature", "Dim", "Workers"]
    publish(
        "Training speed",
        "speed",
        f"The table shows samples a second, over {TIMED_S} s of wall time. In brackets is the speed in times the stock "
        "and the tuned peer's. The model is DLRM with 26 tables of 100,000 to 1,000,000 rows (MLPerf's are cut to a "
        f"million) and MLPs of 512-256-dim and 512-256-1. The batch is 2,048, and all sides repeat {SAMPLES:,} "
        "samples. With one id a feature, fewer rows therefore change between checkpoints than on a real log. Each "
        "worker has one core. Only the last column has microbatches, and it runs the user's model.",
        "Shardwise runs as `shardwise train` on Ray, and shuffles from its cache of the data. Its time includes the "
        "default checkpoints, of which at least one falls in the minute. With one worker, the driver and Ray have the "
        "other core. The peers have the user's model and their batches in memory, and save nothing. The stock one is "
        "a `DistributedModelParallel` loop. The tuned one adds `TrainPipelineSparseDist`, a fused Adam, an allocator "
        "that keeps freed memory, and `torch.compile` where a trial found it faster. The peers' minute is spread "
        "before, between and after Shardwise's runs, because the machine's own speed drifts. All sides' losses agree "
        f"to 1e-4 at step {WARM_STEPS}, which is before any compiling. Each case is measured once, and on a shared "
        "machine a ratio can differ by 0.3 from one day to another.",
        bars("speed", "The built-in dlrm's speed, in times the stock peer's", gains, "{:.2f}"),
        table([*case_header, "Stock", "Tuned", "Built-in `dlrm`", "User's model", "With 8 microbatches"], speeds),
        "The next table is for the built-in model. The machine's limit is the time of the dense products alone, plus "
        "the touched rows at the speed of a memory copy. oneDNN's share is the time that its products save over "
        "MKL's, as a share of all the time that is saved over the stock peer. It can exceed 100%, because Shardwise "
        "also spends time on reading data and on checkpoints. Shardwise uses oneDNN only on AMD's processors with "
        "AVX-512, so expect a much smaller gain on others.",
        table(
            [*case_header, "Times one worker", "Of the limit", "The limit, in times the stock peer", "oneDNN's share"],
            shares,
        ),
    )


if __name__ == "__main__":
    main()
