"""The hot rows of a shard that lies on disk. The kernels see only the cache, and ids that point into it.

Rows for the coming steps are fetched a window at a time, while the window before is in use. That is only a
matter of speed: a lookup fetches whatever it lacks. All traffic with the disk runs on one thread, so that a row is
never read while it is on its way out.
"""

import functools
import math
import mmap
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numba
import numpy as np

from orchestrator.embeddings.storage.arena import Arena
from orchestrator.embeddings.storage.disk import Side
from planner.plan import Rows
from planner.tiers import WINDOW_SHARE

#: The ledger has for each slot: its row, the last lookup that used it, the last window that wants it, its state.
_ROW, _USED, _WANTED, _STATE = range(4)
#: A state holds how many sweeps of the clock the slot will yet survive, and whether it differs from the disk.
_HEAT, _DIRTY = 3, 4
#: In place of a slot's number.
_ABSENT, _LISTED = -1, -2
Result = TypeVar("Result")


@functools.cache
def _disk_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "disk")


class RowCache:
    """Rows are numbered within the shard. Slot n lies where the arena would keep the shard's row n."""

    def __init__(self, arena: Arena, held: Rows, share: float, lead_steps: int) -> None:
        self._arena, self._held, self._parts = arena, held, arena.view(held)
        self._slots, self._longest_window = min(math.ceil(share * len(held)), len(held)), max(lead_steps // 2, 1)
        self._slot_of = np.full(len(held), _ABSENT, np.int32)
        # Mapped, so that only the slots in use have pages, and the cache can grow in place.
        self.slot_records = np.frombuffer(mmap.mmap(-1, 16 * len(held), mmap.MAP_PRIVATE), np.int32).reshape(-1, 4)
        self.slot_records[: self._slots, _ROW] = _ABSENT
        #: Held while the two threads might disagree on which row is where.
        self._lock = threading.Lock()
        self._lookups, self._window, self._hand = 1, 1, 0
        self._coming: deque[tuple[int, np.ndarray]] = deque()
        #: Gives the step at which its window begins.
        self._fetching: Future[int] | None = None
        self._error: Exception | None = None
        self.ids_seen = self.rows_read = 0

    def expect(self, step: int, rows: np.ndarray) -> None:
        self._coming.append((step, rows))

    def look_ahead(self, step: int) -> None:
        """Once training has entered the newest window, fetch the next."""
        if self._fetching is None or (self._fetching.done() and self._fetching.result() <= step):
            self._fetching = self._submit(self._fetch_window, step) if self._coming else None

    def translate(self, ids: np.ndarray, slots: np.ndarray, changing: bool) -> None:
        """Fill `slots` with where each id's row is. Those rows stay there until the next call."""
        self._lookups, self.ids_seen = self._lookups % (2**31 - 1) + 1, self.ids_seen + len(ids)
        while True:
            with self._lock:
                if not _translate(ids, slots, self._slot_of, self.slot_records, self._lookups, _DIRTY * changing):
                    return
            self._submit(self._fetch_now, ids[slots < 0]).result()

    def slots_of(self, rows: np.ndarray) -> np.ndarray:
        """Of rows that the last lookup used."""
        return self._slot_of[rows]

    def read(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Copies of ascending rows, wherever they are. It leaves the cache as it is, and any thread may call it."""

        def read() -> dict[str, np.ndarray]:
            slots = self._slot_of[rows]
            copies = {name: values[np.maximum(slots, 0)] for name, values in self._parts.items()}
            absent = np.flatnonzero(slots < 0)
            self._arena.disk.exchange(self._held.table, read=Side(self._held.start + rows[absent], copies, absent))
            return copies

        return self._submit(read).result()

    def write(self, rows: np.ndarray, parts: dict[str, np.ndarray]) -> None:
        def write() -> None:
            self._arena.disk.exchange(self._held.table, Side.of(self._held.start + rows, parts))
            cached = self._slot_of[rows] >= 0
            for name, values in parts.items():
                self._parts[name][self._slot_of[rows[cached]]] = values[cached]

        self._submit(write).result()

    def close(self) -> None:
        """Leave every row on the disk, and give the memory back."""
        self._coming.clear()
        self._submit(lambda: self._arena.disk.exchange(self._held.table, self._dirty(np.arange(self._slots)))).result()
        self._arena.drop_pages(self._held)

    def _submit(self, work: Callable[..., Result], *arguments: Any) -> Future[Result]:
        def guarded() -> Result:
            if self._error:  # rows that were on their way out are lost, so nothing here can be trusted
                raise self._error
            try:
                return work(*arguments)
            except Exception as error:
                self._error = error
                raise

        return _disk_thread().submit(guarded)

    def _fetch_window(self, now: int) -> int:
        self._window += 1
        steps, absent, room = list[int](), [np.empty(0, np.int64)], WINDOW_SHARE * self._slots
        while len(steps) < self._longest_window and room > 0:
            try:
                step, rows = self._coming.popleft()
            except IndexError:
                break
            if step >= now:
                with self._lock:
                    found, count = _want(rows, self._slot_of, self.slot_records, self._window)
                steps, room = [*steps, step], room - count
                absent.append(found)
        self._bring_in(np.sort(np.concatenate(absent)), needed=False)
        return steps[0] if steps else now

    def _fetch_now(self, ids: np.ndarray) -> None:
        rows = np.unique(ids)
        with self._lock:  # a window may have brought some in since
            _translate(rows, slots := np.empty_like(rows), self._slot_of, self.slot_records, self._lookups, 0)
        self._bring_in(rows[slots < 0], needed=True)

    def _bring_in(self, rows: np.ndarray, needed: bool) -> None:
        """Rows that a lookup waits for may displace those of a window, or make the cache grow."""
        with self._lock:
            self._slot_of[rows] = _ABSENT
            spared = self._window + 1 if needed else self._window - 1
            slots, self._hand = _evict(
                len(rows),
                self._slot_of,
                self.slot_records[: self._slots],
                self._hand,
                self._lookups,
                spared,
                self._window,
            )
        if needed and len(slots) < len(rows):
            added = np.arange(self._slots, self._slots + len(rows) - len(slots))
            slots, self._slots = np.concatenate([slots, added]), self._slots + len(added)
        rows, leaving = rows[: len(slots)], self._dirty(slots)
        aside = {name: values[leaving.places] for name, values in self._parts.items()}
        arriving = Side(self._held.start + rows, self._parts, slots)
        self._arena.disk.exchange(self._held.table, Side.of(leaving.rows, aside), arriving)
        self.rows_read += len(rows)
        with self._lock:
            self.slot_records[slots] = 0, self._lookups * needed, self._window * (not needed), 0
            self.slot_records[slots, _ROW], self._slot_of[rows] = rows, slots

    def _dirty(self, slots: np.ndarray) -> Side:
        slots = slots[self.slot_records[slots, _STATE] & _DIRTY > 0]
        slots = slots[np.argsort(self.slot_records[slots, _ROW])]
        return Side(self._held.start + self.slot_records[slots, _ROW].astype(np.int64), self._parts, slots)


@numba.njit("i8(i8[::1], i8[::1], i4[::1], i4[:, ::1], i8, i8)", cache=True, nogil=True)
def _translate(
    ids: np.ndarray, slots: np.ndarray, slot_of: np.ndarray, slot_records: np.ndarray, now: int, dirty: int
) -> int:
    """Returns how many ids have no slot."""
    for place in range(len(ids)):  # apart, so that the processor has many of these reads under way at once
        slots[place] = slot_of[np.uint64(ids[place])]
    absent = 0
    for slot in slots:
        if slot < 0:
            absent += 1
            continue
        at = np.uint64(slot)
        state, used = slot_records[at, _STATE], slot_records[at, _USED]
        # A row's first use does not warm it: most that are fetched are never used again.
        slot_records[at, _STATE] = state + ((used != now) & (used > 0) & (state & _HEAT < _HEAT)) | dirty
        slot_records[at, _USED] = now
    return absent


@numba.njit("Tuple((i8[::1], i8))(i4[::1], i4[::1], i4[:, ::1], i8)", cache=True, nogil=True)
def _want(rows: np.ndarray, slot_of: np.ndarray, slot_records: np.ndarray, window: int) -> tuple[np.ndarray, int]:
    """Keep rows for a window. Returns those that it must fetch, and how many rows it has gained in all."""
    absent, count, kept = np.empty(len(rows), np.int64), 0, 0
    for row in rows:
        slot = slot_of[row]
        if slot == _ABSENT:
            slot_of[row], absent[count] = _LISTED, row
            count += 1
        elif slot >= 0:
            kept += slot_records[slot, _WANTED] != window
            slot_records[slot, _WANTED] = window
    return absent[:count].copy(), count + kept


@numba.njit("Tuple((i8[::1], i8))(i8, i4[::1], i4[:, ::1], i8, i8, i8, i8)", cache=True, nogil=True)
def _evict(
    count: int, slot_of: np.ndarray, slot_records: np.ndarray, hand: int, now: int, spared: int, window: int
) -> tuple[np.ndarray, int]:
    """Free up to `count` slots, by a clock whose hand cools each slot that it passes. Returns the hand too.

    Never those of the present lookup, nor those of windows from `spared` on; those of other live windows last.
    """
    slots, found = np.empty(count, np.int64), 0
    for turn in range((_HEAT + 2) * len(slot_records)):
        if found == count:
            break
        hand = hand + 1 if hand + 1 < len(slot_records) else 0
        limit = spared if turn >= (_HEAT + 1) * len(slot_records) else window - 1
        if slot_records[hand, _USED] == now or slot_records[hand, _WANTED] >= max(limit, 1):
            continue
        if slot_records[hand, _STATE] & _HEAT and turn < (_HEAT + 1) * len(slot_records):
            slot_records[hand, _STATE] -= 1
            continue
        if slot_records[hand, _ROW] >= 0:
            slot_of[slot_records[hand, _ROW]] = _ABSENT
        slots[found], slot_records[hand, _USED] = hand, now
        found += 1
    return slots[:found], hand
