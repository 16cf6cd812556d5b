"""Decodes one stream's rows from any position on. How a share is divided into blocks is part of the stored order."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from orchestrator.data.bags import Bags
from orchestrator.data.data_file import DataFile, Span
from orchestrator.data.decode import Skipped, decode_good_rows
from orchestrator.data.pieces import Piece, read_pieces
from orchestrator.data.stream.files import StreamedData
from orchestrator.data.stream.order import Share, StreamOrder

_TEXT_BLOCK_BYTES = 2**20
#: Smaller row groups are joined with their neighbours, since a block costs a request to object storage.
_LEAST_GROUP_BYTES = 2**18
#: Text that cannot be cut is shared out by row numbers: each multiplied by an odd number, modulo a power of two.
_ROW_MULTIPLIER = 2531
_ROW_MODULUS = 4096


class Position(NamedTuple):
    """The place of a stream's next row. Shares and blocks are numbered in the order in which they are read."""

    share: int = 0
    block: int = 0
    #: This counts all rows of the block, also bad ones and those that the filter leaves out.
    row: int = 0


@dataclass(frozen=True)
class DecodedRows:
    """The good rows of one piece, as `decode` returns them."""

    floats: np.ndarray
    bags: list[Bags]
    #: The piece's bad rows. They are not counted again when reading begins inside the piece.
    skipped: Skipped
    _block: Position
    #: The number in its block of each good row.
    _numbers: np.ndarray

    def __len__(self) -> int:
        return len(self._numbers)

    def position_after(self, rows: int) -> Position:
        return self._block._replace(row=int(self._numbers[rows - 1]) + 1)


@dataclass(frozen=True)
class _Block:
    spans: tuple[Span, ...]
    #: The rows of the spans that belong to the share.
    rows: range = range(2**62)
    #: For text that cannot be cut, the remainders of those among them that do.
    remainders: range | None = None


def decoded_rows(data: StreamedData, order: StreamOrder, stream: int, start: Position) -> Iterator[DecodedRows]:
    shares = order.shares(data, stream)
    for share_number, share in itertools.islice(enumerate(shares), start.share, None):
        blocks = _blocks_of(data.describe(share.file), share, data.weights[share.file])
        for block_number, block in enumerate(order.block_order(share, len(blocks))):
            position = Position(share_number, block_number)
            if position[:2] >= start[:2]:
                yield from _decoded_block(data, blocks[block], max(position, start))


def _blocks_of(file: DataFile, share: Share, weight: int) -> list[_Block]:
    def scaled(total: int) -> range:
        return range(total * share.start // weight, total * share.stop // weight)

    if file.dialect is None:
        return _row_group_blocks(file, scaled(file.rows or 0))
    if not file.dialect.can_split:
        remainders = scaled(_ROW_MODULUS)
        return [_Block((Span(file, 0, None, file.bytes),), remainders=remainders)] if remainders else []
    own = scaled(file.bytes)
    cuts = [*own[::_TEXT_BLOCK_BYTES], own.stop]
    return [_Block((Span(file, start, stop, stop - start),)) for start, stop in itertools.pairwise(cuts)]


def _row_group_blocks(file: DataFile, own: range) -> list[_Block]:
    """`own` are the share's rows in the file."""
    firsts: list[int] = []
    spans: list[list[Span]] = []
    first_row = 0
    size_bytes = _LEAST_GROUP_BYTES
    for group, (rows, group_bytes) in enumerate(file.groups):
        if max(first_row, own.start) < min(first_row + rows, own.stop):
            if size_bytes >= _LEAST_GROUP_BYTES:
                firsts.append(first_row)
                spans.append([])
                size_bytes = 0
            spans[-1].append(Span(file, group, group + 1, group_bytes))
            size_bytes += group_bytes
        first_row += rows
    return [
        _Block(tuple(block), range(max(own.start - first, 0), own.stop - first))
        for first, block in zip(firsts, spans, strict=True)
    ]


def _decoded_block(data: StreamedData, block: _Block, start: Position) -> Iterator[DecodedRows]:
    """The rows before `start` are read too, since no format can skip them, but they are not converted."""
    layout = data.layout
    wanted = range(max(start.row, block.rows.start), block.rows.stop)
    first = 0
    for piece in read_pieces(block.spans, layout.columns):
        numbers = np.arange(first, first + len(piece.batch))
        was_begun = start.row > max(first, block.rows.start)
        first += len(numbers)
        if was_begun and first <= wanted.start:
            continue
        is_own = (numbers >= wanted.start) & (numbers < wanted.stop)
        if block.remainders is not None:
            remainders = numbers * _ROW_MULTIPLIER % _ROW_MODULUS
            is_own &= (remainders >= block.remainders.start) & (remainders < block.remainders.stop)
            piece = replace(piece, ragged=0) if block.remainders.start else piece
        if is_own.any() or piece.ragged:
            own = piece if is_own.all() else piece.only(np.flatnonzero(is_own))
            skipped = Skipped(layout.skip_bad_rows)
            good, floats, bags = decode_good_rows(own, layout, skipped)
            yield DecodedRows(
                floats, bags, Skipped(0) if was_begun else skipped, start, _numbers_of(good, piece, numbers)
            )
        if first >= wanted.stop:
            return


def _numbers_of(good: Piece, whole: Piece, numbers: np.ndarray) -> np.ndarray:
    return numbers if len(good.numbers) == len(numbers) else numbers[whole.numbers.searchsorted(good.numbers)]
