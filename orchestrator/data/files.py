"""Find and open a data set's files."""

import errno
import glob
import os
import posixpath
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import fsspec
import xxhash

from orchestrator.data import table_formats
from orchestrator.data.listing import FileInfo, Glob, info_or_none, is_hidden, list_folder, real_path
from orchestrator.data.table_formats import DELTA, Table
from orchestrator.errors import MissingDataError, ShardwiseError, UserError

#: The fingerprint of a large file reads `_SAMPLE_BYTES` at each of this many evenly spaced places, and at the end.
_SAMPLES = 16
_SAMPLE_BYTES = 2**16
_NETWORK_LIBRARIES = ("botocore", "aiobotocore", "aiohttp")


def absolute_path(path: str | os.PathLike[str]) -> str:
    """Return a URL as it is, and a local path as an absolute one."""
    text = os.fspath(path)
    return text if "://" in text else os.path.abspath(text)


@contextmanager
def open_file(path: str) -> Iterator[IO[bytes]]:
    """Open a file for reading. While it is open, any failure of the storage is an OSError with an `errno`."""
    filesystem, inner = _locate(path)
    with _network_errors_as_os_errors(), filesystem.open(inner, "rb") as file:
        yield file


def find_files(pattern: str, key: str, behavior_version: int = 2) -> dict[str, FileInfo]:
    """Return the details of each file that a file, folder or glob stands for, by relative name and in name order.

    The details have `path` and `size`. Of a Delta table only the live files count, with the further details that
    `table_formats.live_delta_files` gives. Behavior version 1 takes every file of any table format, and names the
    format under `ignored_table`. Messages start with `key`, unless it is empty.
    """
    filesystem, path = _locate(pattern)
    if pattern.endswith("/") and glob.has_magic(path):
        path = path.rstrip("/") + "/"
    place = f"{key}: {pattern}" if key else pattern
    search = _Search(filesystem, "://" in pattern, behavior_version)
    try:
        with _network_errors_as_os_errors():
            filesystem.invalidate_cache()
            found = search.find(path)
    except OSError as error:
        raise storage_failure(place, error) from None
    if not found:
        raise MissingDataError(f"{place} {'holds no data file' if search.is_folder else 'matches no file'}.")
    return dict(sorted(found.items()))


def is_storage_failure(error: Exception) -> bool:
    """Tell whether an error comes from the storage, and so may be temporary, rather than from a file's content."""
    return isinstance(error, PermissionError | FileNotFoundError) or bool(getattr(error, "errno", None))


def storage_failure(place: str, error: Exception) -> ShardwiseError:
    """Describe a failed listing or read in one line."""
    problem = " ".join(str(getattr(error, "strerror", None) or error).split()).rstrip(".")
    if isinstance(error, FileNotFoundError):
        problem = "a file that was listed is not there"
    filename = getattr(error, "filename", None)
    if filename and not place.endswith(str(filename)):
        problem += f" ({filename})"
    if isinstance(error, PermissionError):
        return UserError(f"{place} could not be read: {problem}. Check the permissions and the credentials.")
    return ShardwiseError(f"{place} could not be read: {problem}. Check the storage, and try again.")


def unreadable(path: str, error: Exception) -> ShardwiseError:
    """Describe an error that came up while a file was read."""
    if is_storage_failure(error):
        return storage_failure(path, error)
    return UserError(
        f"{path} cannot be read: {str(error).strip().rstrip('.')}.\n"
        "  Repair the file, or leave it out with a glob such as folder/*.parquet."
    )


