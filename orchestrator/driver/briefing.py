"""From a job file to what the workers are told: first all that can be checked at no cost, then the cluster's part."""

from dataclasses import dataclass, replace

from orchestrator.checkpoint.history import History
from orchestrator.checkpoint.manifest import Origin
from orchestrator.data.dataset import Split
from orchestrator.data.layout import Layout
from orchestrator.data.sample import measured, read_ahead_steps, with_estimated_rows
from orchestrator.data.sources import Sources, open_sources
from orchestrator.data.vocabulary import Vocabulary
from orchestrator.driver import warm_start
from orchestrator.driver.exact_ids import assign_rows
from orchestrator.driver.preparing import Crew, prepare_data
from orchestrator.driver.resume import borrow, origin_of, parent_checkpoint, resumed
from orchestrator.driver.run_folder import refuse_foreign_files
from orchestrator.errors import UserError
from orchestrator.job.hardware import hardware_of
from orchestrator.job.schema import Job
from orchestrator.job.workload import workload_of
from orchestrator.models.catalog import built_in_size
from orchestrator.models.source import model_source
from orchestrator.worker.protocol import Assignment, Source
from orchestrator.worker.stored import vocabularies_of
from planner.advice import explain_no_fit
from planner.profiles import CPU
from planner.search import fits
from planner.specs import Cluster, DenseSpec, Workload

_SMALL_BYTES = 2**24


@dataclass(frozen=True)
class Survey:
    """What is known of a run. Until `prepare`, exact tables may lack their ids, and the workload guess their sizes."""

    origin: Origin
    workload: Workload
    sources: tuple[Sources, Sources | None]
    #: What the run starts from until it has saved, and the step that this stands for here.
    borrowed: tuple[Source, int] | None
    is_new: bool

    @property
    def is_small(self) -> bool:
        size_bytes = sum(file.bytes for sources in self.sources if sources for file in sources.files)
        return size_bytes < _SMALL_BYTES and not any(table.init for table in self.origin.job.tables.values())


def survey(job: Job, known: History) -> Survey:
    """Check all that can be checked without touching anything."""
    built_in_size(job)
    source = model_source(job)
    if job.data.train is None or not job.data.label:
        missing = "data.train" if job.data.train is None else "data.label"
        raise UserError(f"{missing} is missing: training needs data.train and data.label in the job file.")
    checkpoint = known.newest()
    parent = None if checkpoint else parent_checkpoint(job, known.warn)
    if earlier := checkpoint or (parent and parent.manifest):
        job = job.continuing(earlier.origin.job)
    sources = open_sources(job, "train"), open_sources(job, "eval") if job.data.eval else None
    origin, borrowed = origin_of(job, sources[0], source), None
    if checkpoint:
        origin = resumed(known.store.location, checkpoint.origin, origin)
    elif parent:
        origin, borrowed = borrow(origin, parent)
    refuse_foreign_files(known.store, origin, checkpoint)
    sized = with_estimated_rows(origin.job, sources[0])
    if not checkpoint and not borrowed:
        warm_start.check_sources(sized)
    workload = _workload(sized, replace(sources[0], layout=Layout.of(sized)), check=sized is origin.job)
    return Survey(origin, workload, sources, borrowed, checkpoint is None)


def prepare(found: Survey, crew: Crew) -> tuple[Survey, tuple[Split, Split | None]]:
    warm_start.clear(crew)
    if found.sources[0].layout.exact_tables:
        found = _with_ids(found, crew)
    splits = prepare_data(found.origin.job.data, found.sources, found.origin.statistics, crew)
    _check_batch(found.origin.job, len(splits[0].rows))
    origin, borrowed = (
        found.origin.model_copy(update={"statistics": dict(splits[0].statistics), "train_rows": len(splits[0].rows)}),
        found.borrowed,
    )
    if found.is_new and not borrowed and (source := warm_start.first_rows(origin, crew)):
        borrowed = source, 0
    return replace(found, origin=origin, borrowed=borrowed), splits


def assignment(found: Survey, splits: tuple[Split, Split | None], run_dir: str, witness_key: str) -> Assignment:
    return Assignment(
        job=found.origin.job,
        model_source=found.origin.model_source,
        train=splits[0],
        eval=splits[1],
        run_dir=run_dir,
        witness_key=witness_key,
        read_ahead_steps=read_ahead_steps(found.workload, len(splits[0].rows)),
        table_bytes=found.workload.table_bytes,
        chunk_bytes=found.workload.chunk_bytes,
        earlier_steps=found.origin.earlier_steps,
    )


def _check_batch(job: Job, rows: int) -> None:
    if job.train.drop_last and rows < job.train.global_batch:
        raise UserError(
            f"train.drop_last would leave nothing to train on: there are {rows:,} training rows, and "
            f"train.global_batch is {job.train.global_batch:,}. Lower it, or remove drop_last."
        )


def _with_ids(found: Survey, crew: Crew) -> Survey:
    origin, (train, held_out), location = found.origin, found.sources, crew.store.location
    if found.is_new:
        theirs = found.borrowed[0] if found.borrowed else None
        old = vocabularies_of(theirs.location, theirs.manifest.origin) if theirs else {}
        sized = origin.job.with_rows({table.name: table.rows for table in found.workload.tables})
        ids = assign_rows(origin.job, sized, train, old, crew)
        rows = {name: 1 + len(Vocabulary(location, file.key)) for name, file in ids.items()}
        origin = origin.model_copy(update={"job": origin.job.with_rows(rows), "ids": ids})
    layout = Layout.of(origin.job, vocabularies_of(location, origin))
    sources = replace(train, layout=layout), held_out and replace(held_out, layout=layout)
    return replace(found, origin=origin, workload=_workload(origin.job, sources[0], check=True), sources=sources)


def _workload(job: Job, train: Sources, check: bool) -> Workload:
    workload, limits = measured(workload_of(job, built_in_size(job) or DenseSpec()), job, train), job.workers
    if check and (limits.memory or limits.disk):
        counts, hardware = range(limits.max, limits.min - 1, -1), hardware_of(job) or CPU
        clusters = [
            replace(Cluster.uniform(hardware, n, limits.memory or 2**60), disk_bytes=limits.disk) for n in counts
        ]
        if not any(fits(workload, cluster) for cluster in clusters):
            raise UserError(explain_no_fit(workload, clusters[0]))
    return workload
