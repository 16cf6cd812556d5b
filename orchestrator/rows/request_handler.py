"""The driver serves requests for rows between two steps. It acknowledges a change only once that is checkpointed."""

from collections.abc import Callable
from contextlib import suppress

from orchestrator.checkpoint.manifest import Manifest, Origin
from orchestrator.control.request_queue import Arrays, Request, RequestQueue
from orchestrator.errors import UserError
from orchestrator.rows.edits import RowAccess, carry_out


class RowRequestHandler:
    def __init__(self, queue: RequestQueue, origin: Origin, on_edit: Callable[[int, str, str], None]) -> None:
        """`on_edit` gets the step, the table and the action of each change, once that is saved."""
        #: The latest step at which rows were changed. The workers' recovery state up to that step lacks the change.
        self.edited_step = -1
        self._queue = queue
        self._origin = origin
        self._on_edit = on_edit
        self._unsaved: dict[str, Request] = {}
        self._answered: set[str] = set()
        self._unsent_answers: dict[str, Arrays | UserError] = {}

    @property
    def unsaved_requests(self) -> list[str]:
        """The requests that wait for a checkpoint. Training waits with them, so no later step has an unsaved change."""
        return list(self._unsaved)

    def has_requests(self) -> bool:
        waiting = self._queue.waiting
        self._answered &= {*waiting, *self._unsent_answers}
        return any(name not in self._answered and name not in self._unsaved for name in waiting)

    def serve(self, model: RowAccess, step: int, checkpoint: Manifest | None) -> None:
        """Carry out all waiting requests. After an OSError, a write may be half done."""
        for name in self._queue.waiting:
            if name in self._answered:
                continue
            try:
                request = self._queue.request(name)
                if request is None:
                    self._queue.postpone(name)
                elif checkpoint and _is_done_in(checkpoint, request, step):
                    self._answer(name, {})
                else:
                    self._carry_out(request, model, step)
            except UserError as refusal:
                self._answer(name, refusal)

    def acknowledge(self, checkpoint: Manifest | None) -> None:
        """Answer the requests that this checkpoint includes, and send all answers that have not been sent yet."""
        for name, request in list(self._unsaved.items()):
            if checkpoint and name in checkpoint.requests:
                if request.action != "save":
                    self._on_edit(checkpoint.step, request.table, request.action)
                del self._unsaved[name]
                self._answer(name, {})
        with suppress(OSError):
            for name, answer in list(self._unsent_answers.items()):
                self._queue.answer(name, answer)
                del self._unsent_answers[name]

    def forget_unsaved(self) -> None:
        """The workers have lost these changes in a failure, so the requests are served again."""
        self._unsaved.clear()

    def _carry_out(self, request: Request, model: RowAccess, step: int) -> None:
        if request.action in ("write", "apply"):
            self.edited_step = step
        found = carry_out(request, self._queue.chunks(request), model, self._origin, step)
        if request.action == "read":
            self._answer(request.name, found)
        else:
            self._unsaved[request.name] = request

    def _answer(self, name: str, answer: Arrays | UserError) -> None:
        self._unsent_answers[name] = answer
        self._answered.add(name)


def _is_done_in(checkpoint: Manifest, request: Request, step: int) -> bool:
    return request.name in checkpoint.requests or (request.action == "save" and step == checkpoint.step)
