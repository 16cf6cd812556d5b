"""Rows on a worker's local disk, in a file that has no name and so cannot outlive its process.

A row is one record of all its parts, at a place that follows from its number. Reads and writes bypass the
page cache, which would be memory outside the worker's budget. They go to the device a batch at a time, and rows
that lie close together share an access: many rows at once become one sweep.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import platform
import socket
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numba
import numpy as np
from numba import types

from orchestrator.errors import UserError
from orchestrator.store.scratch import scratch_folder
from planner.plan import Rows
from planner.specs import TableSpec
from planner.tiers import DISK_BUFFER_BYTES

_BLOCK = 4096
#: Passing over this much costs less than a second access.
_GAP_BYTES = 4 * _BLOCK
_MOST_ACCESSES = DISK_BUFFER_BYTES // _BLOCK
_PUNCH_HOLE, _MOST_INTERRUPTIONS = 3, 10**6
#: Linux's io_setup, io_destroy, io_submit and io_getevents, which the C library does not wrap.
_CALLS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}
_libc = ctypes.CDLL(None, use_errno=True)
_syscall = types.ExternalFunction("syscall", types.int64(*[types.int64] * 6))
_pread, _pwrite = (types.ExternalFunction(name, types.int64(*[types.int64] * 4)) for name in ("pread", "pwrite"))
_memcpy = types.ExternalFunction("memmove", types.int64(*[types.int64] * 3))


@dataclass(frozen=True)
class Side:
    """Table rows, and where they are in memory: row `rows[i]` is row `places[i]` of each part's array."""

    rows: np.ndarray
    parts: Mapping[str, np.ndarray]
    places: np.ndarray

    @staticmethod
    def of(rows: np.ndarray, parts: Mapping[str, np.ndarray]) -> "Side":
        return Side(rows, parts, np.arange(len(rows)))


_NOTHING = Side.of(np.empty(0, np.int64), {})


