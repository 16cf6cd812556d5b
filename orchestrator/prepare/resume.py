"""May this job carry on from that checkpoint?"""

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
    """What a new run loads in place of the initial weights, until it has a checkpoint of its own."""

    checkpoint: CheckpointRef
    #: The step of this run that it stands for.
    step: int


def origin_of(job: Job, train: Sources, model_source: str | None) -> Origin:
    data = tuple(DataFileRecord(name=file.name, rows=file.rows, fingerprint=file.fingerprint) for file in train.files)
    text = None
    if (dialect := train.files[0].dialect) and not dialect.lines_before_data:
        found = {"names": tuple(filter(None, dialect.names)), "short_rows": dialect.short_rows or None}
        text = job.data.text.model_copy(update=found)
    return Origin(job=job, data=data, model_source=model_source, text=text)


def check_resume(run_dir: str, old: Origin, new: Origin) -> list[Change]:
    """Refuse what would change the model. Returns the new learning rates, which are allowed."""
    found = changes(old.job, new.job)
    new_data = _data_changes(old, new)
    refused = [str(change) for change in found if not change.is_learning_rate] + new_data
    refused += _model_changes(run_dir, old, new)
    if refused:
        shown = refused[:_MOST_SHOWN] + ["..."] * (len(refused) > _MOST_SHOWN)
        way_out = "Undo that to resume it, or choose a new --run-dir. Nothing was touched."
        if new_data:
            way_out += f"\nTo train this model further on new data, set train.start_from: {run_dir} in the new run."
        raise UserError(
            f"{run_dir} holds a run that this job would change:\n" + "".join(f"  {line}\n" for line in shown) + way_out
        )
    return found


def resumed(run_dir: str, old: Origin, new: Origin) -> Origin:
    """The new job, with all that the run has worked out before."""
    job = new.job.with_rows({name: old.job.rows_of(name) for name in old.job.tables})
    kept = {"earlier_steps": old.earlier_steps, "statistics": old.statistics, "ids": old.ids}
    check_resume(run_dir, old, origin := new.model_copy(update=kept | {"job": job}))
    return origin


def parent_checkpoint(job: Job, warn: Callable[[str], None]) -> CheckpointRef | None:
    """The checkpoint of another run that `train.start_from` names."""
    if job.train.start_from is None:
        return None
    store = open_store(job.train.start_from)
    return CheckpointRef(store.location, History(store, warn).at(job.train.start_from_step))


def start_from(origin: Origin, parent: CheckpointRef) -> tuple[Origin, StartingPoint]:
    """Check that this run can start from `parent`, and find the step that it stands for in this run.

    The same job on the same data goes on from that step. Otherwise this run's steps count from 0.
    """
    manifest = parent.manifest
    old = manifest.origin
    # An exact table may have more rows, for new ids.
    roomy = {f"tables.{name}.rows" for name, table in origin.job.tables.items() if table.ids == "exact"}
    found = [c for c in changes(old.job, origin.job) if not (c.key in roomy and (c.new or math.inf) >= (c.old or 0))]
    refused = [str(change) for change in found if not change.keeps_the_shape] + _model_changes(
        parent.location, old, origin
    )
    if refused:
        raise UserError(
            f"train.start_from: the model in {parent.location} does not suit this job:\n"
            + "".join(f"  {line}\n" for line in refused[:_MOST_SHOWN])
            + "Keep its tables, columns, model and kinds of optimizer."
        )
    same_order = old.data == origin.data and not any(change.key.startswith(("train.", "data.")) for change in found)
    step = manifest.step if same_order else 0
    earlier_steps = old.earlier_steps + manifest.step - step
    return origin.model_copy(update={"earlier_steps": earlier_steps, "statistics": old.statistics}), StartingPoint(
        parent, step
    )


def _model_changes(run_dir: str, old: Origin, new: Origin) -> list[str]:
    if None in (old.model_source, new.model_source) or old.model_source == new.model_source:
        return []
    return [f"model.use: the file's text differs from {run_dir}/model.py, which the run began with"]


def _data_changes(old: Origin, new: Origin) -> list[str]:
    before, after = {file.name: file for file in old.data}, {file.name: file for file in new.data}
    lines = [f"data.train: {name} is gone" for name in before if name not in after]
    for name, file in after.items():
        if name not in before:
            lines.append(f"data.train: {name} is new")
        elif file.rows and before[name].rows and file.rows != before[name].rows:
            lines.append(f"data.train: {name} had {before[name].rows:,} rows and has {file.rows:,}")
        elif file != before[name]:
            lines.append(f"data.train: {name} has other content")
    return lines
