"""Run large linear layers on oneDNN, on AMD's processors with AVX-512.

torch uses MKL for float32 matrix products, which is half as fast there. On AMD's with only AVX2, MKL is the faster one.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.models.torch_private import onednn_linear

#: With fewer multiplications than this, or with a narrower weight matrix, calling oneDNN costs more than it saves.
_LEAST_WORK = 2**22
_LEAST_WIDTH = 8


def _onednn_is_faster() -> bool:
    if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512":
        with suppress(OSError):
            return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return False


#: It follows from the processor alone and not from a timing, so that equal machines round alike.
USES_ONEDNN = _onednn_is_faster()


def speed_up(model: nn.Module) -> None:
    """Switch the model's `nn.Linear` layers, but not subclasses, to oneDNN. They keep their parameters and hooks."""
    for layer in model.modules():
        if USES_ONEDNN and type(layer) is nn.Linear and min(layer.weight.shape) >= _LEAST_WIDTH:
            layer.__class__ = Linear


class Linear(nn.Linear):
    """An `nn.Linear` that uses oneDNN for large float32 inputs on CPU."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # the compiler cannot translate oneDNN's operator for training
            return super().forward(input)
        return linear(input, self.weight, self.bias)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch's function of this name, on oneDNN where that is faster."""
    if input.numel() * weight.shape[0] < _LEAST_WORK or not _suits_onednn(input, weight):
        return nn.functional.linear(input, weight, bias)
    # Given a slice of a wider tensor, oneDNN falls back to a kernel that is a hundred times as slow.
    product = _Product.apply if torch.is_grad_enabled() else onednn_linear
    output = product(input.reshape(-1, weight.shape[1]).contiguous(), weight.contiguous(), bias)
    return output if input.dim() == 2 else output.view(*input.shape[:-1], -1)


def _suits_onednn(input: Tensor, weight: Tensor) -> bool:
    is_plain = type(input) is Tensor and input.is_cpu and input.layout == torch.strided and not input.is_nested
    is_float32 = input.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_supported = USES_ONEDNN and is_plain and is_float32 and input.shape[-1:] == weight.shape[1:]
    return is_supported and min(weight.shape) >= _LEAST_WIDTH


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(input, weight)
        return onednn_linear(input, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = context.saved_tensors
        for_input, for_weight, for_bias = context.needs_input_grad
        gradient = gradient.contiguous()
        # oneDNN's operator has no derivative, so a backward pass that is itself differentiated uses torch's.
        product = nn.functional.linear if torch.is_grad_enabled() else onednn_linear

        def weight_gradient() -> Tensor:
            # A transposed first factor gets copied, and so does a transposed result. So copy the smaller.
            if input.numel() + weight.numel() < gradient.numel():
                return product(input.t(), gradient.t(), None).t()
            return product(gradient.t(), input.t(), None)

        return (
            product(gradient, weight.t(), None) if for_input else None,
            weight_gradient() if for_weight else None,
            gradient.sum(dim=0) if for_bias else None,
        )
