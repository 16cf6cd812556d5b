"""Find the plan with the shortest step that fits in memory.

The search first decides which tables to spill (`tiers.py`). It then packs the tables greedily from several starting
points and improves the best packings by local search (`packing.py`). Small cases end with a branch and bound
(`exact.py`).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from planner import exact, tiers
from planner.cost import SPLIT, Costs, Estimate
from planner.packing import MoveCosts, Packing
from planner.plan import Plan
from planner.specs import Cluster, Workload

#: The number of greedy packings that go on to the local search.
_PACKINGS_TO_IMPROVE = 2
#: However long the run is, moving all rows must save at least this share of a step to be worth it. Estimates are
#: rough, and the next resize may come soon.
_LEAST_MOVE_COST = 0.05


@dataclass(frozen=True)
class CurrentPlan:
    """The plan that is in use before a resize."""

    plan: Plan
    #: The new rank of each of that plan's ranks, or None for a worker that is leaving.
    new_ranks: Sequence[int | None]
    steps_left: int


def find_plan(workload: Workload, cluster: Cluster, current: CurrentPlan | None = None) -> Estimate | None:
    """The best plan found, with its costs, or None if nothing fits. The same inputs always give the same plan.

    With `current`, the cost of moving rows from that plan counts too.
    """
    workload = with_tiers(workload, cluster)
    if not tiers.disks_suffice(workload, cluster):
        return None
    costs = Costs(workload, cluster)
    move_costs = MoveCosts.zero(costs)
    starts = list(_starting_points(costs))
    if current:
        move_costs = _move_costs(costs, current)
        starts.insert(0, _left_in_place(costs, current))
    packings = [packing for start in starts if (packing := Packing.greedy(costs, move_costs, start))]
    # The first packing is always improved too, because the current placement scores badly until it has been balanced.
    promising = dict.fromkeys([*packings[:1], *sorted(packings, key=Packing.score)[:_PACKINGS_TO_IMPROVE]])
    best = min((packing.improved() for packing in promising), key=Packing.score, default=None)
    owners = exact.improve(costs, move_costs, best)
    return None if owners is None else costs.estimate(owners)


def fits(workload: Workload, cluster: Cluster) -> bool:
    """Whether `find_plan` would find a plan. This is quicker, because any plan will do."""
    workload = with_tiers(workload, cluster)
    return tiers.disks_suffice(workload, cluster) and _fits_memory(workload, cluster)


def with_tiers(workload: Workload, cluster: Cluster) -> Workload:
    """The workload with `cached` set for each table that is to be spilled on this cluster."""
    return tiers.tiered(workload, cluster, lambda tiered: _fits_memory(tiered, cluster))


def _fits_memory(workload: Workload, cluster: Cluster) -> bool:
    costs = Costs(workload, cluster)
    move_costs = MoveCosts.zero(costs)
    if any(Packing.greedy(costs, move_costs, start) for start in _starting_points(costs)):
        return True
    return exact.improve(costs, move_costs, None) is not None


def _move_costs(costs: Costs, current: CurrentPlan) -> MoveCosts:
    """The time to move each table's rows, divided over the remaining steps, which are those that gain from the move."""
    tables = costs.workload.tables
    total_bytes = np.array([table.total_bytes for table in tables], np.float64)
    row_bytes = np.array([table.row_bytes for table in tables])
    rows = np.array([table.rows for table in tables])
    old_owners = costs.owners_of(current.plan)
    old_blocks = -(-rows // current.plan.workers)

    # The bytes that need not move: if a table goes whole to a rank, and if it is split.
    stays_if_whole = np.zeros(costs.split_s.shape)
    stays_if_split = np.zeros(len(tables))
    for old_rank, rank in enumerate(current.new_ranks):
        if rank is None:
            continue
        held = np.flatnonzero((old_owners == old_rank) | (old_owners == SPLIT))
        was_split = old_owners[held] == SPLIT
        starts = np.where(was_split, old_rank * old_blocks[held], 0)
        stops = np.where(was_split, np.minimum(starts + old_blocks[held], rows[held]), rows[held])
        stays_if_whole[held, rank] = (stops - starts) * row_bytes[held]
        stays_if_split[held] += costs.held_bytes(held, starts, stops, rank)

    rates = costs.cluster.hardware.rates
    link_s = rates.network_byte_s if len(set(costs.cluster.nodes)) > 1 else rates.node_byte_s
    balanced_step_s = costs.common_s.mean() + costs.whole_s.mean(axis=1).sum() / costs.workers
    byte_s = max(link_s / max(current.steps_left, 1), _LEAST_MOVE_COST * balanced_step_s / total_bytes.sum())
    return MoveCosts((total_bytes[:, None] - stays_if_whole) * byte_s, (total_bytes - stays_if_split) * byte_s)


def _left_in_place(costs: Costs, current: CurrentPlan) -> np.ndarray:
    """A starting point in which a table keeps its owner if that worker stays and has room. Others are unplaced."""
    old_owners = costs.owners_of(current.plan)
    was_split = old_owners == SPLIT
    too_large = costs.whole_bytes > costs.room_bytes.max()
    split = costs.may_split & (was_split | ~costs.may_stay_whole | too_large)
    new_ranks = np.array([Packing.UNPLACED if rank is None else rank for rank in current.new_ranks])
    owners = np.where(was_split, Packing.UNPLACED, new_ranks[old_owners])
    owners[split] = SPLIT
    room_bytes = costs.room_bytes - costs.split_bytes[split].sum(axis=0)
    for table in np.argsort(-costs.whole_bytes, kind="stable"):
        rank = owners[table]
        if rank < 0:
            continue
        if costs.whole_bytes[table] <= room_bytes[rank]:
            room_bytes[rank] -= costs.whole_bytes[table]
        else:
            owners[table] = Packing.UNPLACED
    return owners


def _starting_points(costs: Costs) -> Iterator[np.ndarray]:
    """Arrays of owners in which some tables are split and the rest are unplaced.

    Each splits the tables that must be split, plus a growing number of either the slowest or the largest others.
    """
    too_large = costs.whole_bytes > costs.room_bytes.max()
    forced = costs.may_split & (~costs.may_stay_whole | too_large)
    optional = np.flatnonzero(costs.may_split & ~forced)
    saved_s = costs.whole_s.mean(axis=1) - costs.split_s.max(axis=1)
    counts = {0}
    if len(optional):
        counts.update(np.geomspace(1, len(optional), 12).round().astype(int))
    seen = set()
    for priority in (saved_s, costs.whole_bytes):
        ranked = optional[np.argsort(-priority[optional], kind="stable")]
        for count in sorted(counts):
            split = forced.copy()
            split[ranked[:count]] = True
            if split.tobytes() not in seen:
                seen.add(split.tobytes())
                yield np.where(split, SPLIT, Packing.UNPLACED)
