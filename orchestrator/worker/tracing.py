"""Run torch's profiler over some steps, with the step's phases named in the trace."""

import tempfile
import threading
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from orchestrator.step_monitor import Phase
from orchestrator.store import Store
from orchestrator.worker.protocol import TRACE_FOLDER


class Tracer:
    def __init__(self, store: Store, steps: tuple[int, int] | None, rank: int, device: torch.device) -> None:
        self._store = store
        self._rank = rank
        #: The steps to trace, each given as the number of steps before it.
        self._steps = range(steps[0] - 1, steps[1]) if steps else range(0)
        self._activities = [ProfilerActivity.CPU]
        if device.type == "cuda":
            self._activities.append(ProfilerActivity.CUDA)
        self._profile: Any = None
        self._span: Any = None

    def before_step(self, steps_done: int) -> None:
        if steps_done not in self._steps:
            self.finish(steps_done)
        elif self._profile is None:
            self._first_step = steps_done + 1
            self._thread = threading.get_ident()
            self._profile = profile(activities=self._activities)
            self._profile.start()

    def enter(self, phase: Phase | None) -> None:
        if self._profile is None or threading.get_ident() != self._thread:  # a GPU's backward has its own thread
            return
        if self._span is not None:
            self._span.__exit__(None, None, None)
        self._span = record_function(f"shardwise: {phase}").__enter__() if phase else None

    def finish(self, steps_done: int) -> None:
        """Write the trace, if one is being taken."""
        if self._profile is None:
            return
        self.enter(None)
        finished = self._profile
        self._profile = None
        finished.stop()
        if steps_done >= self._first_step:
            with tempfile.TemporaryDirectory() as folder:
                file = Path(folder, "trace.json")
                finished.export_chrome_trace(str(file))
                key = f"{TRACE_FOLDER}/steps-{self._first_step}-{steps_done}-rank-{self._rank}.json"
                self._store.put(key, [file.read_bytes()], durable=False)
