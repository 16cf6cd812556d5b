"""Reads text files in bounded blocks, and parses CSV and TSV. Cells stay text until `decode.py` converts them."""

import codecs
import csv
import errno
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from orchestrator.data import plain_text
from orchestrator.data.dialect import UNIT_SEPARATOR, Dialect, rows_of
from orchestrator.data.escapes import count_quotes, with_doubled_quotes
from orchestrator.data.file_start import MAX_LINE_BYTES, as_utf8, decompressed, too_long
from orchestrator.data.files import open_file
from orchestrator.errors import UserError

BLOCK_BYTES = 2**22
#: A row that leaves out its last fields takes little room in the file, but a cell in memory for each column.
_MAX_PADDED_CELLS = 2**24
_DOS_END_OF_FILE = b"\x1a"


@dataclass(frozen=True)
class Block:
    """Whole lines of a file, in UTF-8."""

    path: str
    dialect: Dialect
    content: bytes
    #: The byte of the file at which reading began, and the number of lines from there to this block.
    span_start: int
    lines_before: int

    def place(self, line: int) -> str:
        """Name a line of this block by its number in the file. This reads the file, so it is only for errors."""
        earlier = 0
        with open_file(self.path) as file:
            while chunk := file.read(min(BLOCK_BYTES, self.span_start - file.tell())):
                earlier += chunk.count(b"\n")
        return f"{self.path}, line {earlier + self.lines_before + line}"


class CsvBlock:
    """A block of CSV or TSV. Line numbers are worked out only when something is wrong."""

    def __init__(self, block: Block) -> None:
        dialect = block.dialect
        content = block.content
        if dialect.quotes and dialect.backslash_escapes is not False and b"\\" in content:
            text = content.decode()
            content = with_doubled_quotes(
                text, dialect.separator, dialect.backslash_escapes, dialect.quoted_newlines
            ).encode()
        self._dialect = dialect
        self._place = block.place
        self._content = _pad_short_rows(content, dialect) if dialect.short_rows else content
        #: The number of rows with too many or too few fields, which `parse` counts.
        self.ragged = 0

    def parse(self, names: Sequence[str]) -> pa.RecordBatch:
        """Return the named columns as text, with null for missing cells. Rows of the wrong width are left out."""
        dialect = self._dialect
        content = self._content
        separator = dialect.separator
        if len(separator.encode()) > 1:  # Arrow takes only a separator of one byte.
            content = content.replace(separator.encode(), UNIT_SEPARATOR.encode())
            separator = UNIT_SEPARATOR
        positions = {name: number for number, name in enumerate(dialect.names)}
        wanted = [positions[name] for name in names]
        has_quotes = dialect.quotes and b'"' in content
        cells = None if has_quotes else plain_text.split_lines(content, separator, len(dialect.names), wanted)
        if cells is None:
            cells = self._parse_with_arrow(content, separator, wanted)
        blanks = [blank for blank in (b" ", b"\t") if blank != separator.encode()]
        may_need_trimming = not content.isascii() or any(blank in content for blank in blanks)
        if may_need_trimming:
            may_be_quoted = dialect.quotes and b' "' in content
            cells = [_trimmed(column, may_be_quoted) for column in cells]
        if dialect.missing:
            absent = pa.array(dialect.missing, pa.large_string())
            cells = [pc.if_else(pc.is_in(column, absent), None, column) for column in cells]
        return pa.RecordBatch.from_arrays(cells, list(names))

    def place(self, row: int) -> str:
        """Name the line of one of the rows that `parse` returned."""
        lines = (line for line, fields in self._rows() if len(fields) == len(self._dialect.names))
        return self._place(max(islice(lines, row + 1), default=1))

    def describe_ragged(self) -> str:
        """Name the first line that has the wrong number of fields, and the likely cause."""
        width = len(self._dialect.names)
        line, count = self._first_ragged_row()
        if 0 < count < width:
            hint = "If rows just leave out the empty fields at their end, set data.text.short_rows: true (--short-rows)"
        else:
            hint = f"A value that holds a {self._dialect.separator!r} needs quotes around it, with no space before them"
        hint += self._backslash_hint(line)
        return f"{self._place(line)}: it has {count or 'other'} fields, and the file has {width} columns. {hint}"

    def _parse_with_arrow(self, content: bytes, separator: str, wanted: Sequence[int]) -> list[pa.Array]:
        dialect = self._dialect
        invalid_rows: list[str] = []

        def skip_invalid(row: pyarrow.csv.InvalidRow) -> str:
            invalid_rows.append(row.text)
            return "skip"

        # Arrow knows the fields by their positions, because a header's names may be empty or repeated.
        fields = list(map(str, wanted))
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(content) + 1, column_names=list(map(str, range(len(dialect.names))))
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                quote_char=dialect.quotes and '"',
                newlines_in_values=dialect.quoted_newlines,
                invalid_row_handler=skip_invalid,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(fields, pa.large_string()),
                include_columns=fields,
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        # A line with nothing but separators and quotes is blank, and does not count as a bad row.
        self.ragged = sum(bool(text.replace(separator, "").replace('"', "").strip()) for text in invalid_rows)
        if dialect.quotes and not dialect.quoted_newlines and b'"' in content:
            self._check_one_row_per_line(content, len(table) + len(invalid_rows))
        return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]

    def _first_ragged_row(self) -> tuple[int, int]:
        """Return that row's line and its number of fields, or (1, 0) if Python's parser finds no such row."""
        for line, fields in self._rows():
            if len(fields) != len(self._dialect.names) and "".join(fields).strip():
                return line, len(fields)
        return 1, 0

    def _check_one_row_per_line(self, content: bytes, rows: int) -> None:
        """Refuse a block that parsed to fewer rows than it has lines, as it does when a quote is left open."""
        if rows == len(re.findall(rb"[^\r\n]+", content)):
            return
        line = next((number for number, text in enumerate(content.splitlines(), 1) if text.count(b'"') % 2), 1)
        raise UserError(
            f"{self._place(line)}: a quote is still open at the end of the line. Close it. If quotes mean "
            "nothing in this file, set data.text.quotes: false (--no-quotes); if values do hold line breaks, "
            f"data.text.quoted_newlines: true{self._backslash_hint(line)}."
        )

    def _backslash_hint(self, line: int) -> str:
        text = next(islice(io.BytesIO(self._content), line - 1, None), b"")
        if self._dialect.backslash_escapes or b'\\"' not in text:
            return ""
        return ". If \\\" stands for a quote, as in Spark's files, set data.text.backslash_escapes: true"

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        with suppress(csv.Error):
            yield from rows_of(self._content.decode(), self._dialect.separator, self._dialect.quotes)


