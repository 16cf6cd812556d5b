"""What all tasks share: they finish pooling the looked-up embeddings, and call the dense model on them."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from orchestrator.job.schema import Job
from orchestrator.models.batch_norm import batch_norm_layers, tolerating_one_sample
from orchestrator.models.build import model_code
from orchestrator.tasks import sequences
from orchestrator.tasks.batch import TaskBatch


class Forward(NamedTuple):
    """The result of running the model on a microbatch."""

    #: Shape [sample, output]. In a task that finds items, [target, 1].
    logits: Tensor
    #: What the model has returned, which may hold more than the logits.
    outputs: Any
    #: The microbatch, with its embeddings.
    batch: TaskBatch


class Task(nn.Module):
    """The dense model together with the learned position weights.

    Checkpoints store its state under these names: `dense.<name in the model>` and `position_weights.<column number>`.
    """

    def __init__(self, job: Job, model: nn.Module) -> None:
        super().__init__()
        self.dense = model
        self.position_weights = nn.ParameterDict(
            {
                str(number): torch.ones(column.max_length or 1)
                for number, column in enumerate(job.columns.values())
                if column.position_weights
            }
        )
        self._job = job
        self._has_batch_norm = bool(batch_norm_layers(model))
        #: Each id column with its number.
        self._columns = {name: (number, column) for number, (name, column) in enumerate(job.columns.items())}
        parameters = inspect.signature(model.forward).parameters
        self._takes_lengths = "lengths" in parameters
        required = {name for name, one in parameters.items() if one.default is inspect.Parameter.empty}
        # A model asks for jagged sequences by requiring their offsets.
        self.takes_offsets = "offsets" in required
        self._takes_batch = "batch" in required.intersection(list(parameters)[2:])
        self._encodes_dense = "encoded" in parameters and callable(getattr(model, "encode_dense", None))

    def forward(self, batch: TaskBatch, looked_up: Mapping[str, Tensor], encoded: Any = None) -> Forward:
        """`looked_up` has each bag's sum as [sample, dim], or each id's row as [id, dim] if its position matters.

        The model may change those in place.
        """
        raise NotImplementedError

    def losses(self, forward: Forward) -> Tensor:
        """The weighted losses, whose sum is the microbatch's, or else its mean loss as a scalar."""
        raise NotImplementedError

    def encode_dense(self, dense: Tensor) -> Any:
        """Run the part of the model that needs no embeddings, if it has one. `forward` takes the result."""
        if not self._encodes_dense:
            return None
        with self._calling_model(dense):
            return self.dense.encode_dense(dense)  # type: ignore[operator]

    def _finish_pooling(
        self, batch: TaskBatch, looked_up: Mapping[str, Tensor], is_jagged: bool
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Returns the embeddings of the columns in `looked_up` as a model takes them, and the jagged ones' offsets."""
        lengths = batch.length_matrix
        embeddings = {}
        offsets = {}
        for name, values in looked_up.items():
            number, column = self._columns[name]
            if column.position_weights:
                values = sequences.weighted_sums(values, lengths[number], self.position_weights[str(number)])
            if column.pooling == "mean":
                values = values / lengths[number, :, None].clamp(min=1)
            elif column.pooling == "none" and is_jagged:
                offsets[name] = sequences.offsets_of(lengths[number])
            elif column.pooling == "none":
                values = sequences.padded(values, lengths[number], column.max_length or 1)
            embeddings[name] = values
        return embeddings, offsets

    def _call(self, dense: Tensor, batch: TaskBatch, offsets: dict[str, Tensor], encoded: Any) -> Any:
        optional_inputs: dict[str, Any] = {}
        if self._takes_lengths:
            optional_inputs["lengths"] = batch.lengths
        if self.takes_offsets:
            optional_inputs["offsets"] = offsets
        if self._takes_batch:
            optional_inputs["batch"] = batch
        if self._encodes_dense:
            optional_inputs["encoded"] = self.encode_dense(dense) if encoded is None else encoded
        return self.dense(dense, batch.embeddings, **optional_inputs)

    @contextmanager
    def _calling_model(self, dense: Tensor) -> Iterator[None]:
        is_bf16 = self._job.precision.dense == "bf16" and not dense.is_meta
        autocast = torch.autocast(dense.device.type, torch.bfloat16) if is_bf16 else nullcontext()
        batch_norm_guard = (
            tolerating_one_sample(self.dense) if self._has_batch_norm and len(dense) == 1 else nullcontext()
        )
        with model_code(), autocast, batch_norm_guard:
            yield
