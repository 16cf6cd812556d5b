"""`shardwise init`: a job file from a sample of the data."""

import json
import math
import os
import re
import textwrap
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.cli import defaults
from orchestrator.data import cells, columns
from orchestrator.data.decode import Skipped, decode
from orchestrator.data.dialect import CRITEO, Dialect
from orchestrator.data.guess import Guess, guess
from orchestrator.data.layout import MAX_TABLE_ROWS
from orchestrator.data.pieces import Piece, sample_pieces
from orchestrator.data.sources import estimated_rows, open_sources, survey
from orchestrator.errors import UserError
from orchestrator.job import strict_yaml
from orchestrator.job.data import Text
from orchestrator.job.load import validated
from orchestrator.job.schema import Job
from planner.units import counted

_SAMPLE_ROWS = 100_000
_NO = ("0", "false", "no", "n", "f", "none", "negative")
_YES = ("1", "true", "yes", "y", "t", "click", "clicked", "positive")


def draft(data: str, job_file: Path, label: dict[str, Any], text: Text, skip_bad_rows: int = 0) -> tuple[str, str]:
    """The job file's text, and a line on what was guessed. `label` has `name`, and what the flags say of it."""
    pattern = data if "://" in data else os.path.abspath(data)
    files = survey(pattern, "DATA", [label["name"]], text, None)
    pieces = list(sample_pieces(files, None, _SAMPLE_ROWS))
    skipped = Skipped(skip_bad_rows)
    for piece in pieces:
        skipped.add(piece.ragged, piece.describe_ragged)
    sample, dialect = _joined(pieces), files[0].dialect
    if not sample or not len(sample[label["name"]]):
        raise UserError(f"{data} has no rows.")
    rows = max(estimated_rows(files), len(sample[label["name"]]))
    label = _label(label, labels := sample.pop(label["name"]), dialect)
    guesses = {name: guess(name, values, dialect, rows) for name, values in sample.items()}
    everywhere = {*sample, label["name"]}
    names = (name for piece in pieces for name in piece.batch.schema.names)
    guesses |= {name: Guess("skip", "not in every file") for name in names if name not in everywhere}
    if dialect and dialect.names == CRITEO:
        guesses |= {name: Guess("dense") for name in CRITEO[1:14]}
    roles = {role: {name: one for name, one in guesses.items() if one.role == role} for role in ("dense", "id", "skip")}
    if not roles["id"]:
        raise UserError(f"{data} seems to have no column of ids, and so nothing for an embedding table to learn.")

    path = data if "://" in data else os.path.relpath(os.path.realpath(data), job_file.parent.resolve())
    path = os.path.abspath(data) if path.startswith("../../") else path
    lines = [f"# Guessed by `shardwise init` from about {rows:,} rows. Change whatever it got wrong.", "data:"]
    lines += [f"  train: {_yaml(path)}", "  eval_fraction: 0.1  # the last tenth of the rows"][: 1 + (rows >= 10)]
    lines.append(f"  label: {_yaml(label if len(label) > 1 else label['name'])}")
    if settings := text.model_dump(mode="json", exclude_defaults=True):
        lines.append(f"  text: {_yaml(settings)}")
    if skip_bad_rows:
        lines.append(f"  skip_bad_rows: {skip_bad_rows}")
    transforms = {name: defaults.dense_transform(sample[name], one.transform) for name, one in roles["dense"].items()}
    lines += _dense_lines(transforms) + _skipped_lines(roles["skip"]) + _table_lines(roles["id"])
    lines += ["", *defaults.training_lines(rows, len(roles["id"]), eval_fraction=0.1 if rows >= 10 else 0)]
    lines.append("workers: {min: 1, max: 1}  # `shardwise plan --workers 1:8` shows whether more would be faster")
    content = "\n".join(lines) + "\n"
    clicks = _rehearse(content, pattern, label["name"], labels)
    summary = f"{counted(len(roles['id']), 'table')}, {counted(len(roles['dense']), 'dense column')}, {clicks}"
    if roles["skip"]:
        summary += "; left out " + ", ".join(f"{name} ({one.why})" for name, one in roles["skip"].items())
    for name, one in guesses.items():
        if one.doubt:
            summary += f".\nWarning: {name} is not dense: {one.doubt}. Mend it, or see --missing and --decimal"
    return content, summary


def _joined(pieces: list[Piece]) -> dict[str, pa.Array]:
    """The columns that all files have, in a type that holds each file's."""
    pieces = [piece for piece in pieces if len(piece.batch)]
    names = [
        n for n in (pieces[0].batch.schema.names if pieces else []) if all(n in p.batch.schema.names for p in pieces)
    ]
    joined = {}
    for name in names:
        parts = [pa.table({name: piece.batch[name]}) for piece in pieces]
        try:
            joined[name] = pa.concat_tables(parts, promote_options="permissive")[name].combine_chunks()
        except pa.ArrowException:
            joined[name] = pa.concat_arrays(
                [part[name].combine_chunks() for part in parts if part.schema == parts[0].schema]
            )
    return joined


