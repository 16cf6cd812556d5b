"""What a request for rows does, to a running model or to a checkpoint alike."""

from collections.abc import Iterable, Mapping
from typing import Protocol

import numpy as np

from orchestrator.checkpoint.manifest import Origin
from orchestrator.control.request_queue import Arrays, Request
from orchestrator.errors import UserError
from orchestrator.job.workload import table_spec


class RowAccess(Protocol):
    """Indexes list rows that ascend, each once."""

    def read(self, table: str, index: np.ndarray) -> Arrays: ...

    def write(self, table: str, index: np.ndarray, parts: Mapping[str, np.ndarray]) -> None: ...


def carry_out(request: Request, chunks: Iterable[Arrays], model: RowAccess, origin: Origin, step: int) -> Arrays:
    """Only a write has several chunks, and it was checked before it was sent. So an error changes nothing."""
    for chunk in chunks:
        index, parts = chunk["rows"], {name: values for name, values in chunk.items() if name != "rows"}
        if request.action == "read":
            return {"weight": model.read(request.table, index)["weight"]}
        if request.action == "apply":
            parts = _applied(origin, request.table, index, model.read(request.table, index), parts["gradient"], step)
        model.write(request.table, index, parts)
    return {}


def _applied(origin: Origin, name: str, index: np.ndarray, parts: Arrays, gradient: np.ndarray, step: int) -> Arrays:
    from orchestrator.embeddings.backends.cpu_kernel_calls import stepped

    table = table_spec(origin.job, name)
    found = stepped(origin.job, table, index, parts, gradient, step, origin.earlier_steps)
    if not all(np.isfinite(values).all() for values in found.values()):
        raise UserError(
            f"Table {name}: these gradients would make a row infinite, so none was applied. Scale them down."
        )
    return found