class Disk:
    def __init__(self, tables: Sequence[TableSpec], folder: str | None) -> None:
        self._folder, self._lock = scratch_folder(folder), threading.Lock()
        #: For each table: where it starts, the size of a record, and where each part starts in one.
        self._layouts: dict[str, tuple[int, int, dict[str, int]]] = {}
        size_bytes = 0
        for table in tables:
            *starts, record_bytes = np.cumsum(
                [0, *(p.width * np.dtype(p.dtype).itemsize for p in table.parts)]
            ).tolist()
            self._layouts[table.name] = size_bytes, record_bytes, {p.name: starts[n] for n, p in enumerate(table.parts)}
            size_bytes += -(-table.rows * record_bytes // _BLOCK) * _BLOCK
        self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115 - it lives as long as this
        self._file.truncate(size_bytes)  # sparse: only the rows held take room
        with suppress(OSError):  # a file system without it
            fcntl.fcntl(self._file, fcntl.F_SETFL, fcntl.fcntl(self._file, fcntl.F_GETFL) | os.O_DIRECT)
        self._buffer = np.frombuffer(mmap.mmap(-1, DISK_BUFFER_BYTES, mmap.MAP_PRIVATE), np.uint8)
        self._queue = self._open_queue()

    def exchange(self, table: str, write: Side = _NOTHING, read: Side = _NOTHING) -> None:
        """Write some rows and read others in one pass. Each side's rows ascend, and may have only some parts."""
        start, record_bytes, offsets = self._layouts[table]
        sides = [
            (
                side.rows.astype(np.int64, copy=False),
                side.places.astype(np.int64, copy=False),
                _described(side, offsets),
            )
            for side in (write, read)
        ]
        with self._lock:
            code = _exchange(self._queue, self._buffer, start, record_bytes, *sides[0], *sides[1])
        if code in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(
                f"{self._folder} on {socket.gethostname()} has no room left for table {table}.\n"
                "  Free some or set workers.disk_dir, and run the same command again."
            )
        if code:
            raise OSError(code, os.strerror(code), self._folder)

    def release(self, rows: Rows) -> None:
        """Give back the blocks that lie wholly inside the rows."""
        start, record_bytes, _ = self._layouts[rows.table]
        first = -(-(start + rows.start * record_bytes) // _BLOCK) * _BLOCK
        length = (start + rows.stop * record_bytes) // _BLOCK * _BLOCK - first
        if length > 0:
            _libc.fallocate(self._file.fileno(), _PUNCH_HOLE, ctypes.c_int64(first), ctypes.c_int64(length))

    def _open_queue(self) -> tuple[int, int, int, int]:
        """The file, the kernel's queue or 0 where a sandbox allows none, and the calls that submit and wait."""
        calls, context = _CALLS.get(platform.machine()), ctypes.c_uint64(0)
        if calls is None or _libc.syscall(calls[0], _MOST_ACCESSES, ctypes.byref(context)):
            return self._file.fileno(), 0, 0, 0
        weakref.finalize(self, _libc.syscall, calls[1], context)
        return self._file.fileno(), context.value, calls[2], calls[3]


def _described(side: Side, offsets: Mapping[str, int]) -> np.ndarray:
    """For each part: its address, the bytes from row to row, those of a row, and its offset in a record."""
    assert all(
        values.strides[1] == values.itemsize or values.shape[1] == 1 or not len(values)
        for values in side.parts.values()
    )
    found = [(v.ctypes.data, v.strides[0], v.shape[1] * v.itemsize, offsets[name]) for name, v in side.parts.items()]
    return np.array(found, np.int64).reshape(-1, 4)


@numba.njit("i8(UniTuple(i8, 4), i8[:, ::1], b1)", cache=True)
def _access(queue: tuple[int, int, int, int], extents: np.ndarray, writing: bool) -> int:
    """Read or write extents of (address, bytes, position) at once. Returns 0, or the number of an error."""
    descriptor, context, submit, wait = queue
    if not context:
        for address, size, position in extents:
            done = (
                _pwrite(descriptor, address, size, position) if writing else _pread(descriptor, address, size, position)
            )
            if done != size:
                return errno.ENOSPC if writing else errno.EIO
        return 0
    requests, events = np.zeros((len(extents), 8), np.int64), np.zeros((len(extents), 4), np.int64)  # iocb, io_event
    requests[:, 0], requests[:, 2], requests[:, 3:6] = extents[:, 1], writing | descriptor << 32, extents
    pointers = np.int64(requests.ctypes.data) + 64 * np.arange(len(extents))
    sent = ended = code = 0
    while sent < len(extents) and not code:
        count = _syscall(submit, context, len(extents) - sent, np.int64(pointers.ctypes.data) + 8 * sent, 0, 0)
        sent, code = sent + max(count, 0), errno.EIO * (count <= 0)
    for _ in range(_MOST_INTERRUPTIONS):  # a signal may cut the wait short
        if ended < sent:
            into = np.int64(events.ctypes.data) + 32 * ended
            ended += max(_syscall(wait, context, sent - ended, sent - ended, into, 0), 0)
        else:
            break
    for size, _, done, _ in events[:sent]:
        if done != size:
            code = -done if done < 0 else errno.ENOSPC if writing else errno.EIO
    return code + 0 * (requests.size + pointers.size)  # both must live until here


_INTEGERS = types.Array(types.int64, 1, "A", readonly=True)


@numba.njit(types.void(types.int64[:, ::1], _INTEGERS, _INTEGERS, types.int64[:, ::1], types.bool), cache=True)
def _copy(extents: np.ndarray, positions: np.ndarray, places: np.ndarray, parts: np.ndarray, writing: bool) -> None:
    extent = 0
    for number in range(len(positions)):
        while positions[number] >= extents[extent, 2] + extents[extent, 1]:
            extent += 1
        record = extents[extent, 0] + positions[number] - extents[extent, 2]
        for part in range(len(parts)):
            row, stored = parts[part, 0] + places[number] * parts[part, 1], record + parts[part, 3]
            _memcpy(stored if writing else row, row if writing else stored, parts[part, 2])


_SIDE = _INTEGERS, _INTEGERS, types.int64[:, ::1]
_SIGNATURE = types.int64(types.UniTuple(types.int64, 4), types.uint8[::1], types.int64, types.int64, *_SIDE, *_SIDE)


@numba.njit(_SIGNATURE, cache=True, nogil=True)
def _exchange(
    queue: tuple[int, int, int, int],
    buffer: np.ndarray,
    start: int,
    record_bytes: int,
    out_rows: np.ndarray,
    out_places: np.ndarray,
    out_parts: np.ndarray,
    in_rows: np.ndarray,
    in_places: np.ndarray,
    in_parts: np.ndarray,
) -> int:
    """A buffer at a time: read the blocks of the next rows, copy both ways, and write those that changed."""
    extents, changed = np.empty((_MOST_ACCESSES, 3), np.int64), np.empty(_MOST_ACCESSES, np.bool_)
    written = taken = 0
    while written < len(out_rows) or taken < len(in_rows):
        first_out, first_in = written, taken
        count, used, end = 0, 0, -2 * _GAP_BYTES
        while written < len(out_rows) or taken < len(in_rows):
            outgoing = taken == len(in_rows) or (written < len(out_rows) and out_rows[written] <= in_rows[taken])
            position = start + (out_rows[written] if outgoing else in_rows[taken]) * record_bytes
            low, high = position & -_BLOCK, (position + record_bytes + _BLOCK - 1) & -_BLOCK
            apart = low > end + _GAP_BYTES
            more = high - (low if apart else end)
            if used + more > len(buffer):
                break
            if apart:
                extents[count], changed[count] = (np.int64(buffer.ctypes.data) + used, 0, low), False
                count += 1
            extents[count - 1, 1] += more
            changed[count - 1] |= outgoing
            used, end = used + more, high
            written += int(outgoing)
            taken += int(not outgoing)
        code = _access(queue, extents[:count], False)
        if code:
            return code
        _copy(extents, start + out_rows[first_out:written] * record_bytes, out_places[first_out:], out_parts, True)
        _copy(extents, start + in_rows[first_in:taken] * record_bytes, in_places[first_in:], in_parts, False)
        code = _access(queue, extents[:count][changed[:count]], True)
        if code:
            return code
    return 0
