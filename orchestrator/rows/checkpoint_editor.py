"""Change a checkpoint's rows with no workers: the change is one more layer, under a new manifest."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from orchestrator.checkpoint import tensorfile
from orchestrator.checkpoint.fill import read_rows
from orchestrator.checkpoint.history import History
from orchestrator.checkpoint.manifest import CheckpointRef, File, Layer, Manifest, Point, remembered
from orchestrator.checkpoint.reader import files_of, read_file
from orchestrator.checkpoint.retention import Retention
from orchestrator.checkpoint.writer import new_folder, write_layer, write_rows
from orchestrator.control.lease import RunLease
from orchestrator.control.request_queue import Arrays, Request
from orchestrator.job.schema import Workers
from orchestrator.job.workload import table_specs
from orchestrator.rows.edits import carry_out
from orchestrator.store import Store

#: So many small layers at the end of a chain are written anew as one.
_MERGED_LAYERS, _MERGED_BYTES = 16, 2**26


@contextmanager
def held(history: History) -> Iterator[tuple[Store, Retention]]:
    """Keep drivers and other editors out of a folder. Raises TakenError if one is in."""
    lease = RunLease(history.store, Workers(), editor=True)
    before = lease.before.status["state"] if lease.before else None
    history.expect(lease.inventory.last_committed)
    failure: Exception | None = None
    with lease.held():
        try:
            yield lease.store, Retention(lease.store, history, lease.inventory, lease.publish_inventory)
        except Exception as error:  # an edit that fails changes nothing, so the run itself has not failed
            failure = error
        step = max(history.points(), default=Point(0)).step
        lease.publish(before if before in ("finished", "failed") else "stopped", step, [])
    if failure:
        raise failure


class CheckpointDraft:
    """A checkpoint, and the files that are being written on top of it."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._manifest = store, manifest
        self._tables = {table.name: table for table in table_specs(manifest.origin.job)}
        self._folder, self._files = new_folder(manifest.step), list[File]()

    def read(self, table: str, index: np.ndarray) -> Arrays:
        return read_rows(CheckpointRef(self._store.location, self._manifest), self._tables[table], index)

    def write(self, table: str, index: np.ndarray, parts: Mapping[str, np.ndarray]) -> None:
        key = f"{self._folder}/rows-0-{len(self._files)}.safetensors"
        self._files.append(write_rows(self._store, key, table, index, parts))

    def layer(self) -> Layer:
        return write_layer(self._store, self._folder, self._files)


def edit(
    store: Store, retention: Retention, manifest: Manifest, request: Request, chunks: Iterable[Arrays], next_step: bool
) -> Manifest:
    """In a folder that is `held`. With `next_step` it counts as a step, as for a table that no run trains."""
    try:
        draft = CheckpointDraft(store, manifest)
        carry_out(request, chunks, draft, manifest.origin, manifest.step)
        deltas = _shortened(store, manifest.model_copy(update={"deltas": (*manifest.deltas, draft.layer())}))
        step = manifest.step + next_step
        number = max((point.edit + 1 for point in retention.points() if point.step == step), default=0)
        changed: dict[str, Any] = {
            "step": step,
            "edit": number,
            "deltas": deltas,
            "requests": remembered(manifest, [request.name]),
        }
        if manifest.eval_state:  # what was measured no longer holds for this step
            changed["eval_state"] = manifest.eval_state.model_copy(update={"metrics": {}})
        retention.commit(edited := manifest.model_copy(update=changed))
    except BaseException:
        retention.clear_unfinished()
        raise
    retention.prune(manifest.origin.job.checkpoint.keep, only_edits=manifest.dense is not None)
    return edited


def _shortened(store: Store, manifest: Manifest) -> tuple[Layer, ...]:
    small = int(np.searchsorted(np.cumsum([layer.bytes for layer in manifest.deltas[::-1]]), _MERGED_BYTES))
    if small < _MERGED_LAYERS:
        return manifest.deltas
    indexes: dict[str, list[np.ndarray]] = {}
    for file in (file for layer in manifest.deltas[-small:] for file in files_of(store, layer)):
        arrays = tensorfile.decode(read_file(store, file))
        for rows in file.ranges:
            indexes.setdefault(rows.table, []).append(arrays[f"{rows.table}.rows"])
    draft = CheckpointDraft(store, manifest)
    for table, found in indexes.items():
        draft.write(table, index := np.unique(np.concatenate(found)), draft.read(table, index))
    return (*manifest.deltas[:-small], draft.layer())
