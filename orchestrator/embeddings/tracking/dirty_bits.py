"""Dirty bits: one byte for each row, which records since which events the row has changed.

In a resize, the byte moves to the new worker together with its row.
"""

from collections.abc import Callable, Mapping

import numba
import numpy as np
import torch
from torch import Tensor

from orchestrator.embeddings.features import to_device
from orchestrator.embeddings.host_reads import HostReads
from orchestrator.simd import prefetch
from planner.plan import Rows

#: The row has changed since the last save.
UNSAVED = 1
#: The row has changed since the newest base (a full copy of the tables) was begun.
NOT_IN_BASE = 2
#: The row has changed since the undo log's newest savepoint.
LOGGED = 4
#: The row is part of the last save, which may still fail before it is committed.
UNCOMMITTED = 8
CHANGED = UNSAVED | NOT_IN_BASE | LOGGED
#: How many ids ahead the CPU kernel prefetches.
_AHEAD = 48


def mark_changed(bits: Tensor, ids: Tensor) -> Tensor:
    """Mark rows in host memory as changed, and return those that were not yet LOGGED, each once."""
    return torch.from_numpy(_mark_changed(bits.numpy(), ids.numpy()))


class DeviceDirtyBits:
    """The bits of all of a GPU's shards, in one tensor, so that marking takes a few kernels however many they are."""

    def __init__(self, held: Mapping[str, Rows], device: torch.device) -> None:
        ends = np.cumsum([0, *map(len, held.values())])
        self._starts = dict(zip(held, ends.tolist(), strict=False))
        self._bits = torch.empty(int(ends[-1]), dtype=torch.uint8, device=device)
        self.by_table = dict(zip(held, self._bits.split([len(rows) for rows in held.values()]), strict=True))

    def mark_changed(self, rows: Mapping[str, Tensor], reads: HostReads) -> Callable[[], tuple[Tensor, dict[str, int]]]:
        """Mark each table's rows.

        The function that this returns gives those that were not yet LOGGED, each once, and how many each table has.
        """
        tables = sorted(rows, key=self._starts.__getitem__)
        sizes = [len(rows[table]) for table in tables]
        layout = np.array([[self._starts[table] for table in tables], sizes, np.cumsum(sizes)])
        starts, repeats, ends = to_device(layout, self._bits.device)
        offsets = starts.repeat_interleave(repeats, output_size=sum(sizes))
        # Sorting keeps each table's ids where they are among the others, and puts equal ids side by side.
        keys = (torch.cat([rows[table] for table in tables]) + offsets).sort().values
        # Of equal keys, only the first can be new.
        is_first = torch.ones_like(keys, dtype=torch.bool)
        torch.ne(keys[1:], keys[:-1], out=is_first[1:])
        before = self._bits[keys]
        self._bits[keys] = before | CHANGED
        # The places of the new keys ascend, and are followed by filler that is beyond all places.
        places = torch.nonzero_static((before & LOGGED) < is_first, size=len(keys), fill_value=len(keys))[:, 0]
        new_before_ends = torch.searchsorted(places, ends)
        read = reads.request(lambda: new_before_ends)

        def first_changed() -> tuple[Tensor, dict[str, int]]:
            counts = np.diff(read(), prepend=0).tolist()
            return (keys - offsets)[places[: sum(counts)]], dict(zip(tables, counts, strict=True))

        return first_changed


def sweep(bits: Tensor, select: int, clear: int, stamp: int) -> np.ndarray:
    """Return the rows that have any bit of `select`.

    The bits in `clear` are then cleared on all rows, and after that the bits in `stamp` are set on the returned rows.
    """
    if bits.is_cpu:
        return _sweep(bits.numpy(), select, clear, stamp)
    return sweep_on_device(bits, select, clear, stamp)


def sweep_on_device(bits: Tensor, select: int, clear: int, stamp: int) -> np.ndarray:
    rows = (bits & select).nonzero()[:, 0]
    bits &= 255 - clear
    bits[rows] |= stamp
    return rows.int().cpu().numpy()


@numba.njit("i8[::1](u1[::1], i8[::1])", cache=True, nogil=True)
def _mark_changed(bits: np.ndarray, ids: np.ndarray) -> np.ndarray:
    fresh = np.empty(len(ids), np.int64)
    count = np.uint64(0)
    for place in range(len(ids)):
        prefetch(np.int64(bits.ctypes.data) + ids[min(place + _AHEAD, len(ids) - 1)])
        row = np.uint64(ids[place])
        # To avoid a branch, every row is written, and the next one overwrites it unless the count has advanced.
        fresh[count] = row
        count += np.uint64(bits[row] & LOGGED == 0)
        bits[row] |= CHANGED
    return fresh[:count].copy()


@numba.njit("i4[::1](u1[::1], u1, u1, u1)", cache=True, nogil=True)
def _sweep(bits: np.ndarray, select: int, clear: int, stamp: int) -> np.ndarray:
    total = 0
    for row in range(len(bits)):
        total += (bits[row] & select) != 0
    rows = np.empty(total + 1, np.int32)
    count = np.uint64(0)
    for row in range(len(bits) if total else 0):
        rows[count] = row
        count += np.uint64((bits[row] & select) != 0)
    for row in range(len(bits)):
        bits[row] = (bits[row] & ~clear) | (stamp if bits[row] & select else 0)
    return rows[:total]
