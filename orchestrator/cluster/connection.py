"""Join a Ray cluster, or start a private one that speaks to nothing outside this machine."""

import logging
import math
import os
import secrets
import site
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import psutil

from orchestrator.cluster.backend import ClusterBackend
from orchestrator.embeddings.builds import check_installed
from orchestrator.errors import UserError
from orchestrator.job.schema import Job, Workers
from orchestrator.parallel import TaskMap
from orchestrator.store.temporary import temporary_folder

#: Rows and batches never pass through Ray's object store.
_OBJECT_STORE_BYTES = 2**28
#: Ray's sockets lie some 70 characters below its folder, and a socket's path may have 107.
_LONGEST_TEMP_FOLDER = 18


@contextmanager
def ray_backend(address: str | None, job: Job) -> Iterator[ClusterBackend]:
    if _is_private(address):  # its workers have this installation, and need not start to say what it lacks
        check_installed(job.workers.device)
    with connected(address, job.workers) as environment:
        from orchestrator.cluster.actors import RayBackend

        with closing(RayBackend(job, environment)) as group:
            yield group


@contextmanager
def ray_tasks(address: str, cpus: int) -> Iterator[TaskMap]:
    """`cpus` is for a private Ray."""
    with connected(address, Workers(max=cpus, device="cpu")) as environment:
        from orchestrator.cluster.tasks import map_tasks

        yield partial(map_tasks, environment)


def _has_joined() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _is_private(address: str | None) -> bool:
    return not _has_joined() and (address or os.environ.get("RAY_ADDRESS") or "local") == "local"


@contextmanager
def connected(address: str | None, limits: Workers) -> Iterator[dict[str, str]]:
    """Yields what workers should add to their environment. Ray reads its switches on import, so it comes late."""
    if _has_joined():
        if address not in (None, "auto", "local"):
            raise UserError(
                f"This process has joined a Ray cluster already. Leave out {address}, or call ray.shutdown()."
            )
        yield {}
        return
    address = address or os.environ.get("RAY_ADDRESS")
    switches = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
    if not address or address == "local" or address.startswith(("127.", "localhost")):
        switches["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # or Ray looks up a route to the outside
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, switches))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"ray(\.|$)")
        yield stack.enter_context(_private(limits) if not address or address == "local" else _joined(address))


@contextmanager
def _joined(address: str) -> Iterator[dict[str, str]]:
    if "://" in address:
        raise UserError(
            f"{address} is not a head node's HOST:PORT. Give that (the port is 6379 by default) or `auto` on one "
            "of the cluster's machines; from elsewhere, use `ray job submit`."
        )
    import ray

    from orchestrator.cluster.ray_private import keeping_signal_handlers

    try:
        with keeping_signal_handlers():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UserError(f"Cannot join a Ray cluster at {address}: {error}") from None
    try:
        yield {}
    finally:
        ray.shutdown()


@contextmanager
def _private(limits: Workers) -> Iterator[dict[str, str]]:
    base = tempfile.gettempdir()
    with temporary_folder(base if len(base) <= _LONGEST_TEMP_FOLDER else "/tmp", "sw-") as scratch:
        yield from _run_private(limits, scratch)


def _run_private(limits: Workers, scratch: Path) -> Iterator[dict[str, str]]:
    # Without this file in its home, Ray's head asks the cloud metadata addresses where it runs.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    home = {"HOME": str(Path.home())}
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        PYTHONUSERBASE=site.getuserbase(),
    )
    import ray

    from orchestrator.cluster.ray_private import in_own_sessions, keeping_signal_handlers, on_its_own

    before = set(psutil.Process().children(recursive=True))
    alone = ExitStack()
    try:
        alone.enter_context(on_its_own())
        with mock.patch.dict(os.environ, HOME=str(scratch)), in_own_sessions(), keeping_signal_handlers():
            ray.init(
                "local",
                num_cpus=math.ceil(limits.max * limits.cpus),
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
                _temp_dir=str(scratch / "r"),  # Ray opens its folder to everyone, and the one around it stays private
            )
        gpus = int(ray.cluster_resources().get("GPU", 0))
        if gpus < limits.min and (limits.device == "cuda" or (limits.device == "auto" and gpus)):
            raise UserError(
                f"This machine has {gpus} GPUs, and workers.min is {limits.min} with one GPU each. "
                "Use fewer workers, a cluster (--address), or --set workers.device=cpu."
            )
        yield home
    finally:
        started = set(psutil.Process().children(recursive=True)) - before
        ray.shutdown()
        alone.close()
        for process in started:  # Ray's agents outlive their node by some seconds
            with suppress(psutil.NoSuchProcess):
                process.kill()
