"""Build the report of `shardwise plan`, as the JSON that `--json` prints. `render.py` turns it into text or HTML.

A "size" is a number of workers.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from planner import tiers
from planner.cost import Estimate
from planner.microbatches import BatchSplit, even_sizes
from planner.move_cost import CurrentPlan
from planner.moves import PlanChange
from planner.reasons import Reason, reasons
from planner.search import find_plan, fits
from planner.specs import Cluster, TableSpec, Workload
from planner.table_cost import total

Report = dict[str, Any]
#: For a range with more sizes than this, the report shows only a selection.
_MOST_SIZES = 16
#: The number of steps that the report assumes to be left at a resize.
_STEPS_LEFT = 100_000


@dataclass(frozen=True)
class Billing:
    """What is needed to turn a step's time into that of an epoch, and into money. Each may be unknown."""

    samples_per_epoch: int | None = None
    #: The price of one node for an hour, in any currency.
    node_hour_price: float | None = None


def build_report(
    workload: Workload,
    cluster_of: Callable[[int], Cluster],
    sizes: range,
    assumptions: Sequence[str],
    billing: Billing,
) -> Report | None:
    """The details of the plan for the largest size that fits, and a summary of each size. None if no size fits."""
    smallest = next((count for count in sizes if fits(workload, cluster_of(count))), None)
    if smallest is None:
        return None
    estimates = {count: find_plan(workload, cluster_of(count)) for count in _sizes_to_show(sizes, smallest, workload)}
    fitting = [estimate for estimate in estimates.values() if estimate]
    previous = {larger.plan.workers: smaller for smaller, larger in itertools.pairwise(fitting)}
    least_workers = sizes.start if len(sizes) > 1 else 1
    cluster = cluster_of(fitting[-1].plan.workers)
    return _details(workload, cluster, fitting[-1]) | {
        **_epoch(cluster, fitting[-1], billing),
        "samples_per_epoch": billing.samples_per_epoch,
        "hardware": {"name": cluster.hardware.name, "source": cluster.hardware.source},
        "assumptions": list(assumptions),
        "microbatches": _microbatches(workload),
        "smallest_fit": smallest,
        "fastest": min(fitting, key=lambda estimate: estimate.step_s).plan.workers,
        "sizes": [
            _size_summary(workload, cluster_of(count), estimate, previous.get(count), least_workers, billing)
            for count, estimate in estimates.items()
        ],
    }


def _microbatches(workload: Workload) -> Report | None:
    count = workload.microbatches
    return {"count": count, "even_sizes": even_sizes(count)} if count else None


def _sizes_to_show(sizes: range, smallest: int, workload: Workload) -> list[int]:
    """All sizes of a short range. Of a long one: its ends, the sizes around the smallest that fits, and round sizes."""
    if len(sizes) <= _MOST_SIZES:
        return list(sizes)
    round_counts = [factor << power for power in range(20) for factor in (2, 3) if factor << power > smallest]
    round_counts += [count for count in even_sizes(workload.microbatches or 1) if count > smallest]
    return sorted({sizes[0], smallest - 1, smallest, smallest + 1, sizes[-1], *round_counts} & set(sizes))


