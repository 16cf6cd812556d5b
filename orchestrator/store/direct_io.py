"""Write or read a large file past the page cache, with `O_DIRECT`.

Filling the page cache takes a worker's core several times as long as the transfer, and evicts the training data.
"""

import errno
import fcntl
import os
from collections.abc import Callable, Iterable
from typing import BinaryIO

import numpy as np

#: `O_DIRECT` takes only whole blocks in aligned memory, so written bytes pass through a buffer.
BUFFER_BYTES = 8 * 2**20
_BLOCK_BYTES = 4096


def write_direct(file: BinaryIO, chunks: Iterable[bytes | memoryview]) -> None:
    """Fill an empty file. Only a last block that is not whole goes through the page cache.

    A file that is not on a local disk gets ordinary writes, since each direct one would wait for the network.
    """
    descriptor = file.fileno()
    if not (_is_on_block_device(descriptor) and try_direct(descriptor)):
        file.writelines(chunks)
        return
    buffer = _aligned_buffer(BUFFER_BYTES)
    filled = 0
    for chunk in chunks:
        rest = np.frombuffer(chunk, np.uint8)  # NumPy lets other threads run while it copies
        while len(rest):
            count = min(len(rest), BUFFER_BYTES - filled)
            buffer[filled : filled + count] = rest[:count]
            rest = rest[count:]
            filled += count
            if filled == BUFFER_BYTES:
                _write_all(descriptor, buffer)
                filled = 0
    in_whole_blocks = filled - filled % _BLOCK_BYTES
    _write_all(descriptor, buffer[:in_whole_blocks])
    _end_direct(descriptor)
    _write_all(descriptor, buffer[in_whole_blocks:filled])


def read_direct(file: BinaryIO) -> bytes | memoryview:
    """Return all of a file that was just opened. One that is not on a local disk gets an ordinary read."""
    descriptor = file.fileno()
    if not (_is_on_block_device(descriptor) and try_direct(descriptor)):
        return file.read()
    size_bytes = os.fstat(descriptor).st_size
    buffer = _aligned_buffer(size_bytes + -size_bytes % _BLOCK_BYTES)
    filled = 0
    while filled < size_bytes and (count := _transfer(os.readv, descriptor, buffer[filled:])):
        filled += count
    return buffer[:filled].data


def _aligned_buffer(size_bytes: int) -> np.ndarray:
    memory = np.empty(size_bytes + _BLOCK_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _BLOCK_BYTES :][:size_bytes]


def _write_all(descriptor: int, data: np.ndarray) -> None:
    while len(data):
        data = data[_transfer(os.writev, descriptor, data) :]


def _transfer(call: Callable[[int, list[memoryview]], int], descriptor: int, data: np.ndarray) -> int:
    """Make one call of `os.readv` or `os.writev`, and return the number of bytes that it moved."""
    try:
        return call(descriptor, [data.data])
    except OSError as error:
        # A file system may accept the flag and then refuse the call. The rest of a short transfer is also unaligned.
        if error.errno != errno.EINVAL or not _flags(descriptor) & os.O_DIRECT:
            raise
    _end_direct(descriptor)
    return call(descriptor, [data.data])


def _is_on_block_device(descriptor: int) -> bool:
    """Linux gives the major number 0 to file systems without a device of their own, such as NFS, FUSE and tmpfs."""
    return os.major(os.fstat(descriptor).st_dev) != 0


def try_direct(descriptor: int) -> bool:
    """Turn `O_DIRECT` on for an open file. Returns False if its file system has none."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, _flags(descriptor) | os.O_DIRECT)
    except OSError:
        return False
    return True


def _end_direct(descriptor: int) -> None:
    fcntl.fcntl(descriptor, fcntl.F_SETFL, _flags(descriptor) & ~os.O_DIRECT)


def _flags(descriptor: int) -> int:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL)
