"""Writes a checkpoint as an export: one unsharded model in safetensors files, with how raw ids map to rows."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import xxhash

from orchestrator.checkpoint import tensorfile
from orchestrator.checkpoint.history import NEWEST, Choice, History
from orchestrator.checkpoint.manifest import Manifest
from orchestrator.checkpoint.reader import read_file
from orchestrator.checkpoint.scan import WeightScan
from orchestrator.checkpoint.tensorfile import Entry
from orchestrator.data.vocabulary import as_one_file
from orchestrator.job.data import HOW_STREAMED, WHICH_ROWS
from orchestrator.job.schema import Job
from orchestrator.job.workload import table_specs
from orchestrator.serving import quantize
from orchestrator.serving.export_folder import DESCRIPTION, staged_export
from orchestrator.serving.trained_rows import TrainedRows
from orchestrator.store import Chunks, FolderStore, Store
from orchestrator.vocabularies import vocabulary_of
from planner.plan import Rows
from planner.specs import TableSpec

VERSION = 1
DENSE = "dense.safetensors"
_CHUNK_BYTES = 2**26


class Target(Protocol):
    """Receives an export's files, of which the description is the last. A `Store` is one."""

    def put(self, key: str, chunks: Chunks) -> None:
        """A table's chunks are its header, and then whole rows."""


def with_checkpoint(
    store: Store, choice: Choice, warn: Callable[[str], None], use: Callable[[Manifest], None]
) -> Manifest:
    """Calls `use` with the chosen checkpoint and returns its manifest. `History.use` may retry with another one."""

    def used(manifest: Manifest) -> Manifest:
        use(manifest)
        return manifest

    return History(store, warn).use(choice, used)


def export(
    store: Store,
    folder: Path,
    choice: Choice = NEWEST,
    warn: Callable[[str], None] = print,
    finish: Callable[[Path], None] = lambda _: None,
) -> Manifest:
    """Writes the whole export or nothing. `finish` may change the staged files before they are moved to `folder`."""
    with staged_export(folder) as staged:
        target = FolderStore(staged)
        manifest = with_checkpoint(store, choice, warn, lambda manifest: write_export(store, manifest, target))
        finish(staged)
    return manifest


def write_export(
    store: Store, manifest: Manifest, target: Target, bits: int | None = None, unquantized: FolderStore | None = None
) -> None:
    """Writes an export to `target`, with the tables quantized to `bits` if that is given.

    If `unquantized` is given, the same pass over the checkpoint writes a second, unquantized export there.
    """
    described = describe(manifest)
    scan = WeightScan(store, manifest)
    checksums: dict[str, str] = {}

    def put(name: str, content: Callable[[], Chunks]) -> None:
        target.put(name, with_checksum(name, content(), checksums))
        if unquantized is not None:
            unquantized.put(name, content(), durable=False)

    for number, table in enumerate(table_specs(manifest.origin.job)):
        entry = described["tables"][table.name]
        trained = TrainedRows(manifest.origin.job, table)
        with ExitStack() as stack:
            copy = stack.enter_context(open(unquantized.root / entry["file"], "wb")) if unquantized else None
            chunks = _table_chunks(scan, manifest, table, bits, trained, copy)
            target.put(entry["file"], with_checksum(entry["file"], chunks, checksums))
        if (bitmap := trained.bitmap()) is not None:
            entry["trained_rows"] = f"trained-{number}.bits"
            put(entry["trained_rows"], partial(list, [bitmap.data]))
        if ids := manifest.origin.ids.get(table.name):
            put(entry["vocabulary"], partial(as_one_file, vocabulary_of(store.location, ids).with_rows))
    small_files = {DENSE: dense_weights(store, manifest)}
    if manifest.origin.catalogue:
        small_files[described["catalogue"]] = read_file(store, manifest.origin.catalogue)
    if manifest.origin.model_code:
        small_files |= manifest.origin.model_code.files
    for name, content in small_files.items():
        put(name, partial(list, [content]))

    described["files"] = sorted(checksums)
    target.put(DESCRIPTION, [as_json(described | {"bits": bits, "checksums": checksums})])
    if unquantized is not None:
        unquantized.put(DESCRIPTION, [as_json(described)], durable=False)


def as_json(described: dict[str, Any]) -> bytes:
    return json.dumps(described, indent=2).encode()


def dense_weights(store: Store, manifest: Manifest) -> bytes:
    """Returns the content of an export's `dense.safetensors`, which is the checkpoint's without the optimizer."""
    state = tensorfile.raw_tensors(read_file(store, manifest.dense)) if manifest.dense else {}
    dense = {name: tensor for name, tensor in state.items() if not name.startswith("optimizer.")}
    header = tensorfile.header({name: entry for name, (entry, _) in dense.items()})
    return b"".join([header, *(data for _, data in dense.values())])


