"""Reads an export's files. Opening an export does not import torch, and runs none of the export's code."""

import copy
import hashlib
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from orchestrator.data.layout import Layout
from orchestrator.data.vocabulary import Vocabulary, VocabularyFile, mapped_file
from orchestrator.errors import UserError
from orchestrator.job.load import validated
from orchestrator.job.model_code import MODEL_FILE, ModelCode, stored_name
from orchestrator.job.schema import Job, with_stored_version
from orchestrator.serving.export import DENSE, VERSION, stored_form
from orchestrator.serving.export_folder import DESCRIPTION
from orchestrator.serving.file_watch import FileWatch
from orchestrator.serving.trained_rows import bitmap_bytes
from orchestrator.serving.weights import TableFile, Weights, wrong_size
from orchestrator.store import open_store, read_optional
from orchestrator.tasks.retrieval.catalogue import Catalogue, ListedCatalogue

#: By default, the tables of so many bytes are loaded into memory.
DEFAULT_MEMORY_BYTES = 2**28


class ExportReader:
    """Checks an export's description and gives access to its job, its input layout and its tables."""

    def __init__(self, location: str, planned: dict[str, Any] | None = None) -> None:
        """`planned` is the description of an export that is yet to be written to `location`."""
        self.store = open_store(location)
        try:
            described = self._read_description(location) if planned is None else planned
            if "update" in described:
                raise UserError(
                    f"{location} is an update, and a full export is needed here. "
                    "Apply it to the export that it was made for, and give the result."
                )
            if "graphs" in described:
                raise UserError(f"{location} is for other runtimes. Export the run without --format.")
            #: The content of `shardwise.json`.
            self.described: dict[str, Any] = described
            self.step = described["step"]
            self.bits = described["bits"]
            self.statistics = described["statistics"]
            #: The kinds of the training files. It is empty if the export does not say.
            self.trained_on: list[str] = list(described.get("trained_on", ()))
            self.job = validated(Job, with_stored_version(described["job"]), lambda _: f"{location}/{DESCRIPTION}")
            self._modules: list[str] = list(described.get("modules", ()))
            self._catalogue_file: str | None = described.get("catalogue")
            tables = {name: described["tables"][name] for name in self.job.tables}
            self._files = {name: table["file"] for name, table in tables.items()}
            self._bitmaps = {name: table["trained_rows"] for name, table in tables.items() if "trained_rows" in table}
            ids = {name: table["vocabulary"] for name, table in tables.items() if "vocabulary" in table}
            if planned is None:
                self._check_files(location, described["files"])
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{location}/{DESCRIPTION} is damaged. Export the run again.") from None
        vocabularies = {name: Vocabulary(self.store.location, ((VocabularyFile(key),),)) for name, key in ids.items()}
        self.layout = Layout.of(self.job, vocabularies)
        self._contents: dict[str, pa.Buffer] = {}
        self._listed_catalogue: Catalogue | None = None

    def _read_description(self, location: str) -> Any:
        if (text := read_optional(self.store, DESCRIPTION)) is None:
            raise UserError(f"{location} is not an export: it has no {DESCRIPTION}. Make one with `shardwise export`.")
        described = json.loads(text)
        if described["version"] > VERSION:
            raise UserError(f"{location} has a newer format than this Shardwise reads. Use the one that wrote it.")
        return described

    def _check_files(self, location: str, files: Sequence[str]) -> None:
        if DENSE not in files:
            raise UserError(f"{location} is for torch.distributed.checkpoint. Export the run without --format.")
        if missing := sorted(set(files) - self.store.list("", deep=False).keys()):
            raise UserError(f"{location} lacks {missing[0]}. Copy the whole folder, or export the run again.")

    def model_code(self) -> ModelCode | None:
        if (source := read_optional(self.store, MODEL_FILE)) is None:
            return None
        return ModelCode(source.decode(), {path: self.store.get(stored_name(path)).decode() for path in self._modules})

    def vocabulary(self, table: str) -> Vocabulary | None:
        found = next(column.vocabulary for column in self.layout.id_columns if column.table == table)
        return found if isinstance(found, Vocabulary) else None

    def catalogue(self) -> Catalogue:
        if self._catalogue_file:
            if self._listed_catalogue is None:
                file = VocabularyFile(self._catalogue_file)
                self._listed_catalogue = ListedCatalogue.open(self.job.task.item_column, self.store, file)
            return self._listed_catalogue
        vocabulary = self.vocabulary(self.job.item_table)
        return Catalogue.of_table(self.job, None if vocabulary is None else len(vocabulary))

    def content(self, name: str) -> pa.Buffer:
        """One file, which is mapped and not read. It stays the same from the first call on, even if it is replaced."""
        if name not in self._contents:
            self._contents[name] = mapped_file(self.store, VocabularyFile(name))
        return self._contents[name]

    def open_all_but_tables(self) -> None:
        for name in set(self.described["files"]) - set(self._files.values()):
            self.content(name)

    def trained_rows(self) -> dict[str, np.ndarray]:
        """Returns the bitmap of trained rows for each table that has one."""
        bitmaps = {table: np.frombuffer(self.content(key), np.uint8) for table, key in self._bitmaps.items()}
        for table, bitmap in bitmaps.items():
            if len(bitmap) != bitmap_bytes(self.job.rows_of(table)):
                raise wrong_size(self.store.local_path(self._bitmaps[table]))
        return bitmaps

    def table_file(self, table: str) -> TableFile:
        dtype, shape = stored_form(self.job, table, self.bits)
        return TableFile(self.store.local_path(self._files[table]), shape, np.dtype(dtype))

    def weights(self, memory_bytes: float = 0) -> dict[str, Weights]:
        """Opens all tables, and loads the smallest into memory, up to `memory_bytes` in total."""
        files = {name: self.table_file(name) for name in self.job.tables}
        for name in files.keys() - self.tables_beyond(memory_bytes):
            files[name].load_into_memory()
        return {name: Weights(file, self.job.dim_of(name), self.bits) for name, file in files.items()}

    def tables_beyond(self, size_bytes: float) -> set[str]:
        """The tables that are left when the smallest are taken, up to `size_bytes` in total."""
        sizes = {name: self.table_file(name).size_bytes for name in self.job.tables}
        names = sorted(sizes, key=sizes.__getitem__)
        totals = itertools.accumulate(sizes[name] for name in names)
        return {name for name, total in zip(names, totals, strict=True) if total > size_bytes}

    def checksums(self) -> dict[str, str]:
        """The checksum of each file, which together identify the model. An older export's are computed."""
        if "checksums" in self.described:
            return self.described["checksums"]
        if self._read_description(self.store.location) != self.described:
            raise UserError(f"{self.store.location} has been replaced since it was loaded. Load it again.")
        return {name: checksum_of(self.store.local_path(name)) for name in self.described["files"]}

    def watch(self, memory_bytes: float) -> FileWatch:
        """Watches the files that scoring goes on reading: the exact ids, the items and the tables outside memory."""
        files = {self._files[name] for name in self.tables_beyond(memory_bytes)}
        files |= {name for name in self.described["files"] if name.endswith(".arrow")}
        return FileWatch(map(self.store.local_path, sorted(files)))

    def verify(self, table_bytes: float = math.inf, with_code: bool = False) -> None:
        """Compares all but the tables beyond `table_bytes` with their checksums. An older export has none."""
        skipped = {self._files[name] for name in self.tables_beyond(table_bytes)}
        for name, checksum in self.described.get("checksums", {}).items():
            is_skipped = name in skipped or (name.endswith(".py") and not with_code)
            if not is_skipped and checksum_of(self.store.local_path(name)) != checksum:
                raise UserError(
                    f"{self.store.location}/{name} has been damaged or edited. Copy that export again. "
                    f"If you have edited it on purpose, remove the checksums from its {DESCRIPTION}."
                )

    def at_step(self, step: int, vocabularies: Mapping[str, Vocabulary]) -> "ExportReader":
        """The same job, code and catalogue, with the ids of another step of the run."""
        reader = copy.copy(self)
        reader.step = step
        reader.layout = Layout.of(self.job, vocabularies)
        return reader


def checksum_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
