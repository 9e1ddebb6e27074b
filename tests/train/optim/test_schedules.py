import math

import numpy as np
import pytest

import gradkiln as gk
from gradkiln import schedules
from gradkiln.ir.state.update_rule import FACTOR_RING
from gradkiln.train.engine.update_count import UpdateCount
from gradkiln.train.session import engine_of

from support.train import Twin, regression, samples

STEPS = np.arange(50)

# Ours, and PyTorch's from its module `lr_scheduler` and an optimizer.
PAIRS = {
    "constant": (schedules.constant(0.3), lambda s, o: s.ConstantLR(o, 0.3, 99)),
    "linear": (schedules.linear(40, end=0.1), lambda s, o: s.LinearLR(o, 1, 0.1, 40)),
    "cosine": (schedules.cosine(49, end=0.2), lambda s, o: s.CosineAnnealingLR(o, 49, 0.2)),
    "step": (schedules.step(7, 0.5), lambda s, o: s.StepLR(o, 7, 0.5)),
    "exponential": (schedules.exponential(0.93), lambda s, o: s.ExponentialLR(o, 0.93)),
    "polynomial": (schedules.polynomial(40, 2.5), lambda s, o: s.PolynomialLR(o, 40, 2.5)),
    "one_cycle": (schedules.one_cycle(50), lambda s, o: s.OneCycleLR(o, 1, 50, cycle_momentum=False)),
    "short_rise": (
        schedules.one_cycle(51, 0.01, 10, 3),
        lambda s, o: s.OneCycleLR(
            o, 1, 51, None, None, 0.01, "cos", False, div_factor=10, final_div_factor=3
        ),
    ),
    "warmup": (
        schedules.cosine(50, warmup=10),
        lambda s, o: s.SequentialLR(o, [s.LinearLR(o, 0.1, 1, 9), s.CosineAnnealingLR(o, 40)], [10]),
    ),
    "chain": (
        schedules.chain([schedules.constant(0.5), lambda n: 0.9**n, schedules.step(4)], [5, 30]),
        lambda s, o: s.SequentialLR(
            o, [s.ConstantLR(o, 0.5, 9), s.ExponentialLR(o, 0.9), s.StepLR(o, 4)], [5, 30]
        ),
    ),
    "product": (
        schedules.product(schedules.warmup(5), schedules.exponential(0.9)),
        lambda s, o: s.ChainedScheduler([s.LinearLR(o, 0.2, 1, 4), s.ExponentialLR(o, 0.9)]),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_fifty_steps_match_pytorch(name):
    torch = pytest.importorskip("torch")
    ours, make = PAIRS[name]
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs, rates = make(torch.optim.lr_scheduler, optimizer), []
    for _ in STEPS:
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        theirs.step()
    np.testing.assert_allclose(ours(STEPS), rates, rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose([ours(step) for step in range(50)], rates, rtol=1e-9, atol=1e-12)


def test_a_schedule_stays_at_its_end():
    np.testing.assert_allclose(
        list(map(schedules.cosine(4), range(6))), [1, 0.8536, 0.5, 0.1464, 0, 0], atol=5e-5
    )
    assert schedules.one_cycle(10)(99) == pytest.approx(1 / 25e4)
    assert schedules.polynomial(5, 0.5, end=0.25)(9) == 0.25


def test_noam_is_the_transformer_formula():
    expected = [512**-0.5 * min(n**-0.5, n * 20**-1.5) for n in STEPS + 1]
    np.testing.assert_allclose(schedules.noam(20, 512)(STEPS), expected)
    assert schedules.noam(20)(19) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: schedules.cosine(0), "steps"),
        (lambda: schedules.cosine(10, warmup=10), "leaves none"),
        (lambda: schedules.linear(10, end=math.nan), "end"),
        (lambda: schedules.one_cycle(10, div_factor=0), "div_factor"),
        (lambda: schedules.chain([schedules.constant()] * 3, [5, 5]), "rising milestones"),
        (lambda: schedules.warmup(5, schedules.cosine), "function of the step"),
        (lambda: schedules.constant()(-1), "integer from 0"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(gk.InputError, match=message):
        make()


@pytest.mark.parametrize("group", [1, 3])
def test_the_ring_holds_each_steps_factor_across_its_end_and_short_groups(group):
    schedule, random = schedules.linear(20000), np.random.default_rng(0)
    counted, ring = UpdateCount(schedule, group), np.zeros(FACTOR_RING, "float32")
    step = pending = position = writes = 0
    while step < 2.2 * FACTOR_RING:
        if group > 1 and counted.closing < step:
            counted.closing = step + int(random.integers(0, 2000))
            counted.forget()
        count = int(random.integers(1, 300))
        for start, factors in counted.refill(step, count, True):
            ring[start : start + len(factors)], writes = factors, writes + 1
        counted.count(step, count, True)
        for _ in range(count):
            assert ring[step % FACTOR_RING] == pytest.approx(1 - position / 20000, abs=1e-6)
            due = pending + 1 == group or step == counted.closing
            step, position, pending = step + 1, position + due, 0 if due else pending + 1
        assert (counted.position, counted.pending) == (position, pending)
    assert writes < 30


def test_steps_follow_their_schedules_without_recompiling_or_reading(build, gpu_like, monkeypatch):
    session, twin, batch, asked = build(regression(), gpu_like), Twin(), samples(), []
    engine, cosine = engine_of(session), schedules.cosine(150, warmup=10)
    session.set_schedule(cosine)
    session.step(batch)
    with monkeypatch.context() as patch:
        patch.setattr(engine.compiler, "plan", None)
        for method in ("read_later", "wait"):
            patch.setattr(engine.device, method, None)
        for _ in range(99):
            session.step()
        session.set_learning_rate(0.02)
        session.set_schedule(lambda step: (asked.append(step), 1 / (step + 1))[1], step=3)
        for _ in range(70):
            session.step()
    session.set_schedule(None)
    session.step()
    assert asked == list(range(3, 73))
    for rate in (*(0.01 * cosine(np.arange(100))), *(0.02 / np.arange(4, 74)), 0.02):
        twin.step(batch, rate)
    twin.assert_matches(session)


def test_a_bad_factor_is_refused_before_its_step(build, any_device):
    session, twin, batch = build(regression(), any_device), Twin(), samples()
    session.set_schedule([1.0, math.nan].__getitem__)
    session.step(batch)
    with pytest.raises(gk.InputError, match="factor at step 1"):
        session.step(batch)
    session.set_schedule(schedules.exponential(10.0), step=39)
    with pytest.raises(gk.InputError, match="step 39"):
        session.step(batch)
    twin.step(batch)
    twin.assert_matches(session)