def _label(label: dict[str, Any], values: pa.Array, dialect: Dialect | None) -> dict[str, Any]:
    name = label["name"]
    if "threshold" in label:
        return label
    try:
        words = columns.as_words(cells.as_ids(values, dialect) if dialect else values, lower=False).drop_null()
    except columns.BadValueError as error:
        raise UserError(f"The label {name}: {error}.") from None
    seen = [word for word, _ in Counter(words.to_pylist()).most_common()]
    shown = ", ".join(sorted(seen)[:12]) + ", ..." * (len(seen) > 12)
    if len(seen) < 2:
        raise UserError(f"The label {name} is {f'always {shown}' if seen else 'empty'}, so there is nothing to learn.")
    if "positive" in label:
        if not {word.lower() for word in label["positive"]} & {word.lower() for word in seen}:
            raise UserError(f"--positive: {name} is never {label['positive'][0]}. It holds: {shown}.")
        return label
    if {word.lower() for word in seen} <= {"0", "1", "true", "false"}:
        return label
    if len(seen) > 2:
        raise UserError(
            f"The label {name} holds {shown}. Say which count as clicks: --threshold 8 for those from 8 on, or "
            "--positive VALUE."
        )
    numbers = all(re.fullmatch(r"-?\d+", word) for word in seen)
    positive = max(seen, key=int) if numbers else max(seen[::-1], key=_sounds_positive)
    return label | {"positive": positive, "negative": seen[seen[0] == positive]}


def _sounds_positive(word: str) -> int:
    return (word.lower() in _YES) - (word.lower() in _NO)


def _rehearse(content: str, data: str, name: str, labels: pa.Array) -> str:
    """Read the sample as `train` would, so that what it would refuse is refused now. Says which labels are clicks."""
    document, _ = strict_yaml.parse(content, "the draft")
    document["data"]["train"] = data
    sources = open_sources(validated(Job, document, lambda _: "the draft"), "train")
    skipped = Skipped(sources.layout.skip_bad_rows)
    pieces = sample_pieces(sources.files, sources.layout.columns, _SAMPLE_ROWS)
    share = np.concatenate([decode(piece, sources.layout, skipped)[0][0] for piece in pieces]).mean()
    if share in (0, 1):
        raise UserError(f"That makes the label {name} always {share:.0f}, so there is nothing to learn.")
    if not (positive := sources.layout.labels[0].positive):
        return f"{share:.1%} clicks"
    words = columns.as_words(labels, lower=False).drop_null().unique().to_pylist()
    others = [word for word in words if word.lower() not in map(str.lower, positive)]
    return f"{share:.1%} clicks ({', '.join(positive)}, and not {', '.join(others[:8])})"


def _dense_lines(transforms: dict[str, str | dict[str, int]]) -> list[str]:
    lines = [f"  dense: {_yaml(list(transforms))}"] if transforms else []
    stated = [f"    {_yaml(name)}: {_yaml(how)}" for name, how in transforms.items() if how != "log1p"]
    if stated:
        lines += ["  transforms:", *stated]
    return lines


def _skipped_lines(skipped: dict[str, Guess]) -> list[str]:
    by_reason = defaultdict(list)
    for name, one in skipped.items():
        by_reason[one.why].append(_yaml(name))
    notes = (f"Left out, as {why}: {', '.join(names)}" for why, names in by_reason.items())
    return [f"  # {line}" for note in notes for line in textwrap.wrap(note, 100)]


def _table_lines(ids: dict[str, Guess]) -> list[str]:
    lines = ["", "embedding_dim: 16", "tables:  # with more rows than ids, so that few ids share one"]
    for name, one in ids.items():
        wanted = max(min(20 * one.distinct, 2 * one.distinct + 10**6), 1000)
        unit = 10 ** int(math.log10(wanted))
        settings = {"rows": min(-(-wanted // unit) * unit, MAX_TABLE_ROWS)}
        more = ({"separator": one.separator} if one.separator else {}) | ({"pooling": "mean"} if one.is_list else {})
        lines.append(f"  {_yaml(name)}: {_yaml(settings | more)}  # about {counted(one.distinct, 'id')}")
    return lines


def _yaml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_yaml(key)}: {_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_yaml, value)) + "]"
    if (
        isinstance(value, str)
        and re.fullmatch(r"[A-Za-z_/][\w./-]*", value)
        and value.lower() not in ("true", "false", "null")
    ):
        return value
    return (
        f"{value:_}"
        if type(value) is int
        else json.dumps(value, ensure_ascii=isinstance(value, str) and not value.isprintable())
    )
