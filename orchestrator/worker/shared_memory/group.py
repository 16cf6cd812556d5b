"""A process group on `SharedMemoryLinks`. It has the four collectives that a step uses."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.worker.shared_memory.links import SharedMemoryLinks

_BACKEND = "shardwise_shared_memory"


def new_group(links: SharedMemoryLinks) -> Any:
    """A group of all ranks, which the functions of `torch.distributed` accept. Every rank must call this."""
    if _BACKEND not in dist.Backend.backend_list:
        dist.Backend.register_backend(_BACKEND, lambda _, own: _Group(own), extended_api=True, devices=["cpu"])
    return dist.new_group(backend=_BACKEND, pg_options=links)


class _Work(dist.Work):
    """A collective that has begun. No thread works on it in the background: `wait` reads what the peers have sent."""

    def __init__(self, finish: Callable[[], None]) -> None:
        super().__init__()
        self._finish: Callable[[], None] | None = finish

    def wait(self, timeout: Any = None) -> bool:
        if self._finish:
            self._finish()
            self._finish = None
        return True


class _Group(dist.ProcessGroup):
    """Sums are made in the order of the ranks. Inputs and outputs must be contiguous."""

    def __init__(self, links: SharedMemoryLinks) -> None:
        super().__init__(links.rank, links.size)  # type: ignore[call-arg]
        self._links = links

    def getBackendName(self) -> str:
        return _BACKEND

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], options: Any = None
    ) -> _Work:
        return self._begin(self._parts(input, input_sizes), partial(_copy_each, self._parts(output, output_sizes)))

    def all_gather_single(self, output: Tensor, input: Tensor, options: Any = None) -> _Work:
        return self._begin([input.detach().reshape(-1)] * self.size(), partial(_copy_each, self._parts(output)))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, options: Any) -> _Work:
        _require_sum(options)
        return self._begin(self._parts(input), partial(_add_up, output.detach().view(-1)))

    def allreduce(self, tensors: list[Tensor], options: Any) -> _Work:  # type: ignore[override]
        """With more than two ranks, the work's `wait` is a collective call too."""
        _require_sum(options)
        values = tensors[0].detach().view(-1)
        if self.size() == 2:  # this copies no more than two rounds would, and spares a wait for the other rank
            return self._begin([values, values], partial(_add_up, values))
        slices = values.tensor_split(self.size())
        own_sum = torch.empty_like(slices[self.rank()])
        scattering = self._begin(slices, partial(_add_up, own_sum))

        def gather() -> None:
            scattering.wait()
            self._begin([own_sum] * self.size(), partial(_copy_each, slices)).wait()

        return _Work(gather)

    def _begin(self, parts: Sequence[Tensor], on_arrival: Callable[[list[Tensor]], None]) -> _Work:
        return _Work(partial(self._links.finish_round, self._links.begin_round(parts, on_arrival)))

    def _parts(self, values: Tensor, rows: Sequence[int] = ()) -> Sequence[Tensor]:
        """Flat views, one for each rank: of so many `rows` each, or else of equal size."""
        row_size = values.shape[1:].numel()
        sizes = [count * row_size for count in rows] if rows else [values.numel() // self.size()] * self.size()
        return values.detach().view(-1).split(sizes)


def _copy_each(targets: Sequence[Tensor], parts: list[Tensor]) -> None:
    for target, part in zip(targets, parts, strict=True):
        target.copy_(part.view_as(target))


def _add_up(target: Tensor, parts: list[Tensor]) -> None:
    """`target` may be one of the first two parts."""
    torch.add(parts[0], parts[1], out=target)
    for part in parts[2:]:
        target += part


def _require_sum(options: Any) -> None:
    if options.reduceOp != dist.ReduceOp.SUM:
        raise NotImplementedError("The shared memory group can only sum.")
