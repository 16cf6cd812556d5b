"""The row of each id, for a table with `ids: exact`. A stored format: checkpoints and exports hold it.

It is an Arrow file of one batch with `hash`, `id` and `row`, in the order of the hash and then of the id, so that it
is searched where it lies. The hash only finds an id's place: ids are told apart by their text.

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
ORDER = [("hash", "ascending"), ("id", "ascending")]


@dataclass(frozen=True)
class Vocabulary:
    """Called with ids as text, it gives their rows."""

    location: str = field(repr=False)
    key: str

    @functools.cached_property
    def entries(self) -> pa.RecordBatch:
        """The columns `hash`, `id` and `row`, with the ids as bytes whatever the file's version."""
        # An export's file may be replaced under its name. A checkpoint's is named after its content.
        read = _read_once if self.key.startswith(_CHECKPOINT_FOLDER) else _read
        return read(self.location, self.key)

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return Vocabulary, (self.location, self.key)

    def __call__(self, text: pa.Array) -> np.ndarray:
        known, rows, wanted = self.entries["hash"].to_numpy(), np.zeros(len(text), np.uint32), hashes_of(text)
        sought = np.argsort(wanted)
        places = known.searchsorted(wanted[sought])
        while len(sought):  # once, unless two ids have one hash
            inside = places < len(known)
            inside[inside] = known[places[inside]] == wanted[sought[inside]]
            sought, places = sought[inside], places[inside]
            same = pc.equal(self.entries["id"].take(places), text.take(sought)).to_numpy(zero_copy_only=False)
            rows[sought[same]] = self.entries["row"].to_numpy()[places[same]]
            sought, places = sought[~same], places[~same] + 1
        return rows

    def __len__(self) -> int:
        return len(self.entries)


def mapped(path: Path) -> pa.ipc.RecordBatchFileReader:
    return pa.ipc.open_file(pa.memory_map(str(path)))


def _read(location: str, key: str) -> pa.RecordBatch:
    store = open_store(location)
    file = mapped(store.local_path(key))
    if int(file.schema.metadata[b"version"]) > VERSION:
        raise UserError(f"{location}/{key} has a newer format than this Shardwise reads. Use the one that wrote it.")
    stored = file.get_batch(0)
    ids = stored["id"].view(pa.large_binary())
    if "id_bytes" in stored.schema.names:
        ids = pc.coalesce(ids, stored["id_bytes"])
    return pa.record_batch({"hash": stored["hash"], "id": ids, "row": stored["row"]})


_read_once = functools.lru_cache(64)(_read)


def _as_stored(entries: pa.Table) -> pa.Table:
    ids = entries["id"].combine_chunks()
    columns = {"hash": entries["hash"], "id": ids.view(pa.large_string()), "row": entries["row"]}
    valid = is_utf8(ids)
    if not valid.all():
        columns["id"] = pc.if_else(valid, ids, None).view(pa.large_string())
        columns["id_bytes"] = pc.if_else(valid, None, ids)
    return pa.table(columns, metadata={"version": str(VERSION)})


def one_batch(table: pa.Table) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([column.combine_chunks() for column in table.columns], schema=table.schema)


def as_file(schema: pa.Schema, tables: list[pa.Table]) -> memoryview:
    with pa.ipc.new_file(sink := pa.BufferOutputStream(), schema) as file:
        for table in tables:
            file.write_batch(one_batch(table.cast(schema)))
    return memoryview(sink.getvalue()).cast("B")


def write_extended(store: Store, old: Vocabulary | None, new: pa.Array) -> tuple[str, int, str]:
    """Store the old ids in their old rows, and new ones after them. Returns the file's key, bytes and checksum."""
    added = pa.table({"hash": hashes_of(new), "id": new}).sort_by(ORDER)
    first = 1 + (0 if old is None else len(old))
    entries = added.append_column("row", pa.array(np.arange(first, first + len(added), dtype=np.uint32)))
    if old is not None:
        entries = pa.concat_tables([pa.table(old.entries), entries]).sort_by(ORDER)
    stored = _as_stored(entries)
    content = as_file(stored.schema, [stored])
    checksum = xxhash.xxh3_64_hexdigest(content)
    store.put(key := f"{_CHECKPOINT_FOLDER}{checksum}.arrow", [content])
    return key, content.nbytes, checksum
