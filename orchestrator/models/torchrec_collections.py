"""Builds a TorchRec model without its tables' weights, and has its collections return the sharded lookups.

Each collection stays what it is, and runs its own `forward`, with any feature processors around it. Only its
`nn.EmbeddingBag`s and `nn.Embedding`s are replaced, by modules that hand on what has been looked up beforehand.
"""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection

from orchestrator.errors import UserError
from orchestrator.job.schema import Job
from orchestrator.library_logs import silence_fx_advice
from orchestrator.models.torch_private import keep_on_its_device

silence_fx_advice()


@dataclass(frozen=True)
class ModelTable:
    """One table of one of the model's collections."""

    #: The name that the job has for it.
    name: str
    #: The name of its module in the model.
    path: str
    config: Any
    collection: nn.Module
    #: The job's name for each of its features, and the feature's own name.
    columns: dict[str, str]


class LookedUp(nn.Module):
    """Stands in for one table's `nn.EmbeddingBag` or `nn.Embedding`. Its collection calls it for each feature."""

    def __init__(self, table: str, columns: Mapping[str, str], pools_rows: bool) -> None:
        """With `pools_rows`, it gets a row for each id, and sums them with the weights of a feature processor."""
        super().__init__()
        self.table = table
        self.columns = dict(columns)
        self._pools_rows = pools_rows
        self._embeddings: Mapping[str, Tensor] = {}
        self._inputs: Mapping[str, tuple[Tensor, Tensor | None]] = {}
        self._calls = 0

    @contextmanager
    def returning(
        self, embeddings: Mapping[str, Tensor], inputs: Mapping[str, tuple[Tensor, Tensor | None]]
    ) -> Iterator[None]:
        """`embeddings` are by column. `inputs` has the ids and the weights that the model is given, by feature."""
        self._embeddings = embeddings
        self._inputs = inputs
        self._is_checked = self._calls < len(self.columns)
        self._calls -= self._calls % len(self.columns)  # a call may have ended in an error
        try:
            yield
        finally:
            self._embeddings = {}
            self._inputs = {}

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if not self._embeddings:
            raise UserError(
                f"Table {self.table} has no weights in this module. Use predict, or load the export's state_dict() "
                "into a new instance of the model."
            )
        column, feature = list(self.columns.items())[self._calls % len(self.columns)]
        self._calls += 1
        if not torch.compiler.is_exporting():
            self._refuse_changes(feature, input, per_sample_weights)
        embeddings = self._embeddings[column]
        if not self._pools_rows:
            return embeddings
        assert offsets is not None and per_sample_weights is not None
        weighted = embeddings * per_sample_weights[:, None]
        return torch.segment_reduce(weighted, "sum", offsets=offsets.long(), unsafe=True)

    def _refuse_changes(self, feature: str, ids: Tensor, weights: Tensor | None) -> None:
        """On a GPU, comparing values would make each step wait, so that is done only in the first."""
        given_ids, given_weights = self._inputs[feature]
        pairs = [(ids, given_ids)]
        if weights is not None and given_weights is not None and not self._pools_rows:
            pairs.append((weights, given_weights))
        compares_values = ids.is_cpu or self._is_checked
        for found, given in pairs:
            if found.requires_grad or found.shape != given.shape or (compares_values and not found.equal(given)):
                raise UserError(
                    f"The model changes the ids or the weights of {feature} before it looks them up, but the lookup "
                    "comes before the model runs. Change them in the data, or through the table's ids and max_length. "
                    "For learned weights, use a FeatureProcessedEmbeddingBagCollection."
                )


@contextmanager
def collections_on_meta() -> Iterator[None]:
    """Inside the block, a new collection's tables have no memory, whichever device it is given or moved to."""

    def on_meta(initialize: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(initialize)
        def initialize_on_meta(*arguments: Any, **keywords: Any) -> None:
            bound = inspect.signature(initialize).bind(*arguments, **keywords)
            bound.arguments["device"] = torch.device("meta")
            initialize(*bound.args, **bound.kwargs)
            for module in _modules_of(arguments[0]).values():
                keep_on_its_device(module)

        return initialize_on_meta

    with ExitStack() as patches:
        for kind in (EmbeddingBagCollection, EmbeddingCollection):
            patches.enter_context(mock.patch.object(kind, "__init__", on_meta(kind.__init__)))
        yield


def tables_of(model: nn.Module) -> list[ModelTable]:
    """A table whose name recurs is called by its path. A feature that recurs is called `feature@table` from then on."""
    paths = {module: path for path, module in model.named_modules()}
    found = [
        (collection, config, paths[_modules_of(collection)[config.name]])
        for collection in paths
        if isinstance(collection, EmbeddingBagCollection | EmbeddingCollection)
        for config in _configs_of(collection)
    ]
    counts = Counter(config.name for _, config, _ in found)
    features: set[str] = set()
    tables = []
    for collection, config, path in found:
        name = config.name if counts[config.name] == 1 else path
        columns = {f"{one}@{name}" if one in features else one: one for one in config.feature_names}
        features.update(config.feature_names)
        tables.append(ModelTable(name, path, config, collection, columns))
    return tables


def replace_tables(model: nn.Module, job: Job) -> None:
    """Put a `LookedUp` in the place of each table, and give memory to the rest of the model."""
    tables = tables_of(model)
    found = {one.name: (one.config.num_embeddings, one.config.embedding_dim, tuple(one.columns)) for one in tables}
    if found != {name: (table.rows, job.dim_of(name), job.columns_of(name)) for name, table in job.tables.items()}:
        raise UserError("The model has other tables here than when the job was read. Build the same ones every time.")
    for table in tables:
        pools_rows = isinstance(table.collection, EmbeddingBagCollection) and job.tables[table.name].pooling == "none"
        _modules_of(table.collection)[table.config.name] = LookedUp(table.name, table.columns, pools_rows)
    _materialize(model)


def _materialize(model: nn.Module) -> None:
    """As TorchRec does, allocate what is on the meta device, and initialize it by `reset_parameters`."""
    on_meta = {name for name, tensor in _tensors_of(model).items() if tensor.is_meta}
    for path in sorted({name.rpartition(".")[0] for name in on_meta}):
        model.get_submodule(path).to_empty(device="cpu", recurse=False)
    floats = {name: one for name, one in _tensors_of(model).items() if name in on_meta and one.is_floating_point()}
    for tensor in floats.values():
        tensor.detach().fill_(torch.nan)
    for path, module in model.named_modules():
        owns_some = any(name.startswith(f"{path}." if path else "") for name in on_meta)
        if owns_some and hasattr(module, "reset_parameters"):
            module.to("cpu").reset_parameters()  # `to` lets a module renew references to its tensors
    if unset := [name for name, tensor in floats.items() if tensor.isnan().any()]:
        raise UserError(
            f"The model's {unset[0]} is on the meta device, and no reset_parameters() sets it. "
            "Add that method to its module, or make it on the CPU."
        )


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


def _modules_of(collection: Any) -> nn.ModuleDict:
    return collection.embedding_bags if isinstance(collection, EmbeddingBagCollection) else collection.embeddings


def _configs_of(collection: Any) -> list[Any]:
    if isinstance(collection, EmbeddingBagCollection):
        return collection.embedding_bag_configs()
    return collection.embedding_configs()
