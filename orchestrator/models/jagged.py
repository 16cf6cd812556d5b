"""Lets attention run on jagged sequences, whose other layers need no padding at all."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

#: Sequences of up to this length form one group, since further groups would cost more than their padding does.
_SHORT = 4


class LengthGroups:
    """Sorts sequences into groups whose lengths differ by less than a factor of 2.

    Attention runs on each group, padded to its longest sequence. Causal attention never reads that padding.
    """

    def __init__(self, offsets: Tensor) -> None:
        bounds = offsets.cpu().numpy()
        lengths = np.diff(bounds)
        classes = np.ceil(np.log2(np.maximum(lengths, _SHORT)))
        #: Each group's number of sequences, and their padded length.
        self._shapes: list[tuple[int, int]] = []
        padded_starts = np.empty(len(lengths), np.int64)
        self._padded_size = 0
        for own_class in np.unique(classes):
            members = np.flatnonzero(classes == own_class)
            width = int(lengths[members].max())
            padded_starts[members] = self._padded_size + width * np.arange(len(members))
            self._shapes.append((len(members), width))
            self._padded_size += len(members) * width
        sequences = np.repeat(np.arange(len(lengths)), lengths)
        positions = np.arange(bounds[-1]) - bounds[sequences]
        #: For each event: its sequence, its position there, and its place among the padded groups.
        self.sequences, self.positions, self._places = torch.from_numpy(
            np.stack([sequences, positions, padded_starts[sequences] + positions])
        ).to(offsets.device)

    def apply(self, attend: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        """`values` and the result are [event, width]. `attend` takes and returns [sequence, position, width]."""
        padded = values.new_zeros(self._padded_size, values.shape[1]).index_copy_(0, self._places, values)
        groups = padded.split([count * width for count, width in self._shapes])
        results = [attend(group.view(*shape, -1)) for group, shape in zip(groups, self._shapes, strict=True)]
        return torch.cat([result.flatten(0, 1) for result in results]).index_select(0, self._places)


class EqualLengths:
    """Serves as `LengthGroups` for sequences that are padded to one length. Its shapes do not depend on any values."""

    def __init__(self, sequences: int, length: int) -> None:
        self._length = length
        events = torch.arange(sequences * length)
        self.sequences = events // length
        self.positions = events % length

    def apply(self, attend: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        return attend(values.view(-1, self._length, values.shape[1])).flatten(0, 1)


Groups = LengthGroups | EqualLengths