def _epoch(cluster: Cluster, estimate: Estimate, billing: Billing) -> Report:
    hours = hour_cost = None
    if billing.samples_per_epoch:
        hours = -(-billing.samples_per_epoch // estimate.workload.global_batch) * estimate.step_s / 3600
    if billing.node_hour_price is not None:
        hour_cost = billing.node_hour_price * len(cluster.ranks_by_node)
    epoch_cost = None if hours is None or hour_cost is None else hours * hour_cost
    return {"hours_per_epoch": hours, "cost_per_hour": hour_cost, "cost_per_epoch": epoch_cost}


def _details(workload: Workload, cluster: Cluster, estimate: Estimate) -> Report:
    plan = estimate.plan
    slowest = int(estimate.seconds.argmax())
    part = max(estimate.time_parts_s, key=lambda name: estimate.time_parts_s[name][slowest])
    host_parts = estimate.host_memory_parts_bytes
    planned = defaultdict(list)
    for table, reason in zip(estimate.workload.tables, reasons(cluster, estimate), strict=True):
        planned[table.block.table].append((table, reason))
    return {
        "workers": plan.workers,
        "step_seconds": estimate.step_s,
        "samples_per_second": workload.global_batch / estimate.step_s,
        "memory_bytes": estimate.memory_bytes.tolist(),
        "disk_bytes": [_disk_bytes(cluster, estimate, rank) for rank in range(plan.workers)],
        "memory_limit_bytes": list(cluster.memory_bytes),
        "memory_parts_bytes": {name: sizes.astype(int).tolist() for name, sizes in estimate.memory_parts_bytes.items()},
        "time_parts_seconds": {name: seconds.tolist() for name, seconds in estimate.time_parts_s.items()},
        "bottleneck": {"rank": slowest, "part": part, "share": estimate.time_parts_s[part][slowest] / estimate.step_s},
        "node_of_rank": list(cluster.nodes),
        "host_memory_bytes": total(host_parts).astype(int).tolist() if host_parts else None,
        "host_memory_limit_bytes": cluster.host_memory_bytes if host_parts else None,
        "host_memory_parts_bytes": {name: sizes.astype(int).tolist() for name, sizes in host_parts.items()},
        "tables": {
            table.name: _table_details(table, planned[table.name], cluster, estimate) for table in workload.tables
        },
    }


def _table_details(
    table: TableSpec, planned: Sequence[tuple[TableSpec, Reason]], cluster: Cluster, estimate: Estimate
) -> Report:
    """`planned` has the table as the search took it, which may be as several blocks."""
    plan = estimate.plan
    reason = planned[0][1]
    shards = []
    for block in table.blocks:
        columns = block.block.columns(table.dim)
        of_block = {"column_start": columns.start, "column_stop": columns.stop} if table.column_blocks > 1 else {}
        for shard in plan.shards(block.name):
            rows = {"row_start": shard.rows.start, "row_stop": shard.rows.stop}
            shards += [{"rank": rank} | rows | of_block for rank in shard.ranks]
    return {
        "sharding": plan.sharding_of(table),
        "exchange": plan.tables[table.blocks[0].name].exchange,
        "shards": shards,
        "rows": table.rows,
        "dim": table.dim,
        "column_blocks": table.column_blocks,
        "bytes": table.total_bytes,
        "ids_per_sample": table.ids_per_sample,
        "distinct_per_batch": table.distinct_rows(estimate.workload.global_batch),
        "measured": table.distinct_per_batch is not None,
        **_storage_details([one for one, _ in planned if one.cached is not None], cluster, estimate),
        "why": reason.text,
        "alternative_step_seconds": reason.alternative_step_s,
    }


def _storage_details(spilled: Sequence[TableSpec], cluster: Cluster, estimate: Estimate) -> Report:
    """`spilled` has a table if it is outside memory, or those of its blocks that are."""
    if not spilled:
        return {"storage": "memory"}
    table = spilled[0]
    batch = estimate.workload.global_batch
    device = cluster.hardware.device
    return {
        "storage": "disk" if device == "cpu" else "host memory",
        "cache_fraction": table.cached,
        "cache_hit_rate": 1 - tiers.missed_rows(table, batch) / max(batch * table.ids_per_sample, 1),
        "storage_seconds": len(spilled) * tiers.spill_s(table, batch, estimate.plan.lead_steps, device),
    }


def _disk_bytes(cluster: Cluster, estimate: Estimate, rank: int) -> int:
    if cluster.hardware.device != "cpu" or not estimate.plan.lead_steps:
        return 0
    held = estimate.plan.held_by(rank)
    blocks = (block for table in estimate.workload.tables if table.cached for block in table.blocks)
    return sum(len(held[block.name]) * block.row_bytes for block in blocks if block.name in held)


def _size_summary(
    workload: Workload,
    cluster: Cluster,
    estimate: Estimate | None,
    previous: Estimate | None,
    least_workers: int,
    billing: Billing,
) -> Report:
    """One size's entry in the report. `previous` is the estimate for the next smaller size that is shown and fits."""
    if estimate is None:
        return {"workers": cluster.workers, "fits": False}
    # Nodes with the same number of workers and the same memory are alike, so the loss of only one of them is tried.
    kinds = {
        (cluster.nodes.count(node), size): node for node, size in zip(cluster.nodes, cluster.memory_bytes, strict=True)
    }
    parts = BatchSplit(cluster.workers, workload.microbatches).part_counts()
    after_losses = [cluster.without(node) for node in kinds.values()]
    return {
        "workers": cluster.workers,
        "fits": True,
        "nodes": len(set(cluster.nodes)),
        "step_seconds": estimate.step_s,
        "samples_per_second": workload.global_batch / estimate.step_s,
        **_epoch(cluster, estimate, billing),
        "microbatches_per_worker": [int(parts.min()), int(parts.max())] if workload.microbatches else None,
        "spilled": sorted(estimate.plan.spilled),
        "peak_memory_bytes": int(estimate.memory_bytes.max()),
        "survives_node_loss": all(rest.workers >= least_workers and fits(workload, rest) for rest in after_losses),
        "bytes_moved": None if previous is None else bytes_to_grow(workload, previous, cluster),
    }


def bytes_to_grow(workload: Workload, before: Estimate, cluster: Cluster) -> int:
    """The bytes that move between workers when a run grows from the plan of `before` to `cluster`."""
    old = range(before.plan.workers)
    after = find_plan(workload, cluster, CurrentPlan(before.plan, old, _STEPS_LEFT))
    assert after is not None
    row_bytes = {block.name: block.row_bytes for table in workload.tables for block in table.blocks}
    return int(PlanChange(before.plan, old, after.plan, range(cluster.workers), row_bytes).received_bytes().sum())
