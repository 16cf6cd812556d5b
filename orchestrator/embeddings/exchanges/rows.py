"""The rows exchange, on TorchRec's `EmbeddingCollection`: the owner sends each row that a worker asks for.

The worker asks for an id once, however often it recurs, then pools the rows or keeps them as a sequence, and sends one
summed gradient back. The cost therefore depends neither on padding nor on how a table is split.

To TorchRec, a table is one feature. A worker asks once for each of its subtrees of microbatches, of which there is
usually one. If there are more, an id is asked for in each, so that the owner can finish the sum in the tree's order.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.embeddings.backends.ordered_sum import Entries, sum_in_order
from orchestrator.embeddings.exchanges.base import GradientRule, Request
from orchestrator.embeddings.exchanges.distinct import distinct_by_group
from orchestrator.embeddings.features import ColumnSelection, IdBatch, keyed_jagged, to_device
from orchestrator.embeddings.sharding import ModuleBuilder
from orchestrator.job.schema import Job
from planner.microbatches import BatchSplit

# TorchRec's EmbeddingCollection calls a function of torch.fx that logs advice to its caller, which users cannot follow.
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)

#: The ids of one request are cut into so many of TorchRec's "samples", because fbgemm gives each to one thread or warp.
_SLOTS_PER_REQUEST = {"cpu": 4, "cuda": 1024}


@dataclass(frozen=True)
class _Column:
    name: str
    #: The number of its table among those of this exchange.
    table: int
    dim: int
    positional: bool
    rule: GradientRule


@dataclass(frozen=True)
class _LocalIds:
    """What the worker keeps of a request, in order to turn the rows that come back into embeddings."""

    #: The size of each bag, as [column, sample].
    lengths: np.ndarray
    #: For each id, column after column: its row's place among those that come back, its sample, and its weight.
    places: np.ndarray
    samples: np.ndarray
    weights: np.ndarray | None
    #: The microbatch of each sample.
    sample_parts: np.ndarray


class RowsExchange:
    """It serves tables of one padded width, since TorchRec allows no other in one collection."""

    def __init__(
        self,
        job: Job,
        tables: Sequence[str],
        builder: ModuleBuilder,
        split: BatchSplit,
        rules: Mapping[str, GradientRule],
        device: torch.device,
    ) -> None:
        self._columns = [
            _Column(name, number, job.dim_of(table), job.columns[name].positional, rules[table])
            for number, table in enumerate(tables)
            for name in job.columns_of(table)
        ]
        self._select = ColumnSelection(job, [column.name for column in self._columns])
        self._keys = [builder.aliases[table] for table in tables]
        self._split = split
        self._device = device
        self.module = builder.unpooled({table: [key] for table, key in zip(tables, self._keys, strict=True)})

        # All workers make as many requests for each table as the one with the most subtrees. Some may be empty.
        self._requests = max(map(len, split.subtrees))
        first_parts = np.zeros((split.workers, self._requests), np.int32)
        for rank, subtrees in enumerate(split.subtrees):
            first_parts[rank, : len(subtrees)] = [subtree.start for subtree in subtrees]
        self._slots = _SLOTS_PER_REQUEST[device.type]
        self._slot_parts = first_parts.repeat(self._slots) if split.microbatches else None

    def request(self, ids: IdBatch) -> Request:
        rank = dist.get_rank()
        sample_parts = self._split.part_of_each_sample(rank, ids.global_samples)
        subtree_ends = [subtree.stop for subtree in self._split.subtrees[rank]]
        sample_subtrees = np.searchsorted(subtree_ends, sample_parts, side="right")

        lengths, values, weights = self._select(ids)
        lengths = lengths[:, : len(sample_parts)]
        samples = np.repeat(np.tile(np.arange(len(sample_parts)), len(lengths)), lengths.ravel())
        tables = np.repeat([column.table for column in self._columns], lengths.sum(axis=1))
        requests = tables * self._requests + sample_subtrees[samples]
        distinct, counts, places = distinct_by_group(values, requests, len(self._keys) * self._requests)

        slot_ends = counts[:, None] * np.arange(self._slots + 1) // self._slots
        slot_lengths = np.diff(slot_ends).astype(np.int32).reshape(len(self._keys), -1)
        features = partial(keyed_jagged, self._keys, slot_lengths, distinct, None, self._device)
        local = _LocalIds(lengths, places, samples, weights, sample_parts)
        return Request(features, self._slot_parts, partial(self._read_output, local))

    def _read_output(self, local: _LocalIds, output: Mapping[str, Any]) -> "RowsOutput":
        by_table = [output[key].values() for key in self._keys]
        return RowsOutput(by_table[0] if len(by_table) == 1 else torch.cat(by_table), self._columns, local)


class RowsOutput:
    """It makes a vector for each bag, and where positions matter for each id. They lie column after column."""

    def __init__(self, rows: Tensor, columns: Sequence[_Column], local: _LocalIds) -> None:
        self._rows = rows
        self._columns = columns
        self._local = local
        #: For each column, where each sample's vectors start, and where the last one's end.
        self._starts: list[np.ndarray] = []
        ids_per_vector = []
        start = 0
        for column, lengths in zip(columns, local.lengths, strict=True):
            vectors_per_sample = lengths if column.positional else np.ones_like(lengths)
            self._starts.append(start + np.concatenate([[0], vectors_per_sample.cumsum()]))
            ids_per_vector.append(np.ones(lengths.sum(), lengths.dtype) if column.positional else lengths)
            start = int(self._starts[-1][-1])
        self._ids_per_vector = np.concatenate(ids_per_vector)

        self._places = to_device(local.places, rows.device)
        self._weights = None if local.weights is None else to_device(local.weights, rows.device)
        offsets = to_device(self._ids_per_vector.cumsum() - self._ids_per_vector, rows.device)
        self._vectors = torch.nn.functional.embedding_bag(
            self._places, rows.detach().float(), offsets, mode="sum", per_sample_weights=self._weights
        )
        self._gradient = torch.zeros_like(self._vectors) if rows.requires_grad else None
        self._leaves: list[tuple[slice, Tensor]] = []

    def embeddings(self, samples: range) -> dict[str, Tensor]:
        self._leaves = []
        embeddings = {}
        for column, starts in zip(self._columns, self._starts, strict=True):
            own = slice(starts[samples.start], starts[samples.stop])
            leaf = self._vectors[own, : column.dim].requires_grad_()
            self._leaves.append((own, leaf))
            embeddings[column.name] = leaf.clone(memory_format=torch.contiguous_format)
        return embeddings

    def collect_gradients(self) -> None:
        assert self._gradient is not None
        for column, (own, leaf) in zip(self._columns, self._leaves, strict=True):
            if leaf.grad is not None:
                column.rule.apply(leaf.grad)
                self._gradient[own, : column.dim] = leaf.grad

    def backward(self) -> None:
        assert self._gradient is not None
        device = self._rows.device
        vectors = np.repeat(np.arange(len(self._ids_per_vector)), self._ids_per_vector)
        entries = Entries(
            to_device(vectors, device), self._places, to_device(self._local.samples, device), self._weights
        )
        self._rows.backward(sum_in_order(self._gradient, entries, self._local.sample_parts, len(self._rows)))
