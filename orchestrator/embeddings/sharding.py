"""Turn some of a job's tables and a plan into one of TorchRec's sharded modules.

A new sharding needs a `Placement` in `planner/plan.py`, its costs in `planner/cost.py`, and its TorchRec form in
`torchrec_plan` here. Checkpoints and resizes see only the row ranges that the plan gives each rank.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig
from torchrec.distributed import comm_ops, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs_registry
from torchrec.distributed.types import ShardingEnv

from orchestrator.embeddings import torchrec_private
from orchestrator.embeddings.backends.base import Backend
from orchestrator.embeddings.backends.fused_update import fused_settings, padding_gain
from orchestrator.embeddings.storage.arena import Arena
from orchestrator.job.schema import Job
from orchestrator.job.workload import table_specs
from planner.plan import Plan


class ModuleBuilder:
    def __init__(self, job: Job, plan: Plan, arena: Arena, device: torch.device, backend: Backend) -> None:
        #: TorchRec's name for each table. It gives `.` and `@` a meaning, and users' names may hold them.
        self.aliases = {name: f"t{number}" for number, name in enumerate(job.tables)}
        self._job = job
        self._plan = plan
        self._arena = arena
        self._device = device
        self._backend = backend
        # The loss is a mean over the global batch already. Dividing by the workers would also round differently.
        comm_ops.set_gradient_division(False)

    def pooled(self, features: Mapping[str, list[str]], weighted: bool) -> Any:
        """An `EmbeddingBagCollection` of the tables in `features`, each with the keys of its features."""
        # It always sums: TorchRec's mean treats gradients differently under the two shardings.
        collection = EmbeddingBagCollection(self._configs(EmbeddingBagConfig, features), weighted, torch.device("meta"))
        return self._shard(collection, collection.embedding_bags, EmbeddingBagCollectionSharder)

    def unpooled(self, features: Mapping[str, list[str]]) -> Any:
        """An `EmbeddingCollection`. Its tables must have the same width."""
        collection = EmbeddingCollection(self._configs(EmbeddingConfig, features), torch.device("meta"))
        return self._shard(collection, collection.embeddings, EmbeddingCollectionSharder)

    def _configs(self, config: Any, features: Mapping[str, list[str]]) -> list[Any]:
        return [
            config(
                name=self.aliases[name],
                num_embeddings=self._arena.tables[name].rows,
                embedding_dim=self._arena.tables[name].padded_dim,
                data_type=DataType.FP16 if self._arena.tables[name].half else DataType.FP32,
                feature_names=keys,
                init_fn=lambda _: None,
            )
            for name, keys in features.items()
        ]

    def _shard(self, collection: Any, tables: Mapping[str, Any], sharder_class: Any) -> Any:
        """The kernels work in the arena if the backend's do. Otherwise their own memory is left unfilled."""
        aliases = {name: alias for name, alias in self.aliases.items() if alias in tables}
        for name, alias in aliases.items():
            torchrec_private.set_fused_settings(tables[alias].weight, *self._kernel_settings(name))
        sharder = sharder_class(qcomm_codecs_registry=_codecs(self._job, self._device))
        held = {self.aliases[name]: rows for name, rows in self._plan.held_by(dist.get_rank()).items()}
        with torchrec_private.building(self._arena if self._backend.in_arena else None, held):
            placements = torchrec_plan(collection, self._plan, aliases, self._device.type, sharder)
            return sharder.shard(collection, placements, ShardingEnv.from_process_group(dist.group.WORLD), self._device)

    def _kernel_settings(self, name: str) -> tuple[dict[str, Any], str]:
        """fbgemm's arguments for a table, and a text that is equal for tables that may share a kernel."""
        table, optimizer = self._arena.tables[name], self._job.sparse_of(name)
        settings: dict[str, Any] = {"bounds_check_mode": BoundsCheckMode.NONE}  # ids are checked as batches are built
        group = ""
        if self._backend.fused:
            settings |= fused_settings(optimizer, table)
            group = f"{optimizer!r} {padding_gain(table)}"
        if self._device.type == "cuda" and (cached := self._plan.tables[name].cached):
            settings["cache_load_factor"] = cached
            group += f" {table.padded_dim}"  # a shared cache would be as wide as its widest table
        return settings, group


def torchrec_plan(collection: Any, plan: Plan, aliases: Mapping[str, str], device_type: str, sharder: Any) -> Any:
    placements = {}
    for name, alias in aliases.items():
        placement = plan.tables[name]
        kernel = "fused_uvm_caching" if placement.cached and device_type == "cuda" else "fused"
        if placement.owner is None and plan.workers > 1:
            placements[alias] = sharding_plan.row_wise(compute_kernel=kernel)
        else:
            placements[alias] = sharding_plan.table_wise(placement.owner or 0, compute_kernel=kernel)
    # Ray shows an actor only its own GPU, so every rank's device is cuda:0: a local size of 1.
    return sharding_plan.construct_module_sharding_plan(collection, placements, sharder, 1, plan.workers, device_type)


def _codecs(job: Job, device: torch.device) -> Any:
    kind = CommType(job.precision.exchange)
    # A sample's share of the mean's gradient would underflow fp16.
    scale = job.train.global_batch if kind == CommType.FP16 else None
    # fbgemm's unscaled fp8 ends at 1 and at 2^-17. So it gets a scale for every few values, and gradients avoid it.
    backward, block = (CommType.BF16, _fp8_block(job)) if kind == CommType.FP8 else (kind, None)
    config = QCommsConfig(kind, backward, backward_loss_scale=scale, fp8_quantize_dim=block)
    return get_qcomm_codecs_registry(config, device=device)


def _fp8_block(job: Job) -> int:
    """It must divide the length of every message."""
    return math.gcd(*(table.padded_dim for table in table_specs(job)))
