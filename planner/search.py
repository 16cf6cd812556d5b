"""Find the plan with the shortest step that fits in memory.

The search first decides which tables to spill (`tiers.py`). It then packs the tables greedily from several starting
points and improves the best packings by local search (`packing.py`). Small cases end with a branch and bound
(`exact.py`).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from planner import exact, places, tiers
from planner.cost import Costs, Estimate
from planner.move_cost import CurrentPlan, MoveCosts
from planner.packing import Packing
from planner.places import REPLICATED, ROW_WISE, UNPLACED
from planner.specs import Cluster, Sharding, TableSpec, Workload

#: The number of greedy packings that go on to the local search.
_PACKINGS_TO_IMPROVE = 2
#: The number of different counts of tables that the starting points spread.
_SPREAD_COUNTS = 12


@dataclass(frozen=True)
class _Start:
    """A starting point for the greedy packing: the places of some tables, and which others are to go to a node each."""

    places: np.ndarray
    on_nodes: np.ndarray


def find_plan(workload: Workload, cluster: Cluster, current: CurrentPlan | None = None) -> Estimate | None:
    """The best plan found, with its costs, or None if nothing fits. The same inputs always give the same plan.

    With `current`, the cost of moving rows from that plan counts too.
    """
    workload = prepared(workload, cluster)
    if not tiers.disks_suffice(workload, cluster):
        return None
    costs = Costs(workload, cluster)
    move_costs = MoveCosts(costs, current)
    starts = [*([_left_in_place(costs, current)] if current else []), *_starting_points(costs)]
    packings: list[Packing] = []
    best_score = np.inf
    for start in starts:
        if _least_step_s(costs, start) < best_score and (packing := _pack(costs, move_costs, start)):
            packings.append(packing)
            best_score = min(best_score, packing.score())
    # The first packing is always improved too, because the current placement scores badly until it has been balanced.
    promising = dict.fromkeys([*packings[:1], *sorted(packings, key=Packing.score)[:_PACKINGS_TO_IMPROVE]])
    best = min((packing.improved() for packing in promising), key=Packing.score, default=None)
    chosen = exact.improve(costs, move_costs, best)
    if chosen is None and current:  # the cost of moving can lead the greedy packing away from the only plans that fit
        chosen = _any_places(costs)
    return None if chosen is None else costs.estimate(chosen)


def fits(workload: Workload, cluster: Cluster) -> bool:
    """Whether `find_plan` would find a plan. This is quicker, because any plan will do."""
    workload = prepared(workload, cluster)
    return tiers.disks_suffice(workload, cluster) and _fits_memory(workload, cluster)


def prepared(workload: Workload, cluster: Cluster) -> Workload:
    """The workload as the search takes it, with `cached` set for each table that is to be spilled on this cluster.

    Column blocks that may go to different places are tables of their own in it.
    """
    tables: list[TableSpec] = []
    for table in workload.tables:
        tables += table.blocks if table.pin in (None, "column_wise") else [table]
    in_blocks = replace(workload, tables=tuple(tables))
    return tiers.tiered(in_blocks, cluster, lambda tiered: _fits_memory(tiered, cluster))


def _fits_memory(workload: Workload, cluster: Cluster) -> bool:
    costs = Costs(workload, cluster)
    resident_bytes = sum(table.weight_bytes * (table.cached or 1) for table in workload.tables)
    return costs.room_bytes.sum() >= resident_bytes and _any_places(costs) is not None


def _any_places(costs: Costs) -> np.ndarray | None:
    move_costs = MoveCosts(costs, None)
    packing = next(filter(None, (_pack(costs, move_costs, start) for start in _starting_points(costs))), None)
    return packing.places if packing else exact.improve(costs, move_costs, None)


def _pack(costs: Costs, move_costs: MoveCosts, start: _Start) -> Packing | None:
    return Packing.greedy(costs, move_costs, start.places, start.on_nodes)


def _least_step_s(costs: Costs, start: _Start) -> float:
    """About the time of a step if the start's unplaced tables could be balanced perfectly."""
    is_unplaced = start.places == UNPLACED
    placed = Packing(costs, MoveCosts(costs, None), start.places)
    work_s = _whole_work_s(costs)[is_unplaced & ~start.on_nodes].sum()
    if start.on_nodes.any():
        work_s += _work_s(costs, places.on_node(0))[start.on_nodes].sum()
    return placed.seconds.mean() + work_s / costs.workers


