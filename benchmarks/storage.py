"""Training with the tables on disk, beside the same job in memory. About 7 minutes."""

import statistics
import tempfile
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import BATCH, Shape, bars, clear_run, publish, quietly, samples_per_s, spread, table, write_job
from tests.support.runs import Case, assert_same

STEPS, WARM_STEPS, ROUNDS = 300, 100, 3
SHAPES = [Shape(int(rows), zipf=True) for rows in np.linspace(100_000, 1_000_000, 26)]
#: Workers, and the share of the rows that is cached.
SETTINGS = [(1, 0.1), (1, 0.2), (2, 0.1)]


def run(case: Case, workers: int, share: float | None) -> tuple[float, float, float]:
    """Samples a second, the hit rate, and the bytes that the device delivered."""
    clear_run(case)
    tiers = {"storage": "disk", "cache_fraction": share} if share else {}
    settings = {f"tables__C{n}__{key}": value for n in range(len(SHAPES)) for key, value in tiers.items()}
    before_bytes = psutil.disk_io_counters().read_bytes
    quietly(case, workers, train__max_steps=STEPS, **settings)
    hit_rate = case.events("measured")[-1].get("cache_hit_rate", 1)
    return samples_per_s(case, WARM_STEPS), hit_rate, psutil.disk_io_counters().read_bytes - before_bytes


def main() -> None:
    runs: dict[tuple[int, float | None], list[tuple[float, float, float]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        case = Case(Path(folder))
        case.file = write_job(case.folder, SHAPES, STEPS * BATCH)
        for turn in range(ROUNDS):
            for workers, share in sorted(
                {*SETTINGS, *((n, None) for n, _ in SETTINGS)}, key=lambda s: (s[0], s[1] or 0)
            ):
                runs.setdefault((workers, share), []).append(run(case, workers, share))
                print(workers, share, runs[workers, share][-1], flush=True)
                if turn == 0 and workers == 1 and share is None:
                    expected = case.weights()
                elif turn == 0 and workers == 1:
                    assert_same(case.weights(), expected, tolerance=0)
    rows, shares = [], {}
    for workers, share in SETTINGS:
        (ours, hit_rates, read_bytes), theirs = (
            zip(*runs[workers, share], strict=True),
            [r[0] for r in runs[workers, None]],
        )
        kept = f"{statistics.median(ours) / statistics.median(theirs):.0%}"
        shares[f"{share:.0%} cached, on {workers}"] = statistics.median(ours) / statistics.median(theirs)
        traffic = f"{statistics.median(read_bytes) / STEPS / 1e6:.0f} MB"
        speeds = spread(ours, "samples/s"), spread(theirs, "samples/s")
        rows.append([workers, f"{share:.0%}", f"{statistics.median(hit_rates):.0%}", *speeds, kept, traffic])
    publish(
        "Tables on disk",
        "storage",
        "The model is DLRM with 26 tables of 100,000 to 1,000,000 rows of dim 16, with one Zipf id each, at batch "
        f"2,048 and with default checkpoints. Speed is measured over steps {WARM_STEPS} to {STEPS} of data that does "
        "not repeat. One worker ends with the same bits whether its tables are on disk or in memory. The hit rate is "
        "the share of all ids, counted from the cold start, whose row was not read from the disk. Reads bypass the "
        "page cache, and the last column is what the Linux kernel counted as read from the device. With one worker, "
        "the disk thread has the second core to itself. These tables are small enough for a window's cache misses to "
        "be read in one sequential pass. RecStore reports half its speed when 16% of accesses reach its SSD, and a "
        "larger share reaches the disk here.",
        bars("storage", "Speed on disk, as a share of that in memory", shares, "{:.0%}"),
        table(["Workers", "Cache", "Hit rate", "On disk", "In memory", "Speed kept", "Read a step"], rows),
    )


if __name__ == "__main__":
    main()
