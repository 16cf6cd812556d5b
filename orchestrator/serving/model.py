"""The model that `shardwise.load` returns, which scores raw rows."""

import math
import os
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from orchestrator.argument_names import names_arguments
from orchestrator.data import python_values
from orchestrator.data.decode import Skipped
from orchestrator.data.layout import Layout
from orchestrator.data.pieces import Piece
from orchestrator.data.python_rows import decode_rows, piece_of
from orchestrator.errors import UserError, warn
from orchestrator.job.schema import Job
from orchestrator.serving.export_reader import DEFAULT_MEMORY_BYTES, ExportReader
from orchestrator.serving.scorer import Scorer
from orchestrator.serving.sides import Side, catalogue_layout, item_column_names, side_layout
from orchestrator.serving.stored_code import code_notice
from orchestrator.serving.temporary_export import scratch_store
from orchestrator.serving.threads import check_threads, torch_threads
from orchestrator.serving.updates.apply import Update
from orchestrator.tasks.batch import TaskBatch

if TYPE_CHECKING:
    from torchrec import EmbeddingBagCollection, KeyedJaggedTensor

#: One model changes at a time. A lock of its own would keep a model from being pickled.
_CHANGING = threading.Lock()


class Recommendations(NamedTuple):
    """Both have a list for each row. The items are raw ids, as text."""

    items: list[list[str]]
    scores: list[list[float]]


class Model:
    """A trained model, loaded from an export.

    Tables are loaded into memory, smallest first, up to `memory_bytes`. The rows of the others are read on demand.
    """

    @names_arguments
    def __init__(
        self,
        folder: str | os.PathLike[str],
        memory_bytes: int = DEFAULT_MEMORY_BYTES,
        *,
        announce: bool = True,
        threads: int | None = None,
        verify_all: bool = False,
    ) -> None:
        """With `announce`, this prints to standard error which model code it runs, unless the model is built in.

        The weights that it loads are compared with their checksums, and with `verify_all` the other tables too.
        """
        check_threads(threads)
        reader = ExportReader(os.fspath(folder))
        reader.open_all_but_tables()  # an update is applied to these
        weights = reader.weights(memory_bytes)
        self._watch = reader.watch(memory_bytes)
        reader.verify(math.inf if verify_all else memory_bytes)
        self._announce = announce
        self._say_whose_code(reader.store.location, reader)
        self._threads = threads
        #: Each call reads this once, so that it uses one step even while another thread applies an update.
        self._scorer = Scorer(reader, weights)
        self._listed_items: Any = None
        self._checked_dense: torch.nn.Module | None = None

    @property
    def job(self) -> Job:
        return self._scorer.job

    @property
    def step(self) -> int:
        return self._scorer.reader.step

    @property
    def dense(self) -> torch.nn.Module:
        """The dense part of the model, which is all but the embedding tables, as a plain torch module."""
        return self._scorer.task.dense

    @property
    def columns(self) -> list[str]:
        """The names of the input columns that `predict` needs."""
        return self._scorer.layout.columns

    def predict(self, rows: Any, context: Mapping[str, Any] | None = None) -> np.ndarray:
        """Returns probabilities, values for a regression, or scores for a ranking or of each row's item.

        The shape is [rows], or else [rows, outputs]: each label has a column, or a column for each of its classes.
        `rows` is a list of dicts, a dict of columns, a pyarrow table or a pandas frame. `context` has the values that
        all rows share.
        """
        with self._watch.unchanged():
            return predict(self._scorer, rows, context, self._threads)

    @names_arguments
    def recommend(self, rows: Any, k: int = 10) -> Recommendations:
        """Returns each row's best `k` items with their scores, best first. It leaves out those that a row has seen."""
        with self._watch.unchanged():
            return recommend(self._scorer, rows, k, self._threads)

    @names_arguments
    def embed(self, rows: Any, side: Side) -> np.ndarray:
        """Returns a vector for each row as an `item` or as a `query`. An item's score is the dot product of the two."""
        scorer = self._scorer
        names = item_column_names(scorer.job)
        present = python_values.column_names(rows)
        layout = side_layout(scorer.job, scorer.layout, side, next((one for one in names if one in present), names[0]))
        if side == "query":
            _refuse_one_row_as_columns(scorer.job, rows)
        with self._watch.unchanged():
            floats, bags, _ = decode_rows(rows, layout)
            with torch_threads(self._threads, floats.shape[1]):
                return scorer.retriever.vectors(side, layout, floats, bags)

    @names_arguments
    def set_catalogue(self, items: Any) -> None:
        """Has `recommend` choose among these items, or with None among the model's own again.

        They are a plain list of ids, or rows that have the ids and perhaps the items' features.
        """
        with _CHANGING:
            if items is None:
                self._scorer.retriever.use_own_catalogue()
                self._listed_items = None
            else:
                layout, piece = _listed_items(self._scorer, items)
                self._scorer.retriever.use_catalogue(layout, [piece], Skipped(0, way_out=""))
                self._listed_items = piece.batch

    @names_arguments
    def apply(self, update: str | os.PathLike[str]) -> Self:
        """Becomes the model that an update from `export(since=...)` leads to, and returns itself.

        No file changes. If this raises, the model stays as it was. Other threads may score meanwhile.
        """
        with _CHANGING, scratch_store() as folder:
            old = self._scorer
            opened = Update(os.fspath(update), old.reader)
            reader = opened.rebuild_all_but_tables(folder)
            if opened.changes_code:
                self._say_whose_code(opened.location, reader)
            scorer = Scorer(reader, opened.weights(old.weights), factory=None if opened.changes_code else old.factory)
            if self._listed_items is not None:
                layout, piece = _listed_items(scorer, self._listed_items)
                scorer.retriever.use_catalogue(layout, [piece], Skipped(0, way_out=""))
            self._scorer = scorer
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """Returns a TorchRec model's weights under their own names, for `load_state_dict` of a new instance.

        The tables are mapped from their files, unless they are quantized or an update has changed them.
        """
        scorer = self._scorer
        if not (call := getattr(scorer.task, "torchrec_call", None)):
            raise UserError("Only a TorchRec model has its tables in it. Use dense and embedding_bag_collection().")
        state = scorer.task.dense.state_dict()
        for name, module in call.tables.items():
            weights, rows = scorer.weights[module.table], scorer.job.rows_of(module.table)
            if scorer.reader.bits:
                state[name] = torch.from_numpy(weights.rows(np.arange(rows)))
            else:
                state[name] = torch.from_numpy(weights.all_stored(rows))
        return state

    def embedding_bag_collection(self) -> "EmbeddingBagCollection":
        """Returns all tables, in memory and in float32, as a plain TorchRec module whose features are the columns.

        With `features` and `dense` it gives the scores of `predict`. Where it would not, a UserError says why.
        """
        from orchestrator.serving.interop import collection_of, refuse_inexact_calls

        scorer = self._scorer
        if scorer.job.task.finds_items:
            raise UserError(
                f"A {scorer.job.task.type} model is not one module over pooled tables. Use embed or recommend."
            )
        collection = collection_of(scorer.job, scorer.weights)
        if self._checked_dense is not scorer.task.dense:
            refuse_inexact_calls(scorer.job, scorer.task.dense)
            self._checked_dense = scorer.task.dense
        return collection

    def features(self, rows: Any) -> "tuple[Tensor, KeyedJaggedTensor]":
        """Converts raw rows to the dense input for `dense` and the ids for `embedding_bag_collection`."""
        from orchestrator.serving.interop import features_of

        scorer = self._scorer
        floats, bags, _ = decode_rows(rows, scorer.layout)
        if not floats.shape[1]:
            raise UserError("There are no rows to make features of.")
        batch = next(scorer.batches(scorer.layout, floats, bags, floats.shape[1]))
        if call := getattr(scorer.task, "torchrec_call", None):
            return torch.from_numpy(batch.dense), call.features(TaskBatch(scorer.job, batch))
        columns = list(scorer.job.columns)
        learned = scorer.task.position_weights.items()
        position_weights = {columns[int(number)]: factors.detach().cpu().numpy() for number, factors in learned}
        return features_of(scorer.job, batch, position_weights)

    def _say_whose_code(self, location: str, reader: ExportReader) -> None:
        if self._announce and (notice := code_notice(location, reader.job, reader.model_code() is not None)):
            warn(notice)


