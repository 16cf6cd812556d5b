"""Have the cluster decode whatever the cache lacks. Only then is it known how many rows there are."""

from contextlib import suppress
from dataclasses import replace

from orchestrator.data import cache, statistics
from orchestrator.data.cache import CacheDamagedError, cached_stripes, dataset_of, write_stripe
from orchestrator.data.dataset import Dataset, Split, Statistics, splits_of
from orchestrator.data.sources import Sources
from orchestrator.errors import ShardwiseError
from orchestrator.events import append_event
from orchestrator.job.data import Data
from orchestrator.prepare.task_runner import TaskRunner
from planner.units import counted, show_bytes

#: How often a stripe is written anew when it turns out damaged before training has begun.
_MOST_REBUILDS = 3


def prepare_data(
    data: Data, sources: tuple[Sources, Sources | None], known: Statistics | None, runner: TaskRunner
) -> tuple[Split, Split | None]:
    """`known` are the statistics of a model that is being trained on, which must not change under it."""
    with suppress(OSError):
        cache.delete_others(runner.store, [one.cache_folder for one in sources if one])
    splits = splits_of(data, _read(sources[0], runner), _read(sources[1], runner) if sources[1] else None)
    rebuilds = 0
    while known is None and statistics.needed(data):
        try:
            (known,) = runner.run(statistics.measure, [(splits[0], data)], "Measuring the dense columns")
        except CacheDamagedError as damage:
            rebuilds += 1
            if rebuilds > _MOST_REBUILDS:
                raise
            runner.say(f"Warning: {damage}")
            rebuild_cache(sources, splits, runner, damage)
    return replace(splits[0], statistics=known or {}), replace(splits[1], statistics=known or {}) if splits[1] else None


def rebuild_cache(
    sources: tuple[Sources, Sources | None],
    splits: tuple[Split, Split | None],
    runner: TaskRunner,
    damage: CacheDamagedError,
) -> None:
    """Decode the damaged part of the cache again, and whatever else of it is missing."""
    cache.invalidate(runner.store, damage.key)
    for source, split in zip(sources, splits, strict=True):
        if source and split and _decoded(source, runner).checksum != split.dataset.checksum:
            runner.clear(source.cache_folder, cache.FILE_KEY)  # its name stands for the data as it was
            raise ShardwiseError(
                f"{source.key} has changed since this run began, so its cache cannot be rebuilt. "
                "Put the files back, and run the same command again."
            )


def _read(sources: Sources, runner: TaskRunner) -> Dataset:
    dataset = _decoded(sources, runner)
    if dataset.skipped_rows:
        runner.say(f"Warning: left out {counted(dataset.skipped_rows, 'bad row')}. The first: {dataset.first_skipped}.")
        append_event(runner.store, "skipped", data=sources.key, rows=dataset.skipped_rows, first=dataset.first_skipped)
    for warning in dataset.warnings:
        runner.say(warning)
    return dataset


def _decoded(sources: Sources, runner: TaskRunner) -> Dataset:
    done = cached_stripes(runner.store, sources)
    sizes = [sum(span.bytes for span in stripe) for stripe in sources.stripes]
    left = [
        (sources.cache_folder, n, stripe, sources.layout) for n, stripe in enumerate(sources.stripes) if n not in done
    ]

    def doing() -> str:
        return f"Reading {sources.key}: {show_bytes(sum(sizes[n] for n in done))} of {show_bytes(sum(sizes))}"

    for stripe in runner.run(write_stripe, left, doing):
        done[stripe.number] = stripe
    dataset = dataset_of(sources, done)
    if left:
        runner.say(f"{doing()}, {counted(dataset.rows, 'row')}.")
    return dataset
