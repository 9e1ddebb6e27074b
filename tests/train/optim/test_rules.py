import dataclasses
import functools
import subprocess
import sys

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.frontend.lowering import lower
from gradkiln.ir.program import read
from gradkiln.ir.state import slots, update_rule
from gradkiln.ir.state.precision import Precision
from gradkiln.ir.types import TensorType
from gradkiln.passes.context import PassContext
from gradkiln.passes.pipeline import run_passes
from gradkiln.train.optim.optimizer import at_rate
from gradkiln.train.optim.traced import rule_of
from gradkiln.train.session import engine_of

from support.train import Twin, assert_same, close, parameters, regression, samples
from support.updates import SGD, Stepper, rule_for

Optimizer = gk.Optimizer


def factored(g, weight, gradient, state, numbers):
    """Divides each row by the size of its recent gradients."""
    squares = g.mean(gradient * gradient, -1)
    rows = numbers.beta * state["rows"] + numbers.one_minus("beta") * squares
    size = g.sqrt(rows / numbers.bias_correction("beta"))
    return weight - numbers.lr * (gradient / size[..., None] + numbers.weight_decay * weight), {"rows": rows}


def own(rule=factored, lr=0.1, beta=0.8):
    return Optimizer.from_rule(rule, lr, lambda shape: {"rows": shape[:-1]}, beta=beta, weight_decay=0.2)


def test_a_rule_and_a_group_work_with_all_of_a_step_and_resume(build, device, tmp_path):
    optimizer = Optimizer.lion(0.02, weight_decay=0.5).with_group(own(), "fc.*")
    optimizer = optimizer.with_grad_clip(1.5).with_accumulation(2)

    def start(optimizer):
        session = build(regression(), device, optimizer=optimizer, ema_decay=0.5)
        session.set_schedule(gk.schedules.exponential(0.9))
        return session

    session, twin, rows, mean = start(optimizer), Twin(), 0, 0
    session.set_lr_multiplier("fc.", 0.5)
    average, compiled = twin.values["fc.w"].copy(), None
    for step in range(6):
        batch, rate = samples(8, step), 0.9**step * (2 if step >= 2 else 1)
        if step == 2:
            compiled = engine_of(session).compiler.cache.compiled
            session.set_learning_rate(0.04)
        for half in (slice(4), slice(4, 8)):
            session.step({name: array[half] for name, array in batch.items()})
            if step == 3 and not half.start:
                assert engine_of(session).compiler.cache.compiled == compiled
                session.save_checkpoint(tmp_path / "saved")
                session = start(SGD.with_group(own(lr=7, beta=0.1), "out.*"))
                session.load_checkpoint(tmp_path / "saved")
        gradients = twin.gradients(batch)[1]
        scale = min(1, 1.5 / np.sqrt(sum((x**2).sum() for x in gradients.values())))
        (w, b), (dw, db) = twin.values.values(), (x * scale for x in gradients.values())
        rows = 0.8 * rows + 0.2 * (dw**2).mean(1)
        w -= 0.05 * rate * (dw / np.sqrt(rows / (1 - 0.8 ** (step + 1)))[:, None] + 0.2 * w)
        b -= 0.02 * rate * (np.sign(0.9 * mean + 0.1 * db) + 0.5 * b)
        mean, average = 0.99 * mean + 0.01 * db, (average + w) / 2
    twin.assert_matches(session)
    with session.use_ema():
        close(session.read_param("fc.w"), average)

    other = build(regression(), device)
    before = parameters(other)
    with pytest.raises(gk.DataError, match=r"set that optimizer first(.|\n)*rule=factored"):
        other.load_checkpoint(tmp_path / "saved")
    assert_same(parameters(other), before)


