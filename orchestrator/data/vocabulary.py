"""The vocabulary of a table with `ids: exact`, which maps each id to its row.

This is a stored format: checkpoints and exports hold it. Its files are in Arrow's format, with an entry for each id,
sorted by `hash` and then by `id`. They are searched through a memory map, without being loaded. The hash only finds an
id's place. Ids are told apart by their text.

A run's vocabulary has layers, of which the later ones hold the entries that have changed. A layer has a file for each
partition (see `id_entries.py`). An export's vocabulary is one file with a batch for each partition.

| Version | Columns | Batches |
| 1 | `hash`, `id` as bytes, `row` | one |
| 2 | the same with `id` as text. If some id is not UTF-8, it is null there, and is in the column `id_bytes`. | one |
| 3 | those of version 2, and in a layer also `count` and `seen` | a power of two |
"""

import functools
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import cachetools.func
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from orchestrator.data import id_entries
from orchestrator.data.arrays import is_utf8
from orchestrator.data.columns import hashes_of
from orchestrator.data.records import RARE_ID
from orchestrator.errors import DamagedError, UserError
from orchestrator.store import VISIBLE_WITHIN_S, Store, open_store
from orchestrator.store.retry import retry

VERSION = 3
#: The row of all ids that have none of their own. In an entry, it marks an id that has yet to get one, or has lost it.
SHARED_ROW = 0
#: `count` says how often an id has occurred, up to the point at which that stops mattering. `seen` is the number of the
#: vocabulary's last update in which it occurred.
ENTRY = pa.schema(
    {"hash": pa.uint64(), "id": pa.large_binary(), "row": pa.uint32(), "count": pa.uint32(), "seen": pa.uint32()}
)
#: A file, or a batch of an export, has about this many entries at most.
PARTITION_ENTRIES = 2**20
#: An id is rare until it has occurred more often than this. `unknown_rate` applies to rare ids.
RARE_COUNT = 10
#: Entries that were stored without a count are taken for those of common ids.
_UNRECORDED_COUNT = RARE_COUNT + 1
_FOLDER = "checkpoints/ids"


class VocabularyFile(NamedTuple):
    key: str
    #: None for an export's file, which is not verified.
    checksum: str | None = None
    bytes: int = 0


