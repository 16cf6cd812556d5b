"""The little that a worker's two threads share: one runs calls, the other answers the driver's pings."""

import io
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

from orchestrator.worker.health import unfit_now
from orchestrator.worker.protocol import Activity, Orders, Pulse, Report, StepRecord

_MOST_PRINTED = 2**16


class AbortedError(Exception):
    """The driver has given up on this call."""


class Vitals(io.TextIOBase):
    """Also stands in for standard output, so that what a model prints reaches the user."""

    def __init__(self, node: str) -> None:
        #: Frees the calling thread from a collective that will never end.
        self.cut_links: Callable[[], None] = lambda: None
        self.step = 0
        self._node = node
        self._lock = threading.RLock()
        self._orders = Orders()
        self._call: int | None = None
        self._clock: int | None = None
        self._activity: Activity = "own"
        self._ticks = 0
        self._stepped_at: float | None = None
        self._records: list[StepRecord] = []
        self._reports: list[Report] = []
        self._printed = ""

    @contextmanager
    def running(self, call: int) -> Iterator[None]:
        with self._lock:
            self._call, self._clock = call, time.pthread_getcpuclockid(threading.get_ident())
        try:
            self.enter("own")
            with redirect_stdout(self):
                yield
        finally:
            with self._lock:
                self._call = None

    @property
    def halting(self) -> bool:
        return self._call is not None and self._call <= self._orders.halt_through

    @property
    def aborted(self) -> bool:
        return self._call is not None and self._call <= self._orders.abort_through

    def enter(self, activity: Activity) -> None:
        """Note progress, and what comes next."""
        if self.aborted:
            raise AbortedError
        self.note(activity)

    def note(self, activity: Activity) -> None:
        """The same for what must be done even in a call that has been given up."""
        self._activity = activity
        self._ticks += 1

    def stepped(self) -> None:
        with self._lock:
            self.step += 1
            self._stepped_at = time.monotonic()

    def log(self, record: StepRecord) -> None:
        with self._lock:
            self._records.append(record)

    def report(self, report: Report) -> None:
        with self._lock:
            self._reports.append(report)

    def write(self, text: str) -> int:
        with self._lock:
            self._printed = (self._printed + text)[-_MOST_PRINTED:]
        return len(text)

    def obey(self, orders: Orders) -> None:
        with self._lock:
            self._orders = orders
            if self.aborted:
                self.cut_links()

    def pulse(self) -> Pulse:
        with self._lock:
            records, self._records = tuple(self._records), []
            reports, self._reports = tuple(self._reports), []
            printed, _, self._printed = self._printed.rpartition("\n")
            return Pulse(
                pid=os.getpid(),
                node=self._node,
                activity=self._activity,
                ticks=self._ticks,
                cpu_s=0.0 if self._clock is None else time.clock_gettime(self._clock),
                step=self.step,
                since_step_s=None if self._stepped_at is None else time.monotonic() - self._stepped_at,
                records=records,
                printed=printed,
                reports=reports,
                unfit=unfit_now(),
            )
