"""Calls a TorchRec model with TorchRec's own types, and finds the logits and any loss in what it returns."""

import inspect
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor

from orchestrator.errors import UserError
from orchestrator.job.schema import Job
from orchestrator.models.torchrec_collections import LookedUp
from orchestrator.tasks.batch import TaskBatch
from orchestrator.tasks.nested import tensors_in


class TorchRecCall:
    """A model takes `(dense, features)`, `(dense, features, labels)`, or one batch object as `DLRMTrain` does."""

    def __init__(self, job: Job, model: nn.Module) -> None:
        self._model = model
        #: The module of each table, by the name that its weight has in the model as the user built it.
        self.tables = {f"{path}.weight": one for path, one in model.named_modules() if isinstance(one, LookedUp)}
        #: The features, in the model's order. Each is the job's column of that name.
        self._features = list(dict.fromkeys(one for table in self.tables.values() for one in table.columns.values()))
        #: For each feature that has weights, a column that has them.
        self._weighted = {column.source or name: name for name, column in job.columns.items() if column.weights}
        parameters = inspect.signature(model.forward).parameters.values()
        required = [one for one in parameters if one.default is one.empty and one.kind <= one.POSITIONAL_OR_KEYWORD]
        self._arguments = len(required) or 2
        if self._arguments > 3:
            raise UserError(
                f"The model's forward needs {self._arguments} arguments. It may take (dense, features), "
                "(dense, features, labels), or one batch with dense_features, sparse_features and labels."
            )
        self._labels = len(job.data.label) or 1

    def features(self, batch: TaskBatch) -> KeyedJaggedTensor:
        """If any feature has weights, the ids of the others weigh 1."""
        ids = [batch.ids[name] for name in self._features]
        weights = None
        if self._weighted:
            given = (self._weights_of(name, batch) for name in self._features)
            pairs = zip(given, ids, strict=True)
            weights = torch.cat([torch.ones_like(own, dtype=torch.float) if one is None else one for one, own in pairs])
        lengths = torch.cat([batch.lengths[name] for name in self._features])
        counts = [own.shape[0] for own in ids]  # unlike `len`, a shape stays variable in an exported graph
        return KeyedJaggedTensor(
            self._features, torch.cat(ids), weights, lengths, stride=batch.dense.shape[0], length_per_key=counts
        )

    def __call__(self, batch: TaskBatch) -> Any:
        """Returns what the model does, except that a loss and the logits beside it come as a dict."""
        features = self.features(batch)
        labels = batch.dense.new_zeros(batch.dense.shape[0], self._labels) if batch.labels is None else batch.labels
        arguments: tuple[Any, ...] = (batch.dense, features, labels.squeeze(1))
        if self._arguments == 1:
            names = ("dense_features", "sparse_features", "labels", "float_features", "idlist_features", "label")
            arguments = (SimpleNamespace(**dict(zip(names, arguments * 2, strict=True))),)
        inputs = {name: (batch.ids[name], self._weights_of(name, batch)) for name in self._features}
        with ExitStack() as stack:
            for table in self.tables.values():
                stack.enter_context(table.returning(batch.embeddings, inputs))
            try:
                outputs = self._model(*arguments[: self._arguments])
            except Exception as error:
                error.add_note(
                    f"  Shardwise passes arguments by position: first the {batch.dense.shape[1]} dense values of each "
                    f"sample, from data.dense, and then a KeyedJaggedTensor of {', '.join(self._features)}."
                )
                raise
        if isinstance(outputs, tuple | list) and outputs and getattr(outputs[0], "ndim", None) == 0:
            others = tensors_in(outputs[1:])
            logits = next((one for one in others if one.ndim), others[-1] if others else None)
            return {"loss": outputs[0], "logits": logits}
        return outputs

    def _weights_of(self, feature: str, batch: TaskBatch) -> Tensor | None:
        return batch.id_weights[self._weighted[feature]] if feature in self._weighted else None
