"""The job file's `optimizer` section, and a table's own settings."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from orchestrator.job.values import Count, NonNegative, Positive, Section, Whole
from planner.rules import RULES

Fraction = Annotated[NonNegative, Field(lt=1)]
#: The keys that every sparse optimizer takes, except for `none`.
_COMMON_KEYS = ("type", "lr", "eps", "weight_decay", "max_gradient", "max_norm", "schedule")


class Schedule(Section):
    """A learning rate schedule. It has its own length rather than the run's, so that a run can be extended."""

    #: The learning rate rises linearly over this many steps. Step k, counted from 0, uses (k + 1) / `warmup_steps` of
    #: the rate.
    warmup_steps: Whole = 0
    #: The shape in which the learning rate falls after the warm-up.
    decay: Literal["none", "linear", "cosine"] = "none"
    #: The number of steps that the decay takes, after the warm-up.
    decay_steps: Count | None = None
    #: The share of the learning rate that remains once the decay has ended.
    final_factor: Annotated[NonNegative, Field(le=1)] = 0

    @model_validator(mode="after")
    def _complete(self) -> Self:
        has_decay = self.decay != "none"
        if has_decay != (self.decay_steps is not None) or (self.final_factor and not has_decay):
            raise ValueError("a decay needs both decay (linear or cosine) and decay_steps")
        return self

    def factor(self, steps_done: int) -> float:
        """The factor on the learning rate for the step that follows `steps_done` steps."""
        if steps_done < self.warmup_steps:
            return (steps_done + 1) / self.warmup_steps
        if self.decay_steps is None:
            return 1.0
        progress = min((steps_done - self.warmup_steps) / self.decay_steps, 1)
        left = 1 - progress if self.decay == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.final_factor + (1 - self.final_factor) * left


class CowClip(Section):
    #: The norm of a row's gradient is clipped to the row's count, times this coefficient, times the norm of the row's
    #: weights.
    weight_norm_coefficient: NonNegative
    #: The clipping limit is never below the row's count times this number.
    lower_bound: NonNegative = 0


class FrequencyCounter(Section):
    """fbgemm's counter-based regularization."""

    #: A row's count decays with a half-life of this many steps. Weight decay is then scaled by `halflife` / count.
    halflife: Count | None = None
    #: The counts affect the update only after this step.
    adjustment_iter: Count | None = None
    #: With `equal`, the count does not change a row's learning rate. With `counter_sgd`, the rate of a frequent row
    #: follows from its count. fbgemm's two `tail_id` modes are refused, because their result would depend on the
    #: sharding plan.
    learning_rate_mode: Literal["equal", "counter_sgd", "tail_id_lr_increase", "tail_id_lr_decrease"] = "equal"
    #: With `counter_sgd`, the learning rate is divided by sqrt(`adjustment_ub` * count).
    adjustment_ub: Positive = 1.0
    #: With `counter_sgd`, only rows whose count is above this number get that learning rate.
    tail_id_threshold: NonNegative = 0
    #: This turns on CowClip, which clips a row's gradient according to how often the row is looked up.
    cowclip: CowClip | None = None

    @model_validator(mode="after")
    def _independent_of_the_plan(self) -> Self:
        if self.learning_rate_mode.startswith("tail_id"):
            raise ValueError(
                f"{self.learning_rate_mode} uses the largest counter among one worker's rows, so the model would "
                "depend on the plan; use counter_sgd or equal"
            )
        if self.learning_rate_mode == "equal" and (self.adjustment_ub != 1 or self.tail_id_threshold):
            raise ValueError("adjustment_ub and tail_id_threshold need learning_rate_mode: counter_sgd")
        if self.cowclip and (self.adjustment_iter or self.learning_rate_mode != "equal"):
            raise ValueError("cowclip can be combined only with halflife; remove the other keys")
        return self


