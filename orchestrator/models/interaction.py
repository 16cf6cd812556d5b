"""DLRM's interaction layer: a sample's first vector, followed by the dot products of all pairs of its vectors.

On CPU it uses kernels of its own. `torch.bmm` is slow on such small matrices, and needs the vectors stacked first,
which takes longer than the products. The kernels work on raw addresses, 16 floats or 64 bytes at a time.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from numpy import uint64
from torch import Tensor, nn

from orchestrator.simd import keep_alive, lanes_sum, load1, load16, prefetch, store

#: How many samples ahead the kernels prefetch.
_AHEAD = 4


class DotInteraction(nn.Module):
    """Maps vectors of [batch, dim] to [batch, dim + pairs]. The pairs are in the order of `torch.triu_indices`."""

    pairs: Tensor

    def __init__(self, vectors: int) -> None:
        super().__init__()
        first, second = torch.triu_indices(vectors, vectors, offset=1)
        self.register_buffer("pairs", first * vectors + second, persistent=False)

    def forward(self, vectors: Sequence[Tensor]) -> Tensor:
        if _suits_kernels(vectors):
            return _CpuInteraction.apply(*(vector.contiguous() for vector in vectors))
        stacked = torch.stack(list(vectors), dim=1)
        dots = torch.bmm(stacked, stacked.transpose(1, 2)).flatten(1)
        return torch.cat([vectors[0], dots.gather(1, self.pairs.expand(len(dots), -1))], dim=1)


def _suits_kernels(vectors: Sequence[Tensor]) -> bool:
    """`torch.compile` cannot trace the kernels. They use one thread, so `torch.bmm` is faster with more than two."""
    if torch.compiler.is_compiling() or torch.get_num_threads() > 2:
        return False
    shape = vectors[0].shape
    are_plain = all(type(one) is Tensor and one.is_cpu and one.dtype == torch.float32 for one in vectors)
    return are_plain and shape[1] % 16 == 0 and all(one.shape == shape for one in vectors)


def _addresses(vectors: Sequence[Tensor]) -> np.ndarray:
    """The vectors must be contiguous, and the caller must keep them alive."""
    return np.array([vector.data_ptr() for vector in vectors], np.int64)


class _CpuInteraction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *vectors: Tensor) -> Tensor:
        context.save_for_backward(*vectors)
        samples, dim = vectors[0].shape
        output = vectors[0].new_empty(samples, dim + len(vectors) * (len(vectors) - 1) // 2)
        _forward(_addresses(vectors), dim, output.numpy())
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        vectors = [one.contiguous() for one in context.saved_tensors]  # a hook may have stored them in another layout
        if torch.is_grad_enabled():
            return _differentiable_backward(vectors, gradient)
        gradients = vectors[0].new_empty(len(vectors), *vectors[0].shape)
        _backward(_addresses(vectors), gradient.contiguous().numpy(), gradients.numpy())
        return gradients.unbind()


def _differentiable_backward(vectors: Sequence[Tensor], gradient: Tensor) -> tuple[Tensor, ...]:
    """`_backward` in torch's operators, for a backward pass that is itself differentiated."""
    count, dim = len(vectors), vectors[0].shape[1]
    first, second = torch.triu_indices(count, count, offset=1)
    factors = gradient.new_zeros(len(gradient), count, count)
    factors[:, first, second] = gradient[:, dim:]
    of_first, *of_others = torch.bmm(factors + factors.mT, torch.stack(list(vectors), dim=1)).unbind(1)
    return of_first + gradient[:, :dim], *of_others


@numba.njit(inline="always")
def _pack(addresses: np.ndarray, sample: int, size: int, target: int) -> None:
    """Copy a sample's vectors of `size` bytes side by side. In place, they would compete for the same cache sets."""
    for number in range(len(addresses)):
        for at in range(0, size, 64):
            source = addresses[number] + sample * size + at
            prefetch(source + _AHEAD * size)
            store(target + number * size + at, load16(source))


@numba.njit("void(i8[::1], i8, f4[:, ::1])", cache=True, nogil=True)
def _forward(addresses: np.ndarray, dim: int, output: np.ndarray) -> None:
    size = 4 * dim
    packed = np.empty((len(addresses), dim), np.float32)
    start = np.int64(packed.ctypes.data)
    stop = start + len(addresses) * size
    for sample in range(len(output)):
        _pack(addresses, sample, size, start)
        target = np.int64(output.ctypes.data) + sample * output.strides[0]
        for at in range(0, size, 64):
            store(target + at, load16(start + at))
        target += size
        for first in range(start, stop, size):
            for second in range(first + size, stop, size):
                total = load16(first) * load16(second)
                for at in range(64, size, 64):
                    total = total + load16(first + at) * load16(second + at)
                store(target, lanes_sum(total))
                target += 4
    keep_alive(packed, addresses)


@numba.njit("void(i8[::1], f4[:, ::1], f4[:, :, ::1])", cache=True, nogil=True)
def _backward(addresses: np.ndarray, output_gradient: np.ndarray, gradients: np.ndarray) -> None:
    """A vector's gradient is the sum of the other vectors, each times the gradient of its dot product with that one."""
    count, samples, dim = gradients.shape
    size = 4 * dim
    # Four vectors' sums are made at once, so that the processor need not wait for each addition. `sums` and `factors`
    # are padded for that.
    packed = np.empty((count, dim), np.float32)
    sums = np.empty((count + 3, dim), np.float32)
    factors = np.zeros((count, count + 3), np.float32)
    zeros = np.zeros(16, np.float32)
    packed_at, sums_at = np.int64(packed.ctypes.data), np.int64(sums.ctypes.data)
    for sample in range(samples):
        _pack(addresses, sample, size, packed_at)
        pair = uint64(dim)
        for first in range(uint64(count)):
            for second in range(first + uint64(1), uint64(count)):
                factors[first, second] = factors[second, first] = output_gradient[sample, pair]
                pair += uint64(1)
        for first in range(0, count, 4):
            for at in range(0, size, 64):
                factor_at = np.int64(factors.ctypes.data) + 4 * first
                a = b = c = d = load16(np.int64(zeros.ctypes.data))
                for other_at in range(packed_at + at, packed_at + count * size, size):
                    other = load16(other_at)
                    a = a + other * load1(factor_at)
                    b = b + other * load1(factor_at + 4)
                    c = c + other * load1(factor_at + 8)
                    d = d + other * load1(factor_at + 12)
                    factor_at += factors.strides[0]
                for number, total in enumerate((a, b, c, d)):
                    store(sums_at + (first + number) * size + at, total)
        sums[0] += output_gradient[sample, :dim]
        for number in range(count):
            target = np.int64(gradients.ctypes.data) + (number * samples + sample) * size
            for at in range(0, size, 64):
                prefetch(target + at + _AHEAD * size)
                store(target + at, load16(sums_at + number * size + at))
    keep_alive(packed, factors)
    keep_alive(sums, zeros)
