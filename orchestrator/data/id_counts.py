"""Builds the vocabularies of exact tables by counting their ids, as a map-reduce through files in the run folder.

`count_stripe` counts one stripe of the data. `merge` adds up the stripes' counts for one table and one range of the
ids' hashes. `write_vocabulary` writes a table's vocabulary from the merged counts. Each is a task that can run on any
node, and `prepare/vocabularies.py` schedules them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.columns import hashes_of
from orchestrator.data.decode import Skipped, decode
from orchestrator.data.layout import Layout
from orchestrator.data.pieces import read_pieces
from orchestrator.data.sources import CACHE_FOLDER, Span
from orchestrator.data.vocabulary import ORDER, SHARED_ROW, Vocabulary, as_arrow_file, open_mapped, write_extended
from orchestrator.store import Store

FOLDER = f"{CACHE_FOLDER}/census"
_COUNTS = pa.schema({"hash": pa.uint64(), "id": pa.large_binary(), "count": pa.int64()})
#: A counter adds up its partial counts once they have more entries than this, and more than its running total.
_SUMMED_EVERY = 2**21


@dataclass(frozen=True)
class Counted:
    """Describes a file of counts. It has one batch for each exact table, sorted by hash."""

    key: str
    #: The number of samples that were counted.
    samples: int
    #: The number of distinct ids, for each table.
    entries: tuple[int, ...]


class _IdCounter:
    """Counts how often each id of one table occurs."""

    def __init__(self) -> None:
        #: The running total, followed by the counts that have not been added to it yet.
        self._parts = [_COUNTS.empty_table()]
        self._unsummed_entries = 0

    def add(self, text: pa.Array, weight: int = 1) -> None:
        ids, counts = pc.value_counts(text).flatten()
        self._parts.append(pa.table([hashes_of(ids), ids, pc.multiply(counts, weight)], _COUNTS))
        self._unsummed_entries += len(ids)
        if self._unsummed_entries > max(_SUMMED_EVERY, len(self._parts[0])):
            self._parts = [_summed(self._parts)]
            self._unsummed_entries = 0

    def total(self) -> pa.Table:
        return _summed(self._parts).sort_by(ORDER)


class _IdRecorder:
    """Takes the place of a vocabulary in `decode`, to capture the ids that would be looked up.

    `decode` starts a piece again after it drops bad rows, so only the ids of the last call are kept.
    """

    def __call__(self, text: pa.Array) -> np.ndarray:
        self.text = text
        return np.zeros(len(text), np.uint32)


def stripe_key(number: int, most_samples: int | None) -> str:
    """Returns the key of the file that `count_stripe` writes for these arguments."""
    return f"{FOLDER}/stripe-{number}-{most_samples or 'all'}.arrow"


def count_stripe(store: Store, number: int, spans: Sequence[Span], layout: Layout, most_samples: int | None) -> Counted:
    """Counts the ids in the first `most_samples` samples of a stripe, or in all of them.

    Only the ids that training will see are counted: not those of bad rows, nor those beyond a column's `max_length`.
    """
    recorders = {column.name: _IdRecorder() for column in layout.id_columns if column.ids == "exact"}
    recording_columns = tuple(replace(column, vocabulary=recorders.get(column.name)) for column in layout.id_columns)
    recording_layout = replace(layout, id_columns=recording_columns)
    counters = {table: _IdCounter() for table in layout.exact_tables}
    skipped = Skipped(layout.skip_bad_rows)
    samples = 0
    for piece in read_pieces(spans, layout.columns):
        floats, bags = decode(piece, recording_layout, skipped)
        taken = floats.shape[1]
        if most_samples is not None:
            taken = min(taken, most_samples - samples)
        for column, column_bags in zip(layout.id_columns, bags, strict=True):
            id_count = column_bags.offsets[taken]
            if column.name in recorders and id_count:
                counters[column.table].add(recorders[column.name].text[:id_count])
        samples += taken
    return _write(store, stripe_key(number, most_samples), samples, list(counters.values()))


def count_listed(store: Store, tables: int, number: int, ids: Iterable[pa.Array], weight: int) -> Counted:
    """Counts ids that must get rows even if the data lacks them, such as those of a table's `init`.

    Each counts `weight` times for exact table `number`, of `tables` in all.
    """
    counters = [_IdCounter() for _ in range(tables)]
    for text in ids:
        counters[number].add(text, weight)
    return _write(store, f"{FOLDER}/listed-{number}.arrow", 0, counters)


def merge(
    store: Store, keys: Sequence[str], number: int, part: int, parts: int, min_count: int, old: Vocabulary | None
) -> tuple[int, str]:
    """Adds up the counts of exact table `number` from the files `keys`, for one of `parts` ranges of the hash.

    It writes the ids that occur at least `min_count` times and are not in `old`. Returns `number` and that file's key.
    """
    range_starts = np.array([2**64 // parts * index for index in range(parts)], np.uint64)
    slices = []
    for key in keys:
        counts = open_mapped(store.local_path(key)).get_batch(number)
        bounds = [*counts["hash"].to_numpy().searchsorted(range_starts), len(counts)]
        slices.append(pa.table(counts[bounds[part] : bounds[part + 1]]))
    found = _summed(slices)
    found = found.filter(pc.greater_equal(found["count"], min_count))
    if old is not None:
        found = found.filter(old(found["id"].combine_chunks()) == SHARED_ROW)
    merged_key = f"{FOLDER}/merged-{number}-{part}.arrow"
    store.put(merged_key, [as_arrow_file(_COUNTS, [found])], durable=False)
    return number, merged_key


def write_vocabulary(
    store: Store, keys: Sequence[str], number: int, most_ids: int, old: Vocabulary | None
) -> tuple[int, tuple[str, int, str], int]:
    """Writes one table's vocabulary from the files of `merge`. Beyond `most_ids`, the rarest new ids are dropped.

    Returns `number`, the file as `write_extended` describes it, and how many ids were dropped.
    """
    found = pa.concat_tables(open_mapped(store.local_path(key)).read_all() for key in keys)
    old_ids = 0 if old is None else len(old)
    room = max(most_ids - old_ids, 0)
    kept = found
    if len(found) > room:
        kept = found.sort_by([("count", "descending"), *ORDER])[:room]
    file = write_extended(store, old, kept["id"].combine_chunks())
    return number, file, len(found) - len(kept)


def _summed(parts: Sequence[pa.Table]) -> pa.Table:
    sums = pa.concat_tables(parts).group_by(["hash", "id"], use_threads=False).aggregate([("count", "sum")])
    return pa.table([sums["hash"], sums["id"], sums["count_sum"]], _COUNTS)


def _write(store: Store, key: str, samples: int, counters: Sequence[_IdCounter]) -> Counted:
    totals = [counter.total() for counter in counters]
    store.put(key, [as_arrow_file(_COUNTS, totals)], durable=False)
    return Counted(key, samples, tuple(map(len, totals)))
