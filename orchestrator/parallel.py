"""Work in independent pieces, which a cluster may share out."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

#: Calls a function with each task's arguments, and the last argument now and then. Results come as they are ready.
TaskMap = Callable[[Callable[..., Any], Sequence[tuple[Any, ...]], Callable[[], None]], Iterator[Any]]


def run_locally(
    function: Callable[..., Any], tasks: Sequence[tuple[Any, ...]], meanwhile: Callable[[], None]
) -> Iterator[Any]:
    for arguments in tasks:
        meanwhile()
        yield function(*arguments)
