"""Finds the rows of a table that training changed. An export stores a bit for each row, the lowest bit first."""

import numpy as np

from orchestrator.checkpoint.initial_rows import initial_values
from orchestrator.job.schema import Job
from planner.specs import TableSpec

#: This many rows are compared at a time, so that their initial values take little memory.
_BLOCK_ROWS = 2**12


def bitmap_bytes(rows: int) -> int:
    return (rows + 7) // 8


def are_trained(bitmap: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return ((bitmap[rows >> 3] >> (rows & 7)) & 1).astype(bool)


class TrainedRows:
    """Finds the rows whose weights are no longer their seeded initial ones, as a table is read chunk by chunk."""

    def __init__(self, job: Job, table: TableSpec) -> None:
        settings = job.tables[table.name]
        self._table = table
        self._seed = job.train.seed
        # An exact table has a shared row for its unknown ids, and a frozen one never changes.
        self._needs_bitmap = settings.ids != "exact" and table.rule != "none"
        self._comes_from_another_run = bool(job.train.start_from or (settings.init and settings.init.run))
        self._bitmap = np.zeros(bitmap_bytes(table.rows) if self._needs_bitmap else 0, np.uint8)
        self._all_changed = True

    def add(self, first_row: int, weights: np.ndarray) -> None:
        """Compares the next chunk of weights with their initial values. `first_row` must be a multiple of 8."""
        if not self._needs_bitmap:
            return
        for start in range(0, len(weights), _BLOCK_ROWS):
            block = weights[start : start + _BLOCK_ROWS]
            rows = first_row + start + np.arange(len(block))
            changed = (block != initial_values(self._table, rows, self._seed)["weight"]).any(axis=1)
            first_byte = rows[0] // 8
            self._bitmap[first_byte : first_byte + bitmap_bytes(len(rows))] = np.packbits(changed, bitorder="little")
            self._all_changed = self._all_changed and bool(changed.all())

    def bitmap(self) -> np.ndarray | None:
        """Returns the bitmap of trained rows, or None if the comparison cannot tell which rows were trained.

        That includes rows from a run with another seed or table name, which all differ whether trained or not.
        """
        if not self._needs_bitmap or (self._comes_from_another_run and self._all_changed):
            return None
        return self._bitmap
