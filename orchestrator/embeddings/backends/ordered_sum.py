"""Add up the gradients of equal rows in an order that does not depend on the workers.

Within a microbatch they are added one after another, from the last sample to the first. Across microbatches they follow
the tree of `planner/microbatches.py`. The CPU's update kernel uses the same order.
"""

from dataclasses import dataclass

import numba
import numpy as np
import torch
from torch import Tensor

from orchestrator.embeddings.backends.cpu_rows import TREE_DEPTH, scale, sum_in_tree_order
from orchestrator.simd import keep_alive


@dataclass(frozen=True)
class Entries:
    """Each entry adds row `source` of the gradient, times its weight, to row `target` of the result."""

    sources: Tensor
    targets: Tensor
    #: The sample that it comes from.
    samples: Tensor
    weights: Tensor | None = None


def sum_in_order(gradient: Tensor, entries: Entries, sample_parts: np.ndarray, rows: int) -> Tensor:
    """`sample_parts` has each sample's microbatch, ascending. Each of the result's `rows` must have an entry."""
    if not gradient.is_cpu:
        return sum_in_order_on_device(gradient, entries, sample_parts)
    sums = gradient.new_empty(rows, gradient.shape[1])
    weights = np.empty(0, np.float32) if entries.weights is None else entries.weights.numpy()
    indexes = entries.sources.numpy(), entries.targets.numpy(), entries.samples.numpy()
    _sum_on_cpu(gradient.contiguous().numpy(), *indexes, weights, sample_parts, sums.numpy())
    return sums


def sum_in_order_on_device(gradient: Tensor, entries: Entries, sample_parts: np.ndarray) -> Tensor:
    """This sums sorted segments, once for each level of the tree. Atomic additions would vary in their order."""
    if not len(entries.targets):
        return gradient[:0]
    levels = int(sample_parts.max()).bit_length()
    order = entries.samples.argsort(stable=True).flip(0)
    parts = torch.from_numpy(sample_parts).to(gradient.device)[entries.samples[order]]
    keys, by_key = (entries.targets[order] << levels | parts).sort(stable=True)
    order = order[by_key]
    sums = gradient[entries.sources[order]]
    if entries.weights is not None:
        sums *= entries.weights[order, None]
    for _ in range(levels + 1):
        keys, lengths = keys.unique_consecutive(return_counts=True)
        sums = torch.segment_reduce(sums, "sum", lengths=lengths, unsafe=True)
        keys >>= 1
    return sums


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
