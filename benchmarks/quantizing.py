"""What int8 and int4 exports save and cost, on public data. Under a minute."""

import sys
import tempfile
from pathlib import Path

import shardwise
from benchmarks.harness import publish, quietly, table
from planner.units import show_bytes
from tests.support.runs import ROOT, Case

FILES = {"criteo": "criteo_40k.parquet", "movietweetings": "likes.parquet"}


def main() -> None:
    rows = []
    for job, file in FILES.items():
        with tempfile.TemporaryDirectory() as folder:
            case = Case(Path(folder))
            case.file = ROOT / "jobs" / f"{job}.yaml"
            quietly(case, 2, data__train=Path(sys.argv[1], job, file).absolute())
            found = [shardwise.export(case.run_dir, case.folder / kind, quantize=kind) for kind in ("int8", "int4")]
        auc = found[0]["unquantized_metrics"]["auc"]
        smaller = (f"{show_bytes(one['bytes'])}, {one['metrics']['auc'] - auc:+.5f}" for one in found)
        rows.append([f"`jobs/{job}.yaml`", f"{show_bytes(found[0]['unquantized_bytes'])}, {auc:.4f}", *smaller])
    publish(
        "Quantized exports",
        "quantizing DATA",
        "The table shows an export's size and its AUC on the last tenth of the rows. For int8 and int4, it shows the "
        "change in AUC. Rows have dim 16.",
        table(["Job", "float32", "int8", "int4"], rows),
    )


if __name__ == "__main__":
    main()
