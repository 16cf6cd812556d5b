"""Turns a run's checkpoints into scorers, each from the one before and the rows that have changed since."""

from collections.abc import Callable
from typing import Any

import numpy as np

from orchestrator.checkpoint.manifest import Manifest
from orchestrator.checkpoint.reader import read_file
from orchestrator.checkpoint.records import FOLDER, File
from orchestrator.checkpoint.scan import WeightScan
from orchestrator.data.vocabulary import Vocabulary
from orchestrator.job.workload import table_specs
from orchestrator.serving.export import chunks_of, dense_weights, describe, write_export
from orchestrator.serving.export_reader import ExportReader
from orchestrator.serving.scorer import Scorer
from orchestrator.serving.stored_code import check_visible_source, code_notice
from orchestrator.serving.temporary_export import scratch_store
from orchestrator.serving.weights import Changes, Weights, differing_rows
from orchestrator.store import FolderStore, Store
from orchestrator.store.scratch_arrays import ScratchArrays
from orchestrator.vocabularies import vocabulary_of
from planner.specs import TableSpec


class Follower:
    """Its scorers read only this machine's memory and disk, so they go on working if the run's storage fails."""

    def __init__(self, run: Store, copies: FolderStore, memory_bytes: float, say: Callable[[str], None]) -> None:
        """`copies` is a local folder for the vocabularies' files."""
        self._run = run
        self._copies = copies
        self._memory_bytes = memory_bytes
        self._say = say

    def load(self, manifest: Manifest) -> Scorer:
        """Makes a copy of the whole model. Its files are deleted at once, and freed when no scorer has them open."""
        check_visible_source(self._run, manifest.origin)
        with scratch_store() as folder:
            write_export(self._run, manifest, folder)
            reader = ExportReader(folder.location)
            if notice := code_notice(self._run.location, reader.job, manifest.origin.model_source is not None):
                self._say(notice)
            return Scorer(reader, reader.weights(self._memory_bytes))

    def advance(self, scorer: Scorer, old: Manifest, new: Manifest) -> Scorer:
        """`scorer` is that of `old`, and stays as it is."""
        if _all_but_weights(old) != _all_but_weights(new):
            return self.load(new)
        continues = old.base == new.base and new.deltas[: len(old.deltas)] == old.deltas
        scan = WeightScan(self._run, new, new.deltas[len(old.deltas) :] if continues else None)
        find_changes = _rows_of_deltas if continues else _differing_rows
        scratch = ScratchArrays()
        weights = {}
        for table in table_specs(new.origin.job):
            before = scorer.weights[table.name]
            weights[table.name] = before.with_changes(find_changes(scan, table, before, scratch), scratch)
        reader = scorer.reader.at_step(new.step, self._vocabularies(new))
        return Scorer(reader, weights, dense_weights(self._run, new), scorer.factory)

    def _vocabularies(self, manifest: Manifest) -> dict[str, Vocabulary]:
        """Copies the files that are new, and deletes the copies of those that have gone. Open ones stay readable."""
        mappings = manifest.origin.ids
        files = {one.key: one for ids in mappings.values() for one in ([ids] if isinstance(ids, File) else ids.files)}
        present = self._copies.list(FOLDER).keys()
        for key in files.keys() - present:
            self._copies.put(key, [read_file(self._run, files[key])], durable=False)
        for key in present - files.keys():
            self._copies.delete(key)
        return {name: vocabulary_of(self._copies.location, ids, is_verified=True) for name, ids in mappings.items()}


def _all_but_weights(manifest: Manifest) -> tuple[Any, ...]:
    """What a scorer keeps from the one before. The seed and the ranges give the rows that no layer holds."""
    origin = manifest.origin
    initial_rows = origin.job.train.seed, [table.init_range for table in origin.job.tables.values()]
    return describe(manifest) | {"step": None}, origin.model_code, origin.catalogue, initial_rows


def _rows_of_deltas(scan: WeightScan, table: TableSpec, before: Weights, scratch: ScratchArrays) -> Changes:
    numbers = scan.changed_rows(table)
    stored = scratch.empty((len(numbers), table.dim), np.dtype(table.parts[0].dtype))
    if len(table.blocks) > 1:  # a delta may have only some of a row's blocks
        stored[:] = before.stored(numbers)
    scan.overwrite(table, numbers, stored)
    return Changes(numbers, stored)


def _differing_rows(scan: WeightScan, table: TableSpec, before: Weights, scratch: ScratchArrays) -> Changes:
    """A new base does not say which of its rows have changed, and neither does a run that has gone back."""
    parts = []
    for rows in chunks_of(table):
        weights = scan.read(table, rows)
        places = np.flatnonzero(differing_rows(weights, before.stored(rows.numbers)))
        parts.append(Changes(rows.start + places, scratch.copy(weights[places])))
    numbers = np.concatenate([part.numbers for part in parts])
    stored = scratch.empty((len(numbers), table.dim), weights.dtype)
    return Changes(numbers, np.concatenate([part.stored for part in parts], out=stored))
