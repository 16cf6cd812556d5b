"""Copy rows out of tables, faster than `index_select`.

On a CPU, torch's waits for memory at each row, while this prefetches the coming rows. On a GPU, a call for each table
would take the host longer than the copies take the device.
"""

from collections import defaultdict
from collections.abc import Sequence

import numba
import numpy as np
import torch
from torch import Tensor

from orchestrator.embeddings.features import to_device
from orchestrator.simd import prefetch

#: How many rows ahead the kernel prefetches.
_AHEAD = 16


def copy(values: Tensor) -> Tensor:
    """`values.clone()`. Unlike torch, NumPy asks for huge pages, which makes a large copy five times as fast."""
    return torch.from_numpy(values.numpy().copy()) if values.is_cpu else values.clone()


def gather(values: Tensor, rows: Tensor) -> Tensor:
    """Return a copy of `values[rows]`."""
    if not values.is_cpu:
        return values.index_select(0, rows)
    source = values.numpy()
    taken = np.empty((len(rows), source.shape[1]), source.dtype)
    _gather(source.view(np.uint32), rows.long().numpy(), taken.view(np.uint32))
    return torch.from_numpy(taken)


def gather_each(wanted: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """`gather` for each pair of contiguous values and rows."""
    if all(values.is_cpu for values, _ in wanted):
        return [gather(values, rows) for values, rows in wanted]
    return gather_each_on_device(wanted)


def gather_each_on_device(wanted: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """One of fbgemm's kernels has all its tables in one buffer. So those of one width are read in one operation."""
    groups = defaultdict(list)
    for number, (values, _) in enumerate(wanted):
        groups[values.untyped_storage().data_ptr(), values.dtype, values.shape[1]].append(number)
    copies: dict[int, Tensor] = {}
    for (_, _, width), numbers in groups.items():
        tables, rows = zip(*(wanted[number] for number in numbers), strict=True)
        counts = [len(own) for own in rows]
        offsets, repeats = to_device(np.array([[table.storage_offset() for table in tables], counts]), rows[0].device)
        starts = offsets.repeat_interleave(repeats, output_size=sum(counts)).add(torch.cat(rows), alpha=width)
        # This view has a row that starts at each value of the buffer.
        end = max(int(table.storage_offset()) + table.numel() for table in tables)
        windows = tables[0].as_strided((end - width + 1, width), (1, 1), 0)
        copies.update(zip(numbers, windows[starts].split(counts), strict=True))
    return [copies[number] for number in range(len(wanted))]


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
