"""The `shardwise rows` commands. Each calls the corresponding method of `RowStore`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import AsJson, Edit, Run, Step
from orchestrator.errors import UserError

if TYPE_CHECKING:
    from orchestrator.rows.client import RowStore

app = typer.Typer(help="Read and change rows by key, in a checkpoint or a running job.", no_args_is_help=True)

Table = Annotated[str, typer.Argument(metavar="TABLE", help="The table's name.")]
Pairs = Annotated[list[str] | None, typer.Argument(metavar="KEY=V1,V2,...", help="A key and its vector.")]
File = Annotated[str, typer.Argument(metavar="FILE", help="A Parquet file.")]
_DASHES = "Put -- before keys that start with a minus sign."


@app.command("list")
def list_tables(run: Run, as_json: AsJson = False) -> None:
    """List the tables."""
    if not (tables := _open(run).tables()):
        raise UserError(f"{run} holds no table. Give the --run-dir of a run that has saved, or create one.")
    if as_json:
        print(json.dumps([asdict(table) for table in tables]))
        return
    for table in tables:
        line = f"{table.name}: {table.rows:,} rows of {table.dim}, ids {table.ids}, optimizer {table.optimizer}"
        print(line if table.in_model else f"{line}, created")


@app.command()
def create(
    run: Run,
    table: Table,
    rows: Annotated[int, typer.Option(help="The number of rows.")],
    dim: Annotated[int, typer.Option(help="The embedding dimension.")],
    ids: Annotated[str, typer.Option(metavar="hash|index|exact", help="How keys map to rows.")] = "hash",
    optimizer: Annotated[
        str, typer.Option(metavar="TYPE", help="The optimizer that `apply` uses.")
    ] = "rowwise_adagrad",
    lr: Annotated[float | None, typer.Option(help="The optimizer's learning rate.")] = None,
    precision: Annotated[str, typer.Option(metavar="fp32|fp16", help="The precision of the weights.")] = "fp32",
    seed: Annotated[int, typer.Option(help="The seed of the initial weights.")] = 0,
) -> None:
    """Create a table that is not part of the model, in a run folder or a new folder."""
    _open(run).create(table, rows, dim, ids, seed, optimizer={"type": optimizer, "lr": lr}, precision=precision)


@app.command(epilog=_DASHES)
def read(
    run: Run,
    table: Table,
    keys: Annotated[list[str] | None, typer.Argument(metavar="KEY...")] = None,
    step: Step = None,
    edit: Edit = None,
) -> None:
    """Print each key's row, as a line of JSON."""
    for key, row in zip(keys or [], _open(run, step, edit).read(table, keys or []), strict=True):
        print(json.dumps({"id": key, "vector": [float(str(value)) for value in row]}))


@app.command(epilog=_DASHES)
def write(run: Run, table: Table, pairs: Pairs = None, step: Step = None) -> None:
    """Set each key's row to the given vector."""
    _open(run, step).write(table, *_parsed(pairs or []))


@app.command(epilog=_DASHES)
def apply(run: Run, table: Table, pairs: Pairs = None, step: Step = None) -> None:
    """Apply gradients through the table's optimizer."""
    _open(run, step).apply(table, *_parsed(pairs or []))


@app.command()
def save(run: Run, table: Table, file: File, step: Step = None, edit: Edit = None) -> None:
    """Write a table to a file of ids and vectors."""
    _open(run, step, edit).save(table, file)


@app.command()
def load(
    run: Run,
    table: Table,
    file: File,
    id_column: Annotated[str | None, typer.Option(help="The file's column of ids.")] = None,
    vector_column: Annotated[str | None, typer.Option(help="The file's column of vectors.")] = None,
    step: Step = None,
) -> None:
    """Set rows from a file of ids and vectors."""
    _open(run, step).load(table, file, id_column, vector_column)


def _open(run: str, step: int | None = None, edit: int | None = None) -> "RowStore":
    from orchestrator.rows.client import RowStore

    return RowStore(run, step, edit)


def _parsed(pairs: list[str]) -> tuple[list[str], list[list[float]]]:
    """Parse KEY=V1,V2,... arguments into the keys and their vectors."""
    keys = []
    rows = []
    for pair in pairs:
        key, equals, values = pair.rpartition("=")
        try:
            rows.append([float(value) for value in (values if equals else "").strip("[]").split(",")])
        except ValueError:
            raise UserError(f"{pair}: write a key and its numbers, such as u7=0.5,-1,0.") from None
        keys.append(key)
    return keys, rows
