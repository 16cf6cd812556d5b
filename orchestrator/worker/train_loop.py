"""A worker's loops of training and evaluation, for as long as it has one rank in one generation."""

import itertools
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
from torch import Tensor

from orchestrator.data.batches import Batch, Prefetcher
from orchestrator.data.dataset import Split
from orchestrator.data.stream.files import StreamedData
from orchestrator.embeddings.collection import ShardedTables
from orchestrator.errors import DivergedError
from orchestrator.job.data import Role
from orchestrator.step_monitor import StepMonitor
from orchestrator.store import Store
from orchestrator.tasks.batch import TaskBatch
from orchestrator.tasks.metrics import add_batch, new_metrics
from orchestrator.tasks.own_metrics import OwnMetrics
from orchestrator.tasks.ranking import RankingTask
from orchestrator.worker.device import CollectiveWatch, steps_ahead, wait_for_device
from orchestrator.worker.inputs import Inputs
from orchestrator.worker.mixing import MixingCheck
from orchestrator.worker.model_state import ModelState
from orchestrator.worker.process_groups import ProcessGroups
from orchestrator.worker.protocol import EvalStats, RankAssignment, StreamState, TrainContext, TrainStats
from orchestrator.worker.retrieval_evaluation import RetrievalEvaluation
from orchestrator.worker.row_prefetcher import RowPrefetcher
from orchestrator.worker.status import WorkerStatus
from orchestrator.worker.step import StepOutcome, Stepper, pipelined
from orchestrator.worker.step_log import StepLog
from orchestrator.worker.streamed_batches import StreamedBatches
from orchestrator.worker.tracing import Tracer


