"""Rows by key, on a checkpoint or a running job. `docs/rows.md` is its manual."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.argument_names import names_arguments
from orchestrator.checkpoint.history import Choice
from orchestrator.checkpoint.manifest import CheckpointRef, Manifest, Origin
from orchestrator.control.request_queue import Arrays, Request
from orchestrator.data import vectors
from orchestrator.data.files import absolute_path
from orchestrator.data.vectors import Vectors
from orchestrator.errors import UserError, suggest, warn
from orchestrator.rows import created_tables
from orchestrator.rows.routing import RequestRouter
from orchestrator.rows.stored_table import Addressing, StoredTable, created_store, created_table_names
from orchestrator.serving.export import with_checkpoint
from orchestrator.signals import unwind_on_signals
from orchestrator.store import Store, open_store
from orchestrator.store.output import check_writable, staged_file
from planner.specs import Part

#: Of rows with their state: the most that one read or one step brings into the driver.
_REQUEST_BYTES = 2**28


@dataclass(frozen=True)
class TableInfo:
    name: str
    rows: int
    dim: int
    ids: str
    optimizer: str
    #: False for a table that `create` made, which is no part of the model.
    in_model: bool


@dataclass(frozen=True, eq=False)
class Handle:
    """Gradients on their way. `RowStore.wait` takes it."""

    owner: "RowStore" = field(repr=False)
    outcome: Future[None] = field(repr=False)


class RowStore:
    """Calls take effect in the order in which they were made. A change that has returned is in a checkpoint."""

    @names_arguments
    def __init__(
        self, run: str | os.PathLike[str], step: int | None = None, edit: int | None = None, timeout_s: float = 600
    ) -> None:
        self._run = RequestRouter(open_store(os.fspath(run)), warn, timeout_s, step, edit)
        self.location = self._run.store.location
        self._thread, self._unwaited = ThreadPoolExecutor(1, "rows"), list[Handle]()
        self._closed = False
        #: Where each table that was used lies, and its shape. Each request checks that this still holds.
        self._found: dict[str, tuple[RequestRouter, Addressing]] = {}
        if not all(number is None or isinstance(number, int) for number in (step, edit)):
            raise UserError(f"step and edit are whole numbers, and not {step!r} and {edit!r}.")
        if (step, edit) != (None, None):
            self._run.manifest()

    @names_arguments
    def tables(self) -> list[TableInfo]:
        found = []
        for access in (self._run, *map(self._created, created_table_names(self._run.store))):
            if origin := access.origin():
                job, in_model = origin.job, access is self._run
                found += [
                    TableInfo(name, job.rows_of(name), job.dim_of(name), t.ids, str(job.sparse_of(name).type), in_model)
                    for name, t in job.tables.items()
                ]
        return found

    @names_arguments
    def create(self, table: str, rows: int, dim: int, ids: str = "hash", seed: int = 0, **settings: Any) -> None:
        """`settings` are `optimizer` and `precision`, as a job file has them for a table."""
        if (driver := self._run.driver()) and driver.is_alive:
            raise UserError(f"{self._run.store.location} is running, and takes no new table. Stop it first.")
        if driver:
            raise UserError(f"{driver.describe_silence()} A run takes no new table. {self._run.how_to_take_over()}")
        if table in (info.name for info in self.tables()):
            raise UserError(f"{self._run.store.location} has a table {table} already. Choose another name.")
        created_tables.create(self._run.store, table, {"rows": rows, "dim": dim, "ids": ids, **settings}, seed)

    @names_arguments
    def read(self, table: str, keys: Any) -> np.ndarray:
        """float32, with a row for each key. An exact table gives its shared row for an id that it does not know."""
        access, known = self._find(table)
        text = vectors.as_text(keys, _key_place, known.rules)
        most = max(_REQUEST_BYTES // known.spec.row_bytes, 1)
        parts = [self._read(access, known, text[start : start + most]) for start in range(0, len(text), most)]
        return np.concatenate([np.empty((0, known.spec.dim), np.float32), *parts])

    @names_arguments
    def write(self, table: str, keys: Any, rows: Any) -> None:
        """Of keys that share a row, the last counts. The rows' optimizer state stays as it is."""
        access, known = self._find(table)
        text = vectors.as_text(keys, _key_place, known.rules)
        given = Vectors(text, {"weight": vectors.checked(rows, len(text), known.spec, known.spec.parts[0], _key_place)})
        chunks = partial(vectors.in_chunks, given, max(vectors.CHUNK_BYTES // known.spec.row_bytes, 1))
        self._change(access, known, Request("write", table), chunks, vectors.last_of_each).result()

    def apply(self, table: str, keys: Any, gradients: Any) -> None:
        """One step of the table's optimizer. The gradients of keys that share a row are added up first."""
        self.wait(self.apply_async(table, keys, gradients))

    @names_arguments
    def apply_async(self, table: str, keys: Any, gradients: Any) -> Handle:
        """Checks and copies its input, and returns."""
        access, known = self._find(table)
        text = vectors.as_text(keys, _key_place, known.rules)
        part, limit = Part("gradient", known.spec.dim, known.spec.dim), known.optimizer.max_gradient or np.inf
        values = vectors.checked(gradients, len(text), known.spec, part, _key_place).clip(-limit, limit)
        if known.spec.rule == "none":
            raise UserError(
                f"Table {table} is frozen (optimizer none), so it takes no gradients. Write its rows instead."
            )
        if len(text) > (most := _REQUEST_BYTES // known.spec.row_bytes):
            raise UserError(f"Table {table} takes gradients for up to {most:,} keys in one step. Split them up.")
        given = Vectors(text, {"gradient": values})
        self._unwaited.append(
            Handle(self, self._change(access, known, Request("apply", table), lambda: [given], _summed))
        )
        return self._unwaited[-1]

    @names_arguments
    def wait(self, handle: Handle) -> None:
        """Returns once the gradients are applied and saved, or raises what kept them from it."""
        if not isinstance(handle, Handle) or handle.owner is not self:
            raise UserError(f"{handle!r:.60} is no handle that this store gave. Pass what its apply_async returned.")
        self._unwaited = [other for other in self._unwaited if other is not handle]
        handle.outcome.result()

    @names_arguments
    def save(self, table: str, file: str | os.PathLike[str]) -> None:
        """Write a table, as of one step and with its optimizer state, to a Parquet file."""
        access, _ = self._find(table)
        path = Path(file).absolute()
        check_writable(path, by_renaming=True)
        self._thread.submit(access.submit, Request("save", table), lambda _, origin: (origin, ())).result()

        def write(manifest: Manifest) -> None:
            stored = StoredTable(CheckpointRef(access.store.location, manifest), table)
            with pq.ParquetWriter(staged, schema := vectors.schema_of(stored.spec, stored.ids)) as writer:
                for chunk in stored.vectors(state=True):
                    writer.write_batch(vectors.as_batch(chunk, schema))

        try:
            with unwind_on_signals(), staged_file(path) as staged:
                with_checkpoint(access.store, Choice(access.step, access.edit), access.warn, write)
        except OSError as error:
            raise UserError(
                f"{file} cannot be written: {os.strerror(error.errno) if error.errno else error}."
            ) from None

    @names_arguments
    def load(
        self, table: str, file: str | os.PathLike[str], id_column: str | None = None, vector_column: str | None = None
    ) -> None:
        """Write the rows of a Parquet file, all or none. Other rows stay as they are."""
        access, known = self._find(table)
        path = absolute_path(file)
        chunks = partial(
            vectors.read_vectors, path, known.spec, known.ids, known.rules, id_column, vector_column, state=True
        )
        self._change(access, known, Request("write", table), chunks, vectors.last_of_each).result()

    def close(self) -> None:
        """Wait for all gradients, and raise the first error that nobody has seen."""
        self._closed = True
        self._thread.shutdown()
        for handle in self._unwaited:
            self.wait(handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, access: RequestRouter, known: Addressing, text: pa.Array) -> np.ndarray:
        places = []

        def prepare(store: Store, origin: Origin) -> tuple[Origin, list[Arrays]]:
            now = self._current(store, origin, known)
            index, inverse = np.unique(vectors.rows_of(text, now.way, now.spec), return_inverse=True)
            places.append(inverse)
            return origin, [{"rows": index.astype(np.int32)}]

        request = Request("read", known.spec.name)
        return self._thread.submit(access.submit, request, prepare).result()["weight"][places[-1]]

    def _change(
        self,
        access: RequestRouter,
        known: Addressing,
        request: Request,
        read: Callable[[], Iterable[Vectors]],
        merged: Callable[[np.ndarray, Arrays], tuple[np.ndarray, Arrays]],
    ) -> Future[None]:
        given = _Chunks(read)

        def chunks(table: Addressing) -> Iterator[Arrays]:
            for chunk in given:
                index, parts = merged(table.own_rows(chunk.keys), chunk.parts)
                yield {"rows": index.astype(np.int32), **parts}

        def prepare(store: Store, origin: Origin) -> tuple[Origin, Iterator[Arrays]]:
            if access is not self._run:
                origin = created_tables.with_ids(store, origin, request.table, (chunk.keys for chunk in given))
            return origin, chunks(self._current(store, origin, known))

        def run() -> None:
            if not given.is_empty():
                access.submit(request, prepare)

        return self._thread.submit(run)

    def _find(self, table: str) -> tuple[RequestRouter, Addressing]:
        if self._closed:
            raise UserError("This RowStore has been closed. Open a new one.")
        if not isinstance(table, str):
            raise UserError(f"A table's name is text, and not {table!r:.60}.")
        if table not in self._found:
            self._found[table] = self._look_up(table)
        return self._found[table]

    def _look_up(self, table: str) -> tuple[RequestRouter, Addressing]:
        access = self._created(table) if table in created_table_names(self._run.store) else self._run
        if access is not self._run and (model := self._run.origin()) and table in model.job.tables:
            raise UserError(
                f"{self._run.store.location} has two tables {table}: the model's, and one that was created by key. "
                f"Move {access.store.location} to the same place under another folder, and open that for the second."
            )
        if access is not self._run and (self._run.step, self._run.edit) != (None, None):
            raise UserError(f"Table {table} was created by key, and is in none of the run's steps. Leave out step.")
        if (origin := access.origin()) is None or table not in origin.job.tables:
            names = [info.name for info in self.tables()]
            hint = suggest(str(table), names, "tables") if names else "Give a run that has saved, or create the table."
            raise UserError(f"{self._run.store.location} has no table {table}. {hint}")
        return access, Addressing(access.store.location, origin, table)

    def _current(self, store: Store, origin: Origin, known: Addressing) -> Addressing:
        """Returns the table as a request meets it. Its input was checked against `known`, so the two must agree."""
        table = known.spec.name
        now = Addressing(store.location, origin, table)
        if _shape(now) != _shape(known):
            self._found.pop(table, None)
            raise UserError(
                f"Table {table} in {store.location} has been replaced by one with other settings since this RowStore "
                "last used it. Nothing was changed. Call again to use the new one."
            )
        return now

    def _created(self, table: str) -> RequestRouter:
        return RequestRouter(created_store(self._run.store, table), self._run.warn, self._run.timeout_s)


class _Chunks:
    """The chunks of a change that are not empty. They can be read again when a request has to be repeated."""

    def __init__(self, read: Callable[[], Iterable[Vectors]]) -> None:
        self._read = read
        self._started: Iterator[Vectors] | None = None

    def is_empty(self) -> bool:
        """This reads the first chunk, which checks the input. The next pass carries on from there."""
        chunks = iter(self)
        first = next(chunks, None)
        if first is not None:
            self._started = itertools.chain([first], chunks)
        return first is None

    def __iter__(self) -> Iterator[Vectors]:
        chunks = self._started or self._read()
        self._started = None
        yield from (chunk for chunk in chunks if len(chunk.keys))


def _shape(table: Addressing) -> tuple[object, ...]:
    """Returns all the settings that a request's input is checked against."""
    return table.ids, table.rules, table.spec.rows, table.spec.parts, table.spec.rule, table.optimizer.max_gradient


def _key_place(number: int) -> str:
    return f"Key {number + 1}"


def _summed(rows: np.ndarray, parts: Arrays) -> tuple[np.ndarray, Arrays]:
    index, places = np.unique(rows, return_inverse=True)
    with np.errstate(over="ignore"):
        np.add.at(total := np.zeros((len(index), parts["gradient"].shape[1]), np.float32), places, parts["gradient"])
    return index, {"gradient": total}
