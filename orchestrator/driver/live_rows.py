"""Read and write the rows of a running model, through the workers that hold them."""

from collections.abc import Mapping

import numpy as np

from orchestrator.driver.resharder import Call, Generation


class LiveRows:
    """This is the `RowAccess` of `rows/edits.py` for a running job."""

    def __init__(self, generation: Generation, call: Call) -> None:
        self._generation = generation
        self._call = call

    def read(self, table: str, index: np.ndarray) -> dict[str, np.ndarray]:
        arguments = {worker: (table, index[own]) for worker, own in self._by_worker(table, index).items()}
        found = self._call("read_rows", arguments)
        return {name: np.concatenate([parts[name] for parts in found]) for name in found[0]}

    def write(self, table: str, index: np.ndarray, parts: Mapping[str, np.ndarray]) -> None:
        arguments = {
            worker: (table, index[own], {name: values[own] for name, values in parts.items()})
            for worker, own in self._by_worker(table, index).items()
        }
        self._call("write_rows", arguments)

    def _by_worker(self, table: str, index: np.ndarray) -> dict[int, slice]:
        """The part of an ascending index that each worker holds, in row order."""
        found = {}
        for rank, rows in self._generation.plan.shards(table).items():
            start, stop = index.searchsorted([rows.start, rows.stop])
            if start < stop:
                found[self._generation.workers[rank]] = slice(start, stop)
        return found
