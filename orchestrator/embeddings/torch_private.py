"""The private names of torch that the tables use. Every test of the rows exchange covers them."""

import torch
from torch import Tensor


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """A GPU does this in one kernel, if all the tensors are contiguous."""
    torch._foreach_copy_(targets, sources)


def add_to_each(targets: list[Tensor], addends: list[Tensor]) -> None:
    torch._foreach_add_(targets, addends)
