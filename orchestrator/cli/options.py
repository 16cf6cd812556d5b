"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.errors import UserError

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job file.")]
FILES = "A file, folder or glob of Parquet, CSV, TSV or JSON Lines files."
Run = Annotated[str, typer.Argument(metavar="RUN", help="The run folder.")]
Workers = Annotated[str | None, typer.Option(metavar="N|MIN:MAX", help="Overrides workers.min and workers.max.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, such as train.epochs=3."),
]
Address = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="The Ray cluster to join. Without one, a local Ray is started.")
]
Profile = Annotated[
    str | None,
    typer.Option(
        metavar="FILE|GPU", help="The hardware to plan for: a file from `calibrate`, or a GPU such as a100-80g."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Step = Annotated[int | None, typer.Option(help="Use the checkpoint of this step instead of the newest.")]
Edit = Annotated[
    int | None, typer.Option(help="Use this edit of the step's rows instead of the last. 0 is what training saved.")
]


def write_text(path: Path, text: str) -> None:
    try:
        path.write_text(text, "utf-8")
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}.") from None