def fingerprint(file: IO[bytes], size_bytes: int, whole: bool) -> str:
    """Hash a file's size, and all of its content or evenly spaced parts of it."""
    digest = xxhash.xxh3_128(str(size_bytes).encode())
    if whole:
        read_bytes = 2**20
        starts = list(range(0, size_bytes, read_bytes))
    else:
        read_bytes = _SAMPLE_BYTES
        last = max(0, size_bytes - read_bytes)
        starts = [last * index // _SAMPLES for index in range(_SAMPLES + 1)]
    for start in starts:
        file.seek(start)
        digest.update(file.read(read_bytes))
    return digest.hexdigest()


def _locate(path: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the file system that a path or URL belongs to, and the path inside it."""
    if "://" not in path:
        return fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(path))
    try:
        return fsspec.core.url_to_fs(path)
    except (ImportError, ValueError) as error:
        raise UserError(f"{path}: {error}") from None


@contextmanager
def _network_errors_as_os_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_network = isinstance(error, TimeoutError | ConnectionError)
        if not is_network and not type(error).__module__.startswith(_NETWORK_LIBRARIES):
            raise
        raise OSError(errno.EIO, str(error) or type(error).__name__) from error


@dataclass(frozen=True)
class _Folder:
    """A folder that is still to be searched."""

    path: str
    pattern: Glob
    #: The table (Delta, Iceberg or the like) that the folder lies in, if any.
    table: Table | None


class _Search:
    """One search for the files of a pattern."""

    def __init__(self, filesystem: fsspec.AbstractFileSystem, is_url: bool, behavior_version: int) -> None:
        self._filesystem = filesystem
        self._is_url = is_url
        self._behavior_version = behavior_version
        self._found: dict[str, FileInfo] = {}
        #: Whether the pattern turned out to be the name of a folder.
        self.is_folder = False

    def find(self, path: str) -> dict[str, FileInfo]:
        """Return the files by their names relative to the folder that the pattern starts from."""
        # A file or folder may have brackets in its own name, so a name counts as a pattern only if it does not exist.
        base = path.rstrip("/") or "/"
        info = info_or_none(self._filesystem, base)
        if info and info["type"] != "directory":
            self._add_named_file(base, info)
            return {posixpath.basename(base): self._found[base]}
        self.is_folder = info is not None
        while info is None and glob.has_magic(base):
            base = posixpath.dirname(base)
            info = info_or_none(self._filesystem, base)
        if info is None or info["type"] != "directory":
            return {}
        table = table_formats.table_around(self._filesystem, base)
        self._walk(_Folder(base, Glob.of(path[len(base) :]), table))
        return {posixpath.relpath(path, base): info for path, info in self._found.items()}

    def _add_named_file(self, path: str, info: FileInfo) -> None:
        folder, name = posixpath.split(path)
        table = None if is_hidden(name) else table_formats.table_around(self._filesystem, folder)
        if table is None or not self._follows_log(table):
            self._add(path, info, table)
            return
        self._add_live_files(folder, Glob.of(glob.escape(name)), table)
        if path not in self._found:
            raise UserError(
                f"{self._full_path(path)} is not a live file of the Delta table {self._full_path(table.root)}. "
                "Name the table's folder, or copy the file out of it."
            )

    def _walk(self, start: _Folder) -> None:
        """Search a folder and those below it, one level at a time, with the folders of a level in parallel."""
        folders = [start]
        seen: dict[str, str] = {}
        with ThreadPoolExecutor(8) as pool:
            while folders:
                if self._behavior_version > 1:
                    self._refuse_repeats(folders, seen)
                folders = [inner for subfolders in pool.map(self._visit, folders) for inner in subfolders]

    def _refuse_repeats(self, folders: list[_Folder], seen: dict[str, str]) -> None:
        """Refuse a folder that a link leads to a second time. `seen` maps each real path to its first name."""
        for folder in folders:
            first = seen.setdefault(real_path(self._filesystem, folder.path), folder.path)
            if first != folder.path:
                raise UserError(
                    f"{folder.path} and {first} are one folder, whose rows would be read twice. "
                    "Remove the link, or leave it out with a glob."
                )

    def _visit(self, folder: _Folder) -> list[_Folder]:
        """Add a folder's files, and return the subfolders to search."""
        entries = list_folder(self._filesystem, folder.path)
        names = {name for name, entry in entries.items() if entry.is_folder}
        table = table_formats.table_at(self._filesystem, folder.path, names.__contains__) or folder.table
        if table and self._follows_log(table):
            self._add_live_files(folder.path, folder.pattern, table)
            return []
        subfolders = []
        for name, entry in entries.items():
            pattern = folder.pattern.after(name)
            path = posixpath.join(folder.path, name)
            if is_hidden(name) or not pattern.can_match:
                continue
            if entry.is_folder:
                # Under behavior version 1, a glob does not lead through a link in the middle of a path.
                if self._behavior_version > 1 or pattern.is_matched or not entry.is_link:
                    subfolders.append(_Folder(path, pattern, table))
            elif pattern.is_matched:
                self._add(path, entry.info or self._filesystem.info(path), table)
        return subfolders

    def _follows_log(self, table: Table) -> bool:
        """Tell whether this table's files are taken from its log, instead of from listing its folders."""
        return table.kind == DELTA and self._behavior_version > 1

    def _add(self, path: str, info: FileInfo, table: Table | None) -> None:
        table = table or table_formats.table_of_file(path)
        if table and self._behavior_version > 1:
            raise Table(table.kind, self._full_path(table.root)).refusal()
        self._found[path] = info | {"path": self._full_path(path), "ignored_table": table.kind if table else None}

    def _add_live_files(self, folder: str, pattern: Glob, table: Table) -> None:
        """Add the files of a Delta table that lie under `folder` and match."""
        root = real_path(self._filesystem, table.root)
        inside = real_path(self._filesystem, folder).removeprefix(root).strip("/")
        prefix = f"{inside}/" if inside else ""
        for name, info in table_formats.live_delta_files(self._full_path(root)).items():
            below = name.removeprefix(prefix)
            if name.startswith(prefix) and pattern.after(below).is_matched:
                path = posixpath.join(folder, below)
                self._found[path] = info | {"path": self._full_path(path)}

    def _full_path(self, path: str) -> str:
        """Return the path with its protocol, if the user gave one."""
        return self._filesystem.unstrip_protocol(path) if self._is_url else path
