"""The cost model: the time and memory that each possible placement of each table costs each worker.

Throughout the planner, a "whole" table is sharded table-wise and a "split" table row-wise. A placement of all tables is
an array of "owners", which has for each table the rank that holds it, or `SPLIT`.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from planner import exchanges, tiers
from planner.microbatches import BatchSplit
from planner.plan import Placement, Plan, block_rows, can_split
from planner.rules import RULES
from planner.specs import CHECKPOINT_SHARE, Cluster, Workload

#: In an array of owners, this marks a table that is sharded row-wise.
SPLIT = -1
#: A cost in named parts, such as "lookup" and "update".
Parts = dict[str, np.ndarray]

_FLOAT_BYTES = 4
_CACHE_LINE_BYTES = 64
#: For a table of this size, half of the rows that are looked up are found in the processor's cache.
_HALF_CACHED_BYTES = 2**21
#: Three collectives send the sizes, bag lengths and ids, one returns the embeddings, and one sends their gradients.
_COLLECTIVES_PER_SHARDING = 5
#: How many copies of each exist at once during a step: as received, as reordered, and as the kernel's scratch space.
_ID_COPIES = 6
_POOLED_COPIES = 5
_ACTIVATION_COPIES = 3
#: The memory that the allocator cannot reuse around the undo log's many small pieces, as a share of the tables.
_FRAGMENTATION_SHARE = 0.03


@dataclass(frozen=True)
class Estimate:
    """A plan with its costs. Each part has a value for each rank."""

    plan: Plan
    time_parts_s: Parts
    memory_parts_bytes: Parts
    #: The workload with `cached` set for each table that the plan spills.
    workload: Workload

    @cached_property
    def seconds(self) -> np.ndarray:
        return total(self.time_parts_s)

    @cached_property
    def memory_bytes(self) -> np.ndarray:
        return total(self.memory_parts_bytes).astype(np.int64)

    @property
    def step_s(self) -> float:
        """The time of a step, which is the slowest worker's time, since workers wait for each other."""
        return float(self.seconds.max())


def total(parts: Parts) -> np.ndarray:
    return sum(parts.values(), np.zeros(()))


