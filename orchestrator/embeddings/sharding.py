"""Turn a job and a plan into TorchRec's sharded module."""

import math
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed import sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs_registry
from torchrec.distributed.types import ShardingEnv

from orchestrator.embeddings import torchrec_private
from orchestrator.embeddings.backends.base import Backend
from orchestrator.embeddings.backends.fused_update import fused_settings, padding_gain
from orchestrator.embeddings.features import feature_keys
from orchestrator.embeddings.storage.arena import Arena
from orchestrator.job.schema import Job
from orchestrator.job.workload import table_specs
from planner.plan import Plan


def aliases(job: Job) -> dict[str, str]:
    """TorchRec's name for each table. It gives `.` and `@` a meaning, and users' names may hold them."""
    return {name: f"t{number}" for number, name in enumerate(job.tables)}


def build_module(job: Job, plan: Plan, arena: Arena, device: torch.device, backend: Backend) -> Any:
    """This rank's module. Its kernels work in the arena if the backend's do, and else their own memory is unfilled."""
    fused = backend.fused
    names, keys = aliases(job), feature_keys(job)
    configs = [
        # Always by sum: TorchRec's mean treats gradients differently under the two shardings.
        EmbeddingBagConfig(
            name=names[name],
            num_embeddings=table.rows,
            embedding_dim=table.padded_dim,
            data_type=DataType.FP16 if table.half else DataType.FP32,
            feature_names=[key for column in job.columns_of(name) for key in keys[column]],
            init_fn=lambda _: None,
        )
        for name, table in arena.tables.items()
    ]
    weighted = any(column.weights for column in job.columns.values())
    collection = EmbeddingBagCollection(configs, weighted, torch.device("meta"))
    for name, table in arena.tables.items():
        optimizer = job.sparse_of(name)
        settings: dict[str, Any] = {"bounds_check_mode": BoundsCheckMode.NONE}  # ids are checked as batches are built
        settings |= fused_settings(optimizer, table) if fused else {}
        group = f"{optimizer!r} {padding_gain(table)}" if fused else ""
        if device.type == "cuda" and (cached := plan.tables[name].cached):
            settings |= {"cache_load_factor": cached}
            group += f" {table.padded_dim}"  # a shared cache would be as wide as its widest table
        torchrec_private.set_fused_settings(collection.embedding_bags[names[name]].weight, settings, group)
    sharder = EmbeddingBagCollectionSharder(qcomm_codecs_registry=_codecs(job, plan, device))
    held = {names[name]: rows for name, rows in plan.held_by(dist.get_rank()).items()}
    with torchrec_private.building(arena if backend.in_arena else None, held):
        placements = torchrec_plan(collection, plan, names, device.type)
        return sharder.shard(collection, placements, ShardingEnv.from_process_group(dist.group.WORLD), device)


def torchrec_plan(collection: Any, plan: Plan, names: dict[str, str], device_type: str) -> Any:
    placements = {}
    for name, at in plan.tables.items():
        kernel = "fused_uvm_caching" if at.cached and device_type == "cuda" else "fused"
        placements[names[name]] = (
            sharding_plan.row_wise(compute_kernel=kernel)
            if at.owner is None and plan.workers > 1
            else sharding_plan.table_wise(at.owner or 0, compute_kernel=kernel)
        )
    # Ray shows an actor only its own GPU, so every rank's device is cuda:0: a local size of 1.
    return sharding_plan.construct_module_sharding_plan(
        collection, placements, EmbeddingBagCollectionSharder(), 1, plan.workers, device_type
    )


def _codecs(job: Job, plan: Plan, device: torch.device) -> Any:
    kind = CommType(job.precision.exchange)
    # A sample's share of the mean's gradient would underflow fp16.
    scale = job.train.global_batch / plan.workers if kind == CommType.FP16 else None
    # fbgemm's unscaled fp8 ends at 1 and at 2^-17. So it gets a scale for every few values, and gradients avoid it.
    backward, block = (CommType.BF16, _fp8_block(job)) if kind == CommType.FP8 else (kind, None)
    config = QCommsConfig(kind, backward, backward_loss_scale=scale, fp8_quantize_dim=block)
    return get_qcomm_codecs_registry(config, device=device)


def _fp8_block(job: Job) -> int:
    """It must divide the length of every message."""
    return math.gcd(*(table.padded_dim for table in table_specs(job)))
