"""Moves a new export into its folder, without losing the earlier one or touching any other file."""

import json
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.errors import UserError
from orchestrator.signals import defer_signals
from orchestrator.store.output import STAGING_PREFIX
from orchestrator.store.temporary import clear_abandoned, temporary_folder

#: A folder that has this file holds a whole export. So it is the first to leave a folder and the last to enter one.
DESCRIPTION = "shardwise.json"
#: Names a temporary folder inside the export's folder. It holds the `new` and the `earlier` export during a swap.
_SWAP_PREFIX = ".shardwise-swap-"


@contextmanager
def staged_export(folder: Path) -> Iterator[Path]:
    """Yields an empty folder to write an export to. Its files go to `folder` if the block succeeds."""
    folder = folder.resolve()
    clear_abandoned(folder, _SWAP_PREFIX, _undo_unfinished_swap)
    _check_replaceable(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with temporary_folder(folder.parent, STAGING_PREFIX) as staging:
        staged = staging / "export"
        staged.mkdir()
        yield staged
        if folder.exists():
            _swap(staged, folder)
        else:
            staged.rename(folder)


def _swap(staged: Path, folder: Path) -> None:
    """Replaces the export in `folder` file by file.

    The folder itself is not replaced, since it may be a mount point or a process's working directory.
    """
    with temporary_folder(folder, _SWAP_PREFIX, _undo_unfinished_swap) as swap:
        new = swap / "new"
        earlier = swap / "earlier"
        shutil.move(staged, new)  # This copies if `folder` is on another file system. All later moves are renames.
        _check_replaceable(folder, ignored=swap)  # Files may have arrived while the export was being written.
        earlier.mkdir()
        with defer_signals():
            _move(_listed_files(folder), folder, earlier, description_first=True)
            _move(_listed_files(new), new, folder)


def _undo_unfinished_swap(swap: Path) -> None:
    """Restores the earlier export if a swap failed or was killed halfway. It is safe to interrupt and repeat."""
    folder = swap.parent
    new = swap / "new"
    earlier = swap / "earlier"
    if (folder / DESCRIPTION).exists() or not earlier.exists():
        return
    moved_in = [name for name in _listed_files(new) if not (new / name).exists()]
    _move(moved_in, folder, new)
    _move(_listed_files(earlier), earlier, folder)


def _move(names: Collection[str], source: Path, target: Path, description_first: bool = False) -> None:
    """Moves those of the named files that exist. The description moves last, or first with `description_first`."""
    present = [path for path in source.iterdir() if path.name in names]
    for path in sorted(present, key=lambda path: path.name == DESCRIPTION, reverse=description_first):
        path.rename(target / path.name)


def _listed_files(folder: Path) -> set[str]:
    """Returns the names of the files of the export in `folder`, or none if it has no export's description."""
    try:
        described = json.loads((folder / DESCRIPTION).read_bytes())
        if {"version", "step", "job"} <= described.keys():
            return {DESCRIPTION, *described["files"]}
    except (FileNotFoundError, IsADirectoryError, ValueError, KeyError, TypeError, AttributeError):
        pass
    return set()


def _check_replaceable(folder: Path, ignored: Path | None = None) -> None:
    """Refuses a folder that holds anything but the files an earlier export lists, since the rest is the user's."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UserError(f"{folder} is a file, and an export is a folder. Give a new or empty folder to -o.")
    listed = _listed_files(folder)
    for path in sorted(folder.iterdir()):
        if path != ignored and (path.name not in listed or path.is_dir()):
            raise UserError(
                f"{folder} holds other files than an export, such as {path.name}. Give a new or empty folder to -o."
            )
