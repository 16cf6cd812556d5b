"""Write a large file past the page cache, with `O_DIRECT`.

Filling the page cache takes a worker's core several times as long as the write itself, and evicts the training data.
"""

import errno
import fcntl
import os
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

#: `O_DIRECT` takes only whole blocks in aligned memory, so the bytes pass through a buffer.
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
    memory = np.empty(BUFFER_BYTES + _BLOCK_BYTES, np.uint8)
    buffer = memory[-memory.ctypes.data % _BLOCK_BYTES :][:BUFFER_BYTES]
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


def _write_all(descriptor: int, data: np.ndarray) -> None:
    while len(data):
        try:
            data = data[os.write(descriptor, data.data) :]
        except OSError as error:
            # A file system may accept the flag and then refuse the write. The rest of a short write is also unaligned.
            if error.errno != errno.EINVAL or not _flags(descriptor) & os.O_DIRECT:
                raise
            _end_direct(descriptor)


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
