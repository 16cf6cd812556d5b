"""Rows by raw id: from keys to rows, and Parquet files of ids and vectors."""

import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from orchestrator.data import arrays, columns, ids, python_values
from orchestrator.data.arrays import BadValueError
from orchestrator.data.files import find_files, open_file, unreadable
from orchestrator.data.parquet import read_parquet_batches
from orchestrator.data.rules import ValueRules
from orchestrator.errors import MissingDataError, UserError, suggest
from planner.specs import Part, TableSpec

VERSION = 1
CHUNK_BYTES = 2**24
#: In a file, a table's weights go by this name, and each part of its optimizer state by its own.
VECTOR = "vector"


@dataclass(frozen=True)
class Vectors:
    """Values for some ids, given as text; or for rows, given by number."""

    keys: pa.Array | np.ndarray
    parts: dict[str, np.ndarray]


def in_chunks(given: Vectors, most: int) -> Iterator[Vectors]:
    for start in range(0, len(given.keys), most):
        own = slice(start, start + most)
        yield Vectors(given.keys[own], {name: values[own] for name, values in given.parts.items()})


def as_text(keys: Any, place: Callable[[int], str], rules: ValueRules) -> pa.Array:
    """Raw ids as training reads them: 42, 42.0 and "42" are one id."""
    if isinstance(keys, str | bytes | Set | Mapping) or not hasattr(keys, "__len__") or getattr(keys, "ndim", 1) != 1:
        raise UserError(f"Keys are a flat list of ids, such as [7, 'a'], and not {keys!r:.60}.")
    try:
        values = python_values.as_keys(keys, rules)
        if pa.types.is_nested(arrays.unwrapped(values).type):
            arrays.refuse_type(values.type, "an id is an integer or text")
        arrays.refuse(values, ~arrays.present(arrays.plain(values)), "an id is needed")
        forms = ids.normalized(values, rules, _warn_about_keys)
        arrays.refuse(values, ~arrays.present(forms), "an id is needed, and this counts as missing; leave it out")
        return ids.as_text(forms) if len(forms) else pa.array([], pa.large_binary())
    except BadValueError as error:
        raise UserError(f"{place(error.rows[0])}: {error}.") from None


def _warn_about_keys(problem: str) -> None:
    warnings.warn(f"A list of keys is doubtful: {problem}.", stacklevel=1)


def with_rules(given: Vectors, rules: ValueRules) -> Vectors:
    """Returns another run's vectors under this run's rules, without the ids that this run counts as missing."""
    forms = ids.normalized(pa.array(given.keys), rules)
    kept = arrays.present(forms)
    parts = {name: values[kept] for name, values in given.parts.items()}
    return Vectors(ids.as_text(forms.filter(kept)), parts)


def rows_of(keys: pa.Array | np.ndarray, way: str | Callable[[pa.Array], np.ndarray], table: TableSpec) -> np.ndarray:
    """`way` is as `columns.bags` takes it."""
    try:
        values, way = (pa.array(keys), "index") if isinstance(keys, np.ndarray) else (keys, way)
        return columns.bags(values, way, table.rows).rows.astype(np.int64)
    except BadValueError as error:
        raise UserError(f"Table {table.name}: {error}.") from None


def checked(values: Any, count: int, table: TableSpec, part: Part, place: Callable[[int], str]) -> np.ndarray:
    """A copy with a row for each of `count` keys, in the part's type."""
    try:
        found = np.array(values.detach().cpu() if hasattr(values, "detach") else values, np.float64)
    except (TypeError, ValueError):
        raise UserError(f"Table {table.name}: give a row of {part.width} numbers for each key.") from None
    found = found.reshape(0, part.width) if found.shape == (0,) else found
    if found.ndim != 2 or found.shape[1] != part.width:
        shapes = f"shape {list(found.shape)}, and [{count}, {part.width}] is needed"
        raise UserError(f"Table {table.name} has width {part.width}: the rows given have {shapes}.")
    if len(found) != count:
        raise UserError(
            f"Table {table.name}: there are {count:,} keys and {len(found):,} rows. Give one row for each key."
        )
    if (wrong := ~(np.abs(found) <= np.finfo(part.dtype).max)).any():
        row, column = np.argwhere(wrong)[0]
        raise UserError(f"{place(row)}: its value {found[row, column]} is not finite in {part.dtype}.")
    return found.astype(part.dtype)


