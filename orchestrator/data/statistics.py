"""Dense columns that are standardized or bucketed: their statistics, and applying them."""

import numpy as np

from orchestrator.data import records
from orchestrator.data.cache import CacheReader
from orchestrator.data.dataset import Split, Statistics
from orchestrator.job.data import Buckets, Data
from orchestrator.store import Store

_ROWS, _AT_ONCE = 2**17, 2**12


def needed(data: Data) -> bool:
    return any(data.transform_of(name) not in ("log1p", "none") for name in data.dense)


def measure(store: Store, train: Split, data: Data) -> Statistics:
    """From evenly spaced training rows, so that they depend neither on the files nor on who decoded them."""
    reader, count = CacheReader(store, train.dataset), train.dataset.layout.words
    rows = np.arange(train.rows.start, train.rows.stop, -(-len(train.rows) // _ROWS))
    batches = (reader.fetch(rows[at : at + _AT_ONCE]) for at in range(0, len(rows), _AT_ONCE))
    floats = [records.unpack(words, starts, count, np.empty(0, np.int64), 0)[0] for words, starts in batches]
    found: dict[str, tuple[float, ...]] = {}
    for name, column in zip(data.dense, np.concatenate(floats).view(np.float32).T[-len(data.dense) :], strict=True):
        how, values = data.transform_of(name), column[~np.isnan(column)].astype(np.float64)
        values = values if len(values) else np.zeros(1)
        if how == "standardize":
            found[name] = float(values.mean()), float(values.std()) or 1.0
        elif isinstance(how, Buckets):
            found[name] = how.buckets if isinstance(how.buckets, tuple) else _bucket_edges(values, how.count)
    return found


def _bucket_edges(values: np.ndarray, count: int) -> tuple[float, ...]:
    edges = np.quantile(values, np.arange(1, count) / count, method="higher")
    above_least = values[values > values.min()]
    if len(above_least) and (edges == values.min()).all():
        # Nearly all values are the least one, and these edges would put the whole column into one bucket.
        edges = np.quantile(above_least, np.arange(count - 1) / (count - 1), method="higher")
    return tuple(edges.tolist())


def apply(dense: np.ndarray, data: Data, statistics: Statistics) -> np.ndarray:
    """A missing value is 0 after standardizing, and is in no bucket."""
    if not statistics:
        return dense.copy()
    parts = []
    for name, column in zip(data.dense, dense.T[:, :, None], strict=True):
        if data.transform_of(name) == "standardize":
            column = np.nan_to_num((column.astype(np.float64) - statistics[name][0]) / statistics[name][1])
        elif name in statistics:
            edges = np.array([-np.inf, *statistics[name], np.inf], np.float32)
            column = (edges[:-1] <= column) & (column < edges[1:])
        parts.append(column)
    return np.concatenate(parts, axis=1, dtype=np.float32, casting="same_kind")
