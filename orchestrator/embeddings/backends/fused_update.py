"""Configures fbgemm's fused optimizer step. GPUs always use it, and CPUs do with `optimizer.kernel: fbgemm`."""

import math
from typing import Any

from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from fbgemm_gpu.split_embedding_configs import EmbOptimType

from orchestrator.embeddings import torchrec_private
from orchestrator.job.optimizers import SparseOptimizer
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

    def __init__(self, module: Any, settings: SparseOptimizer, table: TableSpec) -> None:
        self._module = module
        self._settings = settings
        self._rate_factor = 0.0 if settings.type == "none" else 1 / padding_gain(table)

    def set_step(self, steps_done: int, earlier_steps: int) -> None:
        self._module.set_learning_rate(self._settings.lr_at(steps_done) * self._rate_factor)
        torchrec_private.set_steps_done(self._module, earlier_steps + steps_done)
