"""Give the ids of exact tables their rows. The result follows from the training rows alone, whoever counts them."""

from collections import defaultdict
from collections.abc import Mapping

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

#: What one task merges.
MERGED_ENTRIES = 2**22


def assign_rows(
    job: Job, sized: Job, train: Sources, old: Mapping[str, Vocabulary], runner: TaskRunner
) -> dict[str, File]:
    """Ids that `old` knows keep their rows. `sized` is the job with an estimate for each size that it leaves out."""
    names = train.layout.exact_tables
    counts = _count(job, train, runner)
    listed = [(sized, names, name) for name in names if job.tables[name].init and name not in old]
    counts += runner.run(_count_initial, listed, "Counting ids")

    keys, merges, merged = [one.key for one in counts], [], defaultdict(list)
    for number, name in enumerate(names):
        parts = sum(one.entries[number] for one in counts) // MERGED_ENTRIES + 1
        merges += [(keys, number, part, parts, job.tables[name].min_count or 1, old.get(name)) for part in range(parts)]
    for number, key in runner.run(id_counts.merge, merges, "Counting ids"):
        merged[number].append(key)

    files = {}
    ends = [
        (merged[n], n, (job.tables[name].rows or MAX_TABLE_ROWS) - 1, old.get(name)) for n, name in enumerate(names)
    ]
    for number, (key, size_bytes, checksum), left_out in sorted(runner.run(id_counts.conclude, ends, "Counting ids")):
        name, ids = names[number], len(Vocabulary(runner.store.location, key))
        files[name], new = File(key=key, bytes=size_bytes, checksum=checksum), ids - len(old.get(name, ()))
        append_event(runner.store, "ids", table=name, ids=ids, new=new, without_row=left_out)
        runner.say(f"Table {name} has {counted(ids, 'id')}" + f", {new:,} of them new" * (name in old) + ".")
        if left_out:
            runner.say(
                f"Warning: table {name} is full, so the {left_out:,} rarest new ids share the row of unknown ids. "
                f"They need rows: {ids + left_out + 1}."
            )
    runner.clear(id_counts.FOLDER, rf"{id_counts.FOLDER}/(stripe|listed|merged)-\d+(-\w+)?\.arrow")
    return files


def _count(job: Job, train: Sources, runner: TaskRunner) -> list[Counted]:
    """Rows that are held out do not count: their new ids are to be unknown, as they would be in service."""
    tasks = [(number, stripe, train.layout, None) for number, stripe in enumerate(train.stripes)]
    found = {one.key: one for one in runner.run(id_counts.count_stripe, tasks, "Counting ids")}
    counts, left = [], training_rows(job.data, sum(one.samples for one in found.values()))
    for number, stripe, layout, _ in tasks:
        whole = found[id_counts.stripe_key(number, None)]
        if whole.samples <= left:
            counts.append(whole)
        elif left > 0:
            counts += runner.run(id_counts.count_stripe, [(number, stripe, layout, left)], "Counting ids")
        left -= whole.samples
    return counts


def _count_initial(store: Store, job: Job, names: list[str], name: str) -> Counted:
    return id_counts.count_listed(
        store, len(names), names.index(name), initial_ids(job, name), job.tables[name].min_count or 1
    )
