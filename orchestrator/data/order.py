"""Computes which rows each step trains on.

The order is a stored format and must not change, because a checkpoint records its position only as a step number.

A shuffled epoch is a seeded permutation of all rows, which can be evaluated at any position without the others. In a
large data set the permutation moves short *runs* of neighbouring rows together, and spreads each run over consecutive
steps. A batch then still takes every sample from a different place, but one read serves many steps.
"""

import math
from dataclasses import dataclass

import numpy as np

from planner.microbatches import BatchSplit

ORDER_VERSION = 1
#: The rounds of the Feistel network in `_permute`.
_ROUNDS = 6
_ROWS_PER_RUN_LENGTH = 2**18
_LONGEST_RUN = 64


@dataclass(frozen=True)
class SampleOrder:
    """The order in which a range of global rows is visited, epoch after epoch."""

    rows: range
    #: The global batch size.
    batch: int
    #: The seed of the shuffle. With None, the rows keep the order of the files.
    seed: int | None = None
    #: Whether an epoch ends before a batch that would be short.
    drop_last: bool = False

    @property
    def samples_per_epoch(self) -> int:
        left_out = len(self.rows) % self.batch if self.drop_last else 0
        return len(self.rows) - left_out

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.samples_per_epoch // self.batch)

    @property
    def run_length(self) -> int:
        """The number of rows in a run. It is a power of two: 1 below half a million rows, and 64 from 17 million."""
        most = min(max(len(self.rows) // _ROWS_PER_RUN_LENGTH, 1), _LONGEST_RUN)
        return 1 << (most.bit_length() - 1)

    def samples_before(self, step: int) -> int:
        epoch, within = divmod(step, self.steps_per_epoch)
        return epoch * self.samples_per_epoch + within * self.batch

    def samples_in(self, step: int) -> int:
        return self.samples_before(step + 1) - self.samples_before(step)

    def share(self, step: int, rank: int, split: BatchSplit) -> range:
        """Returns the positions in the epoch that one worker takes of a step."""
        first = step % self.steps_per_epoch * self.batch
        share = split.share_of(rank, self.samples_in(step))
        return range(first + share.start, first + share.stop)

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Returns the global row at each of these positions of an epoch."""
        if self.seed is None:
            return self.rows.start + positions
        count = len(self.rows)
        run = self.run_length
        epoch_key = _mix(_mix(np.array([self.seed], np.uint64)) + np.uint64(epoch))
        keys = _mix(epoch_key + np.arange(2 * _ROUNDS, dtype=np.uint64))

        # A window is `run` consecutive steps. Sample i of its step s takes row s of the window's run i.
        window = self.batch * run
        within = positions % window
        slots = positions - within + within % self.batch * run + within // self.batch

        # The positions after the last whole window are shuffled among themselves instead.
        rest_start = count - count % window
        rest = positions >= rest_start
        slots[rest] = rest_start + _permute(positions[rest] - rest_start, count - rest_start, keys[_ROUNDS:])

        # Shuffle the whole runs over the data set. The few rows after the last whole run stay where they are.
        in_runs = slots < count - count % run
        slots[in_runs] = _permute(slots[in_runs] // run, count // run, keys[:_ROUNDS]) * run + slots[in_runs] % run
        return self.rows.start + slots


def _mix(values: np.ndarray) -> np.ndarray:
    """Applies one step of SplitMix64 to each value."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _permute(values: np.ndarray, count: int, keys: np.ndarray) -> np.ndarray:
    """Maps the values through a permutation of 0..count-1, which `keys` select.

    A Feistel network permutes a square grid of slightly more than `count` cells. It is applied again to each value that
    lands outside the range, until all are inside (cycle walking).
    """
    side = np.uint64(math.isqrt(count) + 1)
    result = values.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        left, right = np.divmod(result[outside], side)
        for key in keys:
            left, right = right, (left + (_mix(right ^ key) >> np.uint64(1))) % side
        result[outside] = left * side + right
        outside = outside[result[outside] >= count]
    return result.astype(np.int64)
