"""Builds a user's model once, to see whether it is a TorchRec model and which tables it has."""

import functools
import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from orchestrator.errors import ModelError, UserError
from orchestrator.job.model_code import ModelCode
from orchestrator.job.sections import Model
from orchestrator.job.torchrec_tables import FoundModel, FoundTable
from orchestrator.models.build import accepts, build_torchrec_model, offered_arguments, users_factory
from orchestrator.models.torch_private import has_fused_optimizer

if TYPE_CHECKING:
    from orchestrator.models.torchrec_collections import ModelTable

#: A config's other settings, none of which has an effect here.
_UNUSED_SETTINGS = ("num_embeddings_post_pruning", "use_virtual_table", "total_num_buckets", "input_dim")


def inspect_model(settings: Model, code: ModelCode | None) -> FoundModel | None:
    """Returns None for a model that is given its embeddings."""
    factory = users_factory(settings.use, code)
    keywords = dict.fromkeys(offered_arguments(factory)) | settings.args
    may_take_embeddings = not settings.torchrec and accepts(factory, 0, {}, **keywords)
    if not settings.torchrec and "embedding_dims" in inspect.signature(factory).parameters:
        return None
    # A class may have other names for `dense_features` and `embedding_dims`.
    may_take_embeddings &= isinstance(factory, type)
    if may_take_embeddings and not accepts(factory, **settings.args):
        return None
    try:
        model = build_torchrec_model(settings, factory)
    except ModelError:
        if may_take_embeddings:
            return None
        raise
    from orchestrator.models.torchrec_collections import tables_of

    tables = tables_of(model)
    if not tables and may_take_embeddings:
        return None
    _check(settings, model, tables)
    notices = tuple(notice for table in tables for notice in _notices(model, table))
    return FoundModel({one.name: _found(model, one) for one in tables}, notices)


def _check(settings: Model, model: nn.Module, tables: "list[ModelTable]") -> None:
    if not tables:
        raise UserError(
            f"model.use: {settings.use} has no EmbeddingBagCollection or EmbeddingCollection, and does not take "
            "embedding_dims. Give it one or the other."
        )
    for path, module in model.named_modules():
        if "ManagedCollision" in type(module).__name__:
            raise UserError(
                f"model.use: {path} manages collisions, which Shardwise does before the model runs. Use its plain "
                "collection instead, and give its tables ids: exact and evict: true."
            )


def _found(model: nn.Module, table: "ModelTable") -> FoundTable:
    from torchrec import EmbeddingBagCollection
    from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

    config = table.config
    is_pooled = isinstance(table.collection, EmbeddingBagCollection)
    processed = [
        module
        for module in model.modules()
        if isinstance(module, FeatureProcessedEmbeddingBagCollection) and module.split()[1] is table.collection
    ]
    settings = {
        "rows": config.num_embeddings,
        "dim": config.embedding_dim,
        "pooling": config.pooling.value.lower() if is_pooled and not processed else "none",
        "init_range": _uniform_range(config) or [config.get_weight_init_min(), config.get_weight_init_max()],
    }
    if config.data_type.value == "FP16":
        settings["precision"] = "fp16"
    if not model.get_submodule(table.path).weight.requires_grad:
        settings["optimizer"] = {"type": "none"}
    return FoundTable(
        weight_name=f"{table.path}.weight",
        settings=settings,
        columns=table.columns,
        is_weighted=is_pooled and table.collection.is_weighted(),  # type: ignore[operator]
        has_processor=bool(processed),
        max_lengths=_position_counts(processed[0]) if processed else {},
    )


def _position_counts(processed: nn.Module) -> dict[str, int]:
    """The number of positions for which TorchRec's own processors have weights, by feature."""
    counts: dict[str, int] = {}
    for path, module in processed.named_modules():
        counts |= getattr(module, "max_feature_lengths", {})
        if isinstance(weights := getattr(module, "position_weight", None), torch.Tensor):
            counts[path.rpartition(".")[2]] = len(weights)
    return counts


def _uniform_range(config: Any) -> list[float] | None:
    draw = config.init_fn
    if isinstance(draw, functools.partial) and draw.func is nn.init.uniform_ and draw.keywords.keys() == {"a", "b"}:
        return [draw.keywords["a"], draw.keywords["b"]]
    return None


def _notices(model: nn.Module, table: "ModelTable") -> Iterator[str]:
    config = table.config
    key = f"tables.{table.name}"
    if _uniform_range(config) is None:
        yield f"table {table.name}'s init_fn is not run. Its weights start uniform, within {key}.init_range."
    if config.data_type.value not in ("FP32", "FP16"):
        yield f"table {table.name} is trained in the precision of {key}.precision, and not as {config.data_type.value}."
    if has_fused_optimizer(model.get_submodule(table.path).weight):  # type: ignore[arg-type]
        yield f"apply_optimizer_in_backward has no effect on table {table.name}. Set optimizer.sparse instead."
    for name in _UNUSED_SETTINGS:
        if getattr(config, name):
            yield f"table {table.name}'s {name} has no effect."
