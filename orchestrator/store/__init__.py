"""The one way into a run folder: whole objects under keys, as object storage offers them."""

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
    """Objects appear whole or not at all. Keys are relative paths with `/` between their parts."""

    location: str
    #: How often it is reasonable to ask it for news.
    poll_s: float

    def put(self, key: str, chunks: Chunks, *, durable: bool = True) -> None:
        """Create or replace an object. A durable one survives a power cut once this returns."""

    def put_if_absent(self, key: str, data: bytes) -> bool:
        """Create a durable object. Of several callers exactly one gets True."""

    def get(self, key: str) -> bytes:
        """Raises FileNotFoundError when there is no such object."""

    def list(self, folder: str, *, deep: bool = True) -> dict[str, int]:
        """The size of each object under `folder`, by key, in key order. An error is raised, never passed over."""

    def delete(self, key: str) -> None:
        """Does nothing when there is no such object."""

    def append(self, key: str, lines: bytes) -> None:
        """Add whole lines to a log."""

    def read_log(self, key: str) -> bytes:
        """Empty when there is no such log."""

    def local_path(self, key: str) -> Path:
        """A file on this machine with the object's content, for reading at random places."""


def open_store(location: str) -> Store:
    if location.startswith("s3://"):
        from orchestrator.store.s3 import S3Store

        return S3Store(location)
    if "://" in location:
        raise UserError(f"{location}: a run folder is an s3:// address, or a path that all workers share.")
    root = Path(location).expanduser().resolve()
    if any(path.exists() and not path.is_dir() for path in (root, *root.parents)):
        raise UserError(f"{location} cannot be a run folder: a file is in its place. Choose another path.")
    return FolderStore(root)


def read_optional(store: Store, key: str) -> bytes | None:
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
    try:
        get_when_visible(store, lease_key)
    except FileNotFoundError:
        raise UserError(
            f"The worker on {socket.gethostname()} cannot see the run folder {store.location}.\n"
            "  Give --run-dir a folder on storage that every node mounts at the same path."
        ) from None
