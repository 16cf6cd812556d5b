"""Temporary folders that do not pile up when their owners are killed.

Each holds a marker file, which its owner keeps locked. The system drops the lock when the owner dies, however it
does. A marker that can be locked therefore proves both that the folder is Shardwise's and that nobody uses it.
"""

import fcntl
import os
import shutil
import socket
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from orchestrator.signals import defer_signals

MARKER = ".shardwise-temporary"

#: It is called with a folder that is about to be removed. If it raises OSError, the folder stays for a later try.
BeforeRemoval = Callable[[Path], None]


@contextmanager
def temporary_folder(
    parent: str | os.PathLike[str], prefix: str, before_removal: BeforeRemoval | None = None
) -> Iterator[Path]:
    """Yields a new folder that only this user can enter, and removes it afterwards.

    Its name is `prefix` and eight characters, and it holds nothing but `MARKER`. The folders with this prefix that
    dead processes left in `parent` are removed first.
    """
    clear_abandoned(parent, prefix, before_removal)
    with ExitStack() as cleanup:
        with defer_signals():
            folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
            cleanup.callback(_remove_if_empty, folder)
            marker = cleanup.enter_context(open(folder / MARKER, "xb", buffering=0))
            cleanup.callback(_remove, folder, marker, before_removal)
            # Where files cannot be locked the marker stays empty, so that no other process removes the folder.
            with suppress(OSError):
                fcntl.flock(marker, fcntl.LOCK_EX)
                marker.write(_signature(folder))
        yield folder


def clear_abandoned(parent: str | os.PathLike[str], prefix: str, before_removal: BeforeRemoval | None = None) -> None:
    """Removes this user's temporary folders whose owners ran on this machine and are gone. In doubt, one stays."""
    try:
        folders = [path for path in Path(parent).iterdir() if path.name.startswith(prefix)]
    except OSError:
        return
    for folder in folders:
        with suppress(OSError):
            status = folder.lstat()
            if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
                continue
            with open(folder / MARKER, "r+b", buffering=0) as marker:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if marker.read(1024) == _signature(folder):
                    _remove(folder, marker, before_removal)


def _signature(folder: Path) -> bytes:
    """Returns the content of a folder's marker file.

    It names the machine, because some network file systems do not show one machine's locks to another.
    """
    return os.fsencode(f"Shardwise's temporary folder {folder.name} on {socket.gethostname()}\n")


def _remove(folder: Path, marker: BinaryIO, before_removal: BeforeRemoval | None) -> None:
    """Removes a folder. The marker goes last, so that a removal that fails or is killed can be finished later."""
    with defer_signals(), suppress(OSError):
        if before_removal is not None:
            before_removal(folder)
        for path in list(folder.iterdir()):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != MARKER:
                path.unlink()
        marker.close()  # NFS would keep a file that is still open, under another name.
        (folder / MARKER).unlink()
        folder.rmdir()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
