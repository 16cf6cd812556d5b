"""Host memory for embedding rows, in which every row of the model has a fixed address.

The arena reserves virtual address space for every row of every table, but only the ranges that this worker holds are
backed by physical pages. So in a resize, rows that stay are not copied, rows that arrive are written straight to their
final address, and rows that leave free their pages at once.

A table may be stored on disk instead. Its addresses then serve as a staging area for rows that are read from or written
to the disk, and as the memory of its `RowCache`.

A row consists of *parts*: its weights, and each tensor of its optimizer state.
"""

import mmap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from orchestrator.embeddings.storage.disk import Disk, RowBuffers
from planner.plan import Rows
from planner.specs import Part, TableSpec

#: Every row also has one byte that records whether it has changed. `tracking/dirty_bits.py` defines the bits.
DIRTY_BITS = Part("marks", 1, 1, "uint8")
_CHUNK_BYTES = 2**20
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python has this constant from 3.13 on


class Arena:
    """Holds all tables in one anonymous memory mapping for each kind of part (a name and a dtype).

    A table starts at the same element in every mapping, because fbgemm's Adagrad looks for a weight's state at the
    index of the weight itself.
    """

    def __init__(self, tables: Sequence[TableSpec], disk_dir: str | None = None) -> None:
        #: The names of the tables whose rows are on disk at present.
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
        self._maps = {(name, dtype): mmap.mmap(-1, elements * np.dtype(dtype).itemsize, flags) for name, dtype in kinds}

    @cached_property
    def disk(self) -> Disk:
        return Disk([table for table in self.tables.values() if table.storage != "memory"], self._disk_dir)

    def empty_like(self) -> "Arena":
        """Return a new arena with no rows, for the same tables and with the same ones on disk."""
        other = Arena(list(self.tables.values()), self._disk_dir)
        other.on_disk = set(self.on_disk)
        return other

    def flat(self, part: Part) -> np.ndarray:
        """Return one part of all tables as a single flat array, which is how fbgemm takes its storage."""
        return np.frombuffer(self._maps[part.name, part.dtype], part.dtype)

    def span(self, rows: Rows, part: Part) -> slice:
        """Return the slice of `flat(part)` that holds these rows."""
        start = self._starts[rows.table]
        return slice(start + rows.start * part.padded_width, start + rows.stop * part.padded_width)

    def padded(self, rows: Rows) -> dict[str, np.ndarray]:
        """Return contiguous, writable views of each part and of the dirty bits. Padding columns are always zero."""
        return {
            part.name: self.flat(part)[self.span(rows, part)].reshape(-1, part.padded_width)
            for part in (*self.tables[rows.table].parts, DIRTY_BITS)
        }

    def view(self, rows: Rows) -> dict[str, np.ndarray]:
        """Return writable views of each part without the padding columns, which is how checkpoints store them."""
        padded = self.padded(rows)
        return {part.name: padded[part.name][:, : part.width] for part in self.tables[rows.table].parts}

    def put(self, rows: Rows, index: np.ndarray | None, parts: Mapping[str, np.ndarray]) -> None:
        """Write `parts`, which may be only some of a row's parts, to memory or to disk.

        `index` lists the row numbers to write, in ascending order. None stands for all rows of the range.
        """
        if rows.table in self.on_disk:
            self.disk.exchange(rows.table, RowBuffers.of(rows.numbers if index is None else index, parts))
            return
        target = self.view(rows)
        places = slice(None) if index is None else index.astype(np.intp) - rows.start
        for name, values in parts.items():
            _as_rows(target[name])[places] = _as_rows(values)

    def in_chunks(self, rows: Rows) -> Iterator[Rows]:
        return rows.chunks(max(_CHUNK_BYTES // self.tables[rows.table].row_bytes, 1))

    def page_in(self, rows: Rows) -> None:
        """Make these rows readable through `padded` and `view`, by reading them in if their table is on disk."""
        if rows.table in self.on_disk:
            self.disk.exchange(rows.table, read=RowBuffers.of(rows.numbers, self.view(rows)))

    def page_out(self, rows: Rows) -> None:
        """If the table is on disk, write out what was put into `padded` or `view`, and free that memory."""
        if rows.table in self.on_disk:
            self.put(rows, None, self.view(rows))
            self.drop_pages(rows)

    def move_to_disk(self, tables: Iterable[str], held: Iterable[Rows]) -> None:
        moving = set(tables) - self.on_disk
        self.on_disk |= moving
        for rows in held:
            if rows.table in moving:
                for chunk in self.in_chunks(rows):
                    self.page_out(chunk)

    def move_to_memory(self, tables: Iterable[str], held: Iterable[Rows]) -> None:
        moving = set(tables) & self.on_disk
        for rows in held:
            if rows.table not in moving:
                continue
            self._ask_for_huge_pages(rows)
            for chunk in self.in_chunks(rows):
                self.page_in(chunk)
            self.disk.release(rows)
        self.on_disk -= moving

    def claim(self, rows: Rows) -> None:
        """Prepare the memory of rows that are about to be filled."""
        if rows.table not in self.on_disk:
            self._ask_for_huge_pages(rows)

    def release(self, rows: Rows) -> None:
        """Free the memory and the disk space of rows that this worker no longer holds."""
        self.drop_pages(rows, DIRTY_BITS)
        if rows.table in self.on_disk:
            self.disk.release(rows)

    def drop_pages(self, rows: Rows, *more: Part) -> None:
        """Free the memory of these rows, for the table's own parts and those in `more`."""
        with suppress(OSError):
            self._advise(rows, mmap.MADV_NOHUGEPAGE, *more)
        self._advise(rows, mmap.MADV_DONTNEED, *more)

    def keep_only(self, held: Mapping[str, Rows]) -> None:
        """Release all rows outside the `held` range of each table."""
        for name, table in self.tables.items():
            for rows in Rows(name, 0, table.rows).without(held.get(name)):
                self.release(rows)
            if name in self.on_disk:  # paging out chunk by chunk leaves the pages that two chunks share
                self.drop_pages(Rows(name, 0, table.rows))

    def _ask_for_huge_pages(self, rows: Rows) -> None:
        """Huge pages are faster to fill, and lookups in them miss the TLB less often."""
        with suppress(OSError):  # the kernel has no transparent huge pages
            self._advise(rows, mmap.MADV_HUGEPAGE, DIRTY_BITS)

    def _advise(self, rows: Rows, advice: int, *more: Part) -> None:
        """Call `madvise` on the pages that lie wholly inside the rows. A page at either end may hold other rows too."""
        for part in (*self.tables[rows.table].parts, *more):
            span = self.span(rows, part)
            per_page = mmap.PAGESIZE // np.dtype(part.dtype).itemsize
            first = -(-span.start // per_page)
            last = span.stop // per_page
            if first < last:
                self._maps[part.name, part.dtype].madvise(advice, first * mmap.PAGESIZE, (last - first) * mmap.PAGESIZE)


def _as_rows(values: np.ndarray) -> np.ndarray:
    """View each row as one opaque element, because numpy scatters those several times as fast as rows."""
    return values.view(f"V{values.itemsize * values.shape[1]}")[:, 0]
