"""Every private name of TorchRec and fbgemm that Shardwise uses. `tests/test_tables.py` covers each."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen as Kernel
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed.batched_embedding_kernel import BaseBatchedEmbedding, BaseBatchedEmbeddingBag
from torchrec.distributed.dist_data import KJTAllToAllTensorsAwaitable
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.sharding import twrw_sharding

from orchestrator.embeddings.storage.arena import Arena
from planner.plan import Rows

#: It takes the gradient of a kernel's output, and the lookup's ids, offsets and weights.
Backward = Callable[[Tensor, Tensor, Tensor, Tensor | None], None]


class NodeGroups(NamedTuple):
    """The process groups of `table_row_wise`: this node's ranks, and the ranks with the same place on every node."""

    within_node: Any
    across_nodes: Any


def set_fused_settings(weight: torch.nn.Parameter, settings: dict[str, Any], group: str) -> None:
    """Give one table its own fbgemm arguments. The public way takes only torch's optimizer classes.

    Tables share one of fbgemm's modules only if they have the same `group`.
    """
    vars(weight).update(_optimizer_classes=[None], _optimizer_kwargs=[settings | {"_batch_key": group}])


def set_steps_done(kernel: Kernel, steps: int) -> None:
    """fbgemm counts forward passes, evaluation included, in two places. `set_optimizer_step` sets only one."""
    kernel.iter.fill_(steps)
    kernel.iter_cpu.fill_(steps)


def kernels_of(sharded: Any) -> list[Kernel]:
    return [group.emb_module for lookup in sharded._lookups for group in lookup._emb_modules]


def is_pooled(kernel: Kernel) -> bool:
    return kernel.pooling_mode != PoolingMode.NONE


def feature_counts(kernel: Kernel) -> list[int]:
    """How many features look up each of a kernel's tables."""
    return np.bincount(kernel.feature_table_map).tolist()


def replace_id_all_to_all(sharded: Any, keys: list[str], make: Callable[[Any, list[int], int], Any]) -> None:
    """`make` gets the group, each rank's number of features and the stagger. `keys` are those of every batch."""
    sharded._create_input_dist(keys)  # TorchRec would do that at the first batch
    sharded._has_uninitialized_input_dist = False
    for input_dist in sharded._input_dists:
        theirs = input_dist._dist
        if theirs._pg.size() > 1:
            input_dist._dist = make(theirs._pg, theirs._splits, theirs._stagger)


class IdsInFlight(KJTAllToAllTensorsAwaitable):
    """TorchRec's exchange of ids. It is told how many arrive for each feature, and so need not ask the device."""

    def __init__(self, counts: list[int], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._counts = counts

    def _wait_impl(self) -> KeyedJaggedTensor:
        for work in self._awaitables:
            work.wait()
        lengths, ids, *any_weights = self._output_tensors
        weights = any_weights[0] if any_weights else None
        slots = self._input.stride()
        if len(lengths):  # they come sender after sender, and the lookup takes them feature after feature
            permute = torch.ops.fbgemm.permute_2D_sparse_data
            lengths, ids, weights = permute(self._recat, lengths.view(-1, slots), ids, weights, len(ids))
        return KeyedJaggedTensor(
            self._keys, ids, weights, lengths.view(-1), stride=self._workers * slots, length_per_key=self._counts
        )


def replace_backward(kernel: Kernel, backward: Backward) -> None:
    """Have a kernel look rows up as before, and call `backward` in place of its own backward pass."""
    look_up = kernel.forward
    # Autograd calls a backward pass only if some input needs a gradient, and neither ids nor offsets do.
    anchor = torch.zeros((), requires_grad=True)

    def forward(indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        return _LookupWithBackward.apply(anchor, look_up, backward, indices, offsets, per_sample_weights)

    kernel.forward = forward


class _LookupWithBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Tensor, look_up: Callable[..., Tensor], backward: Any, *inputs: Any) -> Tensor:
        context.replacement = backward
        context.inputs = inputs
        return look_up(*inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, ...]:
        context.replacement(gradient, *context.inputs)
        return (None,) * 6


@contextmanager
def building(arena: Arena | None, held: Mapping[str, Rows], node_groups: NodeGroups | None) -> Iterator[None]:
    """Kernels built inside skip their random fill. Given an arena, they use its rows and allocate none.

    Modules take `node_groups`. TorchRec would make its own once a process, and keep them for all later generations.
    """
    allocate, name_state = Kernel._apply_split, Kernel.get_optimizer_state

    def named_state(kernel: Kernel) -> list[dict[str, torch.Tensor]]:
        """TorchRec asks for this, and fbgemm has it for every rule but LARS."""
        if kernel.optimizer == EmbOptimType.LARS_SGD:
            return [{"momentum1": state[0]} for state in kernel.split_optimizer_states()]
        return name_state(kernel)

    def adopt(kernel: Kernel, split: Any, prefix: str, dtype: torch.dtype, **options: Any) -> None:
        assert arena is not None
        shards = [held[alias] for alias in kernel.table_names]
        name = "weight" if prefix == "weights" else prefix
        parts = [next(p for p in arena.tables[rows.table].parts if p.name == name) for rows in shards]
        storage = torch.from_numpy(arena.flat(parts[0]))
        offsets = [arena.span(rows, part).start for rows, part in zip(shards, parts, strict=True)]
        split = split._replace(host_size=len(storage), offsets=offsets)
        allocate(kernel, split, prefix, dtype, **options | {"preallocated_host_buffer": storage})

    with ExitStack() as patches:
        for lookup in (BaseBatchedEmbedding, BaseBatchedEmbeddingBag):
            patches.enter_context(mock.patch.object(lookup, "init_parameters", lambda _: None))
        # This sets up a `state_dict()` that Shardwise never calls, and may take a collective for each table.
        for module in (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection):
            patches.enter_context(mock.patch.object(module, "_initialize_torch_state", lambda *_, **__: None))
        patches.enter_context(mock.patch.object(Kernel, "get_optimizer_state", named_state))
        patches.enter_context(mock.patch.object(twrw_sharding, "intra_and_cross_node_pg", lambda *_, **__: node_groups))
        if arena is not None:
            patches.enter_context(mock.patch.object(Kernel, "_apply_split", adopt))
        yield
