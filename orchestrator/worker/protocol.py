"""The messages between the driver and a worker. Importing this does not import torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np

from orchestrator.checkpoint.cursor import Cursor
from orchestrator.checkpoint.records import File, IdMapping
from orchestrator.data.dataset import Split
from orchestrator.data.order import GroupOrder, SampleOrder
from orchestrator.data.stream.files import StreamedData
from orchestrator.errors import ShardwiseError
from orchestrator.job.model_code import ModelCode
from orchestrator.job.schema import Job
from orchestrator.keepalive import Address
from orchestrator.step_monitor import Activity
from orchestrator.tasks.own_metrics import OwnMetrics
from planner.moves import Move, PlanChange
from planner.plan import Plan
from planner.specs import DenseSpec

TRACE_FOLDER = "traces"
_NEVER = 2**62
#: For some tables, ascending rows that have lost their ids, and are to have their initial values again.
EvictedRows = Mapping[str, np.ndarray]


# From the driver to a worker.


@dataclass(frozen=True)
class TrainContext:
    """What a worker is told when it starts. It does not change during the worker's life."""

    job: Job
    model_source: ModelCode | None
    #: In a followed run, `train` has no files, since each round brings its own.
    train: Split | StreamedData
    eval: Split | StreamedData | None
    run_dir: str
    #: The key of the driver's lease. A worker that can read it sees the same run folder as the driver.
    lease_key: str
    table_bytes: int
    chunk_bytes: int
    #: The steps that the model has taken in other runs.
    earlier_steps: int = 0
    #: The catalogue of a task that finds items, unless its data is streamed.
    catalogue: File | None = None

    @cached_property
    def order(self) -> SampleOrder:
        """The order of cached data."""
        assert isinstance(self.train, Split)
        settings = self.job.train
        seed = settings.seed if self.job.data.shuffle else None
        if self.job.data.group:
            return GroupOrder(self.train.rows, settings.global_batch, seed, bounds=self.train.group_bounds)
        return SampleOrder(self.train.rows, settings.global_batch, seed, settings.drop_last)

    @property
    def last_step(self) -> int:
        """The step beyond which the run never goes. Streamed data may end before it."""
        by_epochs = self.job.train.epochs * self.order.steps_per_epoch if isinstance(self.train, Split) else _NEVER
        max_steps = self.job.train.max_steps
        return by_epochs if max_steps is None else min(by_epochs, max_steps)

    @property
    def expected_last_step(self) -> int | None:
        """The step at which the run will probably end. None for a followed run without `max_steps`."""
        settings = self.job.train
        if isinstance(self.train, Split) or self.job.data.follow:
            return None if self.last_step == _NEVER else self.last_step
        steps_per_epoch = math.ceil(self.train.rows * self.train.fraction / settings.global_batch)
        return min(settings.epochs * steps_per_epoch, self.last_step)


@dataclass(frozen=True)
class StreamState:
    """Where a run on streamed data stands after some step, with what is needed to read on from there."""

    cursor: Cursor
    #: The vocabularies of the exact tables, as they are in the cursor's round.
    ids: Mapping[str, IdMapping]
    #: In a followed run, the file of that round.
    file: StreamedData | None = None


@dataclass(frozen=True)
class RankAssignment:
    """A worker's place in one generation of the process group."""

    generation: int
    plan: Plan
    rank: int
    #: For each rank, the rank that keeps a replica of its rows. This is empty without peer memory.
    replica_ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class ReshardPlan:
    """One worker's part in a resize. Old and new workers meet for it in a process group of their own."""

    generation: int
    step: int
    worker: int
    #: All workers that take part, the old ones first.
    workers: tuple[int, ...]
    newcomers: tuple[int, ...]
    change: PlanChange
    rounds: int

    @cached_property
    def moves(self) -> list[Move]:
        """The rows that this worker sends or receives."""
        return self.change.moves_of(self.worker)


@dataclass(frozen=True)
class SaveRequest:
    folder: str
    #: Which rows to write: those changed since the last save, the last commit or the start of the newest base; or all.
    since: Literal["save", "commit", "base", "ever"]
    #: If given, the worker also begins to copy all its rows to this folder, in the background.
    base_folder: str | None = None


@dataclass(frozen=True)
class Interrupts:
    """A ping carries these. They name calls by number, so they are safe to repeat and cannot hit a later call."""

    #: Training calls up to this one end after their current step.
    halt_through: int = -1
    #: Calls up to this one give up at once.
    abort_through: int = -1
    #: The ports on other nodes that this worker is to probe, on behalf of its node.
    probe: tuple[Address, ...] = ()


