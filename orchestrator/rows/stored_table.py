"""One table of a checkpoint, read by raw id. It needs neither torch nor Ray."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa

from orchestrator.checkpoint.fill import read_range
from orchestrator.checkpoint.history import History
from orchestrator.checkpoint.holds import held
from orchestrator.checkpoint.manifest import CheckpointRef, File, Origin
from orchestrator.checkpoint.reader import read_file
from orchestrator.data.rules import key_rules
from orchestrator.data.vectors import Vectors, rows_of
from orchestrator.data.vocabulary import SHARED_ROW, Vocabulary
from orchestrator.errors import UserError, suggest, warn
from orchestrator.job.workload import table_spec
from orchestrator.store import Store, open_store
from planner.plan import Rows

CREATED_FOLDER = "tables"
_CHUNK_BYTES = 2**26


def vocabularies_of(location: str, origin: Origin) -> dict[str, Vocabulary]:
    return {name: _verified(location, file) for name, file in origin.ids.items()}


def created_store(store: Store, table: str) -> Store:
    """A table that was created by key has checkpoints of its own, beside the run's."""
    return open_store(f"{store.location}/{CREATED_FOLDER}/{table.encode().hex()}")


def created_table_names(store: Store) -> list[str]:
    matches = (
        re.match(rf"{CREATED_FOLDER}/((?:[0-9a-f]{{2}})+)/checkpoints/step-", key) for key in store.list(CREATED_FOLDER)
    )
    return sorted({bytes.fromhex(match[1]).decode(errors="replace") for match in matches if match})


class Addressing:
    """How a table's raw ids become rows."""

    def __init__(self, location: str, origin: Origin, name: str) -> None:
        if name not in origin.job.tables:
            raise UserError(f"{location} has no table {name}. {suggest(str(name), origin.job.tables, 'tables')}")
        self.spec = table_spec(origin.job, name)
        self.optimizer = origin.job.sparse_of(name)
        self.behavior_version = origin.job.behavior_version
        self.rules = key_rules(origin.job, name)
        self.ids, self._location, self._file = origin.job.tables[name].ids, location, origin.ids.get(name)

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        return _verified(self._location, self._file) if self._file else None

    @property
    def way(self) -> str | Callable[[pa.Array], np.ndarray]:
        return self.ids if self.vocabulary is None else self.vocabulary

    def own_rows(self, keys: pa.Array | np.ndarray) -> np.ndarray:
        """For a change, which must not fall on the row that all unknown ids share."""
        rows = rows_of(keys, self.way, self.spec)
        if self.ids == "exact" and isinstance(keys, pa.Array) and (unknown := np.flatnonzero(rows == SHARED_ROW)).size:
            raise UserError(
                f"Table {self.spec.name} has no row for the id {keys[int(unknown[0])].as_py().decode(errors='replace')}"
                f" ({len(unknown):,} unknown in all). It takes in new ids from its data, through train.start_from."
            )
        return rows


@lru_cache(64)
def _verified(location: str, file: File) -> Vocabulary:
    read_file(open_store(location), file)
    return Vocabulary(location, file.key)


class StoredTable(Addressing):
    def __init__(self, source: CheckpointRef, name: str) -> None:
        super().__init__(source.location, source.manifest.origin, name)
        self._source = source

    @staticmethod
    @contextmanager
    def opened(location: str, name: str, step: int | None) -> Iterator["StoredTable"]:
        """A table of a run or a created one. A running job keeps the checkpoint meanwhile."""
        store = open_store(location)
        store = created_store(store, name) if name in created_table_names(store) else store
        manifest = History(store, warn).at(step)
        with held(store, manifest):
            yield StoredTable(CheckpointRef(store.location, manifest), name)

    def vectors(self, state: bool) -> Iterator[Vectors]:
        """Every row in use, by its id where that is known. That leaves out the shared row of exact ids."""
        table, vocabulary = self.spec, self.vocabulary
        names = [part.name for part in table.parts[: None if state else 1]]
        order = None if vocabulary is None else np.argsort(vocabulary.entries["row"].to_numpy())
        used = Rows(table.name, 0, table.rows) if order is None else Rows(table.name, 1, len(order) + 1)
        for rows in used.chunks(max(_CHUNK_BYTES // table.row_bytes, 1)):
            keys = rows.numbers
            if vocabulary is not None and order is not None:
                keys = vocabulary.entries["id"].take(order[keys - 1])
            yield Vectors(keys, read_range(self._source, table, rows, names))

    def shared_row(self) -> Vectors:
        rows = Rows(self.spec.name, SHARED_ROW, SHARED_ROW + 1)
        return Vectors(rows.numbers, read_range(self._source, self.spec, rows, ["weight"]))
