"""Independent pieces of work as Ray tasks."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from orchestrator.errors import ShardwiseError, UserError
from orchestrator.host import prepare_process

_LEAST_TASKS = 2


def map_tasks(
    environment: Mapping[str, str],
    function: Callable[..., Any],
    tasks: Sequence[tuple[Any, ...]],
    meanwhile: Callable[[], None],
) -> Iterator[Any]:
    # They ask for no CPU, so that they need not wait for a node, and we keep their number to the cluster's CPUs.
    remote = ray.remote(num_cpus=0, scheduling_strategy="SPREAD", max_retries=5)(_run_task)
    waiting, running = list(reversed(tasks)), list[Any]()
    while waiting or running:
        meanwhile()
        while waiting and len(running) < max(ray.cluster_resources().get("CPU", 0), _LEAST_TASKS):
            running.append(remote.remote(environment, function, waiting.pop()))
        ready, running = ray.wait(running, timeout=0.1)
        try:
            outcomes = ray.get(ready)
        except RayError as error:
            raise not_installed(error) or ShardwiseError(f"A task on the data failed: {error}") from None
        for outcome in outcomes:
            if isinstance(outcome, ShardwiseError):
                raise outcome
            yield outcome


def not_installed(error: Exception) -> UserError | None:
    if "No module named 'orchestrator'" in str(error):
        return UserError("Shardwise is not installed on a worker node. Install it on every node.")
    return None


def _run_task(environment: Mapping[str, str], function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    os.environ.update(environment)
    prepare_process()
    try:
        return function(*arguments)
    except ShardwiseError as error:
        return error
