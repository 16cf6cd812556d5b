"""Read any ranges of rows from a checkpoint's layers, whichever sharding plans they were written under."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import xxhash

from orchestrator.checkpoint import tensorfile
from orchestrator.checkpoint.manifest import CheckpointRef, Layer, Listing, Manifest
from orchestrator.checkpoint.records import LEAST_UNCACHED_BYTES, File
from orchestrator.errors import DamagedError
from orchestrator.job.workload import block_specs
from orchestrator.store import Store, get_when_visible, open_store
from planner.plan import Plan, Rows

#: A callback that receives rows. It gets a range, an index, and arrays by part (the weight, or optimizer state).
#: The arrays hold the verified range if the index is None, and else the rows that it lists by number in the table.
Put = Callable[[Rows, np.ndarray | None, Mapping[str, np.ndarray]], None]
#: A file that more workers than this need goes through the page cache, so that the disk delivers it only once.
_MOST_UNCACHED_READERS = 2


def read_file(store: Store, file: File, wait_s: float | None = None) -> bytes:
    """Read a file and verify its checksum.

    Raises DamagedError only after waiting for a missing file to become visible, or after reading wrong bytes twice.
    """
    for _ in range(2):
        try:
            content = get_when_visible(store, file.key, wait_s)
        except FileNotFoundError:
            raise DamagedError(store.location, file.key, "is missing") from None
        if xxhash.xxh3_64_hexdigest(content) == file.checksum:
            return content
    raise DamagedError(store.location, file.key, "is damaged: its checksum is not the one recorded")


def _read_uncached(store: Store, file: File) -> bytes | memoryview:
    """Read a file past the page cache. A missing or damaged one is left to `read_file`, which tries again."""
    with suppress(FileNotFoundError):
        content = store.get_uncached(file.key)
        if xxhash.xxh3_64_hexdigest(content) == file.checksum:
            return content
    return read_file(store, file)


def files_of(store: Store, layer: Layer) -> tuple[File, ...]:
    """Return the rows files that a layer's listing names."""
    try:
        return Listing.model_validate_json(read_file(store, layer.listing)).files
    except ValueError:
        raise DamagedError(store.location, layer.listing.key, "is damaged: it does not list files") from None


def fill_from_layers(source: CheckpointRef, wanted: Mapping[str, Sequence[Rows]], put: Put) -> None:
    """Pass the stored values of the `wanted` rows to `put`, oldest layer first.

    One file is in memory at a time. Files that hold none of the wanted rows are not read.
    """
    store = open_store(source.location)
    for file in _rows_files(source):
        if overlaps := _overlaps(file, wanted):
            read = _read_uncached if file.key in source.uncached else read_file
            arrays = tensorfile.decode(read(store, file))
            for stored, overlap in overlaps:
                put_rows(arrays, stored, overlap, put)


def by_rank(source: CheckpointRef, plan: Plan) -> list[CheckpointRef]:
    """The checkpoint for each rank of a plan, with only the files that hold some of its rows.

    A listing names the files of all workers. If each worker read it, a load would grow with the square of the workers.
    """
    if not plan.tables.keys() <= {block.name for block in block_specs(source.manifest.origin.job)}:
        return [source] * plan.workers  # it is stored in other column blocks, or lacks a table
    files: list[list[File]] = [[] for _ in range(plan.workers)]
    uncached = set()
    for file in _rows_files(source):
        kept_ranges = (rows for rows in file.ranges if rows.table in plan.tables)
        readers = {rank for rows in kept_ranges for rank in plan.tables[rows.table].ranks_with(rows)}
        for rank in readers:
            files[rank].append(file)
        if file.bytes >= LEAST_UNCACHED_BYTES and len(readers) <= _MOST_UNCACHED_READERS:
            uncached.add(file.key)
    return [
        replace(source, files=tuple(own), uncached=frozenset(file.key for file in own if file.key in uncached))
        for own in files
    ]


def _rows_files(source: CheckpointRef) -> Iterator[File]:
    if source.files is not None:
        return iter(source.files)
    store = open_store(source.location)
    return (file for layer in source.manifest.layers for file in files_of(store, layer))


def _overlaps(file: File, wanted: Mapping[str, Sequence[Rows]]) -> list[tuple[Rows, Rows]]:
    """Return pairs of a range that the file holds and a part of that range that is wanted."""
    overlaps = []
    for stored in file.ranges:
        for rows in wanted.get(stored.table, ()):
            if overlap := stored & rows:
                overlaps.append((stored, overlap))
    return overlaps


def put_rows(arrays: Mapping[str, np.ndarray], stored: Rows, wanted: Rows, put: Put) -> None:
    """Pass to `put` the rows of `wanted` that a file's `arrays` hold. `wanted` is a part of their range `stored`."""
    parts = {}
    for key, values in arrays.items():
        table, _, part = key.rpartition(".")
        if table == stored.table:
            parts[part] = values
    index = parts.pop("rows", None)
    if index is None:
        selected = wanted.within(stored)
    else:
        selected = slice(*np.searchsorted(index, [wanted.start, wanted.stop]))
        index = index[selected]
    put(wanted, index, {name: values[selected] for name, values in parts.items()})


def find_damage(store: Store, manifest: Manifest, verified: set[str]) -> Iterator[DamagedError]:
    """Read every file of a checkpoint, and yield an error for each damaged one.

    Checkpoints share files, so the keys of good files are added to `verified`, and those files are not read again.
    """
    files = manifest.shared_files
    if manifest.dense:
        files.append(manifest.dense)
    for layer in manifest.layers:
        try:
            files += files_of(store, layer)
        except DamagedError as error:
            yield error
    wait_s = None
    for file in files:
        try:
            if file.key not in verified:
                read_file(store, file, wait_s)
                verified.add(file.key)
        except DamagedError as error:
            wait_s = 0  # one wait has given all the files time to become visible
            yield error
