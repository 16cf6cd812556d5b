"""A worker's process as the driver meets it. It answers pings from the start, and imports torch in its first call."""

import traceback
import warnings
from typing import Any

from orchestrator.embeddings.builds import check_builds
from orchestrator.errors import ShardwiseError
from orchestrator.worker.health import unfit_after
from orchestrator.worker.protocol import Answered, Assignment, Board, Orders, Raised, Returned
from orchestrator.worker.vitals import Vitals

#: Libraries that Shardwise calls and a model does not. A user can do nothing about their warnings.
_QUIET_MODULES = r"(ray|torchrec|fbgemm_gpu|numba|torch\.(distributed|profiler|jit|fx))(\.|$)"


class Station:
    """`call` and `ping` run on two different threads."""

    def __init__(self, worker: int, work: Assignment, board: Board, device: str, node: str, address: str) -> None:
        self._id, self._work, self._board, self._device, self._address = worker, work, board, device, address
        self._vitals = Vitals(node)
        self._worker: Any = None
        forward_warnings(self._vitals)

    def call(self, call: int, method: str, arguments: tuple[Any, ...]) -> Returned | Raised:
        try:
            with self._vitals.running(call):
                value = getattr(self._worker or self._start(), method)(*arguments)
            return Returned(self._id, call, value, self._vitals.pulse())
        except ShardwiseError as error:
            # No cleaning up: the driver ends the run, and should hear the cause before the peers' complaints.
            return Raised(self._id, call, error.with_traceback(None), self._vitals.pulse())
        except Exception as error:
            report = f"{type(error).__name__}: {error}".strip() + f"\n{traceback.format_exc()}"
            unfit = unfit_after(error)
        if self._worker and not unfit:  # the driver ends one that is unfit, which frees its peers too
            self._worker.leave()  # or a peer might wait for this worker for ever
        return Raised(self._id, call, report, self._vitals.pulse(), unfit)

    def ping(self, orders: Orders) -> Answered:
        self._vitals.obey(orders)
        return Answered(self._id, self._vitals.pulse())

    def _start(self) -> Any:
        with warnings.catch_warnings(action="ignore"):
            check_builds(self._device)
            from orchestrator.worker.worker import Worker

        self._worker = Worker(self._work, self._vitals, self._board, self._device, self._address)
        return self._worker


def forward_warnings(output: Vitals) -> None:
    """Have Python's warnings reach the user as what a model prints does, each once for its place in the code."""

    def show(message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any) -> None:
        output.write(f"{filename}:{lineno}: {category.__name__}: {message}\n")

    warnings.showwarning = show
    warnings.filterwarnings("ignore", module=_QUIET_MODULES)
