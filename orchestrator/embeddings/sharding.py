"""Turn some of a job's tables and a plan into one of TorchRec's sharded modules.

A column block is a table of its own here. `planner/plan.py` lists the steps to add a sharding.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig
from torchrec.distributed import comm_ops, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs_registry
from torchrec.distributed.types import CommOp, QuantizedCommCodecs, ShardingEnv, ShardMetadata

from orchestrator.embeddings import torchrec_private
from orchestrator.embeddings.backends.base import Backend
from orchestrator.embeddings.backends.cuda import is_behind_cache
from orchestrator.embeddings.backends.fused_update import fused_settings, padding_gain
from orchestrator.embeddings.id_all_to_all import IdAllToAll
from orchestrator.embeddings.storage.arena import Arena
from orchestrator.embeddings.torchrec_private import NodeGroups
from orchestrator.job.schema import Job
from orchestrator.job.workload import block_specs
from planner.plan import Placement, Plan
from planner.specs import SPLIT_BY_ROWS, TableSpec


@dataclass(frozen=True)
class TorchRecTable:
    """A table as TorchRec sees it."""

    #: TorchRec's name for it. It gives `.` and `@` a meaning, and users' names may hold them.
    alias: str
    spec: TableSpec
    placement: Placement


class ModuleBuilder:
    def __init__(
        self,
        job: Job,
        plan: Plan,
        arena: Arena,
        device: torch.device,
        backend: Backend,
        node_groups: NodeGroups | None,
        group: Any = None,
    ) -> None:
        #: The process group of the exchanges.
        self.group = group or dist.group.WORLD
        self.host_reads = backend.host_reads
        #: For each table, what TorchRec gets in its place.
        self.tables = {
            name: _for_torchrec(f"t{number}", table, plan.tables[name], plan.workers)
            for number, (name, table) in enumerate(arena.tables.items())
        }
        #: The table behind each alias.
        self.names = {table.alias: name for name, own in self.tables.items() for table in own}
        held = plan.held_by(dist.get_rank())
        self._held = {alias: held[name] for alias, name in self.names.items() if name in held}
        self._job = job
        self._plan = plan
        self._arena = arena
        self._device = device
        self._backend = backend
        self._node_groups = node_groups
        self._codecs = _codecs(job, device)
        # The loss is a mean over the global batch already. Dividing by the workers would also round differently.
        comm_ops.set_gradient_division(False)

    @property
    def rows_codecs(self) -> Any:
        """How the rows exchange encodes what it sends."""
        return self._codecs[CommOp.SEQUENCE_EMBEDDINGS_ALL_TO_ALL.name] if self._codecs else QuantizedCommCodecs()

    def pooled(self, features: Mapping[str, str], weighted: bool) -> Any:
        """An `EmbeddingBagCollection`. `features` has the table of each key, in the order of a batch's keys."""
        keys = defaultdict(list)
        for key, name in features.items():
            keys[name].append(key)
        tables = [table for name in keys for table in self.tables[name]]
        configs = [_config(EmbeddingBagConfig, table, keys[table.spec.name]) for table in tables]
        # It always sums: TorchRec's mean treats gradients differently under different shardings.
        collection = EmbeddingBagCollection(configs, weighted, torch.device("meta"))
        return self._shard(collection, collection.embedding_bags, tables, EmbeddingBagCollectionSharder, list(features))

    def unpooled(self, tables: Sequence[TorchRecTable]) -> Any:
        """An `EmbeddingCollection`, in which each table has one feature. The tables must have the same width."""
        configs = [_config(EmbeddingConfig, table, [table.alias]) for table in tables]
        collection = EmbeddingCollection(configs, torch.device("meta"))
        return self._shard(
            collection, collection.embeddings, tables, EmbeddingCollectionSharder, [table.alias for table in tables]
        )

    def local_kernel(self, tables: Sequence[TorchRecTable]) -> Any:
        """One fbgemm kernel that looks up single rows of whole tables. They must have the same `kernel_group`."""
        place = EmbeddingLocation.DEVICE, ComputeDevice.CUDA
        if self._device.type == "cpu":
            place = EmbeddingLocation.HOST, ComputeDevice.CPU
        first = tables[0].spec
        with self._building():
            return torchrec_private.Kernel(
                embedding_specs=[(table.spec.rows, table.spec.padded_dim, *place) for table in tables],
                table_names=[table.alias for table in tables],
                pooling_mode=PoolingMode.NONE,
                weights_precision=SparseType.FP16 if first.half else SparseType.FP32,
                device=self._device,
                **self._kernel_settings(first),
            )

    def kernel_group(self, table: TableSpec) -> str:
        """A text that is equal for tables of one precision that may share a kernel."""
        group = f"{self._job.sparse_of(table.block.table)!r} {padding_gain(table)}" if self._backend.fused else ""
        if self._is_cached(table):
            group += f" {table.padded_dim}"  # a shared cache would be as wide as its widest table
        return group

    def _shard(
        self, collection: Any, modules: Any, tables: Sequence[TorchRecTable], sharder_class: Any, keys: list[str]
    ) -> Any:
        for table in tables:
            settings = self._kernel_settings(table.spec)
            torchrec_private.set_fused_settings(modules[table.alias].weight, settings, self.kernel_group(table.spec))
        sharder = sharder_class(qcomm_codecs_registry=self._codecs)
        with self._building():
            placements = torchrec_plan(collection, tables, self._plan.workers, self._device.type, sharder)
            sharded = sharder.shard(collection, placements, ShardingEnv.from_process_group(self.group), self._device)
        torchrec_private.replace_id_all_to_all(sharded, keys, partial(IdAllToAll, self.host_reads))
        return sharded

    def _building(self) -> Any:
        """The kernels work in the arena if the backend's do. Otherwise their own memory is left unfilled."""
        return torchrec_private.building(self._arena if self._backend.in_arena else None, self._held, self._node_groups)

    def _kernel_settings(self, table: TableSpec) -> dict[str, Any]:
        """fbgemm's arguments for a table."""
        settings: dict[str, Any] = {"bounds_check_mode": BoundsCheckMode.NONE}  # ids are checked as batches are built
        if self._backend.fused:
            settings |= fused_settings(self._job.sparse_of(table.block.table), table)
        if self._is_cached(table):
            settings["cache_load_factor"] = self._plan.tables[table.name].cached
        return settings

    def _is_cached(self, table: TableSpec) -> bool:
        return self._device.type == "cuda" and is_behind_cache(table, self._plan.tables[table.name])


