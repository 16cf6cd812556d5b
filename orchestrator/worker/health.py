"""Whether this process is still fit to work. The driver replaces a worker that says it is not."""

import mmap

from orchestrator.models.faults import DeviceFaultError, is_device_fault, is_out_of_memory

_PROBE_BYTES = 2**24
_OUT_OF_MEMORY = (
    "ran out of memory. If that happens again, lower train.global_batch, add workers, or set workers.memory to "
    "what a worker really has"
)


def unfit_after(error: BaseException) -> str | None:
    """Why a worker that met this error cannot be used again, or None if it can."""
    if is_out_of_memory(error):
        return _OUT_OF_MEMORY
    lost_a_peer = "nccl" in str(error).lower() and not isinstance(error, DeviceFaultError)
    if is_device_fault(error) and not lost_a_peer:
        return "had a fault of its device"
    return unfit_now()


def unfit_now() -> str | None:
    """A process that can get no more memory may wait for ever on a thread that could not start."""
    try:
        mmap.mmap(-1, _PROBE_BYTES, mmap.MAP_PRIVATE).close()
    except (OSError, MemoryError):
        return _OUT_OF_MEMORY
    return None
