"""How a driver holds a run folder, and how `status`, `resize` and `stop` reach it: through the folder itself.

Each driver takes the next number under `control/`. A driver that sees a higher number than its own has
been taken for dead, and writes nothing more. Requests are addressed to a number, so none outlives its driver.
"""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orchestrator import store as storage
from orchestrator.checkpoint.manifest import Origin
from orchestrator.checkpoint.retention import Inventory
from orchestrator.control import holder as holders
from orchestrator.control.holder import LeaseHolder, control_key, latest_number, look, read_control
from orchestrator.control.request_queue import RequestQueue
from orchestrator.errors import ShardwiseError, UserError
from orchestrator.job.schema import Workers
from orchestrator.store import Chunks, Store, read_optional

VERSION = 1
#: How often a driver writes its status, in units of the store's `poll_s`.
_BEAT = 4
#: Editors' claims stay for a while, or a process whose listing is out of date could take one of their numbers again.
_KEPT_CLAIMS = 5


def _claim(store: Store, limits: Workers, editor: bool) -> tuple[int, LeaseHolder | None]:
    """Take the next number. Returns it, and the holder before."""
    for _ in range(round(storage.VISIBLE_WITHIN_S / store.poll_s)):
        before = look(store)
        # Only a driver takes over from a silent driver: an editor that did would end a run that may be alive.
        if before and (before.is_alive or (editor and before.may_be_alive and not before.is_editor)):
            raise TakenError(
                f"{store.location} is in use by {before}.\n"
                f"  End it with `shardwise stop {store.location}`, or choose another --run-dir."
            )
        number = before.number + 1 if before else 1
        claim = {
            "version": VERSION,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "time": time.time(),
            "process_table": holders.process_table(),
            "min": limits.min,
            "max": limits.max,
            "editor": editor,
            "token": uuid.uuid4().hex,
            # A claim that follows a clean end fences off nobody, so an editor's may be removed by the next.
            "removable": editor and (before is None or before.has_ended),
        }
        key, content = control_key(number, "driver"), json.dumps(claim).encode()
        # A write that was retried may find itself.
        ours = store.put_if_absent(key, content) or _content_of(store, key) == content
        if ours and latest_number(store) <= number:
            return number, before
        time.sleep(store.poll_s)  # another process was quicker, or its claim has not shown yet
    raise TakenError(f"{store.location} has just been taken by another driver. Choose another --run-dir.")


def _remove_old_claim(store: Store, number: int) -> None:
    if number > 0 and (read_control(store, number, "driver") or {}).get("removable"):
        for name in ("stop", "resize", "status", "driver"):
            store.delete(control_key(number, name))


def _content_of(store: Store, key: str) -> bytes | None:
    with suppress(FileNotFoundError):
        return storage.get_when_visible(store, key)
    return None


class RunLease:
    """The driver's end. A thread of its own keeps the status fresh and takes requests."""

    def __init__(
        self, store: Store, limits: Workers, editor: bool = False, warn: Callable[[str], None] = lambda _: None
    ) -> None:
        """An `editor` holds the folder only to change a checkpoint."""
        number, before = _claim(store, limits, editor)
        self.key = control_key(number, "driver")
        self.store: Store = _FencedStore(store, control_key(number + 1, "driver"))
        self.target = limits.max
        self.stop_requested = False
        self._number, self._queue = number, RequestQueue(self.store, number)
        self._warn = warn
        #: The holder before this one.
        self.before = before
        self.inventory = before.inventory if before else Inventory()
        RequestQueue(self.store, number - 1).tidy()
        with suppress(OSError):
            _remove_old_claim(self.store, number - _KEPT_CLAIMS)
        self._status: dict[str, Any] = {"state": "editing" if editor else "starting", "step": 0, "workers": []}
        self._fenced: FencedError | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        closing = threading.Event()
        thread = threading.Thread(target=self._attend, args=(closing,), daemon=True)
        thread.start()
        try:
            yield
        except BaseException as error:
            self._status = self._status | {
                "state": "failed",
                "workers": [],
                "error": str(error) or repr(error),
            }
            raise
        finally:
            closing.set()
            thread.join()
            with suppress(FencedError, OSError):
                self._beat()

    def open_request_queue(self, origin: Origin) -> RequestQueue:
        self._queue.open(origin)
        return self._queue

    def publish(self, state: str, step: int, workers: list[dict[str, Any]]) -> None:
        self._status = {"state": state, "step": step, "workers": workers}

    def request_stop(self) -> None:
        self.stop_requested = True

    def publish_inventory(self, inventory: Inventory) -> None:
        self.inventory = inventory

    def check(self) -> None:
        if self._fenced:
            raise self._fenced

    def _attend(self, closing: threading.Event) -> None:
        beat_at, told = 0.0, None
        failing = False
        while not closing.wait(self.store.poll_s):
            try:
                self._take_requests()
                news = self._status["state"], self._status["workers"], self.inventory
                if failing or news != told or time.monotonic() - beat_at >= _BEAT * self.store.poll_s:
                    beat_at, told = time.monotonic(), news
                    self._beat()
            except FencedError as error:
                self._fenced = error
                return
            except OSError as error:
                if not failing:
                    self._warn(f"Warning: {self.store.location} is failing: {error.strerror or error}. Trying again.")
                failing = True
                continue
            if failing:
                self._warn(f"{self.store.location} works again.")
            failing = False

    def _take_requests(self) -> None:
        if read_optional(self.store, control_key(self._number, "stop")) is not None:
            self.stop_requested = True
        self.target = (read_control(self.store, self._number, "resize") or {}).get("workers", self.target)
        self._queue.look()

    def _beat(self) -> None:
        status = self._status | {"target": self.target, "time": time.time(), "inventory": asdict(self.inventory)}
        self.store.put(control_key(self._number, "status"), [json.dumps(status).encode()], durable=False)


class TakenError(UserError):
    pass


class FencedError(ShardwiseError):
    pass


class _FencedStore:
    """Refuses every change once a later driver has claimed the folder."""

    def __init__(self, store: Store, successor_key: str) -> None:
        self._store, self._successor_key = store, successor_key
        self.location, self.poll_s = store.location, store.poll_s

    def put(self, key: str, chunks: Chunks, *, durable: bool = True) -> None:
        self._held().put(key, chunks, durable=durable)

    def put_if_absent(self, key: str, data: bytes) -> bool:
        return self._held().put_if_absent(key, data)

    def delete(self, key: str) -> None:
        self._held().delete(key)

    def append(self, key: str, lines: bytes) -> None:
        self._held().append(key, lines)

    def get(self, key: str) -> bytes:
        return self._store.get(key)

    def list(self, folder: str, *, deep: bool = True) -> dict[str, int]:
        return self._store.list(folder, deep=deep)

    def read_log(self, key: str) -> bytes:
        return self._store.read_log(key)

    def local_path(self, key: str) -> Path:
        return self._store.local_path(key)

    def _held(self) -> Store:
        if read_optional(self._store, self._successor_key) is not None:
            raise FencedError(
                f"Another driver has taken over {self.location}, so this one ends. The run goes on there."
            )
        return self._store
