"""Run `cpu_kernel` in place of fbgemm's backward pass, under TorchRec's module. fbgemm still does the lookups."""

import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from orchestrator.embeddings import torchrec_private
from orchestrator.embeddings.backends import cpu_kernel
from orchestrator.embeddings.backends.cpu_kernel_calls import NO_WEIGHTS, settings_of, shard_addresses
from orchestrator.embeddings.storage.arena import Arena
from orchestrator.embeddings.storage.row_cache import RowCache
from orchestrator.job.optimizers import SparseOptimizer
from orchestrator.job.schema import Job
from planner.plan import Rows


@functools.cache
def _thread_pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "update")


@dataclass(frozen=True)
class _Table:
    addresses: cpu_kernel.ShardAddresses
    optimizer: SparseOptimizer
    #: The optimizer as the kernel takes it, without the step and the learning rate.
    settings: cpu_kernel.Settings
    features: int


class CpuUpdate:
    def __init__(
        self, job: Job, kernel: Any, held: Sequence[Rows], arena: Arena, row_caches: Mapping[str, RowCache]
    ) -> None:
        self._threads = job.workers.threads
        self._steps_done = 0
        self._earlier_steps = 0
        self._arena = arena  # it must stay alive, since the kernel gets bare addresses in it
        self._tables = []
        for rows, features in zip(held, torchrec_private.feature_counts(kernel), strict=True):
            cache = row_caches.get(rows.table)
            slot_records = cache.slot_records if cache else None
            addresses = shard_addresses(job, arena.tables[rows.table], arena.view(rows), rows.start, slot_records)
            optimizer = job.sparse_of(rows.table)
            self._tables.append(_Table(addresses, optimizer, settings_of(optimizer), features))
        torchrec_private.replace_backward(kernel, self._update)

    def set_step(self, steps_done: int, earlier_steps: int) -> None:
        self._steps_done = steps_done
        self._earlier_steps = earlier_steps

    def _update(self, gradient: Tensor, ids: Tensor, offsets: Tensor, id_weights: Tensor | None) -> None:
        """`gradient` has a row for each sample, and each table's features side by side in its columns."""
        gradients = (gradient if gradient.stride(1) == 1 else gradient.contiguous()).numpy()
        samples = len(gradients)
        all_ids = ids.numpy()
        all_offsets = offsets.numpy()
        weights = NO_WEIGHTS if id_weights is None else id_weights.numpy()
        step = self._earlier_steps + self._steps_done + 1.0

        calls = []
        feature = column = 0
        for table in self._tables:
            width = table.features * table.addresses.padded_dim
            own_offsets = all_offsets[feature * samples : (feature + table.features) * samples + 1]
            own_gradients = gradients[:, column : column + width]
            feature += table.features
            column += width
            if table.optimizer.type == "none":
                continue
            settings = table.settings._replace(step=step, lr=table.optimizer.lr_at(self._steps_done))
            # A table with more than one thread's share of the ids is divided among threads by row.
            shares = max(1, round(self._threads * (own_offsets[-1] - own_offsets[0]) / max(len(all_ids), 1)))
            for share in range(shares):
                calls.append((table.addresses, settings, all_ids, own_offsets, weights, own_gradients, share, shares))
        run = _thread_pool(self._threads).map if self._threads > 1 else map
        list(run(lambda arguments: cpu_kernel.update_rows(*arguments), calls))
