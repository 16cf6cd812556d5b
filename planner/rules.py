"""The sparse optimizers: each one's formula, state and default settings.

A `Rule` is all that the planner, checkpoints and resizes need to know about an optimizer, so they need no change for a
new one. To add a sparse optimizer:

1. Add a `Rule` to `RULES` in this file, with fbgemm's names for its state, and in fbgemm's order.
2. In `orchestrator/job/optimizers.py`, add its name to `SparseOptimizer.type`, and add a field for each new setting.
3. Write its CPU update in `orchestrator/embeddings/backends/cpu_kernel.py`. Add a constant for it to those that are
   unpacked from `RULE_CODES`, in the order of `RULES`, and a branch to `_step_rows`. A new name for state needs a field
   in `ShardAddresses`, and a new setting needs a field in `Settings`. Both are filled in by name.
4. For GPUs, map its name to fbgemm's `EmbOptimType` in `_TYPES` in `orchestrator/embeddings/backends/fused_update.py`,
   and pass its settings on in `fused_settings` there. If it divides by a norm, teach `zero_norm_guard.py` its formula.
5. In `orchestrator/job/devices.py`, refuse what fbgemm's kernels lack. They average over a row's padding too, so a rule
   with per-row state needs either a correction, like `padding_gain` in `fused_update.py`, or a dim without padding.
6. Write the formula in plain PyTorch in `tests/support/reference_rules.py`, and add a case to the list of optimizer
   settings in `tests/test_optimizers_and_features.py`. A test there fails until every rule has a case.
7. Add it to `docs/optimizers.md`, and regenerate the job reference with `scripts/reference.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Rule:
    """One sparse optimizer, as fbgemm defines it. Its state is float32 and has fbgemm's names."""

    #: How a looked-up row `w` is updated from its summed gradient `g` at step `t`. In the formulas, `m` is the state
    #: `momentum1` and `v` is `momentum2`. This text is only documentation.
    formula: str
    #: The state that has one value for each weight.
    per_weight: tuple[str, ...] = ()
    #: The state that has one value for each row.
    per_row: tuple[str, ...] = ()
    #: The settings that this optimizer takes beyond those that all of them take, with their defaults.
    settings: Mapping[str, float | str] = field(default_factory=dict)
    #: The default learning rate.
    lr: float = 0.01
    #: Whether it divides by the norm of a row's gradient or direction, which may be zero.
    divides_by_norm: bool = False

    @property
    def is_elementwise(self) -> bool:
        """Whether it updates each weight by itself, so that cutting a table into column blocks changes nothing."""
        return not self.per_row and not self.divides_by_norm


_DECAY_MODE: dict[str, float | str] = {"weight_decay_mode": "l2"}
_BETAS = {"beta1": 0.9, "beta2": 0.999}
_FIRST_MOMENT = "m = beta1 m + (1 - beta1) g"
_DIRECTION = "d = m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay w"
_ADAM = f"{_FIRST_MOMENT}; v = beta2 v + (1 - beta2) g^2; {_DIRECTION}"
_PARTIAL_ADAM = f"{_FIRST_MOMENT}; v = beta2 v + (1 - beta2) mean(g^2); {_DIRECTION}"
_LAMB_STEP = "w -= lr norm(w) / norm(d) d"
_ROWWISE_ADAGRAD = "m += mean(g^2); w -= lr g / (sqrt(m) + eps)"

RULES = {
    "none": Rule("the table is frozen"),
    "sgd": Rule("w -= lr g", settings=_DECAY_MODE, lr=0.05),
    "adagrad": Rule("m += g^2; w -= lr g / (sqrt(m) + eps)", per_weight=("momentum1",), settings=_DECAY_MODE, lr=0.05),
    "rowwise_adagrad": Rule(_ROWWISE_ADAGRAD, per_row=("momentum1",), settings=_DECAY_MODE, lr=0.05),
    "adam": Rule(f"{_ADAM}; w -= lr d", per_weight=("momentum1", "momentum2"), settings=_BETAS),
    "partial_rowwise_adam": Rule(
        f"{_PARTIAL_ADAM}; w -= lr d", per_weight=("momentum1",), per_row=("momentum2",), settings=_BETAS
    ),
    "lamb": Rule(
        f"{_ADAM}; {_LAMB_STEP}", per_weight=("momentum1", "momentum2"), settings=_BETAS, divides_by_norm=True
    ),
    "partial_rowwise_lamb": Rule(
        f"{_PARTIAL_ADAM}; {_LAMB_STEP}",
        per_weight=("momentum1",),
        per_row=("momentum2",),
        settings=_BETAS,
        divides_by_norm=True,
    ),
    "lars_sgd": Rule(
        "m = momentum m + lr eta norm(w) / (norm(g) + weight_decay norm(w)) (g + weight_decay w); w -= m",
        per_weight=("momentum1",),
        settings={"momentum": 0.9, "eta": 0.001},
        divides_by_norm=True,
    ),
    # This is not a `type` in the job file. A job gets it by giving `rowwise_adagrad` a `counter`.
    "counted_adagrad": Rule(
        _ROWWISE_ADAGRAD, per_row=("momentum1", "prev_iter", "row_counter"), settings=_DECAY_MODE, lr=0.05
    ),
}
