"""Notices that the files which a loaded model still reads from have been overwritten, as `cp` would do."""

import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.errors import StorageError


class FileWatch:
    """It keeps the files open. Deleting one, or renaming another over it, does no harm and counts as no change."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._files = {}
        for path in paths:
            descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self._files[path] = descriptor, _version_of(descriptor)

    def __reduce__(self) -> tuple[type, tuple[list[Path]]]:
        """Descriptors mean nothing in another process."""
        return FileWatch, ([],)

    def check(self) -> None:
        for path, (descriptor, version) in self._files.items():
            if _version_of(descriptor) != version:
                raise StorageError(
                    f"{path} was overwritten after the model was loaded. Load it again, or start the server again. "
                    "Copy a newer export to a folder of its own."
                )

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises StorageError, in place of any result or other error, if the block may have read a changed file."""
        self.check()
        try:
            yield
        finally:
            self.check()


def _version_of(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
