"""Have the cluster decode whatever the cache lacks. Only then is it known how many rows there are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from orchestrator.control.desk import Desk
from orchestrator.data import cache, statistics
from orchestrator.data.cache import CacheDamagedError, cached_stripes, dataset_of, write_stripe
from orchestrator.data.dataset import Dataset, Split, Statistics, splits_of
from orchestrator.data.sources import Sources
from orchestrator.driver.messages import Group
from orchestrator.driver.progress import Progress
from orchestrator.driver.stop_signals import StoppedError
from orchestrator.errors import ShardwiseError
from orchestrator.events import append_event
from orchestrator.job.data import Data
from orchestrator.store import check_visible, delete_matching, open_store
from orchestrator.store.retry import retry_transient
from orchestrator.tasks import here
from planner.units import counted, show_bytes

#: How often a stripe is written anew when it turns out damaged before training has begun.
_MOST_REBUILDS = 3


class Crew:
    """Runs tasks across the cluster before there are workers."""

    def __init__(self, group: Group, desk: Desk, progress: Progress, small: bool) -> None:
        """`small` work is done in this process, in less time than a task would take to start."""
        self._share_out, self._desk, self._progress = here if small else group.share_out, desk, progress
        self.store, self.say = desk.store, progress.say

    def run(
        self, function: Callable[..., Any], tasks: Sequence[tuple[Any, ...]], doing: str | Callable[[], str]
    ) -> Iterator[Any]:
        """The function gets the run folder before each task's arguments. Results come as they are ready."""

        def meanwhile() -> None:
            self._progress.note(doing() if callable(doing) else doing)
            self._desk.check()
            if self._desk.stop_requested:
                raise StoppedError

        shared = self.store.location, self._desk.claim_key, function
        return self._share_out(_in_run_folder, [(*shared, *task) for task in tasks], meanwhile)

    def clear(self, folder: str, pattern: str) -> None:
        """Delete files that tasks have left. After an error they stay until the next run."""
        with suppress(OSError):
            delete_matching(self.store, folder, pattern)


def prepare_data(
    data: Data, sources: tuple[Sources, Sources | None], known: Statistics | None, crew: Crew
) -> tuple[Split, Split | None]:
    """`known` are the statistics of a model that is being trained on, which must not change under it."""
    with suppress(OSError):
        cache.delete_others(crew.store, [one.cache_folder for one in sources if one])
    splits = splits_of(data, _read(sources[0], crew), _read(sources[1], crew) if sources[1] else None)
    rebuilds = 0
    while known is None and statistics.needed(data):
        try:
            (known,) = crew.run(statistics.measure, [(splits[0], data)], "Measuring the dense columns")
        except CacheDamagedError as damage:
            rebuilds += 1
            if rebuilds > _MOST_REBUILDS:
                raise
            crew.say(f"Warning: {damage}")
            rebuild_cache(sources, splits, crew, damage)
    return replace(splits[0], statistics=known or {}), replace(splits[1], statistics=known or {}) if splits[1] else None


def rebuild_cache(
    sources: tuple[Sources, Sources | None], splits: tuple[Split, Split | None], crew: Crew, damage: CacheDamagedError
) -> None:
    """Decode the damaged part of the cache again, and whatever else of it is missing."""
    cache.invalidate(crew.store, damage.key)
    for source, split in zip(sources, splits, strict=True):
        if source and split and _decoded(source, crew).checksum != split.dataset.checksum:
            crew.clear(source.cache_folder, cache.FILE_KEY)  # its name stands for the data as it was
            raise ShardwiseError(
                f"{source.key} has changed since this run began, so its cache cannot be rebuilt. "
                "Put the files back, and run the same command again."
            )


def _read(sources: Sources, crew: Crew) -> Dataset:
    dataset = _decoded(sources, crew)
    if dataset.skipped_rows:
        crew.say(f"Warning: left out {counted(dataset.skipped_rows, 'bad row')}. The first: {dataset.first_skipped}.")
        append_event(crew.store, "skipped", data=sources.key, rows=dataset.skipped_rows, first=dataset.first_skipped)
    for warning in dataset.warnings:
        crew.say(warning)
    return dataset


def _decoded(sources: Sources, crew: Crew) -> Dataset:
    done = cached_stripes(crew.store, sources)
    sizes = [sum(span.bytes for span in stripe) for stripe in sources.stripes]
    left = [
        (sources.cache_folder, n, stripe, sources.layout) for n, stripe in enumerate(sources.stripes) if n not in done
    ]

    def doing() -> str:
        return f"Reading {sources.key}: {show_bytes(sum(sizes[n] for n in done))} of {show_bytes(sum(sizes))}"

    for stripe in crew.run(write_stripe, left, doing):
        done[stripe.number] = stripe
    dataset = dataset_of(sources, done)
    if left:
        crew.say(f"{doing()}, {counted(dataset.rows, 'row')}.")
    return dataset


def _in_run_folder(run_dir: str, witness_key: str, function: Callable[..., Any], *arguments: Any) -> Any:
    store = open_store(run_dir)
    check_visible(store, witness_key)
    try:
        return retry_transient(lambda: function(store, *arguments))
    except OSError as error:
        raise ShardwiseError(f"The data could not be prepared in {run_dir}: {error}. Try again.") from None
