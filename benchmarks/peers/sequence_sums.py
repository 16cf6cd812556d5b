"""Two models that only sum a sequence, so that a step is nearly all tables."""

import torch
from torch import Tensor, nn


class Padded(nn.Module):
    def __init__(self, dense_features: int, embedding_dims: dict[str, int]) -> None:
        super().__init__()
        self.out = nn.Linear(sum(embedding_dims.values()), 1)

    def forward(self, dense: Tensor, embeddings: dict[str, Tensor]) -> Tensor:
        return self.out(torch.cat([values.sum(dim=1) for values in embeddings.values()], dim=1))


class Jagged(Padded):
    def forward(self, dense: Tensor, embeddings: dict[str, Tensor], offsets: dict[str, Tensor]) -> Tensor:
        sums = [torch.segment_reduce(values, "sum", offsets=offsets[name]) for name, values in embeddings.items()]
        return self.out(torch.cat(sums, dim=1))
