"""Check that the installed builds of torch and fbgemm are compatible, before a mismatch crashes inside a library."""

import ctypes
import importlib
import sys
from collections.abc import Callable
from importlib import metadata

from orchestrator.errors import UserError

TORCH = "2.13"
FBGEMM = "1.8"
_CPU_BUILD = "fbgemm-gpu-cpu"
_CUDA_BUILD = "fbgemm-gpu"


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def mismatch(device: str, has_driver: bool, version_of: Callable[[str], str | None]) -> str | None:
    """Return what is wrong with the installed packages for training on `device`, or None if nothing is."""
    torch = version_of("torch") or ""
    cpu = version_of(_CPU_BUILD)
    cuda = version_of(_CUDA_BUILD)
    fbgemm = cuda or cpu
    if fbgemm is None:
        return "fbgemm is not installed"
    if not (torch.startswith(f"{TORCH}.") and fbgemm.startswith(f"{FBGEMM}.")):
        return f"torch {torch} and fbgemm {fbgemm} are installed, and torch {TORCH} with fbgemm {FBGEMM} is needed"
    if cuda and not has_driver:
        return "fbgemm's CUDA build is installed, and this machine has no NVIDIA driver"
    if (cuda or device == "cuda") and torch.endswith("+cpu"):
        return "torch's CPU build is installed, and its CUDA build is needed"
    if device == "cuda" and not cuda:
        return "fbgemm's CPU build is installed, and the workers are to use GPUs"
    return None


def check_installed(device: str) -> None:
    """Check the packages' versions and builds from their metadata, without importing them."""
    if problem := mismatch(device, _has_nvidia_driver(), _installed):
        raise _mismatch_error(problem)


def check_builds(device: str) -> None:
    """Check the installed packages, and then that fbgemm can be imported."""
    check_installed(device)
    try:
        importlib.import_module("fbgemm_gpu")
    except Exception as error:  # A library that fails to load may raise almost any type of error.
        raise _mismatch_error(f"fbgemm does not load ({error})") from None


def _mismatch_error(problem: str) -> UserError:
    has_driver = _has_nvidia_driver()
    pip = f"{sys.executable} -m pip"
    stale = f"{_CUDA_BUILD} {_CPU_BUILD}"
    if has_driver:
        stale += " torch"
    build = _CUDA_BUILD if has_driver else _CPU_BUILD
    return UserError(
        f"torch and fbgemm do not match: {problem}. To fix it, run this on each worker node:\n"
        f"  {pip} uninstall -y {stale} && {pip} install torch=={TORCH}.0 {build}=={FBGEMM}.0"
    )
