"""Serves requests for rows between two steps. A change is acknowledged only once a checkpoint holds it."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from orchestrator.checkpoint.manifest import Manifest, Origin
from orchestrator.control.mailbox import Arrays, Mailbox, Request
from orchestrator.driver.journal import Journal
from orchestrator.driver.roster import GroupFailedError
from orchestrator.driver.seating import Call, Seated
from orchestrator.errors import UserError
from orchestrator.worker.edits import carry_out


class Clerk:
    def __init__(self, mailbox: Mailbox, origin: Origin, journal: Journal) -> None:
        self._mailbox, self._origin, self._journal = mailbox, origin, journal
        #: Requests that wait for a checkpoint. Training waits with them, so no later step has an unsaved change.
        self.held: dict[str, Request] = {}
        self._served: set[str] = set()
        self._unsent: dict[str, Arrays | UserError] = {}
        #: The latest step at which rows were changed. What workers remember of it, or of before, lacks that change.
        self.edited_step = -1

    @property
    def asked(self) -> bool:
        self._served &= {*(waiting := self._mailbox.waiting), *self._unsent}
        return any(name not in self._served and name not in self.held for name in waiting)

    def serve(self, seated: Seated, call: Call, step: int, checkpoint: Manifest | None) -> None:
        for name in (name for name in self._mailbox.waiting if name not in self._served):
            try:
                if (request := self._mailbox.request(name)) is None:
                    self._mailbox.postpone(name)
                elif checkpoint and (
                    name in checkpoint.requests or (request.action, step) == ("save", checkpoint.step)
                ):
                    self._answer(name, {})
                else:
                    self._carry_out(request, _LiveModel(seated, call), step)
            except UserError as refusal:
                self._answer(name, refusal)
            except OSError as error:  # a write may be half done, which only going back undoes
                raise GroupFailedError(f"a request for rows could not be read: {error}") from None

    def acknowledge(self, checkpoint: Manifest | None) -> None:
        """Also sends the answers that failing storage has held up."""
        for request in [request for name, request in self.held.items() if checkpoint and name in checkpoint.requests]:
            if checkpoint and request.action != "save":
                self._journal.edited(checkpoint.step, request.table, request.action)
            self._answer(self.held.pop(request.name).name, {})
        with suppress(OSError):
            for name in list(self._unsent):
                self._mailbox.answer(name, self._unsent[name])
                del self._unsent[name]

    def _carry_out(self, request: Request, model: "_LiveModel", step: int) -> None:
        if request.action in ("write", "apply"):
            self.edited_step = step
        found = carry_out(request, self._mailbox.chunks(request), model, self._origin, step)
        if request.action == "read":
            self._answer(request.name, found)
        else:
            self.held[request.name] = request

    def _answer(self, name: str, outcome: Arrays | UserError) -> None:
        self._unsent[name] = outcome
        self._served.add(name)


class _LiveModel:
    def __init__(self, seated: Seated, call: Call) -> None:
        self._seated, self._call = seated, call

    def read(self, table: str, index: np.ndarray) -> Arrays:
        found = self._call("read_rows", {w: (table, index[own]) for w, own in self._shares(table, index).items()})
        return {name: np.concatenate([parts[name] for parts in found]) for name in found[0]}

    def write(self, table: str, index: np.ndarray, parts: Mapping[str, np.ndarray]) -> None:
        shares = self._shares(table, index).items()
        self._call("write_rows", {w: (table, index[own], {n: v[own] for n, v in parts.items()}) for w, own in shares})

    def _shares(self, table: str, index: np.ndarray) -> dict[int, slice]:
        shards = self._seated.estimate.plan.shards(table).items()
        bounds = {self._seated.workers[rank]: index.searchsorted([rows.start, rows.stop]) for rank, rows in shards}
        return {worker: slice(start, stop) for worker, (start, stop) in bounds.items() if start < stop}
