"""Keeps the dirty bits and the undo log in step with the changes to a worker's rows."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from orchestrator.embeddings.local_shards import LocalShards
from orchestrator.embeddings.tracking import dirty_bits
from orchestrator.embeddings.tracking.undo_log import Change, UndoLog
from planner.plan import Rows


class ChangeTracker:
    def __init__(self, shards: LocalShards, undo_log: UndoLog) -> None:
        self.undo_log = undo_log
        self._shards = shards

    def mark(self, rows: Mapping[str, Tensor]) -> Callable[[], None]:
        """Mark each table's rows that a step is about to change.

        The function that this returns logs those that the step is the first to change. Call it before the update.
        """
        first_changed = self._shards.mark_changed(rows)

        def log() -> None:
            changes = []
            for table, own in first_changed().items():
                if not len(own):
                    continue
                shard = self._shards[table]
                if (places := shard.locate(own)) is None:
                    self.undo_log.clear()
                    return
                changes.append(Change(table, own, places, shard.parts))
            self.undo_log.record(changes)

        return log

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
