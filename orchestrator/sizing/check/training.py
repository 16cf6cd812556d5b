"""The last check: a small job with every sharding goes through two resizes and a kill, and must match plain PyTorch."""

import io
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from rich.console import Console

from orchestrator.checkpoint.history import History
from orchestrator.checkpoint.manifest import CheckpointRef
from orchestrator.control import commands
from orchestrator.driver import run
from orchestrator.errors import ShardwiseError, UserError
from orchestrator.events import read_events
from orchestrator.job.load import load_job
from orchestrator.job.schema import Job
from orchestrator.sizing.check.finding import Finding
from orchestrator.store import Store, open_store
from planner.specs import Sharding
from planner.units import counted, show_seconds

#: Runs a function on a node, and returns its result.
RunOnNode = Callable[..., Any]

_SHARDINGS = get_args(Sharding)
_ROWS = 4096
_BATCH = 64
_TOLERANCE = 1e-5
_STAGE_WITHIN_S = 120


def check_training(
    folder: Store, workers: int, environment: Mapping[str, str], run_on_node: RunOnNode, worker_node: str
) -> Finding:
    from orchestrator.cluster.actors import RayBackend

    columns = _made_up_samples()
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    folder.put("samples.parquet", [file.getvalue()])
    store = open_store(f"{folder.location}/run")
    job = _job(f"{folder.location}/samples.parquet", workers)
    said = io.StringIO()
    faults = _Faults(store, workers, run_on_node)
    try:
        with ThreadPoolExecutor(1) as thread, closing(faults):
            scripted = thread.submit(faults.inject)
            run.train(job, store.location, lambda job: closing(RayBackend(job, environment)), Console(file=said))
        scripted.result()
        manifest = History(store, said.write).newest()  # type: ignore[arg-type]
        assert manifest is not None
        difference = run_on_node(worker_node, _compare, CheckpointRef(store.location, manifest), columns)
    except ShardwiseError as error:
        last_lines = "".join(f"\n          {line}" for line in said.getvalue().splitlines()[-5:])
        fix = "Mend what the message names. For workers that cannot connect, allow all TCP ports between their hosts."
        return Finding("training", "failed", f"{error}{last_lines}", fix)

    events = read_events(store)
    pauses = [f"{one['event']} in {show_seconds(one['pause_s'])}" for one in events if "pause_s" in one]
    detail = (
        f"{manifest.step:,} steps on up to {counted(workers, 'worker')} ({', '.join(pauses)}) "
        f"ended {difference:.0e} from plain PyTorch"
    )
    if not difference <= _TOLERANCE:
        fix = f"That is above {_TOLERANCE:g}, so do not train here. Run the check on each node alone, to find which."
        return Finding("training", "failed", detail, fix)
    return Finding("training", "ok", detail)


def _made_up_samples() -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    columns: dict[str, np.ndarray] = {name: random.integers(_ROWS, size=16 * _BATCH) for name in _SHARDINGS}
    columns["x"] = random.normal(size=16 * _BATCH).astype(np.float32)
    columns["label"] = (columns["x"] + random.normal(size=16 * _BATCH) > 0).astype(np.float32)
    return columns


def _job(data: str, workers: int) -> Job:
    """It trains until it is stopped."""
    tables = {name: {"rows": _ROWS, "ids": "index", "sharding": name} for name in _SHARDINGS}
    tables["column_wise"]["column_blocks"] = 2
    # This has both exchanges run. The job has no microbatches, which would rule the pooled one out on GPUs.
    tables["row_wise"]["exchange"] = "rows"
    tables["table_row_wise"]["exchange"] = "pooled"
    return load_job(
        {
            "data": {"train": data, "label": "label", "dense": ["x"], "dense_transform": "none", "shuffle": False},
            "tables": tables,
            "model": {"use": "orchestrator.sizing.check.reference:SmoothModel"},
            "optimizer": {"sparse": {"type": "sgd", "lr": 0.05}, "dense": {"type": "sgd", "lr": 0.003}},
            "train": {"global_batch": _BATCH, "epochs": 10**9},
            "workers": {"min": 1, "max": workers, "wait_s": _STAGE_WITHIN_S},
            "checkpoint": {"every_s": 1},
        }
    )


def _compare(checkpoint: CheckpointRef, columns: Mapping[str, np.ndarray]) -> float:
    from orchestrator.sizing.check.reference import largest_difference

    return largest_difference(checkpoint, columns)


def _kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)


class _Faults:
    """Acts on the run from another thread, through the run folder, as a user would."""

    def __init__(self, store: Store, workers: int, run_on_node: RunOnNode) -> None:
        self._store = store
        self._workers = workers
        self._run_on_node = run_on_node
        self._run_has_ended = threading.Event()

    def inject(self) -> None:
        try:
            self._wait_for_steps(self._workers, "start")
            for size in (self._workers - 1, self._workers) if self._workers > 1 else ():
                commands.request_resize(self._store, size)
                self._wait_for_steps(size, f"resize to {counted(size, 'worker')}")
            self._wait(lambda: self._has_event("checkpoint"), "save a checkpoint")
            victim = self._wait_for_steps(self._workers, "go on training")["workers"][-1]
            self._run_on_node(victim["node"], _kill, victim["pid"])
            self._wait(lambda: self._has_event("recovered"), "recover from the loss of a worker")
            self._wait_for_steps(None, "train after the recovery")
        finally:
            with suppress(UserError):  # the run never began
                commands.request_stop(self._store)

    def close(self) -> None:
        self._run_has_ended.set()

    def _has_event(self, name: str) -> bool:
        return any(event["event"] == name for event in read_events(self._store))

    def _wait_for_steps(self, workers: int | None, stage: str) -> dict[str, Any]:
        """Wait until the run takes steps on so many workers, or on any number. Returns its status."""
        seen: list[dict[str, Any]] = []

        def has_stepped() -> bool:
            with suppress(UserError):  # the run has not taken its folder yet
                status = commands.read_status(self._store)
                if status["state"] == "training" and workers in (None, len(status["workers"])):
                    seen.append(status)
            return bool(seen) and seen[-1]["step"] > seen[0]["step"]

        self._wait(has_stepped, stage)
        return seen[-1]

    def _wait(self, condition: Callable[[], bool], stage: str) -> None:
        deadline = time.monotonic() + _STAGE_WITHIN_S
        while not condition():
            if self._run_has_ended.wait(self._store.poll_s):
                raise ShardwiseError(f"The job ended before it could {stage}.")
            if time.monotonic() > deadline:
                raise ShardwiseError(f"The job did not {stage} within {_STAGE_WITHIN_S} s.")
