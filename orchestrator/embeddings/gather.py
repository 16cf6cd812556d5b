"""A faster `index_select` for CPUs. torch's waits for memory at each row, while this prefetches the coming rows."""

import numba
import numpy as np
import torch
from torch import Tensor

from orchestrator.simd import prefetch

#: How many rows ahead the kernel prefetches.
_AHEAD = 16


def gather(values: Tensor, rows: Tensor) -> Tensor:
    """Return a copy of `values[rows]`."""
    if not values.is_cpu:
        return values.index_select(0, rows)
    taken = torch.empty(len(rows), values.shape[1], dtype=values.dtype)
    _gather(values.numpy().view(np.uint32), rows.long().numpy(), taken.numpy().view(np.uint32))
    return taken


@numba.njit("void(u4[:, ::1], i8[::1], u4[:, ::1])", cache=True, nogil=True)
def _gather(values: np.ndarray, rows: np.ndarray, taken: np.ndarray) -> None:
    width = values.shape[1]
    for place in range(len(rows)):
        coming = np.int64(values.ctypes.data) + 4 * width * rows[min(place + _AHEAD, len(rows) - 1)]
        for at in range(0, 4 * width, 64):
            prefetch(coming + at)
        row = np.uint64(rows[place])
        for column in range(width):
            taken[place, column] = values[row, column]
