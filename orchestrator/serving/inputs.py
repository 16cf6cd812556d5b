"""Data to score, which is often not written quite as the training data was: it may have a header, or lack the label."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from orchestrator.data.dialect import Dialect, FileStart, sniff
from orchestrator.data.files import absolute_path
from orchestrator.data.layout import Layout
from orchestrator.data.sources import Sources, survey
from orchestrator.errors import UserError
from orchestrator.job.data import Text
from orchestrator.job.load import load_job
from orchestrator.serving.export_reader import ExportReader

_ANEW = {"separator": None, "decimal": None, "encoding": None}


def layout_of(bundle: ExportReader, overrides: Sequence[str]) -> Layout:
    """The export's, but for what `--set` says of these files."""
    for override in overrides:
        if not override.startswith(("data.text.", "data.text=", "data.label=")):
            raise UserError(f"--set {override}: only data.text and data.label can differ from training.")
    data = load_job(bundle.job.model_dump(mode="json"), overrides).data
    if [label.type for label in data.label] != [label.type for label in bundle.job.data.label]:
        raise UserError("--set data.label: it needs as many labels as the model has, of the same types.")
    return replace(bundle.layout, labels=data.label, text=data.text, weight=None)


def find(
    data: str, layout: Layout, more: Sequence[str], absent: Collection[str], warn: Callable[[str], None]
) -> Sources:
    """Files with the layout's columns and `more`. Those without a header may lack the `absent` ones."""

    def adaptive(
        start: FileStart, text: Text, wanted: Sequence[str], numeric: Collection[str] | None, behavior_version: int
    ) -> Dialect | None:
        def read_as(**changes: Any) -> Dialect | None:
            return sniff(start, text.model_copy(update=changes), wanted, numeric, behavior_version)

        # A header that names the columns knows best, unless the job has said that it is to be replaced.
        for changes in () if text.header and text.names else ({}, _ANEW):
            with suppress(UserError):
                return read_as(names=(), header=True, **changes)
        dialect, fewer = read_as(), tuple(name for name in text.names if name not in absent or name in more)
        if (
            dialect is None
            or dialect.json_keys
            or len(fewer) == len(text.names)
            or dialect.most_fields >= len(text.names)
        ):
            return dialect
        lacks = dialect.most_fields == len(fewer)
        if dialect.short_rows and text.names[: len(fewer)] != fewer:
            taken = "to lack" if lacks else "to have"
            warn(
                f"Warning: the rows of {start.path} are short, and are taken {taken} the label. "
                "If not, set data.text.names."
            )
        return read_as(names=fewer) if lacks else dialect

    wanted = list(dict.fromkeys([*layout.columns, *more]))
    files = survey(absolute_path(data), "DATA", wanted, layout.text, layout.numeric_columns, adaptive, layout)
    if table := next((file.ignored_table for file in files if file.ignored_table), None):
        warn(
            f"Warning: {data} holds files of {table}. A model of behavior_version 1 reads them all, with any rows that "
            "were deleted or replaced. Score a copy in plain Parquet, or train a new model."
        )
    return Sources("DATA", files, layout)
