"""Traces a graph, saves it as ONNX or as `.pt2`, and runs the saved file."""

import importlib.util
import inspect
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from orchestrator.errors import UserError
from orchestrator.serving.portable.fbgemm_operators import without_fbgemm
from orchestrator.serving.portable.inputs import GraphInputs
from orchestrator.tasks.batch import TaskBatch

Runner = Callable[[Sequence[np.ndarray]], np.ndarray]
_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


def prepare(file_format: str) -> None:
    """Checks that the format's packages are installed. Call it before any of them is imported."""
    if file_format != "onnx":
        return
    if not all(map(importlib.util.find_spec, _ONNX_PACKAGES)):
        raise UserError("An export to ONNX needs onnx, onnxscript and onnxruntime: pip install 'shardwise[onnx]'")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime would report its use over the internet


def save(graph: nn.Module, inputs: GraphInputs, example: Sequence[np.ndarray], path: Path) -> None:
    """The format is that of the path's suffix. The batch size stays variable, and so do the widths that may vary."""
    shapes: list[dict[int, Any]] = [{0: Dim.DYNAMIC}]
    for column in inputs.layout.id_columns:
        axes = (0,) if inputs.width_of(column) else (0, 1)
        shapes += [dict.fromkeys(axes, Dim.DYNAMIC) for _ in inputs.names_of(column)]
    with _quietly(), _with_variable_len(graph), torch.no_grad():
        tensors = tuple(map(torch.from_numpy, example))
        program = torch.export.export(graph.eval(), tensors, dynamic_shapes={"tensors": tuple(shapes)})
    with _quietly():
        program = without_fbgemm(program)
        if path.suffix == ".pt2":
            _allow_one_row(program)
            torch.export.save(program, path)
        else:
            _save_onnx(program, inputs, path)


def _allow_one_row(program: ExportedProgram) -> None:
    """Tracing assumes two rows or more, and asserts that of any count of ids that the model equates to the rows."""
    for node in list(program.graph.nodes):
        if str(node.target) == "aten._assert_scalar.default" and re.search(r"expression u\d+ >= 2 on", node.args[1]):
            program.graph.erase_node(node)
    program.graph_module.recompile()


def _save_onnx(program: ExportedProgram, inputs: GraphInputs, path: Path) -> None:
    # torch's squeeze leaves an axis alone unless its size is 1, and that of ONNX fails then.
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.squeeze.dim):
        if node.meta["val"].dim() == node.args[0].meta["val"].dim():
            node.target, node.args = torch.ops.aten.alias.default, node.args[:1]
    converted = torch.onnx.export(program, input_names=inputs.names, output_names=[inputs.output], verbose=False)
    assert converted is not None
    converted.save(path, external_data=False)


def runner_of(path: Path, inputs: GraphInputs) -> Runner:
    if path.suffix == ".pt2":
        with _quietly():
            module = torch.export.load(path).module()
        return lambda arrays: module(*map(torch.from_numpy, arrays)).detach().numpy()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda arrays: session.run(None, dict(zip(inputs.names, arrays, strict=True)))[0]


@contextmanager
def _with_variable_len(graph: nn.Module) -> Iterator[None]:
    """Python's `len` returns a plain int, which would fix the batch size. The model's code gets one that does not."""

    def variable_len(value: Any) -> int:
        if isinstance(value, TaskBatch):
            return value.dense.shape[0]
        return value.shape[0] if isinstance(value, Tensor) else len(value)

    classes = {kind for module in graph.modules() for kind in type(module).__mro__}
    functions = [one for kind in classes for one in vars(kind).values() if inspect.isfunction(one)]
    namespaces = {id(one.__globals__): one.__globals__ for one in functions}
    with ExitStack() as patches:
        for names in namespaces.values():
            if "len" not in names and not names.get("__name__", "").startswith("torch."):
                names["len"] = variable_len
                patches.callback(names.pop, "len")
        yield


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters log their progress, and warn about their own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
