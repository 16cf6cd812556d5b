"""The machine that a process runs on."""

import ctypes
import os
import re
from contextlib import suppress
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def host_memory_bytes() -> int:
    """The machine's memory, or the container's limit."""
    limits = [psutil.virtual_memory().total]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)


def host_cores() -> int:
    return len(os.sched_getaffinity(0))


def prepare_process() -> None:
    """Have glibc keep freed memory: every step allocates the same buffers, and fresh pages are slow."""
    with suppress(OSError, AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        for option, value in ((_M_MMAP_THRESHOLD, 2**25), (_M_TRIM_THRESHOLD, 2**30), (_M_TOP_PAD, 2**26)):
            mallopt(option, value)


class MemoryGauge:
    """The most memory that this process has held since `start`, without its interpreter and libraries."""

    def start(self) -> None:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # resets the kernel's high-water mark
        self._before_bytes = self._status().get("RssAnon", 0)

    def peak_bytes(self) -> int:
        now = self._status()
        return max(now.get("VmHWM", 0) - now.get("RssFile", 0) - now.get("RssShmem", 0) - self._before_bytes, 0)

    @staticmethod
    def _status() -> dict[str, int]:
        sizes = re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text())
        return {name: 1024 * int(size) for name, size in sizes}


def local_disk(folder: str) -> tuple[int, bool]:
    """Its free bytes, and whether it is really memory."""
    path = Path(folder).resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return psutil.disk_usage(folder).free, nearest is not None and nearest.fstype in ("tmpfs", "ramfs")
