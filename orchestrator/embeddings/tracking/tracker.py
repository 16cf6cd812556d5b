"""Keeps the dirty bits and the undo log in step with the changes to a worker's rows."""

import numpy as np
import torch
from torch import Tensor

from orchestrator.embeddings.local_shards import LocalShards
from orchestrator.embeddings.tracking import dirty_bits
from orchestrator.embeddings.tracking.undo_log import UndoLog
from planner.plan import Rows


class ChangeTracker:
    def __init__(self, shards: LocalShards, undo_log: UndoLog) -> None:
        self.undo_log = undo_log
        self._shards = shards

    def before_update(self, table: str, ids: Tensor) -> None:
        """Mark the rows that a step is about to change, and log the values of those that it is the first to change."""
        shard = self._shards[table]
        first_changed = dirty_bits.mark_changed(shard.dirty_bits, ids)
        if not len(first_changed):
            return
        places = shard.locate(first_changed)
        if places is None:
            self.undo_log.clear()
        else:
            self.undo_log.record(table, first_changed, places, shard.parts)

    def before_overwrite(self, table: str, index: np.ndarray) -> None:
        """Mark rows that are about to be set from outside. Only a checkpoint can undo that."""
        self.undo_log.clear()
        bits = self._shards[table].dirty_bits
        rows = torch.from_numpy(index.astype(np.int64) - self._shards.held[table].start)
        bits[rows.to(bits.device)] |= dirty_bits.CHANGED

    def sweep(self, select: int, clear: int, stamp: int) -> list[tuple[Rows, np.ndarray]]:
        """Run `dirty_bits.sweep` over each held range. The rows that it returns are ready to be read."""
        self._shards.flush()
        return [
            (rows, dirty_bits.sweep(self._shards[name].dirty_bits, select, clear, stamp) + rows.start)
            for name, rows in self._shards.held.items()
        ]
