"""The inputs of a graph, and made-up values for them."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from orchestrator.data import columns
from orchestrator.data.bags import Bags
from orchestrator.data.dataset import Statistics
from orchestrator.data.layout import IdColumn, Layout
from orchestrator.job.schema import Job
from orchestrator.models.sequence_encoder import SequenceEncoder
from orchestrator.serving.scorer import Scorer
from orchestrator.serving.sides import side_layout

#: A ranking model has one graph, and one that finds items has a graph for each side.
GraphName = Literal["model", "query", "item"]
#: It fills the places after a row's last id.
PADDING = -1


@dataclass(frozen=True)
class GraphInputs:
    job: Job
    name: GraphName
    #: The columns that the graph takes.
    layout: Layout
    #: The tables that are not in the graph. The caller passes their rows.
    beside: Collection[str]
    #: Whether the model takes its sequences jagged, so that they need no padding to their full length.
    is_jagged: bool

    @staticmethod
    def of(scorer: Scorer, beside: Collection[str]) -> list["GraphInputs"]:
        job, layout = scorer.job, scorer.layout
        is_jagged = scorer.task.takes_offsets and not isinstance(scorer.task.dense, SequenceEncoder)
        if not job.task.finds_items:
            return [GraphInputs(job, "model", layout, beside, is_jagged)]
        query, item = (side_layout(job, layout, side) for side in ("query", "item"))
        return [GraphInputs(job, "query", query, beside, is_jagged), GraphInputs(job, "item", item, beside, False)]

    @property
    def names(self) -> list[str]:
        return ["dense", *(name for column in self.layout.id_columns for name in self.names_of(column))]

    @property
    def output(self) -> str:
        return "scores" if self.name == "model" else "vectors"

    def names_of(self, column: IdColumn) -> list[str]:
        kinds = ["rows", *["weights"] * bool(column.weights), *["stored"] * (column.table in self.beside)]
        return [f"{column.name}.{kind}" for kind in kinds]

    def most_ids(self, column: IdColumn) -> int | None:
        return 1 if column.holds == "item" else self.job.columns[column.name].max_length

    def width_of(self, column: IdColumn) -> int | None:
        """The number of ids for which each row must have room, or None if any number from 1 up will do."""
        settings = self.job.columns[column.name]
        is_padded = settings.pooling == "none" and not self.is_jagged
        is_fixed = column.holds == "item" or settings.position_weights or is_padded
        return (self.most_ids(column) or 1) if is_fixed else None

    def described(self) -> dict[str, Any]:
        """What a program needs to know to make the inputs from raw values."""
        return {
            "inputs": self.names,
            "dense": {name: self.job.data.width_of(name) for name, _ in self.layout.dense},
            "columns": {
                column.name: {
                    "source": column.data_column,
                    "table": column.table,
                    "holds": column.holds,
                    "separator": column.separator,
                    "weights": column.weights,
                    "max_length": self.most_ids(column),
                    "width": self.width_of(column),
                }
                for column in self.layout.id_columns
            },
        }


@dataclass(frozen=True)
class MadeUpRows:
    """The same rows as a graph takes them, and as `decode` gives them."""

    arrays: list[np.ndarray]
    floats: np.ndarray
    bags: list[Bags]

    @staticmethod
    def of(scorer: Scorer, inputs: GraphInputs, rows: int, most_ids: int, one_id_each: bool) -> "MadeUpRows":
        """The first row is full. The others have missing values and lists of any length, unless `one_id_each`."""
        random = np.random.default_rng(rows)
        layout = inputs.layout
        raw = [np.empty((0, rows), np.float32)]
        floats = raw[:]
        for name, transform in layout.dense:
            raw.append(_dense_values(inputs.job, name, scorer.reader.statistics, rows, random))
            floats.append(columns.dense(pa.array(raw[-1].ravel()), transform, layout.rules).reshape(-1, rows))
        arrays = [np.concatenate(raw).T.copy()]
        bags = []
        shares: dict[str | None, np.ndarray] = defaultdict(lambda: np.append(1, random.random(rows - 1)))
        for column in layout.id_columns:
            width = inputs.width_of(column) or most_ids
            # The columns of one event have equally many ids, and so have those that read the same data column.
            is_event = column.name in layout.event_columns
            alike = [one for one in layout.id_columns if one.data_column == column.data_column]
            longest = min(inputs.width_of(one) or min(inputs.most_ids(one) or most_ids, most_ids) for one in alike)
            lengths = np.rint(shares[None if is_event else column.data_column] * longest).astype(np.int64)
            lengths = np.ones_like(lengths) if one_id_each else lengths
            is_id = np.arange(width) < lengths[:, None]
            numbers = random.integers(inputs.job.rows_of(column.table), size=is_id.shape)
            factors = random.random(is_id.shape, np.float32)
            by_kind = {
                "rows": np.where(is_id, numbers, PADDING),
                "weights": factors,
                "stored": scorer.weights[column.table].stored(numbers.ravel()).reshape(rows, width, -1),
            }
            arrays += [by_kind[name.rpartition(".")[2]] for name in inputs.names_of(column)]
            bags.append(Bags.of_lengths(lengths, numbers[is_id], factors[is_id] if column.weights else None))
        return MadeUpRows(arrays, np.concatenate(floats), bags)


def _dense_values(job: Job, name: str, statistics: Statistics, rows: int, random: np.random.Generator) -> np.ndarray:
    """Returns [position, row], with values in the range of the training data where that is known."""
    values = random.normal(size=(job.data.width_of(name), rows))
    if job.data.transform_of(name) == "standardize":
        mean, deviation = np.reshape(statistics[name], (-1, 2, 1)).swapaxes(0, 1)
        values = mean + deviation * values
    elif name in statistics:
        values += random.choice(statistics[name], values.shape)
    values[:, 1:][random.random((len(values), rows - 1)) < 0.2] = np.nan
    return values.astype(np.float32)
