"""Turn a job into the context that the workers are given.

`check` does all that is cheap and changes nothing. `prepare` then does the work that needs the cluster, and
`train_context` packs up the result.
"""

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
    """What is known about a run before its first step.

    Until `prepare` has run, tables with `ids: exact` may lack their vocabularies, and `workload` may hold estimates of
    their sizes.
    """

    origin: Origin
    workload: Workload
    #: The training data, and the evaluation data if `data.eval` names any.
    sources: tuple[Sources, Sources | None]
    #: What a new run loads in place of the initial weights: another run's checkpoint, or the tables' `init`.
    starting_point: StartingPoint | None
    is_new: bool

    @property
    def is_small(self) -> bool:
        """Whether there is so little to prepare that it is quicker in this process than in tasks on the cluster."""
        size_bytes = sum(file.bytes for sources in self.sources if sources for file in sources.files)
        return size_bytes < _SMALL_BYTES and not any(table.init for table in self.origin.job.tables.values())


def check(job: Job, history: History) -> RunSpec:
    """Check the job against its data, the run folder and the workers' limits. Nothing is written."""
    built_in_size(job)
    source = model_source(job)
    if job.data.train is None or not job.data.label:
        missing = "data.train" if job.data.train is None else "data.label"
        raise UserError(f"{missing} is missing: training needs data.train and data.label in the job file.")
    checkpoint = history.newest()
    parent = None if checkpoint else parent_checkpoint(job, history.warn)
    if earlier := checkpoint or (parent and parent.manifest):
        job = job.with_behavior_version_of(earlier.origin.job)
    train_sources = open_sources(job, "train")
    eval_sources = open_sources(job, "eval") if job.data.eval else None
    origin = origin_of(job, train_sources, source)
    starting_point = None
    if checkpoint:
        origin = resumed(history.store.location, checkpoint.origin, origin)
    elif parent:
        origin, starting_point = start_from(origin, parent)
    refuse_foreign_files(history.store, origin, checkpoint)
    sized = with_estimated_rows(origin.job, train_sources)
    if not checkpoint and not starting_point:
        warm_start.check_sources(sized)
    sizes_are_known = sized is origin.job  # a job is not refused on the strength of an estimate
    workload = _workload(sized, replace(train_sources, layout=Layout.of(sized)), must_fit=sizes_are_known)
    return RunSpec(origin, workload, (train_sources, eval_sources), starting_point, is_new=checkpoint is None)


def prepare(spec: RunSpec, runner: TaskRunner) -> tuple[RunSpec, tuple[Split, Split | None]]:
    """Build the vocabularies, the data cache and the warm start. Returns the completed spec and the data's splits."""
    warm_start.clear(runner)
    if spec.sources[0].layout.exact_tables:
        spec = _with_vocabularies(spec, runner)
    splits = prepare_data(spec.origin.job.data, spec.sources, spec.origin.statistics, runner)
    train = splits[0]
    _check_batch(spec.origin.job, len(train.rows))
    origin = spec.origin.model_copy(update={"statistics": dict(train.statistics), "train_rows": len(train.rows)})
    starting_point = spec.starting_point
    if spec.is_new and not starting_point and (source := warm_start.write_checkpoint(origin, runner)):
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


def _with_vocabularies(spec: RunSpec, runner: TaskRunner) -> RunSpec:
    """Give the tables with `ids: exact` their vocabularies and true sizes. Only a new run has to count its ids."""
    origin = spec.origin
    train, held_out = spec.sources
    location = runner.store.location
    if spec.is_new:
        parent = spec.starting_point.checkpoint if spec.starting_point else None
        old = vocabularies_of(parent.location, parent.manifest.origin) if parent else {}
        sized = origin.job.with_rows({table.name: table.rows for table in spec.workload.tables})
        ids = assign_rows(origin.job, sized, train, old, runner)
        rows = {name: 1 + len(Vocabulary(location, file.key)) for name, file in ids.items()}
        origin = origin.model_copy(update={"job": origin.job.with_rows(rows), "ids": ids})
    layout = Layout.of(origin.job, vocabularies_of(location, origin))
    train = replace(train, layout=layout)
    if held_out:
        held_out = replace(held_out, layout=layout)
    workload = _workload(origin.job, train, must_fit=True)
    return replace(spec, origin=origin, workload=workload, sources=(train, held_out))


def _workload(job: Job, train: Sources, must_fit: bool) -> Workload:
    """Describe the job to the planner. With `must_fit`, raise if no allowed number of workers can hold the model."""
    workload = measured(workload_of(job, built_in_size(job) or DenseSpec()), job, train)
    limits = job.workers
    if must_fit and (limits.memory or limits.disk):
        hardware = hardware_of(job) or CPU
        memory_bytes = limits.memory or 2**60  # without `workers.memory`, only the disk is a limit
        clusters = [
            replace(Cluster.uniform(hardware, workers, memory_bytes), disk_bytes=limits.disk)
            for workers in range(limits.max, limits.min - 1, -1)
        ]
        if not any(fits(workload, cluster) for cluster in clusters):
            raise UserError(explain_no_fit(workload, clusters[0]))
    return workload
