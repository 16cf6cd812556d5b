"""Progress on standard error: a live bar on a terminal, and plain lines in a log."""

import sys
import time
from collections import deque
from contextlib import suppress
from typing import IO, Any, Self, cast

from rich import progress
from rich.console import Console

from planner.units import counted, show_seconds

_LINE_EVERY_S = 5.0
_SPEED_WINDOW_S = 20.0


class _ForgivingStream:
    """Standard error, but what cannot be written is dropped. A closed pipe or a full disk must not end a run."""

    def write(self, text: str) -> int:
        with suppress(OSError):
            sys.stderr.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            sys.stderr.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


def stderr_console() -> Console:
    return Console(file=cast(IO[str], _ForgivingStream()), force_jupyter=False)


class Progress:
    def __init__(self, console: Console) -> None:
        self._console, self._last_step = console, 0
        self._marks: deque[tuple[float, int, int]] = deque()
        self._printed_at = -_LINE_EVERY_S
        columns = progress.BarColumn(20), progress.TextColumn("{task.description}", markup=False)
        self._bar = progress.Progress(
            *columns,
            console=console,
            transient=True,
            disable=not console.is_terminal,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("Starting workers", total=None)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def say(self, line: str) -> None:
        self._console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def note(self, line: str) -> None:
        """What is going on now. A log gets it only now and then."""
        self._bar.update(self._task, description=line)
        if not self._console.is_terminal and time.monotonic() - self._printed_at >= _LINE_EVERY_S:
            self._printed_at = time.monotonic()
            self.say(line)

    def restart(self, step: int, samples: int, last_step: int) -> None:
        self._last_step = last_step
        self._marks = deque([(time.monotonic(), step, samples)])
        self._printed_at = -_LINE_EVERY_S
        self._bar.update(self._task, total=self._last_step, completed=step, description="Training")

    def step(self, step: int, samples: int, loss: float, workers: int) -> None:
        now = time.monotonic()
        self._marks.append((now, step, samples))
        while len(self._marks) > 2 and now - self._marks[1][0] > _SPEED_WINDOW_S:
            self._marks.popleft()
        then, old_step, old_samples = self._marks[0]
        if step <= old_step or now <= then:
            return
        left_s = (self._last_step - step) * (now - then) / (step - old_step)
        self._bar.update(self._task, completed=step)
        self.note(
            f"step {step:,}/{self._last_step:,}  loss {loss:.4f}  {(samples - old_samples) / (now - then):,.0f} "
            f"samples/s  {counted(workers, 'worker')}  {show_seconds(round(left_s)) if left_s >= 1 else '<1 s'} left"
        )
