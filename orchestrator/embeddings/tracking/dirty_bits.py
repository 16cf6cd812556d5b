"""A byte for each row, which says since when it has changed. Marks travel with their rows in a resize."""

import numba
import numpy as np
import torch
from torch import Tensor

from orchestrator.simd import prefetch

#: Changed since the last save; since the newest base was begun; since the undo log's newest point.
UNSAVED, NOT_IN_BASE, LOGGED = 1, 2, 4
#: Part of the last save, which may yet come to nothing.
UNCOMMITTED = 8
CHANGED = UNSAVED | NOT_IN_BASE | LOGGED
_AHEAD = 48


def mark_changed(marks: Tensor, ids: Tensor) -> Tensor:
    """Mark rows as changed, and return those that were not yet LOGGED, each once.

    A GPU returns all the ids, since picking some out would make the host wait for it.
    """
    if marks.is_cpu:
        return torch.from_numpy(_mark_changed(marks.numpy(), ids.numpy()))
    return mark_changed_on_device(marks, ids)


def sweep(marks: Tensor, select: int, clear: int, stamp: int) -> np.ndarray:
    """Return the rows with any mark of `select`. All rows lose the marks `clear`, and those then get `stamp`."""
    if marks.is_cpu:
        return _sweep(marks.numpy(), select, clear, stamp)
    return sweep_on_device(marks, select, clear, stamp)


def mark_changed_on_device(marks: Tensor, ids: Tensor) -> Tensor:
    marks[ids] |= CHANGED
    return ids


def sweep_on_device(marks: Tensor, select: int, clear: int, stamp: int) -> np.ndarray:
    rows = (marks & select).nonzero()[:, 0]
    marks &= 255 - clear
    marks[rows] |= stamp
    return rows.int().cpu().numpy()


@numba.njit("i8[::1](u1[::1], i8[::1])", cache=True, nogil=True)
def _mark_changed(marks: np.ndarray, ids: np.ndarray) -> np.ndarray:
    fresh, count = np.empty(len(ids), np.int64), np.uint64(0)
    for place in range(len(ids)):
        prefetch(np.int64(marks.ctypes.data) + ids[min(place + _AHEAD, len(ids) - 1)])
        row = np.uint64(ids[place])
        fresh[count], count = row, count + np.uint64(marks[row] & LOGGED == 0)
        marks[row] |= CHANGED
    return fresh[:count].copy()


@numba.njit("i4[::1](u1[::1], u1, u1, u1)", cache=True, nogil=True)
def _sweep(marks: np.ndarray, select: int, clear: int, stamp: int) -> np.ndarray:
    total = 0
    for row in range(len(marks)):
        total += (marks[row] & select) != 0
    rows, count = np.empty(total + 1, np.int32), np.uint64(0)
    for row in range(len(marks) if total else 0):
        rows[count] = row
        count += np.uint64((marks[row] & select) != 0)
    for row in range(len(marks)):
        marks[row] = (marks[row] & ~clear) | (stamp if marks[row] & select else 0)
    return rows[:total]
