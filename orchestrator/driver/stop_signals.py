"""Ctrl-C, SIGTERM and a closed terminal ask a run to stop. A second Ctrl-C ends it without a save."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from orchestrator.errors import StoppedError


class StopSignals:
    """Until `deliver_to` is called, the run holds nothing, so a signal raises StoppedError at once."""

    def __init__(self) -> None:
        self._received = False
        self._interrupted = False
        self._request_stop: Callable[[], None] | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under `nohup`
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        earlier = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def deliver_to(self, request_stop: Callable[[], None]) -> None:
        """From now on a signal calls `request_stop`. So does one that has come already."""
        self._request_stop = request_stop
        if self._received:
            request_stop()

    def _handle(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True
        self._received = True
        if self._request_stop is None:
            raise StoppedError
        self._request_stop()
