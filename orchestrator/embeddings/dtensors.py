"""A worker's tables in the form that `torch.distributed.checkpoint` takes."""

from collections.abc import Mapping

import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard

from orchestrator.embeddings.local_shards import LocalShards
from planner.plan import Plan
from planner.specs import SPLIT_BY_ROWS, TableSpec


def as_dtensors(
    shards: LocalShards, tables: Mapping[str, TableSpec], plan: Plan, device: torch.device
) -> dict[str, DTensor]:
    """The live weights of each table or column block, on a mesh of its own ranks. This is a collective call."""
    shards.flush()
    holders = dict.fromkeys(placement.ranks for placement in plan.tables.values())
    meshes = {ranks: DeviceMesh(device.type, list(ranks)) for ranks in holders}
    state = {}
    for name, table in tables.items():
        if name in shards.held:
            local = shards[name].parts["weight"][:, : table.dim]
        else:
            local = torch.empty(0, table.dim, dtype=getattr(torch, table.parts[0].dtype), device=device)
        placement = plan.tables[name]
        layout = Shard(0) if placement.sharding in SPLIT_BY_ROWS else Replicate()
        state[f"tables.{name}.weight"] = DTensor.from_local(
            local, meshes[placement.ranks], [layout], shape=torch.Size([table.rows, table.dim]), stride=(table.dim, 1)
        )
    return state
