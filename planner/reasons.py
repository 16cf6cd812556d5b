"""Explain each table's sharding, by estimating the step's time if that table alone had the other sharding."""

from dataclasses import dataclass

import numpy as np

from planner.cost import SPLIT, Costs, Estimate
from planner.exchanges import must_stay_whole
from planner.plan import can_split
from planner.specs import TableSpec
from planner.units import counted, show_seconds


@dataclass(frozen=True)
class Reason:
    text: str
    #: The step's time with the other sharding. It is None when the other sharding is impossible or does not fit.
    alternative_step_s: float | None


def kept_whole(table: TableSpec, workers: int) -> str | None:
    """Say why a table has too few rows to be sharded row-wise, or return None if it has enough."""
    if can_split(table.rows, workers):
        return None
    pinned = ", although pinned row-wise" if table.pin == "row_wise" else ""
    rows = counted(table.rows, "row")
    return f"stays whole{pinned}: dividing {rows} into equal blocks would leave one of {workers} workers with none"


def reasons(costs: Costs, estimate: Estimate) -> list[Reason]:
    """The reason for each table's sharding, in the order of the workload's tables."""
    owners = costs.owners_of(estimate.plan)
    room_bytes = np.array(costs.cluster.memory_bytes) - estimate.memory_bytes
    split_count = int((owners == SPLIT).sum())
    seconds = estimate.seconds - costs.shardings_s(owners)

    def step_s_with_other_sharding(table: int, owner: int) -> float | None:
        if owner == SPLIT:
            # The table would go whole to the best rank that has room for it.
            without_s = seconds - costs.split_s[table]
            fits = room_bytes + costs.split_bytes[table] >= costs.whole_bytes[table]
            step_s = max(np.where(fits, without_s + costs.whole_s[table], np.inf).min(), without_s.max())
            new_split_count = split_count - 1
        else:
            is_owner = np.arange(costs.workers) == owner
            without_s = seconds - np.where(is_owner, costs.whole_s[table], 0)
            fits = room_bytes + np.where(is_owner, costs.whole_bytes[table], 0) >= costs.split_bytes[table]
            step_s = np.where(fits, without_s + costs.split_s[table], np.inf).max()
            new_split_count = split_count + 1
        types_in_use = 2 if 0 < new_split_count < len(owners) else 1
        return float(step_s + costs.sharding_s * types_in_use) if step_s < np.inf else None

    def reason(number: int, table: TableSpec) -> Reason:
        if costs.workers == 1:
            return Reason("there is only one worker", None)
        if note := kept_whole(table, costs.workers):
            return Reason(note, None)
        if must_stay_whole(table, costs.workload):
            return Reason("stays whole: with microbatches, exchange: pooled cannot be row-wise", None)
        other_s = step_s_with_other_sharding(number, owners[number])
        other = "table-wise" if owners[number] == SPLIT else "row-wise"
        if other_s is None:
            too_large = costs.whole_bytes[number] > costs.room_bytes.max()
            text = "too large for one worker" if too_large else f"if {other}, it would not fit beside the other tables"
        elif abs(change := other_s / estimate.step_s - 1) < 0.005:
            text = f"{other} would be no faster"
        else:
            text = f"if {other}, a step would take {show_seconds(other_s)} ({change:+.0%})"
        return Reason(f"pinned; {text}" if table.pin else text, other_s)

    return [reason(number, table) for number, table in enumerate(costs.workload.tables)]
