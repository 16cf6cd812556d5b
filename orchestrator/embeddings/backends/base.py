"""The interface between the sharded tables and a device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from orchestrator.embeddings.host_reads import HostReads
from orchestrator.embeddings.storage.row_cache import RowCache
from orchestrator.embeddings.streams import SideStream
from orchestrator.step_monitor import StepMonitor
from planner.plan import Rows

Arrays = dict[str, np.ndarray]


class Shard(Protocol):
    """The rows of one table that this worker holds. All row numbers here count from the start of the shard."""

    #: A byte for each row, on the device that the ids arrive on.
    dirty_bits: Tensor
    #: The weights and each part of the optimizer's state, padded for fbgemm. For a cache, these are its slots.
    parts: dict[str, Tensor]

    def prepare_lookup(self, ids: Tensor, will_update: bool, monitor: StepMonitor) -> Tensor:
        """Make the rows resident, and point `ids` at where the kernel finds them. Returns the ids as they were."""

    def locate(self, rows: Tensor) -> Tensor | None:
        """Where rows of the last lookup are in `parts`. None if their current values cannot be read there."""

    def read(self, rows: slice | np.ndarray) -> Arrays:
        """Copies of a range of rows or of some ascending ones, in host memory and without padding."""

    def write(self, rows: np.ndarray, parts: Arrays) -> None:
        """Set some parts of some ascending rows."""

    def return_to_arena(self) -> None:
        """Leave the current values where the next generation will look for them."""


class SparseUpdate(Protocol):
    """The optimizer of the tables that one fbgemm kernel looks up. It runs during the backward pass."""

    def set_step(self, steps_done: int, earlier_steps: int, sample_parts: np.ndarray | None) -> None:
        """`sample_parts` has the microbatch of each of the coming lookup's samples, or is None if there are none.

        With it, the gradients of equal ids are added in the order that `planner/microbatches.py` describes.
        """


class Backend(Protocol):
    #: Whether fbgemm's kernels work directly in the arena. Otherwise they allocate memory of their own.
    in_arena: bool
    #: Whether fbgemm applies the optimizer. Otherwise it only looks rows up, and keeps no state.
    fused: bool
    #: The caches of this worker's tables on disk, by table.
    row_caches: dict[str, RowCache]
    #: Ids travel and are looked at on this stream, so that the host need not wait for the step before.
    side_stream: SideStream
    host_reads: HostReads

    def adopt(self, kernel: Any, held: Sequence[Rows]) -> tuple[dict[str, Shard], SparseUpdate]:
        """Connect a newly built fbgemm kernel to the rows of its tables, which the arena holds."""

    def mark_changed(self, rows: Mapping[str, Tensor]) -> Callable[[], dict[str, Tensor]]:
        """Set the dirty bits of each table's rows.

        The function that this returns gives the rows that the undo log lacks, each once. It may wait for the device.
        """

    def finish_update(self) -> None:
        """This is called after each step's backward pass."""

    def flush(self) -> None:
        """Write back what the device has cached, so that `Shard.read` sees it."""

    def invalidate(self) -> None:
        """Drop what the device has cached, after a `Shard.write`."""