class Costs:
    """The costs of one workload on one cluster, as arrays that the search can add up quickly."""

    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        self.workload = workload
        self.cluster = cluster
        self.workers = cluster.workers
        tables = workload.tables
        batch = workload.global_batch

        def column(values: list[float]) -> np.ndarray:
            """One value for each table, in a shape that broadcasts against [table, rank]."""
            return np.array(values, np.float64)[:, None]

        self._rows = column([table.rows for table in tables])
        self._dim = column([table.padded_dim for table in tables])
        self._weight_bytes = column([table.parts[0].row_bytes for table in tables])
        self._row_bytes = column([table.row_bytes for table in tables])
        self._per_row_bytes = column([_FLOAT_BYTES * len(RULES[table.rule].per_row) for table in tables])
        self._ids = column([batch * table.ids_per_sample for table in tables])
        self._bags = column([batch * table.bags_per_sample for table in tables])
        self._learns = column([table.rule != "none" for table in tables])
        self._distinct = column([table.distinct_rows(batch) for table in tables])
        self._spilled = column([table.cached is not None for table in tables])
        self._resident = column([table.cached or 1 for table in tables])
        self._lead_steps = tiers.lead_steps(workload)
        self._on_cpu = cluster.hardware.device == "cpu"
        self._spill_s = column([tiers.spill_s(t, batch, self._lead_steps, cluster.hardware.device) for t in tables])

        # If a table is split: where its shards begin and end, their rows, and each shard's share of the lookups.
        blocks = column([block_rows(table.rows, self.workers) for table in tables])
        self._edges = np.minimum(blocks * np.arange(self.workers + 1), self._rows)
        self._split_rows = np.diff(self._edges)
        self._split_share = self._split_rows / self._rows
        for number, table in enumerate(tables):
            if table.load:
                load_edges = np.linspace(0, table.rows, len(table.load) + 1)
                cumulative_load = np.cumsum([0, *table.load])
                self._split_share[number] = np.diff(np.interp(self._edges[number], load_edges, cumulative_load))

        # Each table's exchange if it is whole (False) and if it is split (True).
        device = cluster.hardware.device
        self._exchanges = {
            split: [exchanges.choose_exchange(table, workload, self.workers, split, device) for table in tables]
            for split in (False, True)
        }
        self._as_rows = {split: column([one == "rows" for one in chosen]) for split, chosen in self._exchanges.items()}
        self._requested = column([exchanges.requested_rows(table, workload, self.workers) for table in tables])
        self._row_wire_bytes = column([exchanges.row_wire_bytes(table, workload) for table in tables])
        #: The vectors that the model gets: one for each bag, or one for each id where positions matter.
        self._vectors = np.where(column([table.positional for table in tables]), self._ids, self._bags)
        self._batch_split = BatchSplit(self.workers, workload.microbatches)
        #: [rank] The samples that a worker runs.
        self._samples = self._batch_split.shares(batch)

        splittable = np.array(
            [can_split(table.rows, self.workers) and not exchanges.must_stay_whole(table, workload) for table in tables]
        )
        pins = np.array([table.pin or "" for table in tables])
        #: [table] Which shardings the search may choose.
        self.may_split = splittable & ((pins == "row_wise") | ((pins == "") & (self.workers > 1)))
        self.may_stay_whole = (pins != "row_wise") | ~splittable

        #: [table, rank] The time that a table adds to a rank if that rank holds all of it, and if the table is split.
        self.whole_s = np.broadcast_to(total(self._time_parts(split=False)), self._split_rows.shape)
        self.split_s = total(self._time_parts(split=True))
        #: [table] The memory that a whole table takes on its owner.
        self.whole_bytes = total(self._memory_parts(split=False))[:, 0]
        #: [table, rank] The memory that a split table takes on each rank.
        self.split_bytes = total(self._memory_parts(split=True))
        #: [rank] The time that does not depend on the placement.
        self.common_s = total(self._common_time_parts())
        #: [rank] The memory that is free for tables.
        self.room_bytes = np.array(cluster.memory_bytes) - total(self._common_memory_parts())

    @cached_property
    def sharding_s(self) -> float:
        """The fixed time of a sharding type's collectives, which is paid once if any table uses that type."""
        return _COLLECTIVES_PER_SHARDING * self._collective_s

    def shardings_s(self, owners: np.ndarray) -> float:
        """The fixed time of all the sharding types that a placement uses."""
        types_in_use = int((owners == SPLIT).any()) + int((owners != SPLIT).any())
        return self.sharding_s * types_in_use

    def owners_of(self, plan: Plan) -> np.ndarray:
        owners = (plan.tables[table.name].owner for table in self.workload.tables)
        return np.array([SPLIT if owner is None else owner for owner in owners])

    def held_bytes(self, tables: np.ndarray, starts: np.ndarray, stops: np.ndarray, rank: int) -> np.ndarray:
        """For one range of rows in each of `tables`, the bytes of it that `rank` would hold if the table were split."""
        edges = self._edges[tables]
        shared = np.minimum(stops, edges[:, rank + 1]) - np.maximum(starts, edges[:, rank])
        return np.maximum(shared, 0) * self._row_bytes[tables, 0]

    def estimate(self, owners: np.ndarray) -> Estimate:
        """The plan that has these owners, with its costs."""

        def summed(whole: Parts, split: Parts, common: Parts) -> Parts:
            parts = {name: self._sum_by_rank(owners, whole[name], split[name]) for name in whole}
            return {name: parts.get(name, 0) + common.get(name, 0) + np.zeros(self.workers) for name in parts | common}

        time = summed(self._time_parts(split=False), self._time_parts(split=True), self._common_time_parts())
        time["exchange"] += self.shardings_s(owners)
        memory = summed(self._memory_parts(split=False), self._memory_parts(split=True), self._common_memory_parts())
        placements = {}
        for number, (table, owner) in enumerate(zip(self.workload.tables, owners, strict=True)):
            split = bool(owner == SPLIT)
            exchange = self._exchanges[split][number]
            placements[table.name] = Placement(table.rows, None if split else int(owner), table.cached, exchange)
        return Estimate(Plan(self.workers, placements, self._lead_steps), time, memory, self.workload)

    def _sum_by_rank(self, owners: np.ndarray, whole: np.ndarray, split: np.ndarray) -> np.ndarray:
        """Each rank's total of a cost: `whole` for the tables that it owns, plus `split` for the split tables."""
        shape = self._split_rows.shape
        tables = np.flatnonzero(owners != SPLIT)
        ranks = owners[tables]
        owned = np.bincount(ranks, np.broadcast_to(whole, shape)[tables, ranks], self.workers)
        return owned + np.broadcast_to(split, shape)[owners == SPLIT].sum(axis=0)

    @cached_property
    def _all_to_all_byte_s(self) -> np.ndarray:
        """Each rank's time for one byte of an all-to-all whose bytes go evenly to all ranks.

        What a rank sends to itself is free. The workers of one machine share its network link.
        """
        rates = self.cluster.hardware.rates
        workers_on = Counter(self.cluster.nodes)
        local = np.array([workers_on[node] for node in self.cluster.nodes])
        return ((local - 1) * rates.node_byte_s + (self.workers - local) * local * rates.network_byte_s) / self.workers

    @property
    def _ring_byte_s(self) -> float:
        """The time for one byte to go round a ring. A ring enters each machine once, so workers do not share a link."""
        rates = self.cluster.hardware.rates
        slowest_s = rates.network_byte_s if len(set(self.cluster.nodes)) > 1 else rates.node_byte_s
        return slowest_s * (self.workers - 1) / self.workers

    @property
    def _collective_s(self) -> float:
        """The latency of one collective among all workers."""
        rates = self.cluster.hardware.rates
        pair_s = rates.network_collective_s if len(set(self.cluster.nodes)) > 1 else rates.node_collective_s
        return pair_s * float(np.log2(self.workers)) * self.cluster.oversubscription

    def _time_parts(self, split: bool) -> Parts:
        """The time that each table takes on a rank that holds it.

        The ids of a split table are divided among the workers. In the pooled exchange, every worker still sends a
        partial sum for every bag. In the rows exchange, it sends only its share of the rows that are asked for.
        """
        rates = self.cluster.hardware.rates
        share = self._split_share if split else 1.0
        as_rows = self._as_rows[split]
        ids, sent_floats = self._served(split)
        distinct = self._distinct * share
        table_bytes = self._rows * self._row_bytes
        cache_misses = distinct * table_bytes / (table_bytes + _HALF_CACHED_BYTES)
        lookup_s = (
            ids * (rates.lookup_id_s + self._dim * rates.lookup_float_s)
            + cache_misses * np.ceil(self._weight_bytes / _CACHE_LINE_BYTES) * rates.lookup_line_s
            + sent_floats * rates.pooled_float_s
        )
        update_s = (
            ids * (rates.update_id_s + self._dim * rates.update_float_s)
            + distinct * rates.update_row_s
            + cache_misses * np.ceil(self._row_bytes / _CACHE_LINE_BYTES) * rates.update_line_s
        )
        # Ids and bag lengths arrive, pooled embeddings leave, and their gradients come back.
        pooled_bytes = (
            ids * self.workload.id_bytes + 4 * self._bags + 2 * sent_floats * self.workload.exchange_float_bytes
        )
        exchange_s = np.where(as_rows, ids * self._row_wire_bytes, pooled_bytes) * self._all_to_all_byte_s
        if split and self.workers > 1:
            routed_ids = np.where(as_rows, self._requested, self._ids) / self.workers
            routing_s = routed_ids * rates.split_id_s + np.where(as_rows, 0, self._bags) * rates.split_bag_s
            exchange_s = exchange_s + routing_s + sent_floats * rates.split_float_s
        if split:
            # A table that travels as rows even when it is whole has this cost in the common parts.
            lookup_s = lookup_s + (as_rows - self._as_rows[False]) * self._pooling_s()
        parts = {"lookup": lookup_s, "update": update_s * self._learns, "exchange": exchange_s}
        parts = {name: seconds * self.cluster.oversubscription for name, seconds in parts.items()}
        if self._lead_steps:
            # This time is counted in full, although much of it overlaps with the worker's computation.
            parts["disk" if self._on_cpu else "host memory"] = self._spill_s * share
        return parts

    def _served(self, split: bool) -> tuple[np.ndarray, np.ndarray]:
        """The ids that a rank looks up in each table if it holds it, and the floats that it sends back for them."""
        share = self._split_share if split else 1.0
        as_rows = self._as_rows[split]
        ids = np.where(as_rows, self._requested, self._ids) * share
        return ids, np.where(as_rows, ids, self._bags) * self._dim

    def _pooling_s(self) -> np.ndarray:
        """[table, rank] In the rows exchange, the time to find distinct ids, pool rows and sum their gradients."""
        rates = self.cluster.hardware.rates
        id_s = rates.lookup_id_s + rates.update_id_s + self._dim * (rates.lookup_float_s + rates.update_float_s)
        return self._ids * id_s * self._samples / self.workload.global_batch

    def _common_time_parts(self) -> Parts:
        """The time that each rank takes wherever the tables are."""
        rates = self.cluster.hardware.rates
        workload = self.workload
        dense = workload.dense
        samples = self._samples
        share = samples / workload.global_batch
        values = share * (self._ids + self._bags).sum() + samples * workload.input_floats
        columns_s = self._bags.sum() / workload.global_batch * rates.column_s
        own_floats = share * (self._vectors * self._dim).sum()
        pooling_s = (self._as_rows[False] * self._pooling_s()).sum(axis=0)

        # The backward pass has two matrix products for each one of the forward pass.
        activations = dense.activations + workload.padded_floats
        dense_sample_s = 3 * dense.flops * rates.flop_s + activations * rates.activation_s
        # Each microbatch after the first hands the columns to the model again, and adds its gradients to the others'.
        further_microbatches = np.maximum(self._batch_split.part_counts() - 1, 0)
        microbatches_s = further_microbatches * (columns_s / 2 + dense.parameters * rates.own_float_s)
        # A worker sends its sum of each subtree of microbatches, and then its slice of the total.
        sums_sent = 1 + np.array([len(subtrees) for subtrees in self._batch_split.subtrees])
        parts = {
            "input": samples * rates.input_sample_s + values * rates.input_value_s,
            "lookup": rates.step_s + columns_s + own_floats * rates.own_float_s + pooling_s,
            "dense": samples * dense_sample_s + dense.parameters * rates.parameter_s + microbatches_s,
            "all-reduce": sums_sent * dense.parameters * _FLOAT_BYTES * self._ring_byte_s,
        }
        parts = {name: seconds * self.cluster.oversubscription for name, seconds in parts.items()}
        parts["all-reduce"] = parts["all-reduce"] + self._collective_s * (2 if workload.microbatches else 1)

        # All pooled tables share one of TorchRec's modules, and the others have one for each width.
        modules = len(np.unique(self._dim * self._as_rows[False]))
        parts["exchange"] = np.full(self.workers, (modules - 1) * self.sharding_s)
        return parts

    def _memory_parts(self, split: bool) -> Parts:
        """The memory that each table takes on a rank that holds it."""
        rows = self._split_rows if split else self._rows
        copied_share = CHECKPOINT_SHARE if self.workload.checkpoint_bytes is None else 0.0
        if self.workload.has_replicas and self.workers > 1:
            # The replica holds another worker's rows. Among equal workers it is enough to count one's own rows twice.
            copied_share += 1
        resident_rows = rows * self._resident
        dirty_bits_bytes = rows  # a byte for each row
        ids, sent_floats = self._served(split)
        ids_bytes = _ID_COPIES * (ids + self._bags) * self.workload.id_bytes
        pooled_bytes = _POOLED_COPIES * sent_floats * _FLOAT_BYTES
        if split:
            pooled_bytes = pooled_bytes + (self._as_rows[True] - self._as_rows[False]) * self._received_bytes()
        parts = {
            "weights": np.ceil(resident_rows * self._weight_bytes),
            "optimizer state": np.ceil(resident_rows * (self._row_bytes - self._weight_bytes)),
            "checkpoints": np.ceil(dirty_bits_bytes + copied_share * resident_rows * self._row_bytes),
            "buffers": np.ceil(ids_bytes + pooled_bytes + _FRAGMENTATION_SHARE * resident_rows * self._row_bytes),
        }
        if not self._on_cpu:
            # For a spilled table, fbgemm caches only weights, and keeps only the row-wise optimizer state on the GPU.
            state_bytes = np.where(self._spilled, self._per_row_bytes, self._row_bytes - self._weight_bytes)
            parts["optimizer state"] = rows * state_bytes
        if self._lead_steps:
            slot_bytes = tiers.SLOT_RECORD_BYTES + (tiers.WINDOW_SHARE + tiers.LEAD_SHARE) * self._row_bytes
            parts["cache upkeep"] = np.ceil(self._spilled * (rows * tiers.INDEX_BYTES + resident_rows * slot_bytes))
        return parts

    def _received_bytes(self) -> np.ndarray:
        """[table, rank] In the rows exchange, the memory for the rows that a worker gets and for their gradients."""
        floats = self._requested * self._dim * self._samples / self.workload.global_batch
        return _POOLED_COPIES * floats * _FLOAT_BYTES

    def _common_memory_parts(self) -> Parts:
        """The memory that each rank takes wherever the tables are."""
        workload = self.workload
        dense = workload.dense
        samples = self._samples
        share = samples / workload.global_batch
        ids = share * (self._ids + self._bags).sum()
        own_floats = share * (self._vectors * self._dim).sum()
        records_bytes = (ids + samples * workload.input_floats) * _FLOAT_BYTES * workload.read_ahead_steps
        exchange_bytes = _ID_COPIES * ids * workload.id_bytes + _POOLED_COPIES * own_floats * _FLOAT_BYTES
        exchange_bytes = exchange_bytes + (self._as_rows[False] * self._received_bytes()).sum(axis=0)
        # A parameter has its weight, its gradient, its place in the all-reduce's buffer, and its optimizer state.
        parameters_bytes = dense.parameters * (3 + workload.dense_states + self._tree_copies()) * _FLOAT_BYTES
        microbatch_samples = np.minimum(samples, -(-workload.global_batch // self._batch_split.parts))
        activations = (dense.activations + workload.padded_floats) * microbatch_samples
        activations_bytes = _ACTIVATION_COPIES * activations * workload.activation_bytes
        dense_state_bytes = dense.parameters * (1 + workload.dense_states) * _FLOAT_BYTES
        copies = 2 if workload.has_replicas else 1
        parts = {
            "buffers": exchange_bytes + 2 * records_bytes,
            "dense model": parameters_bytes + activations_bytes,
            "checkpoints": workload.chunk_bytes + (workload.checkpoint_bytes or 0) + dense_state_bytes * (2 * copies),
        }
        if self._lead_steps:
            # To prefetch rows, a worker reads the samples of the coming steps a second time.
            parts["cache upkeep"] = tiers.DISK_BUFFER_BYTES * copies + 2 * records_bytes + 32 * ids
        return {name: np.ceil(size) + np.zeros(self.workers) for name, size in parts.items()}

    def _tree_copies(self) -> np.ndarray | int:
        """[rank] Further copies of the dense gradients, for the ordered sum over microbatches."""
        if not self.workload.microbatches:
            return 0
        levels = np.ceil(np.log2(np.maximum(self._batch_split.part_counts(), 1)))
        subtrees = np.array([len(own) for own in self._batch_split.subtrees])
        # One partial sum waits at each level. The subtrees' sums are copied to be sent, and about as much arrives.
        return levels + (subtrees + subtrees.mean() + 1 if self.workers > 1 else 0)
