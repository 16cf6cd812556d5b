"""What `sasrec` and `hstu` share: their input, and a stack of causal layers on jagged sequences."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from orchestrator.models.jagged import EqualLengths, Groups, LengthGroups
from orchestrator.models.layers import Dropout


def split_heads(values: Tensor, parts: int, heads: int) -> tuple[Tensor, ...]:
    """Turns [sequence, position, parts * dim] into `parts` tensors of [sequence, head, position, dim / heads]."""
    return values.unflatten(2, (parts, heads, -1)).permute(2, 0, 3, 1, 4).unbind()


class SequenceEncoder(nn.Module):
    """An event's input is its item's row, plus its position's, plus a linear function of all other columns."""

    def __init__(
        self,
        dense_features: int,
        embedding_dims: Mapping[str, int],
        sequences: Mapping[str, int],
        layers: Iterable[nn.Module],
        dropout: float,
    ) -> None:
        super().__init__()
        self._items, *self._event_columns = sequences
        self._row_columns = [name for name in embedding_dims if name not in sequences]
        dim = embedding_dims[self._items]
        event_width = sum(embedding_dims[name] for name in self._event_columns)
        row_width = dense_features + sum(embedding_dims[name] for name in self._row_columns)
        self.positions = nn.Parameter(torch.zeros(sequences[self._items], dim))
        self.of_event = nn.Linear(event_width, dim, bias=False) if event_width else None
        self.of_row = nn.Linear(row_width, dim, bias=False) if row_width else None
        self.input_norm = nn.LayerNorm(dim)
        self.dropout = Dropout(dropout)
        self.layers = nn.ModuleList(layers)
        self.output_norm = nn.LayerNorm(dim)

    def forward(self, dense: Tensor, embeddings: Mapping[str, Tensor], offsets: Mapping[str, Tensor]) -> Tensor:
        """Returns a vector for each event, which depends on that event and on those before it."""
        return self._encode(dense, embeddings, LengthGroups(offsets[self._items]))

    def forward_padded(self, dense: Tensor, embeddings: Mapping[str, Tensor]) -> Tensor:
        """The same for sequences of [sample, position, dim]. Unlike `forward`, this can be exported as a graph."""
        samples, length, dim = embeddings[self._items].shape
        by_event = {name: values.flatten(0, -2) for name, values in embeddings.items()}
        return self._encode(dense, by_event, EqualLengths(samples, length)).view(samples, length, dim)

    def _encode(self, dense: Tensor, embeddings: Mapping[str, Tensor], groups: Groups) -> Tensor:
        # Unlike index_select, indexing adds its gradients in a fixed order on a GPU too.
        values = embeddings[self._items] + self.positions[groups.positions]
        if self.of_event is not None:
            values = values + self.of_event(torch.cat([embeddings[name] for name in self._event_columns], dim=1))
        if self.of_row is not None:
            by_row = self.of_row(torch.cat([dense, *(embeddings[name] for name in self._row_columns)], dim=1))
            values = values + by_row[groups.sequences]
        values = self.dropout(self.input_norm(values))
        for layer in self.layers:
            values = layer(values, groups)
        return self.output_norm(values)
