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
                torch.ops.aten.segment_reduce.default: _bag_sums,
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


def _bags(offsets: Tensor, size: int) -> Tensor:
    """The number of each value's bag. The last bag's end may follow the starts in `offsets`."""
    starts_so_far = offsets.new_zeros(size + 1).scatter_add(0, offsets.long(), torch.ones_like(offsets)).cumsum(0)
    return starts_so_far[torch.arange(size)] - 1


def _positions(offsets: Tensor, size: int) -> Tensor:
    return torch.arange(size, dtype=offsets.dtype) - offsets[_bags(offsets, size)]


def _bag_sums(values: Tensor, reduce: str, *, offsets: Tensor | None = None, **_: object) -> Tensor:
    """ONNX lacks `segment_reduce`, with which a collection's bags are summed after a feature processor."""
    if reduce != "sum" or offsets is None or values.dim() != 2:
        return NotImplemented
    bags = _bags(offsets, values.shape[0])[:, None].expand_as(values)
    return values.new_zeros(offsets.shape[0] - 1, values.shape[1]).scatter_add(0, bags, values)


def _padded(values: Tensor, offsets: Sequence[Tensor], max_lengths: Sequence[int], padding_value: float = 0) -> Tensor:
    (bounds,), (length,) = offsets, max_lengths
    places = bounds[:-1, None].long() + torch.arange(length)
    with_padding = torch.cat([values.new_full((1, *values.shape[1:]), padding_value), values])
    return with_padding[torch.where(places < bounds[1:, None], places + 1, 0)]
