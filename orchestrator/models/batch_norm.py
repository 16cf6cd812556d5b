"""Let batch norm accept a single sample. An epoch's last batch, or a worker's share of it, can be that small."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def batch_norm_layers(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, _BATCH_NORM_TYPES)]


@contextmanager
def tolerating_one_sample(model: nn.Module) -> Iterator[None]:
    """Inside this block, batch norm uses its running statistics for a single value, which torch would refuse."""
    with ExitStack() as cleanup:
        for layer in batch_norm_layers(model):
            hooks = _OneSampleHooks(layer.training)
            cleanup.enter_context(layer.register_forward_pre_hook(hooks.before))
            cleanup.enter_context(layer.register_forward_hook(hooks.after, prepend=True, always_call=True))
        yield


class _OneSampleHooks:
    """Hooks that put a layer in evaluation mode while it gets a single value, since one value has no variance.

    A layer without running statistics gets the sample twice instead, and so normalizes it to zero.
    """

    def __init__(self, training: bool) -> None:
        self._training = training
        self._doubled = False

    def before(self, layer: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        is_single = bool(inputs) and inputs[0].dim() > 1 and inputs[0].numel() == inputs[0].shape[1]
        self._doubled = is_single and layer.running_mean is None
        layer.training = self._training and not is_single
        return (torch.cat([inputs[0], inputs[0]]),) if self._doubled else inputs

    def after(self, layer: Any, _inputs: Any, output: Tensor | None) -> Tensor | None:
        layer.training = self._training
        return output[:1] if self._doubled and output is not None else output
