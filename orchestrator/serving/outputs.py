"""What `predict`, `recommend` and `embed` each read of a row, and the columns that they write for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Protocol

import numpy as np
import pyarrow as pa

from orchestrator.data.bags import Bags
from orchestrator.data.decode import Skipped
from orchestrator.data.layout import Layout
from orchestrator.data.pieces import read_pieces
from orchestrator.data.sources import Sources
from orchestrator.errors import UserError
from orchestrator.job.schema import Job
from orchestrator.serving.sides import Side, catalogue_layout, check_has_raw_ids, item_column_names, side_layout

if TYPE_CHECKING:
    from orchestrator.serving.scorer import Scorer

#: Finds the files at a path, which must have the columns of a layout.
Find = Callable[[str, Layout], Sources]


class Output(Protocol):
    """It is sent to the tasks, after `find_inputs`."""

    def names(self, job: Job) -> Sequence[str]: ...

    def find_inputs(self, job: Job, layout: Layout, data: str, find: Find, find_other: Find) -> Sources:
        """`find` is for the rows at `data`, and `find_other` for any further files."""

    def columns(self, model: "Scorer", layout: Layout, floats: np.ndarray, bags: Sequence[Bags]) -> Sequence[pa.Array]:
        """Returns a column for each of `names`."""


class Predictions:
    def names(self, job: Job) -> Sequence[str]:
        labels = job.data.label
        return ["prediction", *(f"prediction_{label.name}" for label in labels if len(labels) > 1)]

    def find_inputs(self, job: Job, layout: Layout, data: str, find: Find, find_other: Find) -> Sources:
        return find(data, layout.without_labels())

    def columns(self, model: "Scorer", layout: Layout, floats: np.ndarray, bags: Sequence[Bags]) -> Sequence[pa.Array]:
        values = model.predictions(floats, bags)
        by_label = [_as_column(values[:, own]) for own in model.job.data.output_slices or [slice(1)]]
        return [by_label[0], *by_label] if len(by_label) > 1 else by_label


def _as_column(values: np.ndarray) -> pa.Array:
    """Turns one label's [row, output] into numbers, or into lists if it has classes. NaN becomes null."""
    if values.shape[1] == 1:
        return pa.array(values[:, 0], from_pandas=True)
    return pa.LargeListArray.from_arrays(np.arange(len(values) + 1) * values.shape[1], values.ravel())


@dataclass
class Recommendations:
    k: int
    #: The path of the items to choose from, and its files once they are found.
    catalogue: str | None
    _items: Sources | None = None

    def names(self, job: Job) -> Sequence[str]:
        return "items", "scores"

    def find_inputs(self, job: Job, layout: Layout, data: str, find: Find, find_other: Find) -> Sources:
        queries = side_layout(job, layout, "query")
        if path := self.catalogue:
            self._items = find_catalogue(job, layout, path, find_other)
        else:
            check_has_raw_ids(job)
        return find(data, queries)

    def columns(self, model: "Scorer", layout: Layout, floats: np.ndarray, bags: Sequence[Bags]) -> Sequence[pa.Array]:
        if (items := self._items) and model.retriever.has_own_catalogue:
            pieces = read_pieces(sum(items.stripes, ()), items.layout.columns)
            model.retriever.use_catalogue(items.layout, pieces, Skipped(0, way_out=""))
        return model.retriever.recommend(layout, floats, bags, self.k)


@dataclass
class Vectors:
    side: Side

    def names(self, job: Job) -> Sequence[str]:
        return ("vector",)

    def find_inputs(self, job: Job, layout: Layout, data: str, find: Find, find_other: Find) -> Sources:
        return _by_any_name(job, lambda name: find(data, side_layout(job, layout, self.side, name)))

    def columns(self, model: "Scorer", layout: Layout, floats: np.ndarray, bags: Sequence[Bags]) -> Sequence[pa.Array]:
        return [as_vector_column(model.retriever.vectors(self.side, layout, floats, bags))]


def as_vector_column(vectors: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])


def find_catalogue(job: Job, layout: Layout, path: str, find: Find) -> Sources:
    return find(path, catalogue_layout(job, layout, partial(_has_columns, find, path)))


def _has_columns(find: Find, path: str, layout: Layout) -> bool:
    try:
        find(path, layout)
    except UserError:
        return False
    return True


def _by_any_name(job: Job, find: Callable[[str], Sources]) -> Sources:
    """Tries each name that the items' column may have. If none works, the error is that of the first."""
    errors = []
    for name in item_column_names(job):
        try:
            return find(name)
        except UserError as error:
            errors.append(error)
    raise errors[0]