class SparseOptimizer(Section):
    """The settings as the job file has them, with None for those that it leaves out. `resolved` fills those in."""

    #: The optimizer to use. The default is `rowwise_adagrad`. `none` freezes the table.
    type: (
        Literal[
            "sgd",
            "adagrad",
            "rowwise_adagrad",
            "adam",
            "partial_rowwise_adam",
            "lamb",
            "partial_rowwise_lamb",
            "lars_sgd",
            "none",
        ]
        | None
    ) = None
    #: The learning rate. The default is 0.05 for `sgd`, `adagrad` and `rowwise_adagrad`, and 0.01 for the others.
    lr: NonNegative | None = None
    #: This is added to the square root that the optimizer divides by. The default is 1e-8. Optimizers that have no such
    #: term accept the key too, so that you can switch `type` freely.
    eps: Positive | None = None
    #: The decay rate of the first moment in Adam and LAMB. The default is 0.9.
    beta1: Fraction | None = None
    #: The decay rate of the second moment in Adam and LAMB. The default is 0.999.
    beta2: Fraction | None = None
    #: The momentum of LARS. The default is 0.9.
    momentum: Fraction | None = None
    #: The trust coefficient of LARS. The default is 0.001.
    eta: Positive | None = None
    #: The strength of the weight decay, which applies only to the rows that a step looks up. The default is 0.
    weight_decay: NonNegative | None = None
    #: `l2`, the default, adds the weight decay to the gradient. `decoupled` shrinks the row directly. `adagradw` does
    #: the same, and also makes up for the steps in which the row was not looked up.
    weight_decay_mode: Literal["l2", "decoupled", "adagradw"] | None = None
    #: Each element of the gradient of each bag, or of each position in a sequence, is clipped to this size. That
    #: gradient is of the batch's mean loss, so its values are small.
    max_gradient: Positive | None = None
    #: After its update, a row whose norm is above this number is scaled down to it.
    max_norm: Positive | None = None
    #: With `rowwise_adagrad`, this counts how often each row is looked up, and regularizes the row by that count.
    counter: FrequencyCounter | None = None
    #: This gives the learning rate a warm-up and a decay.
    schedule: Schedule | None = None

    def resolved(self, base: "SparseOptimizer") -> "SparseOptimizer":
        """A copy with each missing setting filled in: from `base` if it suits this type, or else by its default."""
        kind = self.type or base.type or "rowwise_adagrad"
        rule = RULES[kind]
        accepted = {"type", "lr", "eps"} if kind == "none" else {*_COMMON_KEYS, *rule.settings}
        if kind == "rowwise_adagrad":
            accepted.add("counter")
        own = {key: value for key, value in self if value is not None}
        if unused := [key for key in own if key not in accepted]:
            raise ValueError(f"{kind} has no use for {unused[0]}; it takes {', '.join(sorted(accepted - {'type'}))}")
        inherited = {key: value for key, value in base if value is not None and key in accepted}
        defaults = {"type": kind, "lr": rule.lr, "eps": 1e-8, "weight_decay": 0.0, **rule.settings}
        return self.model_copy(update=defaults | inherited | own)._checked()

    def _checked(self) -> Self:
        counter = self.counter
        if self.weight_decay_mode == "adagradw":
            if not counter or counter.cowclip:
                raise ValueError("weight_decay_mode: adagradw needs a counter, without cowclip")
        elif counter and self.weight_decay and not (counter.halflife or counter.cowclip):
            raise ValueError("weight_decay with a counter needs counter.halflife")
        return self

    @property
    def rule(self) -> str:
        """This optimizer's key in `planner.rules.RULES`."""
        return "counted_adagrad" if self.counter else str(self.type)

    def lr_at(self, steps_done: int) -> float:
        return (self.lr or 0.0) * (self.schedule.factor(steps_done) if self.schedule else 1.0)


class DenseOptimizer(Section):
    #: The PyTorch optimizer to use. Apart from the learning rate, it has PyTorch's default settings.
    type: Literal["sgd", "adagrad", "adam", "adamw"] = "adam"
    #: The learning rate of the dense model.
    lr: NonNegative = 0.001
    #: This gives the learning rate a warm-up and a decay.
    schedule: Schedule | None = None

    def lr_at(self, steps_done: int) -> float:
        return self.lr * (self.schedule.factor(steps_done) if self.schedule else 1.0)


class Optimizer(Section):
    #: This section sets the optimizer of the embedding tables.
    sparse: SparseOptimizer = Field(default_factory=SparseOptimizer)
    #: This section sets the optimizer of the dense model.
    dense: DenseOptimizer = Field(default_factory=DenseOptimizer)
    #: With `auto`, CPU workers update the tables with Shardwise's own kernel. With `fbgemm`, they use fbgemm's fused
    #: kernels, as GPU workers always do.
    kernel: Literal["auto", "fbgemm"] = "auto"
