"""A job trained with stock TorchRec and torch.distributed.checkpoint, on CPU over the default process group."""

from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.optim import KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

from orchestrator.job.schema import Job
from orchestrator.models.build import build_model, model_class
from orchestrator.models.source import model_source


class Batch(NamedTuple):
    dense: Tensor
    ids: KeyedJaggedTensor
    labels: Tensor


class Samples:
    """The job's one Parquet file, in memory. Each id column holds as many row indexes for every sample."""

    def __init__(self, job: Job) -> None:
        self._global_batch = job.train.global_batch
        self._columns = list(job.columns)
        table = pq.read_table(job.data.train, columns=[*self._columns, *job.data.dense, job.data.label[0].name])
        columns = (table[name].combine_chunks() for name in self._columns)
        flat = (column.flatten() if pa.types.is_list(column.type) else column for column in columns)
        self._ids = [column.to_numpy().reshape(len(table), -1) for column in flat]
        self._labels = table[job.data.label[0].name].to_numpy().astype(np.float32)
        dense = np.empty((len(table), len(job.data.dense)), np.float32)
        for index, name in enumerate(job.data.dense):
            dense[:, index] = table[name].to_numpy()
        self._dense = np.sign(dense) * np.log1p(np.abs(dense)) if job.data.dense_transform == "log1p" else dense

    def batch(self, step: int, rank: int, world: int) -> Batch:
        """One rank's share of the global batch that follows `step` finished steps, wrapping round the file."""
        size = self._global_batch
        return self.of((step * size + np.arange(rank * size // world, (rank + 1) * size // world)) % len(self._labels))

    def of(self, rows: np.ndarray) -> Batch:
        values = np.concatenate([column[rows].ravel() for column in self._ids], dtype=np.int64)
        lengths = np.repeat([column.shape[1] for column in self._ids], len(rows)).astype(np.int32)
        ids = KeyedJaggedTensor(self._columns, torch.from_numpy(values), lengths=torch.from_numpy(lengths))
        return Batch(torch.from_numpy(self._dense[rows]), ids, torch.from_numpy(self._labels[rows]))


class Recommender(nn.Module):
    """The job's tables, not yet allocated, and its dense model."""

    def __init__(self, job: Job, fill: bool = True) -> None:
        super().__init__()
        self._columns = list(job.columns)
        configs = [
            EmbeddingBagConfig(
                name=name,
                num_embeddings=table.rows,
                embedding_dim=job.dim_of(name),
                feature_names=list(job.columns_of(name)),
                pooling=PoolingType[table.pooling.upper()],
                init_fn=None if fill else lambda weights: weights,
            )
            for name, table in job.tables.items()
        ]
        self.tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.dense = build_model(job, model_class(job, model_source(job)))

    def forward(self, dense: Tensor, ids: KeyedJaggedTensor) -> Tensor:
        pooled = self.tables(ids).to_dict()
        return self.dense(dense, {column: pooled[column] for column in self._columns})


class Trainer:
    """The sharded model, with fused row-wise Adagrad and a dense Adam. Every rank makes every call."""

    model_type = Recommender
    fuses_adam: bool | None = None

    def __init__(self, job: Job, checkpoint: Path | None = None, fill: bool = True) -> None:
        """Start afresh, or from a checkpoint that any number of workers saved."""
        self.steps = 0
        self._global_batch = job.train.global_batch
        self.model = _shard(job, self.model_type(job, fill=fill and checkpoint is None))
        self._adam = KeyedOptimizerWrapper(
            dict(in_backward_optimizer_filter(self.model.named_parameters())),
            lambda parameters: torch.optim.Adam(parameters, lr=job.optimizer.dense.lr, fused=self.fuses_adam),
        )
        self._background_group: dist.ProcessGroup | None = None
        if checkpoint is not None:
            self._load(checkpoint)

    def step(self, batch: Batch) -> float:
        """Train on this rank's share of a global batch, and return the share's mean loss."""
        self._adam.zero_grad()
        logits = self.model(batch.dense, batch.ids)
        total = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels, reduction="sum")
        # Gradients are averaged over the ranks, whose shares may differ in size.
        (total * dist.get_world_size() / self._global_batch).backward()
        self._adam.step()
        self.steps += 1
        return total.item() / len(batch.labels)

    def losses(self, batches: Iterator[Batch]) -> Iterator[float]:
        """Take one step for each item that is asked for."""
        return map(self.step, batches)

    def state(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "adagrad": self.model.fused_optimizer.state_dict(),
            "adam": self._adam.state_dict(),
            "steps": self.steps,
        }

    def save(self, folder: Path) -> None:
        dcp.save(self.state(), storage_writer=dcp.FileSystemWriter(folder))

    def save_in_background(self, folder: Path) -> Future[Any]:
        """Copy the state, and write it while training goes on. Wait for one such save before the next."""
        if self._background_group is None:
            # The writer's collectives would otherwise interleave with those of the steps.
            self._background_group = dist.new_group(backend="gloo")
        # The writer is named because the default way of copying cannot handle TorchRec's state.
        writer = dcp.FileSystemWriter(folder)
        return dcp.async_save(self.state(), storage_writer=writer, process_group=self._background_group)

    def _load(self, folder: Path) -> None:
        self._adam.init_state()
        state = self.state()
        # The state's tensors are the live ones, so this fills the model and both optimizers in place.
        dcp.load(state, storage_reader=dcp.FileSystemReader(folder))
        self.steps = state["steps"]


def _shard(job: Job, model: Recommender) -> DistributedModelParallel:
    sparse = job.sparse_of(None)
    _apply_optimizer_in_backward(RowWiseAdagrad, model.tables.parameters(), {"lr": sparse.lr, "eps": sparse.eps})
    # Of the other choices on CPU, replicas miss the fused optimizer, and column-wise shards each keep
    # their own Adagrad sums, which changes the update and ties a checkpoint to its plan.
    whole = {
        name: ParameterConstraints(
            sharding_types=["table_wise"], compute_kernels=["fused"], pooling_factors=[table.ids_per_sample or 1.0]
        )
        for name, table in job.tables.items()
    }
    world = dist.get_world_size()
    planner = EmbeddingShardingPlanner(
        topology=Topology(world_size=world, compute_device="cpu"),
        batch_size=max(1, job.train.global_batch // world),
        constraints=whole,
    )
    sharders = [EmbeddingBagCollectionSharder()]
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    return DistributedModelParallel(model, device=torch.device("cpu"), plan=plan, sharders=sharders)
