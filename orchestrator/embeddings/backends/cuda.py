"""Rows on a GPU. fbgemm's kernels have memory of their own, and the arena stages the rows between generations.

Nothing here names CUDA itself, so the tests run this backend on a CPU.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from orchestrator.embeddings.backends.base import Shard, SparseUpdate
from orchestrator.embeddings.backends.fused_update import FusedUpdate
from orchestrator.embeddings.backends.tensor_shard import TensorShard, arena_tensors
from orchestrator.embeddings.storage.arena import Arena
from orchestrator.embeddings.storage.row_cache import RowCache
from orchestrator.job.schema import Job
from planner.plan import Plan, Rows


class CudaBackend:
    in_arena = False
    fused = True

    def __init__(self, job: Job, plan: Plan, arena: Arena, device: torch.device) -> None:
        self.row_caches: dict[str, RowCache] = {}
        self._job = job
        self._plan = plan
        self._arena = arena
        self._device = device
        self._kernels: list[Any] = []

    def adopt(self, kernel: Any, held: Sequence[Rows]) -> tuple[dict[str, Shard], SparseUpdate]:
        self._kernels.append(kernel)
        weights = kernel.split_embedding_weights()
        states = kernel.split_optimizer_states() or [[] for _ in weights]
        shards: dict[str, Shard] = {}
        for rows, weight, state in zip(held, weights, states, strict=True):
            is_cached = self._plan.tables[rows.table].cached is not None
            shards[rows.table] = DeviceShard(self._arena, rows, [weight, *state], self._device, is_cached)
        table = held[0].table
        return shards, FusedUpdate(kernel, self._job.sparse_of(table), self._arena.tables[table])

    def flush(self) -> None:
        for kernel in self._kernels:
            kernel.flush()

    def invalidate(self) -> None:
        for kernel in self._kernels:
            kernel.reset_cache_states()


class DeviceShard(TensorShard):
    """A shard in a kernel's own tensors. If it `is_cached`, those are in host memory, behind fbgemm's cache."""

    def __init__(
        self, arena: Arena, rows: Rows, tensors: Sequence[Tensor], device: torch.device, is_cached: bool
    ) -> None:
        """Moves the rows from the arena into `tensors`, which has one for each part."""
        staged, dirty_bits = arena_tensors(arena, rows)
        parts = {
            name: tensor.view(len(rows), -1).copy_(values)
            for (name, values), tensor in zip(staged.items(), tensors, strict=True)
        }
        super().__init__(arena.tables[rows.table], parts, dirty_bits.to(device, copy=True))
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
