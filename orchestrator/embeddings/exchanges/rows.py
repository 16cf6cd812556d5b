"""The rows exchange, on TorchRec's `EmbeddingCollection`: the owner sends each row that a worker asks for.

The worker asks for an id once, however often it recurs, then pools the rows or keeps them as a sequence, and sends one
summed gradient back. The cost therefore depends neither on padding nor on how a table is split.

To TorchRec, a table is one feature. A worker asks once for each of its subtrees of microbatches, of which there is
usually one. If there are more, an id is asked for in each, so that the owner can finish the sum in the tree's order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.embeddings import torch_private, torchrec_private
from orchestrator.embeddings.backends.ordered_sum import Entries, sum_in_order
from orchestrator.embeddings.exchanges.base import Feature, Request, with_gradients_to
from orchestrator.embeddings.exchanges.distinct import distinct_by_group
from orchestrator.embeddings.features import ColumnSelection, IdBatch, keyed_jagged, to_device
from orchestrator.embeddings.sharding import ModuleBuilder, TorchRecTable
from orchestrator.job.schema import Job
from orchestrator.library_logs import silence_fx_advice
from planner.microbatches import BatchSplit

silence_fx_advice()

#: The ids of one request are cut into so many of TorchRec's "samples", because fbgemm gives each to one thread or warp.
_SLOTS_PER_REQUEST = {"cpu": 4, "cuda": 1024}


@dataclass(frozen=True)
class _LocalIds:
    """What the worker keeps of a request, in order to turn the rows that come back into embeddings."""

    #: The size of each bag, as [feature, sample].
    lengths: np.ndarray
    #: For each id, feature after feature: its row's place among those that come back, its sample, and its weight.
    places: np.ndarray
    samples: np.ndarray
    weights: np.ndarray | None
    #: The microbatch of each sample.
    sample_parts: np.ndarray


class RowsExchange:
    """It serves tables of one padded width, since TorchRec allows no other in one collection."""

    def __init__(
        self, job: Job, features: Sequence[Feature], builder: ModuleBuilder, split: BatchSplit, device: torch.device
    ) -> None:
        self._features = features
        self._select = ColumnSelection(job, [feature.column for feature in features])
        self._split = split
        self._device = device
        names = dict.fromkeys(feature.table.name for feature in features)
        tables = [table for name in names for table in builder.tables[name]]
        self._keys = [table.alias for table in tables]
        self.module, self.kernels = self._build(builder, tables)

        #: For each feature, the first of TorchRec's tables that its table consists of, and the rows in that one.
        firsts = [builder.tables[feature.table.name][0] for feature in features]
        self._first_keys = np.array([self._keys.index(table.alias) for table in firsts])
        self._rows_per_key = np.array([table.placement.rows for table in firsts]) if len(tables) > len(names) else None

        # All workers make as many requests for each table as the one with the most subtrees. Some may be empty.
        self._requests = max(map(len, split.subtrees))
        first_parts = np.zeros((split.workers, self._requests), np.int32)
        for rank, subtrees in enumerate(split.subtrees):
            first_parts[rank, : len(subtrees)] = [subtree.start for subtree in subtrees]
        self._slots = _SLOTS_PER_REQUEST[device.type]
        self._slot_parts = first_parts.repeat(self._slots) if split.microbatches else None

    def request(self, ids: IdBatch) -> Request:
        rank = dist.get_rank()
        sample_parts = self._split.part_of_each_sample(rank, ids.part_sizes)
        subtree_ends = [subtree.stop for subtree in self._split.subtrees[rank]]
        sample_subtrees = np.searchsorted(subtree_ends, sample_parts, side="right")

        lengths, values, weights = self._select(ids)
        lengths = lengths[:, : len(sample_parts)]
        samples = np.repeat(np.tile(np.arange(len(sample_parts)), len(lengths)), lengths.ravel())
        keys = self._first_keys.repeat(lengths.sum(axis=1))
        if self._rows_per_key is not None:
            shards, values = np.divmod(values, self._rows_per_key.repeat(lengths.sum(axis=1)))
            keys += shards
        requests = keys * self._requests + sample_subtrees[samples]
        distinct, counts, places = distinct_by_group(values, requests, len(self._keys) * self._requests)

        slot_ends = counts[:, None] * np.arange(self._slots + 1) // self._slots
        slot_lengths = np.diff(slot_ends).astype(np.int32).reshape(len(self._keys), -1)
        features = partial(keyed_jagged, self._keys, slot_lengths, distinct, None, self._device)
        local = _LocalIds(lengths, places, samples, weights, sample_parts)
        return Request(features, self._slot_parts, partial(self._read_output, local))

    def _build(self, builder: ModuleBuilder, tables: Sequence[TorchRecTable]) -> tuple[Any, list[Any]]:
        module = builder.unpooled(tables)
        return module, torchrec_private.kernels_of(module)

    def _rows_in(self, output: Any) -> Tensor:
        """The rows that were asked for, in the order of the request."""
        by_table = [output[key].values() for key in self._keys]
        return by_table[0] if len(by_table) == 1 else torch.cat(by_table)

    def _read_output(self, local: _LocalIds, output: Any) -> "RowsOutput":
        return RowsOutput(self._rows_in(output), self._features, local)


class RowsOutput:
    """It makes a vector for each bag, and where positions matter for each id. They lie feature after feature."""

    def __init__(self, rows: Tensor, features: Sequence[Feature], local: _LocalIds) -> None:
        self._rows = rows
        self._features = features
        self._local = local
        #: For each feature, where each sample's vectors start, and where the last one's end.
        self._starts: list[np.ndarray] = []
        ids_per_vector = []
        start = 0
        for feature, lengths in zip(features, local.lengths, strict=True):
            vectors_per_sample = lengths if feature.positional else np.ones_like(lengths)
            self._starts.append(start + np.concatenate([[0], vectors_per_sample.cumsum()]))
            ids_per_vector.append(np.ones(lengths.sum(), lengths.dtype) if feature.positional else lengths)
            start = int(self._starts[-1][-1])
        self._ids_per_vector = np.concatenate(ids_per_vector)

        places = to_device(local.places, rows.device)
        weights = None if local.weights is None else to_device(local.weights, rows.device)
        offsets = to_device(self._ids_per_vector.cumsum() - self._ids_per_vector, rows.device)
        self._vectors = torch.nn.functional.embedding_bag(
            places, rows.detach().float(), offsets, mode="sum", per_sample_weights=weights
        )
        self._gradient = torch.zeros_like(self._vectors) if rows.requires_grad else None

    def embeddings(self, samples: range) -> dict[str, Tensor]:
        places = [
            (slice(starts[samples.start], starts[samples.stop]), slice(feature.table.dim))
            for feature, starts in zip(self._features, self._starts, strict=True)
        ]
        sources = [self._vectors[place] for place in places]
        fresh = [torch.empty_like(source, memory_format=torch.contiguous_format) for source in sources]
        torch_private.copy_each(fresh, sources)

        def take(gradients: list[Tensor]) -> None:
            assert self._gradient is not None
            torch_private.add_to_each([self._gradient[place] for place in places], gradients)

        copies = with_gradients_to(take, fresh)
        return {feature.key: copy for feature, copy in zip(self._features, copies, strict=True)}

    def backward(self) -> None:
        assert self._gradient is not None
        for feature, starts in zip(self._features, self._starts, strict=True):
            if feature.rule.changes_anything:
                feature.rule.apply(self._gradient[starts[0] : starts[-1]])
        vectors = np.repeat(np.arange(len(self._ids_per_vector)), self._ids_per_vector)
        entries = Entries(vectors, self._local.places, self._local.samples, self._local.weights)
        self._rows.backward(sum_in_order(self._gradient, entries, self._local.sample_parts, len(self._rows)))