def _whole_work_s(costs: Costs) -> np.ndarray:
    """[table] The time that a whole table adds, summed over all ranks."""
    return costs.whole_s[:, 0] + costs.whole_shared_s[:, 0] * costs.network.node_sizes[0]


def _work_s(costs: Costs, place: int) -> np.ndarray:
    """[table] The time that a table adds in a spread place, summed over all ranks."""
    spread = costs.spread(places.sharding_of(place))
    ranks = costs.ranks_of(place)
    return spread.held_s[:, ranks.start : ranks.stop].sum(axis=1) + spread.asker_s.sum(axis=1)


def _left_in_place(costs: Costs, current: CurrentPlan) -> _Start:
    """A starting point in which a table keeps its place if that is still there and has room."""
    start = _forced(costs)
    chosen = start.places
    room_bytes = Packing(costs, MoveCosts(costs, None), chosen).room_bytes
    for table in np.argsort(-costs.whole_bytes, kind="stable"):
        old = current.plan.tables[costs.workload.tables[table].blocks[0].name]
        staying = (rank for rank in current.new_ranks[old.ranks.start : old.ranks.stop] if rank is not None)
        rank = next(staying, None)
        if chosen[table] != UNPLACED or rank is None:
            continue
        place = places.place_of(old.sharding, rank, costs.network.nodes[rank])
        is_allowed = costs.may_own[table, rank] if place >= 0 else place in costs.spread_places[table]
        if is_allowed and ((size_bytes := costs.added(table, place)[1]) <= room_bytes).all():
            chosen[table] = place
            room_bytes -= size_bytes
    return _Start(chosen, start.on_nodes & (chosen == UNPLACED))


def _forced(costs: Costs) -> _Start:
    """The starting point that has only what the job pins."""
    chosen = np.full(len(costs.whole_bytes), UNPLACED)
    on_nodes = np.zeros(len(chosen), bool)
    for table in np.flatnonzero(~costs.may_stay_whole):
        place = costs.spread_places[table][0]
        if place in places.ON_ALL_RANKS:
            chosen[table] = place
        else:
            on_nodes[table] = True
    return _Start(chosen, on_nodes)


def _starting_points(costs: Costs) -> Iterator[_Start]:
    """Each spreads the tables that are too large for a worker, plus a growing number of the slowest or the largest.

    It spreads them over all workers, or each over one node. Tables that are less work when replicated are tried so too.
    """
    forced = _forced(costs)
    yield forced
    has_choice = costs.may_stay_whole

    def may_be(sharding: Sharding) -> np.ndarray:
        allowed = costs.spread_places
        return has_choice & np.array([sharding in map(places.sharding_of, own) for own in allowed])

    bases = [forced.places]
    replicated = may_be("replicated")
    if replicated.any():
        replicated &= _work_s(costs, REPLICATED) < _whole_work_s(costs)
    if replicated.any():
        bases.append(np.where(replicated, REPLICATED, forced.places))
    too_large = costs.whole_bytes > costs.room_bytes.max()
    seen = {forced.places.tobytes() + forced.on_nodes.tobytes()}
    splits: list[Sharding] = ["row_wise", "table_row_wise"]
    for sharding in splits:
        allowed = may_be(sharding)
        for base in bases:
            for spread in _growing_sets(costs, allowed & (base == UNPLACED), too_large):
                if sharding == "row_wise":
                    start = _Start(np.where(spread, ROW_WISE, base), forced.on_nodes)
                else:
                    start = _Start(base, forced.on_nodes | spread)
                if (key := start.places.tobytes() + start.on_nodes.tobytes()) not in seen:
                    seen.add(key)
                    yield start


def _growing_sets(costs: Costs, allowed: np.ndarray, always: np.ndarray) -> Iterator[np.ndarray]:
    """Masks of the allowed tables, with more and more of the slowest ones, and then of the largest."""
    optional = np.flatnonzero(allowed & ~always)
    counts = {0}
    if len(optional):
        counts.update(np.geomspace(1, len(optional), _SPREAD_COUNTS).round().astype(int))
    for priority in (_whole_work_s(costs), costs.whole_bytes):
        ranked = optional[np.argsort(-priority[optional], kind="stable")]
        for count in sorted(counts):
            spread = allowed & always
            spread[ranked[:count]] = True
            yield spread
