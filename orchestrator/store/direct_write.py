"""Write a large file past the page cache.

Filling the page cache takes a worker's core several times as long as the write itself, and evicts the training data.
"""

import errno
import fcntl
import mmap
import os
from collections.abc import Iterable
from contextlib import suppress

#: `O_DIRECT` takes only whole blocks in aligned memory, so the bytes pass through a buffer.
BUFFER_BYTES = 8 * 2**20
_BLOCK_BYTES = 4096


def write_direct(descriptor: int, chunks: Iterable[bytes | memoryview]) -> None:
    """Write to an empty file. Only a last block that is not whole goes through the page cache."""
    memory = mmap.mmap(-1, BUFFER_BYTES, mmap.MAP_PRIVATE)
    with suppress(OSError):  # the kernel has no transparent huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    buffer = memoryview(memory)
    filled = 0
    with suppress(OSError):  # the file system has no O_DIRECT
        _set_direct(descriptor, True)
    for chunk in chunks:
        view = memoryview(chunk)
        rest = view.cast("B") if view.nbytes else memoryview(b"")  # an empty array cannot be cast
        while rest:
            count = min(len(rest), BUFFER_BYTES - filled)
            buffer[filled : filled + count] = rest[:count]
            rest = rest[count:]
            filled += count
            if filled == BUFFER_BYTES:
                _write_all(descriptor, buffer)
                filled = 0
    in_whole_blocks = filled - filled % _BLOCK_BYTES
    _write_all(descriptor, buffer[:in_whole_blocks])
    _set_direct(descriptor, False)
    _write_all(descriptor, buffer[in_whole_blocks:filled])


def _write_all(descriptor: int, data: memoryview) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except OSError as error:
            # A file system may accept the flag and then refuse the write. The rest of a short write is also unaligned.
            if error.errno != errno.EINVAL or not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
                raise
            _set_direct(descriptor, False)


def _set_direct(descriptor: int, is_direct: bool) -> None:
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT if is_direct else flags & ~os.O_DIRECT)
