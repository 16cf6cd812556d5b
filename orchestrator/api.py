"""The Python API, which the commands call too. Each function imports what it needs only when it is called."""

import inspect
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from orchestrator.argument_names import names_arguments, translated
from orchestrator.errors import UserError, warn
from orchestrator.events import OnEvent
from orchestrator.serving.server import Limits
from orchestrator.signals import unwind_on_signals

if TYPE_CHECKING:
    from fastapi import FastAPI

    from orchestrator.job.schema import Job
    from orchestrator.serving.model import Model
    from orchestrator.serving.outputs import Output
    from orchestrator.serving.scoring import Scoring
    from orchestrator.store import Store

PathLike = str | os.PathLike[str]
#: The path of a job file, or its content as a mapping. Paths in a mapping are relative to the working directory.
#: There, and in overrides, `data.train` and `data.eval` may also be a DataFrame, an Arrow table or a Ray Dataset.
JobLike = PathLike | Mapping[str, Any]
#: A count, or a range as (MIN, MAX) or "MIN:MAX".
Workers = int | tuple[int, int] | str | None
#: Values by dotted key, or KEY=VALUE as `--set` takes it.
Overrides = Mapping[str, Any] | Sequence[str] | None


@names_arguments
def plan(
    job: JobLike,
    workers: Workers = None,
    cluster: PathLike | None = None,
    overrides: Overrides = None,
    *,
    gpus_per_node: int | None = None,
    samples: int | None = None,
    price: float | None = None,
) -> dict[str, Any]:
    """Plan a job without training, and return what `plan --json` prints.

    `cluster` is a Ray launcher file. `samples` are those of an epoch, and `price` is that of one node for an hour.
    """
    from orchestrator.sizing.dry_run import Options, dry_run

    for flag, count in (("--gpus-per-node", gpus_per_node), ("--samples", samples)):
        if count is not None and not (isinstance(count, int) and count >= 1):
            raise UserError(f"{flag} must be a whole number from 1 up, not {count!r:.60}.")
    if price is not None and not (isinstance(price, int | float) and 0 <= price < math.inf):
        raise UserError(f"--price must be a number from 0 up, not {price!r:.60}.")
    name = Path("job" if isinstance(job, Mapping) else _path_text(job))
    options = Options(None if cluster is None else Path(cluster), gpus_per_node, samples, price)
    loaded, tables = _load_job(job, workers, overrides)
    with ExitStack() as stack:
        if tables:
            from orchestrator.serving.temporary_export import scratch_store

            loaded = _with_files(stack, loaded, tables, stack.enter_context(scratch_store()))
        return dry_run(name, loaded, options)


@names_arguments
def train(
    job: JobLike,
    run_dir: PathLike,
    workers: Workers = None,
    address: str | None = None,
    overrides: Overrides = None,
    *,
    on_event: OnEvent | None = None,
) -> dict[str, Any] | None:
    """Train or resume. Returns the result, or None if the run was stopped.

    It uses the Ray cluster that this process has joined, or else the one at `address` or `RAY_ADDRESS`. Without any of
    these, it starts a local Ray.

    `on_event` is called on this thread with each event, once that is in `events.jsonl`. If it raises, the run saves and
    stops, and the exception is raised here. The exception `StopTraining` only stops the run.
    """
    if on_event is not None and (not callable(on_event) or inspect.iscoroutinefunction(on_event)):
        raise UserError(f"on_event is a plain function that takes an event's dict, and not {on_event!r:.60}.")
    loaded, tables = _load_job(job, workers, overrides)
    from orchestrator.cluster import connection
    from orchestrator.driver import run
    from orchestrator.prepare.run_folder import open_run_folder
    from orchestrator.telemetry import progress

    loaded = connection.fitted_to_reservation(loaded)
    console = progress.stderr_console()
    with ExitStack() as stack:
        if tables:
            loaded = _with_files(stack, loaded, tables, open_run_folder(_path_text(run_dir)))
        return run.train(loaded, _path_text(run_dir), partial(connection.ray_backend, address), console, on_event)


@names_arguments
def report(run: PathLike | Sequence[PathLike], *more_runs: PathLike) -> str:
    """Return a report on a running or finished job, as an HTML page. Several runs are shown side by side."""
    from orchestrator.store import open_store
    from orchestrator.telemetry.comparison import comparison
    from orchestrator.telemetry.report import report as render_report

    runs = [*run, *more_runs] if isinstance(run, list | tuple) else [run, *more_runs]
    stores = []
    for one in runs:
        if not isinstance(one, str | os.PathLike):
            raise UserError(f"A run is the path of its folder, and not {one!r:.60}.")
        stores.append(open_store(os.fspath(one)))
    if not stores:
        raise UserError("The list of runs is empty. Give at least one run folder.")
    return render_report(stores[0]) if len(stores) == 1 else comparison(stores)


