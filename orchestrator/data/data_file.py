"""What is known about a data file before its rows are read, and the spans in which it can be read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.data.dialect import Dialect


@dataclass(frozen=True)
class DataFile:
    """What is known about one file before its rows are read."""

    path: str
    #: The path relative to the data set's folder, which stays the same if the data moves.
    name: str
    bytes: int
    #: A hash of the file's content, or of samples of it if the data set is large.
    fingerprint: str
    #: This changes whenever the content may have changed, even where a sampled fingerprint would miss it.
    revision: str
    #: How a text file is written, or None for a binary file, whose columns have types, and for an empty one.
    dialect: Dialect | None
    #: The number of rows and of bytes in each row group of a binary file. A row group can be read by itself.
    groups: tuple[tuple[int, int], ...] = ()
    #: The columns that have one value in the whole file and are not read from it: its partition values, and null
    #: for the columns that a Delta or Iceberg table gained after the file was written.
    constants: Mapping[str, pa.Scalar] = field(default_factory=dict, hash=False)
    #: These columns are text in some files of the data set, and have another type in others.
    mixed_columns: frozenset[str] = frozenset()
    #: The format of the table that the file belongs to, if its log is ignored, as it is under behavior version 1.
    ignored_table: str | None = None
    #: The names in this file of the columns that an Iceberg table has renamed since.
    stored_names: Mapping[str, str] = field(default_factory=dict, hash=False)
    #: A Parquet file's metadata, if it was kept so as not to parse it again for each row group.
    footer: pq.FileMetaData | None = field(default=None, compare=False)

    @property
    def rows(self) -> int | None:
        """The number of rows, or None for a text file, whose rows are known only once it has been read."""
        return None if self.dialect else sum(rows for rows, _ in self.groups)


@dataclass(frozen=True)
class Span:
    """One row group of a binary file, or the lines of a text file that begin in a range of bytes."""

    file: DataFile
    #: The number of the row group, or the first byte.
    start: int
    #: None means the end of the file.
    stop: int | None
    bytes: int


def spans_of(files: Sequence[DataFile], most_bytes: int) -> list[Span]:
    """Cut files into spans: binary ones by row group, and text into ranges of `most_bytes` if it can be split."""
    spans = []
    for file in files:
        if file.dialect is None:
            spans += [Span(file, group, group + 1, size) for group, (rows, size) in enumerate(file.groups) if rows]
        elif file.dialect.can_split:
            starts = range(0, file.bytes, most_bytes)
            spans += [Span(file, at, at + most_bytes, min(most_bytes, file.bytes - at)) for at in starts]
        else:
            spans.append(Span(file, 0, None, file.bytes))
    return spans


def estimated_rows(files: Sequence[DataFile]) -> int:
    """Return the number of rows in the files. For text files it is estimated from the length of their first lines."""
    total = 0
    for file in files:
        if file.dialect:
            total += round(file.bytes / file.dialect.line_bytes)
        else:
            total += file.rows or 0
    return total


def unnamed_fields(files: Sequence[DataFile]) -> list[int]:
    """Return the positions, from 1, of the fields that hold values but are not read, since their header is empty."""
    return sorted({number for file in files if file.dialect for number in file.dialect.unnamed_fields})
