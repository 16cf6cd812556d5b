"""TorchRec's jagged tensors call operators of fbgemm. These are the same in plain torch, which every runtime has."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.export import ExportedProgram

from orchestrator.tasks import sequences


def without_fbgemm(program: ExportedProgram) -> ExportedProgram:
    if _fbgemm_operators(program):
        fbgemm = torch.ops.fbgemm
        program = program.run_decompositions(
            {
                fbgemm.asynchronous_complete_cumsum.default: _offsets,
                fbgemm.offsets_range.default: _positions,
                fbgemm.jagged_to_padded_dense.default: _padded,
                fbgemm.jagged_to_padded_dense_forward.default: _padded,
            }
        )
    if left := _fbgemm_operators(program):
        raise NotImplementedError(f"it calls {left[0]}, which only fbgemm has")
    return program


def _fbgemm_operators(program: ExportedProgram) -> list[str]:
    return [str(node.target) for node in program.graph.nodes if getattr(node.target, "namespace", "") == "fbgemm"]


def _offsets(lengths: Tensor) -> Tensor:
    return sequences.offsets_of(lengths).to(lengths.dtype)


def _positions(offsets: Tensor, size: int) -> Tensor:
    """Each value's position in its bag. The last bag's end may follow the starts in `offsets`."""
    places = torch.arange(size, dtype=offsets.dtype)
    starts_so_far = offsets.new_zeros(size + 1).scatter_add(0, offsets.long(), torch.ones_like(offsets)).cumsum(0)
    return places - offsets[starts_so_far[places] - 1]


def _padded(values: Tensor, offsets: Sequence[Tensor], max_lengths: Sequence[int], padding_value: float = 0) -> Tensor:
    (bounds,), (length,) = offsets, max_lengths
    places = bounds[:-1, None].long() + torch.arange(length)
    with_padding = torch.cat([values.new_full((1, *values.shape[1:]), padding_value), values])
    return with_padding[torch.where(places < bounds[1:, None], places + 1, 0)]
