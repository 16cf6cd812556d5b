"""The cache of records in the run folder: each part of the data is decoded once, by one worker, for all.

A segment file holds its records, then their index, which has a checksum for each: see `records`. A stripe's
receipt is written after its segments, so that an interrupted stripe is simply done again.
"""

import itertools
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

import numpy as np
import xxhash

from orchestrator.data import records
from orchestrator.data.columns import Bags
from orchestrator.data.dataset import Dataset
from orchestrator.data.decode import Skipped, decode
from orchestrator.data.layout import Layout
from orchestrator.data.pieces import read_pieces
from orchestrator.data.sources import CACHE_FOLDER, Sources, Span
from orchestrator.errors import ShardwiseError
from orchestrator.store import Store
from orchestrator.store.folder import PARTIAL_SUFFIX
from orchestrator.store.retry import retry_transient

#: A segment ends with the piece that takes it past this many words.
SEGMENT_WORDS = 2**25
#: The names of segments and receipts.
FILE_KEY = rf"{CACHE_FOLDER}/v\d+-[0-9a-f]{{16}}/\d+(?:-\d+\.records|\.json)"


class CacheDamagedError(ShardwiseError):
    """A segment is missing, or is not what was written. The driver mends that by decoding its stripe again."""

    def __init__(self, location: str, key: str, problem: str) -> None:
        super().__init__(location, key, problem)
        self.key = key

    def __str__(self) -> str:
        return "The cache file {}/{} {}. It is rebuilt from the data.".format(*self.args)


@dataclass(frozen=True)
class Receipt:
    number: int
    #: Each segment's key, rows and bytes.
    segments: list[tuple[str, int, int]]
    skipped_rows: int
    first_skipped: str
    #: Of the checksums of all its records.
    checksum: str
    #: The first warning about each column.
    warnings: dict[str, str]


def write_stripe(store: Store, folder: str, number: int, spans: Sequence[Span], layout: Layout) -> Receipt:
    skipped, segments = Skipped(layout.skip_bad_rows), list[tuple[str, int, int]]()
    packed = (_packed(*decode(piece, layout, skipped)) for piece in read_pieces(spans, layout.columns))
    filled = ((words, ends) for words, ends in packed if len(ends))

    digest = xxhash.xxh3_64()

    def chunks(key: str, first: tuple[np.ndarray, np.ndarray]) -> Iterator[memoryview]:
        index = [np.zeros(1, np.uint64)]
        word_count = row_count = 0
        for words, ends in itertools.chain([first], filled):
            index.append(records.index_entries(words, ends, word_count, row_count))
            word_count += len(words)
            row_count += len(ends)
            yield words.data
            if word_count >= SEGMENT_WORDS:
                break
        entries = np.concatenate(index)
        digest.update(entries.data)
        yield entries.data
        segments.append((key, row_count, 4 * word_count + entries.nbytes))

    for first in filled:
        key = f"{folder}/{number}-{len(segments)}.records"
        store.put(key, chunks(key, first))
    receipt = Receipt(number, segments, skipped.count, skipped.first, digest.hexdigest(), skipped.warnings)
    store.put(f"{folder}/{number}.json", [json.dumps(asdict(receipt)).encode()])
    return receipt


def _packed(floats: np.ndarray, bags: list[Bags]) -> tuple[np.ndarray, np.ndarray]:
    bags = bags + [Bags(bag.offsets, bag.weights.view(np.uint32)) for bag in bags if bag.weights is not None]
    bases = np.cumsum([0, *(len(bag.rows) for bag in bags[:-1])])
    offsets = np.stack([bag.offsets for bag in bags])
    offsets += bases[:, None]
    return records.pack(floats.view(np.uint32), offsets, np.concatenate([bag.rows for bag in bags]))


def cached_stripes(store: Store, sources: Sources) -> dict[int, Receipt]:
    """The stripes whose files are all there."""
    sizes, found = store.list(sources.cache_folder), {}
    for key in (key for key in sizes if key.endswith(".json")):
        with suppress(ValueError, TypeError, FileNotFoundError):
            receipt = Receipt(**json.loads(store.get(key)))
            if all(sizes.get(segment) == size_bytes for segment, _, size_bytes in receipt.segments):
                found[receipt.number] = receipt
    return found


def invalidate(store: Store, segment_key: str) -> None:
    """Delete the receipt of a segment's stripe, so that the stripe is decoded again."""
    store.delete(f"{segment_key.rpartition('-')[0]}.json")


def delete_others(store: Store, folders: Collection[str]) -> None:
    """Delete the caches of other data or other jobs, and what interrupted stripes have left in `folders`."""
    for key in store.list(CACHE_FOLDER):
        if match := re.fullmatch(f"{FILE_KEY}({PARTIAL_SUFFIX})?", key):
            is_partial = match[1] is not None
            if is_partial or key.rpartition("/")[0] not in folders:
                store.delete(key)


def dataset_of(sources: Sources, receipts: Mapping[int, Receipt]) -> Dataset:
    skipped, segments, at = Skipped(sources.layout.skip_bad_rows), [], 0
    for _, receipt in sorted(receipts.items()):
        skipped.add(receipt.skipped_rows, receipt.first_skipped.strip)
        for key, rows, _ in receipt.segments:
            segments.append((key, range(at, at := at + rows)))
    fingerprint = xxhash.xxh3_64_hexdigest("".join(file.fingerprint for file in sources.files).encode())
    checksum = xxhash.xxh3_64_hexdigest("".join(receipts[number].checksum for number in sorted(receipts)).encode())
    warnings = {column: line for number in sorted(receipts) for column, line in receipts[number].warnings.items()}
    return Dataset(
        sources.layout, tuple(segments), skipped.count, skipped.first, fingerprint, checksum, tuple(warnings.values())
    )


class CacheReader:
    def __init__(self, store: Store, dataset: Dataset) -> None:
        self._store = store
        self._segments = dataset.segments
        self._stops = np.array([rows.stop for _, rows in self._segments])

    def fetch(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The records of some global rows, and where each row's record starts in them."""
        order = np.argsort(rows)
        ascending = rows[order]
        cuts = np.concatenate([[0], np.searchsorted(ascending, self._stops)])
        blocks, starts, total = [], np.empty(len(rows), np.int64), 0
        for number in np.flatnonzero(np.diff(cuts)):
            own = slice(cuts[number], cuts[number + 1])
            words, local_starts = self._fetch_from(*self._segments[number], ascending[own])
            starts[order[own]] = local_starts + total
            blocks.append(words)
            total += len(words)
        return blocks[0] if len(blocks) == 1 else np.concatenate([np.empty(0, np.uint32), *blocks]), starts

    def _fetch_from(self, key: str, segment: range, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        try:
            with retry_transient(lambda: self._store.local_path(key).open("rb", buffering=0)) as file:
                index_bytes = os.fstat(file.fileno()).st_size - 8 * (len(segment) + 1)
                return records.fetch(file.fileno(), index_bytes, rows - segment.start)
        except FileNotFoundError:
            raise CacheDamagedError(self._store.location, key, "is missing") from None
        except ValueError as error:
            raise CacheDamagedError(self._store.location, key, f"is damaged: {error}") from None