def predict(scorer: Scorer, rows: Any, context: Mapping[str, Any] | None, threads: int | None) -> np.ndarray:
    decoded = decode_rows(rows, scorer.layout, context)
    with torch_threads(threads, decoded.floats.shape[1]):
        found = scorer.predictions(*decoded)
    return found[:, 0] if found.shape[1] == 1 else found


def recommend(scorer: Scorer, rows: Any, k: int, threads: int | None) -> Recommendations:
    layout = side_layout(scorer.job, scorer.layout, "query")
    _refuse_one_row_as_columns(scorer.job, rows)
    floats, bags, _ = decode_rows(rows, layout)
    with torch_threads(threads, floats.shape[1]):
        items, scores = scorer.retriever.recommend(layout, floats, bags, k)
    return Recommendations(items.to_pylist(), scores.to_pylist())


def _listed_items(scorer: Scorer, items: Any) -> tuple[Layout, Piece]:
    is_flat = isinstance(items, list | tuple | set | frozenset) or getattr(items, "ndim", None) == 1
    if is_flat and not any(isinstance(one, Mapping) for one in items):
        items = {item_column_names(scorer.job)[0]: list(items)}
    present = python_values.column_names(items)
    layout = catalogue_layout(scorer.job, scorer.layout, lambda wanted: set(wanted.columns) <= set(present))
    return layout, piece_of(items, layout)


def _refuse_one_row_as_columns(job: Job, rows: Any) -> None:
    """A single row whose values are all lists would pass for a dict of columns, with a row for each event."""
    name = job.task.sequence or job.task.seen
    if not name or not isinstance(rows, Mapping) or job.columns[name].separator:
        return
    name = job.columns[name].source or name
    cells = rows.get(name)
    is_flat = isinstance(cells, list | tuple) and all(isinstance(cell, str | int) for cell in cells)
    if is_flat and cells and not any(str(cell).startswith("[") for cell in cells):
        raise UserError(f"Column {name} needs a list for each row. For one row, give a list of one dict.")
