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
        """If the work is `small`, it is done in this process, which takes less time than starting a task."""
        self.store = lease.store
        self.say = progress.say
        self._map_tasks = run_locally if small else backend.map_tasks
        self._lease = lease
        self._progress = progress

    def run(
        self, function: Callable[..., Any], tasks: Sequence[tuple[Any, ...]], progress_line: str | Callable[[], str]
    ) -> Iterator[Any]:
        """Call `function(store, *task)` for each task, with the run folder as `store`.

        Results come as they are ready. Raises StoppedError if a stop is requested meanwhile.
        """

        def meanwhile() -> None:
            self._progress.show_activity(progress_line() if callable(progress_line) else progress_line)
            self._lease.check()
            if self._lease.stop_requested:
                raise StoppedError

        shared = self.store.location, self._lease.key, function
        return self._map_tasks(_in_run_folder, [(*shared, *task) for task in tasks], meanwhile)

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
