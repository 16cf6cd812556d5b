"""The settings of `optimizer.dense` match plain PyTorch, and keep their bits through a resize."""

import inspect

import pytest
import safetensors.torch
import torch
from torch import nn, optim

from orchestrator.errors import UserError
from orchestrator.job.changes import changes
from orchestrator.job.dense_rules import DENSE_RULES
from orchestrator.job.load import load_job
from orchestrator.job.optimizers import DenseOptimizer
from orchestrator.job.workload import workload_of
from orchestrator.step_monitor import StepMonitor
from orchestrator.worker.dense_trainer import DenseTrainer
from orchestrator.worker.inherited_dense import load_what_fits
from planner.specs import DenseSpec
from tests.support.dense_recipe import OddState
from tests.support.reference import Reference
from tests.support.reference_rules import factor
from tests.support.runs import Case, assert_same
from tests.test_cuda_path import ReadsBack

OWN = "tests.support.dense_recipe"
STEPS = 12


class RecipeReference(Reference):
    """`optimizer_of` builds the optimizer as a training script would, from the model alone."""

    def __init__(self, job, optimizer_of, max_norm=None):
        dense = job.optimizer.dense
        plain = job.optimizer.model_copy(update={"dense": DenseOptimizer(lr=dense.lr, schedule=dense.schedule)})
        super().__init__(job.model_copy(update={"optimizer": plain}))
        self.optimizer, self.max_norm, self.norms = optimizer_of(self.model), max_norm, []
        self.rates = [group["lr"] for group in self.optimizer.param_groups]

    def accumulate_gradients(self, samples):
        loss = super().accumulate_gradients(samples)
        if self.max_norm:
            self.norms.append(nn.utils.clip_grad_norm_(self.model.parameters(), self.max_norm))
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * factor(self.job.optimizer.dense.schedule, len(self.losses))
        return loss


def adamw_by_name(model):
    model.rare.requires_grad_(False)
    groups = [
        {"params": [model.hidden.weight]},
        {"params": [model.hidden.bias], "weight_decay": 0},
        {"params": [model.out.weight], "lr": 0.03, "betas": (0.5, 0.9)},
        {"params": [model.out.bias], "lr": 0.03, "betas": (0.5, 0.9), "weight_decay": 0.5},
    ]
    return optim.AdamW(groups, lr=0.01, weight_decay=0.1, betas=(0.8, 0.98), eps=1e-4, amsgrad=True)


RECIPES = {
    "adamw by name": (
        {"type": "adamw", "lr": 0.01, "weight_decay": 0.1, "betas": [0.8, 0.98], "eps": 1e-4, "max_grad_norm": 0.15}
        | {"args": {"amsgrad": True}, "schedule": {"warmup_steps": 4}}
        | {
            "parameters": {
                "*.bias": {"weight_decay": 0},
                "out.*": {"lr": 0.03, "betas": [0.5, 0.9]},
                "out.bias": {"weight_decay": 0.5},
                "rare.*": {"frozen": True},
            }
        },
        adamw_by_name,
    ),
    "sgd": (
        {"type": "sgd", "lr": 0.05, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01},
        lambda model: optim.SGD(model.parameters(), lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.01),
    ),
    "own": (
        {"type": f"{OWN}:OddState", "lr": 0.1, "args": {"shrink": 0.7}},
        lambda model: OddState(model.parameters(), lr=0.1, shrink=0.7),
    ),
    "rmsprop": (
        {"type": "RMSprop", "momentum": 0.5, "eps": 1e-4, "args": {"alpha": 0.9, "centered": True}},
        lambda model: optim.RMSprop(model.parameters(), lr=0.001, momentum=0.5, eps=1e-4, alpha=0.9, centered=True),
    ),
    "nadam": ({"type": "torch.optim.NAdam"}, lambda model: optim.NAdam(model.parameters(), lr=0.001)),
}


@pytest.mark.parametrize(
    ("recipe", "peer_steps"),
    [
        ("adamw by name", None),
        ("sgd", None),
        ("own", 2),
        pytest.param("own", None, marks=pytest.mark.soak),
        pytest.param("adamw by name", 2, marks=pytest.mark.soak),
        pytest.param("rmsprop", 2, marks=pytest.mark.soak),
        pytest.param("nadam", None, marks=pytest.mark.soak),
    ],
)
def test_a_recipe_matches_pytorch_and_keeps_its_bits_through_a_resume_a_resize_and_a_kill(tmp_path, recipe, peer_steps):
    settings, optimizer_of = RECIPES[recipe]
    sections = {"optimizer": {"dense": settings}, "train": {"microbatches": 3, "max_steps": STEPS}}
    calm = Case(tmp_path / "calm", **sections)
    expected = calm.train(1)
    reference = RecipeReference(calm.job(), optimizer_of, settings.get("max_grad_norm")).train(STEPS)
    assert_same(calm.weights(), reference.weights())
    if reference.max_norm:
        assert min(reference.norms) < reference.max_norm < max(reference.norms)

    case = Case(tmp_path / "disturbed", **sections, checkpoint={"every_steps": 4, "peer_every_steps": peer_steps})
    case.update(checkpoint={"memory": "1MiB"})
    cues = [(3, "resize 2"), (5, "resize 3")]
    case.scripted(*({"step": step, "do": action} for step, action in cues), {"step": 9, "rank": 1, "do": "kill"})
    case.train(1, train__max_steps=2)
    assert case.train("2:3") == expected
    assert [change[0] for change in case.changes()][:3] == ["resized", "resized", "recovered"]
    assert case.events("recovered")[0]["source"] == ("peers" if peer_steps else "storage")


