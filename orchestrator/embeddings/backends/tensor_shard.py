"""A shard whose rows all lie in tensors, in order. Both backends use it."""

import numpy as np
import torch
from torch import Tensor

from orchestrator.embeddings.backends.base import Arrays
from orchestrator.embeddings.gather import copy, gather
from orchestrator.embeddings.storage.arena import DIRTY_BITS, Arena
from orchestrator.step_monitor import StepMonitor
from planner.plan import Rows
from planner.specs import TableSpec


def arena_tensors(arena: Arena, rows: Rows) -> tuple[dict[str, Tensor], Tensor]:
    """Views of the rows' parts in the arena, and of their dirty bits."""
    parts = {name: torch.from_numpy(values) for name, values in arena.padded(rows).items()}
    dirty_bits = parts.pop(DIRTY_BITS.name)[:, 0]
    return parts, dirty_bits


class TensorShard:
    def __init__(self, table: TableSpec, parts: dict[str, Tensor], dirty_bits: Tensor) -> None:
        self.parts = parts
        self.dirty_bits = dirty_bits
        self._table = table

    def prepare_lookup(self, ids: Tensor, will_update: bool, monitor: StepMonitor) -> Tensor:
        return ids

    def locate(self, rows: Tensor) -> Tensor | None:
        return rows

    def read(self, rows: slice | np.ndarray) -> Arrays:
        places = None if isinstance(rows, slice) else torch.from_numpy(rows).to(self.dirty_bits.device)
        copies = {}
        for part in self._table.parts:
            values = self.parts[part.name]
            taken = copy(values[rows]) if places is None else gather(values, places)
            copies[part.name] = taken[:, : part.width].cpu().numpy()
        return copies

    def write(self, rows: np.ndarray, parts: Arrays) -> None:
        device = self.dirty_bits.device
        places = torch.from_numpy(rows).to(device)
        for name, values in parts.items():
            self.parts[name][places, : values.shape[1]] = torch.tensor(values, device=device)

    def return_to_arena(self) -> None:
        """There is nothing to do while the tensors are views of the arena."""
