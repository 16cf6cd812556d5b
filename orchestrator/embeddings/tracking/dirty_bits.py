"""Dirty bits: one byte for each row, which records since which events the row has changed.

In a resize, the byte moves to the new worker together with its row.
"""

import numba
import numpy as np
import torch
from torch import Tensor

from orchestrator.simd import prefetch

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
    """Mark rows as changed, and return those that were not yet LOGGED, each once.

    On a GPU this returns all the ids, since selecting some would make the host wait for the device.
    """
    if bits.is_cpu:
        return torch.from_numpy(_mark_changed(bits.numpy(), ids.numpy()))
    return mark_changed_on_device(bits, ids)


def sweep(bits: Tensor, select: int, clear: int, stamp: int) -> np.ndarray:
    """Return the rows that have any bit of `select`.

    The bits in `clear` are then cleared on all rows, and after that the bits in `stamp` are set on the returned rows.
    """
    if bits.is_cpu:
        return _sweep(bits.numpy(), select, clear, stamp)
    return sweep_on_device(bits, select, clear, stamp)


def mark_changed_on_device(bits: Tensor, ids: Tensor) -> Tensor:
    bits[ids] |= CHANGED
    return ids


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
