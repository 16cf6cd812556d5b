"""The sharded tables of one worker during one generation of the process group: lookup and update."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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
from orchestrator.embeddings.exchanges.base import Exchange, Feature, GradientRule, Output, Request
from orchestrator.embeddings.exchanges.pooled import PooledExchange
from orchestrator.embeddings.exchanges.replicated import ReplicatedExchange
from orchestrator.embeddings.exchanges.rows import RowsExchange
from orchestrator.embeddings.features import IdBatch
from orchestrator.embeddings.input_dist import PendingInputDist
from orchestrator.embeddings.local_shards import LocalShards
from orchestrator.embeddings.sharding import ModuleBuilder
from orchestrator.embeddings.storage.arena import Arena
from orchestrator.embeddings.torchrec_private import NodeGroups
from orchestrator.embeddings.tracking.tracker import ChangeTracker
from orchestrator.embeddings.tracking.undo_log import UndoLog
from orchestrator.errors import ShardwiseError
from orchestrator.job.schema import Job
from orchestrator.step_monitor import StepMonitor
from planner.microbatches import BatchSplit
from planner.plan import Plan
from planner.specs import TableSpec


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


class Lookup:
    """The embeddings of this worker's samples in one step. `exchanges.base.Output` describes its methods.

    They are still on their way when it is made, and their first use waits for them.
    """

    def __init__(
        self, wait: Callable[[], list[Output]], keys: Mapping[str, Sequence[str]], log_old_rows: Callable[[], None]
    ) -> None:
        """`keys` has the features of each column, with one for each of its table's column blocks."""
        #: Adds the rows that the update will change to the undo log.
        self.log_old_rows = log_old_rows
        self._wait = wait
        self._outputs: list[Output] | None = None
        self._keys = keys

    def wait(self) -> list[Output]:
        if self._outputs is None:
            self._outputs = self._wait()
        return self._outputs

    def embeddings(self, samples: range) -> dict[str, Tensor]:
        """The embeddings by column."""
        found = {key: values for output in self.wait() for key, values in output.embeddings(samples).items()}
        return {
            column: found[keys[0]] if len(keys) == 1 else torch.cat([found[key] for key in keys], dim=1)
            for column, keys in self._keys.items()
        }


