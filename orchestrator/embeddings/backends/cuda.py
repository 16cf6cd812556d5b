"""Rows on a GPU. fbgemm's kernels have memory of their own, and the arena stages the rows between generations.

Nothing here names CUDA itself, so the tests run this backend on a CPU.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.embeddings.backends.base import Shard, SparseUpdate
from orchestrator.embeddings.backends.fused_update import FusedUpdate
from orchestrator.embeddings.backends.tensor_shard import TensorShard, arena_tensors
from orchestrator.embeddings.backends.zero_norm_guard import ZeroNormGuard
from orchestrator.embeddings.host_reads import HostReads
from orchestrator.embeddings.storage.arena import Arena
from orchestrator.embeddings.storage.row_cache import RowCache
from orchestrator.embeddings.streams import SideStream
from orchestrator.embeddings.tracking.dirty_bits import DeviceDirtyBits
from orchestrator.job.schema import Job
from planner.plan import Placement, Plan, Rows
from planner.rules import RULES
from planner.specs import TableSpec


def is_behind_cache(table: TableSpec, placement: Placement) -> bool:
    """Whether a table is in host memory behind fbgemm's cache. `ZeroNormGuard` cannot reach rows in that cache."""
    return placement.cached is not None and not RULES[table.rule].divides_by_norm


class CudaBackend:
    in_arena = False
    fused = True

    def __init__(self, job: Job, plan: Plan, arena: Arena, device: torch.device) -> None:
        self.row_caches: dict[str, RowCache] = {}
        self.side_stream = SideStream(device)
        self.host_reads = HostReads(self.side_stream)
        self._job = job
        self._plan = plan
        self._arena = arena
        self._kernels: list[Any] = []
        self._dirty_bits = DeviceDirtyBits(plan.held_by(dist.get_rank()), device)
        self._guards: dict[str, ZeroNormGuard] = {}

    def adopt(self, kernel: Any, held: Sequence[Rows]) -> tuple[dict[str, Shard], SparseUpdate]:
        self._kernels.append(kernel)
        weights = kernel.split_embedding_weights()
        states = kernel.split_optimizer_states() or [[] for _ in weights]
        shards: dict[str, Shard] = {}
        for rows, weight, state in zip(held, weights, states, strict=True):
            table = self._arena.tables[rows.table]
            is_cached = is_behind_cache(table, self._plan.tables[table.name])
            shard = DeviceShard(self._arena, rows, [weight, *state], self._dirty_bits.by_table[table.name], is_cached)
            shards[table.name] = shard
            if RULES[table.rule].divides_by_norm:
                self._guards[table.name] = ZeroNormGuard(shard.parts, self._job.sparse_of(table.block.table).momentum)
        return shards, FusedUpdate(kernel, self._job, self._arena.tables[held[0].table])

    def mark_changed(self, rows: Mapping[str, Tensor]) -> Callable[[], dict[str, Tensor]]:
        with self.side_stream.current():
            find_first = self._dirty_bits.mark_changed(rows, self.host_reads)
        for table in rows.keys() & self._guards.keys():
            self._guards[table].before_update(rows[table])

        def first_changed() -> dict[str, Tensor]:
            with self.side_stream.current():
                first, counts = find_first()
            self.side_stream.hand_over(first)
            return dict(zip(counts, first.split(list(counts.values())), strict=True))

        return first_changed

    def finish_update(self) -> None:
        for guard in self._guards.values():
            guard.after_update()

    def flush(self) -> None:
        for kernel in self._kernels:
            kernel.flush()

    def invalidate(self) -> None:
        for kernel in self._kernels:
            kernel.reset_cache_states()


class DeviceShard(TensorShard):
    """A shard in a kernel's own tensors. If it `is_cached`, those are in host memory, behind fbgemm's cache."""

    def __init__(
        self, arena: Arena, rows: Rows, tensors: Sequence[Tensor], dirty_bits: Tensor, is_cached: bool
    ) -> None:
        """Moves the rows from the arena into `tensors`, which has one for each part."""
        staged, staged_bits = arena_tensors(arena, rows)
        parts = {
            name: tensor.view(len(rows), -1).copy_(values)
            for (name, values), tensor in zip(staged.items(), tensors, strict=True)
        }
        super().__init__(arena.tables[rows.table], parts, dirty_bits.copy_(staged_bits))
        arena.release(rows)
        self._arena = arena
        self._rows = rows
        self._is_cached = is_cached

    def locate(self, rows: Tensor) -> Tensor | None:
        return None if self._is_cached else rows

    def return_to_arena(self) -> None:
        self._arena.claim(self._rows)
        staged, dirty_bits = arena_tensors(self._arena, self._rows)
        for name, values in staged.items():
            values.copy_(self.parts[name])
        dirty_bits.copy_(self.dirty_bits)
