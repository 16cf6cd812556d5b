"""The interface for running independent tasks, either on a cluster or one after another in this process."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

#: `map_tasks(function, tasks, meanwhile)` calls `function` with each task's arguments, and yields the results in the
#: order in which they finish. It calls `meanwhile` now and then while it works.
TaskMap = Callable[[Callable[..., Any], Sequence[tuple[Any, ...]], Callable[[], None]], Iterator[Any]]


def run_locally(
    function: Callable[..., Any], tasks: Sequence[tuple[Any, ...]], meanwhile: Callable[[], None]
) -> Iterator[Any]:
    """A `TaskMap` that runs the tasks in order in this process."""
    for arguments in tasks:
        meanwhile()
        yield function(*arguments)
