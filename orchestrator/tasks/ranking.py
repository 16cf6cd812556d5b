"""All that lies between the looked-up embeddings and the loss: pooling, the model, and the labels."""

import inspect
import math
from collections.abc import Mapping
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from orchestrator.errors import UserError
from orchestrator.job.schema import Job
from orchestrator.models.batch_norm import tolerating_one_sample
from orchestrator.models.build import model_code


class RankingTask(nn.Module):
    """Its state's names are the stored ones: `dense.<the model's own>` and `position_weights.<column number>`."""

    def __init__(self, job: Job, model: nn.Module) -> None:
        super().__init__()
        self.dense = model
        self.position_weights = nn.ParameterDict(
            {
                str(n): torch.ones(column.features)
                for n, column in enumerate(job.columns.values())
                if column.position_weights
            }
        )
        self._job = job
        self._takes_lengths = "lengths" in inspect.signature(model.forward).parameters

    def forward(self, dense: Tensor, looked_up: Mapping[str, Tensor], lengths: Tensor) -> Tensor:
        """Logits as [sample, task], from each column's sums or positions, and the bags' lengths as [column, sample]."""
        embeddings = {}
        for number, (name, column) in enumerate(self._job.columns.items()):
            value = looked_up[name]
            if column.position_weights:
                value = (value * self.position_weights[str(number)][:, None]).sum(dim=1)
            # A copy either way, which is contiguous and which the model may change in place.
            embeddings[name] = (
                value / lengths[number, :, None].clamp(min=1) if column.pooling == "mean" else value.clone()
            )
        more = {"lengths": dict(zip(embeddings, lengths.long(), strict=True))} if self._takes_lengths else {}
        autocast = torch.autocast(dense.device.type, torch.bfloat16, self._job.precision.dense == "bf16")
        with model_code(), autocast, tolerating_one_sample(self.dense) if len(dense) == 1 else nullcontext():
            logits = self.dense(dense, embeddings, **more)
        return _shaped(logits, "The model", len(dense), len(self._job.data.label))

    def loss_sum(self, logits: Tensor, labels: Tensor, sample_weights: Tensor | None) -> Tensor:
        data, tasks = self._job.data, self._job.data.label
        if data.negative_rate < 1:  # the data's odds are too high by this much, and the model's are not to be
            logits = torch.cat([logits[:, :1] - math.log(data.negative_rate), logits[:, 1:]], dim=1)
        if callable(own_loss := getattr(self.dense, "sample_loss", None)):
            with model_code():
                found = own_loss(logits.squeeze(1), labels.squeeze(1))
            summed = getattr(found, "ndim", 0) == 1 and all(task.weight == 1 for task in tasks)
            losses = _shaped(found, "sample_loss", len(labels), 1 if summed else len(tasks)).unbind(1)
        else:
            losses = tuple(
                binary_cross_entropy_with_logits(own, wanted, reduction="none")
                if task.type == "binary"
                else (own - wanted).square()
                for task, own, wanted in zip(tasks, logits.unbind(1), labels.unbind(1), strict=True)
            )
        by_sample = torch.stack([task.weight * loss for task, loss in zip(tasks, losses, strict=False)], dim=1)
        return (by_sample if sample_weights is None else by_sample * sample_weights).sum()


def _shaped(values: object, source: str, samples: int, tasks: int) -> Tensor:
    # The last is what a bare squeeze() makes of it.
    shapes = (samples, tasks), tuple(size for size in (samples, tasks) if size > 1)
    if not isinstance(values, Tensor) or not (values.shape in shapes or (tasks == 1 and values.shape == (samples,))):
        found = f"shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        wanted = "[batch]" if tasks == 1 else f"[batch, {tasks}], with a column for each label"
        raise UserError(f"{source} returned {found} for {samples} samples. Return a tensor of shape {wanted}.")
    return values.reshape(samples, tasks).float()
