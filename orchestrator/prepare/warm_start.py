"""A table's `init`: its source becomes a layer above the seed, which the workers fill from as from any checkpoint."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing

import numpy as np
import pyarrow as pa

from orchestrator.checkpoint.manifest import CheckpointRef, File, Manifest, Origin
from orchestrator.checkpoint.writer import new_folder, write_layer, write_rows
from orchestrator.data import vectors
from orchestrator.data.rules import key_rules
from orchestrator.data.sources import CACHE_FOLDER
from orchestrator.data.vectors import Vectors
from orchestrator.data.vocabulary import SHARED_ROW
from orchestrator.errors import UserError, warn
from orchestrator.job.schema import Job
from orchestrator.job.workload import table_spec
from orchestrator.prepare.task_runner import TaskRunner
from orchestrator.rows.stored_table import Addressing, StoredTable
from orchestrator.store import Store, open_store

FOLDER = f"{CACHE_FOLDER}/warm-start"


def clear(runner: TaskRunner) -> None:
    runner.clear(FOLDER, rf"{FOLDER}/checkpoints/0+-[0-9a-f]{{8}}/(layer\.json|rows-\d+-\d+\.safetensors)")


def check_sources(job: Job) -> None:
    """Before anything starts. Only the first rows are read."""
    for name in (name for name, table in job.tables.items() if table.init):
        with closing(initial_vectors(job, name, warn)) as chunks:
            next(chunks, None)


def initial_vectors(
    job: Job, name: str, warn: Callable[[str], None] = lambda _: None
) -> Generator[Vectors, None, None]:
    table, spec = job.tables[name], table_spec(job, name)
    assert table.init is not None
    rules = key_rules(job, name)
    try:
        if table.init.file:
            yield from vectors.read_vectors(
                table.init.file, spec, table.ids, rules, table.init.id_column, table.init.vector_column
            )
            return
        with StoredTable.opened(str(table.init.run), table.init.table or name, table.init.step) as theirs:
            if theirs.spec.dim != spec.dim:
                raise UserError(f"{theirs.spec.name} there has dim {theirs.spec.dim}, and this one {spec.dim}.")
            if theirs.ids == "hash" and (table.ids, spec.rows) != ("hash", theirs.spec.rows):
                raise UserError(
                    f"hashed rows do not say their ids. Use ids: hash and rows: {theirs.spec.rows}, as there."
                )
            if theirs.behavior_version != job.behavior_version:
                warn(
                    f"Warning: tables.{name}.init is from behavior version {theirs.behavior_version}. An id that this "
                    "run reads differently, such as True or one with spaces around it, may not get its old vector. "
                    f"To keep the old rules, set behavior_version: {theirs.behavior_version}."
                )
            if theirs.ids == table.ids == "exact":
                yield theirs.shared_row()
            for chunk in theirs.vectors(state=False):
                yield chunk if theirs.ids == "hash" else vectors.with_rules(chunk, rules)
    except UserError as error:
        raise UserError(f"tables.{name}.init: {error}") from None


def initial_ids(job: Job, name: str) -> Iterator[pa.Array]:
    return (chunk.keys for chunk in initial_vectors(job, name) if isinstance(chunk.keys, pa.Array))


def first_rows(origin: Origin, runner: TaskRunner) -> CheckpointRef | None:
    folder = new_folder(0)
    tasks = [(origin, name, f"{folder}/rows-{n}") for n, (name, t) in enumerate(origin.job.tables.items()) if t.init]
    if not tasks:
        return None
    files = []
    for name, written, given, rows in runner.run(_convert, tasks, "Reading the tables' first weights"):
        files += written
        lost = f" The other {given - rows:,} share a row with a later one, or have none." if given > rows else ""
        runner.say(f"Table {name} starts with {rows:,} given rows.{lost}")
    store = open_store(f"{runner.store.location}/{FOLDER}")
    layer = write_layer(store, folder, files)
    return CheckpointRef(
        store.location, Manifest(step=0, samples=0, origin=origin, dense=None, base=None, deltas=(layer,))
    )


def _convert(run: Store, origin: Origin, name: str, prefix: str) -> tuple[str, list[File], int, int]:
    """Returns the files, how many vectors were given, and how many rows they fill."""
    store, table = open_store(f"{run.location}/{FOLDER}"), Addressing(run.location, origin, name)
    files, given, filled = list[File](), 0, np.zeros(table.spec.rows, bool)
    for chunk in initial_vectors(origin.job, name):
        rows = vectors.rows_of(chunk.keys, table.way, table.spec)
        kept = (rows != SHARED_ROW) | (table.ids != "exact") | isinstance(chunk.keys, np.ndarray)
        weights = vectors.checked(chunk.parts["weight"], len(rows), table.spec, table.spec.parts[0], lambda _: name)
        index, parts = vectors.last_of_each(rows[kept], {"weight": weights[kept]})
        if table.ids != "exact" or isinstance(chunk.keys, pa.Array):  # the shared row is nobody's
            given, filled[index] = given + len(rows), True
        if len(index):
            files.append(write_rows(store, f"{prefix}-{len(files)}.safetensors", name, index, parts))
    return name, files, given, int(filled.sum())
