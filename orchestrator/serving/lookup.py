"""Looks a batch's ids up in a loaded model's tables."""

from collections.abc import Collection, Mapping

import numba
import numpy as np
import torch
from torch import Tensor

from orchestrator.data.batches import Batch
from orchestrator.job.schema import Job
from orchestrator.serving.weights import Weights


def look_up(job: Job, weights: Mapping[str, Weights], batch: Batch, shared: Collection[str] = ()) -> dict[str, Tensor]:
    """Returns each bag's sum, or each id's row where positions matter.

    The `shared` columns are looked up for the first sample, and copied to the others.
    """
    looked_up = {}
    ids_at = 0
    weights_at = 0
    samples = batch.lengths.shape[1]
    counts = batch.lengths.sum(axis=1).tolist()
    have_one_id = (batch.lengths == 1).all(axis=1).tolist()
    for number, (name, column) in enumerate(job.columns.items()):
        copies = samples if name in shared else 1
        count = counts[number] // copies
        values = weights[column.table].rows(batch.ids[ids_at : ids_at + count])
        ids_at += counts[number]
        if column.weights:
            values *= batch.id_weights[weights_at : weights_at + count, None]
            weights_at += counts[number]
        if not (have_one_id[number] or column.positional):
            values = _sums(values, batch.lengths[number, : samples // copies])
        looked_up[name] = torch.from_numpy(np.tile(values, (copies, 1)) if copies > 1 else values)
    return looked_up


@numba.njit("f4[:, ::1](f4[:, :], i4[:])", cache=True, nogil=True)
def _sums(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The sum of each bag. `values` has the rows of one bag after those of another."""
    sums = np.zeros((len(lengths), values.shape[1]), np.float32)
    first = 0
    for bag, length in enumerate(lengths):
        for row in range(first, first + length):
            for column in range(values.shape[1]):
                sums[bag, column] += values[row, column]
        first += length
    return sums
