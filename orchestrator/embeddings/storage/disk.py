"""Embedding rows on a worker's local disk, in an unnamed file that therefore cannot outlive its process.

A row is stored as one record with all its parts (weights and optimizer state), at an offset computed from its number.
Reads and writes bypass the page cache, whose memory would not count against the worker's budget. They are submitted to
the device in batches, and rows that lie close together share one access, so a request for many rows becomes one
sequential pass over the file.
"""

import ctypes
import errno
import mmap
import os
import platform
import socket
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numba
import numpy as np
from numba import types

from orchestrator.errors import UserError
from orchestrator.store.direct_io import try_direct
from orchestrator.store.scratch import scratch_folder
from planner.plan import Rows
from planner.specs import TableSpec
from planner.tiers import DISK_BUFFER_BYTES

_BLOCK = 4096
#: Reading through a gap of up to this size costs less than starting another access.
_GAP_BYTES = 4 * _BLOCK
_MOST_ACCESSES = DISK_BUFFER_BYTES // _BLOCK
#: The mode of `fallocate` that frees blocks: FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE.
_PUNCH_HOLE = 3
_MOST_INTERRUPTIONS = 10**6
#: The numbers of the system calls io_setup, io_destroy, io_submit and io_getevents, which the C library does not wrap.
_CALLS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}
_libc = ctypes.CDLL(None, use_errno=True)
_syscall = types.ExternalFunction("syscall", types.int64(*[types.int64] * 6))
_pread = types.ExternalFunction("pread", types.int64(*[types.int64] * 4))
_pwrite = types.ExternalFunction("pwrite", types.int64(*[types.int64] * 4))
_memcpy = types.ExternalFunction("memmove", types.int64(*[types.int64] * 3))


@dataclass(frozen=True)
class RowBuffers:
    """The memory for a read or a write: the table's row `rows[i]` is row `places[i]` of each array in `parts`."""

    rows: np.ndarray
    parts: Mapping[str, np.ndarray]
    places: np.ndarray

    @staticmethod
    def of(rows: np.ndarray, parts: Mapping[str, np.ndarray]) -> "RowBuffers":
        """Describe arrays that hold exactly these rows, in this order."""
        return RowBuffers(rows, parts, np.arange(len(rows)))


_NOTHING = RowBuffers.of(np.empty(0, np.int64), {})


