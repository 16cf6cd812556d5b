"""How many of torch's threads score some rows."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from orchestrator.errors import UserError
from orchestrator.models.torch_private import native_libraries

#: Up to this many rows are by default scored on one thread. On a busy machine, torch's threads wait for each other at
#: every operation, which then takes far longer than the work that they share.
_MOST_ROWS_FOR_ONE_THREAD = 1024


def check_threads(threads: int | None) -> None:
    if threads is not None and (type(threads) is not int or threads < 1):
        raise UserError(f"threads is a whole number from 1 up, and not {threads!r:.60}.")


@contextmanager
def torch_threads(threads: int | None, rows: int = 0) -> Iterator[None]:
    """Sets the number of threads for the calling thread, and then restores it.

    `torch.set_num_threads` would also set it for any thread that starts meanwhile.
    """
    before = torch.get_num_threads()
    wanted = threads or (1 if rows <= _MOST_ROWS_FOR_ONE_THREAD else before)
    native = native_libraries()
    set_mkl_threads = native.MKL_Set_Num_Threads_Local if torch.backends.mkl.is_available() else int
    native.omp_set_num_threads(wanted)
    mkl_before = set_mkl_threads(wanted)
    try:
        yield
    finally:
        native.omp_set_num_threads(before)
        set_mkl_threads(mkl_before)
