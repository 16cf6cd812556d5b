"""What the driver and a worker say to each other. Importing it does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from orchestrator.checkpoint.manifest import File, Manifest
from orchestrator.data.dataset import Split
from orchestrator.data.order import Order
from orchestrator.errors import ShardwiseError
from orchestrator.job.schema import Job
from planner.moves import Move
from planner.plan import Plan
from planner.specs import DenseSpec

TRACE_FOLDER = "traces"
#: What a worker's call is doing: its own computing, waiting for its peers, or waiting for storage.
Activity = Literal["own", "peers", "storage"]


@dataclass(frozen=True)
class Assignment:
    """What a worker is told once, for life."""

    job: Job
    model_source: str | None
    train: Split
    eval: Split | None
    run_dir: str
    #: An object that the driver has just written. A worker that finds it shares the run folder.
    witness_key: str
    read_ahead_steps: int
    table_bytes: int
    chunk_bytes: int
    earlier_steps: int = 0

    @property
    def order(self) -> Order:
        seed = self.job.train.seed if self.job.data.shuffle else None
        return Order(self.train.rows, self.job.train.global_batch, seed, self.job.train.drop_last)

    @property
    def last_step(self) -> int:
        by_epochs, most = self.job.train.epochs * self.order.steps_per_epoch, self.job.train.max_steps
        return by_epochs if most is None else min(by_epochs, most)


@dataclass(frozen=True)
class Profile:
    """What a worker has learned by warming up."""

    host: str
    cores: int
    #: Of its GPU, or of its whole host.
    memory_bytes: int
    gpu: str | None
    dense: DenseSpec
    warnings: tuple[str, ...] = ()
    #: Free for tables on its machine. None when no table may go to disk.
    disk_bytes: int | None = None


@dataclass(frozen=True)
class Seat:
    """A worker's place in one generation of the process group."""

    generation: int
    plan: Plan
    rank: int
    #: For each rank, the rank that mirrors it. Empty without peer memory.
    guardians: tuple[int, ...] = ()


@dataclass(frozen=True)
class Source:
    """A checkpoint, of this run or of another."""

    location: str
    manifest: Manifest


@dataclass(frozen=True)
class Remains:
    """What a worker still has of a generation that has ended."""

    generation: int
    #: Steps that it can take its own rows back to, and steps as of which it has its ward's.
    own_steps: tuple[int, ...]
    ward_steps: tuple[int, ...]


@dataclass(frozen=True)
class SaveOrder:
    folder: str
    #: Write the rows that changed since the last save, the last commit, or the start of the newest base; or all.
    since: Literal["save", "commit", "base", "ever"]
    #: Also begin to copy all rows there, in the background.
    base_folder: str | None = None


@dataclass(frozen=True)
class Written:
    folder: str
    files: tuple[File, ...]
    changed_bytes: int
    cpu_s: float


@dataclass(frozen=True)
class Trouble:
    """A write failed, and will be tried again."""

    text: str


#: News from a worker's background writer.
Report = Written | Trouble | ShardwiseError


@dataclass(frozen=True)
class Handover:
    """A worker's part in a resize. Old and new workers meet in a group of their own."""

    generation: int
    step: int
    worker: int
    #: Everyone who takes part, old workers first.
    workers: tuple[int, ...]
    newcomers: tuple[int, ...]
    moves: tuple[Move, ...]
    rounds: int


@dataclass(frozen=True)
class StepRecord:
    step: int
    loss: float
    time: float
    workers: int
    #: The mean step since the last record, by phase.
    parts_s: Mapping[str, float]


@dataclass(frozen=True)
class Stint:
    """The end of a training call, with what the worker has measured in its present seat."""

    step: int
    median_step_s: float
    peak_memory_bytes: int
    #: Of its tables on disk.
    ids_seen: int = 0
    rows_read: int = 0
    #: The mean step, by phase.
    parts_s: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Orders:
    """Calls are numbered, so that an order is safe to repeat and cannot hit a later call."""

    #: Training calls up to this one end after their current step.
    halt_through: int = -1
    #: Calls up to this one give up at once.
    abort_through: int = -1


@dataclass(frozen=True)
class Pulse:
    pid: int
    node: str
    activity: Activity
    #: Grows whenever the call gets further.
    ticks: int
    #: Processor time of the thread that runs the calls.
    cpu_s: float
    step: int
    since_step_s: float | None
    records: tuple[StepRecord, ...] = ()
    printed: str = ""
    reports: tuple[Report, ...] = ()
    #: Why its process cannot be relied on at present, if that is so.
    unfit: str | None = None


@dataclass(frozen=True)
class Returned:
    worker: int
    call: int
    value: Any
    pulse: Pulse


@dataclass(frozen=True)
class Raised:
    """The worker lives, and has left its process group."""

    worker: int
    call: int
    #: Text for an error that another try may get past, such as a broken connection.
    error: ShardwiseError | str
    pulse: Pulse
    #: Why this process must be replaced, if it must.
    unfit: str | None = None


@dataclass(frozen=True)
class Answered:
    worker: int
    pulse: Pulse


class Board(Protocol):
    """Where workers leave their addresses for each other."""

    def post(self, key: str, value: bytes) -> None: ...

    def read(self, prefix: str) -> dict[str, bytes]: ...
