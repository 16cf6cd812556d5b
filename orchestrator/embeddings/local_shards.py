"""The shards that one worker holds, addressed by table and by row number in the whole table."""

from collections.abc import Callable, Mapping

import numpy as np
from torch import Tensor

from orchestrator.embeddings.backends.base import Arrays, Backend, Shard
from planner.plan import Plan, Rows
from planner.specs import TableSpec


class LocalShards:
    def __init__(
        self, backend: Backend, shards: Mapping[str, Shard], plan: Plan, rank: int, tables: Mapping[str, TableSpec]
    ) -> None:
        self.held = plan.held_by(rank)
        #: The ranges that this worker saves. It leaves out the replicas that another worker saves.
        self.saved = plan.saved_by(rank)
        self.tables = tables
        self.row_bytes = {name: table.row_bytes for name, table in tables.items()}
        self.row_caches = backend.row_caches
        self._backend = backend
        self._shards = shards

    def __getitem__(self, table: str) -> Shard:
        return self._shards[table]

    def mark_changed(self, rows: Mapping[str, Tensor]) -> Callable[[], dict[str, Tensor]]:
        return self._backend.mark_changed(rows) if rows else lambda: {}

    def flush(self) -> None:
        """Call this after training steps and before `read`."""
        self._backend.flush()

    def read(self, rows: Rows, index: np.ndarray | None = None) -> Arrays:
        """Copies of held rows as they are stored: all of a range, or those of it that `index` lists."""
        held = self.held[rows.table]
        return self._shards[rows.table].read(rows.within(held) if index is None else index - held.start)

    def write(self, table: str, index: np.ndarray, parts: Arrays) -> None:
        self._backend.flush()
        self._shards[table].write(index.astype(np.int64) - self.held[table].start, parts)
        self._backend.invalidate()

    def return_to_arena(self, on_progress: Callable[[], None] = lambda: None) -> None:
        """Leave the current rows in the arena, for the next generation. From a GPU, that can take many seconds."""
        self._backend.flush()
        for shard in self._shards.values():
            on_progress()
            shard.return_to_arena()
