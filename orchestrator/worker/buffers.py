"""A model's buffers, such as batch norm's running statistics, across microbatches.

Every microbatch starts from the buffers as they were before the step. What it changes is weighted, summed with the
gradients, and applied after the step. So all workers keep equal buffers, whichever microbatches they ran.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.errors import UserError
from orchestrator.models.batch_norm import batch_norm_layers
from orchestrator.models.torch_private import version_of

#: A larger buffer would add much to every step's exchange, and is usually a constant. It may not change.
_MOST_VALUES = 2**16


@dataclass(frozen=True)
class _Buffer:
    name: str
    layer: Any
    attribute: str

    @property
    def value(self) -> Tensor:
        """It is looked up each time, since a model may assign a new tensor."""
        return getattr(self.layer, self.attribute)


class BufferMerger:
    """Batch norm ends as if the microbatches had run one after another.

    Of other buffers, integers get the sum of all microbatches' changes, and floats their mean.
    """

    def __init__(self, model: nn.Module) -> None:
        saved = model.state_dict(keep_vars=True)
        buffers = [
            _Buffer(name, layer, attribute)
            for prefix, layer in model.named_modules()
            for attribute, _ in layer.named_buffers(recurse=False)
            if (name := f"{prefix}.{attribute}".lstrip(".")) in saved
        ]
        self._batch_norms = set(batch_norm_layers(model))
        self._merged = [one for one in buffers if one.value.numel() <= _MOST_VALUES or one.layer in self._batch_norms]
        self._constant = [one for one in buffers if one not in self._merged]
        self._parameters = dict(model.named_parameters())
        self._sizes = [one.value.numel() for one in self._merged]
        #: The number of values that it adds to the exchange.
        self.size = sum(self._sizes)

    def begin_step(self) -> None:
        self._before = {(one.layer, one.attribute): one.value.clone() for one in self._merged}
        self._parameter_versions = [version_of(parameter) for parameter in self._parameters.values()]
        self._constants_before = [(one.value, version_of(one.value)) for one in self._constant]

    @torch.no_grad()
    def take_changes(self, changes: Tensor, microbatches: int, later_microbatches: int) -> None:
        """Write what a microbatch has changed into `changes`, and put the buffers back.

        `microbatches` counts those with samples, and `later_microbatches` the later ones that update batch norm.
        """
        if not self._merged:
            self.discard_changes()
            return
        for one, change in zip(self._merged, changes.split(self._sizes), strict=True):
            value, before = one.value, self._before[one.layer, one.attribute]
            if value.shape != before.shape:
                raise UserError(f"The model's buffer {one.name} changed its shape. With microbatches, it must keep it.")
            if value.is_floating_point():
                difference = torch.where(value == before, 0, value.float() - before.float())  # a mask may be infinite
                if one.layer not in self._batch_norms and (before.isinf() & (value != before)).any():
                    raise UserError(
                        f"The model's buffer {one.name} changed from infinity. With train.microbatches, changes are "
                        "averaged, so start it at a finite value."
                    )
                difference *= self._weight_of(one.layer, microbatches, later_microbatches)
            else:
                difference = value.long() - before.long()
            change.copy_(difference.reshape(-1))
        self.discard_changes()

    @torch.no_grad()
    def discard_changes(self) -> None:
        """Put the buffers back as they were at `begin_step`. Raises if something else of the model has changed."""
        self._check_constants()
        for one in self._merged:
            one.value.copy_(self._before[one.layer, one.attribute])

    @torch.no_grad()
    def apply(self, changes: Tensor) -> None:
        """Add the sum of all microbatches' changes."""
        if not self._merged:
            return
        for one, change in zip(self._merged, changes.split(self._sizes), strict=True):
            change = change.view(one.value.shape)
            if one.value.is_floating_point():
                one.value.add_(change.to(one.value.dtype))
            elif one.value.dtype == torch.bool:
                one.value.logical_xor_(change != 0)
            else:
                one.value.add_(change.round().to(one.value.dtype))

    def _weight_of(self, layer: Any, microbatches: int, later_microbatches: int) -> Tensor | float:
        if layer not in self._batch_norms or layer.num_batches_tracked is None:
            return 1 / microbatches
        updates_before = self._before[layer, "num_batches_tracked"]
        updates = layer.num_batches_tracked - updates_before
        if layer.momentum is None:  # the statistics are a plain mean over all batches so far
            return (updates_before + updates) / (updates_before + microbatches * updates).clamp(min=1)
        # In a moving average, each later update would have shrunk this change.
        return (1 - layer.momentum) ** (updates * later_microbatches)

    def _check_constants(self) -> None:
        for (name, parameter), version in zip(self._parameters.items(), self._parameter_versions, strict=True):
            if version_of(parameter) != version:
                raise UserError(
                    f"The model changed its parameter {name} in `forward`, as nn.Embedding's max_norm does. Workers "
                    "would then differ. Leave parameters to the optimizer, or remove train.microbatches."
                )
        for one, (value, version) in zip(self._constant, self._constants_before, strict=True):
            if one.value is not value or version_of(value) != version:
                raise UserError(
                    f"The model changed its buffer {one.name}, which has {value.numel():,} values. With "
                    f"train.microbatches, a buffer that changes may have up to {_MOST_VALUES:,}. Make it smaller, or "
                    "remove train.microbatches."
                )
