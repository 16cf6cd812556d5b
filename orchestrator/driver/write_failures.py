"""How long checkpoints have been failing to reach storage, and when to give up."""

from orchestrator.checkpoint.manifest import Manifest
from orchestrator.errors import ShardwiseError

_RETRY_EVERY_S = 1.0


class WriteFailures:
    """The failures since the last commit."""

    def __init__(self, retry_s: float) -> None:
        self._retry_s = retry_s
        self._first_at: float | None = None
        self._last_text = ""
        self._next_try_at = 0.0

    @property
    def is_failing(self) -> bool:
        return self._first_at is not None

    def add(self, text: str, now: float) -> None:
        if self._first_at is None:
            self._first_at = now
        self._last_text = text

    def clear(self) -> None:
        self._first_at = None

    def pause(self, now: float) -> None:
        """The driver's own write has failed, and is not tried again at once."""
        self._next_try_at = now + _RETRY_EVERY_S

    def may_try(self, now: float) -> bool:
        return now >= self._next_try_at

    def check(self, blocked_s: float, now: float, checkpoint: Manifest | None) -> None:
        """Raise once training has stood still for `checkpoint.retry_s` while writes were failing."""
        if self._first_at is None or min(blocked_s, now - self._first_at) <= self._retry_s:
            return
        kept = f"The checkpoint of step {checkpoint.step} is intact" if checkpoint else "None was saved"
        raise ShardwiseError(
            f"A checkpoint could not be written for {self._retry_s:g} s (checkpoint.retry_s): "
            f"{self._last_text}.\n  {kept}. Mend the storage, and run the same command again."
        )