def test_a_rule_may_pass_its_operands_on_and_an_overflow_skips_it(any_device):
    def keep(g, weight, gradient, state, numbers):
        return weight, {"latest": gradient, "earlier": state["latest"], "weight": weight}

    optimizer = Optimizer.from_rule(keep, 0, ["latest", "earlier", "weight"])
    for precision, batches in (("fp32", [1, 2]), ("fp16", [1, 2, 1e9])):
        g = gk.Graph()
        g.set_outputs([g.sum(g.input("x", [1, 3]) @ g.parameter("w", [3, 1], init=0.5))])
        session = gk.build_session(g, device=any_device, optimizer=optimizer, precision=precision)
        for value in batches:
            session.step({"x": np.full((1, 3), value)})
        state = engine_of(session).state
        for role, expected in (("latest", 2), ("earlier", 1), ("weight", 0.5)):
            close(state.read(update_rule.state(role, "w")), expected)
        assert state.counters.updates_made() == 2


def test_a_decay_near_one_keeps_its_digits_and_an_exempt_weight_has_no_decay():
    optimizer = own(beta=1 - 1e-9).without_decay("w")
    stepper = Stepper(optimizer, {"w": np.ones((2, 3), "f4")})
    stepper.step({"w": np.full((2, 3), 2.0)}, optimizer)
    np.testing.assert_allclose(stepper.state[update_rule.state("rows", "w")], 4e-9, rtol=1e-6)
    np.testing.assert_allclose(stepper.state[slots.parameter("w")], 0.9, rtol=1e-6)


def test_the_products_of_equal_matrices_are_made_together_with_the_same_results():
    def whitened(g, weight, gradient, state, numbers):
        gram = (
            g.matmul_at(gradient, gradient) * numbers.lr + state["gram"] + g.constant(np.eye(3, dtype="f4"))
        )
        turned = gradient @ (gram / g.sum(gram * gram, 0) / g.max(gram))
        return weight - turned - g.cumsum(turned, 0), {"gram": gram}

    random = np.random.default_rng(0)
    weights, gradients = ({name: random.normal(size=(5, 3)) for name in "abc"} for _ in range(2))
    for optimizer, products in (
        (Optimizer.from_rule(whitened, 0.1, lambda _: {"gram": [3, 3]}), 2),
        (Optimizer.muon(0.1), 15),
    ):
        together = Stepper(optimizer, weights)
        together.state[update_rule.multiplier("b")] = 0.5
        together.step(gradients, optimizer)
        assert sum(x.op == "matmul" for x in together.program.values) == products
        for name in weights:
            alone = Stepper(optimizer, {name: weights[name]})
            alone.state[update_rule.multiplier("b")] = 0.5
            alone.step(gradients, optimizer)
            close(*(each.state[slots.parameter(name)] for each in (together, alone)))


def test_muon_is_pytorchs_on_every_device(device):
    torch = pytest.importorskip("torch")
    random, g = np.random.default_rng(0), gk.Graph()
    starts = {name: random.normal(size=(19, 7)).astype("f4") for name in "ab"}
    leaves = {name: g.parameter(name, x.shape, init=x) for name, x in starts.items()}
    g.set_outputs([sum(g.sum(g.sin(x)) for x in leaves.values())])
    session = gk.build_session(g, device=device, optimizer=Optimizer.muon(0.1))
    theirs = {name: torch.nn.Parameter(torch.tensor(x)) for name, x in starts.items()}
    optimizer = torch.optim.Muon(theirs.values(), 0.1)
    for _ in range(3):
        session.step()
        for x in theirs.values():
            x.grad = x.detach().cos()
        optimizer.step()
    for name, x in theirs.items():
        moved = x.detach().numpy() - starts[name]
        assert np.linalg.norm(session.read_param(name) - starts[name] - moved) < 0.02 * np.linalg.norm(moved)


