"""Build the vocabulary of each table with `ids: exact`, which gives every id a row of its own.

The result depends only on the training rows, and not on how the counting is divided among tasks.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from orchestrator.checkpoint.manifest import File
from orchestrator.data import id_counts
from orchestrator.data.dataset import training_rows
from orchestrator.data.id_counts import Counted
from orchestrator.data.layout import MAX_TABLE_ROWS
from orchestrator.data.sources import Sources
from orchestrator.data.vocabulary import Vocabulary
from orchestrator.events import append_event
from orchestrator.job.schema import Job
from orchestrator.prepare.task_runner import TaskRunner
from orchestrator.prepare.warm_start import initial_ids
from orchestrator.store import Store
from planner.units import counted

#: One task merges about this many id counts.
MERGED_ENTRIES = 2**22


def assign_rows(
    job: Job, sized: Job, train: Sources, old: Mapping[str, Vocabulary], runner: TaskRunner
) -> dict[str, File]:
    """Count the ids, write each table's vocabulary, and return those files by table.

    Ids that are in a table's `old` vocabulary keep their rows. `sized` is the job with an estimate for each table size
    that it leaves out.
    """
    names = train.layout.exact_tables
    counts = _count_training_ids(job, train, runner)
    init_tasks = [(sized, names, name) for name in names if job.tables[name].init and name not in old]
    counts += runner.run(_count_initial_ids, init_tasks, "Counting ids")
    merged_keys = _merge_counts(job, names, counts, old, runner)

    tasks = []
    for number, name in enumerate(names):
        most_ids = (job.tables[name].rows or MAX_TABLE_ROWS) - 1  # one row is shared by all unknown ids
        tasks.append((merged_keys[number], number, most_ids, old.get(name)))
    files = {}
    for number, (key, size_bytes, checksum), left_out in sorted(
        runner.run(id_counts.write_vocabulary, tasks, "Counting ids")
    ):
        name = names[number]
        files[name] = File(key=key, bytes=size_bytes, checksum=checksum)
        _report(name, len(Vocabulary(runner.store.location, key)), old.get(name), left_out, runner)
    runner.clear(id_counts.FOLDER, rf"{id_counts.FOLDER}/(stripe|listed|merged)-\d+(-\w+)?\.arrow")
    return files


def _count_training_ids(job: Job, train: Sources, runner: TaskRunner) -> list[Counted]:
    """Count the ids of each stripe of the data, without the rows that are held out for evaluation.

    An id that only held-out rows have must stay unknown, as it would be in serving. Where those rows begin is known
    only once all stripes are counted, so the stripe in which they begin is counted again, up to that row.
    """
    tasks = [(number, stripe, train.layout, None) for number, stripe in enumerate(train.stripes)]
    by_key = {one.key: one for one in runner.run(id_counts.count_stripe, tasks, "Counting ids")}
    rows_left = training_rows(job.data, sum(one.samples for one in by_key.values()))
    counts = []
    for number, stripe, layout, _ in tasks:
        whole = by_key[id_counts.stripe_key(number, None)]
        if whole.samples <= rows_left:
            counts.append(whole)
        elif rows_left > 0:
            counts += runner.run(id_counts.count_stripe, [(number, stripe, layout, rows_left)], "Counting ids")
        rows_left -= whole.samples
    return counts


def _count_initial_ids(store: Store, job: Job, names: list[str], name: str) -> Counted:
    """Count each id of a table's `init` as seen `min_count` times, so that it gets a row even if the data lacks it."""
    return id_counts.count_listed(
        store, len(names), names.index(name), initial_ids(job, name), job.tables[name].min_count or 1
    )


def _merge_counts(
    job: Job, names: Sequence[str], counts: Sequence[Counted], old: Mapping[str, Vocabulary], runner: TaskRunner
) -> dict[int, list[str]]:
    """Add up the counts, with one task for each table and range of the ids' hashes.

    Returns the keys of the resulting files, by the table's position in `names`.
    """
    keys = [one.key for one in counts]
    tasks = []
    for number, name in enumerate(names):
        parts = sum(one.entries[number] for one in counts) // MERGED_ENTRIES + 1
        min_count = job.tables[name].min_count or 1
        tasks += [(keys, number, part, parts, min_count, old.get(name)) for part in range(parts)]
    merged_keys = defaultdict(list)
    for number, key in runner.run(id_counts.merge, tasks, "Counting ids"):
        merged_keys[number].append(key)
    return merged_keys


def _report(name: str, ids: int, old: Vocabulary | None, left_out: int, runner: TaskRunner) -> None:
    new = ids if old is None else ids - len(old)
    append_event(runner.store, "ids", table=name, ids=ids, new=new, without_row=left_out)
    of_them_new = "" if old is None else f", {new:,} of them new"
    runner.say(f"Table {name} has {counted(ids, 'id')}{of_them_new}.")
    if left_out:
        runner.say(
            f"Warning: table {name} is full, so the {left_out:,} rarest new ids share the row of unknown ids. "
            f"To give each its own row, set rows: {ids + left_out + 1}."
        )
