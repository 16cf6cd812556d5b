"""A data set as the cache holds it: rows by global number."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from orchestrator.data.layout import Layout
from orchestrator.errors import UserError
from orchestrator.job.data import Data

#: For a standardized column its mean and deviation, and for a bucketed one its boundaries.
Statistics = Mapping[str, tuple[float, ...]]


@dataclass(frozen=True)
class Dataset:
    layout: Layout
    #: Each file of records, with its global rows.
    segments: tuple[tuple[str, range], ...]
    skipped_rows: int = 0
    first_skipped: str = ""
    #: Of the content of its files.
    fingerprint: str = ""
    #: Of its records.
    checksum: str = ""
    #: What decoding had to say about its columns.
    warnings: tuple[str, ...] = ()

    @property
    def rows(self) -> int:
        return self.segments[-1][1].stop if self.segments else 0


@dataclass(frozen=True)
class Split:
    """The rows of a data set that serve for training, or for evaluation."""

    dataset: Dataset
    rows: range
    statistics: Statistics = field(default_factory=dict)


def training_rows(data: Data, rows: int) -> int:
    return rows - round(rows * (data.eval_fraction or 0))


def splits_of(data: Data, train: Dataset, held_out: Dataset | None) -> tuple[Split, Split | None]:
    for key, dataset in (("train", train), ("eval", held_out)):
        if dataset and not dataset.rows:
            raise UserError(
                f"data.{key}: {getattr(data, key)} has no rows{' but bad ones' * bool(dataset.skipped_rows)}."
            )
    if held_out or not data.eval_fraction:
        return Split(train, range(train.rows)), Split(held_out, range(held_out.rows)) if held_out else None
    cut = training_rows(data, train.rows)
    if not 0 < cut < train.rows:
        raise UserError(
            f"data.eval_fraction is {data.eval_fraction}: of {train.rows} rows that leaves none for "
            f"{'evaluation' if cut else 'training'}. Change it, or remove it."
        )
    return Split(train, range(cut)), Split(train, range(cut, train.rows))
