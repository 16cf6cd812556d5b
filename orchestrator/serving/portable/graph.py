"""The whole model as one module that `torch.export` can trace: dense transforms, lookups, pooling and the dense model.

Scoring in Shardwise has jagged bags, whose sizes depend on the data. Here every bag is padded, so shapes depend only on
the shapes of the inputs.
"""

from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.data import cells
from orchestrator.data.dataset import Statistics
from orchestrator.data.layout import IdColumn
from orchestrator.job.data import Buckets, Data
from orchestrator.models.sequence_encoder import SequenceEncoder
from orchestrator.serving.portable.inputs import PADDING, GraphInputs
from orchestrator.serving.scorer import Scorer
from orchestrator.tasks import sequences
from orchestrator.tasks.batch import TaskBatch
from orchestrator.tasks.ranking import RankingTask
from orchestrator.tasks.retrieval.task import RetrievalTask


class Graph(nn.Module):
    def __init__(self, scorer: Scorer, inputs: GraphInputs) -> None:
        super().__init__()
        self._inputs = inputs
        self._job = job = scorer.job
        self.task = scorer.task
        names = [name for name, _ in inputs.layout.dense]
        markers = cells.numeric_markers(inputs.layout.rules) if job.behavior_version > 1 else []
        self.transforms = (
            _DenseTransforms(job.data, names, scorer.reader.statistics, markers) if names else nn.Identity()
        )
        self._table_names = list(dict.fromkeys(column.table for column in inputs.layout.id_columns))
        self.tables = nn.ModuleList(
            _Table(
                None if name in inputs.beside else scorer.weights[name].all_stored(job.rows_of(name)),
                job.dim_of(name),
                scorer.reader.bits,
            )
            for name in self._table_names
        )

    def forward(self, *tensors: Tensor) -> Tensor:
        given = dict(zip(self._inputs.names, tensors, strict=True))
        batch = _PaddedBatch(self.transforms(given["dense"]), given)
        for column in self._inputs.layout.id_columns:
            batch.embeddings[column.name] = self._look_up(column, batch)
        if isinstance(self.task, RankingTask):
            return _predictions(self._job.data, self.task.call_model(batch, self._offsets(batch)).logits)
        assert isinstance(self.task, RetrievalTask)
        if self._inputs.name == "item":
            vectors = self.task.call_item_tower(batch.dense, batch.embeddings)
        else:
            vectors = self.task.normalized(self._query_vectors(self.task, batch))
        # As in `Retriever`, a row without an item, or with an empty sequence, has a vector of zeros.
        needed = self._job.task.item_column if self._inputs.name == "item" else self._job.task.sequence
        return torch.where(batch.lengths[needed][:, None] > 0, vectors, 0.0) if needed else vectors

    def _look_up(self, column: IdColumn, batch: "_PaddedBatch") -> Tensor:
        name = column.name
        table = self.tables[self._table_names.index(column.table)]
        values = table(batch.given[f"{name}.rows"].clamp(min=0), batch.given.get(f"{name}.stored"))
        if column.weights:
            values = values * batch.given[f"{name}.weights"][:, :, None]
        values = torch.where(batch.is_id[name][:, :, None], values, 0.0)
        settings = self._job.columns[name]
        if settings.pooling == "none" and column.holds != "item":
            return values
        if settings.position_weights:
            factors = self.task.position_weights[str(list(self._job.columns).index(name))]
            values = values * factors[:, None]
        sums = values.sum(dim=1)
        return sums / batch.lengths[name][:, None].clamp(min=1) if settings.pooling == "mean" else sums

    def _offsets(self, batch: "_PaddedBatch") -> dict[str, Tensor]:
        """Makes the sequences jagged if the model takes them so, and returns their offsets."""
        names = [name for name in batch.embeddings if name in self._job.sequences and self.task.takes_offsets]
        for name in names:
            batch.embeddings[name] = batch.without_padding(name, batch.embeddings[name])
        return {name: sequences.offsets_of(batch.lengths[name]) for name in names}

    def _query_vectors(self, task: RetrievalTask, batch: "_PaddedBatch") -> Tensor:
        if isinstance(task.dense, SequenceEncoder):
            vectors = task.dense.forward_padded(batch.dense, batch.embeddings)
        else:
            vectors = task.call_query_tower(batch.dense, batch, self._offsets(batch))
        if not self._job.task.sequence:
            return vectors
        lengths = batch.lengths[self._job.task.sequence]
        if vectors.dim() == 2:  # The row of zeros serves a batch in which all sequences are empty.
            return nn.functional.pad(vectors, (0, 0, 1, 0))[lengths.cumsum(0)]
        return vectors[torch.arange(lengths.shape[0]), (lengths - 1).clamp(min=0)]


