"""Who the workers are and how they fare: hiring, warm-up, pings, and calls to several at once."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from orchestrator.checkpoint.manifest import DamagedError
from orchestrator.data.cache import CacheDamagedError
from orchestrator.driver import policy
from orchestrator.driver.messages import Died, Group, Message
from orchestrator.errors import ShardwiseError
from orchestrator.job.schema import Workers
from orchestrator.worker.protocol import Answered, Orders, Profile, Pulse, Raised, Remains, Returned

POLL_S, _EAGER_S = 0.05, 0.005
_PING_EVERY_S, _MOST_PINGS_PER_S = 0.25, 256
_NODES_EVERY_S = 0.25
#: How long a new worker counts as starting before it has answered: in any case, and if the cluster is large enough.
_SHOWS_UP_WITHIN_S, _STARTS_WITHIN_S = 4.0, 60.0
#: Less processor time than this share of the clock is a thread that only waits.
_ASLEEP_SHARE = 0.002
#: After a failure, the time in which a survivor must answer, and then be free, to be in the next group.
_ANSWER_WITHIN_S, _UNWIND_WITHIN_S = 1.0, 5.0


LOST_CONNECTION = "lost its connection to another worker"


def _what_befell(report: str) -> str:
    first_line = report.splitlines()[0].lower()
    return f"{LOST_CONNECTION}\n{report}" if "gloo" in first_line or "nccl" in first_line else f"failed: {report}"


class GroupFailedError(Exception):
    """A member died, hung or lost its connections. The members' state is no longer one model."""


@dataclass
class Hire:
    duty: Literal["idle", "warming", "working", "unwinding"]
    hired_at: float
    call: int = -1
    profile: Profile | None = None
    #: None until the cluster has found room for it.
    pulse: Pulse | None = None
    ready_at: float = 0.0
    heard_at: float = 0.0
    ticked_at: float = 0.0
    awake_at: float = 0.0
    pinged_at: float | None = None
    pings_out: int = 0
    #: Whether its pulses count this generation's steps: from a training call until its next seat.
    stepping: bool = False
    remains: Remains | None = None


