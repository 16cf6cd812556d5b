"""Shardwise's Python API, which `docs/python.md` describes. Importing it loads neither torch nor Ray."""

import importlib
from typing import TYPE_CHECKING, Any

from orchestrator.api import apply, embed, evaluate, export, load, plan, predict, recommend, report, serving_app, train
from orchestrator.errors import ShardwiseError, UserError
from orchestrator.events import StopTraining

if TYPE_CHECKING:
    from orchestrator.rows.client import Handle, RowStore, TableInfo
    from orchestrator.serving.model import Model
    from orchestrator.tasks.batch import TaskBatch

__all__ = [
    "Handle",
    "Model",
    "RowStore",
    "ShardwiseError",
    "StopTraining",
    "TableInfo",
    "TaskBatch",
    "UserError",
    "apply",
    "embed",
    "evaluate",
    "export",
    "load",
    "plan",
    "predict",
    "recommend",
    "report",
    "serving_app",
    "train",
]
#: These names are imported on first use, each from its module in `orchestrator`.
_LAZY = {
    "Model": "serving.model",
    "Handle": "rows.client",
    "RowStore": "rows.client",
    "TableInfo": "rows.client",
    "TaskBatch": "tasks.batch",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    return getattr(importlib.import_module(f"orchestrator.{_LAZY[name]}"), name)
