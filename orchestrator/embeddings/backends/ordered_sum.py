"""Add up the gradients of equal rows in an order that does not depend on the workers.

Within a microbatch they are added one after another, from the last sample to the first. Across microbatches they follow
the tree of `planner/microbatches.py`. The CPU's update kernel uses the same order.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numba
import numpy as np
import torch
from torch import Tensor

from orchestrator.embeddings.backends.cpu_rows import TREE_DEPTH, scale, sum_in_tree_order
from orchestrator.embeddings.features import to_device
from orchestrator.simd import keep_alive


@dataclass(frozen=True)
class Entries:
    """Each entry adds row `source` of the gradient, times its weight, to row `target` of the result."""

    sources: np.ndarray
    targets: np.ndarray
    #: The sample that it comes from.
    samples: np.ndarray
    weights: np.ndarray | None = None


def sum_in_order(gradient: Tensor, entries: Entries, sample_parts: np.ndarray, rows: int) -> Tensor:
    """`sample_parts` has each sample's microbatch, ascending. Each of the result's `rows` must have an entry."""
    if not gradient.is_cpu:
        return sum_in_order_on_device(gradient, entries, sample_parts, rows)
    sums = gradient.new_empty(rows, gradient.shape[1])
    weights = np.empty(0, np.float32) if entries.weights is None else entries.weights
    indexes = entries.sources, entries.targets, entries.samples
    _sum_on_cpu(gradient.contiguous().numpy(), *indexes, weights, sample_parts, sums.numpy())
    return sums


def sum_in_order_on_device(gradient: Tensor, entries: Entries, sample_parts: np.ndarray, rows: int) -> Tensor:
    """It sorts the entries and sums runs of them. Atomic additions would vary in their order."""
    if not rows:
        return gradient[:0]
    device = gradient.device
    # A key has the target, the microbatch and the sample. The last two count backwards, as the order requires.
    levels = int(sample_parts[0] ^ sample_parts[-1]).bit_length()
    sample_bits = len(sample_parts).bit_length()
    sample_keys = (~sample_parts % 2**levels).astype(np.int64) << sample_bits | np.arange(len(sample_parts))[::-1]
    keys = entries.targets << (levels + sample_bits) | sample_keys[entries.samples]
    keys, sources = to_device(np.stack([keys[::-1], entries.sources[::-1]]), device)
    keys, order = keys.sort(stable=True)
    sums, places = gradient, sources[order]
    if entries.weights is not None:
        sums, places = gradient[places] * to_device(entries.weights[::-1].copy(), device)[order, None], None
    if levels:
        sums, places = sum_runs(sums, places, keys, range(sample_bits, sample_bits + levels)), None
    row_keys = to_device(np.arange(rows) << (levels + sample_bits), device)
    return _sum_bags(sums, places, torch.searchsorted(keys, row_keys))


def sum_runs(values: Tensor, places: Tensor | None, keys: Tensor, shifts: Sequence[int]) -> Tensor:
    """For each shift in turn, add up the runs of `values[places]` whose ascending keys are equal after that shift.

    A run's last entry gets its sum, and the others get zeros. No size depends on the keys, so the host need not wait.
    """
    shifted = keys >> to_device(np.array(shifts)[:, None], keys.device)
    in_order = torch.arange(len(keys), device=keys.device)
    for run_starts in torch.searchsorted(shifted, shifted):
        values, places = _sum_bags(values, in_order if places is None else places, run_starts), None
    return values


def _sum_bags(values: Tensor, places: Tensor | None, starts: Tensor) -> Tensor:
    """Each bag's rows are added one after another."""
    places = torch.arange(len(values), device=values.device) if places is None else places
    return torch.nn.functional.embedding_bag(places, values, starts, mode="sum")


@numba.njit("void(f4[:, ::1], i8[::1], i8[::1], i8[::1], f4[::1], i4[::1], f4[:, ::1])", cache=True, nogil=True)
def _sum_on_cpu(
    gradient: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    samples: np.ndarray,
    weights: np.ndarray,
    sample_parts: np.ndarray,
    sums: np.ndarray,
) -> None:
    # A counting sort puts the entries in the order of their samples.
    cursors = np.zeros(len(sample_parts) + 1, np.int64)
    for sample in samples:
        cursors[sample + 1] += 1
    cursors = np.cumsum(cursors)
    order = np.empty(len(samples), np.int32)
    for entry, sample in enumerate(samples):
        order[cursors[sample]] = entry
        cursors[sample] += 1

    # Each target gets a linked list of its entries, from the last to the first.
    size = 4 * gradient.shape[1]
    last = np.full(len(sums), -1, np.int32)
    before = np.empty(len(samples), np.int32)
    for newest in order:
        before[newest] = last[targets[newest]]
        last[targets[newest]] = newest
    addresses = np.int64(gradient.ctypes.data) + size * sources
    parts = sample_parts[samples]

    scratch = np.empty((TREE_DEPTH + 1, gradient.shape[1]), np.float32)
    total = np.int64(scratch.ctypes.data) + TREE_DEPTH * size
    before_at, addresses_at = np.int64(before.ctypes.data), np.int64(addresses.ctypes.data)
    weights_at = np.int64(weights.ctypes.data) if len(weights) else 0
    for row in range(len(sums)):
        sum_in_tree_order(total, size, last[row], before_at, addresses_at, weights_at, np.int64(parts.ctypes.data))
        scale(np.int64(sums.ctypes.data) + row * size, total, 1.0, size)
    keep_alive(before, addresses)
    keep_alive(parts, scratch)
