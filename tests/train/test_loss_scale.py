import numpy as np
import pytest

import gradkiln as gk
from gradkiln.ir.state.precision import FIRST_SCALE, GROWTH_INTERVAL, SCALE
from gradkiln.train.build.sessions import build_engine
from gradkiln.train.session import engine_of

W = np.float32([[0.5, -1.0], [2.0, 0.25], [1.0, 1.0]])
X = np.float32([[1, 2, 3], [0.5, -1, 2]])
ADAM = gk.Optimizer.adam(0.1)


def build(device, precision="fp16", loss_scale=None, **keywords):
    """The gradient that reaches the product is the input `push`."""
    g = gk.Graph()
    y = g.matmul(g.input("x", X.shape), g.parameter("w", W.shape, init=W))
    g.set_outputs([g.sum(y * g.input("push", [])) + g.sum(g.parameter("b", [1], init=1.0))])
    keywords |= {"device": device, "precision": precision}
    session = gk.Session(build_engine(g, keywords, True, loss_scale=loss_scale))
    session.set_input("x", X)
    return session


def scale_of(session):
    return float(engine_of(session).state.read(SCALE))


def push(session, *sizes):
    for size in sizes:
        session.step({"push": np.float32(size)})


def assert_same_weights(session, other):
    for name in ("w", "b"):
        np.testing.assert_allclose(session.read_param(name), other.read_param(name), 1e-6, 1e-7)


def test_an_overflow_is_as_if_the_step_never_was(device):
    session, plain = (build(device, name, optimizer=ADAM, ema_decay=0.5) for name in ("fp16", "fp32"))
    push(session, 100.0, 1.0, np.nan, -np.inf, -0.5, 2.0)
    push(plain, 1.0, -0.5, 2.0)
    assert scale_of(session) == FIRST_SCALE / 8
    assert_same_weights(session, plain)
    with session.use_ema(), plain.use_ema():
        assert_same_weights(session, plain)


def test_the_scale_doubles_after_a_run_of_good_steps_and_is_saved(any_device, tmp_path):
    session, resumed = (build(any_device, loss_scale=start, optimizer=ADAM) for start in (8.0, None))
    push(session, 1.0, 1e6)
    session.set_input("push", np.float32(1e-3))
    for _ in range(GROWTH_INTERVAL - 1):
        session.step()
    session.save_checkpoint(tmp_path / "state")
    resumed.load_checkpoint(tmp_path / "state")
    for each in (session, resumed):
        assert scale_of(each) == 4
        push(each, 1.0)
        assert scale_of(each) == 8
        push(each, -1.0)
        assert scale_of(each) == 8
    np.testing.assert_array_equal(session.read_param("w"), resumed.read_param("w"))


def test_small_gradients_survive_and_are_read_unscaled(any_device):
    for scale, kept in ((1.0, 0.0), (None, 2.0**-30)):
        session = build(any_device, loss_scale=scale)
        session.backward({"push": np.float32(2.0**-30)})
        np.testing.assert_array_equal(session.read_param_grad("w"), X.T @ np.full((2, 2), kept))
        assert session.read_param_grad("b") == 1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_fixed_scale_is_applied_and_never_changes(any_device, precision):
    session = build(any_device, precision, 2.0**20)
    session.backward({"push": np.float32(2.0)})
    np.testing.assert_array_equal(session.read_param_grad("w"), X.T @ np.full((2, 2), 2.0))
    push(session, 1e36)
    assert not np.isfinite(session.read_param("w")).any()
    assert scale_of(session) == 2.0**20


def test_one_overflow_drops_its_whole_group(any_device):
    optimizer = ADAM.with_accumulation(2).with_grad_clip(1.0)
    session, plain = (build(any_device, name, optimizer=optimizer) for name in ("fp16", "fp32"))
    push(session, 1.0, 2.0, 1e6, 1.0, -4.0, 0.5)
    push(plain, 1.0, 2.0, -4.0, 0.5)
    assert scale_of(session) == FIRST_SCALE / 2
    assert_same_weights(session, plain)


def test_an_overflow_leaves_running_statistics_alone(any_device):
    g = gk.Graph()
    y = gk.nn.BatchNorm(g, "norm", 2)(g.matmul(g.input("x", X.shape), g.parameter("w", W.shape, init=W)))
    g.set_outputs([g.mean(y * y * y)])
    session = gk.build_session(g, device=any_device, precision="fp16")
    session.step({"x": X * 1e6})
    np.testing.assert_array_equal(session.read_param("norm.running_mean"), [0, 0])
    session.step({"x": X})
    np.testing.assert_allclose(session.read_param("norm.running_mean"), 0.1 * (X @ W).mean(0), 1e-6)


@pytest.mark.parametrize("scale", [0, -1.0, np.inf, 1e30, "8"])
def test_a_bad_scale_is_refused(any_device, scale):
    with pytest.raises(gk.InputError, match="loss_scale must be"):
        build(any_device, loss_scale=scale)
