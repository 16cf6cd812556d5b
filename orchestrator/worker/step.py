"""One step of training, and one of evaluation."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from orchestrator.data.batches import Batch
from orchestrator.embeddings.collection import Lookup, PendingIds, ShardedTables
from orchestrator.embeddings.features import IdBatch, to_device
from orchestrator.embeddings.host_reads import HostReads
from orchestrator.job.schema import Job
from orchestrator.models.build import model_code
from orchestrator.step_monitor import StepMonitor
from orchestrator.tasks.batch import TaskBatch
from orchestrator.worker.dense_trainer import DenseTrainer
from orchestrator.worker.device import steps_ahead, wait_for_device
from orchestrator.worker.mixing import MixingCheck
from planner.microbatches import BatchSplit

Result = TypeVar("Result")
#: A function of a microbatch, and of what was looked up for it.
Inference = Callable[[TaskBatch, dict[str, Tensor]], Result]


@dataclass(frozen=True)
class PipelinedBatch:
    """A batch whose ids are on their way to the rows. The next batch's ids travel while this one is computed."""

    batch: Batch
    ids: PendingIds
    next_ids: PendingIds | None


class StepOutcome:
    """The two numbers that all workers agree on in a step. A GPU may still be working them out."""

    def __init__(self, step: int, halt_and_loss: Tensor, reads: HostReads) -> None:
        self.step = step
        bits = halt_and_loss.clone().view(torch.int64)
        ready = torch.cuda.current_stream().record_event() if bits.is_cuda else None

        def when_ready() -> Tensor:
            if ready:
                ready.wait()
            return bits

        self._read = reads.request(when_ready)

    def read(self) -> tuple[float, bool]:
        """Returns the global batch's mean loss, and whether any worker was asked to halt."""
        halt, loss = self._read().view(np.float32).tolist()
        return loss, halt > 0


def pipelined(batches: Iterator[Batch], tables: ShardedTables, monitor: StepMonitor) -> Iterator[PipelinedBatch]:
    """Start each batch's input distribution one step early. Taking an item is a collective call."""

    def start_next() -> tuple[Batch, PendingIds] | None:
        monitor.enter("input", waits_for="storage")
        batch = next(batches, None)
        if batch is None:
            return None
        monitor.enter("exchange", waits_for="peers")
        return batch, tables.start_input_dist(IdBatch(batch.lengths, batch.ids, batch.id_weights, batch.part_sizes))

    following = start_next()
    while following:
        batch, ids = following
        following = start_next()
        yield PipelinedBatch(batch, ids, following[1] if following else None)


class Stepper:
    """Both of its public methods are collective calls."""

    def __init__(
        self, job: Job, tables: ShardedTables, dense: DenseTrainer, dense_group: Any, mixing: MixingCheck | None = None
    ) -> None:
        """`dense_group` is the process group of the dense model's all-reduce."""
        self._dense_group = dense_group
        self._job = job
        self._seed = job.train.seed
        self._tables = tables
        self._dense = dense
        self._mixing = mixing
        self._runs_ahead = steps_ahead(dense.device) > 0
        self._rank = dist.get_rank()
        self._split = BatchSplit(dist.get_world_size(), job.train.microbatches)

    def train(
        self, inputs: PipelinedBatch, step: int, monitor: StepMonitor, should_halt: Callable[[], bool]
    ) -> StepOutcome:
        """`step` counts the steps before this one. `should_halt` says whether the driver has asked for a halt."""
        batch, dense = inputs.batch, self._dense
        lookup = self._tables.look_up(inputs.ids, step, monitor)
        # Sending the next ids waits for the step before. A GPU's host does that once it has queued the dense model.
        if inputs.next_ids and not self._runs_ahead:
            monitor.enter("exchange", waits_for="peers")
            inputs.next_ids.send()

        dense.begin_step(self._split, self._dense_group)
        for part, samples in self._own_microbatches(batch):
            monitor.enter("dense")
            loss = None
            if batch.has_work(samples):
                self._seed_random_numbers(step, part)
                # This is the microbatch's share of the mean over the global batch.
                loss = self._summed_loss(batch, lookup, samples, monitor) / batch.global_samples
                with model_code():
                    loss.backward()
            dense.add_microbatch(part, batch.part_sizes, loss, should_halt())

        lookup.wait()  # a worker without samples has not yet
        monitor.enter("exchange", waits_for="peers")
        if inputs.next_ids:
            inputs.next_ids.send()
        wait_for_sum = dense.start_all_reduce()
        self._tables.update(lookup, monitor)
        monitor.enter("exchange", waits_for="peers")
        total = wait_for_sum()
        monitor.after_collective()

        monitor.enter("dense")
        return StepOutcome(step + 1, dense.step(total, step, monitor), self._tables.host_reads)

    @torch.no_grad()
    def infer(
        self, inputs: PipelinedBatch, step: int, monitor: StepMonitor, compute: Inference[Result]
    ) -> list[Result]:
        """Returns what `compute` makes of each of this worker's microbatches that has any work."""
        batch = inputs.batch
        lookup = self._tables.look_up(inputs.ids, step, monitor)
        lookup.wait()
        wait_for_device(self._dense.device, monitor)
        results = []
        for part, samples in self._own_microbatches(batch):
            monitor.enter("dense")
            if batch.has_work(samples):
                self._seed_random_numbers(step, part)
                with self._dense.keeping_buffers():
                    microbatch = TaskBatch(self._job, batch, samples, self._tensor)
                    results.append(compute(microbatch, lookup.embeddings(samples)))
        return results

    def _own_microbatches(self, batch: Batch) -> Iterator[tuple[int, range]]:
        """Each one's number, and the places of its samples in this worker's batch."""
        first = 0
        for part in self._split.parts_of(self._rank):
            stop = first + int(batch.part_sizes[part])
            yield part, range(first, stop)
            first = stop

    def _summed_loss(self, batch: Batch, lookup: Lookup, samples: range, monitor: StepMonitor) -> Tensor:
        task = self._dense.task
        microbatch = TaskBatch(self._job, batch, samples, self._tensor)
        encoded = task.encode_dense(microbatch.dense)  # this needs no embeddings, so it runs while they travel
        lookup.wait()
        monitor.enter("dense")
        embeddings = lookup.embeddings(samples)
        forward = task(microbatch, embeddings, encoded)
        losses = task.losses(forward)
        is_mean = losses.ndim == 0
        if self._mixing:
            group_sizes = microbatch.arrays.group_sizes
            self._mixing.check(forward.logits if is_mean else losses, embeddings, batch.lengths, group_sizes)
        return losses * len(samples) if is_mean else losses.sum()

    def _tensor(self, values: np.ndarray) -> Tensor:
        """A copy in fresh memory, because a library's rounding may depend on how its input is aligned."""
        device = self._dense.device
        if device.type == "cpu":
            return torch.from_numpy(values).clone(memory_format=torch.contiguous_format)
        return to_device(np.ascontiguousarray(values), device)

    def _seed_random_numbers(self, step: int, part: int) -> None:
        """Dropout then draws the same for a microbatch on whichever worker runs it, and after a resume."""
        if self._split.microbatches:
            seed = xxhash.xxh3_64_intdigest(f"{self._seed} {step} {part}".encode()) >> 1
            random.seed(seed)
            np.random.seed(seed % 2**32)
        else:
            seed = hash((self._seed, step, part)) % 2**63
        torch.default_generator.manual_seed(seed)
        if self._dense.device.type == "cuda":
            torch.cuda.manual_seed(seed)
