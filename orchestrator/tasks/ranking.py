"""The ranking task: the dense model gives each sample's logits, and the loss compares them with its labels."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.errors import UserError
from orchestrator.job.schema import Job
from orchestrator.models.build import model_code
from orchestrator.tasks.base import Forward, Task
from orchestrator.tasks.batch import TaskBatch
from orchestrator.tasks.losses import filled_labels, label_losses, with_sampling_odds, without_missing

if TYPE_CHECKING:
    from orchestrator.tasks.torchrec_call import TorchRecCall

#: A probability is taken to be at least this far from 0 and from 1.
_LEAST_PROBABILITY = 1e-7


class RankingTask(Task):
    def __init__(self, job: Job, model: nn.Module) -> None:
        super().__init__(job, model)
        if hasattr(model, "batch_loss") and hasattr(model, "sample_loss"):
            raise UserError("The model has both batch_loss and sample_loss, and only one can be its loss. Remove one.")
        if job.evaluation.mode and not hasattr(model, "batch_metrics"):
            raise UserError(
                f"evaluation.metric: {job.evaluation.metric} is not built in, and the model has no batch_metrics. "
                f"Add that method, or use one of {', '.join(job.comparable_metrics)} without evaluation.mode."
            )
        self.torchrec_call: TorchRecCall | None = None
        if job.model.torchrec:
            from orchestrator.tasks import torchrec_call

            self.torchrec_call = torchrec_call.TorchRecCall(job, model)
            self.takes_offsets = True
            self._encodes_dense = False

    def forward(self, batch: TaskBatch, looked_up: Mapping[str, Tensor], encoded: Any = None) -> Forward:
        embeddings, offsets = self._finish_pooling(batch, looked_up, self.takes_offsets)
        return self.call_model(batch.with_embeddings(embeddings), offsets, encoded)

    def call_model(self, batch: TaskBatch, offsets: dict[str, Tensor], encoded: Any = None) -> Forward:
        """`batch` has its embeddings, as the model takes them."""
        dense = batch.dense
        with self._calling_model(dense):
            outputs = self.torchrec_call(batch) if self.torchrec_call else self._call(dense, batch, offsets, encoded)
        returned = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
        logits = _checked_shape(returned, "The model", len(batch), self._job.data.outputs)
        if self._job.model.returns == "probabilities":
            logits = torch.logit(logits, _LEAST_PROBABILITY)
        return Forward(logits, outputs, batch)

    def losses(self, forward: Forward) -> Tensor:
        data, batch = self._job.data, forward.batch
        if callable(batch_loss := getattr(self.dense, "batch_loss", None)):
            with model_code():
                return self._own_loss(batch_loss(forward.outputs, batch), "batch_loss", len(batch))
        if isinstance(forward.outputs, Mapping) and "loss" in forward.outputs:
            if hasattr(self.dense, "sample_loss"):
                raise UserError("The model returns its own loss, so its sample_loss would never be called. Remove it.")
            if data.weight and not self._takes_batch:
                raise UserError("The model returns its own loss, which cannot see data.weight. Remove that key.")
            return self._own_loss(forward.outputs["loss"], "The model's loss", len(batch))
        logits = with_sampling_odds(data, forward.logits)
        if callable(sample_loss := getattr(self.dense, "sample_loss", None)):
            if ranked := [label.name for label in data.label if label.loss]:
                raise UserError(f"The label {ranked[0]} has a loss, and the model has sample_loss. Remove one of them.")
            with model_code():
                returned = sample_loss(logits.squeeze(1), filled_labels(data, batch).squeeze(1))
            # It may return one loss for each sample, already summed over the labels, if they all count alike.
            count_alike = all(label.weight == 1 and not label.optional for label in data.label)
            is_summed = getattr(returned, "ndim", 0) == 1 and count_alike
            columns = 1 if is_summed else len(data.label)
            losses = list(_checked_shape(returned, "sample_loss", len(batch), columns).unbind(1))
            losses = without_missing(data, losses, batch)
        else:
            losses = label_losses(data, logits, batch)
        by_sample = torch.stack([label.weight * loss for label, loss in zip(data.label, losses, strict=False)], dim=1)
        return by_sample if batch.sample_weights is None else by_sample * batch.sample_weights

    def metric_values(self, forward: Forward) -> dict[str, np.ndarray]:
        """The values of the model's own metrics, if it has any."""
        if not callable(batch_metrics := getattr(self.dense, "batch_metrics", None)):
            return {}
        with model_code():
            returned = batch_metrics(forward.outputs, forward.batch)
        if not isinstance(returned, Mapping) or not all(isinstance(one, Tensor) for one in returned.values()):
            raise UserError("batch_metrics must return a dict that has a tensor of values for each metric's name.")
        return {str(name): values.detach().cpu().double().numpy() for name, values in returned.items()}

    def _own_loss(self, returned: object, source: str, samples: int) -> Tensor:
        data = self._job.data
        if data.negative_rate < 1 or any(label.weight != 1 for label in data.label):
            raise UserError(
                f"{source} is used as it is, so data.negative_rate and a label's weight would have no effect. "
                "Remove them, and apply them in that loss."
            )
        is_mean = isinstance(returned, Tensor) and returned.ndim == 0
        return returned.float() if is_mean else _checked_shape(returned, source, samples, 1)  # type: ignore[attr-defined]


def _checked_shape(values: object, source: str, samples: int, tasks: int) -> Tensor:
    """Return what the user's code returned as [sample, task], or raise UserError if it has an unsuitable shape."""
    squeezed = tuple(size for size in (samples, tasks) if size > 1)  # the shape after a bare squeeze()
    accepted = [(samples, tasks), squeezed]
    if tasks == 1:
        accepted.append((samples,))
    if not isinstance(values, Tensor) or values.shape not in accepted:
        found = f"shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        wanted = "[batch]" if tasks == 1 else f"[batch, {tasks}], with a column for each label or class"
        raise UserError(f"{source} returned {found} for {samples} samples. Return a tensor of shape {wanted}.")
    return values.reshape(samples, tasks).float()
