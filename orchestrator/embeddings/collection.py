"""The sharded tables of one worker during one generation of the process group: lookup and update."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from orchestrator.embeddings import torchrec_private
from orchestrator.embeddings.backends.base import Arrays, Backend, Shard, SparseUpdate
from orchestrator.embeddings.backends.cpu import CpuBackend
from orchestrator.embeddings.backends.cuda import CudaBackend
from orchestrator.embeddings.backends.fused_update import padding_gain
from orchestrator.embeddings.dtensors import as_dtensors
from orchestrator.embeddings.exchanges.base import Exchange, GradientRule, Output, Request
from orchestrator.embeddings.exchanges.pooled import PooledExchange
from orchestrator.embeddings.exchanges.rows import RowsExchange
from orchestrator.embeddings.features import IdBatch
from orchestrator.embeddings.input_dist import PendingInputDist
from orchestrator.embeddings.local_shards import LocalShards
from orchestrator.embeddings.sharding import ModuleBuilder
from orchestrator.embeddings.storage.arena import Arena
from orchestrator.embeddings.tracking.tracker import ChangeTracker
from orchestrator.embeddings.tracking.undo_log import UndoLog
from orchestrator.errors import ShardwiseError
from orchestrator.job.schema import Job
from orchestrator.step_monitor import StepMonitor
from planner.microbatches import BatchSplit
from planner.plan import Plan


@dataclass(frozen=True)
class _Group:
    """Tables that share an exchange, and this worker's part in serving them."""

    exchange: Exchange
    #: This worker's tables with their numbers of features, in the order in which their ids arrive.
    local_tables: list[tuple[str, int]]
    updates: list[SparseUpdate]


@dataclass(frozen=True)
class PendingIds:
    """A batch's ids on their way to the rows, in each exchange."""

    requests: Sequence[Request]
    input_dists: Sequence[PendingInputDist]

    def send(self) -> None:
        for input_dist in self.input_dists:
            input_dist.send_ids()


@dataclass(frozen=True)
class Lookup:
    """The embeddings of this worker's samples in one step. `exchanges.base.Output` describes its methods."""

    outputs: Sequence[Output]

    def embeddings(self, samples: range) -> dict[str, Tensor]:
        return {name: values for output in self.outputs for name, values in output.embeddings(samples).items()}

    def collect_gradients(self) -> None:
        for output in self.outputs:
            output.collect_gradients()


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
        self._plan = plan
        self._arena = arena
        self._device = device
        self._earlier_steps = earlier_steps
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if backend is None:
            backend = CpuBackend(job, plan, arena) if device.type == "cpu" else CudaBackend(job, plan, arena, device)
        builder = ModuleBuilder(job, plan, arena, device, backend)
        split = BatchSplit(plan.workers, job.train.microbatches)
        rules = {
            name: GradientRule(job.sparse_of(name).max_gradient, padding_gain(table) if backend.fused else 1)
            for name, table in arena.tables.items()
        }

        held = plan.held_by(dist.get_rank())
        names = {alias: name for name, alias in builder.aliases.items()}
        shards: dict[str, Shard] = {}
        self._groups: list[_Group] = []
        for tables in _tables_by_exchange(plan, arena):
            exchange_class = PooledExchange if plan.tables[tables[0]].exchange == "pooled" else RowsExchange
            exchange = exchange_class(job, tables, builder, split, rules, device)
            local_tables: list[tuple[str, int]] = []
            updates = []
            for kernel in torchrec_private.kernels_of(exchange.module):
                kernel_tables = [names[alias] for alias in kernel.table_names]
                kernel_shards, update = backend.adopt(kernel, [held[name] for name in kernel_tables])
                shards |= kernel_shards
                updates.append(update)
                local_tables += zip(kernel_tables, torchrec_private.feature_counts(kernel), strict=True)
            self._groups.append(_Group(exchange, local_tables, updates))
        self.shards = LocalShards(backend, shards, held, arena.tables)
        self.changes = ChangeTracker(self.shards, undo_log or UndoLog(held, 0))

    def start_input_dist(self, ids: IdBatch) -> PendingIds:
        requests = [group.exchange.request(ids) for group in self._groups]
        input_dists = [
            PendingInputDist(group.exchange.module, request.features, group.local_tables, self._stream)
            for group, request in zip(self._groups, requests, strict=True)
        ]
        return PendingIds(requests, input_dists)

    def look_up(self, pending: PendingIds, steps_done: int, monitor: StepMonitor) -> Lookup:
        output_dists = []
        for group, request, input_dist in zip(self._groups, pending.requests, pending.input_dists, strict=True):
            monitor.enter("exchange", waits_for="peers")
            arrived, ids_by_table = input_dist.wait()
            for name, ids in ids_by_table.items():
                self._prepare_rows(name, ids, monitor)

            monitor.enter("lookup")
            for update in group.updates:
                update.set_step(steps_done, self._earlier_steps, request.slot_parts)
            module = group.exchange.module
            looked_up = module.compute(input_dist.context, arrived)
            for values in looked_up:
                if values.requires_grad:  # the update runs when their gradient has come back through the exchange
                    values.register_hook(lambda _: monitor.enter("update", waits_for="peers"))
            output_dists.append(module.output_dist(input_dist.context, looked_up))

        monitor.enter("exchange", waits_for="peers")
        results = [output_dist.wait() for output_dist in output_dists]
        monitor.enter("lookup")
        return Lookup([request.read_output(result) for request, result in zip(pending.requests, results, strict=True)])

    def update(self, lookup: Lookup, monitor: StepMonitor) -> None:
        """Send the gradients that the lookup has collected to their rows, and apply the optimizer there."""
        for output in lookup.outputs:
            monitor.enter("exchange", waits_for="peers")
            output.backward()

    def overwrite(self, table: str, index: np.ndarray, parts: Arrays) -> None:
        """Set some parts of held rows between two steps."""
        self.changes.before_overwrite(table, index)
        self.shards.write(table, index, parts)

    def state_dict(self) -> dict[str, DTensor]:
        if self._arena.on_disk:
            raise ShardwiseError(f"Table {min(self._arena.on_disk)} is on disk, and is no tensor. Export it instead.")
        return as_dtensors(self.shards, self._arena.tables, self._plan, self._device)

    def _prepare_rows(self, table: str, ids: Tensor, monitor: StepMonitor) -> None:
        will_update = torch.is_grad_enabled() and self._arena.tables[table].rule != "none"
        rows = self.shards[table].prepare_lookup(ids, will_update, monitor)
        monitor.enter("checkpoint")
        if will_update:
            self.changes.before_update(table, rows)


def _tables_by_exchange(plan: Plan, arena: Arena) -> list[list[str]]:
    """All pooled tables share one exchange. The others have one for each width."""
    groups = defaultdict(list)
    for name, table in arena.tables.items():
        groups[table.padded_dim if plan.tables[name].exchange == "rows" else None].append(name)
    return list(groups.values())
