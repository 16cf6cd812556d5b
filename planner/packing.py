"""An assignment of tables to workers, with a greedy way to build one and a local search to improve it."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from planner.cost import SPLIT, Costs

#: The local search ends once the slowest worker's time is within this factor of the average worker's.
_BALANCED = 1.001


@dataclass(frozen=True)
class MoveCosts:
    """The cost of moving each table from where it is now to each possible place, in seconds for each remaining step."""

    #: [table, rank] The cost of bringing the whole table to that rank.
    whole_s: np.ndarray
    #: [table] The cost of splitting the table over all ranks.
    split_s: np.ndarray

    @staticmethod
    def zero(costs: Costs) -> "MoveCosts":
        """The costs at the start of a run, when there is nothing to move."""
        return MoveCosts(np.broadcast_to(0.0, costs.split_s.shape), np.zeros(len(costs.split_s)))

    def of(self, owners: np.ndarray) -> np.ndarray:
        """The cost of moving each table to the place that `owners` gives it."""
        return np.where(owners == SPLIT, self.split_s, self.whole_s[np.arange(len(owners)), owners])


class Packing:
    """The owner of each table, with the time and the free memory that this gives each rank."""

    #: In an array of owners, this marks a table that has no place yet.
    UNPLACED: ClassVar[int] = -2

    def __init__(self, costs: Costs, move_costs: MoveCosts, owners: np.ndarray) -> None:
        self._costs = costs
        self._move_costs = move_costs
        self.owners = owners.copy()
        self.seconds = costs.common_s + costs.split_s[owners == SPLIT].sum(axis=0)
        self.room_bytes = costs.room_bytes - costs.split_bytes[owners == SPLIT].sum(axis=0)
        whole = np.flatnonzero(owners >= 0)
        self.seconds += np.bincount(owners[whole], costs.whole_s[whole, owners[whole]], costs.workers)
        self.room_bytes -= np.bincount(owners[whole], costs.whole_bytes[whole], costs.workers)

    @staticmethod
    def greedy(costs: Costs, move_costs: MoveCosts, start: np.ndarray) -> "Packing | None":
        """Place the tables that `start` leaves unplaced, or return None if they do not fit.

        The first attempt places the slowest tables first, and the second the largest. The third also places the
        largest first, but each on the fullest worker that has room for it.
        """
        tables = np.flatnonzero(start == Packing.UNPLACED)
        seconds = costs.whole_s[tables].mean(axis=1)
        size_bytes = costs.whole_bytes[tables]
        for priority, best_fit in ((seconds, False), (size_bytes, False), (size_bytes, True)):
            packing = Packing(costs, move_costs, start)
            if packing.room_bytes.min() < 0 or packing.room_bytes.sum() < size_bytes.sum():
                return None
            in_order = tables[np.argsort(-priority, kind="stable")]
            if all(packing._try_to_place(table, best_fit) for table in in_order):
                return packing
        return None

    def score(self) -> float:
        """What the search minimizes: the time of a step plus the cost of moving the tables."""
        extra_s = self._costs.shardings_s(self.owners) + self._move_costs.of(self.owners).sum()
        return float(self.seconds.max() + extra_s)

    def improved(self) -> "Packing":
        """Run a local search that keeps taking work off the slowest worker, and return the best packing that it met."""
        current = Packing(self._costs, self._move_costs, self.owners)
        best_score = self.score()
        best_owners = self.owners
        for _ in range(8 * self._costs.workers + 200):
            if not current._relieve_slowest_worker():
                break
            if (score := current.score()) < best_score:
                best_score = score
                best_owners = current.owners.copy()
        return Packing(self._costs, self._move_costs, best_owners)

    def _assign(self, table: int, owner: int) -> None:
        """Take a table's costs off its old place, and add them to its new one."""
        costs = self._costs
        for sign, rank in ((-1, self.owners[table]), (1, owner)):
            if rank == SPLIT:
                self.seconds += sign * costs.split_s[table]
                self.room_bytes -= sign * costs.split_bytes[table]
            elif rank != self.UNPLACED:
                self.seconds[rank] += sign * costs.whole_s[table, rank]
                self.room_bytes[rank] -= sign * costs.whole_bytes[table]
        self.owners[table] = owner

    def _try_to_place(self, table: int, best_fit: bool) -> bool:
        """Give a table to the quickest rank with room, or with `best_fit` to the fullest. Failing that, split it."""
        costs = self._costs
        penalty = self.room_bytes if best_fit else self.seconds + costs.whole_s[table] + self._move_costs.whole_s[table]
        fits = self.room_bytes >= costs.whole_bytes[table]
        rank = int(np.where(fits, penalty, np.inf).argmin())
        if fits[rank]:
            self._assign(table, rank)
        elif costs.may_split[table] and (self.room_bytes >= costs.split_bytes[table]).all():
            self._assign(table, SPLIT)
        return bool(self.owners[table] != self.UNPLACED)

    def _relieve_slowest_worker(self) -> bool:
        """Move, swap or split one of the slowest worker's tables. Returns whether anything was changed."""
        slowest = int(self.seconds.argmax())
        tables = np.flatnonzero(self.owners == slowest)
        if not len(tables) or self.seconds[slowest] < _BALANCED * self.seconds.mean():
            return False
        return self._try_move(slowest, tables) or self._try_swap(slowest, tables) or self._try_split(slowest, tables)

    def _try_move(self, slowest: int, tables: np.ndarray) -> bool:
        """Move one of `tables` to another rank. The candidates are indexed [table, rank]."""
        costs = self._costs
        move_s = self._move_costs.whole_s
        left_s = self.seconds[slowest] - costs.whole_s[tables, slowest]
        peak_s = np.maximum(left_s[:, None], self.seconds + costs.whole_s[tables])
        fits = self.room_bytes >= costs.whole_bytes[tables, None]
        added_move_s = move_s[tables] - move_s[tables, slowest, None]
        choice = self._best_change(slowest, peak_s, fits, added_move_s, self.seconds)
        if choice is None:
            return False
        own, rank = choice
        self._assign(tables[own], rank)
        return True

    def _try_swap(self, slowest: int, tables: np.ndarray) -> bool:
        """Swap one of `tables` with a table of another rank. The candidates are indexed [table, other table]."""
        costs = self._costs
        move_s = self._move_costs.whole_s
        others = np.flatnonzero((self.owners >= 0) & (self.owners != slowest))
        ranks = self.owners[others]
        here_s = self.seconds[slowest] - costs.whole_s[tables, slowest, None] + costs.whole_s[others, slowest]
        there_s = self.seconds[ranks] - costs.whole_s[others, ranks] + costs.whole_s[tables][:, ranks]
        gained_bytes = costs.whole_bytes[others] - costs.whole_bytes[tables, None]
        fits = (gained_bytes <= self.room_bytes[slowest]) & (-gained_bytes <= self.room_bytes[ranks])
        added_move_s = (
            move_s[tables][:, ranks] - move_s[tables, slowest, None] + move_s[others, slowest] - move_s[others, ranks]
        )
        choice = self._best_change(slowest, np.maximum(here_s, there_s), fits, added_move_s, self.seconds[ranks])
        if choice is None:
            return False
        own, other = choice
        self._assign(tables[own], ranks[other])
        self._assign(others[other], slowest)
        return True

    def _try_split(self, slowest: int, tables: np.ndarray) -> bool:
        """Split one of `tables` over all ranks. The candidates are indexed [table, 0]."""
        costs = self._costs
        seconds = self.seconds + costs.split_s[tables]
        seconds[:, slowest] -= costs.whole_s[tables, slowest]
        room_bytes = self.room_bytes - costs.split_bytes[tables]
        room_bytes[:, slowest] += costs.whole_bytes[tables]
        peak_s = seconds.max(axis=1)
        fits = costs.may_split[tables] & (room_bytes.min(axis=1) >= 0)
        added_move_s = self._move_costs.split_s[tables] - self._move_costs.whole_s[tables, slowest]
        choice = self._best_change(slowest, peak_s[:, None], fits[:, None], added_move_s[:, None], np.zeros(1))
        if choice is None:
            return False
        own, _ = choice
        self._assign(tables[own], SPLIT)
        return True

    def _best_change(
        self, slowest: int, peak_s: np.ndarray, fits: np.ndarray, added_move_s: np.ndarray, partner_s: np.ndarray
    ) -> tuple[int, int] | None:
        """The index of the candidate that saves the most time for its cost of moving, or None if none saves any.

        For each candidate, `peak_s` is the time of the slowest rank that it affects, after the change. A tie goes to
        the candidate whose other rank has the least work, which `partner_s` gives.
        """
        saved_s = self.seconds[slowest] - peak_s
        negligible_s = 1e-6 * self.seconds[slowest]
        merit = np.where(fits & (saved_s > negligible_s), saved_s / np.maximum(added_move_s, 1e-3 * negligible_s), 0)
        if not merit.size or merit.max() <= 0:
            return None
        best = np.where(merit == merit.max(), partner_s, np.inf).argmin()
        row, column = np.divmod(best, merit.shape[1])
        return int(row), int(column)
