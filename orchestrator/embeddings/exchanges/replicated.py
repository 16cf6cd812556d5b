"""Replicated tables: every worker holds all rows, and so waits for no other worker's rows.

The workers gather each other's ids and gradients, and each makes the same sparse update that a single owner would.
TorchRec's data-parallel tables cannot be used, because they take a dense optimizer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torchrec import KeyedJaggedTensor

from orchestrator.embeddings.exchanges.rows import RowsExchange
from orchestrator.embeddings.features import to_device
from orchestrator.embeddings.id_all_to_all import Pending
from orchestrator.embeddings.sharding import ModuleBuilder, TorchRecTable


class ReplicatedExchange(RowsExchange):
    """The rows exchange, for replicated tables that can share one kernel."""

    def _build(self, builder: ModuleBuilder, tables: Sequence[TorchRecTable]) -> tuple[Any, list[Any]]:
        kernel = builder.local_kernel(tables)
        return ReplicatedModule(kernel, builder), [kernel]

    def _rows_in(self, output: Any) -> Tensor:
        return output


@dataclass
class _Context:
    """Where one batch's ids are. Workers send equally many values, so each pads its own to `longest`."""

    longest: int = 0
    #: For each id in the kernel's order, its place among all that the workers sent, in rank order.
    sent_places: Any = None
    #: For each of this worker's own ids, its place in the kernel's order.
    own_places: Any = None

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        self.sent_places.record_stream(stream)
        self.own_places.record_stream(stream)


class ReplicatedModule:
    """It has the four stages of one of TorchRec's sharded modules."""

    def __init__(self, kernel: Any, builder: ModuleBuilder) -> None:
        self._kernel = kernel
        self._codecs = builder.rows_codecs
        self._group = builder.group
        self._reads = builder.host_reads

    def create_context(self) -> _Context:
        return _Context()

    def input_dist(self, context: _Context, features: KeyedJaggedTensor) -> Pending:
        """The first wait is for every worker's lengths, and the second for their ids, table after table."""
        wait_for_lengths = _all_gather(features.lengths(), self._group)
        shape = dist.get_world_size(), len(features.keys()), features.stride()
        read_counts = self._reads.request(lambda: wait_for_lengths().view(shape).sum(dim=2).view(-1))

        def send_ids() -> Pending:
            counts = read_counts().reshape(shape[:2])
            lengths = wait_for_lengths().view(shape)
            self._locate_ids(context, counts, lengths.device)
            wait_for_ids = _all_gather(_padded(features.values(), context.longest), self._group)

            def arrived() -> list[KeyedJaggedTensor]:
                by_table = KeyedJaggedTensor(
                    keys=features.keys(),
                    values=wait_for_ids()[context.sent_places],
                    lengths=lengths.transpose(0, 1).reshape(-1),
                    length_per_key=counts.sum(axis=0).tolist(),
                )
                return _Arrived([by_table])

            return Pending(arrived)

        return Pending(send_ids)

    def compute(self, context: _Context, arrived: list[KeyedJaggedTensor]) -> list[Tensor]:
        """All workers' ids are looked up, because a kernel updates the rows of its last lookup."""
        return [self._kernel(indices=arrived[0].values(), offsets=arrived[0].offsets().long())]

    def output_dist(self, context: _Context, looked_up: list[Tensor]) -> Pending:
        own_rows = _OwnRows.apply(looked_up[0], context, self._codecs, self._group)
        return Pending(lambda: own_rows)

    @staticmethod
    def _locate_ids(context: _Context, counts: np.ndarray, device: torch.device) -> None:
        """`counts` has the number of ids as [rank, table]."""
        context.longest = max(int(counts.sum(axis=1).max()), 1)
        sent_starts = counts.cumsum(axis=1) - counts + context.longest * np.arange(len(counts))[:, None]
        sizes = counts.T.ravel()
        kernel_starts = sizes.cumsum() - sizes
        sent_places = np.arange(sizes.sum()) + (sent_starts.T.ravel() - kernel_starts).repeat(sizes)
        context.sent_places = to_device(sent_places, device)
        context.own_places = to_device(np.flatnonzero(sent_places // context.longest == dist.get_rank()), device)


class _Arrived(list[KeyedJaggedTensor]):
    def record_stream(self, stream: torch.cuda.Stream) -> None:
        self[0].record_stream(stream)


class _OwnRows(torch.autograd.Function):
    """Takes this worker's rows out of all workers'. Its backward pass gathers the gradients of them all."""

    @staticmethod
    def forward(saved: Any, rows: Tensor, context: _Context, codecs: Any, group: Any) -> Tensor:
        saved.group = group
        saved.context = context
        saved.codec = codecs.backward
        return rows[context.own_places]

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        encoded = saved.codec.encode(_padded(gradient, saved.context.longest).view(-1))
        gathered = saved.codec.decode(_all_gather(encoded, saved.group)())
        return gathered.view(-1, gradient.shape[1])[saved.context.sent_places], None, None, None


def _padded(values: Tensor, length: int) -> Tensor:
    return torch.nn.functional.pad(values, (0, 0) * (values.dim() - 1) + (0, length - len(values)))


def _all_gather(values: Tensor, group: Any) -> Callable[[], Tensor]:
    """Begin to gather a flat tensor from every rank. The function that this returns waits for them, in rank order."""
    gathered = values.new_empty(dist.get_world_size() * len(values))
    work = dist.all_gather_into_tensor(gathered, values, group, async_op=True)

    def wait() -> Tensor:
        work.wait()
        return gathered

    return wait