class Disk:
    """One sparse file with room for every row of the given tables."""

    def __init__(self, tables: Sequence[TableSpec], folder: str | None) -> None:
        self._folder = scratch_folder(folder)
        self._lock = threading.Lock()
        #: For each table: its offset in the file, the size of a record, and the offset of each part within a record.
        self._layouts: dict[str, tuple[int, int, dict[str, int]]] = {}
        size_bytes = 0
        for table in tables:
            part_offsets = {}
            record_bytes = 0
            for part in table.parts:
                part_offsets[part.name] = record_bytes
                record_bytes += part.width * np.dtype(part.dtype).itemsize
            self._layouts[table.name] = size_bytes, record_bytes, part_offsets
            size_bytes += -(-table.rows * record_bytes // _BLOCK) * _BLOCK
        self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115 - kept open for good
        self._file.truncate(size_bytes)  # The file is sparse, so only the rows that are written take space.
        try_direct(self._file.fileno())
        self._buffer = np.frombuffer(mmap.mmap(-1, DISK_BUFFER_BYTES, mmap.MAP_PRIVATE), np.uint8)
        self._queue = self._open_queue()

    def exchange(self, table: str, write: RowBuffers = _NOTHING, read: RowBuffers = _NOTHING) -> None:
        """Write some rows and read others in one pass over the file.

        The row numbers in `write` and in `read` must ascend. Either may have only some of a row's parts.
        """
        start, record_bytes, offsets = self._layouts[table]
        outgoing = _kernel_arguments(write, offsets)
        incoming = _kernel_arguments(read, offsets)
        with self._lock:
            code = _exchange(self._queue, self._buffer, start, record_bytes, *outgoing, *incoming)
        if code in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(
                f"{self._folder} on {socket.gethostname()} has no room left for table {table}.\n"
                "  Free some space or set workers.disk_dir, and run the same command again."
            )
        if code:
            raise OSError(code, os.strerror(code), self._folder)

    def release(self, rows: Rows) -> None:
        """Free the disk blocks that lie wholly inside these rows."""
        start, record_bytes, _ = self._layouts[rows.table]
        first = -(-(start + rows.start * record_bytes) // _BLOCK) * _BLOCK
        length = (start + rows.stop * record_bytes) // _BLOCK * _BLOCK - first
        if length > 0:
            _libc.fallocate(self._file.fileno(), _PUNCH_HOLE, ctypes.c_int64(first), ctypes.c_int64(length))

    def _open_queue(self) -> tuple[int, int, int, int]:
        """Set up Linux's asynchronous I/O.

        Returns the file descriptor, the I/O context, and the numbers of io_submit and io_getevents. The last three are
        0 where asynchronous I/O is not available, as in some sandboxes.
        """
        calls = _CALLS.get(platform.machine())
        if calls is None:
            return self._file.fileno(), 0, 0, 0
        io_setup, io_destroy, io_submit, io_getevents = calls
        context = ctypes.c_uint64(0)
        if _libc.syscall(io_setup, _MOST_ACCESSES, ctypes.byref(context)):
            return self._file.fileno(), 0, 0, 0
        weakref.finalize(self, _libc.syscall, io_destroy, context)
        return self._file.fileno(), context.value, io_submit, io_getevents


def _kernel_arguments(buffers: RowBuffers, offsets: Mapping[str, int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows, the places and a description of the parts, as `_exchange` takes them.

    Each part is four numbers: its address, its stride between rows, the bytes of one row, and its offset in a record.
    """
    parts = []
    for name, values in buffers.parts.items():
        assert values.strides[1] == values.itemsize or values.shape[1] == 1 or not len(values)
        parts.append((values.ctypes.data, values.strides[0], values.shape[1] * values.itemsize, offsets[name]))
    return (
        buffers.rows.astype(np.int64, copy=False),
        buffers.places.astype(np.int64, copy=False),
        np.array(parts, np.int64).reshape(-1, 4),
    )


@numba.njit("i8(UniTuple(i8, 4), i8[:, ::1], b1)", cache=True)
def _access(queue: tuple[int, int, int, int], extents: np.ndarray, writing: bool) -> int:
    """Read or write a batch of extents, each (memory address, bytes, file position). Returns 0, or an errno."""
    descriptor, context, submit, wait = queue
    if not context:
        for address, size, position in extents:
            done = (
                _pwrite(descriptor, address, size, position) if writing else _pread(descriptor, address, size, position)
            )
            if done != size:
                return errno.ENOSPC if writing else errno.EIO
        return 0
    requests = np.zeros((len(extents), 8), np.int64)  # struct iocb
    events = np.zeros((len(extents), 4), np.int64)  # struct io_event
    requests[:, 0] = extents[:, 1]  # aio_data, which comes back in the event: the size that is expected
    requests[:, 2] = writing | descriptor << 32  # aio_lio_opcode and aio_fildes
    requests[:, 3:6] = extents  # aio_buf, aio_nbytes and aio_offset
    pointers = np.int64(requests.ctypes.data) + 64 * np.arange(len(extents))
    sent = ended = code = 0
    while sent < len(extents) and not code:
        count = _syscall(submit, context, len(extents) - sent, np.int64(pointers.ctypes.data) + 8 * sent, 0, 0)
        sent += max(count, 0)
        code = errno.EIO * (count <= 0)
    for _ in range(_MOST_INTERRUPTIONS):  # a signal may cut the wait short
        if ended < sent:
            into = np.int64(events.ctypes.data) + 32 * ended
            ended += max(_syscall(wait, context, sent - ended, sent - ended, into, 0), 0)
        else:
            break
    for size, _, done, _ in events[:sent]:
        if done != size:
            code = -done if done < 0 else errno.ENOSPC if writing else errno.EIO
    # The kernel has only the addresses of these two arrays. Using them here keeps numba from freeing them earlier.
    return code + 0 * (requests.size + pointers.size)


_INTEGERS = types.Array(types.int64, 1, "A", readonly=True)


@numba.njit(types.void(types.int64[:, ::1], _INTEGERS, _INTEGERS, types.int64[:, ::1], types.bool), cache=True)
def _copy(extents: np.ndarray, positions: np.ndarray, places: np.ndarray, parts: np.ndarray, writing: bool) -> None:
    """Copy the records at these file positions between the extents in the I/O buffer and the caller's arrays."""
    extent = 0
    for number in range(len(positions)):
        while positions[number] >= extents[extent, 2] + extents[extent, 1]:
            extent += 1
        record = extents[extent, 0] + positions[number] - extents[extent, 2]
        for part in range(len(parts)):
            row = parts[part, 0] + places[number] * parts[part, 1]
            stored = record + parts[part, 3]
            _memcpy(stored if writing else row, row if writing else stored, parts[part, 2])


_ROWS = _INTEGERS, _INTEGERS, types.int64[:, ::1]
_SIGNATURE = types.int64(types.UniTuple(types.int64, 4), types.uint8[::1], types.int64, types.int64, *_ROWS, *_ROWS)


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
    """Write the `out` rows and read the `in` rows, one buffer at a time. Returns 0, or an errno.

    Each round reads the blocks that hold the next rows, copies rows into and out of those blocks, and writes back the
    extents that changed.
    """
    extents = np.empty((_MOST_ACCESSES, 3), np.int64)
    changed = np.empty(_MOST_ACCESSES, np.bool_)
    written = read = 0
    while written < len(out_rows) or read < len(in_rows):
        first_out = written
        first_in = read
        count = 0  # the extents of this round
        used = 0  # the bytes of the buffer that they fill
        end = -2 * _GAP_BYTES  # the file position at which the last extent ends
        while written < len(out_rows) or read < len(in_rows):
            outgoing = read == len(in_rows) or (written < len(out_rows) and out_rows[written] <= in_rows[read])
            position = start + (out_rows[written] if outgoing else in_rows[read]) * record_bytes
            low = position & -_BLOCK
            high = (position + record_bytes + _BLOCK - 1) & -_BLOCK
            new_extent = low > end + _GAP_BYTES
            extra_bytes = high - (low if new_extent else end)
            if used + extra_bytes > len(buffer):
                break
            if new_extent:
                extents[count] = (np.int64(buffer.ctypes.data) + used, 0, low)
                changed[count] = False
                count += 1
            extents[count - 1, 1] += extra_bytes
            changed[count - 1] |= outgoing
            used += extra_bytes
            end = high
            written += int(outgoing)
            read += int(not outgoing)
        code = _access(queue, extents[:count], False)
        if code:
            return code
        _copy(extents, start + out_rows[first_out:written] * record_bytes, out_places[first_out:], out_parts, True)
        _copy(extents, start + in_rows[first_in:read] * record_bytes, in_places[first_in:], in_parts, False)
        code = _access(queue, extents[:count][changed[:count]], True)
        if code:
            return code
    return 0
