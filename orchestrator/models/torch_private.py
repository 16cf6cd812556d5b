"""The private names of torch that the models use. `tests/test_speed_ups.py` and `test_microbatches.py` cover them."""

import torch
from torch import Tensor


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN's linear layer, as torch's compiler calls it. The public API converts to another layout and back."""
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


def version_of(tensor: Tensor) -> int:
    """A counter that grows with each change in place."""
    return tensor._version
