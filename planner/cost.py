"""The cost model: the time and memory that each possible place of each table costs each worker.

It adds up the tables' own costs (`table_cost.py`) and those that do not depend on the plan (`common_cost.py`).
`places.py` describes the arrays of places that stand for a plan.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from planner import places, tiers
from planner.common_cost import CommonCosts
from planner.exchanges import must_stay_whole
from planner.network import Network
from planner.places import REPLICATED, ROW_WISE
from planner.plan import Placement, Plan, can_split
from planner.specs import Cluster, Sharding, TableSpec, Workload
from planner.table_cost import Parts, TableCosts, total

#: Three collectives send the sizes, bag lengths and ids, one returns the embeddings, and one sends their gradients.
_COLLECTIVES_PER_SHARDING = 5


@dataclass(frozen=True)
class Estimate:
    """A plan with its costs. Each part has a value for each rank."""

    plan: Plan
    time_parts_s: Parts
    memory_parts_bytes: Parts
    #: This is empty for CPU workers, which have no other memory.
    host_memory_parts_bytes: Parts
    #: The workload as it was planned: see `search.prepared`.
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


@dataclass(frozen=True)
class Spread:
    """What each table would cost under one sharding other than table-wise, as [table, rank]."""

    #: The cost to a rank that holds a part of the table.
    held_s: np.ndarray
    held_bytes: np.ndarray
    #: The cost to every rank, beyond that of the whole table. It is not zero if the exchange is another.
    asker_s: np.ndarray
    asker_bytes: np.ndarray
    #: The first row of each rank's shard, and the end of it.
    starts: np.ndarray
    stops: np.ndarray


class Costs:
    """The costs of one workload on one cluster, as arrays that the search can add up quickly."""

    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        self.workload = workload
        self.cluster = cluster
        self.workers = cluster.workers
        self.network = Network(cluster)
        self._lead_steps = tiers.lead_steps(workload)
        self._common = CommonCosts(workload, cluster, self.network)
        self._whole = self._table_costs(workload.tables, "table_wise")
        self._spreads: dict[Sharding, Spread] = {}
        #: The fixed time of a sharding's collectives, which is paid once if any table has that sharding.
        self.sharding_s = _COLLECTIVES_PER_SHARDING * self.network.all_to_all_s

        time_parts, shared_s = self._whole.time_parts(self._lead_steps)
        shape = len(workload.tables), self.workers
        #: [table, rank] The time that a whole table adds to its owner alone, and to all ranks of its owner's node.
        self.whole_s = np.broadcast_to(total(time_parts), shape)
        self.whole_shared_s = np.broadcast_to(shared_s, shape)
        #: [table] The memory that a whole table takes on its owner.
        self.whole_bytes = total(self._whole.memory_parts(self._lead_steps))[:, 0]
        #: [rank] The time that does not depend on the places, if all tables have the exchange of a whole table.
        self.common_s = total(self._common.time_parts()) + self._whole.asker_s().sum(axis=0) + self._modules_s
        #: No step on GPUs is shorter than this, which is the time that their hosts need.
        self.host_s = max((seconds.max() for seconds in self._common.host_time_parts().values()), default=0.0)
        #: [rank] The memory that is free for tables.
        common_bytes = total(self._common.memory_parts(self._lead_steps)) + self._whole.asker_bytes().sum(axis=0)
        self.room_bytes = np.minimum(np.array(cluster.memory_bytes) - common_bytes, self._room_by_host_memory())

        #: [table] The places other than a rank that the search may give each table.
        self.spread_places = [self._spread_places_of(table) for table in workload.tables]
        #: [table, rank] Whether the search may put the whole table on that rank.
        self.may_own = self._allowed_owners()
        self.may_stay_whole = self.may_own.any(axis=1)

    def spread(self, sharding: Sharding) -> Spread:
        if sharding not in self._spreads:
            tables = self._table_costs(self.workload.tables, sharding)
            time_parts, shared_s = tables.time_parts(self._lead_steps)
            self._spreads[sharding] = Spread(
                held_s=total(time_parts) + self.network.summed_by_node(shared_s),
                held_bytes=np.broadcast_to(total(tables.memory_parts(self._lead_steps)), self.whole_s.shape),
                asker_s=tables.asker_s() - self._whole.asker_s(),
                asker_bytes=tables.asker_bytes() - self._whole.asker_bytes(),
                starts=np.broadcast_to(tables.starts, self.whole_s.shape),
                stops=np.broadcast_to(tables.stops, self.whole_s.shape),
            )
        return self._spreads[sharding]

    def ranks_of(self, place: int) -> range:
        if place >= 0:
            return range(place, place + 1)
        if place in places.ON_ALL_RANKS:
            return range(self.workers)
        return self.cluster.ranks_by_node[places.node_of(place)]

    def added(self, table: int, place: int) -> tuple[np.ndarray, np.ndarray]:
        """[rank] The time and the memory that a table adds in one place."""
        if place >= 0:
            seconds = np.zeros(self.workers)
            size_bytes = np.zeros(self.workers)
            node = self.cluster.ranks_by_node[self.network.nodes[place]]
            seconds[node.start : node.stop] = self.whole_shared_s[table, place]
            seconds[place] += self.whole_s[table, place]
            size_bytes[place] = self.whole_bytes[table]
            return seconds, size_bytes
        spread = self.spread(places.sharding_of(place))
        ranks = self.ranks_of(place)
        holders = slice(ranks.start, ranks.stop)
        seconds = spread.asker_s[table].copy()
        size_bytes = spread.asker_bytes[table].copy()
        seconds[holders] += spread.held_s[table, holders]
        size_bytes[holders] += spread.held_bytes[table, holders]
        return seconds, size_bytes

    def shardings_s(self, chosen: np.ndarray) -> float:
        """The fixed time of all the shardings that an array of places uses."""
        return self.sharding_s * len({places.sharding_of(place) for place in np.unique(chosen).tolist()})

    def places_of(self, plan: Plan) -> np.ndarray:
        def place(placement: Placement) -> int:
            first_rank = placement.ranks.start
            return places.place_of(placement.sharding, first_rank, self.network.nodes[first_rank])

        return np.array([place(plan.tables[table.blocks[0].name]) for table in self.workload.tables])

    def estimate(self, chosen: np.ndarray) -> Estimate:
        """The plan that has these places, with its costs."""
        on_gpus = self.cluster.hardware.device != "cpu"
        time = self._zero_parts(["input", "lookup", "exchange", "dense", "all-reduce", "update"])
        memory = self._zero_parts(["weights", "optimizer state", "checkpoints", "buffers", "dense model"])
        host_memory = self._zero_parts(["staging", "tables", "replica", "checkpoints", "input"] if on_gpus else [])
        _add(time, self._common.time_parts())
        _add(memory, self._common.memory_parts(self._lead_steps))
        _add(host_memory, self._common.host_memory_parts() if on_gpus else {})
        time["exchange"] += self.shardings_s(chosen) + self._modules_s

        by_sharding = defaultdict(list)
        for table, place in zip(self.workload.tables, chosen.tolist(), strict=True):
            by_sharding[places.sharding_of(place)].append((table, self.ranks_of(place)))
        placements = {}
        for sharding, placed in by_sharding.items():
            tables = self._table_costs([table for table, _ in placed], sharding)
            holds = np.zeros((len(placed), self.workers), bool)
            for row, (table, ranks), exchange in zip(holds, placed, tables.exchanges, strict=True):
                row[ranks.start : ranks.stop] = True
                placements[table.name] = Placement(table.rows, sharding, ranks, table.cached, exchange)
            time_parts, shared_s = tables.time_parts(self._lead_steps)
            _add(time, _on_holders(time_parts, holds))
            time["exchange"] += self.network.summed_by_node((shared_s * holds).sum(axis=0))
            time["lookup"] += tables.asker_s().sum(axis=0)
            _add(memory, _on_holders(tables.memory_parts(self._lead_steps), holds))
            memory["buffers"] += tables.asker_bytes().sum(axis=0)
            _add(host_memory, _on_holders(tables.host_memory_parts(), holds) if on_gpus else {})
        for name, seconds in self._common.host_time_parts().items():
            time[name] = np.maximum(seconds - total(time), 0)  # this is how long the GPU waits for it

        by_block = {block.name: placements[table.name] for table in self.workload.tables for block in table.blocks}
        return Estimate(Plan(self.workers, by_block, self._lead_steps), time, memory, host_memory, self.workload)

    def _table_costs(self, tables: Iterable[TableSpec], sharding: Sharding) -> TableCosts:
        return TableCosts(list(tables), sharding, self.workload, self.cluster, self.network)

    def _zero_parts(self, names: Iterable[str]) -> Parts:
        return {name: np.zeros(self.workers) for name in names}

    @cached_property
    def _modules_s(self) -> float:
        """All pooled tables share one of TorchRec's modules, and the others have one for each width."""
        return (len(np.unique(self._whole.dim * self._whole.as_rows)) - 1) * self.sharding_s

    def _room_by_host_memory(self) -> np.ndarray | float:
        """The tables that a GPU holds must also fit its host, which stages them in a resize."""
        host_bytes = self.cluster.host_memory_bytes
        if self.cluster.hardware.device == "cpu" or host_bytes is None:
            return np.inf
        common_bytes = total(self._common.host_memory_parts()) + tiers.spilled_bytes(self.workload, self.cluster)
        return (host_bytes - common_bytes) / (2 if self.workload.has_replicas and self.workers > 1 else 1)

    def _spread_places_of(self, table: TableSpec) -> list[int]:
        is_free = table.pin is None and self.workers > 1
        found = []
        if not must_stay_whole(table, self.workload):
            if (is_free or table.pin == "row_wise") and can_split(table.rows, self.workers):
                found.append(ROW_WISE)
            if table.pin == "table_row_wise":
                found += self._nodes_for(table, least_workers=1)
            elif is_free and self.network.has_several_nodes and table.exchange != "pooled":
                found += self._nodes_for(table, least_workers=2)
        # fbgemm rounds fp16 weights at random on a GPU, so replicas would drift apart.
        stays_equal = not table.half or self.cluster.hardware.device == "cpu"
        may_replicate = stays_equal and table.cached is None and table.exchange != "pooled"
        if table.pin == "replicated" or (is_free and may_replicate):
            found.append(REPLICATED)
        return found

    def _nodes_for(self, table: TableSpec, least_workers: int) -> list[int]:
        sizes = enumerate(map(len, self.cluster.ranks_by_node))
        return [places.on_node(node) for node, size in sizes if size >= least_workers and can_split(table.rows, size)]

    def _allowed_owners(self) -> np.ndarray:
        """A table that cannot have its pinned sharding stays whole."""
        allowed = np.ones(self.whole_s.shape, bool)
        for number, table in enumerate(self.workload.tables):
            if table.pin and self.spread_places[number]:
                allowed[number] = False
            elif table.pin == "column_wise":
                # A table's blocks follow each other, and take turns among as many groups of ranks as there can be.
                groups = min(table.block.count, self.workers)
                allowed[number] = np.arange(self.workers) % groups == number % groups
        return allowed


def _on_holders(parts: Parts, holds: np.ndarray) -> Parts:
    """[rank] The sum of each part over the tables that a rank holds."""
    return {name: (values * holds).sum(axis=0) for name, values in parts.items()}


def _add(parts: Parts, more: Parts) -> None:
    for name, values in more.items():
        parts[name] = parts.get(name, 0) + values
