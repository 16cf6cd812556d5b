"""Implements `eval`, `predict`, `recommend` and `embed`, which run an export over files, in this process or on Ray.

The files are divided into *stripes*, which are ranges that can be read independently. Each stripe is one task.
"""

import functools
import math
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.checkpoint.history import NEWEST, Choice
from orchestrator.data import groups
from orchestrator.data.bags import Bags
from orchestrator.data.data_file import Span
from orchestrator.data.decode import SKIP_BY_FLAG, Skipped, decode, decode_good_rows
from orchestrator.data.layout import Layout
from orchestrator.data.pieces import read_pieces
from orchestrator.data.sources import Sources
from orchestrator.errors import UserError
from orchestrator.job.schema import Job
from orchestrator.parallel import TaskMap, run_locally
from orchestrator.serving import inputs
from orchestrator.serving.export_reader import ExportReader
from orchestrator.serving.kept_columns import cast_exactly, common_schema, read_with_kept
from orchestrator.serving.mismatch import IdCounts, show_shares, warn_of_file_kind, warn_of_unknown_ids
from orchestrator.serving.outputs import Output, as_vector_column
from orchestrator.serving.sides import check_finds_items
from orchestrator.serving.temporary_export import as_export
from orchestrator.store.output import check_writable, staged_file
from orchestrator.tasks.metrics import add_batch, new_metrics, summarize
from orchestrator.tasks.own_metrics import OwnMetrics, with_own_metrics
from orchestrator.tasks.retrieval.metrics import RecallMetrics, warning_about_repeats

if TYPE_CHECKING:
    from orchestrator.serving.scorer import Scorer

_BAD_ROW_ADVICE = (
    "\n  If this file is written another way, `eval` and `predict` take --set data.text.KEY=VALUE and --set "
    "'data.label={name: ..., positive: ...}'. Or their --skip-bad-rows N skips such rows."
)
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl")
_ROW_GROUP_ROWS = 2**18


def in_this_process() -> AbstractContextManager[TaskMap]:
    return nullcontext(run_locally)


