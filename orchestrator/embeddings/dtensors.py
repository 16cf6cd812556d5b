"""A worker's tables in the form that `torch.distributed.checkpoint` takes."""

from collections.abc import Mapping

import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard

from orchestrator.embeddings.local_shards import LocalShards
from planner.plan import Plan
from planner.specs import TableSpec


def as_dtensors(
    shards: LocalShards, tables: Mapping[str, TableSpec], plan: Plan, device: torch.device
) -> dict[str, DTensor]:
    """Each table's live weights, sharded over all ranks or whole on a mesh of its owner. This is a collective call."""
    shards.flush()
    owners = sorted({placement.owner for placement in plan.tables.values() if placement.owner is not None})
    meshes: dict[int | None, DeviceMesh] = {owner: DeviceMesh(device.type, [owner]) for owner in owners}
    meshes[None] = DeviceMesh(device.type, list(range(plan.workers)))
    state = {}
    for name, table in tables.items():
        if name in shards.held:
            local = shards[name].parts["weight"][:, : table.dim]
        else:
            local = torch.empty(0, table.dim, dtype=getattr(torch, table.parts[0].dtype), device=device)
        owner = plan.tables[name].owner
        layout = Shard(0) if owner is None else Replicate()
        state[f"tables.{name}.weight"] = DTensor.from_local(
            local, meshes[owner], [layout], shape=torch.Size([table.rows, table.dim]), stride=(table.dim, 1)
        )
    return state
