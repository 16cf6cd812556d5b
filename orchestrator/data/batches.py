"""One worker's share of each step, fetched ahead of the training loop."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from orchestrator.data import records, statistics
from orchestrator.data.cache import CacheReader
from orchestrator.data.dataset import Split, Statistics
from orchestrator.data.layout import Layout
from orchestrator.data.order import SampleOrder
from orchestrator.job.data import Data
from orchestrator.store import Store

_PREFETCHED = 2
Item = TypeVar("Item")


@dataclass(frozen=True)
class Batch:
    labels: np.ndarray
    dense: np.ndarray
    #: [column, slot]. Every worker has as many slots, as TorchRec needs; those past its samples are empty.
    lengths: np.ndarray
    ids: np.ndarray
    global_samples: int
    #: For the ids of the weighted columns.
    id_weights: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    #: [sample, 1]
    sample_weights: np.ndarray | None = None
    users: np.ndarray | None = None

    @property
    def samples(self) -> int:
        return len(self.dense)


def as_batch(
    layout: Layout,
    data: Data,
    measured: Statistics,
    words: np.ndarray,
    lengths: np.ndarray,
    ids: np.ndarray,
    id_weights: np.ndarray,
    global_samples: int,
) -> Batch:
    """`words` has the head of each sample's record."""
    cuts = np.cumsum([len(layout.labels), bool(layout.weight), bool(layout.user)])
    labels, weights, users, dense = np.split(words, cuts, axis=1)
    return Batch(
        labels=labels.copy(),
        dense=statistics.apply(dense, data, measured),
        lengths=lengths,
        ids=ids,
        global_samples=global_samples,
        id_weights=id_weights,
        sample_weights=weights.copy() if layout.weight else None,
        users=users[:, 0].copy().view(np.uint32) if layout.user else None,
    )


def read_batches(
    store: Store, split: Split, data: Data, order: SampleOrder, steps: range, rank: int, workers: int, read_ahead: int
) -> Iterator[Batch]:
    """A batch for each of `steps`. The records of `read_ahead` steps are read in one go."""
    reader, layout = CacheReader(store, split.dataset), split.dataset.layout
    columns = layout.id_columns
    table_rows = np.array([column.table_rows for column in columns] + [2**32 for column in columns if column.weights])
    step = steps.start
    while step < steps.stop:
        epoch, within = divmod(step, order.steps_per_epoch)
        count = min(read_ahead - within % read_ahead, order.steps_per_epoch - within, steps.stop - step)
        shares = [order.share(step + ahead, rank, workers) for ahead in range(count)]
        positions = np.concatenate([np.arange(share.start, share.stop) for share in shares])
        words, starts = reader.fetch(order.rows_at(epoch, positions))
        for own in np.split(starts, np.cumsum([len(share) for share in shares[:-1]], dtype=np.int64)):
            samples = order.samples_in(step)
            bits, lengths, ids = records.unpack(words, own, layout.words, table_rows, -(-samples // workers))
            ids, weights = np.split(ids, [lengths[: len(columns)].sum()])
            bags = lengths[: len(columns)], ids, weights.astype(np.uint32).view(np.float32)
            yield as_batch(layout, data, split.statistics, bits.view(np.float32), *bags, samples)
            step += 1


class Prefetcher(Iterator[Item]):
    """Keeps a few items ready, from a thread of its own."""

    def __init__(self, items: Iterator[Item]) -> None:
        self._items = items
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._ready = deque(self._thread.submit(self._make) for _ in range(_PREFETCHED))

    def __next__(self) -> Item:
        self._ready.append(self._thread.submit(self._make))
        item = self._ready.popleft().result()
        if item is None:
            raise StopIteration
        return item

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _make(self) -> Item | None:
        return next(self._items, None)
