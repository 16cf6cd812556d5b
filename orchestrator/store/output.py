"""Files that a command writes for its user. Each appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.errors import UserError
from orchestrator.store.temporary import temporary_folder

#: Every output is prepared beside its destination, in a temporary folder with this prefix.
STAGING_PREFIX = ".shardwise-partial-"


def check_writable(path: Path, by_renaming: bool = False) -> None:
    """Refuses a path that cannot be written, before any work is done. Set `by_renaming` if `staged_file` writes it."""
    if not path.parent.is_dir() or path.is_dir():
        raise UserError(f"{path} cannot be written. Name a file in a folder that exists.")
    if by_renaming and path.exists() and not path.is_file():
        raise UserError(f"{path} cannot be written: it is a device, a pipe or a socket. Name a regular file.")
    changed = path if path.exists() and not by_renaming else path.parent
    if not os.access(changed, os.W_OK):
        raise UserError(f"{path} cannot be written: {changed} is read-only for you. Name a file elsewhere.")


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yields the path to write instead, which replaces `path` if the block succeeds.

    It lies in a temporary folder, in which the caller may keep other files too.
    """
    with temporary_folder(path.parent, STAGING_PREFIX) as folder:
        staged = folder / "output"
        yield staged
        with open(staged, "rb") as file:
            os.fsync(file.fileno())  # Otherwise a power cut could leave neither the old file nor the new one.
        staged.replace(path)
