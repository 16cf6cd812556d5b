"""Try an operation on storage again after an error."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

#: Errors that a network file system gives for a moment, as when its server restarts or a handle has expired.
_TRANSIENT = {errno.ESTALE, errno.EIO, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.ECONNRESET, errno.ENOLCK}
_TRANSIENT_FOR_S = 1.0
_FIRST_PAUSE_S = 0.01
_LONGEST_PAUSE_S = 1.0


def retry(action: Callable[[], Result], seconds: float, is_worth_retrying: Callable[[OSError], bool]) -> Result:
    """Call `action` until it raises no OSError. After `seconds`, the last error is passed on."""
    deadline = time.monotonic() + seconds
    pause_s = _FIRST_PAUSE_S
    while True:
        try:
            return action()
        except OSError as error:
            if not is_worth_retrying(error) or time.monotonic() >= deadline:
                raise
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def retry_transient(action: Callable[[], Result]) -> Result:
    """Retry for a second, and only after the errors that usually pass by themselves."""
    return retry(action, _TRANSIENT_FOR_S, lambda error: error.errno in _TRANSIENT)
