"""Fill rows from a checkpoint, or with their initial values. Starting, resuming and exporting all use this."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from orchestrator.checkpoint.initial_rows import initial_values
from orchestrator.checkpoint.manifest import CheckpointRef
from orchestrator.checkpoint.reader import Put, fill_from_layers
from orchestrator.store import open_store
from planner.plan import Rows
from planner.specs import TableSpec

#: Initial values are generated this many bytes at a time.
_CHUNK_BYTES = 2**19
#: `read_rows` covers scattered rows with at most this many ranges, since each range is compared with each file.
_MOST_RANGES = 1024


def fill(
    source: CheckpointRef | None, seed: int, tables: Mapping[str, TableSpec], wanted: Iterable[Rows], put: Put
) -> None:
    """Pass the values of the `wanted` rows to `put`. A row may be passed several times, and the last one counts.

    Rows that no stored base holds get their initial values first. That includes the rows that a table has gained since
    `source` was saved. `seed` is used only without a source, because a checkpoint has its own.
    """
    if source:
        seed = source.manifest.origin.job.train.seed
    by_table = defaultdict(list)
    for rows in wanted:
        by_table[rows.table].append(rows)
        table = tables[rows.table]
        rows_in_base = source.manifest.origin.job.rows_of(rows.table) if source and source.manifest.base else 0
        beyond_base = Rows(rows.table, max(rows.start, rows_in_base), rows.stop)
        for chunk in beyond_base.chunks(max(_CHUNK_BYTES // table.row_bytes, 1)):
            put(chunk, None, initial_values(table, chunk.numbers, seed))
    if source and by_table:
        fill_from_layers(open_store(source.location), source.manifest, by_table, put)


def read_range(source: CheckpointRef, table: TableSpec, rows: Rows, names: Iterable[str]) -> dict[str, np.ndarray]:
    """Read a range of rows. `names` says which parts to return: the weight, or parts of the optimizer state."""
    found = {part.name: np.empty((len(rows), part.width), part.dtype) for part in table.parts if part.name in names}

    def put(span: Rows, index: np.ndarray | None, parts: Mapping[str, np.ndarray]) -> None:
        positions = span.within(rows) if index is None else index - rows.start
        for name in found.keys() & parts.keys():
            found[name][positions] = parts[name]

    fill(source, 0, {table.name: table}, [rows], put)
    return found


def read_rows(source: CheckpointRef, table: TableSpec, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Read the weights and optimizer state of `rows`, which ascend. Only files that may hold one of them are read."""
    found = initial_values(table, rows, source.manifest.origin.job.train.seed)

    def put(span: Rows, index: np.ndarray | None, parts: Mapping[str, np.ndarray]) -> None:
        positions = np.arange(*np.searchsorted(rows, [span.start, span.stop]))
        positions_in_parts = rows[positions] - span.start
        if index is not None:
            _, in_both, positions_in_parts = np.intersect1d(
                rows[positions], index, assume_unique=True, return_indices=True
            )
            positions = positions[in_both]
        for name, values in parts.items():
            found[name][positions] = values[positions_in_parts]

    # The table is divided into equal blocks, and the wanted rows of each block are covered by one range.
    block_of_row = rows // (table.rows // _MOST_RANGES + 1)
    groups = np.split(rows, np.flatnonzero(np.diff(block_of_row)) + 1)
    ranges = [Rows(table.name, int(group[0]), int(group[-1]) + 1) for group in groups if len(group)]
    fill_from_layers(open_store(source.location), source.manifest, {table.name: ranges}, put)
    return found
