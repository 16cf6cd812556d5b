"""The model that the server answers with: that of an export, or that of a run's newest checkpoint."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from orchestrator.checkpoint.history import NEWEST, Choice, History
from orchestrator.checkpoint.manifest import Manifest, Point, manifest_key, saved_points
from orchestrator.control.commands import read_status
from orchestrator.control.holder import find_holder
from orchestrator.errors import ShardwiseError, StorageError, UserError
from orchestrator.serving.export_folder import DESCRIPTION
from orchestrator.serving.export_reader import ExportReader
from orchestrator.serving.scorer import Scorer
from orchestrator.serving.server.follower import Follower
from orchestrator.serving.stored_code import code_notice
from orchestrator.serving.temporary_export import scratch_store
from orchestrator.store import Store, open_store, read_optional

_POLL_S = 0.2
_RETRY_S = 1.0
#: In these states, a run is not going to save.
_ENDED = ("finished", "stopped", "failed", "interrupted")

#: Gets a new scorer ready for requests.
Prepare = Callable[[Scorer], None]


class Source:
    """What the app needs of a model's source."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._in_use = threading.Lock()
        #: Why a newer model could not be loaded, until one is.
        self.error: str | None = None

    @property
    def step(self) -> int:
        return self._scorer.reader.step

    @property
    def stale_s(self) -> float:
        """The time since the model was last known to be the newest."""
        return 0.0

    def check(self) -> None:
        """Raises StorageError if it can no longer answer."""

    @contextmanager
    def scorer(self) -> Iterator[Scorer]:
        with self._in_use:
            yield self._scorer

    @contextmanager
    def running(self) -> Iterator[None]:
        yield


class ExportSource(Source):
    """An export, which stays as it was loaded."""

    def __init__(self, location: str, memory_bytes: float, prepare: Prepare, say: Callable[[str], None]) -> None:
        reader = ExportReader(location)
        weights = reader.weights(memory_bytes)
        self._watch = reader.watch(memory_bytes)
        reader.verify()
        if notice := code_notice(reader.store.location, reader.job, reader.model_code() is not None):
            say(notice)
        super().__init__(Scorer(reader, weights))
        prepare(self._scorer)

    def check(self) -> None:
        self._watch.check()

    @contextmanager
    def scorer(self) -> Iterator[Scorer]:
        with self._watch.unchanged():
            yield self._scorer


class RunSource(Source):
    """Follows a run's checkpoints in a background thread."""

    def __init__(self, run: Store, memory_bytes: float, prepare: Prepare, say: Callable[[str], None]) -> None:
        self._run = run
        self._prepare = prepare
        self._say = say
        self._stop = threading.Event()
        _wait_for_first_checkpoint(run, say)
        with ExitStack() as stack:
            self._follower = Follower(run, stack.enter_context(scratch_store()), memory_bytes, say)
            self._newest_at = time.monotonic()
            self._manifest, scorer = History(run, say).use(NEWEST, lambda found: (found, self._follower.load(found)))
            prepare(scorer)
            self._cleanup = stack.pop_all()
        #: The content of the newest manifest that has been loaded.
        self._loaded: bytes | None = None
        super().__init__(scorer)

    @property
    def stale_s(self) -> float:
        return time.monotonic() - self._newest_at

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._follow, name="follower", daemon=True)
        with self._cleanup:
            thread.start()
            try:
                yield
            finally:
                self._stop.set()
                thread.join(5)  # it may be waiting for storage that does not answer

    def _follow(self) -> None:
        while not self._stop.wait(_RETRY_S if self.error else max(_POLL_S, self._run.poll_s)):
            try:
                self._catch_up()
            except Exception as error:  # whatever has gone wrong, the present model goes on answering
                problem = str(error) if isinstance(error, ShardwiseError) else f"{type(error).__name__}: {error}"
                if problem != self.error:
                    self._say(f"Warning: step {self.step:,} goes on answering, since no newer one loads. {problem}")
                self.error = problem
            else:
                if self.error:
                    self._say(f"The run's checkpoints load again. Step {self.step:,} is its newest.")
                self.error = None

    def _catch_up(self) -> None:
        began_at = time.monotonic()
        point = self._newest_point()
        try:
            content = self._run.get(manifest_key(*point))
            if content != self._loaded:
                History(self._run, self._say).use(Choice(*point), self._change_to)
        except (ShardwiseError, FileNotFoundError):
            if point in saved_points(self._run) or self._newest_point() < point:
                raise
            return  # the run has deleted it, since it has newer ones
        self._loaded = content
        self._newest_at = began_at

    def _newest_point(self) -> Point:
        if not (points := saved_points(self._run)):
            raise StorageError(f"{self._run.location} lists no checkpoint. Check the storage.")
        return points[-1]

    def _change_to(self, manifest: Manifest) -> None:
        if manifest != self._manifest:
            scorer = self._follower.advance(self._scorer, self._manifest, manifest)
            self._prepare(scorer)
            self._scorer, self._manifest = scorer, manifest
            with self._in_use:  # after this, no request has the scorer before
                pass
        for weights in self._scorer.weights.values():
            weights.move_changes_to_file()


def open_source(location: str, memory_bytes: float, prepare: Prepare, say: Callable[[str], None]) -> Source:
    store = None if Path(location).expanduser().is_file() else open_store(location)
    if store and read_optional(store, DESCRIPTION) is not None:
        return ExportSource(location, memory_bytes, prepare, say)
    if store and (saved_points(store) or find_holder(store)):
        return RunSource(store, memory_bytes, prepare, say)
    raise UserError(f"{location} holds no run and no export. Give the folder of one of them.")


def _wait_for_first_checkpoint(run: Store, say: Callable[[str], None]) -> None:
    has_said = False
    while not saved_points(run) and read_status(run)["state"] not in _ENDED:
        if not has_said:
            say("Waiting for the run's first checkpoint.")
            has_said = True
        time.sleep(_RETRY_S)
