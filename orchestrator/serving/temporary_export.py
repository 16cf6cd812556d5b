"""Provides the export that `eval` and `predict` use. A run folder is first exported to a temporary folder."""

import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import xxhash

from orchestrator.checkpoint.history import NEWEST, Choice
from orchestrator.checkpoint.manifest import Manifest
from orchestrator.data.sources import CACHE_FOLDER
from orchestrator.errors import UserError
from orchestrator.serving.export import describe, with_checkpoint, write_export
from orchestrator.serving.export_folder import DESCRIPTION
from orchestrator.serving.export_reader import DEFAULT_MEMORY_BYTES, ExportReader
from orchestrator.serving.stored_code import MODEL_FILE, check_visible_source, code_notice
from orchestrator.store import FolderStore, Store, open_store, read_optional
from orchestrator.store.scratch import default_scratch_folder, scratch_folder
from orchestrator.store.temporary import clear_abandoned, temporary_folder

_SCRATCH_PREFIX = "shardwise-export-"
_CACHE_PREFIX = "export-"

Checked = TypeVar("Checked")


@contextmanager
def as_export(
    location: str, choice: Choice, shared: bool, warn: Callable[[str], None], check: Callable[[ExportReader], Checked]
) -> Iterator[tuple[ExportReader, Checked]]:
    """Yields an export as it is, or a temporary one of a run's checkpoint, with what `check` returned for it.

    `check` is called before a temporary export is written, so that a mistake in the command costs no time.
    With `shared`, the temporary export is written to the run folder, where all of a cluster's nodes can read it.
    """
    store = open_store(location)
    clear_abandoned(default_scratch_folder(), _SCRATCH_PREFIX)
    if read_optional(store, DESCRIPTION) is not None:
        if choice != NEWEST:
            raise UserError(f"{location} is an export, which has only one step. Give its run folder to choose one.")
        reader = ExportReader(store.location)
        reader.verify(DEFAULT_MEMORY_BYTES)
        checked = check(reader)
        if notice := code_notice(store.location, reader.job, read_optional(store, MODEL_FILE) is not None):
            warn(notice)
        yield reader, checked
        return

    _clear_cache(store)
    with _cache_store(store) if shared else scratch_store() as target:
        results: list[Checked] = []

        def write(manifest: Manifest) -> None:
            check_visible_source(store, manifest.origin)
            if not results:  # All of a run's checkpoints read data alike, so one check is enough.
                results.append(check(ExportReader(target.location, planned=describe(manifest))))
            write_export(store, manifest, target)

        origin = with_checkpoint(store, choice, warn, write).origin
        reader = ExportReader(target.location)
        if notice := code_notice(store.location, reader.job, origin.model_source is not None):
            warn(notice)
        yield reader, results[0]


@contextmanager
def scratch_store() -> Iterator[FolderStore]:
    """Yields a place for a temporary export on this machine's own disk."""
    with temporary_folder(scratch_folder(None, "TMPDIR"), _SCRATCH_PREFIX) as folder:
        yield FolderStore(folder.resolve())


@contextmanager
def _cache_store(run: Store) -> Iterator[Store]:
    """Yields a place for a temporary export in the run's cache."""
    if not isinstance(run, FolderStore):
        lock = _RemoteLock(run)
        with temporary_folder(scratch_folder(None, "TMPDIR"), lock.prefix, lock.delete_export) as folder:
            yield open_store(f"{run.location}/{lock.export_key(folder)}")
        return
    cache = run.root / CACHE_FOLDER
    try:
        cache.mkdir(exist_ok=True)
    except FileNotFoundError:
        raise UserError(f"{run.location} does not exist. Give a run folder or an export.") from None
    with temporary_folder(cache, _CACHE_PREFIX) as folder:
        # The cluster's processes may belong to another user, who can read the rest of the run.
        folder.chmod(stat.S_IMODE(cache.stat().st_mode))
        yield FolderStore(folder.resolve())


def _clear_cache(run: Store) -> None:
    """Removes the temporary exports that killed commands left in the run's cache."""
    if isinstance(run, FolderStore):
        clear_abandoned(run.root / CACHE_FOLDER, _CACHE_PREFIX)
    else:
        lock = _RemoteLock(run)
        clear_abandoned(default_scratch_folder(), lock.prefix, lock.delete_export)


class _RemoteLock:
    """Tracks a temporary export in object storage, which has no locks.

    An empty temporary folder on this machine stands in for the export, which is deleted when that folder is removed.
    """

    def __init__(self, run: Store) -> None:
        self._run = run
        self.prefix = f"shardwise-lock-{xxhash.xxh3_64_hexdigest(run.location.encode())}-"

    def export_key(self, folder: Path) -> str:
        return f"{CACHE_FOLDER}/{_CACHE_PREFIX}{folder.name.removeprefix(self.prefix)}"

    def delete_export(self, folder: Path) -> None:
        for key in self._run.list(self.export_key(folder)):
            self._run.delete(key)
