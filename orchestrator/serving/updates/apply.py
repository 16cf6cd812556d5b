"""Applies an update to the export that it was made for: in memory, or into a new folder."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.data.vocabulary import Vocabulary, VocabularyFile, as_one_file
from orchestrator.errors import UserError
from orchestrator.job.workload import table_specs
from orchestrator.serving import updates
from orchestrator.serving.export import as_json, chunks_of, stored_form, table_header, with_checksum
from orchestrator.serving.export_folder import DESCRIPTION, staged_export
from orchestrator.serving.export_reader import ExportReader, checksum_of
from orchestrator.serving.weights import Changes, Weights
from orchestrator.store import Chunks, FolderStore, open_store, read_optional
from orchestrator.store.scratch_arrays import ScratchArrays
from planner.specs import TableSpec


class Update:
    """An update whose files have been verified, and that is known to be for `base`."""

    def __init__(self, location: str, base: ExportReader) -> None:
        self._store = open_store(location)
        self.location = self._store.location
        self._base = base
        self._base_checksums = base.checksums()
        try:
            described = self._read_description(location)
            update = described.pop("update")
            self._files: dict[str, str] = update["checksums"]
            self._checksums: dict[str, str] = described["checksums"]
            self._described: dict[str, Any] = described | {"files": sorted(self._checksums)}
            if any(Path(name).name != name for name in (*self._files, *self._checksums)):
                raise ValueError
            self._check_base(location, update["base"], update["base_step"])
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"{location}/{DESCRIPTION} is damaged. Copy it again, or make the update again.") from None
        self._job = ExportReader(location, planned=self._described).job
        present = self._store.list("", deep=False)
        for name, checksum in self._files.items():
            if name not in present or checksum_of(self._store.local_path(name)) != checksum:
                problem = "is damaged" if name in present else "is missing"
                raise UserError(f"{location}/{name} {problem}. Copy the whole folder again, or make the update again.")

    def _read_description(self, location: str) -> dict[str, Any]:
        text = read_optional(self._store, DESCRIPTION)
        if text is None or "update" not in (described := json.loads(text)):
            raise UserError(f"{location} is not an update. Make one by exporting with --since.")
        if described["update"]["version"] > updates.VERSION:
            raise UserError(f"{location} has a newer format than this Shardwise reads. Use the one that wrote it.")
        return described

    def _check_base(self, location: str, identity: str, step: int) -> None:
        if identity == updates.identity_of(self._base_checksums):
            return
        if self._checksums == self._base_checksums:
            raise UserError(
                f"{location} has been applied already: it leads to this model, of step {self._base.step:,}."
            )
        other = "another export of" if step == self._base.step else "the export of"
        raise UserError(
            f"{location} is an update for {other} step {step:,}, and not for this one of step {self._base.step:,}. "
            "Apply updates in the order in which they were made, or make one for this export with --since."
        )

    @property
    def changes_code(self) -> bool:
        old, new = (
            {name: checksum for name, checksum in checksums.items() if updates.is_code(name)}
            for checksums in (self._base_checksums, self._checksums)
        )
        return old != new or self._job.model.use != self._base.job.model.use

    def rebuild_all_but_tables(self, folder: FolderStore) -> ExportReader:
        """Writes those files of the newer export. The reader that it returns has them open, so `folder` may go."""
        entries = self._described["tables"]
        vocabularies = {entry["vocabulary"]: name for name, entry in entries.items() if "vocabulary" in entry}
        for name in self._checksums.keys() - {entry["file"] for entry in entries.values()}:
            table = vocabularies.get(name)
            self._put_verified(folder, name, self._vocabulary(name, table) if table else [self._other_file(name)])
        folder.put(DESCRIPTION, [as_json(self._described)])
        reader = ExportReader(folder.location, planned=self._described)
        reader.open_all_but_tables()
        return reader

    def weights(self, older: Mapping[str, Weights]) -> dict[str, Weights]:
        """The newer export's tables, which share their files with the `older` ones."""
        scratch = ScratchArrays()
        found = {}
        for name, entry in self._described["tables"].items():
            is_kept = updates.comparable_rows(name, self._base.job, self._job, self._base.bits)
            found[name] = older[name] if is_kept else Weights(None, self._job.dim_of(name), self._base.bits)
            if (file := updates.rows_name(entry["file"])) in self._files:
                found[name] = found[name].with_changes(self._changes(name, file, scratch), scratch)
        return found

    def write(self, folder: Path) -> ExportReader:
        """Writes the newer export. `folder` may be that of the older one."""
        weights = self.weights(self._base.weights())
        with staged_export(folder) as staged:
            target = FolderStore(staged)
            reader = self.rebuild_all_but_tables(target)
            for table in table_specs(self._job):
                name = self._described["tables"][table.name]["file"]
                self._put_verified(target, name, self._table_chunks(table, weights[table.name]))
        return reader

    def _table_chunks(self, table: TableSpec, weights: Weights) -> Iterator[bytes | memoryview]:
        yield table_header(self._job, table.name, self._base.bits)
        for rows in chunks_of(table):
            yield weights.stored(rows.numbers).data

    def _changes(self, table: str, name: str, scratch: ScratchArrays) -> Changes:
        dtype, (_, width) = stored_form(self._job, table, self._base.bits)
        with pq.ParquetFile(self._store.local_path(name)) as file:
            numbers = file.read(["row"])["row"].to_numpy().astype(np.int64)
            stored = scratch.empty((len(numbers), width), np.dtype(dtype))
            first = 0
            for batch in file.iter_batches(columns=["value"]):
                values = np.frombuffer(batch["value"].buffers()[1], dtype, len(batch) * width)
                stored[first : first + len(batch)] = values.reshape(-1, width)
                first += len(batch)
        return Changes(numbers, stored)

    def _vocabulary(self, name: str, table: str) -> Chunks:
        older_name = self._base.described["tables"].get(table, {}).get("vocabulary")
        if updates.ids_name(name) not in self._files:
            return [memoryview(self._base.content(older_name))]
        changes = Vocabulary(self.location, ((VocabularyFile(updates.ids_name(name)),),))
        older = self._base.vocabulary(table) if older_name else Vocabulary("", ())
        assert older is not None
        return as_one_file(partial(older.followed_by(changes).with_rows, changes.partitions))

    def _other_file(self, name: str) -> bytes:
        if name in self._files:
            return self._store.get(name)
        older = self._base.content(name).to_pybytes() if name in self._base_checksums else b""
        if updates.xor_name(name) not in self._files:
            return older
        with pa.input_stream(self._store.local_path(updates.xor_name(name)), "zstd") as file:
            return updates.xor(file.read(), older)

    def _put_verified(self, folder: FolderStore, name: str, chunks: Chunks) -> None:
        found: dict[str, str] = {}
        folder.put(name, with_checksum(name, chunks, found))
        if found[name] != self._checksums[name]:
            raise UserError(
                f"{self._base.store.location} has been damaged or edited, so the update does not give the {name} that "
                "it should. Copy that export again, or export the run in full."
            )
