"""The one private torch operator that the models use. `tests/test_models.py` covers it."""

import torch
from torch import Tensor


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN's linear layer, as torch's compiler calls it. The public API converts to another layout and back."""
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
