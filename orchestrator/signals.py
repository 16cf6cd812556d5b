"""Lets a command clean up when a signal ends it."""

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType


class _Terminated(BaseException):
    """This is to SIGTERM and SIGHUP what KeyboardInterrupt is to Ctrl-C."""


@contextmanager
def unwind_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP first run the block's `finally` clauses, and then end the process as they would have.

    A signal that the program ignores, as under `nohup`, or has its own handler for, is left as it is.
    """
    received: list[int] = []

    def unwind(number: int, _frame: FrameType | None) -> None:
        received.append(number)
        # A terminal that closes often sends SIGHUP twice, and the second must not cut the cleanup short.
        if not isinstance(sys.exception(), _Terminated):
            raise _Terminated

    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    try:
        with _handled_by(unwind, fatal):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])
            sys.exit(128 + received[0])  # The first process of a container survives its own signals.


@contextmanager
def defer_signals() -> Iterator[None]:
    """Ctrl-C, SIGTERM and SIGHUP take effect only after the block, which should be short."""
    received: list[int] = []
    # A handler that a C library installed shows as None, and Python could not put it back.
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is not None]
    try:
        with _handled_by(lambda number, _frame: received.append(number), numbers):
            yield
    finally:
        for number in received:
            signal.raise_signal(number)


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None], numbers: Iterable[int]) -> Iterator[None]:
    """Installs a handler for the block. Only the main thread may do that, so on any other this does nothing."""
    earlier = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                earlier[number] = signal.signal(number, handler)
        yield
    finally:
        for number, earlier_handler in earlier.items():
            signal.signal(number, earlier_handler)
