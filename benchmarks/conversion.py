"""From text to the cache of records on one core, beside pyarrow's bare CSV reader. About a minute."""

import multiprocessing
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.harness import publish, spread, table
from orchestrator.data.cache import write_stripe
from orchestrator.data.dialect import CRITEO
from orchestrator.data.sources import open_sources
from orchestrator.host import MemoryGauge, prepare_process
from orchestrator.job.schema import Job
from orchestrator.store import open_store

ROWS, ROUNDS = 400_000, 3


def criteo_like() -> bytes:
    random = np.random.default_rng(0)
    words = pa.array([f"{value:08x}" for value in random.integers(2**32, size=100_000)])
    columns = [pa.array(random.integers(2, size=ROWS))]
    columns += [pa.array(random.geometric(0.02, ROWS), mask=random.random(ROWS) < 0.2) for _ in range(13)]
    columns += [
        words.take(pa.array(random.integers(100_000, size=ROWS), mask=random.random(ROWS) < 0.1)) for _ in range(26)
    ]
    output = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    pyarrow.csv.write_csv(pa.table(columns, CRITEO), output, options)
    return output.getvalue().to_pybytes()


def ours(file: Path) -> int:
    data = {"train": str(file), "label": "label", "dense": CRITEO[1:14]}
    sources = open_sources(
        Job.model_validate({"data": data, "tables": {name: {"rows": 10**6} for name in CRITEO[14:]}}), "train"
    )
    store = open_store(str(file.parent / "run"))
    manifests = [write_stripe(store, "cache", n, spans, sources.layout) for n, spans in enumerate(sources.stripes)]
    return sum(rows for receipt in manifests for _, rows, _ in receipt.segments)


def bare(file: Path) -> int:
    types = dict.fromkeys(CRITEO[:14], pa.int64()) | dict.fromkeys(CRITEO[14:], pa.string())
    options = pyarrow.csv.ReadOptions(use_threads=False, column_names=CRITEO), pyarrow.csv.ParseOptions(delimiter="\t")
    return sum(map(len, pyarrow.csv.open_csv(file, *options, pyarrow.csv.ConvertOptions(column_types=types))))


def timed(side: str, file: Path) -> tuple[int, float, int]:
    prepare_process()
    (gauge := MemoryGauge()).start()
    began_at = time.perf_counter()
    return globals()[side](file), time.perf_counter() - began_at, gauge.peak_bytes()


def main() -> None:
    rows, content = [], criteo_like()
    with tempfile.TemporaryDirectory() as folder:
        for times in (1, 10):
            file, found = Path(folder, "day"), {"ours": [], "bare": []}
            file.write_bytes(content * times)
            for side in [*found] * ROUNDS:
                with multiprocessing.get_context("spawn").Pool(1) as child:
                    found[side].append(child.apply(timed, (side, file)))
                assert found[side][-1][0] == ROWS * times
                shutil.rmtree(Path(folder, "run"), ignore_errors=True)
            own_s, bare_s = ([seconds for _, seconds, _ in runs] for runs in found.values())
            share = statistics.median(bare_s) / statistics.median(own_s)
            peak_mb = max(peak_bytes for *_, peak_bytes in found["ours"]) / 1e6
            size = f"{len(content) * times / 1e6:,.0f} MB"
            rows.append((size, spread(own_s), spread(bare_s), f"{share:.2f}", f"{peak_mb:.0f} MB"))
    publish(
        "Reading text",
        "conversion",
        "The input is a synthetic TSV of Criteo's shape, which is read on one core. A cluster does this on each of "
        "its cores. Shardwise fingerprints, parses, checks and hashes the text, and writes and flushes the cache. "
        "pyarrow only parses it.",
        table(["Text", "Shardwise", "pyarrow", "Share of its speed", "Peak memory"], rows),
    )


if __name__ == "__main__":
    main()
