"""A run folder on S3, or on anything that speaks its protocol. Nothing is ever renamed or appended to."""

import errno
import functools
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec

#: A log's newest segment is rewritten with every addition, until it is this large.
_SEGMENT_BYTES = 2**16
Result = TypeVar("Result")


def _as_os_errors(method: Callable[..., Result]) -> Callable[..., Result]:
    """Makes a method raise OSError for network errors, so that callers treat them as they would a failing disk."""

    @functools.wraps(method)
    def translating(store: "S3Store", *arguments: Any, **options: Any) -> Result:
        try:
            return method(store, *arguments, **options)
        except Exception as error:
            if not type(error).__module__.startswith(("botocore", "aiobotocore", "aiohttp", "fsspec")):
                raise
            raise OSError(errno.EIO, str(error) or type(error).__name__, store.location) from error

    return translating


def _status_of(error: OSError) -> int | None:
    """Returns the HTTP status of the response that caused an error of s3fs."""
    return getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")


class S3Store:
    """A `Store` on S3. S3 cannot append, so the log `name.ext` is kept as segments `name/000000.ext` and so on."""

    poll_s = 0.5

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")
        self._root = self.location.removeprefix("s3://")
        # Callers retry too. With botocore's own five tries, an outage would go unreported for half a minute.
        retries = {} if "AWS_MAX_ATTEMPTS" in os.environ else {"retries": {"mode": "standard", "total_max_attempts": 3}}
        self._s3 = fsspec.filesystem("s3", use_listings_cache=False, skip_instance_cache=True, config_kwargs=retries)
        #: For each log, the number and the content of the segment that this process is writing.
        self._tails: dict[str, tuple[int, bytes]] = {}
        #: The files that `local_path` has downloaded, by key.
        self._copies: dict[str, IO[bytes]] = {}
        self._copying = threading.Lock()

    @_as_os_errors
    def put(self, key: str, chunks: Iterable[bytes | memoryview], *, durable: bool = True) -> None:
        if isinstance(chunks, Sequence):
            self._s3.pipe_file(self._path(key), b"".join(chunks))
            return
        # A stream may have any length, and no part of it may appear early, so it is collected in a local file first.
        with tempfile.NamedTemporaryFile() as spool:
            spool.writelines(chunks)
            spool.flush()
            self._s3.put_file(spool.name, self._path(key))

    @_as_os_errors
    def put_if_absent(self, key: str, data: bytes) -> bool:
        try:
            self._s3.pipe_file(self._path(key), data, mode="create")
        except FileExistsError:
            return False
        except OSError as error:  # Servers report a lost race in several ways, and s3fs recognizes only one.
            if _status_of(error) not in (409, 412) or not self._s3.exists(self._path(key)):
                raise
            return False
        return True

    @_as_os_errors
    def get(self, key: str) -> bytes:
        return self._s3.cat_file(self._path(key))

    @_as_os_errors
    def list(self, folder: str, *, deep: bool = True) -> dict[str, int]:
        try:
            path = self._path(folder)
            found = self._s3.find(path, detail=True).values() if deep else self._s3.ls(path, detail=True)
        except FileNotFoundError:
            return {}
        files = (info for info in found if info["type"] == "file")
        return dict(sorted((info["name"].removeprefix(f"{self._root}/"), info["size"]) for info in files))

    @_as_os_errors
    def delete(self, key: str) -> None:
        self._s3.rm_file(self._path(key))

    def append(self, key: str, lines: bytes) -> None:
        folder, _, suffix = key.rpartition(".")
        if key in self._tails:
            number, tail = self._tails[key]
        else:  # Each process starts a new segment.
            number = len(self.list(folder))
            tail = b""
        self.put(f"{folder}/{number:06}.{suffix}", [tail, lines])
        if len(tail) < _SEGMENT_BYTES:
            self._tails[key] = (number, tail + lines)
        else:
            self._tails[key] = (number + 1, b"")

    def read_log(self, key: str) -> bytes:
        return b"".join(map(self.get, self.list(key.rpartition(".")[0])))

    @_as_os_errors
    def local_path(self, key: str) -> Path:
        """Downloads the object once, to an unnamed file that the system removes even if this process is killed."""
        with self._copying:
            if key not in self._copies:
                copy = tempfile.TemporaryFile()  # noqa: SIM115 - it stays open on purpose
                self._s3.get_file(self._path(key), f"/proc/self/fd/{copy.fileno()}")
                self._copies[key] = copy
        return Path(f"/proc/self/fd/{self._copies[key].fileno()}")

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}".rstrip("/")
