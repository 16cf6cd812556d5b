"""Converts an export for use outside Shardwise: to plain TorchRec modules, or to torch.distributed.checkpoint."""

import functools
import inspect
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from orchestrator.data.batches import Batch
from orchestrator.embeddings.builds import check_builds
from orchestrator.errors import UserError
from orchestrator.job.schema import Job
from orchestrator.serving.export import as_json
from orchestrator.serving.export_folder import DESCRIPTION
from orchestrator.serving.export_reader import ExportReader
from orchestrator.serving.weights import Weights
from planner.plan import Rows

_CHUNK_ROWS = 2**16


def collection_of(job: Job, weights: Mapping[str, Weights]) -> Any:
    """Returns an EmbeddingBagCollection that pools the ids from `features_of` in the same way as the job."""
    if job.sequences:
        raise UserError(
            f"Column {next(iter(job.sequences))} is a sequence (pooling: none), and an EmbeddingBagCollection can only "
            "pool. Use predict, or load the export's table files into a torchrec.EmbeddingCollection."
        )
    check_builds("cpu")
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, PoolingType

    weighted = _needs_weights(job)
    names = _module_names(job)
    configs = []
    for table in job.tables:
        columns = job.columns_of(table)
        # torch's EmbeddingBag takes weights only when it sums, so a weighted collection folds means into the weights.
        is_mean = not weighted and job.columns[columns[0]].pooling == "mean"
        config = EmbeddingBagConfig(
            name=names[table],
            num_embeddings=job.rows_of(table),
            embedding_dim=job.dim_of(table),
            feature_names=list(columns),
            pooling=PoolingType.MEAN if is_mean else PoolingType.SUM,
            init_fn=lambda _: None,
        )
        configs.append(config)
    collection = EmbeddingBagCollection(configs, weighted)
    for table in job.tables:
        target = collection.embedding_bags[names[table]].weight.detach().numpy()
        for rows in Rows(table, 0, len(target)).chunks(_CHUNK_ROWS):
            target[rows.start : rows.stop] = weights[table].rows(rows.numbers)
    return collection


def features_of(job: Job, batch: Batch, position_weights: Mapping[str, np.ndarray]) -> tuple[torch.Tensor, Any]:
    """Returns the dense input and the ids. `position_weights` has the learned factors of each column that has any."""
    check_builds("cpu")
    from torchrec import KeyedJaggedTensor

    weights = torch.from_numpy(_id_weights(job, batch, position_weights)) if _needs_weights(job) else None
    lengths = torch.from_numpy(batch.lengths).flatten().long()  # A model gets its `lengths` in this type.
    ids = KeyedJaggedTensor(list(job.columns), torch.from_numpy(batch.ids), weights, lengths)
    return torch.from_numpy(batch.dense), ids


def _needs_weights(job: Job) -> bool:
    """Tells whether the collection must be weighted.

    A collection has one pooling mode for each table, so anything else that the job asks for becomes a weight per id.
    """
    if any(column.weights or column.position_weights for column in job.columns.values()):
        return True
    poolings = ({job.columns[column].pooling for column in job.columns_of(table)} for table in job.tables)
    return any({"sum", "mean"} <= used for used in poolings)


def _id_weights(job: Job, batch: Batch, position_weights: Mapping[str, np.ndarray]) -> np.ndarray:
    """Returns each id's own weight times its position's weight, divided by the bag's length if the bag is a mean."""
    by_column = []
    given = batch.id_weights
    for (name, column), lengths in zip(job.columns.items(), batch.lengths, strict=True):
        factors = np.ones(lengths.sum(), np.float32)
        if column.weights:
            factors *= given[: len(factors)]
            given = given[len(factors) :]
        if column.position_weights:
            bag_starts = np.cumsum(lengths) - lengths
            positions = np.arange(len(factors)) - np.repeat(bag_starts, lengths)
            factors *= position_weights[name][positions]
        if column.pooling == "mean":
            factors /= np.repeat(lengths, lengths)
        by_column.append(factors)
    return np.concatenate(by_column)


def _module_names(job: Job) -> dict[str, str]:
    """Returns each table's name in a collection. A ModuleDict allows no dot, and no attribute's name like `items`."""
    reserved = set(dir(torch.nn.ModuleDict()))
    names = {table: table for table in job.tables if "." not in table and table not in reserved}
    for table in job.tables:
        if table not in names:
            name = table.replace(".", "_")
            while name in reserved or name in names.values():
                name += "_"
            names[table] = name
    return names


def refuse_inexact_calls(job: Job, dense: torch.nn.Module) -> None:
    """Makes the dense module raise if it is called without something that `predict` gives it.

    Most modules need nothing but their two inputs, and are left as they are.
    """
    parameters = list(inspect.signature(dense.forward).parameters)
    if "lengths" in parameters:
        dense.register_forward_pre_hook(functools.partial(_require_lengths, parameters), with_kwargs=True)
    if job.precision.dense == "bf16":
        dense.register_forward_pre_hook(_require_autocast)


def _require_lengths(parameters: list[str], _: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if "lengths" not in kwargs and "lengths" not in parameters[: len(args)]:
        raise UserError(
            "This model takes the lengths of its bags, which a collection does not pass on. Call it with "
            "lengths={name: bags.lengths() for name, bags in ids.to_dict().items()}."
        )


def _require_autocast(_: torch.nn.Module, args: tuple[Any, ...]) -> None:
    device = args[0].device.type if args else "cpu"
    if not torch.is_autocast_enabled(device):
        raise UserError(
            "This model was trained with precision.dense: bf16, and gives other scores in float32. Call it inside "
            f'torch.autocast("{device}", torch.bfloat16).'
        )


def to_distributed_checkpoint(folder: Path) -> None:
    """Replaces an export's safetensors files, keeping the tensors' names. Tables are memory-mapped, not loaded."""
    import torch.distributed.checkpoint as dcp

    reader = ExportReader(str(folder))
    state = {f"tables.{name}.weight": torch.from_numpy(reader.table_file(name).mapped()) for name in reader.job.tables}
    with warnings.catch_warnings(action="ignore"):  # torch warns that there is no process group.
        dcp.save(state | safetensors.torch.load_file(folder / "dense.safetensors"), checkpoint_id=folder, no_dist=True)
    for file in folder.glob("*.safetensors"):
        file.unlink()
    files = sorted(path.name for path in folder.iterdir() if path.name != DESCRIPTION)
    described = {key: value for key, value in reader.described.items() if key != "checksums"}
    (folder / DESCRIPTION).write_bytes(as_json(described | {"files": files}))
