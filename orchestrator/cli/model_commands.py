"""The commands that use a run's output: `report`, `eval`, `predict`, `recommend` and `embed`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from orchestrator import api
from orchestrator.cli.options import FILES, AsJson, Step, write_text
from planner.units import counted

Model = Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or an export.")]
Data = Annotated[str, typer.Argument(metavar="DATA", help=FILES)]
Best = Annotated[bool, typer.Option("--best", help="Use the checkpoint with the best evaluation.")]
Skip = Annotated[
    int | None,
    typer.Option(min=0, metavar="N", help="Skip up to N rows that cannot be read. The default is the job's limit."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override data.text or data.label for these files."),
]
Output = Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The Parquet file to write.")]
Keep = Annotated[
    list[str] | None, typer.Option(metavar="COLUMN", help="Copy this column to the output. May be repeated.")
]
Address = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Distribute the work over this Ray cluster.")]
Workers = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Distribute the work over N processes on this machine.")
]


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="One run folder, or several to compare.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The HTML file to write.")],
) -> None:
    """Write a self-contained HTML report on a running or finished job, or on several side by side."""
    write_text(output, api.report(runs))
    print(f"Wrote {output}")


def evaluate(
    run: Model,
    data: Data,
    user_column: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Also compute the AUC per user, with this column as the user.")
    ] = None,
    as_json: AsJson = False,
    step: Step = None,
    best: Best = False,
    skip_bad_rows: Skip = None,
    overrides: Overrides = None,
    address: Address = None,
    workers: Workers = None,
) -> None:
    """Evaluate a model on data that has the labels, or the items to find."""
    found = api.evaluate(
        run,
        data,
        user_column=user_column,
        step=step,
        best=best,
        skip_bad_rows=skip_bad_rows,
        overrides=overrides,
        address=address,
        workers=workers,
    )
    if as_json:
        print(json.dumps(found))
        return
    from orchestrator.serving.mismatch import show_shares

    unknown_ids = found.pop("unknown_ids")
    print(counted(found.pop("eval_samples"), "sample"))
    for label, metrics in found.get("tasks", {"": found}).items():
        for name, value in metrics.items():
            shown = "none" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.6f}"
            print(f"{label} {name}: {shown}".lstrip())
    print(f"unknown ids: {show_shares(unknown_ids)}")


def predict(
    run: Model,
    data: Data,
    output: Output,
    keep: Keep = None,
    step: Step = None,
    best: Best = False,
    skip_bad_rows: Skip = None,
    overrides: Overrides = None,
    address: Address = None,
    workers: Workers = None,
) -> None:
    """Write a prediction for each row, in order. The data needs no label."""
    rows = api.predict(
        run,
        data,
        output,
        keep=keep or (),
        step=step,
        best=best,
        skip_bad_rows=skip_bad_rows,
        overrides=overrides,
        address=address,
        workers=workers,
    )
    print(f"Wrote {counted(rows, 'row')} to {output}")


def recommend(
    run: Model,
    data: Data,
    output: Output,
    k: Annotated[int, typer.Option("-k", min=1, metavar="N", help="The number of items for each row.")] = 10,
    catalogue: Annotated[
        str | None, typer.Option(metavar="DATA", help="Choose among the items in these files, and not among all.")
    ] = None,
    keep: Keep = None,
    step: Step = None,
    best: Best = False,
    skip_bad_rows: Skip = None,
    overrides: Overrides = None,
    address: Address = None,
    workers: Workers = None,
) -> None:
    """Write the best items for each row, in order, with their scores."""
    rows = api.recommend(
        run,
        data,
        output,
        k=k,
        catalogue=catalogue,
        keep=keep or (),
        step=step,
        best=best,
        skip_bad_rows=skip_bad_rows,
        overrides=overrides,
        address=address,
        workers=workers,
    )
    print(f"Wrote {counted(rows, 'row')} to {output}")


def embed(
    run: Model,
    output: Output,
    side: Annotated[Literal["item", "query"], typer.Option(help="Whether the rows are items or queries.")],
    data: Annotated[
        str | None, typer.Argument(metavar="[DATA]", help="The rows. Without them, all items that the model knows.")
    ] = None,
    keep: Keep = None,
    step: Step = None,
    best: Best = False,
    skip_bad_rows: Skip = None,
    overrides: Overrides = None,
    address: Address = None,
    workers: Workers = None,
) -> None:
    """Write a vector for each row, in order. An item's score for a query is the dot product of their vectors."""
    rows = api.embed(
        run,
        data,
        output,
        side=side,
        keep=keep or (),
        step=step,
        best=best,
        skip_bad_rows=skip_bad_rows,
        overrides=overrides,
        address=address,
        workers=workers,
    )
    print(f"Wrote {counted(rows, 'row')} to {output}")
