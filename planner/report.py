"""Build the report of `shardwise plan`, as the JSON that `--json` prints. `render.py` turns it into text or HTML.

A "size" is a number of workers.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from planner import tiers
from planner.cost import Costs, Estimate
from planner.microbatches import BatchSplit, even_sizes
from planner.moves import moves
from planner.reasons import reasons
from planner.search import CurrentPlan, find_plan, fits
from planner.specs import Cluster, TableSpec, Workload

Report = dict[str, Any]
#: For a range with more sizes than this, the report shows only a selection.
_MOST_SIZES = 16
#: The number of steps that the report assumes to be left at a resize.
_STEPS_LEFT = 100_000


def build_report(
    workload: Workload, cluster_of: Callable[[int], Cluster], sizes: range, assumptions: Sequence[str]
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
    return _details(cluster, fitting[-1]) | {
        "hardware": {"name": cluster.hardware.name, "source": cluster.hardware.source},
        "assumptions": list(assumptions),
        "microbatches": _microbatches(workload),
        "smallest_fit": smallest,
        "fastest": min(fitting, key=lambda estimate: estimate.step_s).plan.workers,
        "sizes": [
            _size_summary(workload, cluster_of(count), estimate, previous.get(count), least_workers)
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


def _details(cluster: Cluster, estimate: Estimate) -> Report:
    workload = estimate.workload
    plan = estimate.plan
    slowest = int(estimate.seconds.argmax())
    part = max(estimate.time_parts_s, key=lambda name: estimate.time_parts_s[name][slowest])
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
        "tables": {
            table.name: {
                "sharding": plan.tables[table.name].sharding,
                "exchange": plan.tables[table.name].exchange,
                "shards": [
                    {"rank": rank, "row_start": rows.start, "row_stop": rows.stop}
                    for rank, rows in plan.shards(table.name).items()
                ],
                "rows": table.rows,
                "dim": table.dim,
                "bytes": table.total_bytes,
                "ids_per_sample": table.ids_per_sample,
                "distinct_per_batch": table.distinct_rows(workload.global_batch),
                "measured": table.distinct_per_batch is not None,
                **_storage_details(table, cluster, estimate),
                "why": reason.text,
                "alternative_step_seconds": reason.alternative_step_s,
            }
            for table, reason in zip(workload.tables, reasons(Costs(workload, cluster), estimate), strict=True)
        },
    }


def _storage_details(table: TableSpec, cluster: Cluster, estimate: Estimate) -> Report:
    if table.cached is None:
        return {"storage": "memory"}
    batch = estimate.workload.global_batch
    device = cluster.hardware.device
    return {
        "storage": "disk" if device == "cpu" else "host memory",
        "cache_fraction": table.cached,
        "cache_hit_rate": 1 - tiers.missed_rows(table, batch) / max(batch * table.ids_per_sample, 1),
        "storage_seconds": tiers.spill_s(table, batch, estimate.plan.lead_steps, device),
    }


def _disk_bytes(cluster: Cluster, estimate: Estimate, rank: int) -> int:
    if cluster.hardware.device != "cpu" or not estimate.plan.lead_steps:
        return 0
    held = estimate.plan.held_by(rank)
    spilled = [table for table in estimate.workload.tables if table.cached and table.name in held]
    return sum(len(held[table.name]) * table.row_bytes for table in spilled)


def _size_summary(
    workload: Workload, cluster: Cluster, estimate: Estimate | None, previous: Estimate | None, least_workers: int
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
    row_bytes = {table.name: table.row_bytes for table in workload.tables}
    return sum(move.bytes for move in moves(before.plan, old, after.plan, range(cluster.workers), row_bytes))
