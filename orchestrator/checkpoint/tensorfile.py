"""Write and read safetensors files without copies. The safetensors library can neither stream nor return views."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

CODES = {"float32": "F32", "float16": "F16", "int32": "I32", "uint8": "U8"}
_DTYPES = {code: dtype for dtype, code in CODES.items()}


@dataclass(frozen=True)
class Entry:
    """Describes one tensor in a file's header. `code` is the safetensors name of its dtype."""

    code: str
    shape: tuple[int, ...]
    size_bytes: int

    @staticmethod
    def of(dtype: str, shape: tuple[int, ...]) -> "Entry":
        return Entry(CODES[dtype], shape, math.prod(shape) * np.dtype(dtype).itemsize)


def header(entries: Mapping[str, Entry]) -> bytes:
    """Return the bytes that precede the tensors' data. The data must follow in the order of `entries`."""
    described = {}
    offset = 0
    for name, entry in entries.items():
        described[name] = {
            "dtype": entry.code,
            "shape": entry.shape,
            "data_offsets": [offset, offset + entry.size_bytes],
        }
        offset += entry.size_bytes
    text = json.dumps(described, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # pad to a multiple of 8 bytes
    return len(text).to_bytes(8, "little") + text


def encode(arrays: Mapping[str, np.ndarray]) -> list[bytes | memoryview]:
    """Return a file as chunks to write in order: the header, then a view of each array."""
    # The widest dtypes come first, so that every tensor is aligned.
    arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].itemsize))
    entries = {name: Entry.of(array.dtype.name, array.shape) for name, array in arrays.items()}
    return [header(entries), *(np.ascontiguousarray(array).data for array in arrays.values())]


def raw_tensors(file: bytes | bytearray | memoryview) -> dict[str, tuple[Entry, memoryview]]:
    """Return each tensor's entry and a view of its bytes. This also works for dtypes that NumPy lacks."""
    start = 8 + int.from_bytes(file[:8], "little")
    described = json.loads(bytes(file[8:start]))
    described.pop("__metadata__", None)
    body = memoryview(file)[start:]
    tensors = {}
    for name, tensor in described.items():
        data = body[slice(*tensor["data_offsets"])]
        tensors[name] = Entry(tensor["dtype"], tuple(tensor["shape"]), len(data)), data
    return tensors


def decode(file: bytes | bytearray | memoryview) -> dict[str, np.ndarray]:
    return {
        name: np.frombuffer(data, _DTYPES[entry.code]).reshape(entry.shape)
        for name, (entry, data) in raw_tensors(file).items()
    }
