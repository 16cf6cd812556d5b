"""The lease that lets one process write to a run folder, and through which `status`, `resize` and `stop` reach it.

Each driver claims the next number under `control/`. A driver that sees a higher number than its own has been presumed
dead and replaced, and writes nothing more: it is fenced. Requests are addressed to a number, so a later driver never
sees them.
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
from orchestrator.control.holder import LeaseHolder, control_key, find_holder, latest_number, read_control
from orchestrator.control.request_queue import RequestQueue
from orchestrator.errors import ShardwiseError, UserError
from orchestrator.job.sections import Workers
from orchestrator.store import Chunks, Store, read_optional

VERSION = 1
#: How often a driver writes its status, in units of the store's `poll_s`.
_STATUS_EVERY = 4
#: The latest claims of editors are kept. Otherwise a process with a stale listing could take one of their numbers.
_KEPT_CLAIMS = 5


def _claim(store: Store, limits: Workers, editor: bool) -> tuple[int, LeaseHolder | None]:
    """Claim the next lease number. Returns that number and the previous holder."""
    for _ in range(round(storage.VISIBLE_WITHIN_S / store.poll_s)):
        previous = find_holder(store)
        # Only a driver takes over from a silent driver: an editor that did would end a run that may be alive.
        if previous and (previous.is_alive or (editor and previous.may_be_alive and not previous.is_editor)):
            raise TakenError(
                f"{store.location} is in use by {previous}.\n"
                f"  End it with `shardwise stop {store.location}`, or choose another --run-dir."
            )
        number = previous.number + 1 if previous else 1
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
            # A claim that follows a clean end fences no process, so a later holder may remove it if it is an editor's.
            "removable": editor and (previous is None or previous.has_ended),
        }
        key = control_key(number, "driver")
        content = json.dumps(claim).encode()
        # A write that was retried may find the file that its own first try created.
        is_ours = store.put_if_absent(key, content) or _content_of(store, key) == content
        if is_ours:
            latest = latest_number(store)
            if latest <= number:
                return number, previous
            if latest >= number + _KEPT_CLAIMS:  # the holder that would remove this claim has already come
                with suppress(OSError):
                    _remove_old_claim(store, number)
        time.sleep(store.poll_s)  # another process was quicker, or its claim is not visible yet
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
    """The right to write to a run folder. The constructor claims it, or raises TakenError.

    Inside `held`, a background thread keeps the status file fresh and reads the requests of other processes.
    """

    def __init__(
        self, store: Store, limits: Workers, editor: bool = False, warn: Callable[[str], None] = lambda _: None
    ) -> None:
        """An `editor` holds the folder only to change a checkpoint."""
        number, previous = _claim(store, limits, editor)
        self.key = control_key(number, "driver")
        #: The run folder. Writing to it raises FencedError once a later process has claimed it.
        self.store: Store = _FencedStore(store, control_key(number + 1, "driver"))
        #: The number of workers that was last requested.
        self.target = limits.max
        self.stop_requested = False
        self.previous_holder = previous
        self.inventory = previous.inventory if previous else Inventory()
        self._number = number
        self._queue = RequestQueue(self.store, number)
        self._warn = warn
        RequestQueue(self.store, number - 1).delete_files()
        with suppress(OSError):
            _remove_old_claim(self.store, number - _KEPT_CLAIMS)
        self._status: dict[str, Any] = {"state": "editing" if editor else "starting", "step": 0, "workers": []}
        self._fenced: FencedError | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep the lease alive inside the block, and write a last status after it: `failed` if the block raised."""
        closing = threading.Event()
        thread = threading.Thread(target=self._keep_alive, args=(closing,), daemon=True)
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
                self._write_status()

    def open_request_queue(self, origin: Origin) -> RequestQueue:
        self._queue.open(origin)
        return self._queue

    def publish(self, state: str, step: int, workers: list[dict[str, Any]]) -> None:
        """Set the status that the background thread writes next."""
        self._status = {"state": state, "step": step, "workers": workers}

    def request_stop(self) -> None:
        self.stop_requested = True

    def publish_inventory(self, inventory: Inventory) -> None:
        self.inventory = inventory

    def check(self) -> None:
        """Raise FencedError if another process has taken over the run folder."""
        if self._fenced:
            raise self._fenced

    def _keep_alive(self, closing: threading.Event) -> None:
        """Read requests and write the status until `closing` is set. A status that changed is written at once."""
        written_at = 0.0
        written = None
        failing = False
        while not closing.wait(self.store.poll_s):
            try:
                self._read_requests()
                current = self._status["state"], self._status["workers"], self.target, self.inventory
                is_due = time.monotonic() - written_at >= _STATUS_EVERY * self.store.poll_s
                if failing or current != written or is_due:
                    written_at = time.monotonic()
                    written = current
                    self._write_status()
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

    def _read_requests(self) -> None:
        if read_optional(self.store, control_key(self._number, "stop")) is not None:
            self.stop_requested = True
        resize = read_control(self.store, self._number, "resize") or {}
        self.target = resize.get("workers", self.target)
        self._queue.refresh()

    def _write_status(self) -> None:
        status = self._status | {"target": self.target, "time": time.time(), "inventory": asdict(self.inventory)}
        self.store.put(control_key(self._number, "status"), [json.dumps(status).encode()], durable=False)


class TakenError(UserError):
    """The lease cannot be claimed, because another process holds it."""


class FencedError(ShardwiseError):
    """This process has lost its lease to a later one, and must write nothing more."""


class _FencedStore:
    """A store that refuses every change once a later process has claimed the folder."""

    def __init__(self, store: Store, successor_key: str) -> None:
        self.location = store.location
        self.poll_s = store.poll_s
        self._store = store
        self._successor_key = successor_key

    def put(self, key: str, chunks: Chunks, *, durable: bool = True, cached: bool = True) -> None:
        self._unless_fenced().put(key, chunks, durable=durable, cached=cached)

    def put_if_absent(self, key: str, data: bytes) -> bool:
        return self._unless_fenced().put_if_absent(key, data)

    def delete(self, key: str) -> None:
        self._unless_fenced().delete(key)

    def append(self, key: str, lines: bytes) -> None:
        self._unless_fenced().append(key, lines)

    def get(self, key: str) -> bytes:
        return self._store.get(key)

    def get_uncached(self, key: str) -> bytes | memoryview:
        return self._store.get_uncached(key)

    def get_range(self, key: str, start: int, stop: int) -> bytes:
        return self._store.get_range(key, start, stop)

    def list(self, folder: str, *, deep: bool = True) -> dict[str, int]:
        return self._store.list(folder, deep=deep)

    def read_log(self, key: str) -> bytes:
        return self._store.read_log(key)

    def local_path(self, key: str) -> Path:
        return self._store.local_path(key)

    def _unless_fenced(self) -> Store:
        if read_optional(self._store, self._successor_key) is not None:
            raise FencedError(
                f"Another driver has taken over {self.location}, so this one ends. The run continues under that driver."
            )
        return self._store
