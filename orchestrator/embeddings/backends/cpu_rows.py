"""Arithmetic on rows for the CPU kernels. A row is a raw address of `size` bytes of float32, whose padding is zero.

numba compiles a cached kernel again only when the kernel's own file changes. After an edit here, touch `cpu_kernel.py`.
"""

import numba
import numpy as np
from numpy import float32, uint64

from orchestrator import simd
from orchestrator.simd import lanes_sum, load1, load4, load16, load_int32, load_int64, prefetch, store

row_function = numba.njit(error_model="numpy", forceinline=True)
#: The rows of scratch space that `sum_in_tree_order` needs below its target: one for each level of the largest tree.
TREE_DEPTH = 17


@row_function
def blend(target: int, keep: float, source: int, add: float, size: int) -> None:
    """target = keep * target + add * source"""
    for at in range(0, size - 63, 64):
        store(target + at, load16(target + at) * keep + load16(source + at) * add)
    for at in range(size & -64, size, 16):
        store(target + at, load4(target + at) * keep + load4(source + at) * add)


@row_function
def scale(target: int, source: int, factor: float, size: int) -> None:
    """target = factor * source"""
    for at in range(0, size - 63, 64):
        store(target + at, load16(source + at) * factor)
    for at in range(size & -64, size, 16):
        store(target + at, load4(source + at) * factor)


@row_function
def sum_of_squares(row: int, size: int) -> float32:
    total = float32(0)
    for at in range(0, size - 63, 64):
        total += lanes_sum(load16(row + at) * load16(row + at))
    for at in range(size & -64, size, 16):
        total += lanes_sum(load4(row + at) * load4(row + at))
    return total


@row_function
def sum_in_tree_order(target: int, size: int, entry: int, before: int, sources: int, weights: int, parts: int) -> None:
    """Add up a linked list of rows: one after another within a microbatch, and by the tree across microbatches.

    The list begins at `entry`, and its microbatches descend. The last four arguments are the addresses of arrays that
    have for each entry: the next one or -1, its row's address, its factor, and its microbatch. Without `weights`, that
    is with address 0, all factors are 1. Without `parts`, all entries count as of one microbatch.
    """
    top = target  # the partial sums form a stack that grows downwards
    levels = 0  # a bit for each level of the tree at which a partial sum on the stack waits for its sibling
    part = load_int32(parts + 4 * entry) if parts else 0
    scale(top, load_int64(sources + 8 * entry), load1(weights + 4 * entry) if weights else float32(1), size)
    entry = load_int32(before + 4 * entry)
    while entry >= 0:
        source = load_int64(sources + 8 * entry)
        factor = load1(weights + 4 * entry) if weights else float32(1)
        level = (load_int32(parts + 4 * entry) ^ part) if parts else 0
        if level:
            part ^= level
            while level & (level - 1):  # the highest bit in which the two microbatches differ
                level &= level - 1
            while levels & (level - 1):
                blend(top + size, 1.0, top, 1.0, size)
                top += size
                levels &= levels - 1
            levels |= level
            top -= size
            scale(top, source, factor, size)
        else:
            blend(top, 1.0, source, factor, size)
        entry = load_int32(before + 4 * entry)
    while top < target:
        blend(top + size, 1.0, top, 1.0, size)
        top += size


@row_function
def round_to_half(target: int, source: int, first_column: int, count: int, key: uint64) -> None:
    """Round a row to float16 stochastically: up or down, with the probabilities that leave its mean unchanged.

    The random bits depend only on `key` and the column, so a row rounds the same way under every plan.
    """
    for column in range(count):
        bits = key + uint64(first_column + column + 1) * uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
        value = load1(source + 4 * column)
        spacing = max(simd.binade(value), 2.0**-14) * 2.0**-10
        simd.store_half(target + 2 * column, np.floor(value / spacing + (bits >> uint64(40)) * 2.0**-24) * spacing)


@row_function
def prefetch_row(first_row: int, row: int, row_bytes: int) -> None:
    """Prefetch every cache line of one row. `first_row` is the address of row 0."""
    line = (first_row + row * row_bytes) & -64
    end = first_row + (row + 1) * row_bytes
    while line < end:
        prefetch(line)
        line += 64
