"""How far rounding carries two runs apart that differ only in their number of workers. About 3 minutes."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import publish, table
from tests.support.runs import ROOT, Case

STEPS = (20, 145, 2000)


def run(folder: Path, data: str, workers: int, activation: str, seed: int, steps: tuple[int, ...]) -> list[tuple]:
    case = Case(folder / f"{workers}-{activation}-{seed}")
    case.file = ROOT / "jobs" / "criteo.yaml"
    settings = {"data__train": data, "model__args__activation": activation, "train__seed": seed, "train__epochs": 99}
    return [(case.train(workers, train__max_steps=last, **settings)["auc"], case.weights()) for last in steps]


def main() -> None:
    data, rows = os.path.abspath(sys.argv[1]), []
    with tempfile.TemporaryDirectory() as folder:
        for activation in ("tanh", "relu"):
            one, two = (run(Path(folder), data, workers, activation, 0, STEPS) for workers in (1, 2))
            reseeded = run(Path(folder), data, 1, activation, 1, STEPS)
            for step, (auc, weights), (other_auc, other), (seed_auc, _) in zip(STEPS, one, two, reseeded, strict=True):
                apart = max(np.abs(weights[name] - other[name]).max() for name in weights)
                rows.append(
                    (activation, step, f"{apart:.0e}", f"{abs(auc - other_auc):.0e}", f"{abs(auc - seed_auc):.0e}")
                )
    publish(
        "Drift from rounding",
        "drift CRITEO.parquet",
        "The table compares `jobs/criteo.yaml` on one worker and on two, using 41,195 rows of the Criteo log. An "
        "epoch is 145 steps. By step 2,000 the model has long been overfitting, which is when small differences grow "
        "fastest.",
        table(["Activation", "Step", "Largest difference in a weight", "In AUC", "In AUC between two seeds"], rows),
    )


if __name__ == "__main__":
    main()