def job_with(dense, **sections):
    return load_job({"tables": {"t": {"rows": 3}}, "optimizer": {"dense": dense}, **sections})


def small_model(dtype=torch.float32, bias=True):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4, bias), nn.Linear(4, 2, bias)).to(dtype)


def trainer_of(dense, model=None, **sections):
    return DenseTrainer(job_with(dense, **sections), model or small_model(), torch.device("cpu"))


def gradients_at(step, model):
    generator = torch.Generator().manual_seed(step)
    return [torch.randn(one.shape, generator=generator) for one in model.parameters() if one.requires_grad]


def take_steps(trainer, steps):
    for step in steps:
        gradients = gradients_at(step, trainer.task)
        trainer._used_here = torch.ones(len(gradients), dtype=torch.bool).numpy()
        total = torch.cat([*(one.flatten() for one in gradients), torch.ones(len(gradients) + 2)])
        trainer.step(total, step, StepMonitor())
    return trainer


def saved(trainer):
    return safetensors.torch.save(trainer.copy_state())


def test_every_class_of_torch_optim_is_offered_with_its_own_defaults_or_refused():
    classes = {name for name, one in vars(optim).items() if isinstance(one, type) and optim.Optimizer in one.mro()[1:]}
    assert classes == {rule.class_name for rule in DENSE_RULES.values()} | {"LBFGS", "SparseAdam"}
    for rule in DENSE_RULES.values():
        taken = inspect.signature(getattr(optim, rule.class_name)).parameters
        defaults = {key: one.default for key, one in taken.items() if key in DenseOptimizer.model_fields}
        del defaults["lr"]
        if rule.class_name == "Adafactor":
            del defaults["eps"]  # a pair, which goes under `args`
        assert rule.settings == defaults


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", DENSE_RULES)
def test_every_optimizer_matches_pytorch_and_its_state_is_saved_to_the_bit(kind, dtype):
    rule = DENSE_RULES[kind]
    other_values = {"weight_decay": 0.05, "betas": (0.7, 0.9), "momentum": 0.8, "nesterov": kind == "sgd", "eps": 1e-3}
    settings = {key: other_values[key] for key in rule.settings} | {"lr": 0.01}
    plain, *models = (small_model(dtype, bias=kind != "muon") for _ in range(3))
    whole, resumed = (trainer_of({"type": rule.class_name} | settings, model) for model in models)
    resumed.load_file(saved(take_steps(whole, range(3))))
    assert saved(take_steps(resumed, range(3, 6))) == saved(take_steps(whole, range(3, 6)))
    if dtype == torch.float32:
        optimizer = getattr(optim, rule.class_name)(plain.parameters(), **settings)
        for step in range(6):
            for parameter, gradient in zip(plain.parameters(), gradients_at(step, plain), strict=True):
                parameter.grad = gradient
            optimizer.step()
        torch.testing.assert_close(whole.task.dense.state_dict(), plain.state_dict(), rtol=0, atol=1e-6)
        weight = plain[0].weight
        states = sum(value.shape == weight.shape for value in optimizer.state[weight].values())
        assert workload_of(job_with({"type": kind} | settings), DenseSpec()).dense_states == states


def test_clipping_reads_nothing_back_to_the_host():
    def reads(**settings):
        trainer = trainer_of(settings)
        with ReadsBack() as counter:
            take_steps(trainer, range(2))
        return counter.count

    assert reads(max_grad_norm=0.1) == reads()


def test_patterns_match_shared_parameters_and_position_weights_and_can_undo_a_freeze():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False))
    model[1].weight = model[0].weight
    tables = {"t": {"rows": 3, "position_weights": True, "max_length": 2}}
    patterns = {"1.weight": {"frozen": True}, "position_weights.t": {"frozen": True}, "1.bias": {"frozen": False}}
    trainer = trainer_of({"parameters": patterns}, model, tables=tables)
    before = trainer.copy_state()
    after = take_steps(trainer, range(1)).copy_state()
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["dense.0.bias", "dense.1.bias"]


def test_nesterov_may_take_its_momentum_from_a_pattern():
    by_pattern = trainer_of({"type": "sgd", "nesterov": True, "parameters": {"*": {"momentum": 0.5}}})
    directly = trainer_of({"type": "sgd", "nesterov": True, "momentum": 0.5})
    assert saved(take_steps(by_pattern, range(3))) == saved(take_steps(directly, range(3)))