def _for_torchrec(alias: str, table: TableSpec, placement: Placement, workers: int) -> list[TorchRecTable]:
    """TorchRec's `EmbeddingCollection` cannot split a table over one node, so there each shard is a whole table."""
    if placement.exchange == "pooled" or len(placement.ranks) in (1, workers):
        return [TorchRecTable(alias, table, placement)]
    return [
        TorchRecTable(
            f"{alias}s{shard.primary}",
            table,
            replace(placement, rows=len(shard.rows), sharding="table_wise", ranks=shard.ranks),
        )
        for shard in placement.shards(table.name)
    ]


def _config(config_class: Any, table: TorchRecTable, keys: list[str]) -> Any:
    return config_class(
        name=table.alias,
        num_embeddings=table.placement.rows,
        embedding_dim=table.spec.padded_dim,
        data_type=DataType.FP16 if table.spec.half else DataType.FP32,
        feature_names=keys,
        init_fn=lambda _: None,
    )


def torchrec_plan(
    collection: Any, tables: Sequence[TorchRecTable], workers: int, device_type: str, sharder: Any
) -> Any:
    """Column blocks arrive here as tables of their own, and replicated tables do not go through TorchRec's plan."""
    placements = {}
    for table in tables:
        ranks = table.placement.ranks
        if table.placement.sharding not in ("table_wise", *SPLIT_BY_ROWS):
            raise NotImplementedError(f"{table.placement.sharding} has no translation for TorchRec")
        kernel = "fused"
        if table.placement.cached and device_type == "cuda":
            kernel = "fused_uvm_caching" if is_behind_cache(table.spec, table.placement) else "fused_uvm"
        if len(ranks) == 1:
            placements[table.alias] = sharding_plan.table_wise(ranks.start, compute_kernel=kernel)
        elif len(ranks) == workers:
            placements[table.alias] = sharding_plan.row_wise(compute_kernel=kernel)
        else:
            placements[table.alias] = _within_node(ranks, kernel)
    # Ray shows an actor only its own GPU, so every rank's device is cuda:0: a local size of 1.
    return sharding_plan.construct_module_sharding_plan(collection, placements, sharder, 1, workers, device_type)


def _within_node(ranks: range, kernel: str) -> Callable[..., Any]:
    """TorchRec's `table_row_wise`, but with the fused kernel and with each rank on its own first device."""

    def place(parameter: Any, _: int, workers: int, device_type: str, sharder: Any) -> Any:
        on_node = sharding_plan.table_row_wise(ranks.start // len(ranks))
        placed = on_node(parameter, len(ranks), workers, device_type, sharder)
        placed.compute_kernel = kernel
        placed.sharding_spec.shards = [
            ShardMetadata(shard.shard_offsets, shard.shard_sizes, sharding_plan.placement(device_type, rank, 1))
            for rank, shard in zip(ranks, placed.sharding_spec.shards, strict=True)
        ]
        return placed

    return place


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
    return math.gcd(*(table.padded_dim for table in block_specs(job)))
