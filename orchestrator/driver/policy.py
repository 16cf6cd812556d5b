"""What the driver does next, as pure functions of what it knows. `controller` carries the decisions out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from orchestrator.driver.checkpoint_schedule import Due

#: How long a ready worker waits for others that are still warming up, so that they join in one resize.
WAIT_FOR_OTHERS_S = 10.0
#: A node counts as recently lost for this long.
RECENT_LOSS_S = 300.0

#: Workers by their ids, in rank order.
WorkerIds = tuple[int, ...]


@dataclass(frozen=True)
class IdleWorker:
    """A worker that has warmed up and has no rank."""

    worker: int
    #: The time since it finished warming up.
    ready_s: float


@dataclass(frozen=True)
class Situation:
    #: The workers that hold the model. This is empty before the start and after a failure.
    members: WorkerIds
    #: The members whose node is about to go.
    draining: frozenset[int]
    #: The oldest come first.
    idle: tuple[IdleWorker, ...]
    warming: int
    target: int
    minimum: int
    recent_node_losses: int
    stop_requested: bool
    started: bool
    finished: bool
    #: Whether the present step has a checkpoint.
    saved: bool
    #: Whether a checkpoint of any step is being written.
    saving: bool
    save_due: Due
    evaluation_due: bool
    has_row_requests: bool
    #: Whether an edit or an evaluation is not in a checkpoint yet. Training waits until it is.
    must_save: bool


@dataclass(frozen=True)
class Decision:
    action: Literal[
        "wait_for_workers",
        "restore",
        "train",
        "resize",
        "serve_rows",
        "evaluate",
        "save",
        "wait_for_save",
        "release_workers",
        "finish",
        "stop",
    ]
    #: For `restore` and `resize`, the workers that are to hold the model.
    workers: WorkerIds = ()


def decide(now: Situation, fits: Callable[[WorkerIds], bool]) -> Decision:
    if not now.members:
        if now.stop_requested:
            return Decision("stop")
        workers = _choose_workers([idle.worker for idle in now.idle], now, fits)
        more_are_coming = not now.started and len(workers) < now.target and _others_are_warming(now)
        return Decision("restore", workers) if workers and not more_are_coming else Decision("wait_for_workers")

    save = Decision("wait_for_save" if now.saving else "save")
    if now.must_save:
        return save
    if now.evaluation_due and not now.stop_requested and (now.finished or not now.draining):
        return Decision("wait_for_save" if now.saving else "evaluate")
    if now.stop_requested or now.finished:
        return Decision("stop" if now.stop_requested else "finish") if now.saved else save

    workers = _next_members(now, fits)
    if not workers:
        return Decision("release_workers") if now.saved else save
    if workers != now.members:
        return Decision("resize", workers)
    if now.has_row_requests:
        return Decision("wait_for_save" if now.saving else "serve_rows")
    return save if now.save_due in ("now", "soon") and not now.saved else Decision("train")


def join_delay_s(recent_node_losses: int) -> float:
    """How long a new worker must have lasted to be worth a resize. It grows while nodes come and go."""
    return 0.0 if recent_node_losses < 2 else min(5.0 * 2 ** min(recent_node_losses - 2, 8), 60.0)


def restart_delay_s(failed_warm_ups: int) -> float:
    """How long to wait before starting another worker, so that a node on which they keep crashing is not kept busy."""
    return 0.0 if failed_warm_ups < 3 else min(2.0 ** min(failed_warm_ups, 9), 300.0)


def _next_members(now: Situation, fits: Callable[[WorkerIds], bool]) -> WorkerIds:
    staying = [worker for worker in now.members if worker not in now.draining]
    # A draining node's rows must move now. Otherwise new workers can wait for a good moment.
    delay_s = 0.0 if now.draining else join_delay_s(now.recent_node_losses)
    joining = [idle.worker for idle in now.idle if idle.ready_s >= delay_s]
    if not now.draining and len(staying) + len(joining) < now.target and _others_are_warming(now):
        joining = []
    return _choose_workers(staying + joining, now, fits)


def _others_are_warming(now: Situation) -> bool:
    return bool(now.warming and now.idle and max(idle.ready_s for idle in now.idle) < WAIT_FOR_OTHERS_S)


def _choose_workers(available: Sequence[int], now: Situation, fits: Callable[[WorkerIds], bool]) -> WorkerIds:
    """As many as the target if the model fits on them. Otherwise the nearest count that fits, fewer before more."""
    nearest = min(now.target, len(available))
    for count in (*range(nearest, now.minimum - 1, -1), *range(nearest + 1, len(available) + 1)):
        workers = tuple(available[:count])
        if fits(workers):
            return workers
    return ()
