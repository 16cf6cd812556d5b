"""Explain each table's sharding, by estimating the step's time if that table alone had the best other sharding."""

from dataclasses import dataclass, replace

import numpy as np

from planner import places
from planner.cost import Costs, Estimate
from planner.exchanges import must_stay_whole
from planner.move_cost import MoveCosts
from planner.packing import Packing
from planner.plan import Placement, can_split
from planner.specs import SPLIT_BY_ROWS, Cluster, TableSpec
from planner.units import counted, show_seconds


@dataclass(frozen=True)
class Reason:
    text: str
    #: The step's time with the best other sharding. It is None when no other is possible or fits.
    alternative_step_s: float | None


def in_words(sharding: str) -> str:
    return sharding.replace("_", "-")


def departure(table: TableSpec, placement: Placement, workers: int) -> str | None:
    """Say why a table does not have the sharding or the exchange that the job asks for. None if it has them."""
    if table.pin in SPLIT_BY_ROWS and placement.sharding != table.pin:
        among = f"one of {workers} workers" if table.pin == "row_wise" else "one of a node's workers"
        rows = counted(table.rows, "row")
        return (
            f"stays whole, although pinned {in_words(table.pin)}: "
            f"dividing {rows} into equal blocks would leave {among} with none"
        )
    if table.exchange == "pooled" and placement.exchange != "pooled":
        return "uses the rows exchange, although pinned pooled: pooling within a node needs nodes of equal size"
    return None


def reasons(cluster: Cluster, estimate: Estimate) -> list[Reason]:
    """The reason for each table's sharding, in the order of the estimate's workload."""
    workload = estimate.workload
    unpinned = replace(workload, tables=tuple(replace(table, pin=None) for table in workload.tables))
    costs = Costs(unpinned, cluster)
    chosen = costs.places_of(estimate.plan)
    packing = Packing(costs, MoveCosts(costs, None), chosen)
    shardings = [places.sharding_of(place) for place in chosen.tolist()]
    users = {sharding: shardings.count(sharding) for sharding in set(shardings)}

    def best_alternative(table: int) -> tuple[float, str]:
        """The step's time with another sharding, and that sharding. The time is infinite if none fits."""
        own = shardings[table]
        own_s, own_bytes = costs.added(table, chosen[table])
        fits = packing.room_bytes + own_bytes >= costs.whole_bytes[table]
        best_rank = int(np.where(fits, packing.seconds - own_s + costs.whole_s[table], np.inf).argmin())
        found = [(np.inf, "table_wise" if own != "table_wise" else "row_wise")]
        for place in (best_rank, *packing.spread_candidates(table)):
            other = places.sharding_of(place)
            in_use = len(users) - (users[own] == 1) + (other not in users)
            if other != own and (peak_s := packing.peak_s(table, place)) < np.inf:
                found.append((peak_s + costs.sharding_s * in_use, other))
        return min(found)

    def reason(number: int, table: TableSpec) -> Reason:
        if costs.workers == 1:
            return Reason("there is only one worker", None)
        if note := departure(table, estimate.plan.tables[table.blocks[0].name], costs.workers):
            return Reason(note, None)
        if must_stay_whole(table, workload):
            return Reason("stays whole: with microbatches, exchange: pooled cannot be row-wise", None)
        other_s, other = best_alternative(number)
        if other_s == np.inf:
            text = f"if {in_words(other)}, it would not fit beside the other tables"
            if not can_split(table.rows, costs.workers):
                text = f"has too few rows to be divided among {costs.workers} workers"
        else:
            other_s = max(other_s, costs.host_s)
            change = other_s / estimate.step_s - 1
            text = f"if {in_words(other)}, a step would take {show_seconds(other_s)} ({change:+.0%})"
            if abs(change) < 0.005:
                text = f"{in_words(other)} would be no faster"
        if costs.whole_bytes[number] > costs.room_bytes.max():
            text = "too large for one worker"
        return Reason(f"pinned; {text}" if table.pin else text, None if other_s == np.inf else other_s)

    return [reason(number, table) for number, table in enumerate(workload.tables)]
