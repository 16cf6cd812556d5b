"""A run gives up after `workers.max_failures` failures in a row with no progress between them."""

from orchestrator.checkpoint.manifest import Manifest
from orchestrator.errors import ShardwiseError
from planner.units import counted


class FailureBudget:
    """Progress is a step that no group has reached before, or a new checkpoint."""

    def __init__(self, max_failures: int, step: int) -> None:
        self._max_failures = max_failures
        self._failures = 0
        self._furthest_step = step
        self._newest_checkpoint = (-1, 0)

    def on_step(self, step: int) -> None:
        if step > self._furthest_step:
            self._furthest_step = step
            self._failures = 0

    def on_failure(self, cause: str, checkpoint: Manifest | None) -> None:
        """Raises when the budget is used up."""
        if checkpoint:
            if checkpoint.point > self._newest_checkpoint:
                self._failures = 0
            self._newest_checkpoint = checkpoint.point
        self._failures += 1
        if self._failures > self._max_failures:
            raise ShardwiseError(
                f"Giving up after {counted(self._failures, 'failure')} without progress (workers.max_failures).\n"
                f"  The last: {cause}\n  The same command carries on from the last checkpoint."
            )
