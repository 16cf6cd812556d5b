"""A file system that fails at random: errors from the system calls themselves, and new files that show late."""

import errno
import os
import random
import sys
import threading
import time
import zlib
from collections import Counter
from contextlib import contextmanager
from unittest import mock

from orchestrator.store.folder import FolderStore

_KINDS = {"os.scandir": "list", "os.remove": "delete", "os.rename": "write", "os.link": "write"}
_active = []


def _audit(event, arguments):
    if _active and (event == "open" or event in _KINDS) and isinstance(arguments[0], str | os.PathLike):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        _active[-1](_KINDS.get(event) or ("write" if writes else "read"), os.fspath(arguments[0]))


sys.addaudithook(_audit)  # a hook cannot be removed, so there is one, which does nothing between tests


@contextmanager
def intercepting(fault):
    """Call `fault(kind, path)` before each listing, read, write and deletion in this process. It may raise."""
    _active.append(fault)
    try:
        yield
    finally:
        _active.remove(fault)


class FlakyStorage:
    """Errors that pass hit every thread. Those that no retry of the store covers hit only the main thread."""

    def __init__(self, folder, seed):
        self.folder, self.seed, self.random = str(folder), seed, random.Random(seed)
        self.fired = Counter()
        self._spared = threading.local()

    @contextmanager
    def installed(self):
        listing = FolderStore.list

        def list_visible(store, folder, **options):
            found = listing(store, folder, **options)
            return {key: size for key, size in found.items() if not self._is_late(f"{store.root}/{key}")}

        with intercepting(self._fault), mock.patch.object(FolderStore, "list", list_visible):
            yield self

    @contextmanager
    def spared(self):
        """Let the test itself see the truth."""
        before = getattr(self._spared, "on", False)
        self._spared.on = True
        try:
            yield
        finally:
            self._spared.on = before

    def _concerns(self, path):
        return path.startswith(f"{self.folder}/") and not getattr(self._spared, "on", False)

    def _fault(self, kind, path):
        if not self._concerns(path):
            return
        draw, number = self.random.random(), None
        in_checkpoints = path.startswith(f"{self.folder}/checkpoints")
        if kind == "read" and "/cache/" not in path and self._is_late(path):
            number = errno.ENOENT
        elif draw < 0.04:
            number = self.random.choice([errno.ESTALE, errno.EIO])
        elif draw < 0.06 and in_checkpoints and (kind == "list" or (kind == "read" and os.path.isfile(path))):
            number = errno.ENOENT
        elif draw < 0.08 and in_checkpoints and threading.current_thread() is threading.main_thread():
            number = errno.ENOSPC if kind == "write" else errno.EACCES
        if number:
            self.fired[kind] += 1
            raise OSError(number, os.strerror(number), path)

    def _is_late(self, path):
        """A third of all new files hide for up to a third of a second, in no particular order."""
        draw = zlib.crc32(f"{self.seed}{os.path.basename(path)}".encode()) / 2**32
        try:
            late = draw < 1 / 3 and os.path.isfile(path) and time.time() - os.stat(path).st_ctime < draw
        except FileNotFoundError:
            return False
        if late and self._concerns(path) and not path.endswith("status.json"):  # that is replaced, and never new
            self.fired["late"] += 1
            return True
        return False
