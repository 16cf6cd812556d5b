"""The sharded tables of one worker during one generation of the process group: lookup and update."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from orchestrator.embeddings import sharding, torchrec_private
from orchestrator.embeddings.backends.base import Arrays, Backend, Shard, SparseUpdate
from orchestrator.embeddings.backends.cpu import CpuBackend
from orchestrator.embeddings.backends.cuda import CudaBackend
from orchestrator.embeddings.backends.fused_update import padding_gain
from orchestrator.embeddings.dtensors import as_dtensors
from orchestrator.embeddings.features import Features, IdBatch, feature_keys
from orchestrator.embeddings.input_dist import InputDist, PendingInputDist
from orchestrator.embeddings.local_shards import LocalShards
from orchestrator.embeddings.storage.arena import Arena
from orchestrator.embeddings.tracking.tracker import ChangeTracker
from orchestrator.embeddings.tracking.undo_log import UndoLog
from orchestrator.errors import ShardwiseError
from orchestrator.job.schema import Job
from orchestrator.step_monitor import StepMonitor
from planner.plan import Plan


@dataclass(frozen=True)
class Lookup:
    """A batch's embeddings. The model's autograd graph ends at them, so its code runs no collective."""

    #: By column: the sum over each bag as [sample, dim], or [sample, position, dim] where positions matter.
    embeddings: dict[str, Tensor]
    #: The number of ids in each bag, as [column, sample].
    lengths: Tensor
    #: TorchRec's output, of which the embeddings are detached views.
    output: Tensor


class ShardedTables:
    """Building this, and each of its methods but `overwrite`, is a collective call."""

    def __init__(
        self,
        job: Job,
        plan: Plan,
        arena: Arena,
        device: torch.device,
        undo_log: UndoLog | None = None,
        earlier_steps: int = 0,
        backend: Backend | None = None,
    ) -> None:
        """The arena must hold this rank's rows already. The backend is by default the device's."""
        self._job = job
        self._plan = plan
        self._arena = arena
        self._device = device
        self._earlier_steps = earlier_steps
        if backend is None:
            backend = CpuBackend(job, plan, arena) if device.type == "cpu" else CudaBackend(job, plan, arena, device)
        self._module = sharding.build_module(job, plan, arena, device, backend)
        # TorchRec divides gradients by the number of workers, and ours are shares of the global mean already.
        self._gradient_factors = {
            name: plan.workers * (padding_gain(table) if backend.fused else 1) for name, table in arena.tables.items()
        }
        #: Where each column starts in TorchRec's output. The first lookup shows that.
        self._column_starts: dict[str, int] = {}

        held = plan.held_by(dist.get_rank())
        names = {alias: name for name, alias in sharding.aliases(job).items()}
        shards: dict[str, Shard] = {}
        local_tables: list[tuple[str, int]] = []
        self._updates: list[SparseUpdate] = []
        for kernel in torchrec_private.kernels_of(self._module):
            tables = [names[alias] for alias in kernel.table_names]
            kernel_shards, update = backend.adopt(kernel, [held[name] for name in tables])
            shards |= kernel_shards
            self._updates.append(update)
            local_tables += zip(tables, torchrec_private.feature_counts(kernel), strict=True)
        self._input_dist = InputDist(self._module, Features(job, device), local_tables, device)
        self.shards = LocalShards(backend, shards, held, arena.tables)
        self.changes = ChangeTracker(self.shards, undo_log or UndoLog(held, 0))

    def start_input_dist(self, ids: IdBatch) -> PendingInputDist:
        return self._input_dist.start(ids)

    def look_up(self, pending: PendingInputDist, samples: int, steps_done: int, monitor: StepMonitor) -> Lookup:
        """Only the first `samples` slots of the batch are real, and the others are padding."""
        monitor.enter("exchange", waits_for="peers")
        arrived, ids_by_table = pending.wait()
        for name, ids in ids_by_table.items():
            will_update = torch.is_grad_enabled() and self._arena.tables[name].rule != "none"
            rows = self.shards[name].prepare_lookup(ids, will_update, monitor)
            monitor.enter("checkpoint")
            if will_update:
                self.changes.before_update(name, rows)

        monitor.enter("lookup")
        for update in self._updates:
            update.set_step(steps_done, self._earlier_steps)
        pooled = self._module.compute(pending.context, arrived)
        for sums in pooled:
            if sums.requires_grad:  # the update runs when their gradient has come back through the exchange
                sums.register_hook(lambda _: monitor.enter("update", waits_for="peers"))
        output_dist = self._module.output_dist(pending.context, pooled)

        monitor.enter("exchange", waits_for="peers")
        output = output_dist.wait()
        self._column_starts = self._column_starts or self._find_columns(output)
        real = output.values().detach()[:samples]
        embeddings = {column: self._column_of(real, column).requires_grad_() for column in self._column_starts}
        return Lookup(embeddings, pending.lengths[:, :samples], output.values())

    def update(self, lookup: Lookup, monitor: StepMonitor) -> None:
        """Send the gradients that the model left on the embeddings to the rows, and apply the optimizer there."""
        gradient = torch.zeros_like(lookup.output)
        for column, embedding in lookup.embeddings.items():
            if embedding.grad is None:
                continue
            table = self._job.columns[column].table
            if limit := self._job.sparse_of(table).max_gradient:
                embedding.grad.clamp_(-limit, limit)
            target = self._column_of(gradient[: len(embedding)], column)
            torch.mul(embedding.grad, self._gradient_factors[table], out=target)
        monitor.enter("exchange", waits_for="peers")
        lookup.output.backward(gradient)

    def overwrite(self, table: str, index: np.ndarray, parts: Arrays) -> None:
        """Set some parts of held rows between two steps."""
        self.changes.before_overwrite(table, index)
        self.shards.write(table, index, parts)

    def state_dict(self) -> dict[str, DTensor]:
        if self._arena.on_disk:
            raise ShardwiseError(f"Table {min(self._arena.on_disk)} is on disk, and is no tensor. Export it instead.")
        return as_dtensors(self.shards, self._arena.tables, self._plan, self._device)

    def _find_columns(self, output: Any) -> dict[str, int]:
        starts = dict(zip(output.keys(), itertools.accumulate([0, *output.length_per_key()]), strict=False))
        return {column: starts[keys[0]] for column, keys in feature_keys(self._job).items()}

    def _column_of(self, output: Tensor, name: str) -> Tensor:
        """A view of one column's part of TorchRec's output, without the padding."""
        column = self._job.columns[name]
        table = self._arena.tables[column.table]
        start = self._column_starts[name]
        if not column.positional:
            return output[:, start : start + table.dim]
        padded = output[:, start : start + column.features * table.padded_dim]
        return padded.unflatten(1, (column.features, table.padded_dim))[..., : table.dim]
