"""Requests for rows, and their answers, as files addressed to one driver."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Literal

import numpy as np

from orchestrator.checkpoint import tensorfile
from orchestrator.checkpoint.manifest import Origin
from orchestrator.errors import UserError
from orchestrator.store import Store, get_when_visible, read_optional

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Request:
    """Its rows follow in chunks: `rows`, with the parts to write or the `gradient`. `save` asks for a checkpoint."""

    action: Literal["read", "write", "apply", "save"]
    table: str
    chunks: int = 0
    #: Requests are served in the order of their names.
    name: str = field(default_factory=lambda: f"{time.time_ns()}-{uuid.uuid4().hex[:8]}")


class RequestQueue:
    def __init__(self, store: Store, driver: int) -> None:
        self._store, self.folder = store, f"control/{driver:06}.rows"
        #: What the driver has yet to answer. Its desk's thread keeps this fresh.
        self.waiting: tuple[str, ...] = ()

    # The driver's end.

    def open(self, origin: Origin) -> None:
        self._store.put(f"{self.folder}/origin.json", [origin.model_dump_json().encode()], durable=False)

    def look(self) -> None:
        names = (key.rpartition("/")[2] for key in self._store.list(self.folder))
        self.waiting = tuple(name.removesuffix(".request") for name in names if name.endswith(".request"))

    def request(self, name: str) -> Request | None:
        """None if it cannot be found, as when its sender has withdrawn it."""
        text = read_optional(self._store, f"{self.folder}/{name}.request")
        return Request(**json.loads(text)) if text else None

    def postpone(self, name: str) -> None:
        """Leave a request out of `waiting` until the next listing has it again."""
        self.waiting = tuple(other for other in self.waiting if other != name)

    def chunks(self, request: Request) -> Iterator[Arrays]:
        for number in range(request.chunks):
            yield tensorfile.decode(get_when_visible(self._store, f"{self.folder}/{request.name}.{number}"))

    def answer(self, name: str, outcome: Arrays | UserError) -> None:
        refused = isinstance(outcome, UserError)
        content = [str(outcome).encode()] if isinstance(outcome, UserError) else tensorfile.encode(outcome)
        self._store.put(f"{self.folder}/{name}.{'refusal' if refused else 'answer'}", content, durable=False)
        self._store.delete(f"{self.folder}/{name}.request")

    # The other end.

    def origin(self) -> Origin | None:
        """None while the driver prepares its data."""
        text = read_optional(self._store, f"{self.folder}/origin.json")
        return Origin.model_validate_json(text) if text else None

    def send(self, request: Request, chunks: Iterable[Arrays]) -> None:
        count = 0
        try:
            for count, chunk in enumerate(chunks, 1):
                self._store.put(f"{self.folder}/{request.name}.{count - 1}", tensorfile.encode(chunk), durable=False)
        except BaseException:
            self.tidy(request)
            raise
        text = json.dumps(asdict(replace(request, chunks=count))).encode()
        self._store.put(f"{self.folder}/{request.name}.request", [text], durable=False)

    def collect(self, request: Request) -> Arrays | None:
        answer, refusal = (
            read_optional(self._store, f"{self.folder}/{request.name}.{end}") for end in ("answer", "refusal")
        )
        if answer is None and refusal is None:
            return None
        self.tidy(request)
        if answer is None:
            raise UserError((refusal or b"").decode())
        return tensorfile.decode(answer)

    def tidy(self, request: Request | None = None) -> None:
        """Remove one request's files, or all."""
        with suppress(OSError):
            for key in self._store.list(self.folder):
                if request is None or key.startswith(f"{self.folder}/{request.name}."):
                    self._store.delete(key)
