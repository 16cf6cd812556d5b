"""Does the work of a scorer's first request before it gets any: the catalogue, and the vectors of its items."""

from orchestrator.data.decode import Skipped
from orchestrator.data.layout import Layout
from orchestrator.data.pieces import Piece, read_pieces
from orchestrator.data.sources import Sources
from orchestrator.errors import warn
from orchestrator.serving import inputs
from orchestrator.serving.outputs import find_catalogue
from orchestrator.serving.scorer import Scorer
from orchestrator.serving.sides import catalogue_layout
from orchestrator.serving.threads import torch_threads


class Preparer:
    def __init__(self, catalogue: str | None, threads: int) -> None:
        """`catalogue` is the path of the items to recommend. It is read once."""
        self._catalogue = catalogue
        self._threads = threads
        self._pieces: list[Piece] | None = None
        self._columns: set[str] = set()

    def __call__(self, scorer: Scorer) -> None:
        with torch_threads(self._threads):
            if self._catalogue:
                self._use_catalogue(scorer, self._catalogue)
            if scorer.job.task.finds_items:
                scorer.retriever.prepare()

    def _use_catalogue(self, scorer: Scorer, path: str) -> None:
        if self._pieces is None:
            found = find_catalogue(scorer.job, scorer.layout, path, _find)
            self._pieces = list(read_pieces(sum(found.stripes, ()), found.layout.columns))
            self._columns = set(found.layout.columns)
        layout = catalogue_layout(scorer.job, scorer.layout, lambda wanted: self._columns.issuperset(wanted.columns))
        scorer.retriever.use_catalogue(layout, self._pieces, Skipped(0, way_out=""))


def _find(path: str, layout: Layout) -> Sources:
    return inputs.find([path], layout, (), (), warn)
