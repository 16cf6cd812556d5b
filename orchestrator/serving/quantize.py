"""Converts to and from fbgemm's row-wise integer formats, which its inference kernels take.

A row is its values in 8 or 4 bits each, the lowest bits first and padded to an even number of bytes, and then its
scale and its bias as float16.
"""

import numpy as np

BITS = {"int8": 8, "int4": 4}


def row_bytes(dim: int, bits: int) -> int:
    return 2 * -(-dim * bits // 16) + 4


def quantized(weights: np.ndarray, bits: int) -> np.ndarray:
    import fbgemm_gpu  # noqa: F401 - it registers the operator
    import torch

    padded = np.pad(weights, ((0, 0), (0, -weights.shape[1] % (16 // bits))), "edge")
    return torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(torch.from_numpy(padded).float(), bits).numpy()


def restored(rows: np.ndarray, dim: int, bits: int) -> np.ndarray:
    """Dequantizes rows to float32. This uses only numpy, so that a service does not need fbgemm."""
    values = rows[:, :-4]
    factors = rows[:, -4:].copy().view(np.float16).astype(np.float32)
    if bits == 4:
        values = np.stack([values & 15, values >> 4], axis=2).reshape(len(rows), 2 * values.shape[1])
    return values[:, :dim] * factors[:, :1] + factors[:, 1:]
