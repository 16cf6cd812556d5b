"""Signs that the data to score does not match what a model was trained on."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from orchestrator.data.columns import Bags
from orchestrator.data.layout import Layout
from orchestrator.data.sources import DataFile
from orchestrator.data.vocabulary import SHARED_ROW
from orchestrator.serving.export import file_kind
from orchestrator.serving.export_reader import ExportReader
from orchestrator.serving.trained_rows import are_trained

#: A column with a larger share of unknown ids than this gets a warning.
_HIGH_SHARE = 0.5


@dataclass
class IdCounts:
    """For each column, how many ids were scored and how many of them the model does not know."""

    scored: Counter[str] = field(default_factory=Counter)
    unknown: Counter[str] = field(default_factory=Counter)

    def add(self, layout: Layout, bags: Sequence[Bags], trained_rows: Mapping[str, np.ndarray]) -> None:
        """A column is not counted if its table is not exact and has no bitmap in `trained_rows`."""
        for column, column_bags in zip(layout.id_columns, bags, strict=True):
            rows = column_bags.rows[column_bags.offsets[0] : column_bags.offsets[-1]]
            if column.ids == "exact":
                known = rows != SHARED_ROW
            elif column.table in trained_rows:
                known = are_trained(trained_rows[column.table], rows)
            else:
                continue
            self.scored[column.name] += len(rows)
            self.unknown[column.name] += len(rows) - int(np.count_nonzero(known))

    def merge(self, other: "IdCounts") -> None:
        self.scored += other.scored
        self.unknown += other.unknown

    def shares(self, layout: Layout) -> dict[str, float | None]:
        """Returns each column's share of unknown ids, or None if it was not counted or held no id."""
        names = [column.name for column in layout.id_columns]
        return {name: self.unknown[name] / self.scored[name] if self.scored[name] else None for name in names}


def show_shares(shares: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {'not measured' if share is None else f'{share:.1%}'}" for name, share in shares.items())


def warn_of_unknown_ids(shares: Mapping[str, float | None], warn: Callable[[str], None]) -> None:
    high = {name: share for name, share in shares.items() if share is not None and share > _HIGH_SHARE}
    if high:
        warn(
            f"Warning: most ids are unknown to the model in these columns: {show_shares(high)}. "
            "Unless they really are new, check that they are written as in the training data."
        )


def warn_of_file_kind(bundle: ExportReader, files: Sequence[DataFile], warn: Callable[[str], None]) -> None:
    """Under behavior version 1, one id may get different rows from text and from Parquet."""
    if bundle.job.behavior_version != 1 or not bundle.trained_on:
        return
    other = next((file for file in files if file_kind(file.rows) not in bundle.trained_on), None)
    if other is not None:
        warn(
            f"Warning: this model was trained on {bundle.trained_on[0]} files, and {other.path} is "
            f"{file_kind(other.rows)}. Its behavior_version is 1, which reads ids such as 10.0, True and missing "
            f"markers differently in the two. Score {bundle.trained_on[0]} files, or train a new model."
        )
