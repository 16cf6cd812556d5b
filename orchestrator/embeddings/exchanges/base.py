"""What the two exchanges have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from orchestrator.embeddings.features import IdBatch
from planner.specs import TableSpec


@dataclass(frozen=True)
class Feature:
    """One id column's use of one table, or of one column block of it."""

    #: TorchRec's name for it. It gives `.` and `@` a meaning, and users' names may hold them.
    key: str
    column: str
    table: TableSpec
    positional: bool
    rule: "GradientRule"


class Output(Protocol):
    """One step's embeddings for this worker's samples. It collects their gradients, microbatch by microbatch."""

    def embeddings(self, samples: range) -> dict[str, Tensor]:
        """Fresh tensors by `Feature.key`: each bag's sum as [sample, dim], or each id's row if positions matter.

        The model's autograd graph ends at these, so its code runs no collective. `backward` sends their gradients.
        """

    def backward(self) -> None:
        """Send all gradients to their rows, where the optimizer is applied. This is a collective call."""


def with_gradients_to(take: Callable[[list[Tensor]], None], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Have autograd track new tensors, and pass all their gradients to `take` at once. The unused ones' are zeros."""
    return _GraphStart.apply(_ANCHOR, take, tensors) if torch.is_grad_enabled() else tensors


#: Autograd calls a backward pass only if some input needs a gradient.
_ANCHOR = torch.zeros((), requires_grad=True)


class _GraphStart(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Tensor, take: Any, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        context.take = take
        return tuple(tensors)

    @staticmethod
    @torch.no_grad()
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, None]:
        context.take(list(gradients))
        return None, None, None


@dataclass(frozen=True)
class Request:
    """What this worker asks the owners for in one step."""

    #: Makes the KeyedJaggedTensor for TorchRec.
    features: Callable[[], Any]
    #: For each slot of all workers' tensors, in rank order, its microbatch. None in a run without microbatches.
    slot_parts: np.ndarray | None
    #: Turns the result of TorchRec's module into embeddings.
    read_output: Callable[[Any], Output]


class Exchange(Protocol):
    #: TorchRec's sharded module.
    module: Any
    #: The fbgemm kernels that hold this worker's rows, in the order in which their ids arrive.
    kernels: list[Any]

    def request(self, ids: IdBatch) -> Request: ...


@dataclass(frozen=True)
class GradientRule:
    """What happens to the gradient of a table's bag or position before it is sent."""

    #: Each element is clipped to this.
    limit: float | None
    #: It is then multiplied by this: see `padding_gain`.
    factor: float

    def apply(self, gradient: Tensor) -> None:
        if self.limit:
            gradient.clamp_(-self.limit, self.limit)
        if self.factor != 1:
            gradient.mul_(self.factor)

    @property
    def changes_anything(self) -> bool:
        return bool(self.limit) or self.factor != 1
