"""Divide rows among files, and write those with their checksums."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from orchestrator.checkpoint import tensorfile
from orchestrator.checkpoint.column_blocks import of_block
from orchestrator.checkpoint.manifest import LISTING_NAME, Layer, Listing
from orchestrator.checkpoint.records import FOLDER, LEAST_UNCACHED_BYTES, File
from orchestrator.store import Store
from planner.plan import Rows
from planner.specs import TableSpec

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Piece:
    """Rows to save: a whole range, or only the rows of it that `index` lists in ascending order."""

    rows: Rows
    index: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows if self.index is None else self.index)

    def split(self, count: int) -> tuple["Piece", "Piece"]:
        """Return the first `count` rows and the rest, which may be empty."""
        if count >= len(self):
            cut = self.rows.stop
        elif self.index is None:
            cut = self.rows.start + count
        else:
            cut = int(self.index[count])
        first = Rows(self.rows.table, self.rows.start, cut)
        rest = Rows(self.rows.table, cut, self.rows.stop)
        if self.index is None:
            return Piece(first), Piece(rest)
        return Piece(first, self.index[:count]), Piece(rest, self.index[count:])


def bundled(pieces: Iterable[Piece], row_bytes: Mapping[str, int], chunk_bytes: int) -> Iterator[list[Piece]]:
    """Split and group `pieces` into bundles of about `chunk_bytes`. Each bundle becomes one file."""
    bundle: list[Piece] = []
    room_bytes = chunk_bytes
    for rest in pieces:
        while rest:
            room_rows = -(-room_bytes // row_bytes[rest.rows.table])  # rounded up
            piece, rest = rest.split(room_rows)
            bundle.append(piece)
            room_bytes -= len(piece) * row_bytes[piece.rows.table]
            if room_bytes <= 0:
                yield bundle
                bundle = []
                room_bytes = chunk_bytes
    if bundle:
        yield bundle


def gather(bundle: Iterable[Piece], copy: Callable[[Rows, np.ndarray | None], Arrays]) -> Arrays:
    """Fetch a bundle's rows through `copy`, and return the tensors under the names that they have in its file."""
    arrays: Arrays = {}
    for piece in bundle:
        parts = copy(piece.rows, piece.index)
        if piece.index is not None:
            parts = parts | {"rows": piece.index}
        arrays |= {f"{piece.rows.table}.{part}": values for part, values in parts.items()}
    return arrays


def new_folder(step: int) -> str:
    """Name a save's folder. The name is random, since workers of an earlier try at this step may still be writing."""
    return f"{FOLDER}/{step:010}-{uuid.uuid4().hex[:8]}"


def write_file(store: Store, key: str, chunks: Sequence[bytes | memoryview], ranges: Iterable[Rows] = ()) -> File:
    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(chunk)
    size_bytes = sum(memoryview(chunk).nbytes for chunk in chunks)
    store.put(key, chunks, cached=size_bytes < LEAST_UNCACHED_BYTES)
    return File(key=key, bytes=size_bytes, checksum=digest.hexdigest(), ranges=tuple(ranges))


def write_layer(store: Store, folder: str, files: Sequence[File]) -> Layer:
    """Finish a save's folder by writing the listing of its rows files."""
    content = Listing(files=tuple(files)).model_dump_json().encode()
    listing = write_file(store, f"{folder}/{LISTING_NAME}", [content])
    return Layer(listing=listing, bytes=listing.bytes + sum(file.bytes for file in files))


def write_rows(store: Store, key: str, table: TableSpec, index: np.ndarray, parts: Mapping[str, np.ndarray]) -> File:
    """Write one file with the given `parts` of the rows of `table` that `index` lists in ascending order."""
    arrays: Arrays = {}
    for block in table.blocks:
        arrays |= {f"{block.name}.{name}": np.ascontiguousarray(one) for name, one in of_block(block, parts).items()}
        arrays[f"{block.name}.rows"] = index.astype(np.int32)
    ranges = [Rows(block.name, int(index[0]), int(index[-1]) + 1) for block in table.blocks]
    return write_file(store, key, tensorfile.encode(arrays), ranges)
