"""Runs the model on a microbatch's queries and items, and computes the softmax over its negatives."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.data.batches import Contents
from orchestrator.errors import UserError
from orchestrator.job.schema import Job
from orchestrator.models.build import model_code
from orchestrator.tasks import sequences
from orchestrator.tasks.base import Forward, Task
from orchestrator.tasks.batch import TaskBatch
from orchestrator.tasks.retrieval.softmax import SampledSoftmax, accidental_hits


class RetrievalTask(Task):
    """The model's `forward` is the query's tower, and its `encode_item` the item's. By default, an item is its row."""

    def __init__(self, job: Job, model: nn.Module) -> None:
        super().__init__(job, model)
        self._query_columns = job.query_columns
        self._item_columns = job.item_columns
        self._query_dense_places = job.query_dense_places
        self._item_dense_places = job.item_dense_places
        self._encode_item = getattr(model, "encode_item", None) is not None
        if job.task.item_features and not self._encode_item:
            raise UserError("task.item_features need an item tower. Give the model encode_item(dense, embeddings).")
        for method in ("sample_loss", "batch_metrics"):
            if hasattr(model, method):
                raise UserError(f"A {job.task.type} task would never call the model's {method}. Remove it.")

    def encode_dense(self, dense: Tensor) -> None:
        """Only some of the samples and features are the queries', so `_call` encodes them later."""

    def forward(self, batch: TaskBatch, looked_up: Mapping[str, Tensor], encoded: Any = None) -> Forward:
        contents = _contents_of(batch)
        assert contents.negatives is not None and contents.log_frequencies is not None
        queries, query_batch = self._encode_queries(batch, looked_up)
        items = self.item_vectors(batch, looked_up)
        check_widths(queries, items)
        targets = items[: len(queries)]
        places = batch.tensor(contents.negatives)
        negatives = items.index_select(0, places)  # no place recurs, so even a GPU adds no gradients in varying order

        scaled = queries / (self._job.task.temperature or 1)
        corrections = batch.tensor(-contents.log_frequencies)
        own_logits = (scaled * targets).sum(dim=1) + corrections[: len(queries)]
        hits = accidental_hits(contents.item_rows[: len(queries)], contents.item_rows[contents.negatives])
        losses = SampledSoftmax.apply(own_logits, scaled, negatives, corrections[places], batch.tensor(hits))
        outputs = {"losses": losses, "queries": queries, "targets": targets, "negatives": negatives}
        return Forward(own_logits[:, None], outputs, query_batch)

    def losses(self, forward: Forward) -> Tensor:
        target_weights = _contents_of(forward.batch).target_weights
        assert target_weights is not None
        weights = forward.batch.tensor(target_weights)
        if not callable(batch_loss := getattr(self.dense, "batch_loss", None)):
            return weights * forward.outputs["losses"]
        with model_code():
            losses = batch_loss(forward.outputs, forward.batch)
        if not isinstance(losses, Tensor) or losses.shape not in ((), weights.shape):
            raise UserError(
                f"batch_loss returned {_shown(losses)}. Return a scalar, or shape [{len(weights)}] for the targets."
            )
        return weights * losses

    def query_vectors(self, batch: TaskBatch, looked_up: Mapping[str, Tensor]) -> Tensor:
        """Returns the vector with which each of the microbatch's queries searches the catalogue."""
        return self._encode_queries(batch, looked_up)[0]

    def item_vectors(self, batch: TaskBatch, looked_up: Mapping[str, Tensor]) -> Tensor:
        return self.call_item_tower(*self._item_inputs(batch, looked_up))

    def call_item_tower(self, dense: Tensor, embeddings: dict[str, Tensor]) -> Tensor:
        if not self._encode_item:
            return self.normalized(embeddings[self._item_columns[0]])
        with self._calling_model(dense):
            vectors = self.dense.encode_item(dense, embeddings)  # type: ignore[operator]
        return self.normalized(_checked(vectors, "encode_item", len(dense), "items"))

    def _item_inputs(self, batch: TaskBatch, looked_up: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        items = batch.first(len(_contents_of(batch).item_rows))
        embeddings, _ = self._finish_pooling(items, items.cut(looked_up, self._item_columns), is_jagged=False)
        return items.tensor(items.arrays.dense[:, self._item_dense_places]), embeddings

    def _encode_queries(self, batch: TaskBatch, looked_up: Mapping[str, Tensor]) -> tuple[Tensor, TaskBatch]:
        """Returns a vector for each target, and the queries' part of the microbatch."""
        queries = batch.first(_contents_of(batch).queries)
        own = queries.cut(looked_up, self._query_columns)
        embeddings, offsets = self._finish_pooling(queries, own, self.takes_offsets)
        queries = queries.with_embeddings(embeddings)
        dense = queries.tensor(queries.arrays.dense[:, self._query_dense_places])
        returned = self.call_query_tower(dense, queries, offsets)
        return self.normalized(self._by_target(returned, queries, own)), queries

    def call_query_tower(self, dense: Tensor, queries: TaskBatch, offsets: dict[str, Tensor]) -> Any:
        """Returns what the model does, which has been neither checked nor normalized."""
        with self._calling_model(dense):
            return self._call(dense, queries, offsets, Task.encode_dense(self, dense))

    def _by_target(self, returned: object, queries: TaskBatch, looked_up: Mapping[str, Tensor]) -> Tensor:
        return _checked(returned, "The model", len(queries), "batch")

    def normalized(self, vectors: Tensor) -> Tensor:
        vectors = vectors.float()
        return nn.functional.normalize(vectors, dim=1) if self._job.task.similarity == "cosine" else vectors


class NextItemTask(RetrievalTask):
    """The model's `forward` returns a vector for each event, with which it searches for the item after that event."""

    def __init__(self, job: Job, model: nn.Module) -> None:
        super().__init__(job, model)
        # Batch norm mixes all events a little, as its user would expect.
        has_batch_norm = any("BatchNorm" in type(layer).__name__ for layer in model.modules())
        self._may_read_ahead = ":" in job.model.use and not has_batch_norm

    def _check_causal(self, vectors: Tensor, rows: Tensor, lengths: Tensor) -> None:
        """Refuses an encoder that sees the items it should predict. This tries one microbatch of real data."""
        if not rows.requires_grad or rows.is_meta or len(rows) == len(lengths):
            return
        self._may_read_ahead = False
        if _depends_on_later_events(vectors, rows, lengths.cumsum(0) - lengths):
            raise UserError(
                "The model's vector for an event depends on later events, so it sees what it should predict. "
                "Make it causal: mask its attention, and let any recurrent layer run in one direction."
            )

    def query_vectors(self, batch: TaskBatch, looked_up: Mapping[str, Tensor]) -> Tensor:
        vectors, queries = self._encode_queries(batch, looked_up)
        return vectors[queries.lengths[self._item_columns[0]].cumsum(0) - 1]

    def _item_inputs(self, batch: TaskBatch, looked_up: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        (column,) = self._item_columns
        rows = looked_up[column][len(looked_up[column]) - len(_contents_of(batch).item_rows) :]
        return rows.new_empty(len(rows), 0), {column: rows}

    def _by_target(self, returned: object, queries: TaskBatch, looked_up: Mapping[str, Tensor]) -> Tensor:
        (column,) = self._item_columns
        events, length = len(looked_up[column]), self._job.sequences[column]
        if isinstance(returned, Tensor) and returned.dim() == 3 and returned.shape[:2] == (len(queries), length):
            returned = sequences.jagged(returned, queries.lengths[column], events)
        vectors = _checked(returned, "The model", events, f"batch, {length}, dim], or if jagged [events")
        if self._may_read_ahead:
            self._check_causal(vectors, looked_up[column], queries.lengths[column])
        return vectors


def _depends_on_later_events(vectors: Tensor, rows: Tensor, firsts: Tensor) -> bool:
    """Whether the vectors of the sequences' first events have a gradient, beyond rounding, at any other event."""
    selected = torch.zeros_like(vectors)
    selected[firsts] = torch.linspace(-1, 2, vectors.shape[1]).to(vectors)
    try:
        (gradient,) = torch.autograd.grad(vectors, rows, selected, retain_graph=True)
    except RuntimeError:  # it does not use the items, or its activation checkpoints allow no such call
        return False
    sizes = gradient.abs().amax(dim=1)
    return bool(sizes.index_fill(0, firsts, 0).max() > 1e-3 * sizes.max())


def check_widths(queries: Tensor, items: Tensor) -> None:
    if queries.shape[1] != items.shape[1]:
        raise UserError(
            f"The model's vectors for queries have {queries.shape[1]} values, and those for items have "
            f"{items.shape[1]}. Make them equally wide."
        )


def _contents_of(batch: TaskBatch) -> Contents:
    assert batch.arrays.contents is not None
    return batch.arrays.contents


def _checked(vectors: object, source: str, count: int, wanted: str) -> Tensor:
    if not isinstance(vectors, Tensor) or vectors.dim() != 2 or len(vectors) != count:
        raise UserError(f"{source} returned {_shown(vectors)}, and {count} vectors are needed. Return [{wanted}, dim].")
    return vectors


def _shown(value: object) -> str:
    return f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