def test_muons_products_take_aligned_halves_in_a_build_of_another_precision():
    g = gk.Graph()
    g.set_outputs([sum(g.sum(g.sin(g.parameter(name, [301, 403]))) for name in "ab")])
    rule = rule_for(g, Optimizer.muon(0.1, ns_steps=1))
    context = PassContext(spec_for("sm_90"), rule, precision=Precision("tf32"))
    lowered = lower(g, sizes={}, training=True, outputs=[0], loss=0, wrt=["a", "b"])
    kernels = {x.attrs["kernel"] for x in read(run_passes(lowered, context)).values if x.op == "fused"}
    factors = [k.nodes[arg].type for k in kernels for x in k.nodes if x.op == "matmul" for arg in x.args]
    assert len(factors) == 6
    assert all(x.dtype == "bfloat16" and x.shape[0] == 2 and x.shape[-1] % 8 == 0 for x in factors)


def test_a_fit_resumes_with_its_rule_or_goes_on_with_another_optimizer(any_device, tmp_path, caplog):
    def fit(folder, optimizer, epochs):
        builder = gk.LearnerBuilder(tmp_path / folder).with_file_checkpointer().num_epochs(epochs)
        learner = builder.build(regression(), optimizer, device=any_device)
        learner.fit(gk.DataLoader(samples(8), batch_size=4))
        return learner

    fit("stopped", own(), 1)
    resumed = fit("stopped", own(), 2)
    assert_same(resumed.model(), fit("whole", own(), 2).model())
    assert "other settings" not in caplog.text
    twin = Twin()
    twin.values = {name: x.astype("f8") for name, x in resumed.model().items()}
    twin.epoch(samples(8), 4, 2, lr=0.1)
    twin.assert_matches(fit("stopped", SGD, 3).session())
    assert "other settings: optimizer" in caplog.text


def scaled(factor, g, weight, gradient, state, numbers):
    return weight - factor * numbers.lr * gradient, {}


WARM_START = """
import sys, gradkiln as gk
g = gk.Graph()
g.set_outputs([g.sum(g.parameter("w", [3], init=0.0))])
rule = lambda g, weight, gradient, state, numbers: (weight - 2 * numbers.lr * gradient, {})
optimizer = gk.Optimizer.from_rule(rule, 4)
session = gk.build_session_cached(g, sys.argv[1], device=sys.argv[2], optimizer=optimizer)
session.step()
assert session.read_param("w")[0] == -8 and not {"tvm", "egglog.bindings"} & set(sys.modules)
"""


def test_plans_are_cached_by_what_a_rule_computes(any_device, tmp_path):
    g = gk.Graph()
    g.set_outputs([g.sum(g.parameter("w", [3], init=0.0))])
    for factor, cached in ((2, False), (3, False), (2, True)):
        optimizer = Optimizer.from_rule(functools.partial(scaled, factor), 0.5)
        session = gk.build_session_cached(g, tmp_path / "plans", device=any_device, optimizer=optimizer)
        session.step()
        assert session.from_cache == cached and session.read_param("w")[0] == -0.5 * factor
    subprocess.run([sys.executable, "-c", WARM_START, tmp_path / "plans", any_device], check=True, timeout=60)


def test_a_rule_is_traced_anew_and_starts_afresh_with_other_state(any_device):
    @dataclasses.dataclass
    class Counting:
        factor: float

        def __call__(self, g, weight, gradient, state, numbers):
            return weight + self.factor * numbers.step * gradient, state

    g, rule = gk.Graph(), Counting(1)
    g.set_outputs([g.sum(g.parameter("w", [3], init=0.0))])
    session = gk.build_session(g, device=any_device)
    for rule.factor, state, total in ((1, "a", 1), (10, "a", 21), (10, "b", 31)):
        session.set_optimizer(Optimizer.from_rule(rule, 0, [state]))
        session.step()
        assert session.read_param("w")[0] == total


