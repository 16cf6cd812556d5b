"""Give rows their values from a checkpoint, or from the seed. A start, a resume and an export all do this."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from orchestrator.checkpoint.initial_rows import seeded
from orchestrator.checkpoint.manifest import CheckpointRef
from orchestrator.checkpoint.reader import Put, fill_from_layers
from orchestrator.store import open_store
from planner.plan import Rows
from planner.specs import TableSpec

_CHUNK_BYTES = 2**19
_MOST_RANGES = 1024


def fill(
    source: CheckpointRef | None, seed: int, tables: Mapping[str, TableSpec], wanted: Iterable[Rows], put: Put
) -> None:
    """A table may have grown since the source was saved: its new rows come from the seed."""
    by_table, seed = defaultdict(list), source.manifest.origin.job.train.seed if source else seed
    for rows in wanted:
        by_table[rows.table].append(rows)
        stored = source.manifest.origin.job.rows_of(rows.table) if source and source.manifest.base else 0
        table, fresh = tables[rows.table], Rows(rows.table, max(rows.start, stored), rows.stop)
        for chunk in fresh.chunks(max(_CHUNK_BYTES // table.row_bytes, 1)):
            put(chunk, None, seeded(table, chunk.numbers, seed))
    if source and by_table:
        fill_from_layers(open_store(source.location), source.manifest, by_table, put)


def read_range(source: CheckpointRef, table: TableSpec, rows: Rows, names: Iterable[str]) -> dict[str, np.ndarray]:
    """The named parts of a range."""
    found = {p.name: np.empty((len(rows), p.width), p.dtype) for p in table.parts if p.name in names}

    def put(some: Rows, index: np.ndarray | None, parts: Mapping[str, np.ndarray]) -> None:
        for name in found.keys() & parts.keys():
            found[name][some.within(rows) if index is None else index - rows.start] = parts[name]

    fill(source, 0, {table.name: table}, [rows], put)
    return found


def read_rows(source: CheckpointRef, table: TableSpec, rows: np.ndarray) -> dict[str, np.ndarray]:
    """All parts of some ascending rows. Only the files that may hold one are read."""
    found = seeded(table, rows, source.manifest.origin.job.train.seed)

    def put(some: Rows, index: np.ndarray | None, parts: Mapping[str, np.ndarray]) -> None:
        places = np.arange(*np.searchsorted(rows, [some.start, some.stop]))
        taken = rows[places] - some.start
        if index is not None:
            _, shared, taken = np.intersect1d(rows[places], index, assume_unique=True, return_indices=True)
            places = places[shared]
        for name, values in parts.items():
            found[name][places] = values[taken]

    groups = np.split(rows, np.flatnonzero(np.diff(rows // (table.rows // _MOST_RANGES + 1))) + 1)
    ranges = [Rows(table.name, int(group[0]), int(group[-1]) + 1) for group in groups if len(group)]
    fill_from_layers(open_store(source.location), source.manifest, {table.name: ranges}, put)
    return found
