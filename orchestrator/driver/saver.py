"""The driver's side of checkpoints: when to save, what kind of save, and the commit once all is written."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from orchestrator.checkpoint.history import History
from orchestrator.checkpoint.manifest import DamagedError, File, Layer, Manifest, Origin, Standing, remembered
from orchestrator.checkpoint.retention import Retention
from orchestrator.checkpoint.writer import write_layer
from orchestrator.driver import cadence
from orchestrator.driver.journal import Journal
from orchestrator.driver.roster import GroupFailedError
from orchestrator.errors import ShardwiseError
from orchestrator.store import Store
from orchestrator.worker.protocol import Assignment, Pulse, SaveOrder, Source, Trouble, Written

_RETRY_EVERY_S = 1.0


@dataclass
class _Flight:
    """A folder that workers are writing."""

    folder: str
    workers: Collection[int]
    step: int
    began_at: float
    #: For rows, which have been served since the last commit.
    requests: Sequence[str] = ()
    standing: Standing | None = None
    reports: dict[int, Written] = field(default_factory=dict)
    #: None until training could go on.
    stall_s: float | None = None

    @property
    def landed(self) -> bool:
        return len(self.reports) == len(self.workers)


class Saver:
    def __init__(
        self,
        work: Assignment,
        origin: Origin,
        known: History,
        retention: Retention,
        borrowed: tuple[Source, int] | None,
        store: Store,
        journal: Journal,
        now: Callable[[], float],
    ) -> None:
        """`borrowed` is what the run starts from until it has saved, with the step that this stands for here."""
        self._work, self._settings, self._origin, self._history = work, work.job.checkpoint, origin, known
        self._borrowed, self._store, self._journal, self._now = borrowed, store, journal, now
        self._retention = retention
        self.checkpoint: Manifest | None = journal.persist(known.newest)
        self.commits = 0
        #: Past a damaged checkpoint. What workers have in memory is marked against that one, and of no use.
        self.went_back = False
        self._save: tuple[_Flight, SaveOrder] | None = None
        self._base: _Flight | None = None
        self._new_base: Layer | None = None
        #: Whether a save has come to nothing since the last commit, so that its rows are owed to the next.
        self._owed = False
        self._tried = self.start()[1], now()
        self._changed_bytes, self._cost_s, self._took_s = 0, 0.0, 0.0
        self._retry_at = 0.0
        self._trouble: tuple[float, str] | None = None

    def start(self) -> tuple[Source | None, int]:
        """Where a start or a recovery takes its state from, and the step that it is of."""
        if self.checkpoint:
            return Source(self._store.location, self.checkpoint), self.checkpoint.step
        return self._borrowed or (None, 0)

    @property
    def in_flight(self) -> bool:
        return self._save is not None

    def due(self, step: int) -> cadence.Due:
        if self._borrowed and not self.checkpoint and not self._save:
            return "now"  # so that this run does not depend on the other one
        flight_s = self._save and self._now() - self._save[0].began_at
        took_s = math.inf if self._trouble else self._took_s
        since = cadence.Since(self._tried[0], self._now() - self._tried[1], self._cost_s, took_s, flight_s)
        found = cadence.due(self._settings, step, since)
        if found == "late" and not self._trouble:
            self._journal.slow_storage(flight_s or 0)
        return found

    def begin(
        self,
        step: int,
        workers: Collection[int],
        halted_at: float,
        last: bool,
        requests: Sequence[str],
        standing: Standing | None,
    ) -> SaveOrder:
        deltas = self.checkpoint.deltas if self.checkpoint else ()
        kind = cadence.kind(
            sum(layer.bytes for layer in deltas), len(deltas), self._changed_bytes, self._work.table_bytes
        )
        folder = self._retention.new_folder(step)
        if self._new_base:
            order = SaveOrder(folder, "base")
        elif kind == "full" or (self._borrowed and not self.checkpoint):
            order, self._base = SaveOrder(folder, "ever"), None
        else:
            compact = kind == "compact" and not self._base and not last
            order = SaveOrder(
                folder, "commit" if self._owed else "save", self._retention.new_folder(step) if compact else None
            )
        if order.base_folder:
            self._base = _Flight(order.base_folder, workers, step, halted_at)
        self._save, self._tried = (
            (_Flight(folder, workers, step, halted_at, requests, standing), order),
            (step, self._now()),
        )
        self._owed, self._cost_s = True, 0.0
        return order

    def set_aside(self) -> None:
        assert self._save is not None
        self._save[0].stall_s = self._now() - self._save[0].began_at

    def hear(self, worker: int, pulse: Pulse) -> None:
        for report in pulse.reports:
            if isinstance(report, ShardwiseError):
                raise report
            if isinstance(report, Trouble):
                self._note_trouble(report.text)
            for flight in (self._save and self._save[0], self._base):
                if flight and isinstance(report, Written) and report.folder == flight.folder:
                    flight.reports[worker] = report

    def tend(self, alive: Collection[int]) -> None:
        """Commit what has been written, and give up what never will be."""
        if self._save and not all(w in alive or w in self._save[0].reports for w in self._save[0].workers):
            self._abandon_save()
        try:
            if self._now() >= self._retry_at:
                self._land()
        except OSError as error:
            self._retry_at = self._now() + _RETRY_EVERY_S
            self._note_trouble(f"{self._store.location}: {error.strerror or error}")

    def check_patience(self, blocked_s: float) -> None:
        """Called while the run can do nothing but wait for a save."""
        kept = f"The checkpoint of step {self.checkpoint.step} is intact" if self.checkpoint else "None was saved"
        if self._trouble and min(blocked_s, self._now() - self._trouble[0]) > self._settings.retry_s:
            raise ShardwiseError(
                f"A checkpoint could not be written for {self._settings.retry_s:g} s (checkpoint.retry_s): "
                f"{self._trouble[1]}.\n  {kept}. Mend the storage, and run the same command again."
            )

    def check_progress(self, waited_s: float) -> None:
        """Called while idle workers write in the background, where a write that never returns would not show."""
        if waited_s > (limit_s := self._work.job.workers.step_timeout_s):
            raise GroupFailedError(f"a checkpoint was still being written after {limit_s:g} s (workers.step_timeout_s)")

    def regroup(self, failed: bool) -> None:
        """Rows are about to move, which ends a base that is being copied. A failure ends whatever is unfinished."""
        self._base = None
        if failed:
            self._abandon_save()
            self._new_base = None

    def restored(self, from_storage: bool, step: int) -> None:
        # What was loaded from storage is safe there, however long the workers took to come.
        self._tried = step, self._now() if from_storage else self._tried[1]
        if from_storage:
            self._owed = self.went_back = False
        self._journal.persist(lambda: self._retention.go_back_to(self.checkpoint))
        self._retention.clear_unfinished()

    def reject(self, error: DamagedError) -> None:
        if self.checkpoint is None:
            raise ShardwiseError(f"{error} Choose another step with train.start_from_step.")
        self._history.reject(error)
        self.went_back = True
        self.checkpoint = self._journal.persist(self._history.newest)

    def _land(self) -> None:
        if self._base and self._base.landed:
            self._new_base = write_layer(self._store, self._base.folder, self._files(self._base))
            self._cost_s += max(report.cpu_s for report in self._base.reports.values())
            self._journal.compacted(self._base.step, self._new_base.bytes)
            self._base = None
        if self._save and self._save[0].landed and self._save[0].stall_s is not None:
            self._commit(*self._save, self._save[0].stall_s)
            unfinished = (
                [self._base.folder] if self._base else [self._new_base.listing.folder] if self._new_base else []
            )
            self._retention.prune(self._settings.keep, unfinished)

    def _commit(self, flight: _Flight, order: SaveOrder, stall_s: float) -> None:
        files, last = self._files(flight), self.checkpoint
        dense = next(file for file in files if not file.ranges)
        layer = write_layer(self._store, flight.folder, [file for file in files if file.ranges])
        base: Layer | None
        deltas: tuple[Layer, ...]
        if order.since == "ever":
            base, deltas = layer, ()
        elif order.since == "base":
            base, deltas = self._new_base, (layer,)
        else:
            base, deltas = (last.base, (*last.deltas, layer)) if last else (None, (layer,))
        samples = self._work.order.samples_before(flight.step)
        manifest = Manifest(
            step=flight.step,
            edit=last.edit + 1 if last and last.step == flight.step else 0,
            samples=samples,
            origin=self._origin,
            dense=dense,
            base=base,
            deltas=deltas,
            requests=remembered(last, flight.requests),
            standing=flight.standing,
        )
        self._retention.commit(manifest)

        self.checkpoint, self._save, self._owed, self._trouble = manifest, None, False, None
        self._new_base = None if order.since in ("base", "ever") else self._new_base
        self._changed_bytes = sum(report.changed_bytes for report in flight.reports.values())
        self._cost_s += stall_s + max(report.cpu_s for report in flight.reports.values())
        self._took_s, self.commits = self._now() - flight.began_at, self.commits + 1
        self._journal.checkpoint(flight.step, layer.bytes + dense.bytes, stall_s)

    def _abandon_save(self) -> None:
        if self._save:
            self._save, self._tried = None, (self.start()[1], self._tried[1])
            self._base = self._new_base = None  # so that the next save holds just what is owed to the last commit

    def _note_trouble(self, text: str) -> None:
        self._trouble = self._trouble[0] if self._trouble else self._now(), text
        self._journal.storage_trouble(text)

    @staticmethod
    def _files(flight: _Flight) -> list[File]:
        return list(itertools.chain.from_iterable(flight.reports[worker].files for worker in flight.workers))
