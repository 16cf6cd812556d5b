"""The all-to-all of ids. It takes the place of TorchRec's `KJTAllToAll`, which reads from the device four times.

Before the ids, the workers exchange how many each feature has. These counts give the sizes of all messages and of all
that arrives, and the host gets them in the one read of a step (`host_reads.py`).
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor

from orchestrator.embeddings import torchrec_private
from orchestrator.embeddings.host_reads import HostReads


@dataclass
class Pending:
    """What TorchRec calls an awaitable."""

    wait: Callable[[], Any]


class IdAllToAll(nn.Module):
    """All workers' batches must have the same number of slots."""

    def __init__(self, reads: HostReads, group: Any, features_by_rank: Sequence[int], stagger: int) -> None:
        """A batch has the features for rank 0 first, and so on. `stagger` is TorchRec's order of the senders."""
        super().__init__()
        self._reads = reads
        self._group = group
        self._features_by_rank = list(features_by_rank)
        self._bounds = [0, *itertools.accumulate(features_by_rank)]
        self._own = slice(*self._bounds[group.rank() : group.rank() + 2])
        self._stagger = stagger

    def forward(self, ids: KeyedJaggedTensor) -> Pending:
        """Begin to exchange the counts. Waiting for the result begins the exchange of the ids."""
        workers, features = self._group.size(), self._bounds[-1]
        own_features = self._own.stop - self._own.start
        counts = torch.empty(features + workers * own_features, dtype=torch.int64, device=ids.device())
        sent, received = counts[:features], counts[features:]
        torch.sum(ids.lengths().view(features, ids.stride()), dim=1, dtype=torch.int64, out=sent)
        sizes = [own_features] * workers, self._features_by_rank
        work = dist.all_to_all_single(received, sent, *sizes, self._group, async_op=True)

        def arrived_counts() -> Tensor:
            work.wait()
            return counts

        read = self._reads.request(arrived_counts)
        return Pending(lambda: self._send(ids, read()[:features], read()[features:].reshape(workers, own_features)))

    def _send(self, ids: KeyedJaggedTensor, sent: np.ndarray, received: np.ndarray) -> Any:
        """`sent` has the ids of each feature, and `received` those of this rank's features as [sender, feature]."""
        workers, own_features = received.shape
        ids_to_ranks = np.diff(np.concatenate([[0], sent.cumsum()])[self._bounds]).tolist()
        # The lengths travel first, and then the ids and any weights.
        tensors = ids.dist_tensors()
        by_id = len(tensors) - 1
        return torchrec_private.IdsInFlight(
            received.sum(axis=0).tolist(),
            pg=self._group,
            input=ids,
            splits=self._features_by_rank,
            input_splits=[[ids.stride() * count for count in self._features_by_rank], *[ids_to_ranks] * by_id],
            output_splits=[[ids.stride() * own_features] * workers, *[received.sum(axis=1).tolist()] * by_id],
            input_tensors=tensors,
            labels=ids.dist_labels(),
            keys=ids.keys()[self._own],
            device=ids.device(),
            stagger=self._stagger,
            stride_per_rank=[ids.stride()] * workers,
        )
