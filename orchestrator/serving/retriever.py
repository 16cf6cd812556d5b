"""Runs an exported model of a task that finds items on decoded rows: vectors, recommendations and metrics."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from orchestrator.data import statistics
from orchestrator.data.bags import Bags
from orchestrator.data.batches import Batch
from orchestrator.data.decode import Skipped
from orchestrator.data.layout import Layout
from orchestrator.data.pieces import Piece
from orchestrator.errors import UserError
from orchestrator.job.task import ITEMS_IN_TILE, queries_at_once
from orchestrator.serving import raw_ids
from orchestrator.serving.export_reader import ExportReader
from orchestrator.serving.new_items import as_table_rows
from orchestrator.serving.sides import Side
from orchestrator.tasks.batch import TaskBatch
from orchestrator.tasks.retrieval.catalogue import Catalogue
from orchestrator.tasks.retrieval.examples import as_queries, examples_of
from orchestrator.tasks.retrieval.layout import Part, as_batch, samples_for_items
from orchestrator.tasks.retrieval.metrics import MISS, RecallMetrics
from orchestrator.tasks.retrieval.samples import Samples
from orchestrator.tasks.retrieval.task import RetrievalTask
from orchestrator.tasks.retrieval.top_k import NO_ITEM, TopK, chunks_of, ranks_of, scores_of
from planner.microbatches import BatchSplit

_QUERIES_IN_BATCH = 512
#: The vectors of the catalogue's first items are kept, up to this size. The others are computed for each pass.
_KEPT_BYTES = 2**28


class Retriever:
    def __init__(
        self, reader: ExportReader, task: RetrievalTask, look_up: Callable[[Batch], dict[str, Tensor]]
    ) -> None:
        self._reader = reader
        self._job = reader.job
        self._task = task
        self._look_up = look_up
        self._trained = reader.catalogue()
        self.use_own_catalogue()

    def use_own_catalogue(self) -> None:
        self._use(self._trained, None)

    def use_catalogue(self, layout: Layout, pieces: Iterable[Piece], skipped: Skipped) -> None:
        self._use(*raw_ids.listed_items(self._job, self._trained, layout, pieces, skipped, self._samples))

    def _use(self, catalogue: Catalogue, ids: pa.Array | None) -> None:
        self._catalogue = catalogue
        #: The raw id of each item by position, and the position of each rank. They are found on first use.
        self._ids = ids
        self._by_rank: np.ndarray | None = None
        self._kept_vectors: dict[range, Tensor] = {}

    @property
    def has_own_catalogue(self) -> bool:
        return self._catalogue is self._trained

    def vectors(self, side: Side, layout: Layout, floats: np.ndarray, bags: Sequence[Bags]) -> np.ndarray:
        samples = self._samples(layout, floats, bags)
        return (
            self._item_vectors(samples) if side == "item" else self._query_vectors(as_queries(self._job, samples)[0])
        ).numpy()

    def all_items(self) -> Iterator[tuple[pa.Array, np.ndarray]]:
        """Yields the raw ids and the vectors of the catalogue's items, a chunk at a time."""
        for chunk in chunks_of(self._catalogue):
            yield self._raw_ids()[chunk.start : chunk.stop], self._vectors_of(chunk).numpy()

    def recommend(self, layout: Layout, floats: np.ndarray, bags: Sequence[Bags], k: int) -> tuple[pa.Array, pa.Array]:
        """Returns each query's list of items, and that of their scores."""
        if isinstance(k, bool) or not isinstance(k, int | np.integer) or k < 1:
            raise UserError(f"k is the number of items for each row, which is at least 1, and not {k!r:.60}.")
        ids = self._raw_ids()
        counts, keys = [np.zeros(1, np.int64)], [torch.empty(0, dtype=torch.int64)]
        for _, best in self._search(*as_queries(self._job, self._samples(layout, floats, bags)), k):
            is_item = best.keys > NO_ITEM
            counts.append(is_item.sum(dim=1).numpy())
            keys.append(best.keys[is_item])
        offsets, found = np.concatenate(counts).cumsum(), torch.cat(keys)
        items = ids.take(self._positions_by_rank()[ranks_of(found).numpy()])
        scores = scores_of(found).numpy()
        return pa.LargeListArray.from_arrays(offsets, items), pa.LargeListArray.from_arrays(offsets, scores)

    def scores_of_targets(
        self, layout: Layout, floats: np.ndarray, bags: Sequence[Bags], shared: Collection[str] = ()
    ) -> np.ndarray:
        """The score of each row's item, or of its sequence's last one. It is NaN if a row cannot be predicted from.

        The `shared` columns are the same in all rows. If the whole query is, its vector is computed once.
        """
        examples = examples_of(self._job, self._samples(layout, floats, bags))
        scores = np.full(floats.shape[1], np.nan)
        if examples.queries:
            query_columns = {*self._job.query_columns, *self._job.data.dense} - {*self._job.task.item_features}
            queries = examples.queries.take(np.arange(1)) if query_columns.issubset(shared) else examples.queries
            products = self._query_vectors(queries) * self._item_vectors(examples.targets)
            scores[examples.kept] = products.sum(dim=1).numpy()
        return scores

    def add_metrics(self, metrics: RecallMetrics, layout: Layout, floats: np.ndarray, bags: Sequence[Bags]) -> None:
        examples = examples_of(self._job, self._samples(layout, floats, bags))
        metrics.short_rows += floats.shape[1] - len(examples.kept)
        all_targets = self._catalogue.position_of(examples.targets.bags[self._job.task.item_column].rows)
        for block, best in self._search(examples.queries, examples.seen, max(metrics.cutoffs)):
            targets = all_targets[block]
            keys = best.keys_of_targets(targets)
            ranks = best.count_above(keys).masked_fill(keys == NO_ITEM, MISS).numpy()
            metrics.add(ranks, self._catalogue, targets, best.seen_positions, best.seen_by)

    def prepare(self) -> None:
        """Computes now what the first `recommend` would keep for the later ones."""
        if self.has_own_catalogue and self._job.tables[self._job.item_table].ids == "hash":
            return
        self._raw_ids()
        self._positions_by_rank()
        for chunk in chunks_of(self._catalogue):
            self._vectors_of(chunk)
            if chunk not in self._kept_vectors:
                break

    def _positions_by_rank(self) -> np.ndarray:
        if self._by_rank is None:
            self._by_rank = np.argsort(self._catalogue.ranks_at(np.arange(len(self._catalogue))))
        return self._by_rank

    def _raw_ids(self) -> pa.Array:
        if self._ids is None:
            self._ids = raw_ids.ids_of_table(self._reader, self._catalogue)
        return self._ids

    def _samples(self, layout: Layout, floats: np.ndarray, bags: Sequence[Bags]) -> Samples:
        data = self._job.data.model_copy(update={"dense": tuple(name for name, _ in layout.dense)})
        pairs = zip(layout.id_columns, bags, strict=True)
        by_column = {column.name: replace(own, rows=own.rows.astype(np.int64)) for column, own in pairs}
        return Samples(statistics.apply(floats.T, data, self._reader.statistics), by_column)

    def _search(self, queries: Samples, seen: Bags, k: int) -> Iterator[tuple[np.ndarray, TopK]]:
        """Yields blocks of the queries' numbers, each with their best items."""
        for block in _blocks(len(queries), queries_at_once(min(k, len(self._catalogue) or 1))):
            best = TopK(self._catalogue, self._query_vectors(queries.take(block)), seen.take(block), k)
            for chunk in chunks_of(self._catalogue):
                best.add(chunk, self._vectors_of(chunk))
            yield block, best

    def _vectors_of(self, chunk: range) -> Tensor:
        vectors = self._kept_vectors.get(chunk)
        if vectors is None:
            vectors = self._item_vectors(self._catalogue.items_at(np.arange(chunk.start, chunk.stop)))
            if chunk.stop * vectors[0].nbytes <= _KEPT_BYTES:
                self._kept_vectors[chunk] = vectors
        return vectors

    def _query_vectors(self, queries: Samples) -> Tensor:
        """An empty sequence has a vector of zeros. All items then tie, and the most popular come first."""
        sequence = self._job.task.sequence
        filled = np.flatnonzero(queries.bags[sequence].lengths) if sequence else np.arange(len(queries))
        parts = [Part.of_queries(queries.take(filled[block])) for block in _blocks(len(filled), _QUERIES_IN_BATCH)]
        return self._scattered([self._run(self._task.query_vectors, part) for part in parts], filled, len(queries))

    def _item_vectors(self, items: Samples) -> Tensor:
        """A row without an item has a vector of zeros."""
        filled = np.flatnonzero(items.bags[self._job.task.item_column].lengths)
        parts = [Part.of_items(self._job, items.take(filled[block])) for block in _blocks(len(filled), ITEMS_IN_TILE)]
        return self._scattered([self._run(self._task.item_vectors, part) for part in parts], filled, len(items))

    def _scattered(self, vectors: Sequence[Tensor], places: np.ndarray, count: int) -> Tensor:
        width = vectors[0].shape[1] if vectors else self._width()
        found = torch.zeros(count, width)
        if vectors:
            found[places] = torch.cat(list(vectors))
        return found

    def _width(self) -> int:
        return self._vectors_of(range(1)).shape[1] if len(self._catalogue) else self._job.dim_of(self._job.item_table)

    @torch.no_grad()
    def _run(self, encode: Callable[[TaskBatch, dict[str, Tensor]], Tensor], part: Part) -> Tensor:
        samples = part.contents.queries or samples_for_items(self._job, len(part.contents.item_rows))
        batch = as_batch(self._job, [part], np.array([samples]), BatchSplit(1), 0)
        batch = replace(batch, ids=as_table_rows(batch.ids))
        return encode(TaskBatch(self._job, batch), self._look_up(batch))


def _blocks(count: int, size: int) -> list[np.ndarray]:
    return [np.arange(start, min(start + size, count)) for start in range(0, count, size)]
