"""A data set's files, and the stripes in which they are decoded."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from orchestrator.data.dialect import MAX_COLUMNS, Dialect, sniff
from orchestrator.data.files import find_files, fingerprint, open_file, unreadable
from orchestrator.data.layout import MAX_TABLE_ROWS, Layout
from orchestrator.errors import UserError, suggest
from orchestrator.job.data import Text
from orchestrator.job.schema import Job

CACHE_FOLDER = "cache"
CACHE_VERSION = 2
#: A data set up to this size is fingerprinted whole, and a larger one by samples of each file.
_WHOLE_BYTES = 2**30
#: The least and the most that is decoded as one task.
STRIPE_BYTES = 2**23, 2**28


@dataclass(frozen=True)
class DataFile:
    path: str
    #: Relative to the data set's folder, so that the data may move.
    name: str
    bytes: int
    fingerprint: str
    #: Changes whenever the content may have, also where a sampled fingerprint would miss it.
    revision: str
    #: None for Parquet, which has row groups instead: the rows and the bytes of each.
    dialect: Dialect | None
    groups: tuple[tuple[int, int], ...] = ()

    @property
    def rows(self) -> int | None:
        """A text file's are known only once it has been read."""
        return None if self.dialect else sum(rows for rows, _ in self.groups)

    @property
    def partition(self) -> dict[str, str | None]:
        """The columns that Hive keeps in folder names."""
        pairs = (folder.partition("=") for folder in self.name.split("/")[:-1] if "=" in folder)
        return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, _, value in pairs}


@dataclass(frozen=True)
class Span:
    """One row group of a Parquet file, or the lines of a text file that begin in a range of bytes."""

    file: DataFile
    start: int
    #: None: to the end.
    stop: int | None
    bytes: int


def spans_of(files: Sequence[DataFile], most_bytes: int) -> list[Span]:
    spans = []
    for file in files:
        if file.dialect is None:
            spans += [Span(file, n, n + 1, size) for n, (rows, size) in enumerate(file.groups) if rows]
        elif file.dialect.can_split:
            starts = range(0, file.bytes, most_bytes)
            spans += [Span(file, at, at + most_bytes, min(most_bytes, file.bytes - at)) for at in starts]
        else:
            spans.append(Span(file, 0, None, file.bytes))
    return spans


def estimated_rows(files: Sequence[DataFile]) -> int:
    return sum(round(file.bytes / file.dialect.line_bytes) if file.dialect else file.rows or 0 for file in files)


@dataclass(frozen=True)
class Sources:
    key: str
    files: tuple[DataFile, ...]
    layout: Layout

    @cached_property
    def stripes(self) -> list[tuple[Span, ...]]:
        """Enough to keep many workers busy, and few enough to keep the cache's files large."""
        target_bytes = min(max(sum(file.bytes for file in self.files) // 64, STRIPE_BYTES[0]), STRIPE_BYTES[1])
        stripes: list[list[Span]] = []
        size_bytes = target_bytes
        for span in spans_of(self.files, target_bytes):
            if size_bytes >= target_bytes:
                stripes.append([])
                size_bytes = 0
            stripes[-1].append(span)
            size_bytes += span.bytes
        return list(map(tuple, stripes))

    @cached_property
    def cache_folder(self) -> str:
        """Named after all that the records depend on, so that a stale cache is never read."""
        source = repr((self.layout, [(file.name, file.revision) for file in self.files])).encode()
        return f"{CACHE_FOLDER}/v{CACHE_VERSION}-{xxhash.xxh3_64_hexdigest(source)}"


def open_sources(job: Job, role: Literal["train", "eval"]) -> Sources:
    layout, key = Layout.of(job), f"data.{role}"
    files = survey(getattr(job.data, role), key, layout.columns, layout.text, layout.numeric_columns)
    for name, table in job.tables.items():
        if table.rows and table.rows > MAX_TABLE_ROWS:
            raise UserError(f"tables.{name}.rows is {table.rows:,}: training takes up to {MAX_TABLE_ROWS:,}.")
    return Sources(key, files, layout)


def survey(
    pattern: str,
    key: str,
    wanted: Sequence[str],
    text: Text,
    numeric: Collection[str] | None,
    sniff: Callable[..., Dialect | None] = sniff,
) -> tuple[DataFile, ...]:
    """Describe every file that has rows, and check that it has the wanted columns."""
    found = find_files(pattern, key)
    whole = sum(info["size"] for info in found.values()) <= _WHOLE_BYTES

    def describe(name: str, info: dict[str, Any]) -> DataFile:
        path = info["path"]
        in_file = [column for column in wanted if f"/{column}=" not in f"/{name}"]
        try:
            with open_file(path) as file:
                digest = fingerprint(file, info["size"], whole)
                file.seek(0)
                is_parquet = file.read(4) == b"PAR1" or (name.endswith(".parquet") and info["size"] > 0)
                file.seek(0)
                groups = _row_groups(pq.ParquetFile(file), path, in_file) if is_parquet else ()
                dialect = None if is_parquet else sniff(file, path, text, in_file, numeric)
        except (pa.ArrowException, OSError) as error:
            raise unreadable(path, error) from None
        changed = "" if whole else info.get("mtime") or info.get("ETag")
        return DataFile(path, name, info["size"], digest, f"{digest}{changed}", dialect, groups)

    with ThreadPoolExecutor(8) as pool:
        files = tuple(file for file in pool.map(describe, found, found.values()) if file.rows != 0)
    if not files:
        raise UserError(f"{key}: {pattern} has no rows.")
    return files


def _row_groups(parquet: pq.ParquetFile, path: str, wanted: Sequence[str]) -> tuple[tuple[int, int], ...]:
    present = parquet.schema_arrow.names
    known = set(present)
    if len(present) > MAX_COLUMNS:
        raise UserError(f"{path} has {len(present):,} columns, and the limit is {MAX_COLUMNS:,}.")
    for column in wanted if parquet.metadata.num_rows else ():
        if column not in known:
            raise UserError(f"{path} has no column {column}. {suggest(column, present, 'columns')}")
        if len(known) < len(present) and present.count(column) > 1:
            raise UserError(f"{path} has two columns named {column}. Rename one.")
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    return tuple((group.num_rows, group.total_byte_size) for group in groups)
