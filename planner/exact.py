"""A branch-and-bound search over the placements of a few tables.

It follows the greedy search in two cases: when there are so few tables that the place of each one matters a lot, and
when memory is so tight that the greedy search finds no plan.
"""

import math

import numpy as np

from planner.cost import SPLIT, Costs
from planner.packing import MoveCosts, Packing

#: The most tables and the most branches to try: to improve on a packing, and to find one when there is none yet. The
#: limits are counts rather than seconds, so that the result is repeatable.
_LIMITS_TO_IMPROVE = (12, 4_000)
_LIMITS_TO_FIND_ANY = (32, 100_000)
_MOST_WORKERS = 16
#: A branch is followed only if its lower bound is below this share of the best score so far.
_WORTHWHILE = 0.995


def improve(costs: Costs, move_costs: MoveCosts, best: Packing | None) -> np.ndarray | None:
    """The owners in the best packing found, which may be `best` itself. None if no packing was found."""
    most_tables, branches_left = _LIMITS_TO_IMPROVE if best else _LIMITS_TO_FIND_ANY
    best_owners = best.owners if best else None
    best_score = best.score() if best else math.inf
    table_count, workers = costs.split_s.shape
    if table_count > most_tables or not 1 < workers <= _MOST_WORKERS:
        return best_owners

    # The tables that matter most are placed first.
    importance = costs.whole_bytes / costs.whole_bytes.sum()
    if best:
        importance = np.maximum(importance, costs.whole_s[:, 0] / costs.whole_s[:, 0].sum())
    order = np.argsort(-importance, kind="stable").tolist()
    # For each depth: the least time and memory, summed over all workers, that the tables not yet placed need.
    least_s = np.minimum(costs.whole_s.min(axis=1), costs.split_s.sum(axis=1))
    remaining_s = _suffix_sums(least_s[order])
    remaining_bytes = _suffix_sums((costs.whole_bytes - workers)[order])
    # Ranks with the same costs, load and free memory are interchangeable, so only one of them is tried.
    costs_by_rank = np.vstack([costs.whole_s, costs.split_s, costs.split_bytes, move_costs.whole_s])
    rank_kinds = [costs_by_rank[:, rank].tobytes() for rank in range(workers)]
    # Lists are quicker than arrays for reading one element at a time.
    whole_s = costs.whole_s.tolist()
    split_s = costs.split_s.tolist()
    split_bytes = costs.split_bytes.tolist()
    owners = np.zeros(table_count, np.int64)

    def descend(depth: int, seconds: list[float], room: list[float], move_s: float, shardings: frozenset[str]) -> None:
        """Try each place for table `order[depth]`, given each rank's time and free bytes with the tables before it."""
        nonlocal best_owners, best_score, branches_left
        branches_left -= 1
        balanced_s = (sum(seconds) + remaining_s[depth]) / workers
        bound = max(*seconds, balanced_s) + move_s + costs.sharding_s * len(shardings)
        if branches_left < 0 or bound >= _WORTHWHILE * best_score:
            return
        if min(room) < 0 or sum(room) < remaining_bytes[depth]:
            return
        if depth == table_count:
            best_owners = owners.copy()
            best_score = bound
            return
        table = order[depth]
        if costs.may_stay_whole[table]:
            tried = set()
            for rank in sorted(range(workers), key=seconds.__getitem__):
                rank_state = (rank_kinds[rank], seconds[rank], room[rank])
                if rank_state in tried:
                    continue
                tried.add(rank_state)
                owners[table] = rank
                new_seconds = seconds.copy()
                new_seconds[rank] += whole_s[table][rank]
                new_room = room.copy()
                new_room[rank] -= costs.whole_bytes[table]
                new_move_s = move_s + move_costs.whole_s[table, rank]
                descend(depth + 1, new_seconds, new_room, new_move_s, shardings | {"table_wise"})
        if costs.may_split[table]:
            owners[table] = SPLIT
            new_seconds = [before + added for before, added in zip(seconds, split_s[table], strict=True)]
            new_room = [before - taken for before, taken in zip(room, split_bytes[table], strict=True)]
            descend(depth + 1, new_seconds, new_room, move_s + move_costs.split_s[table], shardings | {"row_wise"})

    descend(0, costs.common_s.tolist(), costs.room_bytes.tolist(), 0.0, frozenset())
    return best_owners


def _suffix_sums(values: np.ndarray) -> list[float]:
    """Element `i` is the sum of `values[i:]`. The last element is 0."""
    return np.cumsum([0, *values[::-1]])[::-1].tolist()
