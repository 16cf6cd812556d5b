"""Count the ids of exact tables, in tasks that can run anywhere: by stripe of the data, then by range of the hash."""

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
from orchestrator.data.vocabulary import ORDER, SHARED_ROW, Vocabulary, as_file, mapped, write_extended
from orchestrator.store import Store

FOLDER = f"{CACHE_FOLDER}/census"
_COUNTS = pa.schema({"hash": pa.uint64(), "id": pa.large_binary(), "count": pa.int64()})
_SUMMED_EVERY = 2**21


@dataclass(frozen=True)
class Counted:
    """A file with a batch of counts for each exact table, in the order of the hash."""

    key: str
    samples: int
    entries: tuple[int, ...]


class _Tally:
    def __init__(self) -> None:
        self._parts, self._unsummed = [_COUNTS.empty_table()], 0

    def add(self, text: pa.Array, weight: int = 1) -> None:
        ids, counts = pc.value_counts(text).flatten()
        self._parts.append(pa.table([hashes_of(ids), ids, pc.multiply(counts, weight)], _COUNTS))
        self._unsummed += len(ids)
        if self._unsummed > max(_SUMMED_EVERY, len(self._parts[0])):
            self._parts, self._unsummed = [_summed(self._parts)], 0

    def total(self) -> pa.Table:
        return _summed(self._parts).sort_by(ORDER)


class _Listener:
    """Stands in for a vocabulary, and keeps the ids of the last try at a piece."""

    def __call__(self, text: pa.Array) -> np.ndarray:
        self.text = text
        return np.zeros(len(text), np.uint32)


def stripe_key(number: int, most_samples: int | None) -> str:
    return f"{FOLDER}/stripe-{number}-{most_samples or 'all'}.arrow"


def count_stripe(store: Store, number: int, spans: Sequence[Span], layout: Layout, most_samples: int | None) -> Counted:
    """Counts the ids that training will see: none of bad rows, nor those beyond a column's `max_length`."""
    listeners = {column.name: _Listener() for column in layout.id_columns if column.ids == "exact"}
    listening = tuple(replace(column, vocabulary=listeners.get(column.name)) for column in layout.id_columns)
    tallies, skipped, samples = {table: _Tally() for table in layout.exact_tables}, Skipped(layout.skip_bad_rows), 0
    for piece in read_pieces(spans, layout.columns):
        floats, bags = decode(piece, replace(layout, id_columns=listening), skipped)
        taken = floats.shape[1] if most_samples is None else min(floats.shape[1], most_samples - samples)
        for column, own in zip(layout.id_columns, bags, strict=True):
            if column.name in listeners and own.offsets[taken]:
                tallies[column.table].add(listeners[column.name].text[: own.offsets[taken]])
        samples += taken
    return _write(store, stripe_key(number, most_samples), samples, list(tallies.values()))


def count_listed(store: Store, tables: int, number: int, ids: Iterable[pa.Array], weight: int) -> Counted:
    """Counts ids that are to have rows although the data may lack them."""
    tallies = [_Tally() for _ in range(tables)]
    for text in ids:
        tallies[number].add(text, weight)
    return _write(store, f"{FOLDER}/listed-{number}.arrow", 0, tallies)


def merge(
    store: Store, keys: Sequence[str], number: int, part: int, parts: int, min_count: int, old: Vocabulary | None
) -> tuple[int, str]:
    """Of one table and one range of the hash: the new ids that are frequent enough."""
    edges, slices = np.array([2**64 // parts * n for n in range(parts)], np.uint64), []
    for key in keys:
        counts = mapped(store.local_path(key)).get_batch(number)
        bounds = [*counts["hash"].to_numpy().searchsorted(edges), len(counts)]
        slices.append(pa.table(counts[bounds[part] : bounds[part + 1]]))
    found = _summed(slices)
    found = found.filter(pc.greater_equal(found["count"], min_count))
    if old is not None:
        found = found.filter(old(found["id"].combine_chunks()) == SHARED_ROW)
    store.put(key := f"{FOLDER}/merged-{number}-{part}.arrow", [as_file(_COUNTS, [found])], durable=False)
    return number, key


def conclude(
    store: Store, keys: Sequence[str], number: int, most_ids: int, old: Vocabulary | None
) -> tuple[int, tuple[str, int, str], int]:
    """Write one table's vocabulary. Returns its file, and how many ids found no room: the rarest."""
    found = pa.concat_tables(mapped(store.local_path(key)).read_all() for key in keys)
    room = max(most_ids - (0 if old is None else len(old)), 0)
    kept = found.sort_by([("count", "descending"), *ORDER])[:room] if len(found) > room else found
    return number, write_extended(store, old, kept["id"].combine_chunks()), len(found) - len(kept)


def _summed(parts: Sequence[pa.Table]) -> pa.Table:
    sums = pa.concat_tables(parts).group_by(["hash", "id"], use_threads=False).aggregate([("count", "sum")])
    return pa.table([sums["hash"], sums["id"], sums["count_sum"]], _COUNTS)


def _write(store: Store, key: str, samples: int, tallies: Sequence[_Tally]) -> Counted:
    totals = [tally.total() for tally in tallies]
    store.put(key, [as_file(_COUNTS, totals)], durable=False)
    return Counted(key, samples, tuple(map(len, totals)))
