"""Rows on a CPU. The kernels work directly in the arena, so a new generation copies nothing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.embeddings.backends.base import Arrays, Shard, SparseUpdate
from orchestrator.embeddings.backends.cpu_update import CpuUpdate
from orchestrator.embeddings.backends.fused_update import FusedUpdate
from orchestrator.embeddings.backends.tensor_shard import TensorShard, arena_tensors
from orchestrator.embeddings.host_reads import HostReads
from orchestrator.embeddings.storage.arena import Arena
from orchestrator.embeddings.storage.row_cache import RowCache
from orchestrator.embeddings.streams import SideStream
from orchestrator.embeddings.tracking.dirty_bits import mark_changed
from orchestrator.job.schema import Job
from orchestrator.step_monitor import StepMonitor
from planner.plan import Plan, Rows


class CpuBackend:
    in_arena = True

    def __init__(self, job: Job, plan: Plan, arena: Arena) -> None:
        self.fused = job.optimizer.kernel == "fbgemm"
        self.row_caches: dict[str, RowCache] = {}
        self.side_stream = SideStream(torch.device("cpu"))
        self.host_reads = HostReads(self.side_stream)
        self._shards: dict[str, Shard] = {}
        self._job = job
        self._plan = plan
        self._arena = arena

    def adopt(self, kernel: Any, held: Sequence[Rows]) -> tuple[dict[str, Shard], SparseUpdate]:
        shards = {rows.table: self._shard_of(rows) for rows in held}
        self._shards |= shards
        if self.fused:
            return shards, FusedUpdate(kernel, self._job, self._arena.tables[held[0].table])
        return shards, CpuUpdate(self._job, kernel, held, self._arena, self.row_caches)

    def mark_changed(self, rows: Mapping[str, Tensor]) -> Callable[[], dict[str, Tensor]]:
        first = {table: mark_changed(self._shards[table].dirty_bits, own) for table, own in rows.items()}
        return lambda: first

    def finish_update(self) -> None:
        """The CPU's kernels leave nothing to do."""

    def flush(self) -> None:
        """fbgemm caches nothing on a CPU."""

    def invalidate(self) -> None:
        """fbgemm caches nothing on a CPU."""

    def _shard_of(self, rows: Rows) -> Shard:
        parts, dirty_bits = arena_tensors(self._arena, rows)
        if rows.table not in self._arena.on_disk:
            return TensorShard(self._arena.tables[rows.table], parts, dirty_bits)
        cache = RowCache(self._arena, rows, self._plan.tables[rows.table].cached or 1, self._plan.lead_steps)
        self.row_caches[rows.table] = cache
        return DiskShard(cache, parts, dirty_bits)


class DiskShard:
    """A shard on the local disk. The kernels see only its cache, and ids that point into that."""

    def __init__(self, cache: RowCache, parts: dict[str, Tensor], dirty_bits: Tensor) -> None:
        self.parts = parts
        self.dirty_bits = dirty_bits
        self._cache = cache

    def prepare_lookup(self, ids: Tensor, will_update: bool, monitor: StepMonitor) -> Tensor:
        monitor.enter("disk", waits_for="storage")
        rows = ids.clone()
        self._cache.translate(rows.numpy(), ids.numpy(), will_update)
        return rows

    def locate(self, rows: Tensor) -> Tensor | None:
        return torch.from_numpy(self._cache.slots_of(rows.numpy()))

    def read(self, rows: slice | np.ndarray) -> Arrays:
        return self._cache.read(np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows.astype(np.int64))

    def write(self, rows: np.ndarray, parts: Arrays) -> None:
        self._cache.write(rows, parts)

    def return_to_arena(self) -> None:
        self._cache.close()
