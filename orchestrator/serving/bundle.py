"""An export as it lies in its folder. Opening it imports no torch, and runs none of its code."""

import json
import os
import weakref
from pathlib import Path

import numba
import numpy as np
from numba import types

from orchestrator.data.layout import Layout
from orchestrator.data.records import read_at
from orchestrator.data.vocabulary import Vocabulary
from orchestrator.errors import UserError
from orchestrator.job.load import validated
from orchestrator.job.schema import Job, with_stored_version
from orchestrator.serving import quantize
from orchestrator.serving.export import DESCRIPTION, VERSION
from orchestrator.store import open_store, read_optional


class Bundle:
    def __init__(self, location: str) -> None:
        self.store = store = open_store(location)
        if (text := read_optional(store, DESCRIPTION)) is None:
            raise UserError(f"{location} is no export: it has no {DESCRIPTION}. Make one with `shardwise export`.")
        try:
            described = json.loads(text)
            if described["version"] > VERSION:
                raise UserError(f"{location} has a newer format than this Shardwise reads. Use the one that wrote it.")
            self.step, self.bits, self.statistics = described["step"], described["bits"], described["statistics"]
            self.job = validated(Job, with_stored_version(described["job"]), lambda _: f"{location}/{DESCRIPTION}")
            self._files = {name: described["tables"][name]["file"] for name in self.job.tables}
            ids = {name: table["vocabulary"] for name, table in described["tables"].items() if "vocabulary" in table}
            missing = sorted(set(described["files"]) - store.list("", deep=False).keys())
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{location}/{DESCRIPTION} is damaged. Export the run again.") from None
        if "dense.safetensors" not in described["files"]:
            raise UserError(f"{location} is for torch.distributed.checkpoint. Export the run without --format.")
        if missing:
            raise UserError(f"{location} lacks {missing[0]}. Copy the whole folder, or export the run again.")
        self.layout = Layout.of(self.job, {name: Vocabulary(store.location, key) for name, key in ids.items()})

    def weights(self, table: str) -> "Weights":
        job, dim = self.job, self.job.dim_of(table)
        dtype = "uint8" if self.bits else "float16" if job.precision_of(table) == "fp16" else "float32"
        shape = job.rows_of(table), quantize.row_bytes(dim, self.bits) if self.bits else dim
        return Weights(self.store.local_path(self._files[table]), shape, np.dtype(dtype), dim, self.bits)


class Weights:
    """A table's file. Rows are read as they are needed, which keeps none of it in this process, unless it is `held`."""

    def __init__(self, path: Path, shape: tuple[int, int], dtype: np.dtype, dim: int, bits: int | None) -> None:
        self._shape, self._dtype, self._dim, self._bits = shape, dtype, dim, bits
        self._descriptor = os.open(path, os.O_RDONLY)  # so that a new export in its place changes nothing here
        weakref.finalize(self, os.close, self._descriptor)
        self._start = 8 + int.from_bytes(os.pread(self._descriptor, 8, 0), "little")
        self.size_bytes = shape[0] * shape[1] * dtype.itemsize
        if os.fstat(self._descriptor).st_size != self._start + self.size_bytes:
            raise UserError(f"{path} is damaged: it has the wrong size. Copy it again, or export the run again.")
        self._held: np.ndarray | None = None

    def mapped(self) -> np.ndarray:
        return np.memmap(f"/proc/self/fd/{self._descriptor}", self._dtype, "c", self._start, self._shape)

    def hold(self) -> None:
        self._held = self._stored(np.arange(self._shape[0]))

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """As float32."""
        stored = self._stored(numbers) if self._held is None else self._held[numbers]
        return quantize.restored(stored, self._dim, self._bits) if self._bits else stored.astype(np.float32, copy=False)

    def _stored(self, numbers: np.ndarray) -> np.ndarray:
        stored = np.empty((len(numbers), self._shape[1]), self._dtype)
        _read_rows(self._descriptor, self._start, numbers, stored.view(np.uint8))
        return stored


@numba.njit(types.void(types.intc, types.int64, types.int64[::1], types.uint8[:, ::1]), cache=True, nogil=True)
def _read_rows(descriptor: int, start: int, numbers: np.ndarray, rows: np.ndarray) -> None:
    """Neighbours share a read."""
    first = 0
    for place in range(1, len(numbers) + 1):
        if place == len(numbers) or numbers[place] != numbers[place - 1] + 1:
            read_at(descriptor, rows[first:place], start + numbers[first] * rows.shape[1])
            first = place
