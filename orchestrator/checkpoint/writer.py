"""Cut rows into files, and write them with their checksums."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from orchestrator.checkpoint import tensorfile
from orchestrator.checkpoint.manifest import FOLDER, LISTING_NAME, File, Layer, Listing
from orchestrator.store import Store
from planner.plan import Rows

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Piece:
    """All the rows of a range, or those of them that `index` lists, ascending."""

    rows: Rows
    index: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows if self.index is None else self.index)

    def split(self, count: int) -> tuple["Piece", "Piece"]:
        table, start, stop = self.rows.table, self.rows.start, self.rows.stop
        cut = stop if count >= len(self) else start + count if self.index is None else int(self.index[count])
        first, rest = (None, None) if self.index is None else (self.index[:count], self.index[count:])
        return Piece(Rows(table, start, cut), first), Piece(Rows(table, cut, stop), rest)


def bundled(pieces: Iterable[Piece], row_bytes: Mapping[str, int], chunk_bytes: int) -> Iterator[list[Piece]]:
    """Groups of about `chunk_bytes`, each for one file."""
    bundle: list[Piece] = []
    room_bytes = chunk_bytes
    for rest in pieces:
        while rest:
            piece, rest = rest.split(-(-room_bytes // row_bytes[rest.rows.table]))
            bundle.append(piece)
            room_bytes -= len(piece) * row_bytes[piece.rows.table]
            if room_bytes <= 0:
                yield bundle
                bundle, room_bytes = [], chunk_bytes
    if bundle:
        yield bundle


def gather(bundle: Iterable[Piece], copy: Callable[[Rows, np.ndarray | None], Arrays]) -> Arrays:
    """A bundle's tensors, under the names that they have in its file."""
    arrays: Arrays = {}
    for piece in bundle:
        parts = copy(piece.rows, piece.index) | ({} if piece.index is None else {"rows": piece.index})
        arrays |= {f"{piece.rows.table}.{part}": values for part, values in parts.items()}
    return arrays


def new_folder(step: int) -> str:
    """A name that no earlier attempt at this step, whose workers may still be writing, can have."""
    return f"{FOLDER}/{step:010}-{uuid.uuid4().hex[:8]}"


def write_file(store: Store, key: str, chunks: Sequence[bytes | memoryview], ranges: Iterable[Rows] = ()) -> File:
    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(chunk)
    store.put(key, chunks)
    size_bytes = sum(memoryview(chunk).nbytes for chunk in chunks)
    return File(key=key, bytes=size_bytes, checksum=digest.hexdigest(), ranges=tuple(ranges))


def write_layer(store: Store, folder: str, files: Sequence[File]) -> Layer:
    listing = write_file(store, f"{folder}/{LISTING_NAME}", [Listing(files=tuple(files)).model_dump_json().encode()])
    return Layer(listing=listing, bytes=listing.bytes + sum(file.bytes for file in files))


def write_rows(store: Store, key: str, table: str, index: np.ndarray, parts: Mapping[str, np.ndarray]) -> File:
    """A file with some parts of some ascending rows of one table."""
    arrays = {f"{table}.{name}": values for name, values in {**parts, "rows": index.astype(np.int32)}.items()}
    return write_file(store, key, tensorfile.encode(arrays), [Rows(table, int(index[0]), int(index[-1]) + 1)])
