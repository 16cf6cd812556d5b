"""A run folder on a local or network file system."""

import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from orchestrator.errors import ShardwiseError
from orchestrator.store.retry import retry_transient

#: A pattern for what follows an object's key in the name of a file that is still being written.
PARTIAL_SUFFIX = r"\.[0-9a-f]{8}\.partial"


class FolderStore:
    """A `Store` in which each object is a file. It is written under a temporary name, and then renamed or linked."""

    poll_s = 0.05

    def __init__(self, root: Path) -> None:
        self.root = root
        self.location = str(root)

    def put(self, key: str, chunks: Iterable[bytes | memoryview], *, durable: bool = True, cached: bool = True) -> None:
        def write() -> None:
            with self._staged(key, chunks, durable, cached) as (staged, path):
                staged.replace(path)

        if isinstance(chunks, Sequence):
            retry_transient(write)
        else:  # An iterator can be read only once, so there is no second try.
            write()

    def put_if_absent(self, key: str, data: bytes) -> bool:
        def create() -> bool:
            with self._staged(key, [data], durable=True, cached=True) as (staged, path):
                try:
                    os.link(staged, path)
                except FileExistsError:
                    return False
            return True

        return retry_transient(create)

    def get(self, key: str) -> bytes:
        return retry_transient(self.local_path(key).read_bytes)

    def get_uncached(self, key: str) -> bytes | memoryview:
        from orchestrator.store.direct_io import read_direct  # NumPy would slow `--help` down

        def read() -> bytes | memoryview:
            with self.local_path(key).open("rb") as file:
                return read_direct(file)

        return retry_transient(read)

    def get_range(self, key: str, start: int, stop: int) -> bytes:
        def read() -> bytes:
            with self.local_path(key).open("rb") as file:
                file.seek(start)
                return file.read(stop - start)

        return retry_transient(read)

    def list(self, folder: str, *, deep: bool = True) -> dict[str, int]:
        return dict(sorted(retry_transient(lambda: self._sizes(self.local_path(folder), deep)).items()))

    def delete(self, key: str) -> None:
        path = self.local_path(key)
        retry_transient(lambda: path.unlink(missing_ok=True))
        with suppress(OSError):  # Remove the folders that are now empty.
            for parent in path.parents[: len(PurePosixPath(key).parts) - 1]:
                parent.rmdir()

    def append(self, key: str, lines: bytes) -> None:
        with retry_transient(lambda: self.local_path(key).open("a+b")) as log:
            end = log.seek(0, os.SEEK_END)
            if end and os.pread(log.fileno(), 1, end - 1) != b"\n":  # A crash left half a line, so drop it.
                log.seek(0)
                log.truncate(log.read().rfind(b"\n") + 1)
            try:
                log.write(lines)
                log.flush()
            except OSError:  # Undo a partial write, because the caller will send these lines again.
                os.ftruncate(log.fileno(), min(end, os.fstat(log.fileno()).st_size))
                raise

    def read_log(self, key: str) -> bytes:
        try:
            return self.get(key)
        except FileNotFoundError:
            return b""

    def local_path(self, key: str) -> Path:
        path = Path(os.path.realpath(self.root / key))
        if not path.is_relative_to(self.root):
            raise ShardwiseError(f"{self.location}: {key} leads outside the run folder, and is not opened.")
        return path

    def _sizes(self, folder: Path, deep: bool) -> dict[str, int]:
        """Returns the size of each file by key. Unlike `os.walk`, it raises an error if a folder cannot be read."""
        try:
            with os.scandir(folder) as scan:
                entries = [*scan]
        except (FileNotFoundError, NotADirectoryError):
            return {}
        sizes = {}
        for entry in entries:
            path = Path(entry.path)
            if not entry.is_dir():
                sizes[path.relative_to(self.root).as_posix()] = _size_of(entry)
            elif deep and not entry.is_symlink():
                sizes |= self._sizes(path, deep)
        return sizes

    @contextmanager
    def _staged(
        self, key: str, chunks: Iterable[bytes | memoryview], durable: bool, cached: bool
    ) -> Iterator[tuple[Path, Path]]:
        """Writes a partial file, and yields its path and the object's. The caller renames or links it into place.

        Afterwards the partial file is removed. If `durable`, the file and the folders that changed are synced.
        """
        path = self.local_path(key)
        created = [parent for parent in path.parents if not parent.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        staged = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
        try:
            with open(staged, "wb") as file:
                if cached:
                    file.writelines(chunks)
                else:
                    from orchestrator.store.direct_io import write_direct  # NumPy would slow `--help` down

                    write_direct(file, chunks)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            yield staged, path
        finally:
            with suppress(OSError):
                staged.unlink()
        if durable:
            for entry in (path, *created):
                _sync_folder(entry.parent)


def _size_of(entry: os.DirEntry[str]) -> int:
    """Returns a file's size, or 0 if it is listed but cannot be found. It may well be there a moment later."""
    try:
        return entry.stat().st_size
    except FileNotFoundError:
        return 0


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
