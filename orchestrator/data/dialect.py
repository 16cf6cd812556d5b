"""Work out from its first lines how a text file is written."""

import codecs
import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from typing import IO

import pyarrow as pa

from orchestrator.data.escapes import uses_backslashes, with_doubled_quotes
from orchestrator.data.json_lines import JsonKeys, detect_json_lines
from orchestrator.data.partitions import hint_for_folder_column
from orchestrator.errors import UserError, suggest
from orchestrator.job.data import Text

MAX_LINE_BYTES, MAX_COLUMNS = 2**22, 50_000
CRITEO = ("label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27)))
#: Stands in for a separator of several characters.
UNIT_SEPARATOR = "\x1f"
#: A number whose digits are grouped in threes, for each decimal mark.
GROUPED = {".": r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$", ",": r"^[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$"}

_SAMPLE_BYTES, _HEADER_WITHIN = 2**18, 100
#: A sample that is extended because its lines are long keeps no more than this many.
_LONG_SAMPLE_LINES = 10_000
_SEPARATORS = ("\t", ";", ",", "::", "|", " ")
_HIVE_SEPARATOR = "\x01"
_HIVE_NULL = "\\N"
_SEPARATOR_ESCAPE = re.compile(r"\\(t|[0-3]?[0-7]{1,2}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})")
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_CRITEO_FEATURES = r"(,(-?\d+(\.0)?)?){13}(,([0-9a-f]{8})?){26}"
_JSON_DOCUMENT = re.compile(r'\s*(\[\s*\{|\{[ \t]*[\r\n])\s*"')
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
#: For each sparse format, what it calls a feature, and a pattern for one.
_SPARSE_FORMATS = {
    "libsvm": ("index:value", rf"(?:\d++|qid):{_NUMBER}"),
    "libffm": ("field:index:value", rf"\d++:\d++:{_NUMBER}"),
}

csv.field_size_limit(2 * MAX_LINE_BYTES)


@dataclass(frozen=True)
class Dialect:
    compression: str | None = None
    #: None: UTF-8, or Windows' Latin-1 where it is not that.
    encoding: str | None = None
    #: Whether lines can be found in the raw bytes: not so in UTF-16, or where they end in a bare CR.
    plain_lines: bool = True
    separator: str = ","
    #: None when the file does not show it.
    decimal: str | None = "."
    #: For each field, in the job's spelling if the job names it.
    names: tuple[str, ...] = ()
    lines_before_data: int = 0
    #: False: a quote is a character like any other.
    quotes: bool = True
    quoted_newlines: bool = False
    #: Whether a quote inside quotes has a backslash before it. None when the file's start does not show it.
    backslash_escapes: bool | None = False
    #: Whether a row may leave out the empty fields at its end.
    short_rows: bool = False
    missing: tuple[str, ...] = ()
    #: Of the file as stored, on average.
    line_bytes: float = 1.0
    #: Of any row of the sample.
    most_fields: int = 0
    #: The fields that hold values but have no name in the header, and so are not read. They count from 1.
    unnamed_fields: tuple[int, ...] = ()
    #: Set if the file is JSON Lines, which has no `names` and no use for the settings about separators and quotes.
    json_keys: JsonKeys | None = None

    @property
    def can_split(self) -> bool:
        return self.plain_lines and not self.compression and not self.quoted_newlines


@dataclass(frozen=True)
class FileStart:
    """The first bytes of a text file, decompressed."""

    path: str
    raw: bytes
    compression: str | None
    #: Whether the file goes on after them.
    has_more: bool

    @staticmethod
    def read(file: IO[bytes], path: str) -> "FileStart":
        file.seek(0)
        magic = file.read(4)
        file.seek(0)
        compression = next((name for start, name in _COMPRESSIONS.items() if magic.startswith(start)), None)
        stream = decompressed(file, compression)
        raw = stream.read(_SAMPLE_BYTES)
        if len(raw) == _SAMPLE_BYTES and raw.count(b"\n") + raw.count(b"\r") < 4:
            raw += stream.read(3 * MAX_LINE_BYTES)
            if last_end := next(islice(re.finditer(rb"[\r\n]", raw), _LONG_SAMPLE_LINES, None), None):
                return FileStart(path, raw[: last_end.end()], compression, has_more=True)
        return FileStart(path, raw, compression, has_more=bool(stream.read(1)))


def decompressed(file: IO[bytes], compression: str | None) -> IO[bytes]:
    return io.BufferedReader(pa.CompressedInputStream(file, compression), 2**20) if compression else file


def as_utf8(raw: bytes, encoding: str | None, path: str) -> bytes:
    if raw.isascii() and encoding is None:
        return raw
    try:
        return raw.decode(encoding or "utf-8").encode()
    except UnicodeDecodeError as error:
        if encoding is None and raw.decode(errors="ignore").isascii():
            return raw.decode("latin-1").translate(_WINDOWS_LETTERS).encode()
        near = raw[max(error.start - 20, 0) : error.start + 20]
        raise UserError(
            f"{path} is not all {encoding or 'UTF-8'} text, near {near!r}. Mend it, or set data.text.encoding."
        ) from None


_WINDOWS_LETTERS = {byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(128, 160)}


def rows_of(text: str, separator: str, quotes: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row's fields, with the number of its last line."""
    if len(separator.encode()) > 1:
        text, separator = text.replace(separator, UNIT_SEPARATOR), UNIT_SEPARATOR
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE)
    return ((reader.line_num, row) for row in reader)


def sniff(
    start: FileStart, settings: Text, wanted: Sequence[str], numeric: Collection[str] | None, behavior_version: int
) -> Dialect | None:
    """Return how a file is written, or None if there is nothing in it.

    `numeric` are the columns that may show the decimal mark, and None stands for all.
    """
    encoding, text = _decoded(start.raw, settings.encoding, start.path, start.has_more)
    if not text.strip():
        return None
    stored_bytes = len(pa.compress(start.raw, "zstd") if start.compression else start.raw)
    wide = encoding is not None and "\n".encode(encoding)[-2:] != b"\n"
    of_lines = Dialect(
        compression=start.compression,
        encoding=encoding,
        plain_lines=not wide and "\n" in text and not re.search("\r[^\n]", text),
        missing=settings.missing,
    )
    if json_keys := detect_json_lines(text):
        lines = max(text.count("\n"), text.count("\r"), 1)
        return replace(of_lines, json_keys=json_keys, line_bytes=stored_bytes / lines)

    reading = _best_reading(text, start.path, settings, wanted, behavior_version)
    columns = zip(reading.names, zip_longest(*reading.data, fillvalue=""), strict=False)
    voting = (cells for name, cells in columns if numeric is None or name in numeric)
    # A value with a whole row's separators in it is more likely a stray quote, which must not swallow rows unnoticed.
    broken = [cell for row in reading.data for cell in row if "\n" in cell]
    marks = (reading.separator, UNIT_SEPARATOR)
    multiline = bool(broken) and all(sum(map(cell.count, marks)) < len(reading.names) - 1 for cell in broken)
    is_hive = reading.separator == _HIVE_SEPARATOR and behavior_version > 1
    return replace(
        of_lines,
        separator=reading.separator,
        decimal=settings.decimal or _decimal_mark(voting, reading.separator),
        names=reading.names,
        lines_before_data=reading.lines_before_data,
        quotes=settings.quotes,
        quoted_newlines=multiline if settings.quoted_newlines is None else settings.quoted_newlines,
        backslash_escapes=reading.backslash_escapes,
        short_rows=reading.trimmed if settings.short_rows is None else settings.short_rows,
        missing=(*settings.missing, _HIVE_NULL) if is_hive else settings.missing,
        line_bytes=stored_bytes / max(len(reading.data), 1),
        most_fields=max(map(len, reading.data), default=0),
        unnamed_fields=reading.unnamed_fields,
    )


def _best_reading(text: str, path: str, settings: Text, wanted: Sequence[str], behavior_version: int) -> "_Reading":
    """Try each separator, and check that the best one gives the wanted columns."""
    sparse_format = None if settings.separator else _sparse_format(text)
    # Behavior version 1 reads such lines as fields between spaces, if that gives the job's columns.
    if sparse_format and behavior_version > 1:
        raise _sparse_refusal(path, sparse_format)
    separators = _separators(text, settings.separator, behavior_version)
    readings = (_Reading(text, separator, settings, wanted, behavior_version) for separator in separators)
    reading = max(readings, key=lambda one: (one.found, one.regularity))
    if sparse_format and reading.found < len(wanted):
        raise _sparse_refusal(path, sparse_format)
    reading.check(path, settings, wanted)
    return reading


def _separators(text: str, stated: str | None, behavior_version: int) -> Sequence[str]:
    """Return the separators to try. Of two that fit equally well, the earlier one is taken."""
    if stated is None:
        if _HIVE_SEPARATOR not in text:
            return _SEPARATORS
        return (_HIVE_SEPARATOR, *_SEPARATORS) if behavior_version > 1 else (*_SEPARATORS, _HIVE_SEPARATOR)
    meant = _SEPARATOR_ESCAPE.sub(lambda escape: codecs.decode(escape[0], "unicode_escape"), stated)
    if re.search("[\r\n\0\ud800-\udfff]", meant) or meant == '"':
        raise UserError(f"data.text.separator is {stated!r}, which cannot separate fields. Give another character.")
    # A file may also hold the escape itself, as when a script did not expand it.
    as_written = stated.replace("\\t", "\t")
    return [meant, as_written] if as_written != meant and as_written in text else [meant]


def _sparse_format(text: str) -> str | None:
    """Return the name of the format if the first lines are a label and then features with colons in them."""
    lines = (line.partition("#")[0].split() for line in text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN])
    rows = [words[1:] if re.fullmatch(_NUMBER, words[0]) else words for words in lines if words]
    if max(map(len, rows), default=0) < 2:
        return None
    for name, (_, feature) in _SPARSE_FORMATS.items():
        if all(re.fullmatch(feature, word) for row in rows for word in row):
            return name
    return None


def _sparse_refusal(path: str, name: str) -> UserError:
    return UserError(
        f"{path} is in the {name} format (a label, then {_SPARSE_FORMATS[name][0]} for each feature), which Shardwise "
        "does not read.\n  Convert it to JSON Lines or Parquet with lists, such as "
        '{"label": 1, "ids": [3, 17], "values": [1, 0.5]}, and give the table `columns: {name: ids, weights: values}`. '
        "To read each word as a column instead, set data.text.separator (--separator)."
    )


def _decoded(raw: bytes, encoding: str | None, path: str, more: bool) -> tuple[str | None, str]:
    """The file's encoding if that is certain, and the sample's whole lines."""
    encoding = encoding or next((name for mark, name in _MARKS.items() if raw.startswith(mark)), None)
    for start, guess in ((1, "utf-16-le"), (0, "utf-16-be")):
        zeros, others = (raw[at:200:2].count(0) for at in (start, 1 - start))
        if encoding is None and zeros > 0.4 * len(raw[:200]) > 4 * others:
            encoding = guess
    try:
        if encoding:
            text = codecs.getincrementaldecoder(encoding)("replace").decode(raw)
        else:
            lines = raw[: max(raw.rfind(b"\n"), raw.rfind(b"\r")) + 1] if more else raw
            if b"\0" in raw:
                kind = "a zip archive or a workbook" if raw.startswith(b"PK") else "neither Parquet nor text"
                raise UserError(
                    f"{path} is {kind}. Shardwise reads Parquet, and CSV, TSV or JSON Lines, plain or in gzip or zstd."
                )
            utf8 = as_utf8(lines, None, path)
            encoding, text = None if lines.isascii() or utf8 != lines else "utf-8", utf8.decode()
    except LookupError:
        raise UserError(f"data.text.encoding: {encoding} is not known. Try utf-8, utf-16, latin-1 or cp1252.") from None
    text = text[: max(text.rfind("\n"), text.rfind("\r")) + 1] if more else text
    if _JSON_DOCUMENT.match((text or raw[:1000].decode(errors="replace")).removeprefix("\ufeff")):
        raise UserError(
            f"{path} is one JSON document. Shardwise reads JSON Lines, with one object on each line: write them with "
            "jq -c '.[]', or with pandas' to_json(orient='records', lines=True)."
        )
    if (more and not text) or max(map(len, text.splitlines()), default=0) > MAX_LINE_BYTES:
        raise too_long(path)
    return encoding, text.removeprefix("\ufeff")


def too_long(place: str) -> UserError:
    return UserError(f"{place} has a line of over 4 MiB. Is a quote left open, or is it no table at all?")


def too_many_columns(path: str, count: int) -> UserError:
    return UserError(f"{path} has {count:,} columns, and the limit is {MAX_COLUMNS:,}.")


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().strip('"').strip().casefold()


class _Reading:
    """The sample, if its fields are parted by one separator."""

    def __init__(self, text: str, separator: str, settings: Text, wanted: Sequence[str], behavior_version: int) -> None:
        self.separator = separator
        self.backslash_escapes = settings.backslash_escapes
        if self.backslash_escapes is None:
            self.backslash_escapes = uses_backslashes(text, separator) if behavior_version > 1 else False
        if settings.quotes:
            text = with_doubled_quotes(text, separator, self.backslash_escapes, multiline=bool(self.backslash_escapes))
        rows = [
            (line, [cell.strip() for cell in row])
            for line, row in rows_of(text, separator, settings.quotes)
            if "".join(row).strip()
        ]
        width, count = Counter(len(row) for _, row in rows).most_common(1)[0] if rows else (0, 0)
        self.regularity = count / len(rows) if width > 1 else 0.0
        first = next((number for number, (_, row) in enumerate(rows) if len(row) == width), 0)

        sought = set(map(_plain, wanted))
        matches = [len(sought & set(map(_plain, row))) for _, row in rows[:_HEADER_WITHIN]]
        widest = max((len(row) for _, row in rows), default=0)
        top = rows[first][1] if rows else []
        criteo = _criteo_names(top, widest, wanted, sought)
        if criteo != CRITEO and (any(matches) or settings.names):
            criteo = ()
        #: Copies of Criteo's files go round with the tabs at the end of each line stripped.
        self.trimmed = bool(criteo) and all(row[-1] for _, row in rows) and any(len(row) < widest for _, row in rows)
        default = criteo or tuple(f"c{number}" for number in range(1, width + 1))
        unnamed = bool(settings.names) or bool(criteo) or (not any(matches) and sought <= set(default))
        self.has_header = bool(rows) and (not unnamed if settings.header is None else settings.header)
        if self.has_header:
            # The row with the most of the job's names, and of those the first that is as wide as the data.
            at = (
                max(range(len(matches)), key=lambda n: (matches[n], len(rows[n][1]) == width))
                if any(matches)
                else first
            )
            self.lines_before_data, names = rows[at][0], settings.names or tuple(rows[at][1])
            self.data = [row for _, row in rows[at + 1 :]]
        else:
            self.lines_before_data, names, self.data = 0, settings.names or default, [row for _, row in rows]
        if width > len(names) and not any(any(row[len(names) :]) for row in self.data):
            names += ("",) * (width - len(names))  # a separator at the end of every row
        spellings = {_plain(name): name for name in wanted if name not in names}
        self.names = tuple(name if name in wanted else spellings.get(_plain(name), name.strip('"')) for name in names)
        self.found = len(set(wanted) & set(self.names))

    @property
    def unnamed_fields(self) -> tuple[int, ...]:
        nameless = (number for number, name in enumerate(self.names) if not name)
        return tuple(number + 1 for number in nameless if any(any(row[number : number + 1]) for row in self.data))

    def check(self, path: str, settings: Text, wanted: Sequence[str]) -> None:
        if len(self.names) > MAX_COLUMNS:
            raise too_many_columns(path, len(self.names))
        counts = Counter(self.names)
        for name in wanted:
            if counts[name] > 1:
                raise UserError(f"{path} has two columns named {name}. Rename one, or name all in data.text.names.")
            if not counts[name]:
                hint = suggest(name, self.names, "columns")
                if self.names == CRITEO[1:] and not self.has_header:
                    hint = "It looks like Criteo's test set, which has only the columns I1 to I13 and C1 to C26."
                elif not self.found and not settings.names:
                    hint += (
                        f"\n  If it has no header, they are c1 to c{len(self.names)}, or as data.text.names (--names) "
                        "says. If it is split wrongly, set data.text.separator (--separator)."
                    )
                raise UserError(f"{path} has no column {name}. {hint_for_folder_column(path, name) or hint}")


def _criteo_names(first_row: list[str], widest: int, wanted: Sequence[str], sought: set[str]) -> tuple[str, ...]:
    """Return the columns of Criteo's headerless format, with or without its label, or nothing for another file.

    `sought` are the wanted names in their `_plain` form.
    """

    def starts_like(pattern: str, width: int) -> bool:
        return bool(re.fullmatch(pattern, "," + ",".join(first_row) + "," * (width - len(first_row))))

    if widest >= len(CRITEO) and starts_like(f",[01]{_CRITEO_FEATURES}", len(CRITEO)):
        return CRITEO
    features = CRITEO[1:]
    by_position = {f"c{number}" for number in range(1, widest + 1)}
    if widest != len(features) or set(wanted) <= by_position:
        return ()
    names_say_so = sought <= set(map(_plain, features)) and not sought <= by_position
    return features if names_say_so or starts_like(_CRITEO_FEATURES, widest) else ()


def _decimal_mark(columns: Iterator[Sequence[str]], separator: str) -> str | None:
    """`1,234` could be either, so only numbers that could not count. Columns of dates or of lists have no say."""
    seen = Counter[str]()
    for cells in columns:
        marked = [cell for cell in cells if re.fullmatch(r"[-+]?[\d.,]*[.,]\d+([eE][-+]?\d+)?", cell)]
        readings = [[mark for mark in ".," if _is_number(cell, mark)] for cell in marked]
        if all(readings):
            seen.update(marks[0] for marks in readings if len(marks) == 1)
    if separator == "," and seen["."]:
        return "."
    return seen.most_common(1)[0][0] if seen else None


def _is_number(cell: str, mark: str) -> bool:
    return bool(re.fullmatch(rf"[-+]?\d*\{mark}\d+([eE][-+]?\d+)?", cell) or re.match(GROUPED[mark], cell))