def last_of_each(rows: np.ndarray, parts: Mapping[str, np.ndarray]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Ascending rows, each once, with the values that came last."""
    distinct, places = np.unique(rows[::-1], return_index=True)
    return distinct, {name: values[::-1][places] for name, values in parts.items()}


def read_vectors(
    pattern: str,
    table: TableSpec,
    id_mode: str,
    rules: ValueRules,
    id_column: str | None = None,
    vector_column: str | None = None,
    state: bool = False,
) -> Iterator[Vectors]:
    """A file, folder or glob, in chunks. With `state`, also the parts of the optimizer's that the files have."""
    try:
        paths = [info["path"] for info in find_files(pattern, "").values()]
    except MissingDataError:
        raise UserError(f"There is no file at {pattern}. Check the path.") from None
    if any("/checkpoints/step-" in path for path in paths):
        raise UserError(f"{pattern} is a run folder, not a file of vectors. As an init, write {{run: FOLDER}}.")
    for path in paths:
        try:
            with open_file(path) as stream:
                file = pq.ParquetFile(stream)
                saved = json.loads((file.schema_arrow.metadata or {}).get(b"shardwise", "{}"))
                if saved.get("version", 0) > VERSION:
                    raise UserError(f"{path} has a newer format than this Shardwise reads. Use the one that wrote it.")
                if saved.get("ids") == "hash" and (id_mode, table.rows) != ("hash", saved["rows"]):
                    raise UserError(
                        f"{path} holds hashed rows, which do not say their ids. They suit only a table with ids: hash "
                        f"and rows: {saved['rows']}."
                    )
                yield from _chunks(stream, file.schema_arrow, path, table, rules, id_column, vector_column, state)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise unreadable(path, error) from None


def _chunks(
    stream: IO[bytes],
    schema: pa.Schema,
    path: str,
    table: TableSpec,
    rules: ValueRules,
    key: str | None,
    vector: str | None,
    state: bool,
) -> Iterator[Vectors]:
    names, first = schema.names, 0
    lists = [field.name for field in schema if isinstance(field.type, arrays.LISTS)]
    vector = _column(path, vector, [VECTOR], lists, "vector")
    key_name = _column(path, key, ["id", "row"], [name for name in names if name not in lists], "id")
    parts = {vector: table.parts[0]} | {part.name: part for part in table.parts[1:] if state and part.name in lists}
    for batch in read_parquet_batches(
        stream, path, [key_name, *parts], max_rows=max(CHUNK_BYTES // table.row_bytes, 1)
    ):

        def place(row: int, first: int = first) -> str:
            return f"{path}, row {first + row + 1}"

        are_row_numbers = key_name == "row" and not key
        keys = as_text(batch[key_name], place, replace(rules, missing=()) if are_row_numbers else rules)
        values = {part.name: _matrix(batch[name], table, part, place) for name, part in parts.items()}
        yield Vectors(rows_of(keys, "index", table) if are_row_numbers else keys, values)
        first += len(batch)


def _column(path: str, stated: str | None, usual: Sequence[str], fitting: Sequence[str], role: str) -> str:
    if stated and stated not in fitting:
        raise UserError(
            f"{path} has no column {stated} that can be its {role}s. {suggest(stated, fitting, 'candidates')}"
        )
    if found := stated or next((name for name in usual if name in fitting), fitting[0] if len(fitting) == 1 else None):
        return found
    raise UserError(
        f"{path} needs a column of ids and one of lists of numbers, and has {', '.join(fitting) or 'none'} for its "
        f"{role}s. Call that column {usual[0]}, or name it as {role}_column."
    )


def _matrix(lists: pa.Array, table: TableSpec, part: Part, place: Callable[[int], str]) -> np.ndarray:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    if (wrong := np.flatnonzero(lengths != part.width)).size:
        raise UserError(
            f"{place(wrong[0])}: it has {lengths[wrong[0]]} values, and table {table.name} needs {part.width}."
        )
    try:
        values = arrays.numbers(lists.flatten(), "a vector holds numbers")
    except BadValueError as error:
        raise UserError(f"{place(0)}: {error}.") from None
    return checked(values.reshape(-1, part.width), len(lists), table, part, place)


def schema_of(table: TableSpec, id_mode: str) -> pa.Schema:
    """Of a saved table. Only a hashed one goes by row numbers, since it does not know its ids."""
    key = ("row", pa.int64()) if id_mode == "hash" else ("id", pa.large_string() if id_mode == "exact" else pa.int64())
    lists = [(VECTOR if p.name == "weight" else p.name, pa.list_(pa.float32(), p.width)) for p in table.parts]
    return pa.schema([key, *lists], {"shardwise": json.dumps({"version": VERSION, "ids": id_mode, "rows": table.rows})})


def as_batch(vectors: Vectors, schema: pa.Schema) -> pa.RecordBatch:
    keys = vectors.keys.view(pa.large_string()) if isinstance(vectors.keys, pa.Array) else vectors.keys
    lists = (
        pa.FixedSizeListArray.from_arrays(v.astype(np.float32).ravel(), v.shape[1]) for v in vectors.parts.values()
    )
    return pa.record_batch([keys, *lists], schema)
