"""The run's workers: starting and removing them, calling the members, and noticing when one dies or hangs.

`poll` takes in every message. A death arrives as `WorkerDied` from the cluster backend, a hang is found by
`hang_detection`, and a silent host by `link_watch`. Each leads to `_lose`, and if the worker was a member, `poll` then
raises GroupFailedError.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from orchestrator.cluster.backend import ClusterBackend, Message, WorkerDied
from orchestrator.data.cache import CacheDamagedError
from orchestrator.driver import hang_detection, policy
from orchestrator.driver.hang_detection import CallState
from orchestrator.driver.link_watch import LinkWatch
from orchestrator.driver.node_watch import NodeWatch
from orchestrator.driver.policy import IdleWorker, WorkerIds
from orchestrator.driver.worker_state import WorkerState
from orchestrator.errors import DamagedError, ShardwiseError
from orchestrator.job.sections import Workers
from orchestrator.worker.protocol import (
    CallError,
    CallResult,
    Heartbeat,
    Interrupts,
    PingReply,
    RecoverableSteps,
    StreamState,
    WorkerInfo,
)

LOST_CONNECTION = "lost its connection to another worker"

_POLL_S = 0.05
_EAGER_POLL_S = 0.005
_PING_EVERY_S = 0.25
_MOST_PINGS_PER_S = 256
#: A worker that has not answered yet counts as present for this long, and for longer if the cluster has room for it.
_PRESENT_FOR_S = 4.0
_PRESENT_WITH_ROOM_FOR_S = 60.0
#: A worker that takes longer than this to answer a ping is not given a rank.
_ANSWER_WITHIN_S = 1.0
#: After a failure, the next group waits this long for a survivor that has gone to sleep in the failed step.
_ASLEEP_FOR_S = 5.0


class GroupFailedError(Exception):
    """A member died, hung or lost its connections. The members' states no longer form one model."""


