"""The rules for whether a job may resume a checkpoint, or start from another run's checkpoint."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.checkpoint.history import History
from orchestrator.checkpoint.manifest import CheckpointRef, DataFileRecord, Origin
from orchestrator.data.sources import Sources
from orchestrator.errors import UserError
from orchestrator.job.changes import Change, changes
from orchestrator.job.schema import Job
from orchestrator.store import open_store

_MOST_SHOWN = 20


@dataclass(frozen=True)
class StartingPoint:
    """The checkpoint that a new run loads in place of the initial weights, until it has saved one of its own."""

    checkpoint: CheckpointRef
    #: The step of the new run at which training begins.
    step: int


def origin_of(job: Job, train: Sources, model_source: str | None) -> Origin:
    data = tuple(DataFileRecord(name=file.name, rows=file.rows, fingerprint=file.fingerprint) for file in train.files)
    text = None
    if (dialect := train.files[0].dialect) and not dialect.lines_before_data:
        found = {"names": tuple(filter(None, dialect.names)), "short_rows": dialect.short_rows or None}
        text = job.data.text.model_copy(update=found)
    return Origin(job=job, data=data, model_source=model_source, text=text)


def check_resume(run_dir: str, old: Origin, new: Origin) -> list[Change]:
    """Raise if the new job or data would change the model. Returns changes of learning rate, which are allowed."""
    found = changes(old.job, new.job)
    new_data = _data_changes(old, new)
    refused = [str(change) for change in found if not change.is_learning_rate] + new_data
    refused += _model_changes(run_dir, old, new)
    if refused:
        shown = refused[:_MOST_SHOWN]
        if len(refused) > _MOST_SHOWN:
            shown.append("...")
        way_out = "Undo that to resume it, or choose a new --run-dir. Nothing was touched."
        if new_data:
            way_out += f"\nTo train this model further on new data, set train.start_from: {run_dir} in the new run."
        raise UserError(
            f"{run_dir} holds a run that this job would change:\n" + "".join(f"  {line}\n" for line in shown) + way_out
        )
    return found


def resumed(run_dir: str, old: Origin, new: Origin) -> Origin:
    """Check a resume, and return `new` with the table sizes, statistics and vocabularies that the run already has."""
    job = new.job.with_rows({name: old.job.rows_of(name) for name in old.job.tables})
    kept = {"earlier_steps": old.earlier_steps, "statistics": old.statistics, "ids": old.ids}
    origin = new.model_copy(update=kept | {"job": job})
    check_resume(run_dir, old, origin)
    return origin


def parent_checkpoint(job: Job, warn: Callable[[str], None]) -> CheckpointRef | None:
    """Return the checkpoint of another run that `train.start_from` names, if it names one."""
    if job.train.start_from is None:
        return None
    store = open_store(job.train.start_from)
    return CheckpointRef(store.location, History(store, warn).at(job.train.start_from_step))


def start_from(origin: Origin, parent: CheckpointRef) -> tuple[Origin, StartingPoint]:
    """Check that this run can start from `parent`, and find the step at which it begins.

    The same job on the same data continues from the parent's step. Otherwise this run's steps count from 0.
    """
    manifest = parent.manifest
    old = manifest.origin
    found = [change for change in changes(old.job, origin.job) if not _grows_exact_table(change, origin.job)]
    refused = [str(change) for change in found if not change.keeps_state_valid]
    refused += _model_changes(parent.location, old, origin)
    if refused:
        raise UserError(
            f"train.start_from: the model in {parent.location} does not suit this job:\n"
            + "".join(f"  {line}\n" for line in refused[:_MOST_SHOWN])
            + "Keep its tables, columns, model and kinds of optimizer."
        )
    same_order = old.data == origin.data and not any(change.key.startswith(("train.", "data.")) for change in found)
    step = manifest.step if same_order else 0
    earlier_steps = old.earlier_steps + manifest.step - step
    origin = origin.model_copy(update={"earlier_steps": earlier_steps, "statistics": old.statistics})
    return origin, StartingPoint(parent, step)


def _grows_exact_table(change: Change, job: Job) -> bool:
    """A table with `ids: exact` may have more rows than in the parent run, or no limit, to make room for new ids."""
    size_keys = {f"tables.{name}.rows" for name, table in job.tables.items() if table.ids == "exact"}
    return change.key in size_keys and (change.new or math.inf) >= (change.old or 0)


def _model_changes(run_dir: str, old: Origin, new: Origin) -> list[str]:
    if None in (old.model_source, new.model_source) or old.model_source == new.model_source:
        return []
    return [f"model.use: the file's text differs from {run_dir}/model.py, which the run began with"]


def _data_changes(old: Origin, new: Origin) -> list[str]:
    before = {file.name: file for file in old.data}
    after = {file.name: file for file in new.data}
    lines = [f"data.train: {name} is gone" for name in before if name not in after]
    for name, file in after.items():
        if name not in before:
            lines.append(f"data.train: {name} is new")
        elif file.rows and before[name].rows and file.rows != before[name].rows:
            lines.append(f"data.train: {name} had {before[name].rows:,} rows and has {file.rows:,}")
        elif file != before[name]:
            lines.append(f"data.train: {name} has other content")
    return lines