def load(
    folder: PathLike, memory_bytes: int = 2**28, *, threads: int | None = None, verify_all: bool = False
) -> "Model":
    """Load an export for scoring raw rows. If the export has a `model.py`, this runs it and prints a notice.

    A call uses `threads` of torch's threads. By default that is one for up to 1,024 rows, and else torch's own number.
    With `verify_all`, the tables beyond `memory_bytes` are read once too, to compare them with their checksums.
    """
    from orchestrator.serving.model import Model

    return Model(_path_text(folder), _checked_memory(memory_bytes), threads=threads, verify_all=verify_all)


@names_arguments
def serving_app(
    run: PathLike,
    *,
    token: str | None = None,
    catalogue: PathLike | None = None,
    memory_bytes: int = 2**28,
    threads: int = 1,
    max_body_bytes: int = Limits.max_body_bytes,
    max_rows: int = Limits.max_rows,
    max_requests: int = Limits.max_requests,
) -> "FastAPI":
    """Load a run or an export, and return the app of `shardwise serve`, for Ray Serve or any other ASGI server.

    It follows a run's checkpoints for as long as the server runs it. With a `token`, requests must carry that.
    """
    limits = Limits(max_body_bytes, max_rows, max_requests)
    if token is not None and not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token)):
        raise UserError("A token is text of at least one character, in ASCII and without spaces.")
    from orchestrator.serving.server.app import build_app
    from orchestrator.serving.server.preparing import Preparer
    from orchestrator.serving.server.source import open_source
    from orchestrator.serving.threads import check_threads

    check_threads(threads)
    prepare = Preparer(None if catalogue is None else _path_text(catalogue), threads)
    return build_app(open_source(_path_text(run), _checked_memory(memory_bytes), prepare, warn), limits, token, threads)


def _checked_memory(memory_bytes: int) -> int:
    if not isinstance(memory_bytes, int | float):
        raise UserError(f"memory_bytes is a number, such as 2**30, and not {memory_bytes!r:.60}.")
    return memory_bytes


