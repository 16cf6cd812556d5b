"""All access to a run folder goes through a `Store`, which holds whole objects under keys, as object storage does.

`open_store` chooses the implementation: `folder.py` for a file system, or `objects.py` for object storage. The other
modules deal with the clients of object stores (`remote.py`), with local files outside the run folder (`output.py`,
`temporary.py`, `scratch.py`, `scratch_arrays.py`, `shared_copies.py`), with retries (`retry.py`) and with writes and
reads past the page cache (`direct_io.py`).
"""

import re
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from orchestrator.errors import UserError
from orchestrator.store.folder import PARTIAL_SUFFIX, FolderStore
from orchestrator.store.retry import retry

Chunks = Iterable[bytes | memoryview]
#: A network file system may take a moment to show a new file.
VISIBLE_WITHIN_S = 3.0


class Store(Protocol):
    """A run folder. Objects appear whole or not at all, and keys are relative paths with `/` between their parts."""

    #: The path or URL of the run folder.
    location: str
    #: The number of seconds to wait between two polls of this store for changes.
    poll_s: float

    def put(self, key: str, chunks: Chunks, *, durable: bool = True, cached: bool = True) -> None:
        """Creates or replaces an object. A durable one survives a power cut once this returns.

        Turn `cached` off for a large object that is seldom read, to keep it out of this machine's page cache.
        """

    def put_if_absent(self, key: str, data: bytes) -> bool:
        """Creates a durable object unless it exists. Of several concurrent callers, exactly one gets True."""

    def get(self, key: str) -> bytes:
        """Returns an object's content. Raises FileNotFoundError if there is no such object."""

    def get_uncached(self, key: str) -> bytes | memoryview:
        """Like `get`, for a large object that is read only once. It stays out of this machine's page cache."""

    def get_range(self, key: str, start: int, stop: int) -> bytes:
        """Returns the bytes of an object from `start` up to `stop`."""

    def list(self, folder: str, *, deep: bool = True) -> dict[str, int]:
        """Returns the size of each object under `folder`, by key and in key order.

        Without `deep`, subfolders are left out. A failure raises an error, and never gives a shorter listing.
        """

    def delete(self, key: str) -> None:
        """Deletes an object, if it exists."""

    def append(self, key: str, lines: bytes) -> None:
        """Adds whole lines to a log. Read it with `read_log`, because a store may keep it as several objects."""

    def read_log(self, key: str) -> bytes:
        """Returns all that was appended to a log, or no bytes if there is no such log."""

    def local_path(self, key: str) -> Path:
        """Returns a file on this machine with the object's content, for random access."""


def open_store(location: str) -> Store:
    """Returns the store for a path or a URL. The folder does not have to exist yet."""
    if location.startswith(("s3://", "gs://", "az://")):
        from orchestrator.store.objects import ObjectStore

        return ObjectStore(location)
    if "://" in location:
        raise UserError(
            f"{location}: a run folder is an s3://, gs:// or az:// address, or a path that all workers share."
        )
    root = Path(location).expanduser().resolve()
    if any(path.exists() and not path.is_dir() for path in (root, *root.parents)):
        raise UserError(f"{location} cannot be a run folder: a file is in its place. Choose another path.")
    return FolderStore(root)


def read_optional(store: Store, key: str) -> bytes | None:
    """Returns an object's content, or None if there is no such object."""
    try:
        return store.get(key)
    except FileNotFoundError:
        return None


def get_when_visible(store: Store, key: str, wait_s: float | None = None) -> bytes:
    """Read an object that is known to have been written. Raises FileNotFoundError only after a wait."""
    wait_s = VISIBLE_WITHIN_S if wait_s is None else wait_s
    return retry(lambda: store.get(key), wait_s, lambda error: isinstance(error, FileNotFoundError))


def delete_matching(store: Store, folder: str, pattern: str) -> None:
    """Delete the objects under `folder` whose whole keys match, and their partial files.

    A run folder may hold a user's own files, so the pattern must admit only names that Shardwise gives.
    """
    for key in store.list(folder):
        if re.fullmatch(f"(?:{pattern})(?:{PARTIAL_SUFFIX})?", key):
            store.delete(key)


def check_visible(store: Store, lease_key: str) -> None:
    """Checks that this node sees the same run folder as the driver, by reading the lease that the driver wrote."""
    try:
        get_when_visible(store, lease_key)
    except FileNotFoundError:
        raise UserError(
            f"The worker on {socket.gethostname()} cannot see the run folder {store.location}.\n"
            "  Give --run-dir a folder on storage that every node mounts at the same path."
        ) from None
