"""Sum each microbatch's tensors over all workers, and give every worker the result as one flat tensor."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.worker import torch_private
from planner.microbatches import BatchSplit


class AllReduce(Protocol):
    """It serves one step. `start` and the function that it returns are collective calls."""

    def add(self, part: int, tensors: list[Tensor]) -> None:
        """Take over the flat tensors of this worker's next part."""

    def start(self) -> Callable[[], Tensor]:
        """Begin the exchange. The function that this returns waits for the sum, which may end in some padding."""


def new_all_reduce(split: BatchSplit, size: int, device: torch.device, group: Any) -> AllReduce:
    """`size` is the number of values in all of a part's tensors."""
    return TreeAllReduce(split, size, device, group) if split.microbatches else PlainAllReduce(group)


class PlainAllReduce:
    """Each worker has one part, and the order of the additions is the library's."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def add(self, part: int, tensors: list[Tensor]) -> None:
        self._values = torch.cat(tensors)

    def start(self) -> Callable[[], Tensor]:
        work = dist.all_reduce(self._values, group=self._group, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return self._values

        return wait


class TreeSum:
    """Adds tensors in the order of the tree in `planner/microbatches.py`. It keeps one sum for each level at most."""

    def __init__(self) -> None:
        #: Partial sums, each with its first part.
        self._stack: list[tuple[int, list[Tensor]]] = []

    def add(self, part: int, tensors: list[Tensor]) -> None:
        """`tensors` are a part's, or the sum of a subtree that begins at `part`. Parts must ascend."""
        # Two parts meet in the tree at the level of the highest bit in which their numbers differ.
        while len(self._stack) > 1 and self._stack[-2][0] ^ self._stack[-1][0] < self._stack[-1][0] ^ part:
            self._add_top_two()
        self._stack.append((part, tensors))

    def total(self) -> list[Tensor]:
        while len(self._stack) > 1:
            self._add_top_two()
        return self._stack[0][1]

    def _add_top_two(self) -> None:
        _, later = self._stack.pop()
        part, earlier = self._stack.pop()
        # This is not done in place, because autograd may give two parameters the same memory as their gradient.
        self._stack.append((part, torch_private.add_each(earlier, later)))


def sum_subtrees(sums: dict[int, Tensor]) -> Tensor:
    """Finish the tree from its subtrees' sums, which are given by their first parts. Each level is one operation."""
    size = 1
    while len(sums) > 1:
        left = [part for part in sums if part % (2 * size) == 0 and part + size in sums]
        if left:
            added = torch_private.add_each([sums[part] for part in left], [sums.pop(part + size) for part in left])
            sums.update(zip(left, added, strict=True))
        size *= 2
    return sums[0]


class TreeAllReduce:
    """A reduce-scatter and an all-gather, with the additions in the tree's order.

    Each worker adds up its own subtrees, and sends every other worker one slice of those sums. It then finishes the
    tree for its own slice. With one subtree a worker, that moves as many bytes as a ring all-reduce.
    """

    def __init__(self, split: BatchSplit, size: int, device: torch.device, group: Any) -> None:
        self._split = split
        self._group = group
        self._slice_size = -(-size // split.workers)
        self._padding = torch.zeros(-size % split.workers, device=device)
        self._device = device
        self._own_sums = {subtree: TreeSum() for subtree in split.subtrees[dist.get_rank()]}

    def add(self, part: int, tensors: list[Tensor]) -> None:
        subtree = next(subtree for subtree in self._own_sums if part in subtree)
        self._own_sums[subtree].add(part, tensors)

    def start(self) -> Callable[[], Tensor]:
        workers = self._split.workers
        sums = [torch.cat([*own.total(), self._padding]).view(workers, 1, -1) for own in self._own_sums.values()]
        if workers == 1:
            return lambda: sums[0].view(-1)
        if len(sums) == 1:
            sent = sums[0]
        else:
            sent = torch.cat([torch.empty(workers, 0, self._slice_size, device=self._device), *sums], dim=1)
        counts = [len(subtrees) for subtrees in self._split.subtrees]
        received = torch.empty(sum(counts), self._slice_size, device=self._device)
        work = dist.all_to_all_single(
            received, sent.view(-1, self._slice_size), counts, [len(sums)] * workers, self._group, async_op=True
        )

        def wait() -> Tensor:
            work.wait()
            first_parts = [subtree.start for of_rank in self._split.subtrees for subtree in of_rank]
            own_slice = sum_subtrees(dict(zip(first_parts, received, strict=True)))
            result = torch.empty(workers * self._slice_size, device=self._device)
            dist.all_gather_into_tensor(result, own_slice, self._group)
            return result

        return wait
