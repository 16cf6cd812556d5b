"""The commands that come before a job: `sequences` and `init`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from orchestrator.cli.options import FILES, write_text
from orchestrator.errors import UserError, warn
from orchestrator.signals import unwind_on_signals
from planner.units import counted

if TYPE_CHECKING:
    from orchestrator.job.data import Text

Names = Annotated[str | None, typer.Option(metavar="A,B,C", help="The column names, for a file with no header.")]
Separator = Annotated[str | None, typer.Option(help="The field separator. By default it is detected.")]
Decimal = Annotated[
    str | None, typer.Option(metavar=".|,", help="The decimal mark, if it cannot be detected from the file.")
]
Encoding = Annotated[str | None, typer.Option(help="The text encoding. By default it is detected.")]
Missing = Annotated[
    list[str] | None, typer.Option(metavar="VALUE", help="A cell value that means missing. May be repeated.")
]
NoQuotes = Annotated[bool, typer.Option("--no-quotes", help="Treat quotes as ordinary characters.")]
ShortRows = Annotated[bool, typer.Option("--short-rows", help="Allow rows that lack their last fields.")]
Skip = Annotated[int, typer.Option(min=0, metavar="N", help="Skip up to N rows that cannot be read.")]


def sequences(
    log: Annotated[str, typer.Argument(metavar="LOG", help=FILES)],
    user: Annotated[str, typer.Option(metavar="COLUMN", help="The column of each event's user.")],
    item: Annotated[str, typer.Option(metavar="COLUMN", help="The column of each event's item.")],
    time: Annotated[str, typer.Option(metavar="COLUMN", help="The column of each event's time.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="FOLDER", help="The folder to write: new or empty.")],
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Keep this column too. May be repeated.")
    ] = None,
    pairs: Annotated[
        bool, typer.Option("--pairs", help="For retrieval: a row for each event, with the items before it.")
    ] = False,
    max_length: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Keep the last N events of a user, or of a training pair's history."),
    ] = None,
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Distribute the work over this Ray cluster.")
    ] = None,
    names: Names = None,
    separator: Separator = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    missing: Missing = None,
    no_quotes: NoQuotes = False,
    short_rows: ShortRows = False,
    skip_bad_rows: Skip = 0,
) -> None:
    """Turn a log of events into a row for each user, with that user's items in the order of their times."""
    from orchestrator.cluster.sequences import write_sequences
    from orchestrator.data.event_log import Settings

    text = _text("sequences", names, separator, decimal, encoding, missing, no_quotes, short_rows)
    settings = Settings(user, item, time, tuple(keep or ()), pairs, max_length)
    with unwind_on_signals():
        found = write_sequences(log, output, settings, text, skip_bad_rows, address, warn)
    print(f"Wrote {output}: {counted(found['users'], 'user')} with {counted(found['events'], 'event')}.")
    if found["one_event"]:
        print(f"Users with only one event, which is too few to predict from: {found['one_event']:,}.")
    if found["cut"]:
        print(f"Users whose oldest events were left out: {found['cut']:,}.")
    print(f"Next: shardwise init {output} --task {'retrieval' if pairs else 'next_item'} -o job.yaml")


def init(
    data: Annotated[str, typer.Argument(metavar="DATA", help=FILES)],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="JOB", help="The job file to write.")],
    label: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN", help="The column to predict. Without a header, the columns are named c1, c2 and so on."
        ),
    ] = None,
    positive: Annotated[
        list[str] | None, typer.Option(metavar="VALUE", help="A label value that counts as a click. May be repeated.")
    ] = None,
    threshold: Annotated[float | None, typer.Option(help="Label values of at least this count as clicks.")] = None,
    multiclass: Annotated[bool, typer.Option("--multiclass", help="Each value of the label is a class.")] = False,
    task: Annotated[
        Literal["ranking", "retrieval", "next_item"] | None,
        typer.Option(help="What to learn. With --label, it is ranking."),
    ] = None,
    item: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column of the items to find.")] = None,
    time: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column of the events' times.")] = None,
    seen: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="For retrieval: the items that a row has seen before.")
    ] = None,
    item_features: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="For retrieval: the columns that describe the item.")
    ] = None,
    names: Names = None,
    separator: Separator = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    missing: Missing = None,
    no_quotes: NoQuotes = False,
    short_rows: ShortRows = False,
    skip_bad_rows: Skip = 0,
) -> None:
    """Write a job file that is ready to train, from a sample of the data."""
    from orchestrator.cli import drafting, retrieval_drafting
    from orchestrator.data.event_log import Settings

    if os.path.lexists(output):
        raise UserError(f"{output} exists, and is left as it is. Give another name to -o.")
    text = _text("init", names, separator, decimal, encoding, missing, no_quotes, short_rows)
    if task is None and label is None and (written := Settings.of_folder(data)):
        task = "retrieval" if written.pairs else "next_item"
    if task == "retrieval" or task == "next_item":
        if label or positive or threshold is not None or multiclass:
            raise UserError(f"A {task} task has no label. Leave out --label, --positive, --threshold and --multiclass.")
        roles = retrieval_drafting.Roles(task, item, time, seen, tuple(_split(item_features)))
        content, summary = retrieval_drafting.draft(data, output, roles, text, skip_bad_rows)
    elif label and (item or time or seen or item_features):
        raise UserError("--item, --time, --seen and --item-features are for a task without a label. Leave them out.")
    elif label is None:
        raise UserError(
            "Give --label, the column to predict. Or give --task retrieval or --task next_item, to find items."
        )
    else:
        content, summary = drafting.draft(
            data, output, _label(label, positive, threshold, multiclass), text, skip_bad_rows
        )
    write_text(output, content)
    print(f"Wrote {output}: {summary}.\nNext: shardwise train {output} --run-dir run")


def _label(name: str, positive: list[str] | None, threshold: float | None, multiclass: bool) -> dict[str, object]:
    from orchestrator.job.data import Label
    from orchestrator.job.load import validated

    given = {"name": name, "positive": positive, "threshold": threshold}
    options: dict[str, object] = {key: value for key, value in given.items() if value is not None}
    validated(Label, options, lambda _: "init")
    if multiclass and len(options) > 1:
        raise UserError("--multiclass makes each value a class of its own. Leave out --positive and --threshold.")
    return options | {"type": "multiclass"} if multiclass else options


def _text(
    command: str,
    names: str | None,
    separator: str | None,
    decimal: str | None,
    encoding: str | None,
    missing: list[str] | None,
    no_quotes: bool,
    short_rows: bool,
) -> "Text":
    from orchestrator.job.data import Text
    from orchestrator.job.load import validated

    options: dict[str, object] = {
        "names": _split(names),
        "separator": separator,
        "decimal": decimal,
        "short_rows": short_rows or None,
        "encoding": encoding,
        "missing": missing or [],
        "quotes": not no_quotes,
    }
    return validated(Text, options, lambda _: command)


def _split(names: str | None) -> list[str]:
    return [name.strip() for name in names.split(",")] if names else []