class TrainLoop:
    def __init__(
        self,
        context: TrainContext,
        assignment: RankAssignment,
        state: ModelState,
        inputs: Inputs,
        store: Store,
        status: WorkerStatus,
    ) -> None:
        self.assignment = assignment
        self._context = context
        self._state = state
        self._inputs = inputs
        self._status = status
        self._tracer = Tracer(store, context.job.train.trace_steps, assignment.rank, state.dense.device)
        self._lag = steps_ahead(state.dense.device)
        self._watch = CollectiveWatch() if state.dense.device.type == "cuda" else None
        status.watch_gpu(None)  # connecting NCCL may take long, and is work for the processor
        self._cached = Prefetcher(self._cached_batches()) if isinstance(context.train, Split) else None
        #: With streamed data, the round that is being trained on and its batches.
        self._round: tuple[StreamState, StreamedBatches] | None = None
        self._row_prefetcher: RowPrefetcher | None = None
        self._tables: ShardedTables | None = None

    @property
    def tables(self) -> ShardedTables:
        assert self._tables is not None
        return self._tables

    def start(self, groups: ProcessGroups, mixing: MixingCheck | None) -> None:
        """Join the process groups and build the tables. This is a collective call. If it raises, still call `close`."""
        state, context, plan = self._state, self._context, self.assignment.plan
        membership = self.assignment.generation, self.assignment.rank, plan.workers
        groups.join(*membership)
        step_groups = groups.join_step_groups()
        node_groups = groups.join_node_groups(plan.node_size) if plan.node_size else None
        self._rollback = state.start_tracking(self.assignment)
        if self.assignment.replica_ranks:
            self._replica_group = groups.join_side_group("replica", *membership)
            dense_state = state.dense.copy_state()
            self._rollback.start_replica(
                self._replica_group,
                self.assignment,
                state.arena,
                state.step,
                dense_state,
                lambda: self._status.enter("peers"),
            )
        shares_streams = context.job.data.is_streamed and plan.workers > 1
        self._stream_group = groups.join_side_group("streams", *membership) if shares_streams else None
        self._prefetch_group = groups.join_side_group("prefetch", *membership) if state.arena.on_disk else None
        self._status.enter("compute")
        self.monitor = self._new_monitor()
        undo_log = self._rollback.undo_log
        self._tables = ShardedTables(
            context.job,
            plan,
            state.arena,
            state.dense.device,
            undo_log,
            context.earlier_steps,
            node_groups,
            step_groups.tables,
        )
        self._stepper = Stepper(context.job, self._tables, state.dense, step_groups.dense, mixing)
        if self._cached:
            self._begin_batches(self._cached, self._cached_batches(), is_collective=False)
        if self._watch:
            self._status.watch_gpu(self._watch.is_behind)
        self._log = StepLog(self.monitor.timer, state.step, plan.workers)

    def train(self, until: int, stream: StreamState | None) -> None:
        """Train up to step `until`, until a round of streamed data ends, or until the workers agree to halt."""
        state = self._state
        if stream and (self._round is None or self._round[0].cursor.round != stream.cursor.round):
            self._begin_round(stream)
        unread: deque[StepOutcome] = deque()
        halt = False
        state.dense.task.train()
        while state.step < until and not halt:
            began_at = time.perf_counter()
            self._tracer.before_step(state.step)
            if self._row_prefetcher:
                self._row_prefetcher.advance(state.step, self.tables.shards.row_caches, self.monitor)
            inputs = next(self._pipeline, None)
            if inputs is None:
                break
            unread.append(self._stepper.train(inputs, state.step, self.monitor, self._should_halt))
            if len(unread) > self._lag:
                halt = self._read_outcome(unread.popleft())
            state.finish_step()
            self._status.report_step(state.step, just_trained=True)
            self._commit_replica_if_due()
            self._log.add_step(time.perf_counter() - began_at)
            if self._round:
                self._round[1].forget_before(state.step - self._lag)
        for outcome in unread:
            self._read_outcome(outcome)
        if state.step == self._context.last_step:
            self._tracer.finish(state.step)
        else:
            self._tracer.before_step(state.step)
        self.monitor.enter("other")

    def stats(self, peak_memory_bytes: int) -> TrainStats:
        caches = self.tables.shards.row_caches.values()
        stream = self._stream_state()
        return TrainStats(
            step=self._state.step,
            median_step_s=self._log.median_step_s(),
            peak_memory_bytes=peak_memory_bytes,
            ids_seen=sum(cache.ids_seen for cache in caches),
            rows_read=sum(cache.rows_read for cache in caches),
            parts_s=self._log.mean_parts_s(self._state.step),
            cursor=stream.cursor if stream else None,
            data_error=self._round[1].error_at(self._state.step) if self._round else None,
        )

    def evaluate(self, stream: StreamState | None, file: StreamedData | None) -> EvalStats:
        """Score this worker's share of a followed file, or else of the evaluation data. This is a collective call."""
        data = file or self._context.eval
        is_training_data = file is not None or self._context.job.data.eval is None
        if isinstance(data, Split):
            with closing(Prefetcher(self._inputs.cached(data, None, self.assignment))) as batches:
                return self._score(batches, is_training_data, None)
        assert data is not None and stream is not None
        role: Role = "train" if is_training_data else "eval"
        streamed, reader = self._inputs.streamed_once(data, role, stream, self.assignment, self._stream_group)
        with closing(reader):
            stats = self._score(iter(streamed), is_training_data, stream)
        return replace(stats, skipped_rows=streamed.skipped_rows, data_error=streamed.error)

    def close(self) -> None:
        """Stop the background threads, and leave the current rows in the arena."""
        self._tracer.finish(self._state.step)
        if self._cached:
            self._cached.close()
        if self._row_prefetcher:
            self._row_prefetcher.close()
        if self._tables:
            self._tables.shards.return_to_arena(lambda: self._status.enter_cleanup("storage"))

    def _score(self, batches: Iterator[Batch], is_training_data: bool, stream: StreamState | None) -> EvalStats:
        job, state = self._context.job, self._state
        self.monitor.enter("other")
        monitor = self._new_monitor()  # in the timing of the training steps, the whole evaluation counts as `other`
        state.dense.task.eval()
        if not isinstance(task := state.dense.task, RankingTask):
            catalogue = self._inputs.catalogue(stream)
            evaluation = RetrievalEvaluation(job, catalogue, state, self.tables, self._stepper, monitor)
            return EvalStats([evaluation.run(batches)])
        stats = EvalStats(new_metrics(job), OwnMetrics())

        def score(microbatch: TaskBatch, looked_up: dict[str, Tensor]) -> None:
            forward = task(microbatch, looked_up)
            stats.own_metrics.add(task.metric_values(forward))
            logits = forward.logits.cpu().numpy()
            if is_training_data:  # such rows lack as many negatives as those that are trained on
                logits[:, 0] -= math.log(job.data.negative_rate)
            if not np.isfinite(logits).all():
                raise DivergedError.at("The model's output on the evaluation data", state.step)
            add_batch(stats.metrics, logits, microbatch.arrays)

        for inputs in pipelined(batches, self.tables, monitor):
            self._stepper.infer(inputs, state.step, monitor, score)
        return stats

    def _begin_round(self, stream: StreamState) -> None:
        streamed = self._inputs.streamed(stream, self._state.step, self.assignment, self._stream_group)
        self._round = stream, streamed
        batches = self._inputs.for_training(iter(streamed), self._state.step, self.assignment, stream)
        if self._prefetch_group:
            batches, same_batches = itertools.tee(batches)
            self._begin_batches(batches, same_batches, is_collective=True)
        else:
            self._pipeline = pipelined(batches, self.tables, self.monitor)

    def _begin_batches(self, batches: Iterator[Batch], same_batches: Iterator[Batch], is_collective: bool) -> None:
        """`same_batches` are read far ahead if a table is on disk."""
        self._pipeline = pipelined(batches, self.tables, self.monitor)
        if self._prefetch_group:
            job, plan = self._context.job, self.assignment.plan
            self._row_prefetcher = RowPrefetcher(
                job, plan, self._prefetch_group, same_batches, self._state.step, is_collective
            )

    def _stream_state(self) -> StreamState | None:
        if self._round is None:
            return None
        stream, streamed = self._round
        return replace(stream, cursor=streamed.cursor_at(self._state.step))

    def _should_halt(self) -> bool:
        return self._status.halt_requested

    def _read_outcome(self, outcome: StepOutcome) -> bool:
        """Check and log a step. Returns whether to halt."""
        if self._lag:
            self._status.enter("peers")
        loss, halt = outcome.read()
        self._status.enter("compute")  # this raises after an abort, when what a GPU has computed is meaningless
        if not math.isfinite(loss):
            raise DivergedError.at("The loss", outcome.step)
        if self.assignment.rank == 0 and outcome.step % self._context.job.train.log_every == 0:
            order = self._round[1] if self._round else self._context.order
            self._status.log(self._log.record(outcome.step, order.samples_before(outcome.step), loss))
        return halt

    def _commit_replica_if_due(self) -> None:
        state, every = self._state, self._context.job.checkpoint.peer_every_steps
        if not (self.assignment.replica_ranks and every and state.step % every == 0):
            return
        self.monitor.enter("checkpoint")
        wait_for_device(state.dense.device, self.monitor)
        dense_state = state.dense.copy_state()
        self.monitor.wait_for("peers")
        self._rollback.commit_replica(self._replica_group, self.tables, state.step, dense_state, self._stream_state())

    def _new_monitor(self) -> StepMonitor:
        return StepMonitor(self._status.enter, self._tracer.enter, self._watch.mark if self._watch else lambda: None)

    def _cached_batches(self) -> Iterator[Batch]:
        context = self._context
        assert isinstance(context.train, Split)
        batches = self._inputs.cached(context.train, range(self._state.step, context.last_step), self.assignment)
        return self._inputs.for_training(batches, self._state.step, self.assignment, None)
