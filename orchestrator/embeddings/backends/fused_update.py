"""Configures fbgemm's fused optimizer step. GPUs always use it, and CPUs do with `optimizer.kernel: fbgemm`."""

import math
from typing import Any

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor

from orchestrator.embeddings import torchrec_private
from orchestrator.embeddings.backends.ordered_sum import sum_runs
from orchestrator.embeddings.features import to_device
from orchestrator.job.optimizers import SparseOptimizer
from orchestrator.job.schema import Job
from planner.specs import TableSpec

_TYPES = {
    "none": EmbOptimType.EXACT_SGD,  # with lr 0, since fbgemm's NONE returns gradients instead of freezing
    "sgd": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "adam": EmbOptimType.ADAM,
    "partial_rowwise_adam": EmbOptimType.PARTIAL_ROWWISE_ADAM,
    "lamb": EmbOptimType.LAMB,
    "partial_rowwise_lamb": EmbOptimType.PARTIAL_ROWWISE_LAMB,
    "lars_sgd": EmbOptimType.LARS_SGD,
}
_DECAY_MODES = {"l2": "L2", "decoupled": "DECOUPLE", "adagradw": "ADAGRADW"}


def padding_gain(table: TableSpec) -> float:
    """Return the factor that corrects for fbgemm's row-wise Adagrad averaging over the padding columns too.

    Multiplying the gradient by this factor and dividing the learning rate by it gives the state and the update of the
    unpadded row. So the state needs no conversion when it is stored.
    """
    return math.sqrt(table.padded_dim / table.dim) if table.rule in ("rowwise_adagrad", "counted_adagrad") else 1.0


def fused_settings(settings: SparseOptimizer, table: TableSpec) -> dict[str, Any]:
    gain = padding_gain(table)
    fused = settings.model_dump(include={"eps", "beta1", "beta2", "momentum", "eta", "max_norm"}, exclude_none=True)
    fused |= {"optimizer": _TYPES[str(settings.type)], "weight_decay": (settings.weight_decay or 0.0) * gain}
    if settings.type != "rowwise_adagrad":
        return fused
    mode = _DECAY_MODES[str(settings.weight_decay_mode)]
    counter = settings.counter
    if counter is None:
        return fused | ({"weight_decay_mode": fbgemm.WeightDecayMode[mode]} if settings.weight_decay else {})
    shared = {
        "counter_weight_decay_mode": fbgemm.CounterWeightDecayMode[mode],
        "counter_halflife": counter.halflife or -1,
    }
    if clip := counter.cowclip:
        cowclip = fbgemm.CowClipDefinition(
            **shared, weight_norm_coefficient=clip.weight_norm_coefficient * gain, lower_bound=clip.lower_bound * gain
        )
        return fused | {"weight_decay_mode": fbgemm.WeightDecayMode.COWCLIP, "cowclip_regularization": cowclip}
    definition = fbgemm.CounterBasedRegularizationDefinition(
        **shared,
        adjustment_iter=counter.adjustment_iter or -1,
        adjustment_ub=counter.adjustment_ub,
        learning_rate_mode=fbgemm.LearningRateMode[counter.learning_rate_mode.upper()],
        tail_id_threshold=fbgemm.TailIdThreshold(counter.tail_id_threshold),
        max_counter_update_freq=-1,
    )
    return fused | {"weight_decay_mode": fbgemm.WeightDecayMode.COUNTER, "counter_based_regularization": definition}


class FusedUpdate:
    """Sets the learning rate and the step count of one fbgemm module, whose tables all have the same settings."""

    def __init__(self, kernel: Any, job: Job, table: TableSpec) -> None:
        settings = job.sparse_of(table.block.table)
        self._kernel = kernel
        self._settings = settings
        self._rate_factor = 0.0 if settings.type == "none" else 1 / padding_gain(table)
        self._sample_parts: np.ndarray | None = None
        if not torchrec_private.is_pooled(kernel):
            kernel.register_forward_hook(self._add_in_order, with_kwargs=True)

    def set_step(self, steps_done: int, earlier_steps: int, sample_parts: np.ndarray | None) -> None:
        self._kernel.set_learning_rate(self._settings.lr_at(steps_done) * self._rate_factor)
        torchrec_private.set_steps_done(self._kernel, earlier_steps + steps_done)
        self._sample_parts = sample_parts

    def _add_in_order(self, _kernel: Any, _arguments: Any, inputs: dict[str, Tensor], output: Tensor) -> None:
        """fbgemm adds the gradients of equal ids in an order of its own. So it gets their sum, and zeros for the rest.

        After a pooled lookup its order does no harm, as long as the table is always pooled and always table-wise.
        """
        sample_parts = self._sample_parts
        if sample_parts is None or not output.requires_grad:
            return
        parts = np.unique(sample_parts)
        if len(parts) <= 2:  # two addends have no order
            return
        # Each id arrives once for each subtree of microbatches. Two subtrees meet at the level of their highest
        # unequal bit.
        levels = sorted({int(differing).bit_length() for differing in parts[:-1] ^ parts[1:]})
        features = np.arange((len(inputs["offsets"]) - 1) // len(sample_parts))
        bag_keys = to_device((features[:, None] << (31 + levels[-1]) | sample_parts).ravel(), output.device)

        def summed(gradient: Tensor) -> Tensor:
            if not len(gradient):
                return gradient
            keys = bag_keys.repeat_interleave(inputs["offsets"].diff(), output_size=len(gradient))
            keys, order = keys.add(inputs["indices"], alpha=2 ** levels[-1]).sort()
            return torch.empty_like(gradient).index_copy_(0, order, sum_runs(gradient, order, keys, levels))

        output.register_hook(summed)
