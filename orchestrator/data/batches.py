"""One worker's share of a step, and how it is built from records."""

from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np
import xxhash

from orchestrator.data import groups, records, statistics
from orchestrator.data.dataset import Statistics
from orchestrator.data.layout import Layout
from orchestrator.job.data import Data
from planner.microbatches import BatchSplit

_PREFETCHED = 2
Item = TypeVar("Item")


@dataclass(frozen=True)
class Contents:
    """The queries and items in a microbatch of a task that finds items. `tasks/retrieval/layout.py` arranges them."""

    queries: int
    #: The table row of each item. In training, the targets come first, and then the sampled negatives.
    item_rows: np.ndarray
    #: In training: the weight of each target's loss, and the places of the items that serve as negatives.
    target_weights: np.ndarray | None = None
    negatives: np.ndarray | None = None
    #: In training, for each item: the logarithm of how often it is expected to be among the negatives.
    log_frequencies: np.ndarray | None = None


@dataclass(frozen=True)
class Batch:
    """One worker's samples for one step. `lengths`, `ids` and `id_weights` are laid out as in a KeyedJaggedTensor."""

    #: Shape [sample, label]. A class is its number, and a label that a row lacks is NaN.
    labels: np.ndarray
    #: Shape [sample, dense feature].
    dense: np.ndarray
    #: The number of ids in each bag, with shape [column, slot]. TorchRec needs the same number of slots on every
    #: worker, so a worker with fewer samples has empty bags at the end.
    lengths: np.ndarray
    #: The table rows to look up, column after column.
    ids: np.ndarray
    #: The number of samples in each of this step's microbatches, also in those of the other workers.
    part_sizes: np.ndarray
    #: A weight for each id of the columns that have weights.
    id_weights: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    #: Shape [sample, 1], if the job has a weight column.
    sample_weights: np.ndarray | None = None
    #: The hash of each sample's user, if the job has `evaluation.user_column`.
    users: np.ndarray | None = None
    #: The hash of each sample's group, if the job has `data.group`.
    group_hashes: np.ndarray | None = None
    #: The values of each of `data.extra_columns`.
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    #: For a task that finds items: the contents of each microbatch that has any, by the place of its first sample.
    contents: Mapping[int, Contents] | None = None
    #: The samples that such a task has added to `part_sizes`, to look up items with.
    added_samples: int = 0

    @property
    def samples(self) -> int:
        return len(self.dense)

    @property
    def global_samples(self) -> int:
        return int(self.part_sizes.sum()) - self.added_samples

    def has_work(self, samples: range) -> bool:
        """Whether the model has anything to do in the microbatch that has these samples."""
        return bool(samples) and (self.contents is None or samples.start in self.contents)

    def microbatch(self, samples: range) -> "Microbatch":
        own = slice(samples.start, samples.stop)
        return Microbatch(
            labels=self.labels[own],
            dense=self.dense[own],
            sample_weights=None if self.sample_weights is None else self.sample_weights[own],
            users=None if self.users is None else self.users[own],
            group_sizes=None if self.group_hashes is None else groups.Runs.of(self.group_hashes[own]).sizes,
            columns={name: values[own] for name, values in self.columns.items()},
            contents=self.contents.get(samples.start) if self.contents else None,
        )


@dataclass(frozen=True)
class Microbatch:
    """Some neighbouring samples of a batch, without their ids."""

    labels: np.ndarray
    dense: np.ndarray
    sample_weights: np.ndarray | None
    users: np.ndarray | None
    #: The number of samples in each group. A group's samples are neighbours, and all of them are here.
    group_sizes: np.ndarray | None
    columns: Mapping[str, np.ndarray]
    contents: Contents | None

    @property
    def group_numbers(self) -> np.ndarray:
        """The number of each sample's group, from 0. The job must have groups."""
        assert self.group_sizes is not None
        return np.repeat(np.arange(len(self.group_sizes)), self.group_sizes)


def as_batch(
    layout: Layout,
    data: Data,
    measured: Statistics,
    words: np.ndarray,
    lengths: np.ndarray,
    ids: np.ndarray,
    id_weights: np.ndarray,
    part_sizes: np.ndarray,
) -> Batch:
    """Builds a batch. `words` has a row for each sample, with what `Layout.word_counts` lists as float32."""
    bounds = pairwise([0, *accumulate(layout.word_counts[:-1]), None])
    labels, weights, users, _, extra, dense = (words[:, start:stop] for start, stop in bounds)
    return Batch(
        labels=labels.copy(),
        dense=statistics.apply(dense, data, measured),
        lengths=lengths,
        ids=ids,
        part_sizes=part_sizes,
        id_weights=id_weights,
        sample_weights=weights.copy() if layout.weight else None,
        users=users[:, 0].copy().view(np.uint32) if layout.user else None,
        group_hashes=groups.hashes_in(words.T, layout) if layout.group else None,
        columns=dict(zip(layout.extra_columns, extra.T.copy(), strict=True)),
    )


@dataclass(frozen=True)
class Unpacker:
    """Builds one worker's batches from records."""

    layout: Layout
    data: Data
    statistics: Statistics
    split: BatchSplit
    #: The job's seed in training, where it decides which rare ids count as unknown. In an evaluation none does.
    seed: int | None = None

    def batch(self, words: np.ndarray, starts: np.ndarray, part_sizes: np.ndarray, step: int) -> Batch:
        """Builds a batch from the records that begin at `starts` in `words`."""
        columns = self.layout.id_columns
        # A record stores the weights of ids as further bags after the ids, in which any 32 bits are valid.
        limits = [column.table_rows for column in columns] + [2**32 for column in columns if column.weights]
        slots = self.split.largest_share(part_sizes)
        float_bits, lengths, values = records.unpack(words, starts, self.layout.words, np.array(limits), slots)

        id_lengths = lengths[: len(columns)]
        ends = id_lengths.sum(axis=1).cumsum()
        ids, weight_bits = np.split(values, [ends[-1]])
        for number, column in enumerate(columns):
            if column.unknown_rate:
                key = np.uint64(xxhash.xxh64_intdigest(f"{self.seed} {step} {column.name}".encode()))
                own = ids[ends[number - 1] if number else 0 : ends[number]]
                records.hide_rare_ids(own, 0 if self.seed is None else column.unknown_rate, key)
        id_weights = weight_bits.astype(np.uint32).view(np.float32)
        floats = float_bits.view(np.float32)
        return as_batch(self.layout, self.data, self.statistics, floats, id_lengths, ids, id_weights, part_sizes)


class Prefetcher(Iterator[Item]):
    """An iterator that computes the next few items of another one in a background thread."""

    def __init__(self, items: Iterator[Item]) -> None:
        self._items = items
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._ready = deque(self._thread.submit(self._next_or_none) for _ in range(_PREFETCHED))

    def __next__(self) -> Item:
        self._ready.append(self._thread.submit(self._next_or_none))
        item = self._ready.popleft().result()
        if item is None:
            raise StopIteration
        return item

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _next_or_none(self) -> Item | None:
        return next(self._items, None)