class _PaddedBatch(TaskBatch):
    """What a model gets as its `batch`. As in any scoring, it has no labels, weights or groups."""

    def __init__(self, dense: Tensor, given: Mapping[str, Tensor]) -> None:
        self.given = given
        self.is_id = {
            name.removesuffix(".rows"): one != PADDING for name, one in given.items() if name.endswith(".rows")
        }
        self.embeddings = {}
        self.dense = dense
        self.lengths = {name: is_id.sum(dim=1) for name, is_id in self.is_id.items()}
        self.labels = self.sample_weights = self.group_sizes = self.groups = None
        self.columns = {}

    def __len__(self) -> int:
        return self.dense.shape[0]

    def without_padding(self, column: str, values: Tensor) -> Tensor:
        return values.flatten(0, 1).index_select(0, self._places[column])

    @cached_property
    def _places(self) -> dict[str, Tensor]:
        return {name: is_id.flatten().nonzero()[:, 0] for name, is_id in self.is_id.items()}

    @cached_property
    def ids(self) -> dict[str, Tensor]:
        return {name: self.without_padding(name, self.given[f"{name}.rows"]) for name in self.is_id}

    @cached_property
    def id_weights(self) -> dict[str, Tensor]:
        weights = {name: self.given.get(f"{name}.weights") for name in self.is_id}
        return {name: self.without_padding(name, own) for name, own in weights.items() if own is not None}


class _Table(nn.Module):
    """Looks rows up in the form that an export stores them in, and converts them to float32."""

    stored: Tensor | None

    def __init__(self, stored: np.ndarray | None, dim: int, bits: int | None) -> None:
        super().__init__()
        self._dim = dim
        self._bits = bits
        self.register_buffer("stored", None if stored is None else torch.from_numpy(np.array(stored)))

    def forward(self, rows: Tensor, stored: Tensor | None) -> Tensor:
        if self.stored is not None:
            stored = nn.functional.embedding(rows, self.stored)
        assert stored is not None
        if not self._bits:
            return stored.float()
        # See `quantize.py`. Each byte is a whole number in float32, since ONNX has few operations on bytes.
        values, low_bytes, high_bytes = stored[..., :-4].float(), stored[..., -4::2].float(), stored[..., -3::2].float()
        if self._bits == 4:
            upper = (values / 16).floor()
            values = torch.stack([values - 16 * upper, upper], dim=-1).flatten(-2)
        factors = _float16_of(low_bytes, high_bytes)
        return values[..., : self._dim] * factors[..., :1] + factors[..., 1:]


def _float16_of(low_byte: Tensor, high_byte: Tensor) -> Tensor:
    """Reads the two bytes of a finite float16, which has a sign, 5 bits of exponent and 10 of fraction."""
    is_negative = (high_byte / 128).floor()
    upper_bits = high_byte - 128 * is_negative
    exponent = (upper_bits / 4).floor()
    significand = 1024 * exponent.clamp(max=1) + 256 * (upper_bits - 4 * exponent) + low_byte
    powers = torch.tensor([2.0 ** (max(number, 1) - 25) for number in range(32)])
    return (1 - 2 * is_negative) * significand * powers[exponent.long()]


class _DenseTransforms(nn.Module):
    """Turns raw values, with NaN for a missing one, into dense features. Each buffer has an entry for each feature."""

    sources: Tensor
    is_logarithm: Tensor
    is_bucket: Tensor
    #: A bucket's two edges. For any other feature, what is subtracted from it and what it is then divided by.
    firsts: Tensor
    seconds: Tensor

    def __init__(self, data: Data, names: list[str], statistics: Statistics, markers: list[float]) -> None:
        """The `markers` are the numbers that stand for a missing value too."""
        super().__init__()
        self._markers = markers
        features: list[tuple[float, ...]] = []
        source = 0
        for name in names:
            transform = data.transform_of(name)
            width = data.width_of(name)
            for numbers in np.reshape(statistics.get(name, (0.0, 1.0) * width), (width, -1)):
                if isinstance(transform, Buckets):
                    edges = np.array([-np.inf, *numbers, np.inf], np.float32).tolist()
                    features += [(source, False, True, low, high) for low, high in pairwise(edges)]
                else:
                    features.append((source, transform == "log1p", False, *numbers.tolist()))
                source += 1
        dtypes = {"sources": int, "is_logarithm": bool, "is_bucket": bool, "firsts": float, "seconds": float}
        for (key, dtype), values in zip(dtypes.items(), zip(*features, strict=True), strict=True):
            self.register_buffer(key, torch.from_numpy(np.array(values, dtype)))

    def forward(self, raw: Tensor) -> Tensor:
        values = raw.index_select(1, self.sources)
        exact = values.double()
        in_bucket = ((exact >= self.firsts) & (exact < self.seconds)).float()
        scaled = torch.where(
            self.is_logarithm, values.sign() * values.abs().log1p(), ((exact - self.firsts) / self.seconds).float()
        )
        is_missing = values.isnan()
        for marker in self._markers:
            is_missing = is_missing | (values == marker)
        return torch.where(is_missing, 0.0, torch.where(self.is_bucket, in_bucket, scaled))


def _predictions(data: Data, logits: Tensor) -> Tensor:
    """As `predictions_of`."""
    parts = []
    for label, own in zip(data.label, data.output_slices, strict=True):
        part = logits[:, own]
        if label.kind == "multiclass":
            part = part.softmax(dim=1)
        parts.append(part.sigmoid() if label.kind in ("binary", "soft") else part)
    return torch.cat(parts, dim=1)