@dataclass(frozen=True)
class Scoring:
    """The options that these commands share."""

    #: A run folder or an export.
    location: str
    warn: Callable[[str], None]
    choice: Choice = NEWEST
    #: It is called only once the data and the output have been checked.
    start_workers: Callable[[], AbstractContextManager[TaskMap]] = in_this_process
    #: Whether the workers are on other machines, which must see the export too.
    on_cluster: bool = False
    #: The number of bad rows to skip. None allows as many as the job did.
    skip_bad_rows: int | None = None
    #: Overrides of data.text and data.label, each as KEY=VALUE.
    overrides: Sequence[str] = ()

    def evaluate(
        self, paths: Sequence[str], user_column: str | None = None, first_row: int = 0, condition: str | None = None
    ) -> dict[str, Any]:
        """Returns the metrics of a run's result and `unknown_ids`.

        They are over the good rows that meet the SQL `condition`, from the one numbered `first_row` on.
        """

        def find_data(reader: ExportReader) -> Sources:
            if user_column and reader.job.task.finds_items:
                raise UserError(f"A {reader.job.task.type} model has no AUC. Leave out the user's column.")
            layout = replace(self._layout(reader), user=user_column or reader.layout.user, filter=condition)
            return inputs.find(paths, layout, (), (), self.warn)

        ids = IdCounts()
        with (
            as_export(self.location, self.choice, self.on_cluster, self.warn, find_data) as (reader, sources),
            self.start_workers() as map_tasks,
        ):
            # A task cannot tell the number of its first row, or whether that row begins a group.
            stripes = [sum(sources.stripes, ())] if first_row or sources.layout.group else sources.stripes
            work = functools.partial(_evaluate, first_row=first_row)
            scores = dict(self._run(map_tasks, work, reader, sources, stripes, ids))
        by_label, own_metrics = zip(*(scores[number] for number in sorted(scores)), strict=True)
        if not any(stripe_scores[0].samples for stripe_scores in by_label):
            raise UserError(f"{', '.join(paths)} has no rows to evaluate on.{_what_a_row_needs(reader.job)}")
        shares = ids.shares(sources.layout)
        warn_of_unknown_ids(shares, self.warn)
        job = _with_labels_of(sources.layout, reader.job)
        metrics = with_own_metrics(summarize(job, list(by_label)), own_metrics)
        if warning := warning_about_repeats(job, metrics):
            self.warn(warning)
        return metrics | {"unknown_ids": shares}

    def write(self, kind: Output, data: str, output: Path, keep: Sequence[str] = ()) -> int:
        """Writes a row for each input row, in order, and returns their number."""
        keep = list(dict.fromkeys(keep))
        _check_output(output)

        def find_data(reader: ExportReader) -> Sources:
            if clash := [name for name in keep if name in kind.names(reader.job)]:
                raise UserError(
                    f"--keep {clash[0]}: the output has a column of that name already. Rename it in the data."
                )

            def find(kept: Sequence[str], path: str, layout: Layout) -> Sources:
                sources = inputs.find([path], layout, kept, [label.name for label in reader.job.data.label], self.warn)
                if any(os.path.realpath(output) == os.path.realpath(file.path) for file in sources.files):
                    raise UserError(f"{output} is one of the input's files. Give another name to -o.")
                return sources

            layout = self._layout(reader)
            return kind.find_inputs(
                reader.job, layout, data, functools.partial(find, keep), functools.partial(find, ())
            )

        ids = IdCounts()
        with (
            as_export(self.location, self.choice, self.on_cluster, self.warn, find_data) as (reader, sources),
            self.start_workers() as map_tasks,
            staged_file(output) as staged,
        ):
            parts = {}
            work = functools.partial(_output_table, kind=kind, keep=keep)
            for number, table in self._run(map_tasks, work, reader, sources, sources.stripes, ids):
                if table is not None and len(table):
                    parts[number] = staged.with_name(f"part-{number}")
                    pq.write_table(table, parts[number])
            if not parts:
                raise UserError(f"{data} has no row that can be read.")
            rows = _concatenate([parts[number] for number in sorted(parts)], staged)
        shares = ids.shares(sources.layout)
        self.warn(f"Unknown ids: {show_shares(shares)}")
        warn_of_unknown_ids(shares, self.warn)
        return rows

    def write_all_items(self, output: Path) -> int:
        """Writes the raw id and the vector of each item in the model's catalogue, and returns their number."""
        from orchestrator.serving.scorer import Scorer

        def check(reader: ExportReader) -> None:
            check_finds_items(reader.job)
            if reader.job.tables[reader.job.item_table].ids == "hash":
                raise UserError(
                    "The items' table has ids: hash, so the model does not know their ids. Give a file of them."
                )

        _check_output(output)
        with (
            as_export(self.location, self.choice, False, self.warn, check) as (reader, _),
            staged_file(output) as staged,
        ):
            parts: list[Path] = []
            for ids, vectors in Scorer.of_export(reader.store.location).retriever.all_items():
                parts.append(staged.with_name(f"part-{len(parts)}"))
                pq.write_table(pa.table({"item": ids, "vector": as_vector_column(vectors)}), parts[-1])
            if not parts:
                raise UserError("The model has no items yet.")
            return _concatenate(parts, staged)

    def _layout(self, reader: ExportReader) -> Layout:
        layout = inputs.layout_of(reader, self.overrides)
        return layout if self.skip_bad_rows is None else replace(layout, skip_bad_rows=self.skip_bad_rows)

    def _run(
        self,
        map_tasks: TaskMap,
        work: "_Work",
        reader: ExportReader,
        sources: Sources,
        stripes: Sequence[Sequence[Span]],
        ids: IdCounts,
    ) -> Iterator[tuple[int, Any]]:
        """Yields each stripe's number and result as they are ready, and adds its ids to `ids`."""
        warn_of_file_kind(reader, sources.files, self.warn)
        export = _Export(reader.store.location)
        tasks = [(work, export, sources.layout, number, spans) for number, spans in enumerate(stripes)]
        skipped = Skipped(sources.layout.skip_bad_rows)
        try:
            for number, result, stripe_skipped, stripe_ids in map_tasks(_score_stripe, tasks, lambda: None):
                skipped.add(stripe_skipped.count, stripe_skipped.first.strip)
                skipped.warnings |= stripe_skipped.warnings
                ids.merge(stripe_ids)
                yield number, result
        finally:
            _load.cache_clear()
        for warning in skipped.warnings.values():
            self.warn(warning)
        if skipped.count:
            self.warn(f"Warning: {skipped.count:,} bad rows were not scored. One of them: {skipped.first}.")


def _what_a_row_needs(job: Job) -> str:
    if job.task.sequence:
        return f" A row needs two or more items in {job.task.sequence}. `shardwise sequences` makes those from a log."
    return f" A row needs an item in {job.task.item}." if job.task.item else ""


def _check_output(output: Path) -> None:
    if output.suffix.lower() in _TEXT_SUFFIXES:
        raise UserError(f"The output is written as Parquet. Call the file {output.stem}.parquet.")
    check_writable(output, by_renaming=True)


@dataclass(frozen=True)
class _Export:
    location: str
    #: This differs for every command, so a process that has scored before does not reuse a stale cached model.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True)
