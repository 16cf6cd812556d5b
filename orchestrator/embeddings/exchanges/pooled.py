"""The pooled exchange, on TorchRec's `EmbeddingBagCollection`: the owner of the rows sums each bag.

For a row-wise table every worker sends a partial sum for every bag, so its cost grows with the workers.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.embeddings import torchrec_private
from orchestrator.embeddings.exchanges.base import Feature, GradientRule, Request, with_gradients_to
from orchestrator.embeddings.features import ColumnSelection, IdBatch, keyed_jagged
from orchestrator.embeddings.sharding import ModuleBuilder
from orchestrator.job.schema import Job
from planner.microbatches import BatchSplit


class PooledExchange:
    def __init__(
        self, job: Job, features: Sequence[Feature], builder: ModuleBuilder, split: BatchSplit, device: torch.device
    ) -> None:
        self._features = {feature.key: feature for feature in features}
        self._select = ColumnSelection(job, [feature.column for feature in features])
        self._split = split
        self._device = device
        self._layout: _Layout | None = None
        self.module = builder.pooled(
            {feature.key: feature.table.name for feature in features}, self._select.is_weighted
        )
        self.kernels = torchrec_private.kernels_of(self.module)

    def request(self, ids: IdBatch) -> Request:
        features = partial(keyed_jagged, list(self._features), *self._select(ids), self._device)
        return Request(features, self._slot_parts(ids), self._read_output)

    def _slot_parts(self, ids: IdBatch) -> np.ndarray | None:
        if not self._split.microbatches:
            return None
        parts = np.zeros((self._split.workers, ids.lengths.shape[1]), np.int32)  # an empty slot's does not matter
        for rank in range(self._split.workers):
            own = self._split.part_of_each_sample(rank, ids.part_sizes)
            parts[rank, : len(own)] = own
        return parts.ravel()

    def _read_output(self, output: Any) -> "PooledOutput":
        if self._layout is None:
            features = [self._features[key] for key in output.keys()]  # noqa: SIM118 - it is no dict
            self._layout = _Layout(features, output.length_per_key())
        return PooledOutput(output.values(), self._layout)


class _Layout:
    """Where each feature lies in TorchRec's output, which has all of them side by side, each with its padding."""

    def __init__(self, features: list[Feature], widths: list[int]) -> None:
        #: The widths of the output's pieces, and for each feature which piece it is.
        self.widths: list[int] = []
        self.pieces: dict[str, int] = {}
        self.rules: list[tuple[slice, GradientRule]] = []
        start = 0
        for feature, width in zip(features, widths, strict=True):
            dim = feature.table.dim
            self.pieces[feature.key] = len(self.widths)
            self.widths += [dim] if dim == width else [dim, width - dim]
            if feature.rule.changes_anything:
                self.rules.append((slice(start, start + dim), feature.rule))
            start += width


class PooledOutput:
    def __init__(self, sums: Tensor, layout: _Layout) -> None:
        self._sums = sums
        self._layout = layout
        self._gradient = torch.empty_like(sums)
        #: The samples before this one have their gradient. The others' is not yet filled.
        self._filled = 0

    def embeddings(self, samples: range) -> dict[str, Tensor]:
        own = self._sums.detach()[samples.start : samples.stop]
        fresh = [torch.empty(len(own), width, dtype=own.dtype, device=own.device) for width in self._layout.widths]
        torch.split_with_sizes_copy(own, self._layout.widths, dim=1, out=fresh)  # with `out`, it is one GPU kernel
        pieces = with_gradients_to(partial(self._take_gradients, samples), fresh)
        return {name: pieces[number] for name, number in self._layout.pieces.items()}

    def backward(self) -> None:
        self._fill_up_to(len(self._gradient))
        for columns, rule in self._layout.rules:
            rule.apply(self._gradient[:, columns])
        self._sums.backward(self._gradient)

    def _take_gradients(self, samples: range, pieces: list[Tensor]) -> None:
        own = self._gradient[samples.start : samples.stop]
        if samples.start < self._filled:  # the model has run a backward pass of its own
            own += torch.cat(pieces, dim=1)
        else:
            self._fill_up_to(samples.start)
            torch.cat(pieces, dim=1, out=own)
            self._filled = samples.stop

    def _fill_up_to(self, sample: int) -> None:
        if self._filled < sample:
            self._gradient[self._filled : sample] = 0
            self._filled = sample