def with_checksum(name: str, chunks: Chunks, checksums: dict[str, str]) -> Chunks:
    """Passes a file's chunks on. After the last, `checksums` has their XXH3-64 under `name`."""
    digest = xxhash.xxh3_64()

    def passed_on() -> Iterator[bytes | memoryview]:
        for chunk in chunks:
            digest.update(chunk)
            yield chunk
        checksums[name] = digest.hexdigest()

    return list(passed_on()) if isinstance(chunks, list) else passed_on()  # a store can retry only a list


def chunks_of(table: TableSpec, memory_bytes: int | None = None) -> Iterator[Rows]:
    """The ranges in which a table's weights are read. Each fills whole bytes of a bitmap."""
    chunk_bytes = min(_CHUNK_BYTES, (memory_bytes or 2**62) // 4)
    return Rows(table.name, 0, table.rows).chunks(8 * max(chunk_bytes // table.parts[0].row_bytes // 8, 1))


def _table_chunks(
    scan: WeightScan,
    manifest: Manifest,
    table: TableSpec,
    bits: int | None,
    trained: TrainedRows,
    copy: BinaryIO | None,
) -> Iterator[bytes | memoryview]:
    """Yields the bytes of a table's file. It also passes the weights to `trained`, and unquantized to `copy`."""
    yield table_header(manifest.origin.job, table.name, bits)
    if copy is not None:
        copy.write(table_header(manifest.origin.job, table.name, None))
    for rows in chunks_of(table, manifest.origin.job.workers.memory):
        weights = scan.read(table, rows)
        trained.add(rows.start, weights)
        if copy is not None:
            copy.write(weights.data)
        yield (quantize.quantized(weights, bits) if bits else weights).data


def stored_form(job: Job, table: str, bits: int | None) -> tuple[str, tuple[int, int]]:
    """Returns the dtype and the shape of the tensor in a table's file."""
    if bits:
        return "uint8", (job.rows_of(table), quantize.row_bytes(job.dim_of(table), bits))
    return "float16" if job.precision_of(table) == "fp16" else "float32", (job.rows_of(table), job.dim_of(table))


def table_header(job: Job, table: str, bits: int | None) -> bytes:
    return tensorfile.header({f"tables.{table}.weight": Entry.of(*stored_form(job, table, bits))})


def file_kind(rows: int | None) -> str:
    """Names the kind of a data file from its number of rows, which only Parquet states."""
    return "text" if rows is None else "Parquet"


def describe(manifest: Manifest) -> dict[str, Any]:
    """Returns the `shardwise.json` of an unquantized export, without the fields that `write_export` adds."""
    job = manifest.origin.job
    use = job.model.use if manifest.origin.model_source is None else f"./model.py:{job.model.use.split(':')[-1]}"
    # The export keeps the settings that define the model and its input, and drops where and how it was trained.
    training_only = {"init", "optimizer", "storage", "cache_fraction", "sharding", "exchange", "ids_per_sample"}
    training_only |= {"evict", "unknown_rate", "init_range"}
    dropped: Any = {"data": {*WHICH_ROWS, "eval_fraction", *HOW_STREAMED}, "tables": {"__all__": training_only}}
    kept: Any = {"data": True, "embedding_dim": True, "tables": True, "precision": {"tables", "dense"}}
    kept |= {"evaluation": {"user_column", "k"}, "behavior_version": True}
    if job.task.finds_items:
        kept["task"] = True
    described = job.model_dump(mode="json", include=kept, exclude=dropped, exclude_none=True)
    if manifest.origin.text:
        described["data"]["text"] = manifest.origin.text.model_dump(mode="json", exclude_none=True)
    how_called = job.model.model_dump(include={"returns", "torchrec"}, exclude_defaults=True)
    tables = {}
    for number, (name, table) in enumerate(job.tables.items()):
        entry = {"rows": table.rows, "dim": job.dim_of(name), "ids": table.ids, "file": f"table-{number}.safetensors"}
        if table.ids == "exact":
            entry["vocabulary"] = f"ids-{number}.arrow"
        tables[name] = entry
    return {
        "version": VERSION,
        "step": manifest.step,
        "bits": None,
        "trained_on": sorted({file_kind(file.rows) for file in manifest.origin.data}),
        "job": described | {"model": {"use": use, "args": job.model.args} | how_called},
        "modules": sorted(manifest.origin.model_modules or ()),
        "statistics": manifest.origin.statistics or {},
        "hash": "row = XXH64(the id's text in UTF-8, seed 0) mod rows",
        "tables": tables,
        **({"catalogue": "catalogue.arrow"} if manifest.origin.catalogue else {}),
    }
