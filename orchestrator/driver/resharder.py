"""Put the model on a set of workers: from a checkpoint, from the workers that hold it now, or from peer memory.

The driver only sends the old and the new plan. The rows move from worker to worker, in `worker/transfer.py`.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from orchestrator.checkpoint import reader
from orchestrator.checkpoint.manifest import CheckpointRef
from orchestrator.driver import replicas
from orchestrator.driver.planning import Planning
from orchestrator.driver.policy import WorkerIds
from orchestrator.driver.worker_pool import WorkerPool
from orchestrator.embeddings.storage.arena import DIRTY_BITS
from orchestrator.worker.protocol import RankAssignment, ReshardPlan, TrainContext
from planner.cost import Estimate
from planner.move_cost import CurrentPlan
from planner.moves import PlanChange, count_rounds
from planner.plan import Plan

#: Calls a method on some workers, each with its own arguments, and returns their results.
Call = Callable[[str, Mapping[int, tuple[Any, ...]]], list[Any]]


@dataclass(frozen=True)
class Generation:
    """One process group: its workers, and the plan that they follow."""

    number: int
    workers: WorkerIds
    estimate: Estimate
    #: For each rank, the rank that keeps its replica. This is empty without peer memory.
    replica_ranks: tuple[int, ...]

    @property
    def plan(self) -> Plan:
        return self.estimate.plan

    def assignments(self) -> dict[int, RankAssignment]:
        return {
            worker: RankAssignment(self.number, self.plan, rank, self.replica_ranks)
            for rank, worker in enumerate(self.workers)
        }


class Resharder:
    def __init__(
        self,
        context: TrainContext,
        planning: Planning,
        pool: WorkerPool,
        call: Call,
        clear_rendezvous: Callable[[int], None],
        retry_storage: Callable[[Callable[[], Any]], Any],
    ) -> None:
        #: The last generation that was put in place. It stays here after a failure.
        self.current: Generation | None = None
        self._context = context
        self._planning = planning
        self._pool = pool
        self._call = call
        self._clear_rendezvous = clear_rendezvous
        self._retry_storage = retry_storage
        self._numbers = itertools.count()
        self._planned_ahead: tuple[WorkerIds, Estimate] | None = None

    def fits(self, workers: WorkerIds) -> bool:
        return self._planning.fits(self._pool.infos(self._in_rank_order(workers)))

    def plan(self, workers: WorkerIds, step: int) -> Estimate:
        """The plan is remembered, so calling this while the workers still train takes it out of a resize's pause."""
        workers = self._in_rank_order(workers)
        if self._planned_ahead is None or self._planned_ahead[0] != workers:
            current = None
            if self.current:
                ranks = {worker: rank for rank, worker in enumerate(workers)}
                new_ranks = [ranks.get(worker) for worker in self.current.workers]
                current = CurrentPlan(self.current.plan, new_ranks, self._steps_left(step))
            self._planned_ahead = workers, self._planning.plan(self._pool.infos(workers), current)
        return self._planned_ahead[1]

    def restore(self, workers: WorkerIds, source: CheckpointRef | None, step: int, may_roll_back: bool) -> Estimate:
        """Load a checkpoint, or the initial state. If they `may_roll_back`, survivors use their undo logs."""
        new = self._new_generation(workers, step)
        survivors = self._pool.survivors_of(self.current.number) if self.current and may_roll_back else {}
        sources = self._retry_storage(lambda: reader.by_rank(source, new.plan)) if source else [None] * len(workers)
        self._pool.set_members(new.workers)
        arguments = {
            worker: (assignment, sources[assignment.rank], step, worker in survivors)
            for worker, assignment in new.assignments().items()
        }
        self._call("restore", arguments)
        return self._adopt(new)

    def resize(self, workers: WorkerIds, step: int, holders: WorkerIds | None = None) -> tuple[Estimate, int]:
        """Move rows to a new set of workers. Returns the new plan, and the bytes that moved.

        `holders` names the worker that has each old rank's rows, if that is not the rank's own worker.
        """
        assert self.current is not None
        old = self.current
        new = self._new_generation(workers, step)
        holders = holders or old.workers
        workload = self._planning.workload
        blocks = (block for table in workload.tables for block in table.blocks)
        row_bytes = {block.name: block.row_bytes + DIRTY_BITS.row_bytes for block in blocks}
        change = PlanChange(old.plan, holders, new.plan, new.workers, row_bytes)
        received_bytes = change.received_bytes()
        everyone = tuple(dict.fromkeys([*holders, *workers]))
        newcomers = everyone[len(set(holders)) :]
        rounds = count_rounds(received_bytes, workload.chunk_bytes)
        plans = {
            worker: ReshardPlan(new.number, step, worker, everyone, newcomers, change, rounds) for worker in everyone
        }
        assignments = new.assignments()
        self._pool.set_members(everyone)
        self._call("reshard", {worker: (plans[worker], assignments.get(worker)) for worker in everyone})
        return self._adopt(new), int(received_bytes.sum())

    def recover_from_peers(self, workers: WorkerIds, least_step: float) -> tuple[Estimate, int] | None:
        """Recover from peer memory if it has all rows of a step from `least_step` on. Returns plan and step."""
        old = self.current
        if old is None:
            return None
        survivors = self._pool.survivors_of(old.number)
        found = replicas.newest_step_in_memory(old.workers, old.replica_ranks, survivors, least_step)
        if found is None:
            return None
        step, holders = found
        pairs = list(zip(holders, old.workers, strict=True))
        with_own_rows = {holder for holder, worker in pairs if holder == worker}
        with_replica_rows = {holder for holder, worker in pairs if holder != worker}
        self._pool.set_members(tuple(dict.fromkeys([*holders, *workers])))
        self._call("roll_back", {w: (step, w in with_own_rows, w in with_replica_rows) for w in holders})
        estimate, _ = self.resize(workers, step, holders)
        return estimate, step

    def _steps_left(self, step: int) -> int:
        """A better plan is worth moving rows for only if it serves enough steps."""
        return max((self._context.expected_last_step or self._context.last_step) - step, 0)

    def _in_rank_order(self, workers: WorkerIds) -> WorkerIds:
        """The workers of one node get neighbouring ranks. Otherwise the order stays as it is."""
        by_node = defaultdict(list)
        for worker, node in zip(workers, self._pool.nodes_of(workers), strict=True):
            by_node[node].append(worker)
        return tuple(itertools.chain.from_iterable(by_node.values()))

    def _new_generation(self, workers: WorkerIds, step: int) -> Generation:
        workers = self._in_rank_order(workers)
        number = next(self._numbers)
        self._clear_rendezvous(number - 1)
        has_replicas = self._context.job.checkpoint.peer_every_steps and len(workers) > 1
        replica_ranks = replicas.replica_ranks(self._pool.nodes_of(workers)) if has_replicas else ()
        return Generation(number, workers, self.plan(workers, step), replica_ranks)

    def _adopt(self, new: Generation) -> Estimate:
        self._pool.set_members(new.workers)
        self.current = new
        self._planned_ahead = None
        return new.estimate
