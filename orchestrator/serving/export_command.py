"""Implements `shardwise export` for each format and `shardwise apply`, and measures what quantizing saves and costs."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.checkpoint.history import NEWEST, Choice
from orchestrator.checkpoint.manifest import Manifest, Origin
from orchestrator.embeddings.builds import check_builds
from orchestrator.errors import UserError
from orchestrator.job.workload import table_specs
from orchestrator.serving import portable, quantize
from orchestrator.serving.export import export, with_checkpoint, write_export
from orchestrator.serving.export_folder import staged_export
from orchestrator.serving.stored_code import check_visible_source, code_notice
from orchestrator.store import FolderStore, Store

_FORMATS = ("safetensors", "dcp", *portable.FORMATS)


@dataclass(frozen=True)
class Options:
    """The options of `shardwise export` that say what to write."""

    precision: str | None = None
    #: The data on which to measure what quantizing costs.
    data: str | None = None
    file_format: str = "safetensors"
    #: The earlier export, if only an update is wanted.
    since: str | None = None
    graph_table_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.precision not in (None, *quantize.BITS) or self.file_format not in _FORMATS:
            raise UserError(f"An export is quantized to int8 or int4, and its format is one of {', '.join(_FORMATS)}.")
        if self.since and (self.data or self.file_format != "safetensors"):
            raise UserError("An update is for an ordinary export, and is not evaluated. Leave out --format and --eval.")
        if self.data and not self.precision:
            raise UserError("--eval measures what --quantize costs. Give both, or use `shardwise eval`.")
        if self.precision and self.file_format == "dcp":
            raise UserError("--quantize does not go with the format dcp. Leave out --format.")
        size = self.graph_table_bytes
        if size is not None and self.file_format not in portable.FORMATS:
            raise UserError("--graph-tables is for the formats onnx and pt2. Choose one of them, or leave it out.")
        if size is not None and (type(size) is not int or size < 0):
            raise UserError(f"--graph-tables is a number of bytes, such as 2**30, and not {size!r:.60}.")


def run_export(
    store: Store, folder: Path, choice: Choice, options: Options, warn: Callable[[str], None]
) -> dict[str, Any]:
    """Writes the export. Returns its `step` and `bytes`, and what has been measured on the way."""
    if options.since:
        manifest, measured = _export_update(store, folder, choice, options.since, options.precision, warn)
    elif options.file_format in portable.FORMATS:
        manifest, measured = _export_graphs(store, folder, choice, options, warn)
    elif options.precision:
        manifest, measured = _export_quantized(store, folder, choice, options, warn, "The export itself is complete.")
    else:
        finish = _as_dcp if options.file_format == "dcp" else lambda _: None
        manifest, measured = export(store, folder, choice, warn, finish), {}
    if choice == NEWEST and manifest.eval_state and manifest.eval_state.best_step != manifest.step:
        warn(f"This is the newest checkpoint. Step {manifest.eval_state.best_step:,} was evaluated better: use --best.")
    return {"step": manifest.step, "bytes": _size_bytes(folder)} | measured


def run_apply(export_location: str, update_location: str, folder: Path) -> dict[str, Any]:
    """Writes the export that an update leads to. Returns its `step` and `bytes`."""
    from orchestrator.serving.export_reader import ExportReader
    from orchestrator.serving.updates.apply import Update

    update = Update(update_location, ExportReader(export_location))
    if update.location == str(folder.resolve()):
        raise UserError(f"The export would replace the update {update_location}. Give a new or empty folder to -o.")
    step = update.write(folder).step
    return {"step": step, "bytes": _size_bytes(folder)}


def _export_update(
    store: Store, folder: Path, choice: Choice, since: str, precision: str | None, warn: Callable[[str], None]
) -> tuple[Manifest, dict[str, Any]]:
    from orchestrator.serving.export_reader import ExportReader
    from orchestrator.serving.updates.write import UpdateWriter

    base = ExportReader(since)
    if base.store.location == str(folder.resolve()):
        raise UserError(f"The update would replace {since}, which it is for. Give a new or empty folder to -o.")
    if precision and quantize.BITS[precision] != base.bits:
        form = f"in int{base.bits}" if base.bits else "not quantized"
        raise UserError(f"{since} is {form}, and an update has the form of its export. Leave out --quantize.")
    if base.bits:
        check_builds("cpu")
    base.verify(with_code=True)
    measured = {"base_step": base.step}

    def write(manifest: Manifest) -> None:
        for left in staged.iterdir():  # from a newer checkpoint that has turned out to be damaged
            left.unlink()
        writer = UpdateWriter(base, manifest, staged)
        write_export(store, manifest, writer, base.bits)
        measured["changed_rows"] = writer.changed_rows

    with staged_export(folder) as staged:
        return with_checkpoint(store, choice, warn, write), measured


def _export_graphs(
    store: Store, folder: Path, choice: Choice, options: Options, warn: Callable[[str], None]
) -> tuple[Manifest, dict[str, Any]]:
    from orchestrator.serving.portable import convert, formats

    formats.prepare(options.file_format)
    with staged_export(folder) as staged:
        ordinary = staged.with_name("ordinary")
        measured: dict[str, Any] = {}
        if options.precision:
            manifest, measured = _export_quantized(store, ordinary, choice, options, warn, "Nothing was exported.")
            del measured["unquantized_bytes"]
        else:
            manifest = export(store, ordinary, choice, warn)
        check_visible_source(store, manifest.origin)
        if notice := code_notice(store.location, manifest.origin.job, manifest.origin.model_source is not None):
            warn(notice)
        table_bytes = portable.DEFAULT_TABLE_BYTES if options.graph_table_bytes is None else options.graph_table_bytes
        difference = convert.write_graphs(ordinary, staged, options.file_format, table_bytes, warn)
    return manifest, measured | {"largest_difference": difference}


def _as_dcp(folder: Path) -> None:
    from orchestrator.serving.interop import to_distributed_checkpoint

    to_distributed_checkpoint(folder)


def _size_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def _export_quantized(
    store: Store, folder: Path, choice: Choice, options: Options, warn: Callable[[str], None], outcome: str
) -> tuple[Manifest, dict[str, Any]]:
    """Returns the manifest, and the size and metrics with and without quantizing, which a temporary copy provides.

    `outcome` ends the error if the data to measure on cannot be read.
    """
    from orchestrator.serving.temporary_export import scratch_store

    check_builds("cpu")
    bits, data = quantize.BITS[str(options.precision)], options.data
    with ExitStack() as stack:
        unquantized: FolderStore | None = None

        def write(manifest: Manifest) -> None:
            nonlocal unquantized
            if _evaluation_data(manifest.origin, data):
                check_visible_source(store, manifest.origin)
                unquantized = unquantized or stack.enter_context(scratch_store())
            write_export(store, manifest, FolderStore(staged), bits, unquantized)

        with staged_export(folder) as staged:
            manifest = with_checkpoint(store, choice, warn, write)

        cost: dict[str, Any] = {"unquantized_bytes": _size_bytes(folder) + _saved_bytes(manifest.origin, bits)}
        try:
            cost |= _compare(folder, unquantized, _evaluation_data(manifest.origin, data), warn)
        except UserError as error:
            if data:
                raise UserError(f"{error}\n  {outcome}") from None
            warn(f"Warning: what quantizing costs was not measured: {error} Give data to --eval.")
    return manifest, cost


def _saved_bytes(origin: Origin, bits: int) -> int:
    tables = table_specs(origin.job)
    unquantized_bytes = sum(table.rows * table.dim * (2 if table.half else 4) for table in tables)
    return unquantized_bytes - sum(table.rows * quantize.row_bytes(table.dim, bits) for table in tables)


class _EvaluationData(NamedTuple):
    paths: tuple[str, ...]
    first_row: int = 0
    condition: str | None = None


def _evaluation_data(origin: Origin, given: str | None) -> _EvaluationData | None:
    """Returns the rows to measure on, if there are any. A run on streamed data may not know where its own begin."""
    settings = origin.job.data
    if given:
        return _EvaluationData((given,))
    if settings.eval:
        return _EvaluationData(settings.paths_of("eval"), 0, settings.filter_of("eval"))
    if settings.eval_fraction and origin.train_rows:
        return _EvaluationData(settings.paths_of("train"), origin.train_rows, settings.filter)
    if origin.job.task.holdout == "last" and not settings.eval_fraction:
        return _EvaluationData(settings.paths_of("train"), 0, settings.filter)
    return None


def _compare(
    folder: Path, unquantized: FolderStore | None, data: _EvaluationData | None, warn: Callable[[str], None]
) -> dict[str, Any]:
    """Evaluates the quantized and the unquantized export on the same data."""
    from orchestrator.serving.scoring import Scoring

    if data is None or unquantized is None:
        raise UserError("the run has no evaluation data.")

    def metrics_of(scoring: Scoring) -> dict[str, Any]:
        return scoring.evaluate(data.paths, first_row=data.first_row, condition=data.condition)

    return {
        "metrics": metrics_of(Scoring(str(folder), warn)),
        # The copy has the same code and the same data, so it would only repeat the warnings.
        "unquantized_metrics": metrics_of(Scoring(unquantized.location, lambda _: None)),
    }