@pytest.mark.parametrize(
    ("dense", "said"),
    [
        ({"type": "LBFGS"}, "computes the loss many times"),
        ({"type": "sparse_adam"}, "only sparse gradients"),
        ({"type": "rmsprob"}, r"optimizer\.dense\.type is 'rmsprob'.*Did you mean rmsprop"),
        ({"type": "./mine.py:Lion"}, "must be installed on every node"),
        ({"type": "no_such_package:Lion"}, "no_such_package cannot be imported"),
        ({"type": "torch.nn:Linear"}, "no torch.optim.Optimizer class named Linear"),
        ({"type": f"{OWN}:CountsInItsGroup"}, "state that belongs to no parameter"),
        ({"type": f"{OWN}:KeepsAList"}, "its state 'earlier', a list, cannot be saved"),
        ({"type": f"{OWN}:OddState", "momentum": 0.5}, "has no use for momentum"),
        ({"momentum": 0.9}, "adam has no use for momentum; it takes lr, betas, eps, weight_decay"),
        ({"type": "sgd", "parameters": {"0.*": {"betas": [0.1, 0.2]}}}, r"sgd has no use for betas under 0\.\*"),
        ({"type": "sgd", "nesterov": True}, "nesterov needs a momentum"),
        ({"type": "sgd", "args": {"dampening": 0.1}}, "dampening needs a momentum"),
        ({"type": "sgd", "parameters": {"0.*": {"nesterov": True}}}, "Nesterov momentum requires a momentum"),
        ({"type": "rprop", "schedule": {"warmup_steps": 3}}, "no use for a schedule"),
        ({"type": "muon"}, r"only matrices, and 0\.bias has the shape \[4\]"),
        ({"betas": [0.9, 1]}, r"optimizer\.dense\.betas\.1 is 1"),
        ({"args": {"lr": 1}}, "args.lr has a key of its own"),
        ({"args": {"amsgard": True}}, r"args\.amsgard: adam has no use for amsgard\. Did you mean amsgrad"),
        ({"args": {"amsgrad": "no"}}, "should be true or false"),
        ({"type": "rmsprop", "args": {"alpha": -1}}, "Invalid alpha value"),
        ({"type": "nadam", "args": {"differentiable": True}}, "nadam does not work with"),
        ({"parameters": {"0.bais": {"lr": 1}}}, r"0\.bais matches no parameter of the model\. Did you mean 0\.bias"),
        ({"parameters": {"0.bias": {"lr": 1}, "0.*": {"frozen": True}}}, r"0\.bias matches only frozen parameters"),
        ({"parameters": {"0.*": {"lr": 1, "frozen": True}}}, "a frozen parameter has no use for lr"),
        ({"parameters": {"0.*": None}}, "it sets nothing"),
        ({"parameters": {"0.*": {"rl": 1}}}, r"unknown key optimizer\.dense\.parameters\.0\.\*\.rl"),
    ],
)
def test_settings_that_cannot_work_are_refused(dense, said):
    with pytest.raises(UserError, match=said):
        trainer_of(dense)


def test_a_pattern_that_matches_nothing_ends_a_run(case):
    with pytest.raises(UserError, match=r"hiden\.\* matches no parameter"):
        case.update(optimizer={"dense": {"parameters": {"hiden.*": {"lr": 0.1}}}}).train(1)


def test_a_resume_may_change_only_learning_rates_and_a_new_run_all_but_the_type():
    def found(old, new):
        return [(one.key, one.is_learning_rate, one.keeps_state_valid) for one in changes(job_with(old), job_with(new))]

    assert found({"type": "adamw"}, {"type": "AdamW", "weight_decay": 0.01, "betas": [0.9, 0.999]}) == []
    assert found({}, {"max_grad_norm": 1}) == [("optimizer.dense.max_grad_norm", False, True)]
    assert found({}, {"type": "radam"}) == [("optimizer.dense.type", False, False)]
    first, second = {"*.counter": {"lr": 1}}, {"a.*": {"lr": 2}}
    assert found({}, {"parameters": first}) == [("optimizer.dense.parameters.*.counter.lr", True, True)]
    assert found({"parameters": first | second}, {"parameters": second | first}) == [
        ("optimizer.dense.parameters", False, True)
    ]


def test_a_new_run_keeps_optimizer_state_only_where_it_has_the_same_entries():
    old = {"type": "rmsprop", "parameters": {"1.bias": {"frozen": True}}}
    new = {"type": "rmsprop", "parameters": {"0.weight": {"momentum": 0.5}, "0.bias": {"frozen": True}}}
    child = trainer_of(new)
    load_what_fits(child, saved(take_steps(trainer_of(old), range(3))), job_with(old), job_with(new))
    steps = {name: int(one) for name, one in take_steps(child, range(1)).copy_state().items() if name.endswith(".step")}
    assert steps == {f"optimizer.dense.{name}.step": n for name, n in (("0.weight", 1), ("1.weight", 4), ("1.bias", 1))}
