"""Quick ways through the most common text: lines without quotes, and whole numbers.

Each returns None for anything else, which Arrow then reads or refuses. They give what Arrow would, several times as
fast.
"""

import codecs
from collections.abc import Sequence

import numba
import numpy as np
import pyarrow as pa
from numba import types
from numpy import uint64

from orchestrator.data.arrays import buffers
from orchestrator.simd import copy_bytes16, equal_bytes64, load_bytes8, lowest_bit

_NEWLINE = ord("\n")
#: The kernels read and write whole vectors, so their buffers have so many spare bytes at the end.
_SPARE_BYTES = 64
#: So many rows are copied together, a column at a time. They fit in the processor's nearest cache.
_TILE = 64
_ONES = uint64(0x0101010101010101)


def split_lines(content: bytes, separator: str, width: int, wanted: Sequence[int]) -> list[pa.Array] | None:
    """Returns the `wanted` fields as large_string, with null for empty ones, if every line has `width` fields.

    Quotes have no meaning here, and `separator` is one byte.
    """
    if width < 2 or b"\r" in content or content.startswith(codecs.BOM_UTF8) or len(content) >= 2**31 - _SPARE_BYTES:
        return None
    size = len(content) + (not content.endswith(b"\n"))
    text = np.empty(size + _SPARE_BYTES, np.uint8)
    text[: len(content)] = np.frombuffer(content, np.uint8)
    text[size - 1 :] = _NEWLINE
    starts = _cell_starts(text, size, ord(separator), width)
    if not len(starts):
        return None
    cells, column_starts, offsets = _copy_columns(text, starts, width, np.array(wanted, np.int64))
    validity = np.packbits(offsets[:, 1:] > offsets[:, :-1], axis=1, bitorder="little")
    columns = []
    for start, own_offsets, own_validity in zip(column_starts, offsets, validity, strict=True):
        parts = own_validity, own_offsets, cells[start : start + own_offsets[-1]]
        columns.append(pa.Array.from_buffers(pa.large_string(), len(own_offsets) - 1, list(map(pa.py_buffer, parts))))
    return columns


def whole_numbers(cells: pa.Array) -> pa.Array | None:
    """Returns large_string cells as float64, if each is null, or is up to eight digits after an optional minus."""
    if not len(cells) or cells.offset:
        return None
    values, empty_cells = _parse_whole(*buffers(cells))
    if empty_cells != cells.null_count:
        return None
    return pa.Array.from_buffers(pa.float64(), len(cells), [cells.buffers()[0], pa.py_buffer(values)], empty_cells)


@numba.njit("i4[::1](u1[::1], i8, u1, i8)", cache=True, nogil=True)
def _cell_starts(text: np.ndarray, size: int, separator: int, width: int) -> np.ndarray:
    """Returns where each cell starts, and then `size`. The result is empty if some line has another width."""
    starts = np.empty(size + _SPARE_BYTES + 1, np.int32)
    starts[0] = 0
    cells = 0
    for first in range(0, size, 64):
        address = np.int64(text.ctypes.data) + first
        ends = equal_bytes64(address, separator) | equal_bytes64(address, _NEWLINE)
        while ends:
            cells += 1
            starts[uint64(cells)] = first + lowest_bit(ends) + 1
            ends &= ends - uint64(1)
    while starts[cells] > size:  # these are in the spare bytes
        cells -= 1
    # The line ends must be those of every `width`th cell, and no others.
    lines = 0
    for place in range(size):
        lines += text[uint64(place)] == _NEWLINE
    if cells != lines * width or (text[starts[width : cells + 1 : width] - 1] != _NEWLINE).any():
        return starts[:0]
    return starts[: cells + 1]


@numba.njit("Tuple((u1[::1], i8[::1], i8[:, ::1]))(u1[::1], i4[::1], i8, i8[::1])", cache=True, nogil=True)
def _copy_columns(
    text: np.ndarray, starts: np.ndarray, width: int, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the bytes of all wanted columns, where each column starts in them, and each column's offsets."""
    rows = (len(starts) - 1) // width
    sizes = np.full(width, _SPARE_BYTES - rows, np.int32)  # the distance between two starts includes a separator
    for first in range(0, rows * width, width):
        for field in range(width):
            sizes[field] += starts[uint64(first + field + 1)] - starts[uint64(first + field)]
    column_starts = np.cumsum(sizes[wanted]) - sizes[wanted]
    cells = np.empty(sizes[wanted].sum(), np.uint8)
    offsets = np.empty((len(wanted), rows + 1), np.int64)
    offsets[:, 0] = 0
    for first in range(0, rows, _TILE):
        for column, field in enumerate(wanted):
            target = np.int64(cells.ctypes.data) + column_starts[column]
            filled = offsets[column, first]
            for row in range(first, min(first + _TILE, rows)):
                start = starts[uint64(row * width + field)]
                size = starts[uint64(row * width + field + 1)] - start - 1
                source = np.int64(text.ctypes.data) + start
                copy_bytes16(target + filled, source)  # the next cell overwrites the surplus
                for at in range(16, size, 16):
                    copy_bytes16(target + filled + at, source + at)
                filled += size
                offsets[column, uint64(row + 1)] = filled
    return cells, column_starts, offsets


_BYTES = types.Array(types.uint8, 1, "C", readonly=True)
_OFFSETS = types.Array(types.int64, 1, "C", readonly=True)


@numba.njit(types.Tuple((types.float64[::1], types.int64))(_BYTES, _OFFSETS), cache=True, nogil=True)
def _parse_whole(text: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, int]:
    """Also returns the number of empty cells, or -1 if some cell is no such number.

    All of a cell's digits are handled at once in one 64-bit word, since a loop's end could not be predicted.
    """
    padded = np.zeros(offsets[-1] + _SPARE_BYTES, np.uint8)
    for place in range(offsets[-1]):
        padded[uint64(place)] = text[uint64(place)]
    values = np.empty(len(offsets) - 1, np.float64)
    empty_cells = 0
    for cell in range(len(values)):
        start, size = offsets[cell], offsets[cell + 1] - offsets[cell]
        is_negative = (size > 1) & (padded[uint64(start)] == ord("-"))
        digits = size - is_negative
        if digits > 8:
            return values, -1
        # Shifting drops the following cells, and puts zeros in front. It takes two steps, since 64 is too far.
        shift = uint64(32 - 4 * digits)
        word = (load_bytes8(np.int64(padded.ctypes.data) + start + is_negative) ^ _ONES * uint64(ord("0"))) << shift
        word <<= shift
        if (word | (word + _ONES * uint64(6))) & _ONES * uint64(0xF0):  # some byte is above 9
            return values, -1
        word = (word * uint64(10) + (word >> uint64(8))) & uint64(0x00FF00FF00FF00FF)
        word = (word * uint64(100) + (word >> uint64(16))) & uint64(0x0000FFFF0000FFFF)
        word = (word * uint64(10_000) + (word >> uint64(32))) & uint64(0xFFFFFFFF)
        values[cell] = np.float64(np.int64(word)) * (1 - 2 * is_negative)
        empty_cells += size == 0
    return values, empty_cells