class _Stripe:
    """What is needed to score one stripe, and what is counted on the way."""

    spans: Sequence[Span]
    layout: Layout
    model: "Scorer"
    trained_rows: dict[str, np.ndarray]
    skipped: Skipped
    ids: IdCounts


_Work = Callable[[_Stripe], Any]


@functools.lru_cache(1)
def _load(export: _Export) -> "tuple[Scorer, dict[str, np.ndarray]]":
    from orchestrator.serving.scorer import Scorer  # A process that only hands out tasks needs no torch.

    scorer = Scorer.of_export(export.location)
    return scorer, scorer.reader.trained_rows()


def _score_stripe(
    work: _Work, export: _Export, layout: Layout, number: int, spans: Sequence[Span]
) -> tuple[int, Any, Skipped, IdCounts]:
    model, trained_rows = _load(export)
    advice = SKIP_BY_FLAG if model.job.task.finds_items else _BAD_ROW_ADVICE
    stripe = _Stripe(spans, layout, model, trained_rows, Skipped(layout.skip_bad_rows, way_out=advice), IdCounts())
    result = work(stripe)
    return number, result, stripe.skipped, stripe.ids


def _with_labels_of(layout: Layout, job: Job) -> Job:
    """Returns the job with labels that are read as in the files to score, but have their names from training."""
    pairs = zip(layout.labels, job.data.label, strict=True)
    labels = tuple(label.model_copy(update={"name": trained.name}) for label, trained in pairs)
    return job.model_copy(update={"data": job.data.model_copy(update={"label": labels})})


def _evaluate(stripe: _Stripe, first_row: int) -> Any:
    model, layout = stripe.model, stripe.layout
    recall = RecallMetrics(model.job.evaluation.cutoffs)
    scores = new_metrics(_with_labels_of(layout, model.job))
    own_metrics = OwnMetrics()
    shift = np.zeros(model.job.data.outputs, np.float32)
    if first_row:  # These rows were held out of the training data, so their negatives are downsampled too.
        shift[0] = math.log(model.job.data.negative_rate)
    pieces = read_pieces(stripe.spans, layout.columns)
    decoded: Iterator[tuple[np.ndarray, list[Bags]]] = (decode(piece, layout, stripe.skipped) for piece in pieces)
    if layout.group:
        decoded = groups.in_whole_groups(decoded, stripe.spans, layout)
    rows_to_skip = first_row
    for floats, bags in decoded:
        start = min(rows_to_skip, floats.shape[1])
        rows_to_skip -= start
        bags = [replace(column, offsets=column.offsets[start:]) for column in bags]
        stripe.ids.add(stripe.layout, bags, stripe.trained_rows)
        if model.job.task.finds_items:
            model.retriever.add_metrics(recall, layout, floats[:, start:], bags)
            continue
        for batch in model.batches(stripe.layout, floats[:, start:], bags):
            add_batch(scores, model.logits(batch, own_metrics) - shift, batch)
    return [recall] if model.job.task.finds_items else scores, own_metrics


def _output_table(stripe: _Stripe, kind: Output, keep: Sequence[str]) -> pa.Table | None:
    """A bad row has null in the output's own columns."""
    from orchestrator.serving.threads import torch_threads

    tables = []
    for piece, columns in read_with_kept(stripe.spans, stripe.layout.columns, keep):
        good, floats, bags = decode_good_rows(piece, stripe.layout, stripe.skipped)
        stripe.ids.add(stripe.layout, bags, stripe.trained_rows)
        places = np.full(len(piece.batch), -1)
        places[piece.numbers.searchsorted(good.numbers)] = np.arange(len(good.numbers))
        with torch_threads(None, len(good.numbers)):  # as in `Model`, so that both round alike
            own = kind.columns(stripe.model, stripe.layout, floats, bags)
        for name, values in zip(kind.names(stripe.model.job), own, strict=True):
            columns[name] = values.take(pa.array(places, mask=places < 0))
        tables.append(pa.table(columns))
    if not tables:
        return None
    schema = common_schema(table.schema for table in tables)
    return pa.concat_tables(cast_exactly(table, schema) for table in tables)


def _concatenate(parts: Sequence[Path], output: Path) -> int:
    """Writes the Parquet files in `parts` as one file, and returns its number of rows."""
    schema = common_schema(map(pq.read_schema, parts))
    with pq.ParquetWriter(output, schema) as writer:
        for part in parts:
            with pq.ParquetFile(part) as file:
                for batch in file.iter_batches(_ROW_GROUP_ROWS):
                    writer.write_table(cast_exactly(pa.table(batch), schema))
    return pq.read_metadata(output).num_rows