def wrong_shape(g, weight, gradient, state, numbers):
    new = g.sum(weight - gradient, 0)
    return new, state


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (
            wrong_shape,
            r"float32\[5, 3\] as the new weight, but got float32\[3\]\n.*: new = g.sum.*\n.*of 'fc.w'",
        ),
        (lambda g, w, d, s, n: (w, {"m": d > 0}), r"as the state 'm', but got bool\[5, 3\]\n  at test_rules"),
        (lambda g, w, d, s, n: (n.step, s), r"but got float32\[\]\n  at test_rules"),
        (lambda g, w, d, s, n: (0.0, s), "must return a Tensor as the new weight"),
        (lambda g, w, d, s, n: w, "the new weight and a dict of its state.*\n  at test_rules"),
        (lambda g, w, d, s, n: (w, {}), r"state is \['m'\], but it returned \[\]"),
        (lambda g, w, d, s, n: (w * n.beta, s), "no number 'beta', but only lr, step, size\n  at test_rules"),
        (lambda g, w, d, s, n: (w if n.step == 1 else d, s), r"g.equal.*\n  at test_rules"),
        (lambda g, w, d, s, n: (w if g.sum(w) != 0 else d, s), r"g.equal.*\n  at test_rules"),
        (lambda g, w, d, s, n: (w + g.random_normal(w.shape), s), "cannot use random_normal"),
        (lambda g, w, d, s, n: (w + g.input("x", w.shape), s), "cannot use input"),
        (lambda g, w, d, s, n: (w * n.bias_correction("size"), s), "size to be at least 0 and less than 1"),
    ],
)
def test_a_bad_rule_is_refused_and_changes_nothing(build, any_device, rule, message):
    session, twin = build(regression(), any_device), Twin()
    with pytest.raises(gk.GradkilnError, match=message):
        session.set_optimizer(Optimizer.from_rule(rule, 0.1, ["m"], size=-2))
    session.step(samples())
    twin.step(samples())
    twin.assert_matches(session)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Optimizer.from_rule(lambda w, d: w, 0.1), "a function of .g, weight"),
        (lambda: Optimizer.from_rule(factored, 0.1, "rows"), "a list of names"),
        (lambda: Optimizer.from_rule(factored, 0.1, ["a:b"]), "identifier"),
        (lambda: Optimizer.from_rule(factored, 0.1, lambda _: {"rows": [0]}), "a size of the state 'rows'"),
        (lambda: Optimizer.from_rule(factored, 0.1, step=1), "cannot be named 'step'"),
        (lambda: Optimizer.from_rule(factored, 0.1, beta=float("nan")), "beta must be a number"),
        (lambda: Optimizer.from_rule(factored, 0.1).without_decay("*"), "needs a number named weight_decay"),
        (lambda: SGD.with_group(SGD), "needs the patterns"),
        (lambda: SGD.with_group(SGD, "nothing.*"), "matches no parameter"),
        (lambda: SGD.with_group(SGD.with_grad_clip(1), "*"), "belong to the whole optimizer"),
        (lambda: Optimizer.muon(0.1), r"only matrices, but got \[3\].*\n.*'out.b'"),
        (lambda: Optimizer.muon(0.1, adjust_lr="rms"), "adjust_lr must be one of"),
    ],
)
def test_a_bad_optimizer_is_refused(any_device, make, message):
    with pytest.raises(gk.InputError, match=message):
        gk.build_session(regression(), device=any_device, optimizer=make())


def test_only_the_state_of_an_elementwise_rule_is_sharded():
    optimizer = Optimizer.adam(0.1).with_group(Optimizer.muon(0.1), "a", "b").with_group(own(), "b")
    rule = rule_of(optimizer.with_accumulation(2), dict.fromkeys("abc", TensorType((3, 3))))
    shapes = {slot.removeprefix("state:"): rule.slots(2)[slot].type.shape for slot in rule.moments}
    assert shapes == {
        "first_moment:a": (3, 3),
        "rows:b": (3,),
        **dict.fromkeys(["first_moment:c", "second_moment:c", *(f"accumulated:{x}" for x in "abc")], (5,)),
    }


def test_a_rate_cannot_be_set_where_a_group_has_no_ratio_to_it():
    with pytest.raises(gk.InputError, match="which was 0"):
        at_rate(Optimizer.sgd(0).with_group(Optimizer.sgd(0.1), "fc.*"), 0)
