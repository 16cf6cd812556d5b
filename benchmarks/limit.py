"""What this machine could do at best in a step of DLRM, and what oneDNN's matrix products save over MKL's."""

import copy
import itertools
import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from benchmarks.harness import BATCH, Shape
from benchmarks.peers.dlrm import Dlrm
from orchestrator.models.products import USES_ONEDNN, speed_up
from orchestrator.models.torch_private import onednn_linear


def best_s(*works: Callable[[], object]) -> list[float]:
    """The shortest time of each function. They take turns."""
    times_s = np.empty((9, len(works)))
    for turn, (number, work) in itertools.product(range(len(times_s)), enumerate(works)):
        began_at = time.perf_counter()
        work()
        times_s[turn, number] = time.perf_counter() - began_at
    return times_s.min(axis=0).tolist()


def limit_s(shapes: list[Shape], workers: int) -> float:
    """Each layer's three products at the speed of its forward one, and each touched row read twice and written."""
    dim = shapes[0].dim
    pairs = math.comb(len(shapes) + 1, 2)
    products_s = 0.0
    for widths in ((13, 512, 256, dim), (dim + pairs, 512, 256, 1)):
        for inputs, outputs in itertools.pairwise(widths):
            factors = torch.randn(BATCH // workers, inputs), torch.randn(outputs, inputs), None
            products_s += 3 * min(
                best_s(partial(onednn_linear, *factors), partial(torch.nn.functional.linear, *factors))
            )
    memory = np.ones((2, 2**28), np.uint8)
    byte_s = best_s(partial(np.copyto, *memory))[0] / memory.size
    random = np.random.default_rng(0)
    rows = sum(len(np.unique(shape.draw(random, BATCH * shape.ids))) for shape in shapes)
    weight_bytes, state_bytes = 4 * dim, 4
    return products_s + rows * (3 * weight_bytes + 2 * state_bytes) * byte_s / workers


def onednn_saving_s(dim: int, workers: int) -> float:
    """For the forward and backward pass of the user's model, on one worker's samples."""
    if not USES_ONEDNN:
        return 0.0
    on_mkl = Dlrm(13, {str(number): dim for number in range(26)}, [512, 256], [512, 256])
    on_onednn = copy.deepcopy(on_mkl)
    speed_up(on_onednn)
    dense = torch.randn(BATCH // workers, 13)
    embeddings = {str(number): torch.randn(len(dense), dim, requires_grad=True) for number in range(26)}
    slow_s, fast_s = best_s(*(partial(_train, model, dense, embeddings) for model in (on_mkl, on_onednn)))
    return slow_s - fast_s


def _train(model: Dlrm, dense: torch.Tensor, embeddings: dict[str, torch.Tensor]) -> None:
    torch.autograd.grad(model(dense, embeddings).sum(), [*model.parameters(), *embeddings.values()])
