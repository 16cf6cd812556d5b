"""A run folder on S3, Google Cloud Storage or Azure Blob Storage. Nothing is ever renamed or appended to."""

import functools
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from orchestrator.store.remote import network_errors_as_os_errors, open_filesystem, revision_of
from orchestrator.store.shared_copies import shared_copy

#: A log's newest segment is rewritten with every addition, until it is this large.
_SEGMENT_BYTES = 2**16
Result = TypeVar("Result")


def _as_os_errors(method: Callable[..., Result]) -> Callable[..., Result]:
    @functools.wraps(method)
    def translating(store: "ObjectStore", *arguments: Any, **options: Any) -> Result:
        with network_errors_as_os_errors(store.location):
            return method(store, *arguments, **options)

    return translating


def _status_of(error: OSError) -> int | None:
    """Returns the HTTP status of the response that caused an error of s3fs."""
    return getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")


class ObjectStore:
    """A `Store` of objects. They cannot grow, so the log `name.ext` is kept as segments `name/000000.ext` and so on."""

    poll_s = 0.5

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")
        options: dict[str, Any] = {"use_listings_cache": False}
        if url.startswith("s3://") and "AWS_MAX_ATTEMPTS" not in os.environ:
            # Callers retry too. With botocore's own five tries, an outage would go unreported for half a minute.
            options["config_kwargs"] = {"retries": {"mode": "standard", "total_max_attempts": 3}}
        self._client, self._root = open_filesystem(self.location, **options)
        #: For each log, the number and the content of the segment that this process is writing.
        self._tails: dict[str, tuple[int, bytes]] = {}
        #: The files that `local_path` has downloaded, by key.
        self._copies: dict[str, IO[bytes]] = {}
        self._copying = threading.Lock()

    @_as_os_errors
    def put(self, key: str, chunks: Iterable[bytes | memoryview], *, durable: bool = True, cached: bool = True) -> None:
        if isinstance(chunks, Sequence):
            self._client.pipe_file(self._path(key), b"".join(chunks))
            return
        # A stream may have any length, and no part of it may appear early, so it is collected in a local file first.
        with tempfile.NamedTemporaryFile() as spool:
            spool.writelines(chunks)
            spool.flush()
            self._client.put_file(spool.name, self._path(key))

    @_as_os_errors
    def put_if_absent(self, key: str, data: bytes) -> bool:
        try:
            self._client.pipe_file(self._path(key), data, mode="create")
        except FileExistsError:
            return False
        except OSError as error:  # Servers report a lost race in several ways, and s3fs recognizes only one.
            if _status_of(error) not in (409, 412) or not self._client.exists(self._path(key)):
                raise
            return False
        return True

    @_as_os_errors
    def get(self, key: str) -> bytes:
        return self._client.cat_file(self._path(key))

    def get_uncached(self, key: str) -> bytes:
        return self.get(key)

    @_as_os_errors
    def get_range(self, key: str, start: int, stop: int) -> bytes:
        return self._client.cat_file(self._path(key), start=start, end=stop)

    @_as_os_errors
    def list(self, folder: str, *, deep: bool = True) -> dict[str, int]:
        try:
            path = self._path(folder)
            found = self._client.find(path, detail=True).values() if deep else self._client.ls(path, detail=True)
        except FileNotFoundError:
            return {}
        files = (info for info in found if info["type"] == "file")
        return dict(sorted((info["name"].removeprefix(f"{self._root}/"), info["size"]) for info in files))

    @_as_os_errors
    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._client.rm_file(self._path(key))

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
        """Downloads the object, unless a process on this node has a copy of it."""
        path = self._path(key)
        with self._copying:
            if key not in self._copies:
                name = f"{self.location}/{key} {revision_of(self._client.info(path))}"
                self._copies[key] = shared_copy(name, functools.partial(self._client.get_file, path))
        return Path(f"/proc/self/fd/{self._copies[key].fileno()}")

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}".rstrip("/")
