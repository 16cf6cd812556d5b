"""Between a job's columns and TorchRec's features.

A pooled column is one feature. A column whose positions matter is a feature for each position, with at
most one id in a bag. So sequences take the same path as everything else, and can share a table with it.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torchrec import KeyedJaggedTensor

from orchestrator.job.schema import Job


@dataclass(frozen=True)
class IdBatch:
    """A batch's ids, column after column."""

    #: [column, slot]
    lengths: np.ndarray
    values: np.ndarray
    #: For the ids of the weighted columns only.
    weights: np.ndarray


def feature_keys(job: Job) -> dict[str, list[str]]:
    """TorchRec gives `.` and `@` a meaning, and users' names may hold them."""
    return {
        name: [f"f{number}p{position}" for position in range(column.features)]
        for number, (name, column) in enumerate(job.columns.items())
    }


def to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Through pinned memory, so that the host need not wait for the copy."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class Features:
    def __init__(self, job: Job, device: torch.device) -> None:
        self._columns, self._device = list(job.columns.values()), device
        self._keys = [key for keys in feature_keys(job).values() for key in keys]
        self._weighted = np.array([column.weights is not None for column in self._columns])
        self._positional = any(column.positional for column in self._columns)

    def jagged(self, ids: IdBatch) -> KeyedJaggedTensor:
        lengths, values, weights = ids.lengths, ids.values, None
        if self._weighted.any():
            weights = np.ones(len(values), np.float32)
            weights[np.repeat(self._weighted, lengths.sum(axis=1))] = ids.weights
        if self._positional:
            lengths, order = self._by_position(lengths)
            values, weights = values[order], None if weights is None else weights[order]
        return KeyedJaggedTensor(
            keys=self._keys,
            values=self._send(values),
            weights=None if weights is None else self._send(weights),
            lengths=self._send(lengths).view(-1),
            stride=lengths.shape[1],
            length_per_key=lengths.sum(axis=1).tolist(),
        )

    def _by_position(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Bag lengths for each feature, and the order of the ids that goes with them."""
        starts = (np.cumsum(lengths) - lengths.ravel()).reshape(lengths.shape)
        bags, order = [], []
        for column, own, first in zip(self._columns, lengths, starts, strict=True):
            if column.positional:
                positions = np.arange(column.features)[:, None]
                bags.append((positions < own).astype(np.int32))
                order.append((first + positions)[positions < own])
            else:
                bags.append(own[None])
                order.append(first[0] + np.arange(own.sum()))
        return np.concatenate(bags), np.concatenate(order)

    def _send(self, values: np.ndarray) -> torch.Tensor:
        return to_device(values, self._device)