@dataclass
class Roster:
    group: Group
    limits: Workers
    on_pulse: Callable[[int, Pulse], None]
    hires: dict[int, Hire] = field(default_factory=dict)
    members: tuple[int, ...] = ()
    #: Errors that will recur, from workers that never took part. Members can still save.
    refusal: ShardwiseError | None = None
    #: Why workers without a seat were lost since this was last emptied.
    mishaps: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._ids, self._calls = itertools.count(), itertools.count()
        self._orders = Orders()
        self._results: dict[int, Any] = {}
        self._failure: str | None = None
        self._fatal: ShardwiseError | None = None
        self._failed_warm_ups, self._crashed_at = 0, 0.0
        self._hosting: set[str] = set()
        self._capacity = 0
        self._lost_nodes: dict[str, float] = {}
        self._polled_at = self._nodes_at = self._finished_at = self.group.now()

    def staff(self, target: int) -> None:
        """Have `target` workers, present or awaited, on nodes that are staying."""
        for worker in self.draining() - set(self.members):
            self.dismiss(worker)
        surplus = len(self.hires) - len(self.draining()) - target
        others = [worker for worker in self.hires if worker not in self.members]
        others.sort(key=lambda w: (self.hires[w].pulse is not None, self.hires[w].profile is not None, -w))
        for worker in others[: max(surplus, 0)]:
            self.dismiss(worker)
        if self.members and self.group.now() - self._crashed_at < policy.rehire_after_s(self._failed_warm_ups):
            return
        for worker in itertools.islice(self._ids, max(-surplus, 0)):
            self.group.hire(worker)
            self.hires[worker] = Hire("warming", self.group.now())
            self._send(worker, "warming", "warm_up", ())

    def dismiss(self, worker: int) -> None:
        if self.hires.pop(worker, None):
            self.group.dismiss(worker)

    def draining(self) -> frozenset[int]:
        return frozenset(w for w, hire in self.hires.items() if hire.pulse and hire.pulse.node in self._lost_nodes)

    def spares(self) -> tuple[policy.Spare, ...]:
        now, taken = self.group.now(), self.draining() | set(self.members)
        return tuple(
            policy.Spare(worker, now - hire.ready_at)
            for worker, hire in self.hires.items()
            if hire.duty == "idle" and worker not in taken and self._silent_s(hire) < _ANSWER_WITHIN_S
        )

    def profiles(self, workers: Iterable[int]) -> list[Profile]:
        return [profile for worker in workers if (profile := self.hires[worker].profile)]

    def nodes(self, workers: Iterable[int]) -> list[str]:
        return [pulse.node for worker in workers if (pulse := self.hires[worker].pulse)]

    def remains(self, generation: int) -> dict[int, Remains]:
        """What the spares still have of a generation."""
        left = {spare.worker: self.hires[spare.worker].remains for spare in self.spares()}
        return {worker: found for worker, found in left.items() if found and found.generation == generation}

    def warming(self) -> int:
        return self.present() - sum(hire.profile is not None for hire in self.hires.values())

    def present(self) -> int:
        """Workers that the cluster has room for, or has not yet had the time to start."""
        ages_s = [self.group.now() - hire.hired_at for hire in self.hires.values() if hire.pulse is None]
        answered = len(self.hires) - len(ages_s)
        just_requested = sum(age_s < _SHOWS_UP_WITHIN_S for age_s in ages_s)
        starting = min(sum(age_s < _STARTS_WITHIN_S for age_s in ages_s), self._capacity - answered)
        return answered + max(just_requested, starting)

    def recent_node_losses(self) -> int:
        return sum(self.group.now() - at < policy.FLAP_WINDOW_S for at in self._lost_nodes.values())

    def run(self, method: str, arguments: Mapping[int, tuple[Any, ...]], meanwhile: Callable[[], None]) -> list[Any]:
        """Call a method on members, each with its own arguments, and return their results in that order."""
        self._check()
        self._results = {}
        for worker, own in arguments.items():
            self._send(worker, "working", method, own)
        while True:
            self.poll()
            if len(self._results) == len(arguments):
                return [self._results[worker] for worker in arguments]
            meanwhile()

    def halt(self) -> None:
        """End the training call at the next step that all members agree on. One member spreads the word."""
        first = self.members[0]
        if self._orders.halt_through < self.hires[first].call:
            self._orders = Orders(next(self._calls), self._orders.abort_through)
            self._ping(first)

    def disband(self) -> None:
        """After a failure: free everyone from their collectives, and see who comes back."""
        self._orders = Orders(self._orders.halt_through, next(self._calls))
        for worker, hire in self.hires.items():
            if hire.profile:
                self._ping(worker)
                self._send(worker, "unwinding", "leave", ())
        self.members, self._failure = (), None
        deadline = self.group.now() + _UNWIND_WITHIN_S
        while self.group.now() < deadline and any(
            hire.duty == "unwinding" and self._silent_s(hire) < _ANSWER_WITHIN_S for hire in self.hires.values()
        ):
            self.poll()
        for hire in self.hires.values():
            hire.stepping = False

    def poll(self, eagerly: bool = False) -> None:
        """Take in what the workers have to say. Raises if the members have failed."""
        messages = self.group.receive(_EAGER_S if eagerly else POLL_S)
        away_s = max(self.group.now() - self._polled_at - POLL_S, 0)
        for hire in self.hires.values():  # time in which the driver did not listen is no worker's fault
            hire.ticked_at += away_s
            hire.awake_at += away_s
            hire.pinged_at = None if hire.pinged_at is None else hire.pinged_at + away_s
        self._finished_at += away_s
        for message in messages:
            if message.worker in self.hires:
                self._take(message, self.hires[message.worker])
        now = self._polled_at = self.group.now()

        every_s = max(_EAGER_S if eagerly else _PING_EVERY_S, len(self.hires) / _MOST_PINGS_PER_S)
        for worker, hire in self.hires.items():
            if not hire.pings_out and (hire.pulse is None or now - hire.heard_at >= every_s):
                self._ping(worker)
        if now - self._nodes_at >= _NODES_EVERY_S:
            self._nodes_at = now
            self._capacity = self.group.capacity() if any(not hire.pulse for hire in self.hires.values()) else 0
            self._lost_nodes = dict.fromkeys(self.group.leaving_nodes() & self._hosting, now) | self._lost_nodes

        health = {worker: self._health(hire, hire.pulse) for worker, hire in self.hires.items() if hire.pulse}
        diagnosis = policy.diagnose(health, self.limits)
        for worker, reason in diagnosis.hung.items():
            self._lose(worker, reason)
        self._failure = self._failure or diagnosis.stall
        self._check()

    def _check(self) -> None:
        fatal, self._fatal = self._fatal, None
        if fatal:
            raise fatal
        if self._failure:
            raise GroupFailedError(self._failure)

    def _take(self, message: Message, hire: Hire) -> None:
        if isinstance(message, Died):
            self._lose(message.worker, message.cause)
            return
        self._hear(hire, message.pulse)
        self.on_pulse(message.worker, message.pulse)
        match message:
            case Answered():
                hire.pings_out -= 1
                hire.pinged_at = hire.heard_at if hire.pings_out else None
            case Raised(error=ShardwiseError() as error) if hire.duty == "warming":
                self.refusal = error
                self.dismiss(message.worker)
            case Raised(unfit=str(reason), error=text):
                self._lose(message.worker, f"{reason}\n{text}")
            case Raised(error=DamagedError() | CacheDamagedError()) if message.call != hire.call:
                pass  # the next try finds it again, if it still matters
            case Raised(error=ShardwiseError() as error):
                self._fatal = self._fatal or error
            case _ if message.call != hire.call:
                pass  # of a call that was given up
            case Raised(error=str(text)) if hire.duty == "working":
                self._failure = self._failure or f"{self._name(message.worker)} {_what_befell(text)}"
            case Raised(error=text):
                self._lose(message.worker, f"failed: {text}")
            case Returned(value=value):
                if hire.duty == "warming":
                    hire.profile, hire.ready_at, self._failed_warm_ups = value, hire.heard_at, 0
                if hire.duty == "unwinding":
                    hire.remains = value
                if hire.duty == "working":
                    self._results[message.worker], self._finished_at = value, hire.heard_at
                hire.duty = "idle"

    def _hear(self, hire: Hire, pulse: Pulse) -> None:
        now, before = self.group.now(), hire.pulse
        if before is None or pulse.ticks > before.ticks:
            hire.ticked_at = hire.awake_at = now
        elif pulse.cpu_s - before.cpu_s > _ASLEEP_SHARE * (now - hire.heard_at):
            hire.awake_at = now
        if before is None and hire.pings_out:
            hire.pinged_at = now  # it was waiting for room until now
        hire.pulse, hire.heard_at = pulse, now
        self._hosting.add(pulse.node)

    def _lose(self, worker: int, reason: str) -> None:
        story = f"{self._name(worker)} {reason}"
        if worker in self.members:
            self._failure = story
        else:
            self.mishaps.append(story)
        if self.hires[worker].duty == "warming":
            self._failed_warm_ups, self._crashed_at = self._failed_warm_ups + 1, self.group.now()
        self.dismiss(worker)

    def _name(self, worker: int) -> str:
        hire = self.hires[worker]
        name = f"the worker of rank {self.members.index(worker)}" if worker in self.members else "a worker"
        return name + (f" (pid {hire.pulse.pid} on {hire.profile.host})" if hire.pulse and hire.profile else "")

    def _send(self, worker: int, duty: Any, method: str, arguments: tuple[Any, ...]) -> None:
        hire = self.hires[worker]
        hire.duty, hire.call, hire.remains = duty, next(self._calls), None
        hire.ticked_at = hire.awake_at = self._polled_at
        hire.stepping = method == "train" or (hire.stepping and method == "leave")
        self.group.call(worker, hire.call, method, arguments)

    def _ping(self, worker: int) -> None:
        hire = self.hires[worker]
        hire.pinged_at = hire.pinged_at if hire.pings_out else self._polled_at
        hire.pings_out += 1
        self.group.ping(worker, self._orders if hire.profile else Orders())  # no abort is for a warm-up

    def _health(self, hire: Hire, pulse: Pulse) -> policy.Health:
        # A member that finishes its call is progress for those who were waiting for it.
        since = self._finished_at if hire.duty == "working" else 0.0
        still_s, asleep_s = (self._polled_at - max(at, since) for at in (hire.ticked_at, hire.awake_at))
        return policy.Health(hire.duty, pulse.activity, self._silent_s(hire), still_s, asleep_s, pulse.unfit)

    def _silent_s(self, hire: Hire) -> float:
        return 0.0 if hire.pinged_at is None else self._polled_at - hire.pinged_at
