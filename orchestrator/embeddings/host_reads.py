"""Read a device's small results back to the host. All that a step needs are read in one copy."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from orchestrator.embeddings.streams import SideStream

#: Returns an array that was requested. It waits for the device unless the array has been read already.
Read = Callable[[], np.ndarray]


class HostReads:
    """The copy runs on the side stream, so the host does not wait for all that the main stream has queued."""

    def __init__(self, stream: SideStream) -> None:
        self._stream = stream
        #: For each request that has not been read, what gives its tensor, and a list for the result.
        self._pending: list[tuple[Callable[[], Tensor], list[np.ndarray]]] = []

    def request(self, values: Callable[[], Tensor]) -> Read:
        """`values` is called later, on the side stream. It must make that stream wait for a flat tensor of int64."""
        result: list[np.ndarray] = []
        self._pending.append((values, result))
        return partial(self._read, result)

    def _read(self, result: list[np.ndarray]) -> np.ndarray:
        if not result:
            pending, self._pending = self._pending, []
            with self._stream.current():
                tensors = [values() for values, _ in pending]
                unread = torch.cat(tensors).cpu().numpy()
            for tensor, (_, own_result) in zip(tensors, pending, strict=True):
                own_result.append(unread[: len(tensor)])
                unread = unread[len(tensor) :]
        return result[0]
