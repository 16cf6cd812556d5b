"""Compares an export with an older one while it is written, and keeps only what differs."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.checkpoint.manifest import Manifest
from orchestrator.data.vocabulary import Vocabulary, VocabularyFile, as_one_file
from orchestrator.serving import updates
from orchestrator.serving.export import as_json, describe, stored_form
from orchestrator.serving.export_folder import DESCRIPTION
from orchestrator.serving.export_reader import ExportReader, checksum_of
from orchestrator.serving.weights import differing_rows
from orchestrator.store import Chunks, FolderStore


class UpdateWriter:
    """A target for `write_export`. `folder` must be empty."""

    def __init__(self, base: ExportReader, manifest: Manifest, folder: Path) -> None:
        self._base = base
        self._base_checksums = base.checksums()
        self._job = manifest.origin.job
        self._store = FolderStore(folder)
        tables = describe(manifest)["tables"]
        self._table_of = {entry["file"]: name for name, entry in tables.items()}
        self._vocabulary_of = {entry["vocabulary"]: name for name, entry in tables.items() if "vocabulary" in entry}
        self.changed_rows = 0

    def put(self, key: str, chunks: Chunks) -> None:
        if key in self._table_of:
            self._put_table(key, chunks)
        elif key in self._vocabulary_of:
            self._put_vocabulary(key, chunks)
        elif key == DESCRIPTION:
            self._put_description(b"".join(chunks))
        else:
            self._put_other(key, b"".join(chunks))

    def _put_table(self, key: str, chunks: Chunks) -> None:
        writer = None
        for changes in self._changed_rows(self._table_of[key], chunks):
            writer = writer or pq.ParquetWriter(
                self._store.local_path(updates.rows_name(key)),
                changes.schema,
                compression="none",
                use_dictionary=False,
                write_statistics=False,
                store_schema=False,
                column_encoding={"row": "DELTA_BINARY_PACKED"},
            )
            writer.write_table(changes)
            self.changed_rows += len(changes)
        if writer:
            writer.close()

    def _changed_rows(self, table: str, chunks: Chunks) -> Iterator[pa.Table]:
        dtype, (_, width) = stored_form(self._job, table, self._base.bits)
        row_type = pa.binary(width * np.dtype(dtype).itemsize)
        schema = pa.schema([pa.field("row", pa.int32(), nullable=False), pa.field("value", row_type, nullable=False)])
        comparable = updates.comparable_rows(table, self._base.job, self._job, self._base.bits)
        older = self._base.table_file(table) if comparable else None
        first = 0
        for chunk in islice(chunks, 1, None):
            rows = np.frombuffer(chunk, dtype).reshape(-1, width)
            has_changed = np.ones(len(rows), bool)
            known = np.arange(first, min(first + len(rows), comparable))
            if older and len(known):
                has_changed[: len(known)] = differing_rows(rows[: len(known)], older.rows(known))
            if len(places := np.flatnonzero(has_changed)):
                values = pa.Array.from_buffers(row_type, len(places), [None, pa.py_buffer(rows[places])])
                yield pa.table([(first + places).astype(np.int32), values], schema=schema)
            first += len(rows)

    def _put_vocabulary(self, key: str, chunks: Chunks) -> None:
        table = self._vocabulary_of[key]
        self._store.put(key, chunks, durable=False)
        older_key = self._base.described["tables"].get(table, {}).get("vocabulary")
        if checksum_of(self._store.local_path(key)) != self._base_checksums.get(older_key):
            newer = Vocabulary(self._store.location, ((VocabularyFile(key),),))
            older = self._base.vocabulary(table) if older_key else Vocabulary("", ())
            assert older is not None
            self._store.put(updates.ids_name(key), as_one_file(partial(newer.changes_since, older)))
        self._store.delete(key)

    def _put_other(self, key: str, content: bytes) -> None:
        older = self._base.content(key).to_pybytes() if key in self._base_checksums else None
        if content == older:
            return
        if updates.is_code(key):
            self._store.put(key, [content])
            return
        with pa.output_stream(self._store.local_path(updates.xor_name(key)), "zstd") as file:
            file.write(updates.xor(content, older or b""))

    def _put_description(self, content: bytes) -> None:
        files = list(self._store.list(""))
        update = {
            "version": updates.VERSION,
            "base_step": self._base.step,
            "base": updates.identity_of(self._base_checksums),
            "checksums": {name: checksum_of(self._store.local_path(name)) for name in files},
        }
        self._store.put(DESCRIPTION, [as_json(json.loads(content) | {"files": files, "update": update})])
