"""The private names of torch that the models use.

`tests/test_speed_ups.py`, `test_microbatches.py`, `test_torchrec_models.py`, `test_model_size.py` and
`test_python_rows.py` cover them.
"""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry, sdpa_flop_count


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN's linear layer, as torch's compiler calls it. The public API converts to another layout and back."""
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


@functools.cache
def native_libraries() -> ctypes.CDLL:
    """The C functions of the libraries that torch has loaded, such as its own copies of OpenMP and MKL."""
    return ctypes.CDLL(torch._C.__file__)


def version_of(tensor: Tensor) -> int:
    """A counter that grows with each change in place."""
    return tensor._version


def keep_on_its_device(module: nn.Module) -> None:
    """Make a module ignore `to`, `cuda`, `to_empty` and the like, which all go through one method."""
    module._apply = lambda *_, **__: module  # type: ignore[method-assign]


def has_fused_optimizer(parameter: Tensor) -> bool:
    """Whether `apply_optimizer_in_backward` has been called on it."""
    return hasattr(parameter, "_optimizer_classes")


class OperationCounter(TorchDispatchMode):
    """Counts what torch's operators do inside its block."""

    def __init__(self) -> None:
        super().__init__()
        #: The floating-point operations of products, convolutions and attention.
        self.flops = 0
        #: The floats of all new tensors. Views and changes in place make none.
        self.activations = 0

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = operator(*arguments, **(keywords or {}))
        self.flops += _flops_of(operator.overloadpacket, arguments, keywords or {}, result)
        is_view = operator.is_view or operator is torch.ops.aten._unsafe_view.default
        if not is_view and not operator._schema.is_mutable:
            tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_floating_point())
            self.activations += sum(tensor.numel() for tensor in tensors)
        return result


def _flops_of(operator: Any, arguments: Any, keywords: dict[str, Any], result: Any) -> int:
    """torch has formulas for most operators, but not for two that only CPUs use."""
    if operator is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
        return sdpa_flop_count(*(tensor.shape for tensor in arguments[:3]))
    if operator is torch.ops.aten.mkldnn_rnn_layer:
        inputs, input_weights, hidden_weights = arguments[:3]
        return 2 * inputs.shape[:-1].numel() * (input_weights.numel() + hidden_weights.numel())
    return flop_registry[operator](*arguments, **keywords, out_val=result) if operator in flop_registry else 0