@names_arguments
def evaluate(
    run: PathLike,
    data: PathLike,
    *,
    user_column: str | None = None,
    step: int | None = None,
    best: bool = False,
    skip_bad_rows: int | None = None,
    overrides: Overrides = None,
    address: str | None = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Return the metrics of a run or an export on the files at `data`.

    The work runs in this process, on the Ray cluster at `address`, or in `workers` processes on this machine.
    """
    scoring = _scoring(run, step, best, skip_bad_rows, overrides, address, workers)
    with unwind_on_signals():
        return scoring.evaluate([_path_text(data)], user_column)


@names_arguments
def predict(
    run: PathLike,
    data: PathLike,
    output: PathLike,
    *,
    keep: Sequence[str] = (),
    step: int | None = None,
    best: bool = False,
    skip_bad_rows: int | None = None,
    overrides: Overrides = None,
    address: str | None = None,
    workers: int | None = None,
) -> int:
    """Write a Parquet file with the columns in `keep` and a prediction for each row. Returns the number of rows."""
    from orchestrator.serving.outputs import Predictions

    scoring = _scoring(run, step, best, skip_bad_rows, overrides, address, workers)
    return _write_rows(scoring, Predictions(), data, output, keep)


@names_arguments
def recommend(
    run: PathLike,
    data: PathLike,
    output: PathLike,
    *,
    k: int = 10,
    catalogue: PathLike | None = None,
    keep: Sequence[str] = (),
    step: int | None = None,
    best: bool = False,
    skip_bad_rows: int | None = None,
    overrides: Overrides = None,
    address: str | None = None,
    workers: int | None = None,
) -> int:
    """Write a Parquet file with each row's best `k` `items` and their `scores`. Returns the number of rows.

    The items come from the files at `catalogue`, or else from those that the model was trained on.
    """
    from orchestrator.serving.outputs import Recommendations

    scoring = _scoring(run, step, best, skip_bad_rows, overrides, address, workers)
    return _write_rows(
        scoring, Recommendations(k, None if catalogue is None else _path_text(catalogue)), data, output, keep
    )


@names_arguments
def embed(
    run: PathLike,
    data: PathLike | None,
    output: PathLike,
    *,
    side: Literal["item", "query"],
    keep: Sequence[str] = (),
    step: int | None = None,
    best: bool = False,
    skip_bad_rows: int | None = None,
    overrides: Overrides = None,
    address: str | None = None,
    workers: int | None = None,
) -> int:
    """Write a Parquet file with each row's `vector` as an item or as a query. Returns the number of rows.

    Without `data`, it has the `item` and the `vector` of all items that the model was trained on.
    """
    from orchestrator.serving.outputs import Vectors

    scoring = _scoring(run, step, best, skip_bad_rows, overrides, address, workers)
    if data is not None:
        return _write_rows(scoring, Vectors(side), data, output, keep)
    if side != "item":
        raise UserError("Without data, embed writes all items. For queries, give their rows as data.")
    if keep or overrides or address or workers or skip_bad_rows is not None:
        raise UserError(
            "Without data, embed writes all items in one process. Give data, or leave out the options for kept "
            "columns, overrides, bad rows and workers."
        )
    with unwind_on_signals():
        return scoring.write_all_items(_local_path(output))


def _write_rows(scoring: "Scoring", kind: "Output", data: PathLike, output: PathLike, keep: Sequence[str]) -> int:
    with unwind_on_signals():
        return scoring.write(kind, _path_text(data), _local_path(output), [keep] if isinstance(keep, str) else keep)


@names_arguments
def export(
    run: PathLike,
    folder: PathLike,
    *,
    step: int | None = None,
    edit: int | None = None,
    best: bool = False,
    quantize: Literal["int8", "int4"] | None = None,
    eval_data: PathLike | None = None,
    format: Literal["safetensors", "dcp", "onnx", "pt2"] = "safetensors",
    since: PathLike | None = None,
    graph_table_bytes: int | None = None,
) -> dict[str, Any]:
    """Write a checkpoint as one unsharded model, or with `since` only what differs from that earlier export.

    Returns its `step`, its `bytes`, and what has been measured, such as the effect of quantizing.
    """
    from orchestrator.checkpoint.history import Choice
    from orchestrator.serving.export_command import Options, run_export
    from orchestrator.store import open_store

    data, base = (None if path is None else _path_text(path) for path in (eval_data, since))
    options = Options(quantize, data, format, base, graph_table_bytes)

    def warn_translated(line: str) -> None:
        warn(translated(line, [run, folder, eval_data, since]))

    with unwind_on_signals():
        choice = Choice(step, edit, best)
        return run_export(open_store(_path_text(run)), _local_path(folder), choice, options, warn_translated)


@names_arguments
def apply(export: PathLike, update: PathLike, folder: PathLike) -> dict[str, Any]:
    """Write the export that an update leads to. `folder` may be `export` itself. Returns its `step` and `bytes`."""
    from orchestrator.serving.export_command import run_apply

    with unwind_on_signals():
        return run_apply(_path_text(export), _path_text(update), _local_path(folder))


def _load_job(job: JobLike, workers: Workers, overrides: Overrides) -> tuple["Job", dict[str, Any]]:
    """Also returns the rows in memory that stand for `train` or `eval`, in whose place the job has a dummy path."""
    from orchestrator.job.load import load_job

    tables = {}
    for role in ("train", "eval"):
        if isinstance(job, Mapping) and isinstance(data := job.get("data"), Mapping) and _is_table(data.get(role)):
            tables[role] = data[role]
            job = {**job, "data": {**data, role: "in-memory"}}
        if isinstance(overrides, Mapping) and _is_table(overrides.get(key := f"data.{role}")):
            tables[role] = overrides[key]
            overrides = {**overrides, key: "in-memory"}
    source = job if isinstance(job, Mapping) else Path(_path_text(job))
    count = ":".join(map(str, workers)) if isinstance(workers, tuple) else workers
    loaded = load_job(source, _as_flags(overrides), None if count is None else str(count))
    # An override may have put a path in the place of the job's own rows.
    return loaded, {
        role: rows for role, rows in tables.items() if str(getattr(loaded.data, role)).endswith("in-memory")
    }


def _is_table(value: Any) -> bool:
    return hasattr(value, "__arrow_c_stream__") or type(value).__module__.startswith("ray.data")


def _with_files(stack: ExitStack, job: "Job", tables: Mapping[str, Any], store: "Store") -> "Job":
    from orchestrator.prepare.data_in_memory import stored_as_files

    return stack.enter_context(stored_as_files(job, tables, store))


def _as_flags(overrides: Overrides) -> Sequence[str]:
    """Return the overrides as KEY=VALUE strings, the form that `--set` takes."""
    if isinstance(overrides, str):
        return [overrides]
    if not isinstance(overrides, Mapping):
        return overrides or ()
    from orchestrator.job.python_values import as_plain_values

    return [f"{key}={json.dumps(as_plain_values(value, key), ensure_ascii=False)}" for key, value in overrides.items()]


def _path_text(path: PathLike) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UserError(
            f"A path is needed, and not {path!r:.60}. Write rows in memory to a Parquet file, or score them with "
            "shardwise.load(...).predict."
        )
    return os.fspath(path)


def _scoring(
    run: PathLike,
    step: int | None,
    best: bool,
    skip_bad_rows: int | None,
    overrides: Overrides,
    address: str | None,
    workers: int | None,
) -> "Scoring":
    from orchestrator.checkpoint.history import Choice
    from orchestrator.serving.scoring import Scoring, in_this_process

    if not address and not workers:
        address = os.environ.get("RAY_ADDRESS")
    if address and workers:
        raise UserError("Give an address, to use all of a cluster's CPUs, or a number of workers on this machine.")
    start_workers = in_this_process
    if address or (workers or 1) > 1:
        from orchestrator.cluster.connection import ray_tasks

        start_workers = partial(ray_tasks, address or "local", workers or 1)
    return Scoring(
        location=_path_text(run),
        warn=warn,
        choice=Choice(step, None, best),
        start_workers=start_workers,
        on_cluster=bool(address),
        skip_bad_rows=skip_bad_rows,
        overrides=_as_flags(overrides),
    )


def _local_path(path: PathLike) -> Path:
    if "://" in _path_text(path):
        raise UserError(f"{path}: this is written to a path on this machine. Copy it there afterwards.")
    return Path(path).expanduser().absolute()
