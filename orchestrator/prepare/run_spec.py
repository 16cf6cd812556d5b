"""From a job file to what the workers are told: first all that can be checked at no cost, then the cluster's part."""

from dataclasses import dataclass, replace

from orchestrator.checkpoint.history import History
from orchestrator.checkpoint.manifest import Origin
from orchestrator.data.dataset import Split
from orchestrator.data.layout import Layout
from orchestrator.data.sample import measured, read_ahead_steps, with_estimated_rows
from orchestrator.data.sources import Sources, open_sources
from orchestrator.data.vocabulary import Vocabulary
from orchestrator.errors import UserError
from orchestrator.job.hardware import hardware_of
from orchestrator.job.schema import Job
from orchestrator.job.workload import workload_of
from orchestrator.models.catalog import built_in_size
from orchestrator.models.source import model_source
from orchestrator.prepare import warm_start
from orchestrator.prepare.data_cache import prepare_data
from orchestrator.prepare.resume import StartingPoint, origin_of, parent_checkpoint, resumed, start_from
from orchestrator.prepare.run_folder import refuse_foreign_files
from orchestrator.prepare.task_runner import TaskRunner
from orchestrator.prepare.vocabularies import assign_rows
from orchestrator.rows.stored_table import vocabularies_of
from orchestrator.worker.protocol import TrainContext
from planner.advice import explain_no_fit
from planner.profiles import CPU
from planner.search import fits
from planner.specs import Cluster, DenseSpec, Workload

_SMALL_BYTES = 2**24


@dataclass(frozen=True)
class RunSpec:
    """What is known of a run. Until `prepare`, exact tables may lack their ids, and the workload guess their sizes."""

    origin: Origin
    workload: Workload
    sources: tuple[Sources, Sources | None]
    #: What the run starts from until it has saved, and the step that this stands for here.
    starting_point: StartingPoint | None
    is_new: bool

    @property
    def is_small(self) -> bool:
        size_bytes = sum(file.bytes for sources in self.sources if sources for file in sources.files)
        return size_bytes < _SMALL_BYTES and not any(table.init for table in self.origin.job.tables.values())


def check(job: Job, history: History) -> RunSpec:
    """Check all that can be checked without touching anything."""
    built_in_size(job)
    source = model_source(job)
    if job.data.train is None or not job.data.label:
        missing = "data.train" if job.data.train is None else "data.label"
        raise UserError(f"{missing} is missing: training needs data.train and data.label in the job file.")
    checkpoint = history.newest()
    parent = None if checkpoint else parent_checkpoint(job, history.warn)
    if earlier := checkpoint or (parent and parent.manifest):
        job = job.continuing(earlier.origin.job)
    sources = open_sources(job, "train"), open_sources(job, "eval") if job.data.eval else None
    origin, starting_point = origin_of(job, sources[0], source), None
    if checkpoint:
        origin = resumed(history.store.location, checkpoint.origin, origin)
    elif parent:
        origin, starting_point = start_from(origin, parent)
    refuse_foreign_files(history.store, origin, checkpoint)
    sized = with_estimated_rows(origin.job, sources[0])
    if not checkpoint and not starting_point:
        warm_start.check_sources(sized)
    workload = _workload(sized, replace(sources[0], layout=Layout.of(sized)), must_fit=sized is origin.job)
    return RunSpec(origin, workload, sources, starting_point, checkpoint is None)


def prepare(spec: RunSpec, runner: TaskRunner) -> tuple[RunSpec, tuple[Split, Split | None]]:
    warm_start.clear(runner)
    if spec.sources[0].layout.exact_tables:
        spec = _with_ids(spec, runner)
    splits = prepare_data(spec.origin.job.data, spec.sources, spec.origin.statistics, runner)
    _check_batch(spec.origin.job, len(splits[0].rows))
    origin, starting_point = (
        spec.origin.model_copy(update={"statistics": dict(splits[0].statistics), "train_rows": len(splits[0].rows)}),
        spec.starting_point,
    )
    if spec.is_new and not starting_point and (source := warm_start.first_rows(origin, runner)):
        starting_point = StartingPoint(source, 0)
    return replace(spec, origin=origin, starting_point=starting_point), splits


def train_context(spec: RunSpec, splits: tuple[Split, Split | None], run_dir: str, lease_key: str) -> TrainContext:
    return TrainContext(
        job=spec.origin.job,
        model_source=spec.origin.model_source,
        train=splits[0],
        eval=splits[1],
        run_dir=run_dir,
        lease_key=lease_key,
        read_ahead_steps=read_ahead_steps(spec.workload, len(splits[0].rows)),
        table_bytes=spec.workload.table_bytes,
        chunk_bytes=spec.workload.chunk_bytes,
        earlier_steps=spec.origin.earlier_steps,
    )


def _check_batch(job: Job, rows: int) -> None:
    if job.train.drop_last and rows < job.train.global_batch:
        raise UserError(
            f"train.drop_last would leave nothing to train on: there are {rows:,} training rows, and "
            f"train.global_batch is {job.train.global_batch:,}. Lower it, or remove drop_last."
        )


def _with_ids(spec: RunSpec, runner: TaskRunner) -> RunSpec:
    origin, (train, held_out), location = spec.origin, spec.sources, runner.store.location
    if spec.is_new:
        theirs = spec.starting_point.checkpoint if spec.starting_point else None
        old = vocabularies_of(theirs.location, theirs.manifest.origin) if theirs else {}
        sized = origin.job.with_rows({table.name: table.rows for table in spec.workload.tables})
        ids = assign_rows(origin.job, sized, train, old, runner)
        rows = {name: 1 + len(Vocabulary(location, file.key)) for name, file in ids.items()}
        origin = origin.model_copy(update={"job": origin.job.with_rows(rows), "ids": ids})
    layout = Layout.of(origin.job, vocabularies_of(location, origin))
    sources = replace(train, layout=layout), held_out and replace(held_out, layout=layout)
    return replace(spec, origin=origin, workload=_workload(origin.job, sources[0], must_fit=True), sources=sources)


def _workload(job: Job, train: Sources, must_fit: bool) -> Workload:
    workload, limits = measured(workload_of(job, built_in_size(job) or DenseSpec()), job, train), job.workers
    if must_fit and (limits.memory or limits.disk):
        counts, hardware = range(limits.max, limits.min - 1, -1), hardware_of(job) or CPU
        clusters = [
            replace(Cluster.uniform(hardware, n, limits.memory or 2**60), disk_bytes=limits.disk) for n in counts
        ]
        if not any(fits(workload, cluster) for cluster in clusters):
            raise UserError(explain_no_fit(workload, clusters[0]))
    return workload
