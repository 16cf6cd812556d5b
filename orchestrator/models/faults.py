"""Tell a fault of the machine from an error in the model. Importing this does not import torch."""

import errno
import re

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|Cannot allocate memory|std::bad_alloc|can't start new thread|_ALLOC_FAILED"
)
_DEVICE_TYPES = {"AcceleratorError", "CudaError", "DistBackendError", "DistNetworkError"}
_DEVICE_TEXT = re.compile(r"CUDA (driver )?error|NCCL|CUBLAS_STATUS_|CUDNN_STATUS_")
#: A kernel asserts when the model gives it an index that is out of range, and would do so again on any device.
_MODEL_TEXT = "device-side assert"


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None


def is_device_fault(error: BaseException) -> bool:
    """Whether a GPU, its driver or NCCL failed. An NCCL error may also mean no more than that a peer has died."""
    if isinstance(error, DeviceFaultError):
        return True
    if not isinstance(error, RuntimeError) or _MODEL_TEXT in str(error):
        return False
    is_of_type = any(kind.__name__ in _DEVICE_TYPES for kind in type(error).__mro__)
    return is_of_type or _DEVICE_TEXT.search(str(error)) is not None


class DeviceFaultError(RuntimeError):
    """A device failed inside the model. The model runs no collectives, so the fault is this worker's, not a peer's."""
