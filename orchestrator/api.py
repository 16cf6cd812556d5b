"""What the commands do, as functions. Each imports what it needs when it is called."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from orchestrator.argument_names import names_arguments, translated
from orchestrator.errors import UserError, warn
from orchestrator.signals import unwind_on_signals

if TYPE_CHECKING:
    from orchestrator.job.schema import Job
    from orchestrator.serving.model import Model
    from orchestrator.serving.scoring import Scoring

Place = str | os.PathLike[str]
#: A job file, or what one would hold; paths in the latter are relative to the working folder.
JobLike = Place | Mapping[str, Any]
#: A count, or a range as (MIN, MAX) or "MIN:MAX".
Workers = int | tuple[int, int] | str | None
#: Values by dotted key, or KEY=VALUE as `--set` takes it.
Overrides = Mapping[str, Any] | Sequence[str] | None


@names_arguments
def plan(
    job: JobLike, workers: Workers = None, cluster: Place | None = None, overrides: Overrides = None
) -> dict[str, Any]:
    """The dry run, as `plan --json` prints it. `cluster` is a Ray launcher file."""
    from orchestrator.sizing.dry_run import dry_run

    name = Path("job" if isinstance(job, Mapping) else _text(job))
    return dry_run(name, _loaded(job, workers, overrides), None if cluster is None else Path(cluster))


@names_arguments
def train(
    job: JobLike, run_dir: Place, workers: Workers = None, address: str | None = None, overrides: Overrides = None
) -> dict[str, Any] | None:
    """Train or resume. Returns the result, or None if the run was stopped.

    It uses the Ray that this process has joined, or else the one at `address` or `RAY_ADDRESS`, or else a private one.
    """
    loaded = _loaded(job, workers, overrides)
    from orchestrator.cluster import connection
    from orchestrator.driver import run
    from orchestrator.telemetry import progress

    console = progress.stderr_console()
    return run.train(loaded, _text(run_dir), partial(connection.ray_backend, address), console)


@names_arguments
def report(run: Place) -> str:
    """A page about a running or finished job, as HTML."""
    from orchestrator.store import open_store
    from orchestrator.telemetry.report import report as page_of

    return page_of(open_store(_text(run)))


def load(folder: Place, memory_bytes: int = 2**28) -> "Model":
    """An export, ready to score raw rows. This runs the `model.py` in it, if it has one, and says so."""
    from orchestrator.serving.model import Model

    if not isinstance(memory_bytes, int | float):
        raise UserError(f"memory_bytes is a number, such as 2**30, and not {memory_bytes!r:.60}.")
    return Model(_text(folder), memory_bytes)


@names_arguments
def evaluate(
    run: Place,
    data: Place,
    *,
    user_column: str | None = None,
    step: int | None = None,
    best: bool = False,
    skip_bad_rows: int | None = None,
    overrides: Overrides = None,
    address: str | None = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """The metrics of a run or an export on some files: here, on a cluster at `address`, or on `workers` processes."""
    scoring = _scoring(run, step, best, skip_bad_rows, overrides, address, workers)
    with unwind_on_signals():
        return scoring.evaluate(_text(data), user_column)


@names_arguments
def predict(
    run: Place,
    data: Place,
    output: Place,
    *,
    keep: Sequence[str] = (),
    step: int | None = None,
    best: bool = False,
    skip_bad_rows: int | None = None,
    overrides: Overrides = None,
    address: str | None = None,
    workers: int | None = None,
) -> int:
    """Write a Parquet file with a prediction for each row of `data`, and the columns to `keep`. Returns its rows."""
    scoring = _scoring(run, step, best, skip_bad_rows, overrides, address, workers)
    with unwind_on_signals():
        return scoring.predict(_text(data), _local(output), [keep] if isinstance(keep, str) else keep)


@names_arguments
def export(
    run: Place,
    folder: Place,
    *,
    step: int | None = None,
    edit: int | None = None,
    best: bool = False,
    quantize: Literal["int8", "int4"] | None = None,
    eval_data: Place | None = None,
    format: Literal["safetensors", "dcp"] = "safetensors",
) -> dict[str, Any]:
    """Write a checkpoint as one whole model. Returns its `step` and `bytes`, and what quantizing saved and cost."""
    from orchestrator.checkpoint.history import Choice
    from orchestrator.serving.export_command import ship
    from orchestrator.store import open_store

    data = None if eval_data is None else _text(eval_data)

    def say(line: str) -> None:
        warn(translated(line, [run, folder, eval_data]))

    with unwind_on_signals():
        return ship(open_store(_text(run)), _local(folder), Choice(step, edit, best), quantize, data, format, say)


def _loaded(job: JobLike, workers: Workers, overrides: Overrides) -> "Job":
    from orchestrator.job.load import load_job

    source = job if isinstance(job, Mapping) else Path(_text(job))
    count = ":".join(map(str, workers)) if isinstance(workers, tuple) else workers
    return load_job(source, _as_flags(overrides), None if count is None else str(count))


def _as_flags(overrides: Overrides) -> Sequence[str]:
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else overrides or ()
    return [f"{key}={json.dumps(value, default=_text, ensure_ascii=False)}" for key, value in overrides.items()]


def _text(place: Place) -> str:
    if not isinstance(place, str | os.PathLike):
        raise UserError(
            f"A path is needed, and not {place!r:.60}. For rows in memory, use shardwise.load(...).predict."
        )
    return os.fspath(place)


def _scoring(
    run: Place,
    step: int | None,
    best: bool,
    skip_bad_rows: int | None,
    overrides: Overrides,
    address: str | None,
    workers: int | None,
) -> "Scoring":
    from orchestrator.checkpoint.history import Choice
    from orchestrator.serving.scoring import Scoring, in_this_process

    address = address or (None if workers else os.environ.get("RAY_ADDRESS"))
    if address and workers:
        raise UserError("Give an address, to use all of a cluster's CPUs, or a number of workers on this machine.")
    start_workers = in_this_process
    if address or (workers or 1) > 1:
        from orchestrator.cluster.connection import ray_tasks

        start_workers = partial(ray_tasks, address or "local", workers or 1)
    return Scoring(
        location=_text(run),
        warn=warn,
        choice=Choice(step, None, best),
        start_workers=start_workers,
        on_cluster=bool(address),
        skip_bad_rows=skip_bad_rows,
        overrides=_as_flags(overrides),
    )


def _local(place: Place) -> Path:
    if "://" in _text(place):
        raise UserError(f"{place}: this is written to a path on this machine. Copy it there afterwards.")
    return Path(place).expanduser().absolute()
