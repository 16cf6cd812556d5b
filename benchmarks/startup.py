"""From a command to its first step, or to its answer. About a minute."""

import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.harness import publish, spread, table
from orchestrator.demo import write_demo
from tests.support.runs import SHARDWISE, Case

ROUNDS = 3


def run_s(*arguments: object) -> float:
    began_at = time.perf_counter()
    subprocess.run([*SHARDWISE, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - began_at


def first_step_s(case: Case, until: int) -> float:
    began_at, settings = time.time(), ("--set", "train.log_every=1", "--set", f"train.max_steps={until}")
    run_s("train", case.file, "--run-dir", case.run_dir, *settings)
    return next(event["time"] for event in case.events("step") if event["time"] > began_at) - began_at


def main() -> None:
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            case = Case(Path(folder))
            case.file = write_demo(case.folder / "demo")
            (small := case.folder / "small.yaml").write_text("tables: {user: {rows: 1000000}, item: {rows: 50000}}")
            rounds.append(
                {
                    "`--help`": run_s("--help"),
                    "`plan` of two tables on 4 workers, without data": run_s("plan", small, "--workers", 4),
                    "`plan` of the demo, which samples its data": run_s("plan", case.file),
                    "The demo's first step": first_step_s(case, 20),
                    "Its first step after a resume": first_step_s(case, 40),
                }
            )
    publish(
        "Start-up",
        "startup",
        "Times are measured from the start of the command, with the files in the page cache. The times for training "
        "include starting a private Ray and two workers.",
        table(["", "Takes"], [(name, spread([times_s[name] for times_s in rounds])) for name in rounds[0]]),
    )


if __name__ == "__main__":
    main()
