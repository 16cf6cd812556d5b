"""What microbatches and the rows exchange cost. About 4 minutes, with nothing else on the loopback interface."""

import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import BATCH, Shape, clear_run, publish, quietly, spread, table, write_job
from tests.support.forked import forked_backend
from tests.support.runs import Case

ROUNDS, WARM_STEPS, TIMED_STEPS = 5, 4, 20
TABLE_PHASES = ("lookup", "exchange", "update")
SEQUENCE_MODELS = Path(__file__).parent / "peers" / "sequence_sums.py"


def new_case(folder: Path, shapes: list[Shape], **sections: Any) -> Case:
    case = Case(folder)
    write_job(folder, shapes, 32 * BATCH, **sections)
    return case


def run(case: Case, workers: int, steps: int, **settings: Any) -> list[dict[str, Any]]:
    """Train a new run on the case's cached data, and return its step events."""
    clear_run(case)
    quietly(case, workers, train__max_steps=steps, **settings)
    return case.events("step")


def times_ms(case: Case, workers: int, sides: list[dict[str, Any]]) -> list[tuple[list[float], list[float]]]:
    """For each side and round, the median time of a step and of its tables' phases. The sides take turns."""
    found: list[tuple[list[float], list[float]]] = [([], []) for _ in sides]
    for _ in range(ROUNDS):
        for settings, (steps_ms, tables_ms) in zip(sides, found, strict=True):
            events = run(case, workers, WARM_STEPS + TIMED_STEPS, **settings)[WARM_STEPS:]
            steps_ms.append(1e3 * statistics.median(np.diff([event["time"] for event in events])))
            in_tables_s = [sum(event["time_parts_s"].get(phase, 0) for phase in TABLE_PHASES) for event in events]
            tables_ms.append(1e3 * statistics.median(in_tables_s))
    return found


def ratio(first: list[float], second: list[float]) -> str:
    """The median over the rounds, since the machine's own speed drifts between them."""
    return f"{statistics.median(np.divide(second, first)):.2f}"


def microbatch_cost(folder: Path) -> None:
    rows = []
    for ids in (1, 20):
        shapes = [Shape(size, ids=ids) for size in np.linspace(10**4, 10**5, 26).astype(int).tolist()]
        case = new_case(folder / f"{ids}-ids", shapes)
        for workers in (1, 2):
            (without, _), (with_parts, _) = times_ms(case, workers, [{}, {"train__microbatches": 8}])
            rows.append((ids, workers, spread(without, "ms"), spread(with_parts, "ms"), ratio(without, with_parts)))
    publish(
        "Microbatches",
        "microbatches cost",
        "The time of a step. The built-in `dlrm` with 26 tables of 10,000 to 100,000 rows and dim 16, MLPs 512-256-16 "
        f"and 512-256-1, batch 2,048, under the planner's plan. The sides take turns of {TIMED_STEPS} steps. "
        "The matrix products take as long in 8 parts as in one. The difference is Python, dispatch and autograd for "
        "each of a microbatch's operations, and adding up the gradients.",
        table(["Ids a feature", "Workers", "No microbatches", "8 microbatches of 256", "Ratio"], rows),
    )


def sequence_cost(folder: Path) -> None:
    case = new_case(folder / "sequences", [Shape(10**5, dim=32)] * 4)
    data = pq.read_table(case.folder / "clicks.parquet")
    random = np.random.default_rng(0)
    for name in case.job().tables:
        offsets = np.cumsum([0, *random.integers(1, 11, len(data))])
        ids = pa.ListArray.from_arrays(offsets, random.integers(10**5, size=offsets[-1]))
        data = data.set_column(data.column_names.index(name), name, ids)
    pq.write_table(data, case.folder / "clicks.parquet")

    def settings(model: str, max_length: int) -> dict[str, Any]:
        keys = {"pooling": "none", "max_length": max_length}
        tables = {f"tables__C{number}__{key}": value for number in range(4) for key, value in keys.items()}
        return tables | {"model": f"{{use: '{SEQUENCE_MODELS}:{model}'}}"}

    rows = []
    for model in ("Padded", "Jagged"):
        short, long = times_ms(case, 2, [settings(model, 10), settings(model, 200)])
        for what, first, second in zip(("The whole step", "The tables"), short, long, strict=True):
            rows.append((model, what, spread(first, "ms"), spread(second, "ms"), ratio(first, second)))
    publish(
        "Sequences",
        "microbatches sequences",
        "Four sequences of 1 to 10 ids, in tables of 100,000 rows and dim 32, batch 2,048, two workers. The model only "
        "sums each sequence. The tables' time is that of lookup, exchange and update. Padding is made for the model "
        "and counts as its time, so a model that asks for jagged sequences pays none.",
        table(["The model takes", "Time of", "`max_length: 10`", "`max_length: 200`", "Ratio"], rows),
    )


def bytes_sent(folder: Path) -> None:
    case = new_case(folder / "bytes", [Shape(10**6, dim=64)], model={"use": "deepfm", "args": {"top": [4]}})

    def in_a_run(workers: int, steps: int, exchange: str) -> int:
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        on_own_nodes = partial(forked_backend, nodes="abcd")  # the workers of one node would share memory instead
        run(case, workers, steps, backend=on_own_nodes, tables__C0__sharding="row_wise", tables__C0__exchange=exchange)
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before

    rows = []
    for exchange in ("auto", "pooled"):
        two, four = ((in_a_run(size, 25, exchange) - in_a_run(size, 5, exchange)) / (20 * BATCH) for size in (2, 4))
        rows.append((f"`{exchange}`", f"{two:,.0f}", f"{four:,.0f}", f"{four / two:.2f}"))
    publish(
        "Bytes of a row-wise table",
        "microbatches bytes",
        "Bytes a sample that all workers send, counted on the loopback interface as the difference between a run of 25 "
        "steps and one of 5. One row-wise table of a million rows and dim 64, one id a sample, batch 2,048, and a "
        "dense model of a few hundred parameters. Under `auto` the planner picks the rows exchange.",
        table(["`exchange`", "2 workers", "4 workers", "Ratio"], rows),
    )


def main() -> None:
    parts = {"cost": microbatch_cost, "sequences": sequence_cost, "bytes": bytes_sent}
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or parts:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
