"""Layers that the built-in models share."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": lambda: nn.ReLU(inplace=True),
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
}


def hidden_activation(activation: str, dropout: float) -> nn.Module:
    """The activation and any dropout as one layer, so that dropout does not change the names of the weights."""
    layer = _ACTIVATIONS[activation]()
    return nn.Sequential(layer, nn.Dropout(dropout)) if dropout else layer


def mlp(widths: Sequence[int], activation: str, dropout: float) -> nn.Sequential:
    """Linear layers with the activation and dropout between them, and neither after the last."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), hidden_activation(activation, dropout)]
    return nn.Sequential(*layers[:-1])


class Stack(nn.Module):
    """Stacks vectors into [batch, vector, dim]. Narrower vectors are first projected to the widest dim."""

    def __init__(self, dims: Sequence[int]) -> None:
        super().__init__()
        self.dim = max(dims)
        self.projections = nn.ModuleList(
            nn.Identity() if dim == self.dim else nn.Linear(dim, self.dim, bias=False) for dim in dims
        )

    def forward(self, vectors: Sequence[Tensor]) -> Tensor:
        return torch.stack(self.project(vectors), dim=1)

    def project(self, vectors: Sequence[Tensor]) -> list[Tensor]:
        return [projection(vector) for projection, vector in zip(self.projections, vectors, strict=True)]


class Dropout(nn.Dropout):
    """On a CPU, comparing uniform numbers is several times as fast as torch's own draws."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu):
            return super().forward(input)
        return input * torch.rand(input.shape).ge_(self.p).mul_(1 / (1 - self.p)).to(input.dtype)