def _pad_short_rows(content: bytes, dialect: Dialect) -> bytes:
    """Add the separators that rows have left out at their ends."""
    lines = content.splitlines()
    separator = dialect.separator.encode()
    for last, fields in rows_of(content.decode(), dialect.separator, dialect.quotes):
        if fields:
            lines[last - 1] += separator * (len(dialect.names) - len(fields))
    return b"\n".join(lines)


def _trimmed(cells: pa.Array, may_be_quoted: bool) -> pa.Array:
    """Strip the whitespace around each cell, and make the empty ones null."""
    cells = pc.utf8_trim_whitespace(cells)
    if may_be_quoted:  # After a space, Arrow treats a quote as part of the value.
        cells = pc.replace_substring_regex(cells, r'^"\s*(.*?)\s*"$', r"\1")
    return pc.if_else(pc.equal(pc.binary_length(cells), 0), None, cells)


def read_blocks(
    path: str, dialect: Dialect, start: int, stop: int | None, size_bytes: int = BLOCK_BYTES, file_bytes: int = 0
) -> Iterator[Block]:
    """Yield the lines that begin from byte `start` up to `stop`, in blocks of about `size_bytes`.

    Unless the dialect `can_split`, the range must be the whole file. `file_bytes` is the size that the file had when it
    was listed.
    """
    if dialect.short_rows:  # The shortest row takes two bytes.
        size_bytes = min(size_bytes, 2 * _MAX_PADDED_CELLS // len(dialect.names))
    with open_file(path, read_ahead_bytes=size_bytes if stop is None else 0) as file:
        if file.seek(0, io.SEEK_END) < file_bytes:
            raise OSError(errno.EIO, "it is shorter than when it was listed", path)
        file.seek(0)
        stream = decompressed(file, dialect.compression)
        encoding = dialect.encoding
        if not dialect.plain_lines:
            if encoding:
                stream = io.BufferedReader(_Recoded(stream, encoding, "utf-8"))
                encoding = "utf-8"
            else:  # Latin-1 keeps every byte as it is, so only the line ends change.
                stream = io.BufferedReader(_Recoded(stream, "latin-1", "latin-1"))

        lines = 0
        if not start or dialect.lines_before_data > 1:
            for _ in range(dialect.lines_before_data):
                lines += bool(stream.readline())
        if start and start > stream.tell():  # A line that began before `start` belongs to the span before this one.
            stream.seek(start - 1)
            start += len(stream.readline(MAX_LINE_BYTES)) - 1
            lines = 0
        else:
            start = 0

        while True:
            read_bytes = size_bytes if stop is None else max(min(size_bytes, stop - stream.tell()), 0)
            content = stream.read(read_bytes)
            if not content:
                break
            content += _rest_of_row(stream, content, dialect, path)
            utf8 = as_utf8(content.removeprefix(codecs.BOM_UTF8), encoding, path)
            if utf8.strip(b"\r\n" + _DOS_END_OF_FILE):
                yield Block(path, dialect, utf8.rstrip(_DOS_END_OF_FILE), start, lines)
            lines += int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")))  # faster than bytes.count


def _rest_of_row(stream: IO[bytes], content: bytes, dialect: Dialect, path: str) -> bytearray:
    """Read on to the end of the row in which `content` stops. With quoted newlines, that may be several lines."""
    rest = bytearray()
    if not content.endswith(b"\n"):
        rest += stream.readline(MAX_LINE_BYTES)
    if dialect.quoted_newlines:
        quotes = count_quotes(content + rest, dialect.backslash_escapes)
        while quotes % 2 and len(rest) < MAX_LINE_BYTES and (line := stream.readline(MAX_LINE_BYTES)):
            quotes += count_quotes(line, dialect.backslash_escapes)
            rest += line
    if len(rest) >= MAX_LINE_BYTES:
        raise too_long(path)
    return rest


class _Recoded(io.RawIOBase):
    """Converts a stream from one encoding to another, and every kind of line end to LF."""

    def __init__(self, stream: IO[bytes], source: str, target: str) -> None:
        self._text = io.TextIOWrapper(stream, source)
        self._target = target

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        # A character takes up to four bytes.
        recoded = self._text.read(max(len(buffer) // 4, 1)).encode(self._target)
        buffer[: len(recoded)] = recoded
        return len(recoded)
