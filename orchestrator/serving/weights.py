"""One table of a loaded model: the rows of its file, and those that have changed since the file was written."""

import os
import weakref
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
from numba import types

from orchestrator.data.records import read_at
from orchestrator.errors import UserError
from orchestrator.serving import quantize
from orchestrator.store.scratch_arrays import ScratchArrays


class Changes(NamedTuple):
    #: Row numbers in ascending order, and those rows in the form that the file has them in.
    numbers: np.ndarray
    stored: np.ndarray


class TableFile:
    """Rows are read on demand and take no memory here, unless `load_into_memory` is called."""

    def __init__(self, path: Path, shape: tuple[int, int], dtype: np.dtype) -> None:
        self.shape = shape
        self.dtype = dtype
        # The file stays open, so this object keeps reading the same weights even if a new export replaces it.
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._start = 8 + int.from_bytes(os.pread(self._descriptor, 8, 0), "little")
        self.size_bytes = shape[0] * shape[1] * dtype.itemsize
        if os.fstat(self._descriptor).st_size != self._start + self.size_bytes:
            raise wrong_size(path)
        self._in_memory: np.ndarray | None = None

    def mapped(self) -> np.ndarray:
        return np.memmap(self._path, self.dtype, "c", self._start, self.shape)

    def load_into_memory(self) -> None:
        self._in_memory = self._read(np.arange(self.shape[0]))

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        if self._in_memory is not None:
            return self._in_memory.take(numbers, axis=0)
        if (numbers[1:] > numbers[:-1]).all():
            return self._read(numbers)
        distinct, places = np.unique(numbers, return_inverse=True)
        return self._read(distinct)[places]

    def overwrite(self, changes: Changes) -> None:
        """Changes the rows in memory, or else in the file, which must be this process's own copy."""
        if self._in_memory is not None:
            self._in_memory[changes.numbers] = changes.stored
        else:
            np.memmap(self._path, self.dtype, "r+", self._start, self.shape)[changes.numbers] = changes.stored

    @property
    def _path(self) -> str:
        return f"/proc/self/fd/{self._descriptor}"

    def _read(self, numbers: np.ndarray) -> np.ndarray:
        stored = np.empty((len(numbers), self.shape[1]), self.dtype)
        _read_rows(self._descriptor, self._start, np.ascontiguousarray(numbers, np.int64), stored.view(np.uint8))
        return stored


class Weights:
    """What it returns never changes. `with_changes` gives a new one, which shares the file."""

    def __init__(self, file: TableFile | None, dim: int, bits: int | None, changes: Changes | None = None) -> None:
        """Without a `file`, `changes` has every row. It always has those beyond the file's end."""
        self.file = file
        self._dim = dim
        self._bits = bits
        self._changes = changes

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the rows with these numbers as float32."""
        stored = self.stored(numbers)
        return quantize.restored(stored, self._dim, self._bits) if self._bits else stored.astype(np.float32, copy=False)

    def stored(self, numbers: np.ndarray) -> np.ndarray:
        changes = self._changes
        if changes is None:
            assert self.file is not None
            return self.file.rows(numbers)
        places = changes.numbers.searchsorted(numbers).clip(max=len(changes.numbers) - 1)
        stored = changes.stored.take(places, axis=0)
        if self.file is not None:
            is_unchanged = changes.numbers[places] != numbers
            stored[is_unchanged] = self.file.rows(numbers[is_unchanged])
        return stored

    def all_stored(self, rows: int) -> np.ndarray:
        """Returns the first `rows` rows. If none has changed, they are mapped from the file."""
        return self.file.mapped()[:rows] if self.file and self._changes is None else self.stored(np.arange(rows))

    def with_changes(self, changes: Changes, scratch: ScratchArrays) -> "Weights":
        if not len(changes.numbers):
            return self
        if earlier := self._changes:
            numbers = np.union1d(earlier.numbers, changes.numbers)
            stored = scratch.empty((len(numbers), changes.stored.shape[1]), changes.stored.dtype)
            for some in (earlier, changes):
                stored[numbers.searchsorted(some.numbers)] = some.stored
            changes = Changes(numbers, stored)
        return Weights(self.file, self._dim, self._bits, changes)

    def move_changes_to_file(self) -> None:
        """Frees the changes. This one may be read meanwhile, but the earlier ones that share its file never again."""
        if self._changes is not None:
            assert self.file is not None
            self.file.overwrite(self._changes)
            self._changes = None


def differing_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Tells for each row whether its bytes differ."""
    return (first.view(np.uint8) != second.view(np.uint8)).any(axis=1)


def wrong_size(path: Path) -> UserError:
    return UserError(f"{path} is damaged: it has the wrong size. Copy it again, or export the run again.")


@numba.njit(types.void(types.intc, types.int64, types.int64[::1], types.uint8[:, ::1]), cache=True, nogil=True)
def _read_rows(descriptor: int, start: int, numbers: np.ndarray, rows: np.ndarray) -> None:
    """Reads the rows with these numbers into `rows`, with one read for each run of consecutive numbers."""
    first = 0
    for place in range(1, len(numbers) + 1):
        if place == len(numbers) or numbers[place] != numbers[place - 1] + 1:
            read_at(descriptor, rows[first:place], start + numbers[first] * rows.shape[1])
            first = place
