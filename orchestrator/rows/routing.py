"""Take a request for rows to wherever they are now: to the run's driver if it has one, and else to a checkpoint."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.checkpoint.history import NEWEST, Choice, History
from orchestrator.checkpoint.manifest import Manifest, Origin
from orchestrator.control.holder import LeaseHolder, look
from orchestrator.control.lease import FencedError, TakenError
from orchestrator.control.request_queue import Arrays, Request, RequestQueue
from orchestrator.errors import ShardwiseError, UserError
from orchestrator.rows import checkpoint_editor
from orchestrator.rows.edits import carry_out
from orchestrator.store import Store

#: Gives a request's chunks for the model that it is about to meet, and that model's origin with any ids added.
Prepare = Callable[[Store, Origin], tuple[Origin, Iterable[Arrays]]]
#: In units of the store's `poll_s`.
_LOOK_EVERY = 20


@dataclass
class RequestRouter:
    store: Store
    warn: Callable[[str], None]
    timeout_s: float
    step: int | None = None
    edit: int | None = None
    _warned_of_silence: bool = False

    @property
    def choice(self) -> Choice:
        return Choice(self.step, self.edit)

    def manifest(self) -> Manifest:
        return History(self.store, self.warn).at(self.step, self.edit)

    def driver(self) -> LeaseHolder | None:
        """The run's driver, unless that is known to have ended."""
        holder = look(self.store)
        return holder if holder and not holder.is_editor and holder.may_be_alive else None

    def how_to_take_over(self) -> str:
        return f"If it is dead, run `shardwise stop --force {self.store.location}`."

    def origin(self) -> Origin | None:
        """None for a folder that holds no model."""
        deadline = time.monotonic() + self.timeout_s
        history = History(self.store, self.warn)
        while not (points := history.points()):
            holder = look(self.store)
            if (queue := self._queue_of(holder)) is None:
                history.expect(holder.inventory.last_committed if holder else None)
                if history.newest() is None:
                    return None
            elif origin := queue.origin():
                return origin
            else:
                self._pause(deadline, "has not yet prepared its data")
        history.expect(points[-1])
        return history.at(self.step, self.edit).origin

    def submit(self, request: Request, prepare: Prepare) -> Arrays:
        """If a driver ends before it has answered, the request goes to the next, or to its last checkpoint."""
        deadline = time.monotonic() + self.timeout_s
        while True:
            reads = request.action in ("read", "save")
            holder = None if reads and self.choice != NEWEST else look(self.store)
            # A checkpoint has every change that was acknowledged, so a read need not wait for a silent driver.
            queue = None if reads and holder and not holder.is_alive else self._queue_of(holder)
            if queue and self.choice != NEWEST:
                raise UserError(
                    f"{self.store.location} is running, so its checkpoints cannot be edited. Leave out step."
                )
            if queue is None and reads:
                return self._read_checkpoint(request, prepare, holder)
            if queue is None:
                with suppress(TakenError, FencedError):
                    return self._edit_checkpoint(request, prepare)
            elif (origin := queue.origin()) is not None:
                queue.send(request, prepare(self.store, origin)[1])
                if (answer := self._await(queue, request, deadline)) is not None:
                    return answer
            self._pause(deadline, "is busy, and nothing was changed")

    def _queue_of(self, holder: LeaseHolder | None) -> RequestQueue | None:
        if holder is None or holder.is_editor or not holder.may_be_alive:
            return None
        if not holder.is_alive and not self._warned_of_silence:
            self._warned_of_silence = True
            self.warn(f"{holder.describe_silence()} Waiting for it. {self.how_to_take_over()}")
        return RequestQueue(self.store, holder.number)

    def _await(self, queue: RequestQueue, request: Request, deadline: float) -> Arrays | None:
        """The driver's answer, or None if the driver ended without one."""
        while True:
            for _ in range(4 * _LOOK_EVERY):
                with suppress(OSError):
                    if (answer := queue.collect(request)) is not None:
                        return answer
                self._pause(deadline, "has not answered, and may still carry out the request", 0.25)
            holder = look(self.store)
            if holder is None:  # the request lies in its folder, so this listing has failed
                continue
            now = self._queue_of(holder)
            if now is None or now.folder != queue.folder or (request.action == "read" and not holder.is_alive):
                break
        if (answer := queue.collect(request)) is None:
            queue.tidy(request)
        return answer

    def _read_checkpoint(self, request: Request, prepare: Prepare, holder: LeaseHolder | None) -> Arrays:
        def read(manifest: Manifest) -> Arrays:
            chunks = prepare(self.store, manifest.origin)[1]
            return carry_out(
                request, chunks, checkpoint_editor.CheckpointDraft(self.store, manifest), manifest.origin, manifest.step
            )

        history = History(self.store, self.warn)
        history.expect(holder.inventory.last_committed if holder else None)
        return history.use(self.choice, read)

    def _edit_checkpoint(self, request: Request, prepare: Prepare) -> Arrays:
        history = History(self.store, self.warn)
        with checkpoint_editor.held(history) as (store, retention):
            manifest = history.at(self.step, self.edit)
            if request.name in manifest.requests:
                return {}
            if self.choice == NEWEST:
                retention.go_back_to(manifest)  # later ones are damaged, and would hide the edit
            origin, chunks = prepare(store, manifest.origin)
            counts = request.action == "apply" and manifest.dense is None
            base = manifest.model_copy(update={"origin": origin})
            edited = checkpoint_editor.edit(store, retention, base, request, chunks, counts)
            self.edit = None if self.edit is None else edited.edit
        return {}

    def _pause(self, deadline: float, problem: str, share: float = 1) -> None:
        if time.monotonic() > deadline:
            raise ShardwiseError(f"After {self.timeout_s:g} s (timeout_s), {self.store.location} {problem}.")
        time.sleep(share * self.store.poll_s)
