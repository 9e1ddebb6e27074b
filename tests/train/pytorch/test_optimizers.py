import copy
import io

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.ir.state import slots, update_rule
from gradkiln.train.session import engine_of

from support.updates import Stepper

torch = pytest.importorskip("torch")

from gradkiln.train.pytorch.optimizers import Change, OptimizerReading, why_unreadable

SHAPES = {"a[0]": (7, 5), "b": (7, 5), "c": (3, 9), "d": (4, 4)}


class Side:
    """Parameters in two groups. It steps as PyTorch does."""

    def __init__(self, name, options):
        random = np.random.default_rng(0)
        self.parameters = {
            key: torch.nn.Parameter(torch.tensor(random.normal(size=shape), dtype=torch.float32))
            for key, shape in SHAPES.items()
        }
        *first, last = self.parameters.values()
        groups = [{"params": first}, {"params": [last], "lr": 0.03, "weight_decay": 0.2}]
        self.optimizer = getattr(torch.optim, name)(groups, **copy.deepcopy({"lr": 0.01} | options))

    def step(self, gradients):
        for name, parameter in self.parameters.items():
            parameter.grad = torch.tensor(gradients[name]) if name in gradients else None
        self.optimizer.step()


class ReadSide(Side):
    """It steps by the rules that were read, in the reference, with one count of updates throughout."""

    reading, made, readings = None, 0, 0

    def step(self, gradients):
        trained = {name: self.parameters[name] for name in gradients}
        if not self.reading or self.reading.poll() is Change.STRUCTURE or list(trained) != self.trained:
            self.reading, self.trained = OptimizerReading(self.optimizer, trained, self.made), list(trained)
            self.stepper = Stepper(self.reading.optimizer, gradients)
            self.readings += 1
        held = self.reading.tensors | {slots.parameter(name): x.data for name, x in trained.items()}
        self.stepper.state |= {slot: x.numpy() for slot, x in held.items()} | {update_rule.STEP: self.made}
        self.stepper.step(gradients, self.reading.optimizer)
        for slot, x in held.items():
            x.copy_(torch.tensor(self.stepper.state[slot]))
        self.made += 1
        self.reading.publish(self.made)


def gradients_of(step, names=SHAPES):
    random = np.random.default_rng(step + 1)
    return {name: random.normal(size=SHAPES[name]).astype("f4") for name in names}


def assert_alike(ours, theirs):
    # One bfloat16 that rounds the other way moves all of a Newton-Schulz result.
    gap = 2e-3 if isinstance(theirs.optimizer, torch.optim.Muon) else 2e-6
    torch.testing.assert_close(ours.parameters, theirs.parameters, rtol=0, atol=gap)
    states = [side.optimizer.state_dict()["state"] for side in (ours, theirs)]
    torch.testing.assert_close(*states, rtol=1e-5, atol=2e-6)


def both(name, options):
    return ReadSide(name, options), Side(name, options)


CASES = [
    ("SGD", {"maximize": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    ("Adam", {"amsgrad": True, "maximize": True, "betas": (0.8, 0.5)}),
    ("Adam", {"decoupled_weight_decay": True, "fused": True}),
    ("AdamW", {"lr": torch.tensor(0.02), "betas": (torch.tensor(0.7), torch.tensor(0.9))}),
    ("RMSprop", {"centered": True, "momentum": 0.6, "alpha": 0.9, "maximize": True, "eps": 1e-3}),
    ("RMSprop", {}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "maximize": True}),
    ("Muon", {}),
    ("Muon", {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 2, "momentum": 0.5}),
]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_scheduled_run_that_unfreezes_and_reloads_is_pytorchs(name, options):
    ours, theirs = sides = both(name, options)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(side.optimizer, 0.9) for side in sides]
    for step in range(8):
        for side, scheduler in zip(sides, schedulers, strict=True):
            side.step(gradients_of(step, SHAPES if step >= 3 else ["a[0]", "c", "d"]))
            scheduler.step()
        assert_alike(ours, theirs)
        if step == 5:
            for side, other in zip(sides, [_stored(theirs), _stored(ours)], strict=True):
                side.optimizer.load_state_dict(other)
    assert ours.readings == 3


