"""Folders in which a log says which files are live. Delta tables are read, and the other formats are refused."""

import os
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import unquote

import pyarrow as pa
from fsspec import AbstractFileSystem

from orchestrator.data.listing import FileInfo, info_or_none, is_hidden, list_folder, real_path
from orchestrator.errors import ShardwiseError, UserError

if TYPE_CHECKING:
    from deltalake import DeltaTable

DELTA = "a Delta table"

_HIVE_ACID_FOLDER = re.compile(r"((delete_)?delta_0\d{6}_\d{7}(_\d{4})?|base_0\d{6})(_v\d+)?")
_DUCKLAKE_FILE = re.compile(r"ducklake-[0-9a-f-]{36}(-delete)?\.parquet")
_ICEBERG_METADATA = (".metadata.json", ".metadata.json.gz")
#: Under these reader features of Delta, a live file holds the table's rows as they are. The first two may be
#: switched on and yet unused, which is checked apart.
_READABLE_DELTA_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
}
_WRITE_A_COPY = "Write its rows to a new folder as plain Parquet, with the engine that manages it, and name that folder"


@dataclass(frozen=True)
class Table:
    """A folder of files that a table format manages, such as a Delta table. It is not an embedding table."""

    #: The format, as a message names it.
    kind: str
    root: str

    def refusal(self) -> UserError:
        return UserError(
            f"{self.root} is {self.kind}, which Shardwise does not read: its files may hold rows that were deleted, "
            f"replaced or never committed.\n  {_WRITE_A_COPY}."
        )


def table_at(filesystem: AbstractFileSystem, folder: str, contains: Callable[[str], bool]) -> Table | None:
    """Return the table whose root is this folder, if there is one. `contains` tells whether it has a subfolder."""
    if contains("_delta_log"):
        return Table(DELTA, folder)
    if contains(".hoodie"):
        return Table("a Hudi table", folder)
    if contains("_spark_metadata"):
        return Table("the output of a Spark Structured Streaming query", folder)
    if contains("metadata"):
        names = list_folder(filesystem, posixpath.join(folder, "metadata"))
        if any(name.endswith(_ICEBERG_METADATA) for name in names):
            return Table("an Iceberg table", folder)
    if contains("snapshot") and info_or_none(filesystem, posixpath.join(folder, "schema", "schema-0")):
        return Table("a Paimon table", folder)
    if _HIVE_ACID_FOLDER.fullmatch(posixpath.basename(folder)):
        return Table("a Hive ACID table", posixpath.dirname(folder))
    return None


def table_of_file(path: str) -> Table | None:
    """Recognize a format that keeps its log in a database, and so shows only in the names of its files."""
    if _DUCKLAKE_FILE.fullmatch(posixpath.basename(path)):
        return Table("a DuckLake table", posixpath.dirname(path))
    return None


def table_around(filesystem: AbstractFileSystem, folder: str) -> Table | None:
    """Return the table that this folder is, or lies in. A table's hidden folders are no part of it."""
    folder = real_path(filesystem, folder)
    while folder:

        def contains(name: str, folder: str = folder) -> bool:
            try:
                info = info_or_none(filesystem, posixpath.join(folder, name))
            except PermissionError:  # Access to data often comes without access to the folders above it.
                return False
            return info is not None and info["type"] == "directory"

        try:
            if table := table_at(filesystem, folder, contains):
                return table
        except PermissionError:
            pass
        parent, name = posixpath.split(folder)
        if parent == folder or (is_hidden(name) and "=" not in name):
            break
        folder = parent
    return None


def live_delta_files(url: str) -> dict[str, FileInfo]:
    """Return the files of a Delta table's newest version, by their path in the table.

    The details of each have `partition`, with its values as text, and `table_columns`. A file that was written
    before a column was added lacks that column.
    """
    try:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    except ImportError:
        raise UserError(
            f"{url} is a Delta table, which needs the deltalake package: pip install 'shardwise[delta]'"
        ) from None
    try:
        table = DeltaTable(url, storage_options=_storage_options(url))
        _check_delta_features(table, url)
        actions = pa.table(table.get_add_actions(flatten=False))
    except (DeltaError, OSError) as error:
        problem = " ".join(str(error).split())
        if isinstance(error, OSError):
            raise ShardwiseError(f"The log of the Delta table {url} could not be read: {problem}") from None
        raise UserError(f"The Delta table {url} cannot be read: {problem}\n  {_WRITE_A_COPY}.") from None
    if not len(actions):
        return {}

    table_columns = tuple(field.name for field in table.schema().fields)
    partitions = {
        name: actions["partition"].combine_chunks().field(name).cast(pa.large_string()).to_pylist()
        for name in table.metadata().partition_columns
    }
    files = {}
    for number, action in enumerate(actions.select(["path", "size_bytes", "modification_time"]).to_pylist()):
        if re.match(r"/|\.\./|[A-Za-z][\w+.-]*:/", action["path"]):
            raise _unsupported(url, "files outside its own folder, as a shallow clone does")
        files[unquote(action["path"])] = {
            "size": action["size_bytes"],
            "mtime": action["modification_time"],
            "partition": {name: values[number] for name, values in partitions.items()},
            "table_columns": table_columns,
        }
    return files


def _check_delta_features(table: "DeltaTable", url: str) -> None:
    features = set(table.protocol().reader_features or ())
    if unknown := sorted(features - _READABLE_DELTA_FEATURES):
        raise _unsupported(url, f"the feature {unknown[0]}")
    if table.metadata().configuration.get("delta.columnMapping.mode", "none").lower() != "none":
        raise _unsupported(url, "column mapping")
    if "deletionVectors" in features and any(batch.num_rows for batch in table.deletion_vectors()):
        raise _unsupported(url, "deletion vectors", " Or rewrite its files with REORG TABLE ... APPLY (PURGE).")


def _unsupported(url: str, feature: str, other_way_out: str = "") -> UserError:
    return UserError(
        f"The Delta table {url} uses {feature}, which Shardwise does not read.\n  {_WRITE_A_COPY}.{other_way_out}"
    )


def _storage_options(url: str) -> dict[str, str]:
    """Point deltalake at the endpoint that s3fs uses. Unlike s3fs, it takes plain HTTP only when told to."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if not endpoint or not url.startswith("s3"):
        return {}
    return {"aws_endpoint_url": endpoint, "allow_http": str(endpoint.startswith("http://")).lower()}