class WorkerPool:
    def __init__(
        self, backend: ClusterBackend, limits: Workers, on_heartbeat: Callable[[int, Heartbeat], None]
    ) -> None:
        #: All workers by id, from the request for one until its removal.
        self.workers: dict[int, WorkerState] = {}
        #: The workers that hold the model, in rank order.
        self.members: WorkerIds = ()
        #: An error from a worker's warm-up that every new worker would meet too. The members can still save.
        self.warm_up_error: ShardwiseError | None = None
        self.nodes = NodeWatch(backend)
        self._links = LinkWatch(limits.silent_host_s)
        self._backend = backend
        self._limits = limits
        self._on_heartbeat = on_heartbeat
        self._worker_ids = itertools.count()
        self._call_numbers = itertools.count()
        self._interrupts = Interrupts()
        self._results: dict[int, Any] = {}
        self._group_failure: str | None = None
        self._fatal_error: ShardwiseError | None = None
        self._other_losses: list[str] = []
        self._failed_warm_ups = 0
        self._warm_up_failed_at = 0.0
        self._polled_at = self._result_at = backend.now()

    # Starting and removing workers.

    def scale_to(self, target: int) -> None:
        """Have `target` workers, present or requested, on nodes that are staying. Members are never removed here."""
        for worker in self.draining() - set(self.members):
            self.remove(worker)
        counted = self.workers.keys() - self.draining() - self._cut_off()
        surplus = len(counted) - target
        others = sorted(counted.difference(self.members), key=self._usefulness)
        for worker in others[: max(surplus, 0)]:
            self.remove(worker)
        since_crash_s = self._backend.now() - self._warm_up_failed_at
        if self.members and since_crash_s < policy.restart_delay_s(self._failed_warm_ups):
            return
        for worker in itertools.islice(self._worker_ids, max(-surplus, 0)):
            self._backend.start_worker(worker)
            self.workers[worker] = WorkerState(self._backend.now())
            self._send(worker, "warming", "warm_up", ())

    def remove(self, worker: int) -> None:
        if self.workers.pop(worker, None):
            self._backend.remove_worker(worker)

    def set_members(self, workers: WorkerIds) -> None:
        """From now on, the loss of one of these is a failure of the group."""
        self.members = workers

    # What there is.

    def draining(self) -> frozenset[int]:
        return frozenset(
            worker
            for worker, one in self.workers.items()
            if one.heartbeat and self.nodes.is_leaving(one.heartbeat.node)
        )

    def idle_workers(self) -> tuple[IdleWorker, ...]:
        now = self._backend.now()
        unavailable = self.draining() | self._cut_off() | set(self.members)
        return tuple(
            IdleWorker(worker, now - one.ready_at)
            for worker, one in self.workers.items()
            if one.state == "idle" and worker not in unavailable and self._is_answering(one)
        )

    def cut_off_hosts(self) -> list[str]:
        """The hosts whose workers are not used, because they cannot reach some of the others."""
        return sorted({info.host for info in self.infos(self._cut_off())})

    def infos(self, workers: Iterable[int]) -> list[WorkerInfo]:
        return [info for worker in workers if (info := self.workers[worker].info)]

    def nodes_of(self, workers: Iterable[int]) -> list[str]:
        return [heartbeat.node for worker in workers if (heartbeat := self.workers[worker].heartbeat)]

    def survivors_of(self, generation: int) -> dict[int, RecoverableSteps]:
        """The idle workers that still have something of a generation in memory."""
        recoverable = {idle.worker: self.workers[idle.worker].recoverable for idle in self.idle_workers()}
        return {worker: steps for worker, steps in recoverable.items() if steps and steps.generation == generation}

    def remembered_stream_states(self) -> dict[int, StreamState]:
        """Where streamed data stood at the steps that the survivors of a failure have replicas of."""
        recoverable = sorted(
            filter(None, (one.recoverable for one in self.workers.values())), key=lambda one: one.generation
        )
        return {step: state for one in recoverable for step, state in one.stream_states.items()}

    def warming_count(self) -> int:
        return self.present_count() - len(self.infos(self.workers.keys() - self._cut_off()))

    def present_count(self) -> int:
        """The workers that have answered, and those that the cluster has not yet had the time to start."""
        now = self._backend.now()
        ages_s = [now - one.requested_at for one in self.workers.values() if one.heartbeat is None]
        answered = len(self.workers) - len(ages_s)
        just_requested = sum(age_s < _PRESENT_FOR_S for age_s in ages_s)
        with_room = min(sum(age_s < _PRESENT_WITH_ROOM_FOR_S for age_s in ages_s), self.nodes.capacity - answered)
        return answered - len(self._cut_off()) + max(just_requested, with_room)

    def take_other_losses(self) -> list[str]:
        """Why workers that were no members have been lost, since the last call of this."""
        losses = self._other_losses
        self._other_losses = []
        return losses

    # Calls.

    def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]], meanwhile: Callable[[], None]) -> list[Any]:
        """Call a method on some members, each with its own arguments, and return their results in that order."""
        self._raise_if_failed()
        self._results = {}
        for worker, own_arguments in arguments.items():
            self._send(worker, "working", method, own_arguments)
        while True:
            self.poll()
            if len(self._results) == len(arguments):
                return [self._results[worker] for worker in arguments]
            meanwhile()

    def request_halt(self) -> None:
        """End the training call after a step that all members agree on. Rank 0 tells the others in the all-reduce."""
        first = self.members[0]
        if self._interrupts.halt_through < self.workers[first].call:
            self._interrupts = Interrupts(next(self._call_numbers), self._interrupts.abort_through)
            self._ping(first)

    def abort_group(self) -> None:
        """Free all workers from their collectives, and wait for those that are on their way back."""
        self._interrupts = Interrupts(self._interrupts.halt_through, next(self._call_numbers))
        for worker, one in self.workers.items():
            if one.info:
                self._ping(worker)
                self._send(worker, "leaving", "leave", ())
        self.members = ()
        self._group_failure = None
        while any(map(self._is_unwinding, self.workers)):
            self.poll()
        for one in self.workers.values():
            one.on_group_ended()

    def poll(self, eagerly: bool = False) -> None:
        """Take in the workers' messages, ping them, and look for hangs. Raises if the group has failed."""
        messages = self._backend.receive(_EAGER_POLL_S if eagerly else _POLL_S)
        away_s = max(self._backend.now() - self._polled_at - _POLL_S, 0)
        for one in self.workers.values():
            one.excuse(away_s)
        self._result_at += away_s
        for message in messages:
            if message.worker in self.workers:
                self._handle(message, self.workers[message.worker])
        now = self._polled_at = self._backend.now()

        ping_every_s = max(_EAGER_POLL_S if eagerly else _PING_EVERY_S, len(self.workers) / _MOST_PINGS_PER_S)
        for worker, one in self.workers.items():
            if one.is_due_for_ping(now, ping_every_s):
                self._ping(worker)
        self.nodes.refresh(needs_capacity=any(one.heartbeat is None for one in self.workers.values()))

        self._check_links(now)
        health = {worker: one.health(now, self._result_at) for worker, one in self.workers.items() if one.heartbeat}
        diagnosis = hang_detection.diagnose(health, self._limits)
        for worker, reason in diagnosis.hung.items():
            self._lose(worker, reason)
        self._group_failure = self._group_failure or diagnosis.stall
        self._raise_if_failed()

    def close(self) -> None:
        self._links.close()

    def _check_links(self, now: float) -> None:
        heartbeats = {worker: one.heartbeat for worker, one in self.workers.items() if one.heartbeat}
        self._links.refresh(now, heartbeats, self.members)
        limit = f"{self._limits.silent_host_s:g} s (workers.silent_host_s)"
        for worker in sorted(self._links.silent & self.workers.keys()):
            self._lose(worker, f"is on a host that gave no answer for {limit}")
        for worker in self._cut_off().intersection(self.members):
            self._group_failure = f"{self._describe(worker)} cannot reach some of the other workers' hosts"

    def _cut_off(self) -> frozenset[int]:
        nodes = self._links.cut_off
        return frozenset(
            w for w, one in self.workers.items() if nodes and one.heartbeat and one.heartbeat.node in nodes
        )

    def _is_unwinding(self, worker: int) -> bool:
        """Whether a survivor is still leaving the failed step. On a GPU, that means copying its rows to the host."""
        one = self.workers[worker]
        if one.state != "leaving":
            return False
        if not self._is_answering(one):
            return self._links.is_alive(worker)
        health = one.health(self._polled_at, self._result_at)
        is_active = health.asleep_s < _ASLEEP_FOR_S or health.activity == "storage"
        return is_active and health.stalled_s < max(self._limits.hang_timeout_s, _ASLEEP_FOR_S)

    def _handle(self, message: Message, sender: WorkerState) -> None:
        if isinstance(message, WorkerDied):
            self._lose(message.worker, message.cause)
            return
        sender.on_heartbeat(message.heartbeat, self._backend.now())
        self.nodes.add(message.heartbeat.node)
        self._on_heartbeat(message.worker, message.heartbeat)
        if isinstance(message, PingReply):
            sender.on_ping_reply()
        elif isinstance(message, CallError):
            self._handle_error(message, sender)
        elif message.call == sender.call:  # otherwise it is the result of a call that was aborted
            self._handle_result(message, sender)

    def _handle_result(self, message: CallResult, sender: WorkerState) -> None:
        if sender.state == "warming":
            self._failed_warm_ups = 0
        elif sender.state == "working":
            self._results[message.worker] = message.value
            self._result_at = sender.heard_at
        sender.on_result(message.value)

    def _handle_error(self, message: CallError, sender: WorkerState) -> None:
        error = message.error
        was_aborted = message.call != sender.call
        if isinstance(error, ShardwiseError):
            if sender.state == "warming":
                self.warm_up_error = error
                self.remove(message.worker)
            # If damage that an aborted call met still matters, the next try meets it again.
            elif not (was_aborted and isinstance(error, DamagedError | CacheDamagedError)):
                self._fatal_error = self._fatal_error or error
        elif message.unfit:
            self._lose(message.worker, f"{message.unfit}\n{error}")
        elif was_aborted:
            pass
        elif sender.state == "working":
            self._group_failure = self._group_failure or f"{self._describe(message.worker)} {_explain(error)}"
        else:
            self._lose(message.worker, f"failed: {error}")

    def _lose(self, worker: int, reason: str) -> None:
        cause = f"{self._describe(worker)} {reason}"
        if worker in self.members:
            self._group_failure = cause
        else:
            self._other_losses.append(cause)
        if self.workers[worker].state == "warming":
            self._failed_warm_ups += 1
            self._warm_up_failed_at = self._backend.now()
        self.remove(worker)

    def _raise_if_failed(self) -> None:
        fatal_error = self._fatal_error
        self._fatal_error = None
        if fatal_error:
            raise fatal_error
        if self._group_failure:
            raise GroupFailedError(self._group_failure)

    def _send(self, worker: int, state: CallState, method: str, arguments: tuple[Any, ...]) -> None:
        call = next(self._call_numbers)
        self.workers[worker].on_call(call, method, state, self._polled_at)
        self._backend.call(worker, call, method, arguments)

    def _ping(self, worker: int) -> None:
        one = self.workers[worker]
        one.on_ping(self._polled_at)
        interrupts = self._interrupts if one.info else Interrupts()  # a warm-up is never aborted
        self._backend.ping(worker, replace(interrupts, probe=self._links.to_probe(worker)))

    def _is_answering(self, one: WorkerState) -> bool:
        return one.silent_s(self._polled_at) < _ANSWER_WITHIN_S

    def _usefulness(self, worker: int) -> tuple[bool, bool, int]:
        """A worker is worth more once it has started, more again once it has warmed up, and then the older it is."""
        one = self.workers[worker]
        return one.heartbeat is not None, one.info is not None, -worker

    def _describe(self, worker: int) -> str:
        one = self.workers[worker]
        name = f"the worker of rank {self.members.index(worker)}" if worker in self.members else "a worker"
        return f"{name} (pid {one.heartbeat.pid} on {one.info.host})" if one.heartbeat and one.info else name


def _explain(report: str) -> str:
    first_line = report.splitlines()[0].lower()
    is_lost_connection = any(name in first_line for name in ("gloo", "nccl", "shared memory link"))
    return f"{LOST_CONNECTION}\n{report}" if is_lost_connection else f"failed: {report}"
