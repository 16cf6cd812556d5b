"""Every decision of the driver, as pure functions of what it knows."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from orchestrator.driver.cadence import Due
from orchestrator.job.schema import Workers
from orchestrator.worker.protocol import Activity, Remains

#: How long a ready worker waits for others that are still warming up, to make one change of several.
GATHER_S = 10.0
#: Node losses within this time count as one spell of flapping.
FLAP_WINDOW_S = 300.0
#: Loading libraries from a cold disk can keep a new worker from answering.
_WARM_UP_PATIENCE = 4

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Spare:
    """A warm worker with no seat."""

    worker: int
    ready_s: float


@dataclass(frozen=True)
class Situation:
    #: Those who hold the model, in rank order. Empty before the start and after a failure.
    members: Ids
    #: Members whose node is about to go.
    draining: frozenset[int]
    #: The longest-serving first.
    spares: tuple[Spare, ...]
    warming: int
    target: int
    minimum: int
    recent_node_losses: int
    stop_requested: bool
    started: bool
    finished: bool
    #: Whether the present step has a checkpoint, and whether some step's is being written.
    saved: bool
    saving: bool
    save_due: Due
    evaluation_due: bool
    #: Whether requests for rows wait to be served.
    asked: bool
    #: Whether an edit or an evaluation waits for its checkpoint. Training waits with it.
    unsecured: bool


@dataclass(frozen=True)
class Decision:
    action: Literal[
        "wait", "restore", "train", "resize", "serve", "evaluate", "save", "flush", "release", "finish", "stop"
    ]
    workers: Ids = ()


def decide(now: Situation, fits: Callable[[Ids], bool]) -> Decision:
    if not now.members:
        if now.stop_requested:
            return Decision("stop")
        workers = _choose([spare.worker for spare in now.spares], now, fits)
        gathering = not now.started and len(workers) < now.target and _gathering(now)
        return Decision("restore", workers) if workers and not gathering else Decision("wait")

    secure = Decision("flush" if now.saving else "save")
    if now.unsecured:
        return secure
    if now.evaluation_due and not now.stop_requested and (now.finished or not now.draining):
        return Decision("flush" if now.saving else "evaluate")
    if now.stop_requested or now.finished:
        return Decision("stop" if now.stop_requested else "finish") if now.saved else secure

    staying = [worker for worker in now.members if worker not in now.draining]
    # A draining node's rows need a home now; otherwise newcomers can wait for a good moment.
    patience_s = 0.0 if now.draining else settle_s(now.recent_node_losses)
    joining = [spare.worker for spare in now.spares if spare.ready_s >= patience_s]
    if not now.draining and len(staying) + len(joining) < now.target and _gathering(now):
        joining = []
    workers = _choose(staying + joining, now, fits)
    if not workers:
        return Decision("release") if now.saved else secure
    if workers != now.members:
        return Decision("resize", workers)
    if now.asked:
        return Decision("flush" if now.saving else "serve")
    return secure if now.save_due in ("now", "soon") and not now.saved else Decision("train")


def settle_s(recent_node_losses: int) -> float:
    """How long a newcomer must have lasted to be worth a resize. It grows while nodes come and go."""
    return 0.0 if recent_node_losses < 2 else min(5.0 * 2 ** min(recent_node_losses - 2, 8), 60.0)


def rehire_after_s(failed_warm_ups: int) -> float:
    """A node on which workers keep crashing should not be kept busy starting them."""
    return 0.0 if failed_warm_ups < 3 else min(2.0 ** min(failed_warm_ups, 9), 300.0)


def _gathering(now: Situation) -> bool:
    return bool(now.warming and now.spares and max(spare.ready_s for spare in now.spares) < GATHER_S)


def _choose(available: Sequence[int], now: Situation, fits: Callable[[Ids], bool]) -> Ids:
    """As many as the target if they fit; else the nearest count that does, fewer before more."""
    nearest = min(now.target, len(available))
    counts = [*range(nearest, now.minimum - 1, -1), *range(nearest + 1, len(available) + 1)]
    return next((tuple(available[:count]) for count in counts if fits(tuple(available[:count]))), ())


def guardians(nodes: Sequence[str]) -> tuple[int, ...]:
    """For each rank, the rank that mirrors it: one on another node, unless one node has most of the workers."""
    ring = sorted(range(len(nodes)), key=nodes.__getitem__)
    shift = min(max(Counter(nodes).values()), len(nodes) // 2)
    places = {rank: place for place, rank in enumerate(ring)}
    return tuple(ring[(places[rank] + shift) % len(ring)] for rank in range(len(ring)))


def rescue(
    workers: Ids, guarded_by: Sequence[int], remains: Mapping[int, Remains], least_step: float
) -> tuple[int, Ids] | None:
    """The newest step of which every old rank's rows are in memory, with the worker that has each."""
    steps = {step for left in remains.values() for step in left.ward_steps if step >= least_step}
    for step in sorted(steps, reverse=True):
        own = {worker for worker, left in remains.items() if step in left.own_steps and left.ward_steps}
        wards = {worker for worker, left in remains.items() if step in left.ward_steps}
        pairs = zip(workers, (workers[rank] for rank in guarded_by), strict=True)
        holders = [
            worker if worker in own else guardian for worker, guardian in pairs if worker in own or guardian in wards
        ]
        if len(holders) == len(workers):
            return step, tuple(holders)
    return None


