"""SASRec (Kang and McAuley, 2018): a causal transformer over a sequence of items."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from orchestrator.models.jagged import Groups
from orchestrator.models.layers import Dropout
from orchestrator.models.sequence_encoder import SequenceEncoder, split_heads


class _Layer(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self._heads = heads
        self.attention_norm = nn.LayerNorm(dim)
        self.query_key_value = nn.Linear(dim, 3 * dim)
        self.attention_output = nn.Linear(dim, dim)
        self.feed_forward = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, dim), nn.GELU(), nn.Linear(dim, dim))
        self.dropout = Dropout(dropout)

    def forward(self, values: Tensor, groups: Groups) -> Tensor:
        attended = groups.apply(self._attend, self.query_key_value(self.attention_norm(values)))
        values = values + self.dropout(self.attention_output(attended))
        return values + self.dropout(self.feed_forward(values))

    def _attend(self, group: Tensor) -> Tensor:
        queries, keys, values = split_heads(group, 3, self._heads)
        return scaled_dot_product_attention(queries, keys, values, is_causal=True).transpose(1, 2).flatten(2)


class SasRec(SequenceEncoder):
    def __init__(
        self,
        dense_features: int,
        embedding_dims: Mapping[str, int],
        sequences: Mapping[str, int],
        layers: int,
        heads: int,
        dropout: float,
    ) -> None:
        dim = embedding_dims[next(iter(sequences))]
        stack = [_Layer(dim, heads, dropout) for _ in range(layers)]
        super().__init__(dense_features, embedding_dims, sequences, stack, dropout)
