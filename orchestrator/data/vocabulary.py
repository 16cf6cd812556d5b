"""The vocabulary of a table with `ids: exact`, which maps each id to its row.

This is a stored format: checkpoints and exports hold it. It is an Arrow file of one batch with the columns `hash`, `id`
and `row`, sorted by hash and then by id, so that it can be searched through a memory map without being loaded. The hash
only finds an id's place in the file. Ids are told apart by their text.

In version 2 `id` is text. It is null for an id that is not UTF-8, and a file with such ids has them in one more column,
`id_bytes`. In version 1 `id` is bytes.
"""

import functools
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from orchestrator.data.arrays import is_utf8
from orchestrator.data.columns import hashes_of
from orchestrator.errors import UserError
from orchestrator.store import Store, open_store

VERSION = 2
#: The row of all ids that have none of their own.
SHARED_ROW = 0
_CHECKPOINT_FOLDER = "checkpoints/ids/"
#: The sort order of the entries.
ORDER = [("hash", "ascending"), ("id", "ascending")]


@dataclass(frozen=True)
class Vocabulary:
    """A vocabulary file in a run folder or an export. It is opened on first use, and is called to look up ids."""

    location: str = field(repr=False)
    key: str

    @functools.cached_property
    def entries(self) -> pa.RecordBatch:
        """The columns `hash`, `id` and `row`, with the ids as bytes whatever the file's version."""
        # A checkpoint's file is named after its content, so it can be cached. An export's file may be replaced.
        read = _read_cached if self.key.startswith(_CHECKPOINT_FOLDER) else _read
        return read(self.location, self.key)

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        """Pickles only the file's address, and not the entries."""
        return Vocabulary, (self.location, self.key)

    def __call__(self, text: pa.Array) -> np.ndarray:
        """Returns the row of each id, which is given as text. An unknown id gets SHARED_ROW."""
        known_hashes = self.entries["hash"].to_numpy()
        hashes = hashes_of(text)
        rows = np.full(len(text), SHARED_ROW, np.uint32)
        # `pending` are the indexes of the ids that are not found yet, and `places` the entries to compare them with.
        pending = np.argsort(hashes)
        places = known_hashes.searchsorted(hashes[pending])
        while len(pending):  # This runs once, unless two ids have the same hash.
            same_hash = places < len(known_hashes)
            same_hash[same_hash] = known_hashes[places[same_hash]] == hashes[pending[same_hash]]
            pending = pending[same_hash]
            places = places[same_hash]
            same_id = pc.equal(self.entries["id"].take(places), text.take(pending)).to_numpy(zero_copy_only=False)
            rows[pending[same_id]] = self.entries["row"].to_numpy()[places[same_id]]
            pending = pending[~same_id]
            places = places[~same_id] + 1
        return rows

    def __len__(self) -> int:
        return len(self.entries)


def open_mapped(path: Path) -> pa.ipc.RecordBatchFileReader:
    """Opens an Arrow file through a memory map."""
    return pa.ipc.open_file(pa.memory_map(str(path)))


def _read(location: str, key: str) -> pa.RecordBatch:
    store = open_store(location)
    file = open_mapped(store.local_path(key))
    if int(file.schema.metadata[b"version"]) > VERSION:
        raise UserError(f"{location}/{key} has a newer format than this Shardwise reads. Use the one that wrote it.")
    stored = file.get_batch(0)
    ids = stored["id"].view(pa.large_binary())
    if "id_bytes" in stored.schema.names:
        ids = pc.coalesce(ids, stored["id_bytes"])
    return pa.record_batch({"hash": stored["hash"], "id": ids, "row": stored["row"]})


_read_cached = functools.lru_cache(64)(_read)


def _as_stored(entries: pa.Table) -> pa.Table:
    """Converts entries whose ids are bytes to the columns of the current file version."""
    ids = entries["id"].combine_chunks()
    columns = {"hash": entries["hash"], "id": ids.view(pa.large_string()), "row": entries["row"]}
    valid = is_utf8(ids)
    if not valid.all():
        columns["id"] = pc.if_else(valid, ids, None).view(pa.large_string())
        columns["id_bytes"] = pc.if_else(valid, None, ids)
    return pa.table(columns, metadata={"version": str(VERSION)})


def _as_one_batch(table: pa.Table) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([column.combine_chunks() for column in table.columns], schema=table.schema)


def as_arrow_file(schema: pa.Schema, tables: list[pa.Table]) -> memoryview:
    """Returns the bytes of an Arrow file that has one batch for each table."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, schema) as file:
        for table in tables:
            file.write_batch(_as_one_batch(table.cast(schema)))
    return memoryview(sink.getvalue()).cast("B")


def write_extended(store: Store, old: Vocabulary | None, new: pa.Array) -> tuple[str, int, str]:
    """Writes a vocabulary in which the ids of `old` keep their rows, and the `new` ids get the rows after them.

    Returns the file's key, its size in bytes and its checksum.
    """
    added = pa.table({"hash": hashes_of(new), "id": new}).sort_by(ORDER)
    first = 1 + (0 if old is None else len(old))
    entries = added.append_column("row", pa.array(np.arange(first, first + len(added), dtype=np.uint32)))
    if old is not None:
        entries = pa.concat_tables([pa.table(old.entries), entries]).sort_by(ORDER)
    stored = _as_stored(entries)
    content = as_arrow_file(stored.schema, [stored])
    checksum = xxhash.xxh3_64_hexdigest(content)
    key = f"{_CHECKPOINT_FOLDER}{checksum}.arrow"
    store.put(key, [content])
    return key, content.nbytes, checksum
