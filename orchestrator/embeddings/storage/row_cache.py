"""An in-memory cache of the frequently used rows of a shard that is stored on disk.

The lookup and update kernels see only the cache: ids are translated to its slots first.

Rows are prefetched for a *window* of several coming steps at a time, while the previous window is being trained on.
Prefetching affects only speed, since a lookup fetches any row that is still missing. All disk I/O runs on one thread,
so that a row is never read while it is being written back.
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
from orchestrator.embeddings.storage.disk import RowBuffers
from planner.plan import Rows
from planner.tiers import WINDOW_SHARE

#: The columns of `slot_records`: the row in the slot, the last lookup that used it, the last window that needs it,
#: and its state.
_ROW, _USED, _WANTED, _STATE = range(4)
#: The bits of a state that count how many more passes of the eviction clock the slot will survive.
_HEAT = 3
#: The bit of a state that says that the slot differs from the disk.
_DIRTY = 4
#: In place of a slot's number: the row is not cached.
_ABSENT = -1
#: In place of a slot's number: the row is not cached, and the window that is being collected will fetch it.
_LISTED = -2
Result = TypeVar("Result")


@functools.cache
def _disk_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "disk")


class RowCache:
    """A write-back cache with clock eviction, for one shard.

    Row numbers count from the start of the shard. Slot n uses the memory that the arena reserves for the shard's row n.
    """

    def __init__(self, arena: Arena, held: Rows, share: float, lead_steps: int) -> None:
        self._arena = arena
        self._held = held
        self._parts = arena.view(held)
        self._slot_count = min(math.ceil(share * len(held)), len(held))
        self._longest_window = max(lead_steps // 2, 1)
        self._slot_of = np.full(len(held), _ABSENT, np.int32)
        # This is a memory mapping, so that only the slots in use take pages and the cache can grow in place.
        self.slot_records = np.frombuffer(mmap.mmap(-1, 16 * len(held), mmap.MAP_PRIVATE), np.int32).reshape(-1, 4)
        self.slot_records[: self._slot_count, _ROW] = _ABSENT
        #: Keeps the training thread and the disk thread in agreement on which row is in which slot.
        self._lock = threading.Lock()
        self._lookup_number = 1
        self._window = 1
        self._clock_hand = 0
        #: The coming steps that have been announced and not yet prefetched, each with its rows.
        self._coming: deque[tuple[int, np.ndarray]] = deque()
        #: The newest prefetch. Its result is the first step of its window.
        self._fetching: Future[int] | None = None
        self._error: Exception | None = None
        self.ids_seen = 0
        self.rows_read = 0

    def expect(self, step: int, rows: np.ndarray) -> None:
        """Announce the rows that a coming step will look up."""
        self._coming.append((step, rows))

    def look_ahead(self, step: int) -> None:
        """Start to prefetch the next window, once training has reached the one that was prefetched last."""
        if self._fetching is None or (self._fetching.done() and self._fetching.result() <= step):
            self._fetching = self._submit(self._fetch_window, step) if self._coming else None

    def translate(self, ids: np.ndarray, slots: np.ndarray, changing: bool) -> None:
        """Fill `slots` with the slot of each id, and fetch the rows that are missing.

        Those rows keep their slots until the next call. `changing` says that they are about to be updated.
        """
        self._lookup_number = self._lookup_number % (2**31 - 1) + 1
        self.ids_seen += len(ids)
        dirty = _DIRTY if changing else 0
        while True:
            with self._lock:
                missing = _translate(ids, slots, self._slot_of, self.slot_records, self._lookup_number, dirty)
            if not missing:
                return
            self._submit(self._fetch_now, ids[slots < 0]).result()

    def slots_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the slots of rows that the last lookup used."""
        return self._slot_of[rows]

    def read(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return copies of these rows, whose numbers must ascend, from the cache or the disk.

        This does not change the cache, and any thread may call it.
        """

        def read() -> dict[str, np.ndarray]:
            slots = self._slot_of[rows]
            copies = {name: values[np.maximum(slots, 0)] for name, values in self._parts.items()}
            absent = np.flatnonzero(slots < 0)
            self._arena.disk.exchange(
                self._held.table, read=RowBuffers(self._held.start + rows[absent], copies, absent)
            )
            return copies

        return self._submit(read).result()

    def write(self, rows: np.ndarray, parts: dict[str, np.ndarray]) -> None:
        """Write these rows, whose numbers must ascend, to the disk and to the slots of those that are cached."""

        def write() -> None:
            self._arena.disk.exchange(self._held.table, RowBuffers.of(self._held.start + rows, parts))
            cached = self._slot_of[rows] >= 0
            for name, values in parts.items():
                self._parts[name][self._slot_of[rows[cached]]] = values[cached]

        self._submit(write).result()

    def close(self) -> None:
        """Write all changed rows back to the disk, and free the cache's memory."""
        self._coming.clear()

        def write_back() -> None:
            self._arena.disk.exchange(self._held.table, self._dirty_rows(np.arange(self._slot_count)))

        self._submit(write_back).result()
        self._arena.drop_pages(self._held)

    def _submit(self, work: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """Run `work` on the disk thread. After one error, all later work raises that error too."""

        def guarded() -> Result:
            if self._error:  # The rows that were being written back are lost, so the shard cannot be trusted.
                raise self._error
            try:
                return work(*arguments)
            except Exception as error:
                self._error = error
                raise

        return _disk_thread().submit(guarded)

    def _fetch_window(self, now: int) -> int:
        """Prefetch the rows of as many coming steps as fit in a window. Returns the first of those steps."""
        self._window += 1
        steps: list[int] = []
        absent = [np.empty(0, np.int64)]
        free_slots = WINDOW_SHARE * self._slot_count
        while len(steps) < self._longest_window and free_slots > 0:
            try:
                step, rows = self._coming.popleft()
            except IndexError:
                break
            if step >= now:
                with self._lock:
                    to_fetch, added = _add_to_window(rows, self._slot_of, self.slot_records, self._window)
                steps.append(step)
                free_slots -= added
                absent.append(to_fetch)
        self._load(np.sort(np.concatenate(absent)), for_lookup=False)
        return steps[0] if steps else now

    def _fetch_now(self, ids: np.ndarray) -> None:
        """Fetch the rows that a lookup is waiting for."""
        rows = np.unique(ids)
        slots = np.empty_like(rows)
        with self._lock:  # A prefetch may have loaded some of them in the meantime.
            _translate(rows, slots, self._slot_of, self.slot_records, self._lookup_number, 0)
        self._load(rows[slots < 0], for_lookup=True)

    def _load(self, rows: np.ndarray, for_lookup: bool) -> None:
        """Read rows into the cache, and write back the changed rows that they evict.

        Rows that a lookup is waiting for may evict prefetched rows, or make the cache grow. A prefetch loads only as
        many rows as it finds slots for.
        """
        with self._lock:
            self._slot_of[rows] = _ABSENT
            first_kept_window = self._window + 1 if for_lookup else self._window - 1
            slots, self._clock_hand = _evict(
                len(rows),
                self._slot_of,
                self.slot_records[: self._slot_count],
                self._clock_hand,
                self._lookup_number,
                first_kept_window,
                self._window,
            )
        if for_lookup and len(slots) < len(rows):
            added = np.arange(self._slot_count, self._slot_count + len(rows) - len(slots))
            slots = np.concatenate([slots, added])
            self._slot_count += len(added)
        rows = rows[: len(slots)]
        evicted = self._dirty_rows(slots)
        # The evicted rows are copied first, since the same pass over the disk overwrites their slots.
        copies = {name: values[evicted.places] for name, values in self._parts.items()}
        arriving = RowBuffers(self._held.start + rows, self._parts, slots)
        self._arena.disk.exchange(self._held.table, RowBuffers.of(evicted.rows, copies), arriving)
        self.rows_read += len(rows)
        with self._lock:
            used_by = self._lookup_number if for_lookup else 0
            wanted_by = 0 if for_lookup else self._window
            self.slot_records[slots] = 0, used_by, wanted_by, 0
            self.slot_records[slots, _ROW] = rows
            self._slot_of[rows] = slots

    def _dirty_rows(self, slots: np.ndarray) -> RowBuffers:
        """Return the rows in these slots that differ from the disk, in ascending order."""
        slots = slots[self.slot_records[slots, _STATE] & _DIRTY > 0]
        slots = slots[np.argsort(self.slot_records[slots, _ROW])]
        return RowBuffers(self._held.start + self.slot_records[slots, _ROW].astype(np.int64), self._parts, slots)


@numba.njit("i8(i8[::1], i8[::1], i4[::1], i4[:, ::1], i8, i8)", cache=True, nogil=True)
def _translate(
    ids: np.ndarray, slots: np.ndarray, slot_of: np.ndarray, slot_records: np.ndarray, now: int, dirty: int
) -> int:
    """Fill `slots`, and record that lookup number `now` used them. Returns how many ids have no slot."""
    # This is a loop of its own so that the processor can have many of these reads in flight at once.
    for place in range(len(ids)):
        slots[place] = slot_of[np.uint64(ids[place])]
    absent = 0
    for slot in slots:
        if slot < 0:
            absent += 1
            continue
        at = np.uint64(slot)
        state = slot_records[at, _STATE]
        used = slot_records[at, _USED]
        # A row's first use does not raise its heat, because most rows that are fetched are never used again.
        slot_records[at, _STATE] = state + ((used != now) & (used > 0) & (state & _HEAT < _HEAT)) | dirty
        slot_records[at, _USED] = now
    return absent


@numba.njit("Tuple((i8[::1], i8))(i4[::1], i4[::1], i4[:, ::1], i8)", cache=True, nogil=True)
def _add_to_window(
    rows: np.ndarray, slot_of: np.ndarray, slot_records: np.ndarray, window: int
) -> tuple[np.ndarray, int]:
    """Reserve rows for a window. Returns the rows to fetch, and how many rows, cached or not, are new to the window."""
    absent = np.empty(len(rows), np.int64)
    count = 0
    kept = 0
    for row in rows:
        slot = slot_of[row]
        if slot == _ABSENT:
            slot_of[row] = _LISTED
            absent[count] = row
            count += 1
        elif slot >= 0:
            kept += slot_records[slot, _WANTED] != window
            slot_records[slot, _WANTED] = window
    return absent[:count].copy(), count + kept


@numba.njit("Tuple((i8[::1], i8))(i8, i4[::1], i4[:, ::1], i8, i8, i8, i8)", cache=True, nogil=True)
def _evict(
    count: int, slot_of: np.ndarray, slot_records: np.ndarray, hand: int, now: int, first_kept_window: int, window: int
) -> tuple[np.ndarray, int]:
    """Free up to `count` slots with the clock algorithm. Returns those slots and the new position of the hand.

    The hand lowers the heat of each slot that it passes, and takes a slot that has none left. It never takes a slot
    that the lookup `now` uses, or that a window from `first_kept_window` on needs. Slots that the current or the
    previous window needs are otherwise taken only in the last pass.
    """
    slots = np.empty(count, np.int64)
    found = 0
    for visit in range((_HEAT + 2) * len(slot_records)):
        if found == count:
            break
        hand = hand + 1 if hand + 1 < len(slot_records) else 0
        limit = first_kept_window if visit >= (_HEAT + 1) * len(slot_records) else window - 1
        if slot_records[hand, _USED] == now or slot_records[hand, _WANTED] >= max(limit, 1):
            continue
        if slot_records[hand, _STATE] & _HEAT and visit < (_HEAT + 1) * len(slot_records):
            slot_records[hand, _STATE] -= 1
            continue
        if slot_records[hand, _ROW] >= 0:
            slot_of[slot_records[hand, _ROW]] = _ABSENT
        slots[found] = hand
        slot_records[hand, _USED] = now
        found += 1
    return slots[:found], hand
