"""The checks that run on each node. Nothing here imports torch."""

import platform
import socket
import subprocess
import time
from dataclasses import replace
from importlib import metadata

from orchestrator.embeddings.builds import check_installed
from orchestrator.errors import UserError
from orchestrator.sizing.check.finding import Finding
from orchestrator.store import get_when_visible, open_store
from planner.profiles import gpu_named, unsupported_gpu

#: The key of the file that the driver writes, for each node to read.
MARK_KEY = "mark"
#: fbgemm's wheel is built for CUDA 13, which needs a driver of this series or newer.
_LEAST_DRIVER = 580
_WRITTEN_BYTES = 2**24


def versions() -> str:
    return f"Shardwise {metadata.version('shardwise')} on Python {'.'.join(platform.python_version_tuple()[:2])}"


def check_node(node: str, device: str | None, driver_versions: str, folder: str) -> list[Finding]:
    """`device` is None for a node that has no room for a worker."""
    findings = [_builds(device, driver_versions)]
    if device == "cuda":
        findings += _gpus()
    findings.append(_storage(folder, node))
    return [replace(finding, host=socket.gethostname()) for finding in findings]


def _builds(device: str | None, driver_versions: str) -> Finding:
    if versions() != driver_versions:
        detail = f"it has {versions()}, and this command has {driver_versions}"
        return Finding("builds", "failed", detail, "Install the same versions on every node.")
    if device is None:
        return Finding("builds", "ok", f"{versions()}; it has no room for a worker")
    try:
        check_installed(device)
    except UserError as error:
        problem, _, command = str(error).partition(" To fix it, run this on each worker node:")
        return Finding("builds", "failed", problem, f"Run {command.strip()}")
    return Finding("builds", "ok", f"{versions()}, torch {metadata.version('torch')}, and fbgemm for {device}")


def _gpus() -> list[Finding]:
    command = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
        return [_gpu(*line.split(", "), count=lines.count(line)) for line in dict.fromkeys(lines)]
    except (OSError, ValueError, TypeError, subprocess.SubprocessError) as error:
        fix = f"Install NVIDIA's driver {_LEAST_DRIVER} or newer. In a container, also pass the GPUs in."
        return [Finding("gpus", "failed", f"nvidia-smi gave no list of GPUs: {error}", fix)]


def _gpu(name: str, driver: str, capability: str, *, count: int) -> Finding:
    major, minor = map(int, capability.split("."))
    detail = f"{count} x {name}, compute capability {capability}, driver {driver}"
    if problem := unsupported_gpu(name, (major, minor)):
        return Finding("gpus", "failed", detail, problem)
    if int(driver.partition(".")[0]) < _LEAST_DRIVER:
        return Finding("gpus", "failed", detail, f"Install driver {_LEAST_DRIVER} or newer, which CUDA 13 needs.")
    if gpu_named(name) is None:
        fix = "The planner has no profile of this GPU. Make one with `shardwise calibrate`, for workers.profile."
        return Finding("gpus", "warning", detail, fix)
    return Finding("gpus", "ok", detail)


def _storage(folder: str, node: str) -> Finding:
    store = open_store(folder)
    began_at = time.perf_counter()
    try:
        get_when_visible(store, MARK_KEY)
        seen_s = time.perf_counter() - began_at
        store.put(f"from-{node}", [bytes(_WRITTEN_BYTES)], cached=False)  # as a checkpoint is written
    except FileNotFoundError:
        fix = "Give --run-dir a folder that every node mounts at the same path, or an object store's address."
        return Finding("storage", "failed", f"it does not see what this command wrote to {folder}", fix)
    except (OSError, UserError) as error:
        fix = "Let the user that Ray runs as read and write there. For object storage, give every node credentials."
        return Finding("storage", "failed", f"it cannot use {folder}: {error}", fix)
    megabytes_per_s = _WRITTEN_BYTES / 1e6 / (time.perf_counter() - began_at - seen_s)
    return Finding("storage", "ok", f"it saw a new file after {seen_s:.1f} s, and wrote {megabytes_per_s:,.0f} MB/s")
