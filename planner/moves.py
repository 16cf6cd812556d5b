"""The row transfers that turn one plan into another at a resize. `orchestrator/worker/transfer.py` carries them out."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from planner.plan import Placement, Plan, Rows


@dataclass(frozen=True)
class Move:
    """A range of rows that one worker sends to another."""

    rows: Rows
    source: int
    target: int
    row_bytes: int
    #: Whether the source must keep the rows after sending them, since the new plan replicates them.
    is_copy: bool = False

    @property
    def bytes(self) -> int:
        return len(self.rows) * self.row_bytes


@dataclass(frozen=True)
class PlanChange:
    """Two plans, each with its workers' ids in rank order. Moves name workers by id, because ranks change too.

    A large cluster has a move for about every table and worker, so each worker lists only its own.
    """

    old: Plan
    #: After a failure, one worker may stand for several ranks, whose replicas it has.
    old_workers: Sequence[int]
    new: Plan
    new_workers: Sequence[int]
    row_bytes: Mapping[str, int]

    def moves_of(self, worker: int) -> list[Move]:
        """What one worker sends or receives. Any two workers list the moves between them in the same order."""
        old_ranks = [rank for rank, other in enumerate(self.old_workers) if other == worker]
        new_ranks = [rank for rank, other in enumerate(self.new_workers) if other == worker]
        found = []
        for table, after in self.new.tables.items():
            before = self.old.tables[table]
            pairs = set()
            for rank in filter(before.ranks.__contains__, old_ranks):
                pairs |= {(rank, other) for other in after.ranks_with(before.rows_of(table, rank))}
            for rank in filter(after.ranks.__contains__, new_ranks):
                pairs |= {(other, rank) for other in before.ranks_with(after.rows_of(table, rank))}
            found += [self._move(table, *pair) for pair in sorted(pairs) if self._must_send(before, *pair)]
        return found

    def received_bytes(self) -> np.ndarray:
        """What each rank of the new plan receives: all its rows, less those that its worker has already."""
        new_rank_of = {worker: rank for rank, worker in enumerate(self.new_workers)}
        successors = np.array([new_rank_of.get(worker, -1) for worker in self.old_workers])
        received = np.zeros(len(self.new_workers), np.int64)
        for table, after in self.new.tables.items():
            old_starts, old_stops = self.old.tables[table].bounds(len(self.old_workers))
            new_starts, new_stops = after.bounds(len(self.new_workers))
            shared = np.minimum(old_stops, new_stops[successors]) - np.maximum(old_starts, new_starts[successors])
            is_kept = (successors >= 0) & (shared > 0)
            missing = new_stops - new_starts
            np.subtract.at(missing, successors[is_kept], shared[is_kept])
            received += missing.clip(0) * self.row_bytes[table]  # a worker may have a replicated table twice
        return received

    def _must_send(self, before: Placement, old_rank: int, new_rank: int) -> bool:
        """Of the rows that two ranks have in common, whether the old rank is to send them."""
        target = self.new_workers[new_rank]
        if before.sharding != "replicated":
            return target != self.old_workers[old_rank]
        is_sender = old_rank == before.ranks[new_rank % len(before.ranks)]  # replicas share the sending
        return is_sender and target not in self.old_workers[before.ranks.start : before.ranks.stop]

    def _move(self, table: str, old_rank: int, new_rank: int) -> Move:
        after = self.new.tables[table]
        rows = self.old.tables[table].rows_of(table, old_rank) & after.rows_of(table, new_rank)
        is_copy = after.sharding == "replicated" and len(after.ranks) > 1
        return Move(rows, self.old_workers[old_rank], self.new_workers[new_rank], self.row_bytes[table], is_copy)


def count_rounds(received_bytes: np.ndarray, chunk_bytes: int) -> int:
    """The number of rounds needed so that no worker receives much more than `chunk_bytes` in one round."""
    return -(-int(received_bytes.max()) // chunk_bytes)


def in_rounds(some_moves: Iterable[Move], rounds: int) -> list[list[Move]]:
    """Spread what each pair of workers exchanges evenly over the rounds.

    Every worker then sends and receives at a steady pace, so its memory goes in a straight line from the old size to
    the new. The two workers of a pair each compute the same schedule from their own moves alone.
    """
    streams: dict[tuple[int, int], list[Move]] = defaultdict(list)
    for move in some_moves:
        streams[move.source, move.target].append(move)
    schedule: list[list[Move]] = [[] for _ in range(rounds)]
    for stream in streams.values():
        share_bytes = -(-sum(move.bytes for move in stream) // rounds)
        sent_bytes = 0
        for move in stream:
            start = move.rows.start
            while start < move.rows.stop:
                round_number, used_bytes = divmod(sent_bytes, share_bytes)
                rows_to_fill_round = -(-(share_bytes - used_bytes) // move.row_bytes)
                stop = min(start + rows_to_fill_round, move.rows.stop)
                piece = replace(move, rows=Rows(move.rows.table, start, stop))
                schedule[round_number].append(piece)
                sent_bytes += piece.bytes
                start = stop
    return schedule
