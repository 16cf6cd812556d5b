"""Arrays that may be too large for memory."""

import os
import tempfile
import weakref

import numpy as np

from orchestrator.store.scratch import scratch_folder

_MEMORY_BYTES = 2**27
#: Arrays share files of at least this size, since each file takes a descriptor. It is freed with the last of them.
_FILE_BYTES = 2**28
_ALIGNMENT = 64


class ScratchArrays:
    """Makes arrays that live in memory while they are small in total, and beyond that in unnamed temporary files."""

    def __init__(self) -> None:
        self._in_memory_bytes = 0
        #: The part of the newest file that no array has yet.
        self._room = np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size_bytes = int(np.prod(shape)) * dtype.itemsize
        if self._in_memory_bytes + size_bytes <= _MEMORY_BYTES:
            array = np.empty(shape, dtype)
            self._count(size_bytes)
            weakref.finalize(array, self._count, -size_bytes)
            return array
        if size_bytes > len(self._room):
            with tempfile.TemporaryFile(dir=scratch_folder(None, "TMPDIR")) as file:
                os.posix_fallocate(file.fileno(), 0, max(size_bytes, _FILE_BYTES))  # a full disk is then no signal
                self._room = np.asarray(np.memmap(file, np.uint8, "r+"))
        array = self._room[:size_bytes].view(dtype).reshape(shape)
        self._room = self._room[size_bytes + -size_bytes % _ALIGNMENT :]
        return array

    def copy(self, values: np.ndarray) -> np.ndarray:
        array = self.empty(values.shape, values.dtype)
        array[:] = values
        return array

    def _count(self, size_bytes: int) -> None:
        self._in_memory_bytes += size_bytes
