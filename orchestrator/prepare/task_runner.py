"""Run the tasks that come before the first step, such as decoding the data, across the cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from orchestrator.cluster.backend import ClusterBackend
from orchestrator.control.lease import RunLease
from orchestrator.errors import ShardwiseError, StoppedError
from orchestrator.parallel import run_locally
from orchestrator.store import check_visible, delete_matching, open_store
from orchestrator.store.retry import retry_transient
from orchestrator.telemetry.progress import Progress


class TaskRunner:
    """Runs tasks across the cluster before there are workers."""

    def __init__(self, backend: ClusterBackend, lease: RunLease, progress: Progress, small: bool) -> None:
        """`small` work is done in this process, in less time than a task would take to start."""
        self._share_out, self._lease, self._progress = run_locally if small else backend.map_tasks, lease, progress
        self.store, self.say = lease.store, progress.say

    def run(
        self, function: Callable[..., Any], tasks: Sequence[tuple[Any, ...]], doing: str | Callable[[], str]
    ) -> Iterator[Any]:
        """The function gets the run folder before each task's arguments. Results come as they are ready."""

        def meanwhile() -> None:
            self._progress.note(doing() if callable(doing) else doing)
            self._lease.check()
            if self._lease.stop_requested:
                raise StoppedError

        shared = self.store.location, self._lease.key, function
        return self._share_out(_in_run_folder, [(*shared, *task) for task in tasks], meanwhile)

    def clear(self, folder: str, pattern: str) -> None:
        """Delete files that tasks have left. After an error they stay until the next run."""
        with suppress(OSError):
            delete_matching(self.store, folder, pattern)


def _in_run_folder(run_dir: str, lease_key: str, function: Callable[..., Any], *arguments: Any) -> Any:
    store = open_store(run_dir)
    check_visible(store, lease_key)
    try:
        return retry_transient(lambda: function(store, *arguments))
    except OSError as error:
        raise ShardwiseError(f"The data could not be prepared in {run_dir}: {error}. Try again.") from None
