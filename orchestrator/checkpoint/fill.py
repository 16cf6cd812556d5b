"""Fill rows from a checkpoint, or with their initial values. Starting, resuming and exporting all use this."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from orchestrator.checkpoint.column_blocks import of_block
from orchestrator.checkpoint.initial_rows import initial_values
from orchestrator.checkpoint.manifest import CheckpointRef
from orchestrator.checkpoint.reader import Put, fill_from_layers
from planner.plan import Rows
from planner.specs import TableSpec

#: Initial values are generated this many bytes at a time.
_CHUNK_BYTES = 2**19
#: A table that is stored in other column blocks is read this many bytes at a time.
_RECUT_BYTES = 2**26
#: `read_rows` covers scattered rows with at most this many ranges, since each range is compared with each file.
_MOST_RANGES = 1024


def fill(
    source: CheckpointRef | None, seed: int, tables: Mapping[str, TableSpec], wanted: Iterable[Rows], put: Put
) -> None:
    """Pass the values of the `wanted` rows to `put`. A row may be passed several times, and the last one counts.

    `tables` are column blocks, or tables that have none. Rows that no stored base holds get their initial values first.
    That includes the rows that a table has gained since `source` was saved. `seed` is used only for a table that
    no source has, because a checkpoint has its own.
    """
    stored = source.manifest.origin.job if source else None
    by_table = defaultdict(list)
    for rows in wanted:
        table = tables[rows.table]
        if source and stored and table.block.table not in stored.tables:
            fill(source.added, seed, tables, [rows], put)
            continue
        if source and stored and stored.column_blocks_of(table.block.table) != table.block.count:
            _fill_from_other_blocks(source, table, rows, put)
            continue
        by_table[rows.table].append(rows)
        rows_in_base = stored.rows_of(table.block.table) if source and stored and source.manifest.base else 0
        beyond_base = Rows(rows.table, max(rows.start, rows_in_base), rows.stop)
        for chunk in beyond_base.chunks(max(_CHUNK_BYTES // table.row_bytes, 1)):
            put(chunk, None, initial_values(table, chunk.numbers, stored.train.seed if stored else seed))
    if source and by_table:
        fill_from_layers(source, by_table, put)


def _fill_from_other_blocks(source: CheckpointRef, block: TableSpec, rows: Rows, put: Put) -> None:
    """A resume may change a table's column blocks where that does not change what it learns."""
    name = block.block.table
    stored_blocks = source.manifest.origin.job.column_blocks_of(name)
    table = replace(block, name=name, dim=block.dim * block.block.count, column_blocks=stored_blocks, part_of=None)
    for chunk in rows.chunks(max(_RECUT_BYTES // table.row_bytes, 1)):
        parts = read_range(source, table, replace(chunk, table=name), [part.name for part in table.parts])
        put(chunk, None, of_block(block, parts))


def read_range(source: CheckpointRef, table: TableSpec, rows: Rows, names: Iterable[str]) -> dict[str, np.ndarray]:
    """Read a range of rows. `names` says which parts to return: the weight, or parts of the optimizer state."""
    found = {part.name: np.empty((len(rows), part.width), part.dtype) for part in table.parts if part.name in names}
    blocks = {block.name: block for block in table.blocks}

    def put(span: Rows, index: np.ndarray | None, parts: Mapping[str, np.ndarray]) -> None:
        positions = span.within(rows) if index is None else index - rows.start
        targets = of_block(blocks[span.table], found)
        for name in targets.keys() & parts.keys():
            targets[name][positions] = parts[name]

    fill(source, 0, blocks, [replace(rows, table=name) for name in blocks], put)
    return found


def read_rows(source: CheckpointRef, table: TableSpec, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Read the weights and optimizer state of `rows`, which ascend. Only files that may hold one of them are read."""
    found = initial_values(table, rows, source.manifest.origin.job.train.seed)
    blocks = {block.name: block for block in table.blocks}

    def put(span: Rows, index: np.ndarray | None, parts: Mapping[str, np.ndarray]) -> None:
        positions = np.arange(*np.searchsorted(rows, [span.start, span.stop]))
        positions_in_parts = rows[positions] - span.start
        if index is not None:
            _, in_both, positions_in_parts = np.intersect1d(
                rows[positions], index, assume_unique=True, return_indices=True
            )
            positions = positions[in_both]
        targets = of_block(blocks[span.table], found)
        for name, values in parts.items():
            targets[name][positions] = values[positions_in_parts]

    # The table is divided into equal stretches, and the wanted rows of each are covered by one range.
    stretch_of_row = rows // (table.rows // _MOST_RANGES + 1)
    groups = [group for group in np.split(rows, np.flatnonzero(np.diff(stretch_of_row)) + 1) if len(group)]
    ranges = {name: [Rows(name, int(group[0]), int(group[-1]) + 1) for group in groups] for name in blocks}
    fill_from_layers(source, ranges, put)
    return found
