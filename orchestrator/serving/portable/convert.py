"""Turns an ordinary export into graphs, and checks that they give its scores."""

import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np

from orchestrator.errors import ModelError, UserError
from orchestrator.serving.export import as_json
from orchestrator.serving.export_folder import DESCRIPTION
from orchestrator.serving.export_reader import ExportReader
from orchestrator.serving.portable import formats
from orchestrator.serving.portable.graph import Graph
from orchestrator.serving.portable.inputs import GraphInputs, MadeUpRows
from orchestrator.serving.scorer import Scorer

#: The number of rows, and of ids in a list. A graph is traced with the first of these, and checked with all.
_SIZES = ((3, 5), (1, 1), (2, 7), (67, 4))
#: A graph is refused if a result differs by more than this, or by this share of a result that is larger than 1.
_TOLERANCE = 1e-4
_WAY_OUT = "Or export without --format, and use that with `shardwise serve`."


def write_graphs(export: Path, folder: Path, file_format: str, table_bytes: int, warn: Callable[[str], None]) -> float:
    """Moves what the graphs need from `export` to `folder`. Returns the largest difference that the check has found."""
    reader = ExportReader(str(export))
    if reader.job.precision.dense == "bf16":
        warn(
            "Warning: the graph computes in float32, so its scores differ a little from those of precision.dense: bf16."
        )
        precision = reader.job.precision.model_copy(update={"dense": "fp32"})
        reader.job = reader.job.model_copy(update={"precision": precision})
    scorer = Scorer(reader, reader.weights())
    beside = reader.tables_beyond(table_bytes)
    graphs = {}
    differences = []
    for inputs in GraphInputs.of(scorer, beside):
        path = folder / f"{inputs.name}.{file_format}"
        differences.append(_write_checked(scorer, inputs, path))
        graphs[inputs.name] = {"file": path.name} | inputs.described()

    tables = {}
    for name, entry in reader.described["tables"].items():
        dropped = {"trained_rows"} if name in beside else {"trained_rows", "file"}
        tables[name] = {key: value for key, value in entry.items() if key not in dropped}
        for file in filter(None, map(tables[name].get, ("file", "vocabulary"))):
            (export / file).rename(folder / file)
    kept = {key: reader.described[key] for key in ("version", "step", "bits", "job", "hash")}
    kept["missing_ids"] = reader.job.data.text.missing if reader.job.behavior_version > 1 else ()
    files = sorted(path.name for path in folder.iterdir())
    (folder / DESCRIPTION).write_bytes(as_json(kept | {"tables": tables, "graphs": graphs, "files": files}))
    return max(differences)


def _write_checked(scorer: Scorer, inputs: GraphInputs, path: Path) -> float:
    def made_up(one_id_each: bool) -> tuple[list[MadeUpRows], list[np.ndarray]]:
        found = [MadeUpRows.of(scorer, inputs, *sizes, one_id_each) for sizes in _SIZES]
        return found, [_expected(scorer, inputs, rows) for rows in found]

    try:
        checked, expected = made_up(one_id_each=False)
    except (ModelError, UserError):  # a model may count on a column that never has more or fewer ids
        checked, expected = made_up(one_id_each=True)
    try:
        formats.save(Graph(scorer, inputs), inputs, checked[0].arrays, path)
        run = formats.runner_of(path, inputs)
        found = [run(rows.arrays) for rows in checked]
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise UserError(
            f"The model cannot be exported as {path.name}: {_summary(error)}\n"
            "  Its forward must not branch on the values of tensors or on the batch size, nor leave torch, as with "
            f"item() or numpy(). {_WAY_OUT}"
        ) from None
    difference = max(_difference(*pair) for pair in zip(found, expected, strict=True))
    if not difference <= _TOLERANCE:
        raise UserError(
            f"The results of {path.name} differ from the model's by {difference:.2g}, so it was not kept.\n"
            f"  Its forward must give the same result each time, without randomness or state of its own. {_WAY_OUT}"
        )
    return difference


def _expected(scorer: Scorer, inputs: GraphInputs, rows: MadeUpRows) -> np.ndarray:
    if inputs.name == "model":
        return scorer.predictions(rows.floats, rows.bags)
    return scorer.retriever.vectors(inputs.name, inputs.layout, rows.floats, rows.bags)


def _difference(found: np.ndarray, expected: np.ndarray) -> float:
    if found.shape != expected.shape or (np.isnan(found) != np.isnan(expected)).any():
        return np.inf
    return float(np.nanmax(np.abs(found - expected) / np.maximum(np.abs(expected), 1), initial=0))


def _summary(error: BaseException) -> str:
    """The first line of the innermost error, and the last line of the model's own code that it has passed through."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).name == "model.py"]
    return f"{summary}\n  At model.py, line {own[-1].lineno}: {own[-1].line}" if own else summary
