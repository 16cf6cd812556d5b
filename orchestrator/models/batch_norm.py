"""Batch norm on a single sample, which an epoch's last batch or a worker's share of it may be."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_KINDS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def batch_norm_layers(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, _KINDS)]


@contextmanager
def tolerating_one_sample(model: nn.Module) -> Iterator[None]:
    """One value has no variance, and torch refuses it. Inside this block a layer uses its running statistics then."""
    with ExitStack() as cleanup:
        for layer in batch_norm_layers(model):
            fallback = _Fallback(layer.training)
            cleanup.enter_context(layer.register_forward_pre_hook(fallback.before))
            cleanup.enter_context(layer.register_forward_hook(fallback.after, prepend=True, always_call=True))
        yield


class _Fallback:
    """A layer without running statistics gets the sample twice, and so normalizes it to zero."""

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
