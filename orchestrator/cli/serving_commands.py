"""The commands that take a model to production: `export`, `apply` and `serve`."""

import json
import os
from typing import Annotated, Literal

import typer

from orchestrator import api
from orchestrator.cli.model_commands import Best, Model
from orchestrator.cli.options import AsJson, Edit, Run, Step
from orchestrator.errors import UserError
from orchestrator.serving.server import TOKEN_VARIABLE, Limits
from orchestrator.signals import unwind_on_signals
from planner.units import counted, parse_bytes, show_bytes

Folder = Annotated[
    str, typer.Option("--output", "-o", metavar="FOLDER", help="The folder to write: new, empty, or an earlier export.")
]


def export(
    run: Run,
    output: Folder,
    step: Step = None,
    edit: Edit = None,
    best: Best = False,
    quantize: Annotated[Literal["int8", "int4"] | None, typer.Option(help="Store the tables as integers.")] = None,
    data: Annotated[
        str | None,
        typer.Option(
            "--eval",
            metavar="DATA",
            help="The data on which to measure what --quantize costs. The default is the run's evaluation data.",
        ),
    ] = None,
    file_format: Annotated[
        Literal["safetensors", "dcp", "onnx", "pt2"],
        typer.Option(
            "--format",
            help="dcp is for torch.distributed.checkpoint. onnx and pt2 (torch.export) run without Shardwise.",
        ),
    ] = "safetensors",
    graph_tables: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="With onnx or pt2, the most bytes of tables in a graph. The default is 1GiB."
        ),
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="EXPORT", help="Write only what differs from this earlier export.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write the newest checkpoint as one unsharded model. Needs no Ray."""
    found = api.export(
        run,
        output,
        step=step,
        edit=edit,
        best=best,
        quantize=quantize,
        eval_data=data,
        format=file_format,
        since=since,
        graph_table_bytes=None if graph_tables is None else _size("--graph-tables", graph_tables),
    )
    if as_json:
        print(json.dumps(found))
        return
    size = show_bytes(found["bytes"])
    if "unquantized_bytes" in found:
        size += f" instead of {show_bytes(found['unquantized_bytes'])}"
    if since:
        size += f", with {counted(found['changed_rows'], 'changed row')} since step {found['base_step']:,}"
    print(f"Exported step {found['step']:,} to {output}: {size}")
    if "largest_difference" in found:
        print(f"On made-up rows, its results differ from the model's by at most {found['largest_difference']:.1g}.")
    for name in found.get("metrics", ()):
        if name not in ("auc", "accuracy", "logloss", "rmse") and not name.startswith(("ndcg", "recall@")):
            continue
        before = found.get("unquantized_metrics", {}).get(name)
        after = found.get("metrics", {}).get(name)
        if before is not None and after is not None:
            print(f"{name}: {after:.6f} instead of {before:.6f} ({after - before:+.6f})")


def apply(
    export: Annotated[str, typer.Argument(metavar="EXPORT", help="The export that the update was made for.")],
    update: Annotated[str, typer.Argument(metavar="UPDATE", help="The folder that `export --since` has written.")],
    output: Folder,
    as_json: AsJson = False,
) -> None:
    """Write the export that an update leads to. The output may be EXPORT itself."""
    found = api.apply(export, update, output)
    print(json.dumps(found) if as_json else f"Wrote step {found['step']:,} to {output}: {show_bytes(found['bytes'])}")


def serve(
    run: Model,
    host: Annotated[
        str, typer.Option(help=f"The address to listen on. Any but loopback needs ${TOKEN_VARIABLE} or --no-token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="With 0, a free port is chosen and printed.")] = 8000,
    no_token: Annotated[bool, typer.Option("--no-token", help="Answer other machines without a token.")] = False,
    catalogue: Annotated[
        str | None, typer.Option(metavar="DATA", help="Recommend among the items in these files, and not among all.")
    ] = None,
    memory: Annotated[
        str, typer.Option(metavar="SIZE", help="The memory for tables. The others are read from their files.")
    ] = "256MiB",
    threads: Annotated[int, typer.Option(min=1, metavar="N", help="The threads that score one request.")] = 1,
    max_body: Annotated[str, typer.Option(metavar="SIZE", help="The largest body of a request.")] = "8MiB",
    max_rows: Annotated[int, typer.Option(min=1, metavar="N", help="The most rows in a request.")] = Limits.max_rows,
    max_requests: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most requests that wait or are scored at a time.")
    ] = Limits.max_requests,
) -> None:
    """Answer requests for scores over HTTP. Given a run folder, follow its checkpoints."""
    from orchestrator.serving.server.listen import check_access, listen

    token = os.environ.get(TOKEN_VARIABLE) or None
    check_access(host, token, no_token)
    memory_bytes, max_body_bytes = _size("--memory", memory), _size("--max-body", max_body)
    with unwind_on_signals():
        listen(
            host,
            port,
            lambda: api.serving_app(
                run,
                token=token,
                catalogue=catalogue,
                memory_bytes=memory_bytes,
                threads=threads,
                max_body_bytes=max_body_bytes,
                max_rows=max_rows,
                max_requests=max_requests,
            ),
        )


def _size(flag: str, text: str) -> int:
    try:
        return parse_bytes(text)
    except ValueError as error:
        raise UserError(f"{flag} {text}: {error}.") from None
