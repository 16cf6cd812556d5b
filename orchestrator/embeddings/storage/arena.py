"""Host memory for rows, in which every row of the model has a fixed address.

The arena reserves address space for all tables whole, and only the ranges that a worker holds are backed
by pages. So rows that stay through a resize are not even copied, rows that arrive land in place, and
rows that leave give their pages back at once.

A table may lie on disk instead. Its addresses are then borrowed by rows on their way in or out, and by its cache.
"""

import mmap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from orchestrator.embeddings.storage.disk import Disk, Side
from planner.plan import Rows
from planner.specs import Part, TableSpec

#: Beside the stored parts, every row has its marks: see `marks`.
DIRTY_BITS = Part("marks", 1, 1, "uint8")
_CHUNK_BYTES = 2**20
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13


class Arena:
    """One mapping for each kind of part. fbgemm's Adagrad finds a weight's state at the weight's own index,
    so a table starts at the same element in all of them.
    """

    def __init__(self, tables: Sequence[TableSpec], disk_dir: str | None = None) -> None:
        self.on_disk: set[str] = set()
        self._disk_dir = disk_dir
        self.tables = {table.name: table for table in tables}
        self._starts: dict[str, int] = {}
        elements = 0
        for table in tables:
            self._starts[table.name] = elements
            elements += -(-table.rows * table.padded_dim // mmap.PAGESIZE) * mmap.PAGESIZE
        kinds = {(part.name, part.dtype) for table in tables for part in (*table.parts, DIRTY_BITS)}
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        self._maps = {kind: mmap.mmap(-1, elements * np.dtype(kind[1]).itemsize, flags) for kind in kinds}

    @cached_property
    def disk(self) -> Disk:
        return Disk([table for table in self.tables.values() if table.storage != "memory"], self._disk_dir)

    def empty_like(self) -> "Arena":
        other = Arena(list(self.tables.values()), self._disk_dir)
        other.on_disk = set(self.on_disk)
        return other

    def flat(self, part: Part) -> np.ndarray:
        """This part of all tables, as fbgemm wants its storage."""
        return np.frombuffer(self._maps[part.name, part.dtype], part.dtype)

    def span(self, rows: Rows, part: Part) -> slice:
        """Where some rows lie in `flat`."""
        start = self._starts[rows.table]
        return slice(start + rows.start * part.padded_width, start + rows.stop * part.padded_width)

    def padded(self, rows: Rows) -> dict[str, np.ndarray]:
        """Contiguous, writable views of each part and of the marks. Padding columns are zero, and stay so."""
        return {
            part.name: self.flat(part)[self.span(rows, part)].reshape(-1, part.padded_width)
            for part in (*self.tables[rows.table].parts, DIRTY_BITS)
        }

    def view(self, rows: Rows) -> dict[str, np.ndarray]:
        """Writable views of each part, as they are stored."""
        padded = self.padded(rows)
        return {part.name: padded[part.name][:, : part.width] for part in self.tables[rows.table].parts}

    def put(self, rows: Rows, index: np.ndarray | None, parts: Mapping[str, np.ndarray]) -> None:
        """Set some parts of all the rows of a range, or of those that `index` lists, ascending."""
        if rows.table in self.on_disk:
            self.disk.exchange(rows.table, Side.of(rows.numbers if index is None else index, parts))
            return
        target, places = self.view(rows), slice(None) if index is None else index.astype(np.intp) - rows.start
        for name, values in parts.items():
            _as_rows(target[name])[places] = _as_rows(values)

    def in_chunks(self, rows: Rows) -> Iterator[Rows]:
        return rows.chunks(max(_CHUNK_BYTES // self.tables[rows.table].row_bytes, 1))

    def page_in(self, rows: Rows) -> None:
        """Have `padded` and `view` show these rows, whatever their tier."""
        if rows.table in self.on_disk:
            self.disk.exchange(rows.table, read=Side.of(rows.numbers, self.view(rows)))

    def page_out(self, rows: Rows) -> None:
        """Keep what was written into `padded` or `view`, whatever the rows' tier."""
        if rows.table in self.on_disk:
            self.put(rows, None, self.view(rows))
            self.drop_pages(rows)

    def move_to_disk(self, tables: Iterable[str], held: Iterable[Rows]) -> None:
        moving = set(tables) - self.on_disk
        self.on_disk |= moving
        for chunk in (chunk for rows in held if rows.table in moving for chunk in self.in_chunks(rows)):
            self.page_out(chunk)

    def move_to_memory(self, tables: Iterable[str], held: Iterable[Rows]) -> None:
        moving = set(tables) & self.on_disk
        for rows in (rows for rows in held if rows.table in moving):
            self._ask_for_huge_pages(rows)
            for chunk in self.in_chunks(rows):
                self.page_in(chunk)
            self.disk.release(rows)
        self.on_disk -= moving

    def claim(self, rows: Rows) -> None:
        """Call it for rows about to be filled."""
        if rows.table not in self.on_disk:
            self._ask_for_huge_pages(rows)

    def release(self, rows: Rows) -> None:
        self.drop_pages(rows, DIRTY_BITS)
        if rows.table in self.on_disk:
            self.disk.release(rows)

    def drop_pages(self, rows: Rows, *more: Part) -> None:
        with suppress(OSError):
            self._advise(rows, mmap.MADV_NOHUGEPAGE, *more)
        self._advise(rows, mmap.MADV_DONTNEED, *more)

    def keep_only(self, held: Mapping[str, Rows]) -> None:
        for name, table in self.tables.items():
            for rows in Rows(name, 0, table.rows).without(held.get(name)):
                self.release(rows)
            if name in self.on_disk:  # the pages at the edges of chunks
                self.drop_pages(Rows(name, 0, table.rows))

    def _ask_for_huge_pages(self, rows: Rows) -> None:
        """They fill faster, and lookups miss the TLB less."""
        with suppress(OSError):  # a kernel without them
            self._advise(rows, mmap.MADV_HUGEPAGE, DIRTY_BITS)

    def _advise(self, rows: Rows, advice: int, *more: Part) -> None:
        """Only for pages that lie wholly inside the rows: the outermost may hold a neighbour's."""
        for part in (*self.tables[rows.table].parts, *more):
            span, per_page = self.span(rows, part), mmap.PAGESIZE // np.dtype(part.dtype).itemsize
            first, last = -(-span.start // per_page), span.stop // per_page
            if first < last:
                self._maps[part.name, part.dtype].madvise(advice, first * mmap.PAGESIZE, (last - first) * mmap.PAGESIZE)


def _as_rows(values: np.ndarray) -> np.ndarray:
    """Each row as one element, which numpy scatters several times as fast."""
    return values.view(f"V{values.itemsize * values.shape[1]}")[:, 0]
