"""Computes XXH64 with seed 0 over many short strings at once.

The hash decides each id's row, so checkpoints depend on it and it must not change. The constants and the terms
(round, lane, stripe) are those of the XXH64 specification.
"""

from collections.abc import Callable, Sequence

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import uint64

from orchestrator.simd import load_bytes1, load_bytes4, load_bytes8

_P1 = uint64(0x9E3779B185EBCA87)
_P2 = uint64(0xC2B2AE3D27D4EB4F)
_P3 = uint64(0x165667B19E3779F9)
_P4 = uint64(0x85EBCA77C2B2AE63)
_P5 = uint64(0x27D4EB2F165667C5)
_inline = numba.njit(inline="always")


@_inline
def _rotate(value: uint64, bits: int) -> uint64:
    return (value << uint64(bits)) | (value >> uint64(64 - bits))


@_inline
def _round(state: uint64, lane: uint64) -> uint64:
    return _rotate(state + lane * _P2, 31) * _P1


@numba.njit
def _stripes(start: int, stop: int) -> uint64:
    """Returns the state after all whole 32-byte stripes of a string, which go through four accumulators."""
    a = _P1 + _P2
    b = _P2
    c = uint64(0)
    d = uint64(0) - _P1
    for at in range(start, stop - 31, 32):
        a = _round(a, load_bytes8(at))
        b = _round(b, load_bytes8(at + 8))
        c = _round(c, load_bytes8(at + 16))
        d = _round(d, load_bytes8(at + 24))
    state = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
    for lane in (a, b, c, d):
        state = (state ^ _round(uint64(0), lane)) * _P1 + _P4
    return state


@_inline
def _xxh64(start: int, stop: int) -> uint64:
    """Hash the bytes between two addresses. Passing an array would cost an atomic reference count for each string."""
    state = (_stripes(start, stop) if stop - start >= 32 else _P5) + uint64(stop - start)
    at = stop - ((stop - start) & 31)
    while stop - at >= 8:
        state = _rotate(state ^ _round(uint64(0), load_bytes8(at)), 27) * _P1 + _P4
        at += 8
    if stop - at >= 4:
        state = _rotate(state ^ (uint64(load_bytes4(at)) * _P1), 23) * _P2 + _P3
        at += 4
    for last in range(at, stop):
        state = _rotate(state ^ (uint64(load_bytes1(last)) * _P5), 11) * _P1
    state = (state ^ (state >> uint64(33))) * _P2
    state = (state ^ (state >> uint64(29))) * _P3
    return state ^ (state >> uint64(32))


@intrinsic
def _upper_product(_: object, left: types.Type, right: types.Type) -> tuple[object, Callable[..., object]]:
    """The upper 64 bits of the product of two unsigned numbers."""

    def generate(_: object, builder: ir.IRBuilder, __: object, arguments: Sequence[ir.Value]) -> ir.Value:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(argument, wide) for argument in arguments))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.uint64(types.uint64, types.uint64), generate


_BYTES = types.Array(types.uint8, 1, "C", readonly=True)
_OFFSETS = types.Array(types.int64, 1, "C", readonly=True)
_FLAGS = types.Array(types.bool, 1, "C", readonly=True)


@numba.njit(types.uint32[::1](_BYTES, _OFFSETS, _FLAGS, types.uint64), cache=True, nogil=True, error_model="numpy")
def hashed_rows(text: np.ndarray, offsets: np.ndarray, kept: np.ndarray, table_rows: uint64) -> np.ndarray:
    """Returns the table row of each string `text[offsets[i]:offsets[i + 1]]` for which `kept[i]` is true."""
    rows = np.empty(len(kept), np.uint32)
    # Two multiplications are quicker than a division. The quotient that they give is exact, or 1 too small.
    reciprocal = uint64(2**64 - 1) // table_rows
    address = np.int64(text.ctypes.data)
    count = uint64(0)
    for index in range(len(kept)):
        start = address + offsets[index]
        stop = address + offsets[index + 1]
        # The call with a constant length compiles to code without loops, for ids such as Criteo's.
        digest = _xxh64(start, start + 8) if stop - start == 8 else _xxh64(start, stop)
        remainder = digest - _upper_product(digest, reciprocal) * table_rows
        rows[count] = min(remainder, remainder - table_rows)
        count += uint64(kept[index])  # The row of a string that is not kept is overwritten by the next one.
    return rows[:count]


@numba.njit(types.uint64[::1](_BYTES, _OFFSETS), cache=True, nogil=True)
def hashes(text: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Returns the 64-bit hash of each string `text[offsets[i]:offsets[i + 1]]`."""
    found = np.empty(len(offsets) - 1, np.uint64)
    address = np.int64(text.ctypes.data)
    for index in range(len(found)):
        found[index] = _xxh64(address + offsets[index], address + offsets[index + 1])
    return found
