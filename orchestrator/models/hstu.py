"""HSTU (Zhai and others, 2024): causal attention without a softmax, whose result is gated."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from orchestrator.models.jagged import Groups
from orchestrator.models.layers import Dropout
from orchestrator.models.sequence_encoder import SequenceEncoder, split_heads


class _Layer(nn.Module):
    def __init__(self, dim: int, heads: int, max_length: int, dropout: float) -> None:
        super().__init__()
        self._heads = heads
        self.input_norm = nn.LayerNorm(dim, elementwise_affine=False)
        self.gate_query_key_value = nn.Linear(dim, 4 * dim, bias=False)
        #: The attention's bias for each distance between two positions.
        self.distance_bias = nn.Parameter(torch.zeros(max_length))
        self.attention_norm = nn.LayerNorm(dim, elementwise_affine=False)
        self.dropout = Dropout(dropout)
        self.output = nn.Linear(dim, dim)

    def forward(self, values: Tensor, groups: Groups) -> Tensor:
        dim = values.shape[1]
        gate, projected = silu(self.gate_query_key_value(self.input_norm(values))).split([dim, 3 * dim], dim=1)
        attended = self.attention_norm(groups.apply(self._attend, projected))
        return values + self.output(self.dropout(gate * attended))

    def _attend(self, group: Tensor) -> Tensor:
        queries, keys, values = split_heads(group, 3, self._heads)
        positions = torch.arange(group.shape[1], device=group.device)
        bias = self.distance_bias[(positions[:, None] - positions).clamp(min=0)]
        weights = silu(queries @ keys.mT + bias).tril() / len(self.distance_bias)
        return (weights @ values).transpose(1, 2).flatten(2)


class Hstu(SequenceEncoder):
    def __init__(
        self,
        dense_features: int,
        embedding_dims: Mapping[str, int],
        sequences: Mapping[str, int],
        layers: int,
        heads: int,
        dropout: float,
    ) -> None:
        items, max_length = next(iter(sequences.items()))
        stack = [_Layer(embedding_dims[items], heads, max_length, dropout) for _ in range(layers)]
        super().__init__(dense_features, embedding_dims, sequences, stack, dropout)
