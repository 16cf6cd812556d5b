"""DLRM (Naumov et al., 2019): an MLP over the dot products of all pairs of features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from orchestrator.models.interaction import DotInteraction
from orchestrator.models.layers import Stack, mlp


class Dlrm(nn.Module):
    def __init__(
        self,
        dense_features: int,
        embedding_dims: dict[str, int],
        *,
        tasks: int,
        bottom: Sequence[int],
        top: Sequence[int],
        activation: str,
        dropout: float,
    ) -> None:
        super().__init__()
        dim = max(embedding_dims.values())
        vectors = len(embedding_dims) + 1
        # The dot products with the bottom MLP's output give each id a linear effect. To keep that effect in a job
        # without dense features, a learned constant vector takes the place of that output.
        self.bottom = mlp([dense_features, *bottom, dim], activation, dropout) if dense_features else None
        self.constant = None if dense_features else nn.Parameter(torch.full((dim,), dim**-0.5))
        self.stack = Stack([dim, *embedding_dims.values()])
        self.interaction = DotInteraction(vectors)
        self.top = mlp([dim + vectors * (vectors - 1) // 2, *top, tasks], activation, dropout)

    def encode_dense(self, dense: Tensor) -> Tensor:
        if self.bottom is not None:
            return self.bottom(dense)
        assert self.constant is not None
        return self.constant.expand(len(dense), -1)

    def forward(self, dense: Tensor, embeddings: dict[str, Tensor], encoded: Tensor | None = None) -> Tensor:
        dense_vector = self.encode_dense(dense) if encoded is None else encoded
        vectors = self.stack.project([dense_vector, *embeddings.values()])
        return self.top(self.interaction(vectors)).squeeze(1)
