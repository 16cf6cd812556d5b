"""Opens a data set for streaming. Few of its files are looked into beforehand, however many it has."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import xxhash

from orchestrator.data.data_file import DataFile, estimated_rows
from orchestrator.data.dataset import Statistics, held_out_from
from orchestrator.data.describe import Describer
from orchestrator.data.files import open_file
from orchestrator.data.layout import Layout
from orchestrator.data.listing import FileInfo
from orchestrator.data.sources import Sources, list_data, snapshots_of
from orchestrator.errors import UserError
from orchestrator.job.data import Data, Role
from orchestrator.job.schema import Job

# The order of the samples depends on these three, so they must not change.
#: This many files are looked into, to check their columns and to sample their rows.
_SAMPLED_FILES = 8
#: Up to this many binary files, all footers are read, so that the streams get equally many rows.
MOST_COUNTED_FILES = 256
#: Plain text can be cut anywhere, but a stream is not given less than this.
_LEAST_TEXT_BYTES = 2**16

_KEPT_DETAILS = ("path", "size", "partition", "table_columns", "field_ids")
#: A sample for the planner reads at most one block in so many.
_BLOCKS_PER_SAMPLE_PLACE = 16


@dataclass(frozen=True)
class StreamedData:
    """All that a worker needs to stream a data set, or the part of it that is for training or for evaluation."""

    layout: Layout
    #: The name of each file, and its details from the listing.
    files: tuple[tuple[str, FileInfo], ...]
    #: The number of rows of each file, or else of bytes.
    weights: tuple[int, ...]
    #: The part that is read of the files, which lie end to end by their weights.
    part: range
    partition_types: Mapping[str, pa.DataType]
    #: About how many row groups, or other pieces that can be read by themselves, all the files have.
    blocks: int
    #: About how many rows they have, before any filter.
    rows: int
    fingerprint: str
    statistics: Statistics = field(default_factory=dict)

    @property
    def fraction(self) -> float:
        return len(self.part) / max(sum(self.weights), 1)

    def describe(self, number: int) -> DataFile:
        """Look into one of the files."""
        name, info = self.files[number]
        describer = Describer.of(self.layout)
        file, _ = describer.describe(name, info, "ends")
        with open_file(file.path) as stream:
            size_bytes = stream.seek(0, 2)
        has_only_grown = size_bytes > file.bytes and file.dialect is not None and file.dialect.can_split
        if size_bytes != file.bytes and not has_only_grown:
            raise UserError(f"{file.path} has changed since it was listed. Put it back as it was.")
        return describer.with_partition(file, info["partition"], self.partition_types)


@dataclass(frozen=True, kw_only=True)
class StreamedSources(Sources):
    """A data set to stream. Its `files` are only those that were looked into."""

    data: StreamedData
    #: Whether the weights are numbers of rows.
    is_counted: bool

    @property
    def estimated_rows(self) -> int:
        return self.data.rows

    @property
    def sample_places(self) -> int:
        return min(self.data.blocks // _BLOCKS_PER_SAMPLE_PLACE + 1, super().sample_places)


def open_streamed(job: Job, role: Role, pinned: Mapping[str, int] | None = None) -> StreamedSources:
    """List a job's `data.train` or `data.eval`. `pinned` are snapshots to keep to."""
    place = f"data.{role}: {job.data.shown_paths(role)}"
    sources = streamed_sources(f"data.{role}", list_data(job, role, pinned or {}), Layout.of(job, role=role), place)
    if not sources.data.part:
        raise UserError(f"{place} has no rows.")
    return sources


def streamed_sources(key: str, listed: Mapping[str, FileInfo], layout: Layout, place: str) -> StreamedSources:
    """`key` and `place` name the data set in messages."""
    found = {name: info for name, info in listed.items() if info["size"]}
    describer = Describer.of(layout)
    names = list(found)
    spread = np.unique(np.linspace(0, len(names) - 1, min(_SAMPLED_FILES, len(names))).round().astype(int))
    looked_into = {names[number]: found[names[number]] for number in spread}
    described = describer.describe_all(looked_into, "ends", place)
    if len(looked_into) < len(found) <= MOST_COUNTED_FILES and not any(file.dialect for file in described):
        looked_into = found
        described = describer.describe_all(found, "ends", place)

    is_counted = len(looked_into) == len(found) and not any(file.dialect for file in described)
    rows = {file.name: file.rows or 0 for file in described}
    weights = tuple(rows.get(name, 0) if is_counted else info["size"] for name, info in found.items())
    scale = sum(info["size"] for info in found.values()) / max(sum(info["size"] for info in looked_into.values()), 1)
    identity = [[(name, info["size"]) for name, info in found.items()], [file.fingerprint for file in described]]
    data = StreamedData(
        layout=layout,
        files=tuple((name, {key: info[key] for key in _KEPT_DETAILS if key in info}) for name, info in found.items()),
        weights=weights,
        part=range(sum(weights)),
        partition_types=describer.partition_types(found.values()),
        blocks=sum(map(_blocks_of, described)) * len(found) // max(len(looked_into), 1),
        rows=round(estimated_rows(described) * scale),
        fingerprint=xxhash.xxh3_64_hexdigest(repr(identity).encode()),
    )
    return StreamedSources(key, described, layout, snapshots_of(found), data=data, is_counted=is_counted)


def streamed_splits(
    settings: Data, train: StreamedData, held_out: StreamedData | None
) -> tuple[StreamedData, StreamedData | None]:
    """Return the part for training and that for evaluation, which is `held_out` or else the end of `train`."""
    if not settings.eval_fraction:
        return train, held_out
    cut = held_out_from(settings, len(train.part))
    return replace(train, part=train.part[:cut]), replace(train, part=train.part[cut:])


def _blocks_of(file: DataFile) -> int:
    if file.dialect is None:
        return sum(rows > 0 for rows, _ in file.groups)
    return max(file.bytes // _LEAST_TEXT_BYTES, 1) if file.dialect.can_split else 1
