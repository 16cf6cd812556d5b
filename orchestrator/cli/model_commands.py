"""The commands that use what a run has left."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from orchestrator import api
from orchestrator.cli.options import AsJson, Edit, Run, Step, write_text
from planner.units import counted, show_bytes

Model = Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or an export.")]
Data = Annotated[str, typer.Argument(metavar="DATA", help="A file, folder or glob of Parquet, CSV or TSV.")]
Best = Annotated[bool, typer.Option("--best", help="The checkpoint that was evaluated best.")]
Skip = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="Pass over up to so many; by default as in training.")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="data.text or data.label, for these files.")
]
Address = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Share the work out over this Ray cluster.")]
Workers = Annotated[int | None, typer.Option(min=1, metavar="N", help="Or over so many processes on this machine.")]


def report(run: Run, output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="HTML.")]) -> None:
    """Write one offline page about a running or finished job."""
    write_text(output, api.report(run))
    print(f"Wrote {output}")


def evaluate(
    run: Model,
    data: Data,
    user_column: Annotated[str | None, typer.Option(metavar="COLUMN", help="Also give the AUC by user.")] = None,
    as_json: AsJson = False,
    step: Step = None,
    best: Best = False,
    skip_bad_rows: Skip = None,
    overrides: Overrides = None,
    address: Address = None,
    workers: Workers = None,
) -> None:
    """Measure a model on labelled data."""
    options: Any = {"step": step, "best": best, "skip_bad_rows": skip_bad_rows, "overrides": overrides}
    options |= {"address": address, "workers": workers}
    found = api.evaluate(run, data, user_column=user_column, **options)
    if as_json:
        print(json.dumps(found))
        return
    from orchestrator.serving.mismatch import show_shares

    unknown_ids = found.pop("unknown_ids")
    print(counted(found.pop("eval_samples"), "sample"))
    for label, metrics in found.get("tasks", {"": found}).items():
        for name, value in metrics.items():
            print(f"{label} {name}: {'none' if value is None else f'{value:.6f}'}".lstrip())
    print(f"unknown ids: {show_shares(unknown_ids)}")


def predict(
    run: Model,
    data: Data,
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="Parquet.")],
    keep: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Pass it through. May be repeated.")] = None,
    step: Step = None,
    best: Best = False,
    skip_bad_rows: Skip = None,
    overrides: Overrides = None,
    address: Address = None,
    workers: Workers = None,
) -> None:
    """Write a prediction for each row, in order. The data needs no label."""
    options: Any = {"step": step, "best": best, "skip_bad_rows": skip_bad_rows, "overrides": overrides}
    options |= {"address": address, "workers": workers}
    print(f"Wrote {counted(api.predict(run, data, output, keep=keep or (), **options), 'row')} to {output}")


def export(
    run: Run,
    output: Annotated[str, typer.Option("--output", "-o", metavar="FOLDER", help="A new folder.")],
    step: Step = None,
    edit: Edit = None,
    best: Best = False,
    quantize: Annotated[Literal["int8", "int4"] | None, typer.Option(help="Store the tables as integers.")] = None,
    data: Annotated[
        str | None, typer.Option("--eval", metavar="DATA", help="To measure that on; else the run's.")
    ] = None,
    form: Annotated[Literal["safetensors", "dcp"], typer.Option("--format")] = "safetensors",
    as_json: AsJson = False,
) -> None:
    """Write the newest checkpoint as one whole model. Needs no Ray."""
    found = api.export(run, output, step=step, edit=edit, best=best, quantize=quantize, eval_data=data, format=form)
    if as_json:
        print(json.dumps(found))
        return
    instead = f" instead of {show_bytes(found['unquantized_bytes'])}" if quantize else ""
    print(f"Exported step {found['step']:,} to {output}: {show_bytes(found['bytes'])}{instead}")
    for name in ("auc", "logloss", "rmse"):
        before, after = (found.get(side, {}).get(name) for side in ("unquantized_metrics", "metrics"))
        if before is not None and after is not None:
            print(f"{name}: {after:.6f} instead of {before:.6f} ({after - before:+.6f})")
