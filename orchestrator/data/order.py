"""Which rows each step trains on. A stored format: a checkpoint's position is only its step.

A shuffled epoch is a seeded permutation of all rows, computed for any position on its own. In large
data sets it moves short runs of neighbouring rows as one, and deals each run out over consecutive
steps: a batch still draws every sample from a different place, but one read serves many steps.
"""

import math
from dataclasses import dataclass

import numpy as np

ORDER_VERSION = 1
_ROUNDS = 6
_ROWS_PER_RUN_LENGTH = 2**18
_LONGEST_RUN = 64


@dataclass(frozen=True)
class SampleOrder:
    rows: range
    batch: int
    #: None keeps the files' order.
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
        """A power of two: 1 below half a million rows, and 64 from 17 million."""
        most = min(max(len(self.rows) // _ROWS_PER_RUN_LENGTH, 1), _LONGEST_RUN)
        return 1 << most.bit_length() - 1

    def samples_before(self, step: int) -> int:
        epoch, within = divmod(step, self.steps_per_epoch)
        return epoch * self.samples_per_epoch + within * self.batch

    def samples_in(self, step: int) -> int:
        return self.samples_before(step + 1) - self.samples_before(step)

    def share(self, step: int, rank: int, workers: int) -> range:
        """The positions in the epoch that one worker takes of a step. Shares differ by one at most."""
        first, samples = step % self.steps_per_epoch * self.batch, self.samples_in(step)
        return range(first - (-samples * rank // workers), first - (-samples * (rank + 1) // workers))

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """The global row at each position of an epoch."""
        if self.seed is None:
            return self.rows.start + positions
        count, run = len(self.rows), self.run_length
        keys = _mix(
            _mix(_mix(np.array([self.seed], np.uint64)) + np.uint64(epoch)) + np.arange(2 * _ROUNDS, dtype=np.uint64)
        )
        window = self.batch * run
        within = positions % window
        slots = positions - within + within % self.batch * run + within // self.batch
        rest_start = count - count % window
        rest = positions >= rest_start
        slots[rest] = rest_start + _permute(positions[rest] - rest_start, count - rest_start, keys[_ROUNDS:])
        in_runs = slots < count - count % run
        slots[in_runs] = _permute(slots[in_runs] // run, count // run, keys[:_ROUNDS]) * run + slots[in_runs] % run
        return self.rows.start + slots


def _mix(values: np.ndarray) -> np.ndarray:
    """One step of SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _permute(values: np.ndarray, count: int, keys: np.ndarray) -> np.ndarray:
    """A keyed bijection of 0..count-1: a Feistel network on a near-square grid, repeated until in range."""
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
