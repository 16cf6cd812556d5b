"""A checkpoint as one whole model: safetensors files, and how raw ids become rows."""

import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from orchestrator.checkpoint import tensorfile
from orchestrator.checkpoint.history import NEWEST, Choice, History
from orchestrator.checkpoint.manifest import Manifest
from orchestrator.checkpoint.reader import read_file
from orchestrator.checkpoint.tensorfile import Entry
from orchestrator.errors import UserError
from orchestrator.job.workload import table_specs
from orchestrator.serving import quantize
from orchestrator.store import FolderStore, Store
from orchestrator.worker.fill import read_range
from orchestrator.worker.protocol import Source
from planner.plan import Rows
from planner.specs import TableSpec

VERSION = 1
DESCRIPTION = "shardwise.json"
_CHUNK_BYTES = 2**26


def with_checkpoint(
    store: Store, choice: Choice, warn: Callable[[str], None], use: Callable[[Manifest], None]
) -> Manifest:
    def used(manifest: Manifest) -> Manifest:
        use(manifest)
        return manifest

    return History(store, warn).use(choice, used)


def export(
    store: Store,
    folder: Path,
    choice: Choice = NEWEST,
    warn: Callable[[str], None] = print,
    bits: int | None = None,
    finish: Callable[[Path], None] = lambda _: None,
) -> Manifest:
    """Whole, or not at all. `finish` may change the files before they take their place."""
    folder = folder.resolve()
    earlier = _earlier_export(folder)
    staging = FolderStore(folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial"))
    try:
        manifest = with_checkpoint(store, choice, warn, lambda manifest: write_export(store, manifest, staging, bits))
        finish(staging.root)
        for path in earlier:
            path.unlink()
        folder.mkdir(exist_ok=True)
        # The description goes last: a folder that has one is complete.
        for path in sorted(staging.root.iterdir(), key=lambda path: path.name == DESCRIPTION):
            shutil.move(path, folder / path.name)
    finally:
        shutil.rmtree(staging.root, ignore_errors=True)
    return manifest


def _earlier_export(folder: Path) -> list[Path]:
    """The files to replace, description first. Anything else in the way is the user's, and is refused."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return []
    try:
        ours = {DESCRIPTION, *json.loads((folder / DESCRIPTION).read_text())["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        ours = set()
    if not ours or any(path.name not in ours for path in folder.iterdir()):
        raise UserError(f"{folder} holds other files than an export. Give a new or empty folder to -o.")
    return sorted(folder.iterdir(), key=lambda path: path.name != DESCRIPTION)


def write_export(store: Store, manifest: Manifest, target: Store, bits: int | None = None) -> None:
    tables = table_specs(manifest.origin.job)
    for number, table in enumerate(tables):
        target.put(f"table-{number}.safetensors", _table_chunks(store, manifest, table, bits))
        if ids := manifest.origin.ids.get(table.name):
            target.put(f"ids-{number}.arrow", [read_file(store, ids)])
    state = tensorfile.raw_tensors(read_file(store, manifest.dense)) if manifest.dense else {}
    dense = {name: tensor for name, tensor in state.items() if not name.startswith("optimizer.")}
    header = tensorfile.header({name: entry for name, (entry, _) in dense.items()})
    target.put("dense.safetensors", [header, *(data for _, data in dense.values())])
    if manifest.origin.model_source is not None:
        target.put("model.py", [manifest.origin.model_source.encode()])
    description = _description(manifest) | {"bits": bits, "files": list(target.list(""))}
    target.put(DESCRIPTION, [json.dumps(description, indent=2).encode()])


def _table_chunks(store: Store, manifest: Manifest, table: TableSpec, bits: int | None) -> Iterator[bytes | memoryview]:
    weight = table.parts[0]
    dtype, width = ("uint8", quantize.row_bytes(table.dim, bits)) if bits else (weight.dtype, table.dim)
    yield tensorfile.header({f"tables.{table.name}.weight": Entry.of(dtype, (table.rows, width))})
    chunk_bytes = min(_CHUNK_BYTES, (manifest.origin.job.workers.memory or 2**62) // 4)
    for rows in Rows(table.name, 0, table.rows).chunks(max(chunk_bytes // weight.row_bytes, 1)):
        values = read_range(Source(store.location, manifest), table, rows, ["weight"])["weight"]
        yield (quantize.quantized(values, bits) if bits else values).data


def _description(manifest: Manifest) -> dict[str, Any]:
    job = manifest.origin.job
    use = job.model.use if manifest.origin.model_source is None else f"./model.py:{job.model.use.split(':')[-1]}"
    # All that says how to read data and what the model is, and nothing about where or how it was trained.
    of_training = {"init", "optimizer", "storage", "cache_fraction", "sharding", "ids_per_sample"}
    dropped: Any = {"data": {"train", "eval", "eval_fraction"}, "tables": {"__all__": of_training}}
    kept: Any = {"data": True, "embedding_dim": True, "tables": True, "precision": {"tables", "dense"}}
    kept |= {"evaluation": {"user_column"}, "behavior_version": True}
    described = job.model_dump(mode="json", include=kept, exclude=dropped, exclude_none=True)
    if manifest.origin.text:
        described["data"]["text"] = manifest.origin.text.model_dump(mode="json", exclude_none=True)
    return {
        "version": VERSION,
        "step": manifest.step,
        "job": described | {"model": {"use": use, "args": job.model.args}},
        "statistics": manifest.origin.statistics or {},
        "hash": "row = XXH64(the id's text in UTF-8, seed 0) mod rows",
        "tables": {
            name: {"rows": table.rows, "dim": job.dim_of(name), "ids": table.ids, "file": f"table-{number}.safetensors"}
            | ({"vocabulary": f"ids-{number}.arrow"} if table.ids == "exact" else {})
            for number, (name, table) in enumerate(job.tables.items())
        },
    }
