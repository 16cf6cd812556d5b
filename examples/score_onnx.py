"""Scores raw rows with an export in ONNX, without torch, Ray or Shardwise.

    pip install numpy onnxruntime pyarrow xxhash
    python score_onnx.py FOLDER < rows.jsonl

An id is an int, or text in its plain form: `260`, and not `260.0`. A column of lists has lists, and times are numbers.
"""

import json
import math
import os
import sys
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
import pyarrow as pa
import xxhash

Row = dict[str, Any]


class Model:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        described = json.loads((self.folder / "shardwise.json").read_text())
        if "graphs" not in described:
            raise ValueError(f"{folder} has no graphs. Export the run with --format onnx.")
        self.graphs, self.tables = described["graphs"], described["tables"]
        self.missing_ids = {"", *described["missing_ids"]}
        self.sessions = {name: self.open(self.folder / graph["file"]) for name, graph in self.graphs.items()}
        self.known_ids = {
            name: self._ids(one["vocabulary"]) for name, one in self.tables.items() if "vocabulary" in one
        }
        self.stored = {name: self._mapped(one["file"]) for name, one in self.tables.items() if "file" in one}

    def open(self, path: Path) -> Any:
        if path.suffix != ".onnx":
            raise ValueError(f"{path} is not in ONNX. Export the run with --format onnx.")
        return onnxruntime.InferenceSession(path)

    def run(self, rows: list[Row], graph: str = "model") -> np.ndarray:
        """The graph `model` gives scores. `query` and `item` give vectors, whose dot product is the score."""
        return self.sessions[graph].run(None, self.inputs(rows, graph))[0]

    def inputs(self, rows: list[Row], graph: str) -> dict[str, np.ndarray]:
        sources = [column["source"] for column in self.graphs[graph]["columns"].values()]
        for name in [*self.graphs[graph]["dense"], *sources]:
            if not any(name in row for row in rows):
                raise ValueError(f"No row has the column {name}. Give it, if only as null.")
        dense = [np.empty((len(rows), 0))]
        for name, width in self.graphs[graph]["dense"].items():
            dense.append(np.array([_listed(row.get(name)) or [None] * width for row in rows], np.float32))
        inputs = {"dense": np.concatenate(dense, axis=1, dtype=np.float32)}
        for name, column in self.graphs[graph]["columns"].items():
            bags = [self._bag(row, column) for row in rows]
            width = column["width"] or max(1, *map(len, bags))
            padded = np.array([bag + [(-1, 0)] * (width - len(bag)) for bag in bags], np.float64)
            inputs[f"{name}.rows"] = padded[:, :, 0].astype(np.int64)
            if column["weights"]:
                inputs[f"{name}.weights"] = padded[:, :, 1].astype(np.float32)
            if column["table"] in self.stored:
                inputs[f"{name}.stored"] = self.stored[column["table"]][inputs[f"{name}.rows"]]
        return inputs

    def _bag(self, row: Row, column: dict[str, Any]) -> list[tuple[int, float]]:
        """The table row and the weight of each of a cell's last ids."""
        values, table = _listed(row.get(column["source"])), self.tables[column["table"]]
        weights = _listed(row.get(column["weights"])) or [1.0] * len(values)
        if column["holds"] == "times":
            gaps = [min(math.frexp(1 + gap)[1], table["rows"] - 1) for gap in np.diff(values)]
            bag = [(number, 1.0) for number in [0, *gaps][: len(values)]]
        elif any(isinstance(one, float | bool) for one in values):
            raise ValueError(f"Column {column['source']} has {values}. Give each id as an int or as text.")
        else:
            pairs = [(str(one), weight) for one, weight in zip(values, weights, strict=False) if one is not None]
            bag = [(self._row_of(one, column["table"]), weight) for one, weight in pairs if one not in self.missing_ids]
        return bag[-(column["max_length"] or 0) :]

    def _row_of(self, raw_id: str, table: str) -> int:
        if self.tables[table]["ids"] == "hash":
            return xxhash.xxh64_intdigest(raw_id.encode()) % self.tables[table]["rows"]
        return self.known_ids[table].get(raw_id, 0) if table in self.known_ids else int(raw_id)

    def _ids(self, file: str) -> dict[str, int]:
        entries = pa.ipc.open_file(self.folder / file).read_all()
        return dict(zip(entries["id"].to_pylist(), entries["row"].to_pylist(), strict=True))

    def _mapped(self, file: str) -> np.ndarray:
        """Maps the one tensor of a safetensors file."""
        with (self.folder / file).open("rb") as stream:
            (tensor,) = json.loads(stream.read(int.from_bytes(stream.read(8), "little"))).values()
            dtype = {"F32": np.float32, "F16": np.float16, "U8": np.uint8}[tensor["dtype"]]
            return np.memmap(stream, dtype, "r", stream.tell(), tuple(tensor["shape"]))


def _listed(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [] if cell is None else [cell]


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    try:
        given = [json.loads(line) for line in sys.stdin if line.strip()]
        print(json.dumps(Model(sys.argv[1]).run(given, *sys.argv[2:]).tolist()))
    except (OSError, ValueError) as error:
        sys.exit(str(error))