def backend_for(job: Job, plan: Plan, arena: Arena, device: torch.device) -> Backend:
    return CpuBackend(job, plan, arena) if device.type == "cpu" else CudaBackend(job, plan, arena, device)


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
        node_groups: NodeGroups | None = None,
        group: Any = None,
    ) -> None:
        """The arena must hold this rank's rows already. `node_groups` are needed if the plan has a `node_size`.

        The exchanges use the process group `group`, or else the default one.
        """
        self._plan = plan
        self._arena = arena
        self._device = device
        self._earlier_steps = earlier_steps
        self._backend = backend_for(job, plan, arena, device)
        self.host_reads = self._backend.host_reads
        builder = ModuleBuilder(job, plan, arena, device, self._backend, node_groups, group)
        split = BatchSplit(plan.workers, job.train.microbatches)
        features = _features(job, arena.tables, self._backend.fused)
        self._keys = defaultdict(list)
        for feature in features:
            self._keys[feature.column].append(feature.key)

        held = plan.held_by(dist.get_rank())
        shards: dict[str, Shard] = {}
        self._groups: list[_Group] = []
        for (exchange_class, _), own_features in _by_exchange(features, plan, builder).items():
            exchange = exchange_class(job, own_features, builder, split, device)
            local_tables: list[tuple[str, int]] = []
            updates = []
            for kernel in exchange.kernels:
                kernel_tables = [builder.names[alias] for alias in kernel.table_names]
                kernel_shards, update = self._backend.adopt(kernel, [held[name] for name in kernel_tables])
                shards |= kernel_shards
                updates.append(update)
                local_tables += zip(kernel_tables, torchrec_private.feature_counts(kernel), strict=True)
            self._groups.append(_Group(exchange, local_tables, updates))
        self.shards = LocalShards(self._backend, shards, plan, dist.get_rank(), arena.tables)
        self.changes = ChangeTracker(self.shards, undo_log or UndoLog(held, 0))

    def start_input_dist(self, ids: IdBatch) -> PendingIds:
        requests = [group.exchange.request(ids) for group in self._groups]
        input_dists = [
            PendingInputDist(group.exchange.module, request.features, group.local_tables, self._backend.side_stream)
            for group, request in zip(self._groups, requests, strict=True)
        ]
        return PendingIds(requests, input_dists)

    def look_up(self, pending: PendingIds, steps_done: int, monitor: StepMonitor) -> Lookup:
        """Look up the rows that the workers have asked for, and begin to send them."""
        monitor.enter("exchange", waits_for="peers")
        arrivals = [input_dist.wait() for input_dist in pending.input_dists]
        log_old_rows = self._prepare_rows(
            {name: ids for _, by_table in arrivals for name, ids in by_table.items()}, monitor
        )

        output_dists = []
        stages = zip(self._groups, pending.requests, pending.input_dists, arrivals, strict=True)
        for group, request, input_dist, (arrived, _) in stages:
            monitor.enter("lookup")
            for update in group.updates:
                update.set_step(steps_done, self._earlier_steps, request.slot_parts)
            module = group.exchange.module
            looked_up = module.compute(input_dist.context, arrived)
            for values in looked_up:
                if values.requires_grad:  # the update runs when their gradient has come back through the exchange
                    values.register_hook(lambda _: monitor.enter("update", waits_for="peers"))
            monitor.enter("exchange", waits_for="peers")
            output_dists.append(module.output_dist(input_dist.context, looked_up))

        def wait() -> list[Output]:
            monitor.enter("exchange", waits_for="peers")
            results = [output_dist.wait() for output_dist in output_dists]
            monitor.after_collective()
            monitor.enter("lookup")
            return [request.read_output(result) for request, result in zip(pending.requests, results, strict=True)]

        return Lookup(wait, self._keys, log_old_rows)

    def update(self, lookup: Lookup, monitor: StepMonitor) -> None:
        """Send the gradients that the lookup has collected to their rows, and apply the optimizer there."""
        monitor.enter("checkpoint", waits_for="peers")  # a GPU's host may wait here for the step before
        lookup.log_old_rows()
        for output in lookup.wait():
            monitor.enter("exchange", waits_for="peers")
            output.backward()
        self._backend.finish_update()

    def overwrite(self, table: str, index: np.ndarray, parts: Arrays) -> None:
        """Set some parts of held rows between two steps."""
        self.changes.before_overwrite(table, index)
        self.shards.write(table, index, parts)

    def state_dict(self) -> dict[str, DTensor]:
        if self._arena.on_disk:
            raise ShardwiseError(f"Table {min(self._arena.on_disk)} is on disk, and is no tensor. Export it instead.")
        return as_dtensors(self.shards, self._arena.tables, self._plan, self._device)

    def _prepare_rows(self, ids_by_table: Mapping[str, Tensor], monitor: StepMonitor) -> Callable[[], None]:
        """Make the rows resident and mark them. Returns what logs their old values."""
        changing = {}
        for table, ids in ids_by_table.items():
            will_update = torch.is_grad_enabled() and self._arena.tables[table].rule != "none"
            rows = self.shards[table].prepare_lookup(ids, will_update, monitor)
            if will_update:
                changing[table] = rows
        monitor.enter("checkpoint")
        return self.changes.mark(changing)


def _features(job: Job, tables: Mapping[str, TableSpec], is_fused: bool) -> list[Feature]:
    """The features in the order of the job's columns, and for each column in the order of its table's blocks."""
    blocks = defaultdict(list)
    for table in tables.values():
        blocks[table.block.table].append(table)
    features: list[Feature] = []
    for name, column in job.columns.items():
        for table in blocks[column.table]:
            rule = GradientRule(job.sparse_of(column.table).max_gradient, padding_gain(table) if is_fused else 1)
            features.append(Feature(f"f{len(features)}", name, table, column.positional, rule))
    return features


def _by_exchange(
    features: Sequence[Feature], plan: Plan, builder: ModuleBuilder
) -> dict[tuple[Any, Any], list[Feature]]:
    """The features by the class of their exchange, and by what else must be equal among those that share one."""
    groups = defaultdict(list)
    for feature in features:
        table = feature.table
        placement = plan.tables[table.name]
        key: tuple[Any, Any] = PooledExchange, None
        if placement.sharding == "replicated":
            key = ReplicatedExchange, (table.padded_dim, table.half, builder.kernel_group(table))
        elif placement.exchange == "rows":
            key = RowsExchange, table.padded_dim
        groups[key].append(feature)
    return groups
