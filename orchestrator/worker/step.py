"""One step of training, and one of evaluation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from orchestrator.data.batches import Batch
from orchestrator.embeddings.collection import ShardedTables
from orchestrator.embeddings.features import IdBatch, to_device
from orchestrator.embeddings.input_dist import PendingInputDist
from orchestrator.models.build import model_code
from orchestrator.step_monitor import StepMonitor
from orchestrator.worker.dense_trainer import DenseTrainer, StepOutcome, wait_for_device


@dataclass(frozen=True)
class PipelinedBatch:
    """A batch whose ids are on their way to the rows. The next batch's ids travel while this one is computed."""

    batch: Batch
    ids: PendingInputDist
    next_ids: PendingInputDist | None


def pipelined(batches: Iterator[Batch], tables: ShardedTables, monitor: StepMonitor) -> Iterator[PipelinedBatch]:
    """Start each batch's input distribution one step early. Taking an item is a collective call."""

    def start_next() -> tuple[Batch, PendingInputDist] | None:
        monitor.enter("input", waits_for="storage")
        batch = next(batches, None)
        if batch is None:
            return None
        monitor.enter("exchange", waits_for="peers")
        return batch, tables.start_input_dist(IdBatch(batch.lengths, batch.ids, batch.id_weights))

    following = start_next()
    while following:
        batch, ids = following
        following = start_next()
        yield PipelinedBatch(batch, ids, following[1] if following else None)


def train_step(
    inputs: PipelinedBatch,
    tables: ShardedTables,
    dense: DenseTrainer,
    monitor: StepMonitor,
    step: int,
    should_halt: Callable[[], bool],
) -> StepOutcome:
    """`step` counts the steps before this one. `should_halt` says whether the driver has asked for a halt."""
    batch = inputs.batch
    lookup = tables.look_up(inputs.ids, batch.samples, step, monitor)
    if inputs.next_ids:
        inputs.next_ids.send_ids()

    monitor.enter("dense")
    loss = torch.zeros((), device=dense.device)
    if batch.samples:
        logits = dense.task(to_device(batch.dense, dense.device), lookup.embeddings, lookup.lengths)
        weights = None if batch.sample_weights is None else to_device(batch.sample_weights, dense.device)
        # This is the worker's part of the global mean. The parts add up to the same however the batch is cut.
        loss = dense.task.loss_sum(logits, to_device(batch.labels, dense.device), weights) / batch.global_samples
        with model_code():
            loss.backward()

    monitor.enter("exchange", waits_for="peers")
    all_reduce = dense.start_all_reduce(loss, should_halt())
    tables.update(lookup, monitor)
    monitor.enter("exchange", waits_for="peers")
    all_reduce.wait()

    monitor.enter("dense")
    return dense.step(step, monitor)


@torch.no_grad()
def predict_step(
    inputs: PipelinedBatch, tables: ShardedTables, dense: DenseTrainer, monitor: StepMonitor, step: int
) -> np.ndarray:
    """Returns the logits as [sample, label]."""
    batch = inputs.batch
    lookup = tables.look_up(inputs.ids, batch.samples, step, monitor)
    wait_for_device(dense.device, monitor)
    monitor.enter("dense")
    if not batch.samples:
        return np.empty_like(batch.labels)
    return dense.task(to_device(batch.dense, dense.device), lookup.embeddings, lookup.lengths).cpu().numpy()
