"""Shardwise from Python: see `docs/python.md`. Importing it loads neither torch nor Ray."""

import importlib
from typing import TYPE_CHECKING, Any

from orchestrator.api import evaluate, export, load, plan, predict, report, train
from orchestrator.errors import ShardwiseError, UserError

if TYPE_CHECKING:
    from orchestrator.rows.client import Handle, RowStore, TableInfo
    from orchestrator.serving.model import Model

__all__ = [
    "Handle",
    "Model",
    "RowStore",
    "ShardwiseError",
    "TableInfo",
    "UserError",
    "evaluate",
    "export",
    "load",
    "plan",
    "predict",
    "report",
    "train",
]
_HOMES = {"Model": "serving.model", "Handle": "rows.client", "RowStore": "rows.client", "TableInfo": "rows.client"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    return getattr(importlib.import_module(f"orchestrator.{_HOMES[name]}"), name)