# From a worker to the driver.


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int


@dataclass(frozen=True)
class WorkerInfo:
    """The result of the call `warm_up`: the worker's machine, and the size of the model that it built."""

    host: str
    #: The cluster's name for its node. Several nodes may share one host, as they do in tests.
    node: str
    cores: int
    host_memory_bytes: int
    gpu: Gpu | None
    dense: DenseSpec
    warnings: tuple[str, ...] = ()
    #: The free disk space for tables on its machine. None when no table may go to disk.
    disk_bytes: int | None = None


@dataclass(frozen=True)
class TrainStats:
    """The result of the call `train`, with what the worker has measured in the present generation."""

    step: int
    median_step_s: float
    peak_memory_bytes: int
    #: The ids that were looked up in tables on disk, and the rows that had to be read for them.
    ids_seen: int = 0
    rows_read: int = 0
    #: The mean step's time, by phase.
    parts_s: Mapping[str, float] = field(default_factory=dict)
    #: Where streamed data stands now, and why this worker cannot read on, if it cannot.
    cursor: Cursor | None = None
    data_error: ShardwiseError | None = None


@dataclass(frozen=True)
class EvalStats:
    """The result of the call `evaluate`."""

    #: This worker's metrics for each label.
    metrics: list[Any]
    own_metrics: OwnMetrics = field(default_factory=OwnMetrics)
    #: Of streamed data: the bad rows that all workers have skipped, and why this one could not read it to its end.
    skipped_rows: int = 0
    data_error: ShardwiseError | None = None


@dataclass(frozen=True)
class DenseChanges:
    """The result of the call `adopt`: what became of another run's dense tensors, by their names."""

    kept: tuple[str, ...] = ()
    new: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()


@dataclass(frozen=True)
class RecoverableSteps:
    """The result of the call `leave`: the steps of an ended generation that the worker can restore from memory."""

    generation: int
    #: The steps to which it can roll its own rows back.
    own_steps: tuple[int, ...]
    #: The steps of which it has a replica of another worker's rows.
    replica_steps: tuple[int, ...]
    #: Where streamed data stood at the latest commits of the replicas.
    stream_states: Mapping[int, StreamState] = field(default_factory=dict)


@dataclass(frozen=True)
class StepRecord:
    step: int
    #: The samples of all steps up to this one.
    samples: int
    loss: float
    time: float
    workers: int
    #: The mean step's time since the last record, by phase.
    parts_s: Mapping[str, float]


@dataclass(frozen=True)
class WriteComplete:
    """A worker has written all its files of one folder."""

    folder: str
    files: tuple[File, ...]
    changed_bytes: int
    cpu_s: float


@dataclass(frozen=True)
class WriteFailure:
    """A write failed, and will be tried again."""

    text: str


#: What a worker's background checkpoint writer has to say.
WriteReport = WriteComplete | WriteFailure | ShardwiseError


@dataclass(frozen=True)
class Heartbeat:
    """Every reply of a worker carries one."""

    pid: int
    node: str
    activity: Activity
    #: A counter that grows whenever the present call gets further.
    progress: int
    #: The time for which the thread that runs the calls has used a processor, or has queued for one.
    busy_s: float
    step: int
    since_step_s: float | None
    #: These three hold what is new since the heartbeat before.
    records: tuple[StepRecord, ...] = ()
    printed: str = ""
    reports: tuple[WriteReport, ...] = ()
    #: Why its process cannot be relied on at present, if that is so.
    unfit: str | None = None
    #: Whether it waits for its GPU, which keeps a thread busy without any progress.
    waits_for_gpu: bool = False
    #: The port at which its host can be probed.
    probe_address: Address | None = None
    #: The ports of other nodes that it was asked to probe and cannot reach.
    unreachable: tuple[Address, ...] = ()


@dataclass(frozen=True)
class CallResult:
    worker: int
    call: int
    value: Any
    heartbeat: Heartbeat


@dataclass(frozen=True)
class CallError:
    """A call raised, and the worker's process is still alive."""

    worker: int
    call: int
    #: An error that would recur is passed as it is. One that another try may get past is passed as text.
    error: ShardwiseError | str
    heartbeat: Heartbeat
    #: Why this process must be replaced, if it must.
    unfit: str | None = None


@dataclass(frozen=True)
class PingReply:
    worker: int
    heartbeat: Heartbeat


class RendezvousStore(Protocol):
    """A key-value store in which the workers of a new process group leave their addresses for each other."""

    def post(self, key: str, value: bytes) -> None: ...

    def read(self, keys: Sequence[str]) -> dict[str, bytes]:
        """The values of those keys that have been posted."""
