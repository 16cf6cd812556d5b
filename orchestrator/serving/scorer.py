"""Runs one step of a trained model on decoded rows. It needs torch, but neither Ray nor TorchRec."""

import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch

from orchestrator.data import groups
from orchestrator.data.bags import Bags
from orchestrator.data.batches import Batch, as_batch
from orchestrator.data.layout import Layout
from orchestrator.data.vocabulary import Vocabulary
from orchestrator.errors import UserError
from orchestrator.models.build import Factory, build_model, model_class
from orchestrator.models.products import speed_up
from orchestrator.serving.export import DENSE
from orchestrator.serving.export_reader import DEFAULT_MEMORY_BYTES, ExportReader
from orchestrator.serving.lookup import look_up
from orchestrator.serving.retriever import Retriever
from orchestrator.serving.sides import check_finds_items
from orchestrator.serving.weights import Weights
from orchestrator.tasks.batch import TaskBatch
from orchestrator.tasks.build import build_task
from orchestrator.tasks.metrics import predictions_of
from orchestrator.tasks.own_metrics import OwnMetrics
from orchestrator.tasks.ranking import RankingTask
from orchestrator.tasks.retrieval.task import RetrievalTask

_BATCH = 2048


class Scorer:
    """Its weights never change. A newer step gets a new one, which may share the tables' files with this one."""

    def __init__(
        self,
        reader: ExportReader,
        weights: Mapping[str, Weights],
        dense: bytes | None = None,
        factory: Factory | None = None,
    ) -> None:
        """The `dense` weights and the model's `factory` are by default those of the reader's files."""
        self.reader = reader
        self.job = reader.job
        self.weights = weights
        with _preserve_random_state():
            self.factory = factory or model_class(self.job, reader.model_code())
            self.task = build_task(self.job, build_model(self.job, self.factory))
        try:
            self.task.load_state_dict(safetensors.torch.load(dense or reader.store.get(DENSE)))
        except safetensors.SafetensorError:
            raise _damaged(reader, DENSE) from None
        except RuntimeError as error:
            raise UserError(f"{reader.store.location}/{DENSE} does not suit the model's code.\n{error}") from None
        speed_up(self.task.eval())
        #: The layout of the model's inputs.
        self.layout = reader.layout.without_labels()
        for column in self.layout.id_columns:
            if isinstance(column.vocabulary, Vocabulary):  # Open it now, before its files can be replaced.
                try:
                    column.vocabulary.open()
                except pa.ArrowInvalid:
                    raise _damaged(reader, reader.described["tables"][column.table]["vocabulary"]) from None
        # A method of this object would make a cycle, and a server's earlier scorers would then stay in memory.
        self._look_up = partial(look_up, self.job, weights)
        self._retriever = Retriever(reader, self.task, self._look_up) if isinstance(self.task, RetrievalTask) else None

    @staticmethod
    def of_export(location: str) -> "Scorer":
        reader = ExportReader(location)
        return Scorer(reader, reader.weights(DEFAULT_MEMORY_BYTES))

    @property
    def retriever(self) -> Retriever:
        check_finds_items(self.job)
        assert self._retriever is not None
        return self._retriever

    def predictions(self, floats: np.ndarray, bags: Sequence[Bags], shared: Collection[str] = ()) -> np.ndarray:
        """Returns the predictions with the shape [rows, outputs]. The `shared` columns are the same in all rows."""
        if self._retriever:
            return self._retriever.scores_of_targets(self.layout, floats, bags, shared)[:, None]
        parts = [self.logits(batch, shared=shared) for batch in self.batches(self.layout, floats, bags)]
        logits = np.concatenate([np.empty((0, self.job.data.outputs), np.float32), *parts])
        return predictions_of(self.job.data, logits)

    def batches(self, layout: Layout, floats: np.ndarray, bags: Sequence[Bags], size: int = _BATCH) -> Iterator[Batch]:
        """Splits decoded rows into batches. `floats` is [columns, rows], and `bags` has each id column's ids.

        If the layout has groups, none of them is divided.
        """
        cuts = [*range(0, floats.shape[1], size), floats.shape[1]]
        if layout.group:
            bounds = groups.Runs.of(groups.hashes_in(floats, layout)).bounds
            cuts = np.unique(bounds[bounds.searchsorted(cuts)]).tolist()
        for start, stop in pairwise(cuts):
            offsets = np.array([column.offsets[start : stop + 1] for column in bags])
            spans = list(zip(bags, map(slice, offsets[:, 0].tolist(), offsets[:, -1].tolist()), strict=True))
            id_weights = [column.weights[span] for column, span in spans if column.weights is not None]
            yield as_batch(
                layout,
                self.job.data,
                self.reader.statistics,
                floats[:, start:stop].T,
                (offsets[:, 1:] - offsets[:, :-1]).astype(np.int32),
                np.concatenate([column.rows[span] for column, span in spans], dtype=np.int64),
                np.concatenate([np.empty(0, np.float32), *id_weights]),
                np.array([stop - start]),
            )

    @torch.no_grad()
    def logits(self, batch: Batch, own_metrics: OwnMetrics | None = None, shared: Collection[str] = ()) -> np.ndarray:
        """Runs a ranking model. Adds to any `own_metrics`."""
        assert isinstance(self.task, RankingTask)
        forward = self.task(TaskBatch(self.job, batch), self._look_up(batch, shared))
        if own_metrics is not None:
            own_metrics.add(self.task.metric_values(forward))
        return forward.logits.numpy()


@contextmanager
def _preserve_random_state() -> Iterator[None]:
    """Restores the caller's random number generators, which building a model reseeds."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _damaged(reader: ExportReader, name: str) -> UserError:
    return UserError(f"{reader.store.location}/{name} is damaged. Copy it again, or export the run again.")