@dataclass(frozen=True)
class Vocabulary:
    """A vocabulary in a run folder or an export.

    It is called to look up ids, and opens only the files that have them.
    """

    location: str = field(repr=False)
    #: The files of each layer, oldest first.
    layers: tuple[tuple[VocabularyFile, ...], ...]
    #: Whether the row of a rare id comes with the bit `RARE_ID`.
    marks_rare_ids: bool = False

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Pickles only the files' addresses."""
        return Vocabulary, (self.location, self.layers, self.marks_rare_ids)

    def __call__(self, text: pa.Array) -> np.ndarray:
        """Returns the row of each id, which is given as text. An unknown id gets SHARED_ROW."""
        rows, counts = self.find(text, hashes_of(text))
        if self.marks_rare_ids:
            rows[(counts <= RARE_COUNT) & (rows != SHARED_ROW)] |= RARE_ID
        return rows

    def find(self, text: pa.Array, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each id's row and count, which are both 0 if it has no entry."""
        rows = np.full(len(text), SHARED_ROW, np.uint32)
        counts = np.zeros(len(text), np.uint32)
        is_found = np.zeros(len(text), bool)
        pending = np.argsort(hashes)
        for layer in reversed(self.layers):
            bounds = id_entries.partition_bounds(hashes[pending], self._partitions_of(layer))
            for number in np.flatnonzero(np.diff(bounds)):
                entries = self._partition_of(layer, int(number))
                for found, places in _search(entries, text, hashes, pending[bounds[number] : bounds[number + 1]]):
                    is_found[found] = True
                    rows[found] = entries["row"].to_numpy()[places]
                    has_counts = "count" in entries.schema.names
                    counts[found] = entries["count"].to_numpy()[places] if has_counts else _UNRECORDED_COUNT
            pending = pending[~is_found[pending]]
        return rows, counts

    def partition(self, number: int, partitions: int) -> pa.Table:
        """Returns the newest entry of each id in one partition, with the columns of ENTRY."""
        newest_first = [
            _with_all_columns(id_entries.in_partition(self._partition_of(layer, own), number, partitions))
            for layer in reversed(self.layers)
            for own in id_entries.overlapping(number, partitions, self._partitions_of(layer))
        ]
        entries = pa.Table.from_batches(newest_first, ENTRY)
        if len(self.layers) <= 1:
            return entries
        order, firsts = id_entries.grouped_by_id(entries)
        return entries.take(order[firsts])

    @property
    def partitions(self) -> int:
        return max(map(self._partitions_of, self.layers), default=1)

    def with_rows(self, partitions: int | None = None) -> Iterator[pa.Table]:
        """Yields, for each partition, the `hash`, `id` and `row` of the ids that have a row."""
        partitions = partitions or self.partitions
        for number in range(partitions):
            entries = self.partition(number, partitions).select(["hash", "id", "row"])
            yield entries.filter(entries["row"].to_numpy() != SHARED_ROW)

    def __len__(self) -> int:
        """The number of ids that have a row. This reads every file."""
        return sum(map(len, self.with_rows()))

    def open(self) -> None:
        """Opens all files now, so that it does not matter if they are replaced later."""
        for layer in self.layers:
            for file in layer:
                self._batches_of(file)

    def changes_since(self, older: "Vocabulary") -> Iterator[pa.Table]:
        """Yields the partitions of a layer that turns `older` into this vocabulary."""

        def rows_in(other: Vocabulary, entries: pa.Table) -> np.ndarray:
            return other.find(entries["id"].combine_chunks(), entries["hash"].to_numpy())[0]

        for new, old in zip(self.with_rows(), older.with_rows(self.partitions), strict=True):
            has_changed = rows_in(older, new) != new["row"].to_numpy()
            rows_now = rows_in(self, old)
            removed = old.set_column(2, "row", pa.array(rows_now)).filter(rows_now == SHARED_ROW)
            changes = pa.concat_tables([new.filter(has_changed), removed])
            yield changes.take(id_entries.grouped_by_id(changes)[0])

    def followed_by(self, newer: "Vocabulary") -> "Vocabulary":
        """This vocabulary with the layers of another, whose files lie elsewhere and have other names."""
        both = Vocabulary(self.location, self.layers + newer.layers)
        for part in (self, newer):
            part.open()
            both._opened.update(part._opened)
        return both

    def _partitions_of(self, layer: Sequence[VocabularyFile]) -> int:
        return len(layer) if len(layer) > 1 else len(self._batches_of(layer[0]))

    def _partition_of(self, layer: Sequence[VocabularyFile], number: int) -> pa.RecordBatch:
        return self._batches_of(layer[number])[0] if len(layer) > 1 else self._batches_of(layer[0])[number]

    def _batches_of(self, file: VocabularyFile) -> list[pa.RecordBatch]:
        if file not in self._opened:
            # A checkpoint's file is named after its content, so it can be cached. An export's file may be replaced.
            self._opened[file] = (_open_cached if file.checksum else _open)(self.location, file)
        return self._opened[file].batches

    @functools.cached_property
    def _opened(self) -> dict[VocabularyFile, "_OpenFile"]:
        return {}


def _search(
    entries: pa.RecordBatch, text: pa.Array, hashes: np.ndarray, pending: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the indexes among `pending` whose ids have an entry, with the places of those entries."""
    known_hashes = entries["hash"].to_numpy()
    places = known_hashes.searchsorted(hashes[pending])
    while len(pending):  # This runs once, unless two ids have the same hash.
        same_hash = places < len(known_hashes)
        same_hash[same_hash] = known_hashes[places[same_hash]] == hashes[pending[same_hash]]
        pending = pending[same_hash]
        places = places[same_hash]
        same_id = pc.equal(entries["id"].take(places), text.take(pending)).to_numpy(zero_copy_only=False)
        yield pending[same_id], places[same_id]
        pending = pending[~same_id]
        places = places[~same_id] + 1


def _with_all_columns(entries: pa.RecordBatch) -> pa.RecordBatch:
    for name, value in (("count", _UNRECORDED_COUNT), ("seen", 0)):
        if name not in entries.schema.names:
            entries = entries.append_column(name, pa.array(np.full(len(entries), value, np.uint32)))
    return entries


class _OpenFile(NamedTuple):
    #: The entries, with the ids as bytes whatever the file's version.
    batches: list[pa.RecordBatch]
    #: While it lives, other processes on this node can share its copy of a file from object storage.
    store: Store


def mapped_file(store: Store, file: VocabularyFile) -> pa.Buffer:
    """Returns a file's content as a memory map, after verifying it if it has a checksum."""

    def mapped() -> pa.Buffer:
        return pa.memory_map(str(store.local_path(file.key))).read_buffer()

    if file.checksum is None:
        return mapped()
    try:
        content = retry(mapped, VISIBLE_WITHIN_S, lambda error: isinstance(error, FileNotFoundError))
    except FileNotFoundError:
        raise DamagedError(store.location, file.key, "is missing") from None
    if xxhash.xxh3_64_hexdigest(content) != file.checksum:
        raise DamagedError(store.location, file.key, "is damaged: its checksum is not the one recorded")
    return content


def _open(location: str, file: VocabularyFile) -> _OpenFile:
    store = open_store(location)
    reader = pa.ipc.open_file(mapped_file(store, file))
    if int(reader.schema.metadata[b"version"]) > VERSION:
        raise UserError(
            f"{location}/{file.key} has a newer format than this Shardwise reads. Use the one that wrote it."
        )
    return _OpenFile([_as_read(reader.get_batch(number)) for number in range(reader.num_record_batches)], store)


#: A round shares most files with the one before. The time limit frees the space of those that have been deleted.
_open_cached = cachetools.func.ttl_cache(256, ttl=600)(_open)


def _as_read(stored: pa.RecordBatch) -> pa.RecordBatch:
    columns = {name: stored[name] for name in ENTRY.names if name in stored.schema.names}
    columns["id"] = stored["id"].view(pa.large_binary())
    if "id_bytes" in stored.schema.names and stored["id"].null_count:
        columns["id"] = pc.coalesce(columns["id"], stored["id_bytes"])
    return pa.record_batch(columns)


def _as_stored(entries: pa.Table, version: int, has_bytes: bool) -> pa.RecordBatch:
    """Converts entries whose ids are bytes. Without `has_bytes`, all of them must be UTF-8."""
    columns = {name: entries[name].combine_chunks() for name in entries.column_names}
    ids = columns["id"]
    if has_bytes:
        valid = is_utf8(ids)
        columns["id_bytes"] = pc.if_else(valid, None, ids)
        ids = pc.if_else(valid, ids, None)
    columns["id"] = ids.view(pa.large_string())
    return pa.record_batch(columns, metadata={"version": str(version)})


def _has_bytes(entries: pa.Table) -> bool:
    return not all(is_utf8(chunk).all() for chunk in entries["id"].chunks)


def write_partition(store: Store, entries: pa.Table, round_number: int) -> VocabularyFile:
    """Writes one file of a layer. `round_number` is that of the streamed data's round that needs it, or else 0."""
    stored = _as_stored(entries, VERSION, _has_bytes(entries))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, stored.schema) as file:
        file.write_batch(stored)
    return put_file(store, memoryview(sink.getvalue()).cast("B"), round_number)


def put_file(store: Store, content: bytes | memoryview, round_number: int) -> VocabularyFile:
    checksum = xxhash.xxh3_64_hexdigest(content)
    key = f"{_FOLDER}/{round_number}-{checksum}.arrow"
    store.put(key, [content])
    return VocabularyFile(key, checksum, len(content))


def as_one_file(all_partitions: Callable[[], Iterator[pa.Table]]) -> Iterator[bytes]:
    """Yields the bytes of an export's file, a partition at a time. It goes through the partitions twice."""
    partitions = 0
    has_bytes = False
    for entries in all_partitions():
        partitions += 1
        has_bytes |= _has_bytes(entries)
    sink = io.BytesIO()
    writer = None
    for entries in all_partitions():
        stored = _as_stored(entries, VERSION if partitions > 1 else 2, has_bytes)
        writer = writer or pa.ipc.new_file(sink, stored.schema)
        writer.write_batch(stored)
        yield sink.getvalue()
        sink.seek(0)
        sink.truncate()
    assert writer is not None
    writer.close()
    yield sink.getvalue()