def _stored(side):
    file = io.BytesIO()
    torch.save(side.optimizer.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def _set(key, value):
    return lambda side: side.optimizer.param_groups[0].update({key: value})


def _replace_moment(side):
    side.optimizer.state[side.parameters["b"]]["exp_avg"] = torch.ones(SHAPES["b"])


@pytest.mark.parametrize(
    ("name", "options", "edit", "readings"),
    [
        ("Adam", {}, _set("betas", (0.5, 0.9)), 1),
        ("SGD", {"momentum": 0.9}, _set("momentum", 0.5), 1),
        ("Muon", {}, _set("ns_coefficients", (2, -1.5, 0.5)), 1),
        ("SGD", {"dampening": 0.5}, _set("momentum", 0.5), 2),
        ("Adam", {"weight_decay": 0.5}, _set("decoupled_weight_decay", True), 2),
        ("Adam", {}, lambda side: side.optimizer.state.clear(), 2),
        ("Adam", {}, _replace_moment, 2),
        ("Adam", {}, lambda side: Side.step(side, gradients_of(9, ["b"])), 2),
        ("Adam", {"fused": True}, lambda side: Side.step(side, gradients_of(9)), 2),
    ],
)
def test_an_edit_between_steps_is_seen(name, options, edit, readings):
    sides = both(name, options)
    for side in sides:
        for step in range(4):
            side.step(gradients_of(step))
            if step == 1:
                edit(side)
    assert_alike(*sides)
    assert sides[0].readings == readings


def test_a_new_group_a_hook_and_a_bad_number_change_the_structure():
    for edit in (
        lambda optimizer: optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(2))]}),
        lambda optimizer: optimizer.register_step_post_hook(print),
        lambda optimizer: optimizer.param_groups[1].update(lr=float("nan")),
    ):
        side = Side("AdamW", {})
        reading = OptimizerReading(side.optimizer, side.parameters)
        assert reading.poll() is Change.NONE and not side.optimizer.state
        edit(side.optimizer)
        assert reading.poll() is reading.poll() is Change.STRUCTURE


def test_what_cannot_be_read_says_why():
    class Noisy(torch.optim.SGD):
        pass

    weights = [torch.nn.Parameter(torch.ones(2, 2))]
    hooked, patched, extended, plain = (torch.optim.SGD(weights) for _ in range(4))
    hooked.register_step_pre_hook(print)
    patched.step, extended.defaults["caution"] = print, True
    for optimizer, reason in [
        (Noisy(weights), "Noisy is none of torch.optim's SGD, Adam"),
        (torch.optim.NAdam(weights), "NAdam is none of"),
        (hooked, "step hooks"),
        (patched, "step replaced"),
        (extended, "unknown option 'caution'"),
        (torch.optim.Adam(weights, differentiable=True), "differentiable"),
        (torch.optim.RMSprop(weights, alpha=1), "group 0: alpha must be"),
        ([plain, torch.optim.Adam(weights)], "listed twice"),
    ]:
        assert reason in why_unreadable(optimizer)
    torch.optim.lr_scheduler.StepLR(plain, 1)
    assert why_unreadable(plain) is None


def test_parameters_and_state_that_do_not_fit_are_refused():
    side = Side("Adam", {})
    with pytest.raises(gk.InputError, match="does not have 'other'"):
        OptimizerReading(side.optimizer, side.parameters | {"other": torch.ones(1)})
    side.optimizer.state[side.parameters["c"]]["exp_avg"] = torch.ones(2)
    with pytest.raises(gk.InputError, match=r"exp_avg of 'c' is \[2\] on cpu, but that is \[3, 9\]"):
        OptimizerReading(side.optimizer, side.parameters)


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_two_optimizers_train_a_session_from_a_rate_of_zero_with_one_plan(any_device):
    def optimizers():
        weights = Side("SGD", {}).parameters
        *matrices, last = weights.values()
        made = [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW([last], 0.01)]
        return weights, made, [torch.optim.lr_scheduler.LambdaLR(each, lambda n: n / 3) for each in made]

    g, (weights, ours, schedulers), (expected, theirs, others) = gk.Graph(), optimizers(), optimizers()
    leaves = {name: g.parameter(name, x.shape, init=x.detach().numpy()) for name, x in weights.items()}
    g.set_outputs([sum(g.sum(x * g.input(f"to {name}", x.shape)) for name, x in leaves.items())])
    reading = OptimizerReading(ours, weights, clip=3.0)
    session = gk.build_session(g, device=any_device, optimizer=reading.optimizer)
    for step in range(4):
        assert reading.poll() is (Change.RATES if step else Change.NONE)
        session.set_optimizer(reading.optimizer)
        session.step({f"to {name}": x for name, x in gradients_of(step).items()})
        for name, x in gradients_of(step).items():
            expected[name].grad = torch.tensor(x)
        torch.nn.utils.clip_grad_norm_(expected.values(), 3.0)
        for each in (*theirs, *others, *schedulers):
            each.step()
    for name, x in expected.items():
        np.testing.assert_allclose(session.read_param(name), x.detach(), atol=1e-6 if name == "d" else 2e-3)
    assert engine_of(session).compiler.cache.compiled == 1
