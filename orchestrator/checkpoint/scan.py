"""Reads the weights of all of a checkpoint's tables, one after another, and each of its files only once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from orchestrator.checkpoint import tensorfile
from orchestrator.checkpoint.fill import read_range
from orchestrator.checkpoint.manifest import CheckpointRef, Layer, Manifest
from orchestrator.checkpoint.reader import files_of, read_file
from orchestrator.checkpoint.records import File
from orchestrator.store import Store
from orchestrator.store.scratch_arrays import ScratchArrays
from planner.plan import Rows
from planner.specs import TableSpec

#: The numbers of the rows that a file has of one range, or None if it has all of them, and their weights.
_Stored = tuple[np.ndarray | None, np.ndarray]


class WeightScan:
    """A file holds ranges of several tables. Those that are not needed yet wait in memory, or else on the local disk.

    Each table is read once: either by `read` in ascending ranges, or by `changed_rows` and then `overwrite`.
    """

    def __init__(self, store: Store, manifest: Manifest, layers: Sequence[Layer] | None = None) -> None:
        """`layers` are some of the checkpoint's, by default all."""
        self._store = store
        self._without_files = CheckpointRef(store.location, manifest, files=())
        #: Each block's stored ranges, oldest first.
        self._ranges: dict[str, list[tuple[File, Rows]]] = defaultdict(list)
        for layer in manifest.layers if layers is None else layers:
            for file in files_of(store, layer):
                for rows in file.ranges:
                    self._ranges[rows.table].append((file, rows))
        self._waiting: dict[tuple[str, Rows], _Stored] = {}
        self._scratch = ScratchArrays()

    def read(self, table: TableSpec, rows: Rows) -> np.ndarray:
        weights = read_range(self._without_files, table, rows, ["weight"])["weight"]
        for columns, numbers, values in self._parts(table, rows):
            if isinstance(numbers, Rows):
                weights[numbers.within(rows), columns] = values
            else:
                weights[numbers - rows.start, columns] = values
        return weights

    def changed_rows(self, table: TableSpec) -> np.ndarray:
        """The numbers of the rows that the layers hold, in ascending order."""
        found = [np.empty(0, np.int64)]
        for block in table.blocks:
            for file, rows in self._ranges[block.name]:
                index, _ = self._stored(file, rows)
                found.append(rows.numbers if index is None else index)
        return np.unique(np.concatenate(found))

    def overwrite(self, table: TableSpec, changed: np.ndarray, weights: np.ndarray) -> None:
        """`weights` has the `changed_rows` as they were before the layers."""
        for columns, numbers, values in self._parts(table, Rows(table.name, 0, table.rows)):
            weights[changed.searchsorted(numbers.numbers if isinstance(numbers, Rows) else numbers), columns] = values

    def _parts(self, table: TableSpec, rows: Rows) -> Iterator[tuple[slice, Rows | np.ndarray, np.ndarray]]:
        """Yields the columns, the rows and the weights of all that is stored of these rows, oldest first."""
        for block in table.blocks:
            columns = block.block.columns(table.dim)
            for file, stored in self._ranges[block.name]:
                if not (overlap := stored & Rows(block.name, rows.start, rows.stop)):
                    continue
                index, weights = self._stored(file, stored)
                if index is None:
                    yield columns, overlap, weights[overlap.within(stored)]
                else:
                    own = slice(*index.searchsorted([overlap.start, overlap.stop]))
                    yield columns, index[own], weights[own]
                if stored.stop <= rows.stop:
                    del self._waiting[file.key, stored]

    def _stored(self, file: File, rows: Rows) -> _Stored:
        if (file.key, rows) not in self._waiting:
            arrays = tensorfile.decode(read_file(self._store, file))
            for own in file.ranges:
                index = arrays.get(f"{own.table}.rows")
                weights = self._scratch.copy(arrays[f"{own.table}.weight"])
                self._waiting[file.key, own] = None if index is None else self._scratch.copy(index), weights
        return self._waiting[file.key, rows]
