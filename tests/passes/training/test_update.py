import numpy as np
import pytest

import gradkiln as gk
from gradkiln.ir.program import Builder, read
from gradkiln.ir.state import slots, update_rule
from gradkiln.ir.state.update_rule import RING
from gradkiln.ir.support.errors import InputError
from gradkiln.ir.types import TensorType
from gradkiln.passes.context import PassContext
from gradkiln.passes.training.update import update
from gradkiln.train.optim.optimizer import at_rate
from gradkiln.train.optim.traced import rule_of

from support.plans import SERIAL
from support.updates import SGD, Stepper

TYPES = {"w": TensorType((3, 5)), "scale": TensorType(())}


def draw(rng):
    return {name: np.asarray(rng.normal(size=type.shape), "float32") for name, type in TYPES.items()}


CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True}),
    ("Adam", {"betas": (0.9, 0.999), "eps": 1e-8}),
    ("Adam", {"betas": (0.0, 0.99999), "eps": 1e-2, "weight_decay": 0.3}),
    ("AdamW", {"betas": (0.8, 0.95), "eps": 1e-8, "weight_decay": 0.2}),
    ("RMSprop", {"alpha": 0.99, "eps": 1e-8}),
    ("RMSprop", {"alpha": 0.9, "eps": 1e-3, "momentum": 0.7, "centered": True, "weight_decay": 0.1}),
    ("Adagrad", {"eps": 1e-10}),
    ("Adagrad", {"eps": 1e-2, "lr_decay": 0.05, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_fifty_steps_match_pytorch(name, options):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(1)
    weights, multipliers = draw(rng), {"w": 1.0, "scale": 0.25}
    beta1, beta2 = options.get("betas", (0, options.get("alpha", 0)))
    shared = {key: value for key, value in options.items() if key not in ("betas", "alpha", "eps")}
    described = gk.Optimizer(
        name.lower(), 1, beta1=beta1, beta2=beta2, epsilon=options.get("eps", 0), **shared
    )
    ours = Stepper(described, weights, ema_decay=0.9)
    ours.state[update_rule.multiplier("scale")] = multipliers["scale"]
    theirs = {key: torch.tensor(value, dtype=torch.float64) for key, value in weights.items()}
    optimizer = getattr(torch.optim, name)([{"params": [x]} for x in theirs.values()], lr=1.0, **options)
    averages = dict(weights)
    for step in range(50):
        gradients, rate = draw(rng), 0.1 / (1 + step % 3)
        ours.step(gradients, at_rate(described, rate))
        for group, key in zip(optimizer.param_groups, theirs, strict=True):
            group["lr"], theirs[key].grad = rate * multipliers[key], torch.tensor(gradients[key]).double()
        optimizer.step()
        for key, expected in theirs.items():
            averages[key] = 0.9 * averages[key] + 0.1 * expected.numpy()
            np.testing.assert_allclose(ours.state[slots.parameter(key)], expected, rtol=2e-6, atol=2e-6)
            np.testing.assert_allclose(ours.state[update_rule.average(key)], averages[key], 2e-6, 2e-6)
    assert ours.state[update_rule.STEP] == 50


def test_an_overflowed_square_stops_a_weight_and_makes_no_nan():
    rng = np.random.default_rng(2)
    stepper = Stepper(adam := gk.Optimizer.adam(0.1), weights := draw(rng))
    stepper.state[update_rule.state("second_moment", "w")] = np.full((3, 5), np.inf)
    stepper.step(draw(rng), adam)
    np.testing.assert_array_equal(stepper.state[slots.parameter("w")], weights["w"])


def test_the_ring_wraps_and_keeps_a_nan_to_itself():
    rng = np.random.default_rng(3)
    stepper = Stepper(SGD, draw(rng))
    stepper.state[update_rule.LOSS_CURSOR] += RING - 2
    for loss in (1.0, np.nan, 3.0, np.inf):
        stepper.step(draw(rng), SGD, loss)
    np.testing.assert_array_equal(
        np.roll(stepper.state[update_rule.LOSSES], 2)[:5], [1, np.nan, 3, np.inf, 0]
    )


def test_gradients_stop_being_results_only_with_a_rule():
    b = Builder()
    module = b.finish({slots.gradient("w"): b.slot(slots.parameter("w"), TYPES["w"]) * 2})
    assert update(module, PassContext(SERIAL)) is module
    updated = read(update(module, PassContext(SERIAL, rule_of(SGD, {"w": TYPES["w"]}))))
    assert set(updated.results) == {slots.parameter("w"), update_rule.STEP}


@pytest.mark.parametrize(
    "fields", [{"kind": "lamb"}, {"nesterov": True}, {"kind": "adam", "momentum": 0.9}, {"centered": True}]
)
def test_impossible_rules_are_refused(fields):
    with pytest.raises(InputError):
        gk.Optimizer(**{"kind": "sgd", "learning_rate": 0.1} | fields)
