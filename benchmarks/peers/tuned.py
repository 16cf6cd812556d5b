"""The stock loop as an expert would tune it.

It has `TrainPipelineSparseDist`, a fused Adam, an allocator that keeps freed memory, and `torch.compile` on request.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed import TrainPipelineSparseDist
from torchrec.streamable import Pipelineable

from benchmarks.peers.stock import Batch, Recommender, Trainer
from orchestrator.host import prepare_process
from orchestrator.job.schema import Job


@dataclass
class _PipelineBatch(Pipelineable):
    dense: Tensor
    ids: KeyedJaggedTensor
    labels: Tensor

    def to(self, device: torch.device, non_blocking: bool) -> "_PipelineBatch":
        return self

    def record_stream(self, stream: torch.Stream) -> None:
        """A CPU has no streams."""


class _RecommenderWithLoss(Recommender):
    def forward(self, batch: _PipelineBatch) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        loss = nn.functional.binary_cross_entropy_with_logits(super().forward(batch.dense, batch.ids), batch.labels)
        return loss, loss.detach()


class TunedTrainer(Trainer):
    """All ranks' shares must have the same size."""

    model_type = _RecommenderWithLoss
    fuses_adam = True

    def __init__(self, job: Job) -> None:
        prepare_process()
        super().__init__(job, fill=False)
        assert job.train.global_batch % dist.get_world_size() == 0
        self._dense = self.model.module.dense
        self._forward = self._dense.forward

    def losses(self, batches: Iterator[Batch]) -> Iterator[float]:
        pipeline = TrainPipelineSparseDist(self.model, self._adam, torch.device("cpu"))
        inputs = (_PipelineBatch(*batch) for batch in batches)
        while True:
            yield pipeline.progress(inputs).item()

    def set_compiled(self, is_compiled: bool) -> None:
        torch.compiler.reset()
        self._dense.forward = torch.compile(self._forward) if is_compiled else self._forward
