"""Makes an error message name what the user typed: a flag on the command line, and an argument in Python.

Messages are written with flags, except in the code behind `RowStore`, where they are written with arguments. They are
translated here, on their way out of the API. Only Shardwise's own phrases are matched, and never inside a value that
the caller passed. `tests/test_argument_names.py` fails when a message has a flag that no phrase below covers.
"""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from orchestrator.errors import ModelError, ShardwiseError

#: Each row has a pattern for the words before a flag, the flag, and what replaces it in Python.
_IN_PYTHON = [
    (r"\b(?:new|another|the|Give|as|folder to) |^", "--run-dir", "run_dir"),
    (r"\b(?:with|take|and|or) |^", "--set", "overrides"),
    (r"\bwith |^", "--workers", "workers"),
    (r"\ba cluster \(", "--address", "address"),
    (r"\bwith --profile or ", "--cluster", "cluster"),
    (r"\b(?:with|give) ", "--profile", "workers.profile in overrides"),
    (r"\bLeave out |^", "--gpus-per-node", "gpus_per_node"),
    (r"^", "--samples", "samples"),
    (r"^", "--price", "price"),
    (r"\buse ", "--best", "best=True"),
    (r"^", "--keep", "keep"),
    (r"\bchoose from as ", "--catalogue", "catalogue (or to Model.set_catalogue)"),
    (r"\b(?:their|Or) ", "--skip-bad-rows N", "skip_bad_rows=N"),
    (r"(?:\bdata to|--format and) |^", "--eval", "eval_data"),
    (r"\b(?:measures what|Leave out) |^", "--quantize", "quantize"),
    (r"\b(?:exporting|export) with ", "--since", "since"),
    (r"^", "--graph-tables", "graph_table_bytes"),
    (r"\b(?:Leave out|without) ", "--format", "format"),
    (r"\banother name to ", "-o", "output"),
    (r"\bempty folder ", "to -o", "as the folder argument"),
    (r"^", "DATA:", "data:"),
    (r"\bGive both, or use ", "`shardwise eval`", "`shardwise.evaluate`"),
    (r"\bMake one with ", "`shardwise export`", "`shardwise.export`"),
    (r"\banother way, ", "`eval`", "`evaluate`"),
    # These flags of `init` follow the job's key that they set, and Python has only the key.
    (r"\bdata\.text\.quotes: false", " (--no-quotes)", ""),
    (r"\bdata\.text\.short_rows: true", " (--short-rows)", ""),
    (r"\bdata\.text\.names", " (--names)", ""),
    (r"\bdata\.text\.separator", " (--separator)", ""),
]
#: Each row has a pattern for the words before an argument, the argument, and what replaces it on the command line.
_ON_THE_COMMAND_LINE = [
    (r"\bLeave out ", "step.", "--step."),
    (r"^After \S+ s", " (timeout_s)", ""),
    # Under a table's `init`, these two are keys of the job file.
    (r"^(?!tables\.).* name it as ", "id_column", "--id-column"),
    (r"^(?!tables\.).* name it as ", "vector_column", "--vector-column"),
]

_in_command: ContextVar[bool] = ContextVar("in_command", default=False)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@contextmanager
def on_the_command_line() -> Iterator[None]:
    """Inside this block the API is called by a command, so errors name flags."""
    token = _in_command.set(True)
    try:
        yield
    finally:
        _in_command.reset(token)


def names_arguments(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates a function or a method of the API, so that its errors are translated for its caller."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except ShardwiseError as error:
            # A ModelError holds the user's own traceback, and an error of several parts holds only a path.
            if not isinstance(error, ModelError) and len(error.args) == 1:
                error.args = (translated(str(error), [args, kwargs]),)
            raise

    return call


def translated(message: str, given: Iterable[object] = ()) -> str:
    """Returns the message as the present caller should read it. The values in `given` are never rewritten."""
    values = set(_texts(list(given)))
    phrases = _ON_THE_COMMAND_LINE if _in_command.get() else _IN_PYTHON
    edits = []
    for before, name, replacement in phrases:
        protected = _quoted_values(message)
        for value in values:
            if name in value:
                protected += _occurrences(value, message)
        for match in re.finditer(rf"(?:{before})({re.escape(name)})(?![\w/-]|\.\w)", message, re.MULTILINE):
            start, end = match.span(1)
            if not any(first <= start and end <= last for first, last in protected):
                edits.append((start, end, replacement))
    for start, end, replacement in sorted(edits, reverse=True):
        message = message[:start] + replacement + message[end:]
    return message


def _occurrences(value: str, message: str) -> list[tuple[int, int]]:
    return [match.span() for match in re.finditer(re.escape(value), message)]


def _quoted_values(message: str) -> list[tuple[int, int]]:
    """Returns where a message quotes a value from a data file or a job file."""
    return [match.span(1) for match in re.finditer(r""" is ('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""", message)]


def _texts(value: object) -> Iterator[str]:
    """Yields all the text in an argument. A path may be shown in another form, so each of its parts counts too."""
    if isinstance(value, str | os.PathLike):
        yield str(value)
        yield from str(value).split("/")
    elif isinstance(value, Mapping):
        yield from _texts([*value.keys(), *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
    elif location := getattr(value, "location", None):  # It is the RowStore whose method was called.
        yield from _texts(location)
