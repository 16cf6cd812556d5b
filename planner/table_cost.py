"""The time and memory that tables cost the workers that hold them, under one sharding."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from planner import exchanges, tiers
from planner.microbatches import BatchSplit
from planner.network import Network
from planner.rules import RULES
from planner.specs import CHECKPOINT_SHARE, SPLIT_BY_ROWS, Cluster, Sharding, TableSpec, Workload

#: A cost in named parts, such as "lookup" and "update".
Parts = dict[str, np.ndarray]

FLOAT_BYTES = 4
#: How many copies of each exist at once during a step: as received, as reordered, and as the kernel's scratch space.
ID_COPIES = 6
POOLED_COPIES = 5
#: On GPUs, the guard of LAMB and LARS against a zero norm holds up to so many copies of each id's row.
_GUARD_COPIES = 4
_CACHE_LINE_BYTES = 64
#: For a table of this size, half of the rows that are looked up are found in the processor's cache.
_HALF_CACHED_BYTES = 2**21
#: The memory that the allocator cannot reuse around the undo log's many small pieces, as a share of the tables.
_FRAGMENTATION_SHARE = 0.03


def total(parts: Parts) -> np.ndarray:
    return sum(parts.values(), np.zeros(()))


def _column(values: Iterable[float]) -> np.ndarray:
    """One value for each table, in a shape that broadcasts against [table, rank]."""
    return np.fromiter(values, np.float64)[:, None]


class TableCosts:
    """Its arrays broadcast to [table, rank], and say what a rank pays if it is one of those that hold the table.

    For `table_row_wise`, that is if the table is on the rank's own node.
    """

    def __init__(
        self, tables: Sequence[TableSpec], sharding: Sharding, workload: Workload, cluster: Cluster, network: Network
    ) -> None:
        self._tables = tables
        self._sharding = sharding
        self._workload = workload
        self._cluster = cluster
        self._network = network
        self._on_cpu = cluster.hardware.device == "cpu"
        batch = workload.global_batch
        self.exchanges = [exchanges.choose_exchange(table, workload, cluster, sharding) for table in tables]
        self.as_rows = _column(exchange == "rows" for exchange in self.exchanges)
        self.dim = _column(table.padded_dim for table in tables)
        self.row_bytes = _column(table.row_bytes for table in tables)
        #: The ids and the bags of a global batch.
        self.ids = _column(batch * table.ids_per_sample for table in tables)
        self.bags = _column(batch * table.bags_per_sample for table in tables)
        self._rows = _column(table.rows for table in tables)
        self._weight_bytes = _column(table.parts[0].row_bytes for table in tables)
        self._requested = _column(exchanges.requested_rows(table, workload, cluster.workers) for table in tables)
        self._spilled = _column(table.cached is not None for table in tables)
        #: [rank] The share of a global batch that each worker runs.
        self._batch_share = BatchSplit(cluster.workers, workload.microbatches).shares(batch) / batch
        #: The first row of a rank's shard, the end of it, and its share of the table's lookups.
        self.starts, self.stops, self._share = self._shards()

    def time_parts(self, lead_steps: int) -> tuple[Parts, np.ndarray]:
        """The time on the rank itself, and the time that it takes on its node's link to the network."""
        rates = self._cluster.hardware.rates
        batch = self._workload.global_batch
        ids, sent_floats = self._served
        distinct = _column(table.distinct_rows(batch) for table in self._tables) * self._share
        table_bytes = self._rows * self.row_bytes
        cache_misses = distinct * (table_bytes / (table_bytes + _HALF_CACHED_BYTES))
        lookup_s = (
            ids * (rates.lookup_id_s + self.dim * rates.lookup_float_s)
            + cache_misses * (np.ceil(self._weight_bytes / _CACHE_LINE_BYTES) * rates.lookup_line_s)
            + sent_floats * rates.pooled_float_s
        )
        update_s = (
            ids * (rates.update_id_s + self.dim * rates.update_float_s)
            + distinct * rates.update_row_s
            + cache_misses * (np.ceil(self.row_bytes / _CACHE_LINE_BYTES) * rates.update_line_s)
        )
        learns = _column(table.rule != "none" for table in self._tables)
        exchange_s, shared_s = self._exchange_s()
        slowdown = self._cluster.oversubscription
        parts = {"lookup": lookup_s * slowdown, "update": update_s * (learns * slowdown)}
        parts["exchange"] = exchange_s * slowdown
        if lead_steps:
            # This time is counted in full, although much of it overlaps with the worker's computation.
            device = self._cluster.hardware.device
            spill_s = _column(tiers.spill_s(table, batch, lead_steps, device) for table in self._tables)
            parts["disk" if self._on_cpu else "host memory"] = spill_s * self._share
        return parts, shared_s * slowdown

    def memory_parts(self, lead_steps: int) -> Parts:
        """The memory of a CPU worker, or of a worker's GPU."""
        workload = self._workload
        rows = self.stops - self.starts
        copied_share = CHECKPOINT_SHARE if workload.checkpoint_bytes is None else 0.0
        if workload.has_replicas and self._cluster.workers > 1 and self._on_cpu:
            # The replica holds another worker's rows. Among equal workers it is enough to count one's own rows twice.
            copied_share += 1
        resident_rows = rows * _column(table.cached or 1 for table in self._tables)
        resident_bytes = resident_rows * self.row_bytes
        dirty_bits_bytes = rows * _column(table.column_blocks for table in self._tables)
        ids, sent_floats = self._served
        ids_bytes = ID_COPIES * workload.id_bytes * (ids + self.bags)
        pooled_bytes = POOLED_COPIES * FLOAT_BYTES * sent_floats
        state_bytes = self.row_bytes - self._weight_bytes
        parts = {
            "weights": np.ceil(resident_rows * self._weight_bytes),
            "optimizer state": np.ceil(resident_rows * state_bytes),
            "checkpoints": np.ceil(dirty_bits_bytes + copied_share * resident_bytes),
            "buffers": np.ceil(ids_bytes + pooled_bytes + _FRAGMENTATION_SHARE * resident_bytes),
        }
        if not self._on_cpu:
            # For a spilled table, fbgemm caches only weights, and keeps only the row-wise optimizer state on the GPU.
            per_row = _column(len(RULES[table.rule].per_row) * table.column_blocks for table in self._tables)
            parts["optimizer state"] = rows * np.where(self._spilled, FLOAT_BYTES * per_row, state_bytes)
            is_guarded = _column(RULES[table.rule].divides_by_norm for table in self._tables)
            parts["buffers"] = parts["buffers"] + np.ceil(is_guarded * _GUARD_COPIES * FLOAT_BYTES * ids * self.dim)
        if lead_steps:
            slot_bytes = tiers.SLOT_RECORD_BYTES + (tiers.WINDOW_SHARE + tiers.LEAD_SHARE) * self.row_bytes
            parts["cache upkeep"] = np.ceil(self._spilled * (rows * tiers.INDEX_BYTES + resident_rows * slot_bytes))
        return parts

    def host_memory_parts(self) -> Parts:
        """The host memory of a GPU worker."""
        held_bytes = (self.stops - self.starts) * self.row_bytes
        parts = {"staging": held_bytes, "tables": held_bytes * self._spilled}
        parts["replica"] = held_bytes * (self._workload.has_replicas and self._cluster.workers > 1)
        parts["checkpoints"] = held_bytes * (CHECKPOINT_SHARE if self._workload.checkpoint_bytes is None else 0.0)
        return parts

    def asker_s(self) -> np.ndarray:
        """In the rows exchange, every rank finds its distinct ids, pools the rows and sums their gradients."""
        rates = self._cluster.hardware.rates
        id_s = rates.lookup_id_s + rates.update_id_s + self.dim * (rates.lookup_float_s + rates.update_float_s)
        return self.as_rows * self.ids * id_s * self._cluster.oversubscription * self._batch_share

    def asker_bytes(self) -> np.ndarray:
        """In the rows exchange, every rank holds the rows that it has asked for, and their gradients."""
        return np.ceil(POOLED_COPIES * FLOAT_BYTES * self.as_rows * self._requested * self.dim * self._batch_share)

    def _shards(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        network = self._network
        ranks = np.arange(self._cluster.workers)
        if self._sharding == "row_wise":
            numbers, counts = ranks, np.array(len(ranks))
        elif self._sharding == "table_row_wise":
            numbers, counts = ranks - network.by_rank(network.first_ranks), network.node_sizes
        else:
            return np.zeros_like(self._rows), self._rows, np.ones_like(self._rows)
        shard_rows = np.ceil(self._rows / counts)
        starts = np.minimum(shard_rows * numbers, self._rows)
        stops = np.minimum(starts + shard_rows, self._rows)
        share = (stops - starts) / self._rows
        for number, table in enumerate(self._tables):
            if table.load:
                edges = np.linspace(0, table.rows, len(table.load) + 1)
                before, after = np.interp([starts[number], stops[number]], edges, np.cumsum([0, *table.load]))
                share[number] = after - before
        return starts, stops, share

    @cached_property
    def _served(self) -> tuple[np.ndarray, np.ndarray]:
        """The ids that a rank looks up, and the floats that this gives.

        In the pooled exchange, every holder makes a partial sum for every bag.
        """
        ids = np.where(self.as_rows, self._requested, self.ids) * self._share
        return ids, np.where(self.as_rows, ids, self.bags) * self.dim

    def _exchange_s(self) -> tuple[np.ndarray, np.ndarray]:
        """A rank's own time for the exchange, and its time on the node's link."""
        rates = self._cluster.hardware.rates
        workload = self._workload
        network = self._network
        ids, sent_floats = self._served
        # Values leave and their gradients come back. A replica only receives the other workers' gradients.
        directions = 1 if self._sharding == "replicated" else 2
        values_bytes = directions * workload.exchange_float_bytes * sent_floats
        ids_bytes = np.where(self.as_rows, 8 * ids, workload.id_bytes * ids + 4 * self.bags)
        own_s = np.zeros(())
        if self._sharding == "table_row_wise":
            # A node's workers add up their partial sums, and each sends one share of the result.
            own_s = (1 - self.as_rows) * values_bytes * network.within_node_byte_s
            values_bytes = values_bytes / np.where(self.as_rows, 1, network.node_sizes)
        if self._sharding in SPLIT_BY_ROWS and self._cluster.workers > 1:
            routed_ids = np.where(self.as_rows, self._requested, self.ids) / self._cluster.workers
            routing_s = routed_ids * rates.split_id_s + (1 - self.as_rows) * self.bags * rates.split_bag_s
            own_s = own_s + routing_s + sent_floats * rates.split_float_s
        sent_bytes = ids_bytes + values_bytes
        return own_s + sent_bytes * network.own_byte_s, sent_bytes * network.shared_byte_s