@dataclass(frozen=True)
class Health:
    duty: Literal["idle", "warming", "working", "unwinding"]
    activity: Activity
    #: Since the oldest ping that is still unanswered.
    silent_s: float
    #: Since its call last got further.
    still_s: float
    #: Since its call last got further or used the processor.
    asleep_s: float
    #: Why its process cannot be relied on, by its own account.
    unfit: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    #: Workers to end, each with the reason.
    hung: Mapping[int, str]
    #: Why the group's call must be given up, even if nobody is to blame.
    stall: str | None = None


def diagnose(health: Mapping[int, Health], limits: Workers) -> Diagnosis:
    """Tell hung from slow: a slow worker answers pings, and computes or waits for storage."""
    hang_s, step_s = limits.hang_timeout_s, limits.step_timeout_s
    hang, step = f"{hang_s:g} s (workers.hang_timeout_s)", f"{step_s:g} s (workers.step_timeout_s)"
    hung = {}
    for worker, one in health.items():
        if one.silent_s > hang_s * (_WARM_UP_PATIENCE if one.duty == "warming" else 1):
            hung[worker] = f"gave no answer for {hang}"
        elif one.unfit and one.still_s > hang_s / 2:
            hung[worker] = one.unfit
        elif one.duty == "unwinding" and one.activity != "storage" and one.asleep_s > hang_s:
            hung[worker] = f"did not leave a failed step within {hang}"
        elif one.duty in ("warming", "unwinding") and one.still_s > step_s:
            hung[worker] = f"got no further for {step}"

    working = {worker: one for worker, one in health.items() if one.duty == "working"}
    if hung or not working:
        return Diagnosis(hung)
    waiting = [one for one in working.values() if one.activity == "peers"]
    others = [one for one in working.values() if one.activity != "peers"]
    # Waiting can itself use the processor, so it need only be idle when there is nobody else to blame.
    idle = all(one.asleep_s > hang_s and one.activity != "storage" for one in others or waiting)
    if waiting and idle and all(one.still_s > hang_s for one in waiting):
        waited = hang
    elif all(one.still_s > step_s for one in working.values()):
        waited = step
    else:
        return Diagnosis({})
    culprits = [worker for worker, one in working.items() if one.activity != "peers" or one.silent_s > hang_s / 2]
    return Diagnosis(dict.fromkeys(culprits, f"got no further for {waited}"), f"the workers stood still for {waited}")
