import gc
import logging
import weakref

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.train.session import engine_of

from support.train import BATCH, IN, OUT, Twin, close, regression, samples, start_values


def test_step_backward_and_run_match_numpy(build, device):
    session, twin, batch = build(regression(), device), Twin(), samples()
    session.backward(batch)
    for name, gradient in twin.gradients(batch)[1].items():
        close(session.read_param_grad(name), gradient)
    twin.assert_matches(session)
    for _ in range(70):
        session.step()
        loss = twin.step(batch)
    close(session.read_loss(), loss)
    twin.assert_matches(session)
    close(session.run({"x": batch["x"]}, outputs=["pred"])[0], twin.predict(batch["x"]))


def test_repeated_steps_are_gathered_and_flushed_before_anything_else(build, gpu_like, submissions):
    session, twin, batch = build(regression(), gpu_like), Twin(), samples()
    dispatches = len(session.plan().dispatches)
    session.step(batch)
    assert submissions == [dispatches]
    for _ in range(99):
        session.step()
    session.set_learning_rate(0.1)
    assert sum(submissions) == 100 * dispatches and len(submissions) < 10
    for _ in range(3):
        session.step()
    for lr in [0.01] * 100 + [0.1] * 3:
        twin.step(batch, lr)
    twin.assert_matches(session)


def test_a_sharing_session_sees_gathered_steps(build, gpu_like):
    session, twin, batch = build(regression(), gpu_like), Twin(), samples()
    other = build(regression(init=False), gpu_like, share=session)
    session.step(batch)
    other.step(batch)
    for each in (session, session, session, other, other, session, session):
        each.step()
    del each, session
    for _ in range(9):
        twin.step(batch)
    twin.assert_matches(other)


def test_run_leaves_training_alone(build, any_device):
    session, twin, batch, other = build(regression(), any_device), Twin(), samples(), samples(seed=9)
    session.step(batch)
    first = twin.step(batch)
    pred, loss, again = session.run(other, outputs=["pred", 0, -1])
    close(loss, twin.gradients(other)[0])
    np.testing.assert_array_equal(pred, again)
    close(session.read_loss(), first)
    with pytest.raises(gk.InputError, match="no value for the input 'labels'"):
        session.run({"x": other["x"]})
    session.step()
    close(session.read_loss(), twin.step(batch))
    session.set_input("labels", other["labels"])
    close(session.run({"x": other["x"]})[0], twin.gradients(other)[0])


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        np.ravel,
        np.asfortranarray,
        OnlyDlpack,
        lambda a: a.astype(">f8"),
        lambda a: a.astype("f2"),
        lambda a: a.astype("u1"),
        lambda a: np.repeat(a[::-1], 2, axis=1)[::-1, ::2],
    ],
)
def test_arrays_come_in_any_form(build, any_device, form):
    session, value = build(regression(), any_device), np.arange(IN * OUT, dtype="f4").reshape(IN, OUT)
    session.set_parameter("fc.w", form(value))
    np.testing.assert_array_equal(session.read_param("fc.w"), value)


def test_torch_tensors_come_in(build, any_device):
    torch = pytest.importorskip("torch")
    session, value = build(regression(), any_device), torch.arange(15.0).reshape(OUT, IN)
    for tensor in (value.T, value.T.bfloat16(), torch.nn.Parameter(value.T)):
        session.set_parameter("fc.w", tensor)
        np.testing.assert_array_equal(session.read_param("fc.w"), value.numpy().T)


BAD_CALLS = [
    (lambda s: s.set_input("y", 0), "unknown input 'y'.*'x', 'labels'"),
    (lambda s: s.set_parameter("fc.v", 0), "did you mean 'fc.w'.*'fc.w', 'out.b'"),
    (lambda s: s.read_param("w"), "unknown parameter"),
    (lambda s: s.set_parameter("fc.w", np.zeros((OUT, IN))), r"needs shape \[5, 3\].*got \[3, 5\]"),
    (lambda s: s.set_input("x", np.zeros(7)), r"got \[7\]"),
    (lambda s: s.set_input("x", [[1], [2, 3]]), "cannot be read as an array"),
    (lambda s: s.set_input("x", "text"), "real numbers"),
    (lambda s: s.set_input("x", np.zeros((BATCH, IN), complex)), "real numbers"),
    (lambda s: s.step({"x": np.ones((BATCH, IN)), "labels": None}), "real numbers"),
    (lambda s: s.step(np.zeros(3)), "name: array"),
    (lambda s: s.run(samples(), outputs=[2]), "no output 2"),
    (lambda s: s.read_output("logits"), "'loss', 'pred'"),
    (lambda s: s.read_param_grad("fc.w"), "call backward"),
    (lambda s: s.set_learning_rate(float("nan")), "learning_rate"),
    (lambda s: s.set_learning_rate(-1), "learning_rate"),
    (lambda s: s.set_optimizer("adam"), "Optimizer.adam"),
    (lambda s: s.set_lr_multiplier("head", 2), "no trained parameter starts with 'head'"),
    (lambda s: s.use_ema().__enter__(), "ema_decay="),
]


def test_each_bad_call_has_its_own_error_and_changes_nothing(build, any_device):
    session, twin, batch = build(regression(), any_device), Twin(), samples()
    session.step(batch)
    twin.step(batch)
    for call, message in BAD_CALLS:
        with pytest.raises(gk.InputError, match=message):
            call(session)
        session.step()
        close(session.read_loss(), twin.step(batch))


def test_unset_parameters_and_inputs_are_named(build, any_device):
    session, batch = build(regression(init=False), any_device), samples()
    with pytest.raises(gk.InputError, match="before the first step"):
        session.read_loss()
    with pytest.raises(gk.InputError, match="input 'labels'"):
        session.step({"x": batch["x"]})
    session.set_parameter("fc.w", start_values()["fc.w"])
    for call in (
        lambda: session.step(batch),
        lambda: session.run(batch),
        lambda: session.read_param("out.b"),
    ):
        with pytest.raises(gk.InputError, match=r"parameter 'out\.b'"):
            call()
    session.set_parameter("out.b", start_values()["out.b"])
    session.step(batch)
    close(session.read_loss(), Twin().step(batch))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"precision": "fp64"}, gk.InputError, "unknown precision"),
        ({"loss": "pred"}, gk.GraphError, r"one float32 number.*\[4, 3\]"),
        ({"loss": "nope"}, gk.InputError, "unknown output"),
        ({"params": ["fc.*", "head.*"]}, gk.InputError, "'head.*' matches no"),
        ({"params": []}, gk.GraphError, "no parameter to train"),
        ({"ema_decay": 1.0}, gk.InputError, "ema_decay"),
        ({"seed": 1.5}, gk.InputError, "seed"),
        ({"share": "other"}, gk.InputError, "takes a Session"),
        ({"optimiser": None}, gk.InputError, "did you mean 'optimizer'"),
        ({"device": "tpu"}, gk.DeviceError, "unknown device"),
        ({"device": "cuda:99"}, gk.DeviceError, "cuda:99"),
    ],
)
def test_bad_build_options(keywords, error, message):
    with pytest.raises(error, match=message):
        gk.build_session(regression(), **keywords)


def test_report_and_memory_summary(any_device, caplog):
    session, report = gk.build_session_with_report(regression(), device=any_device)
    assert report.kernels_before > report.kernels_after >= report.dispatches == len(session.plan().dispatches)
    assert report.fusions and report.egraph_nodes["fuse"] > 0 and report.seconds["codegen"] > 0
    assert f"{report.dispatches} dispatches" in str(report)
    summary = session.memory_summary()
    assert (summary.parameters, summary.gradients) == (4 * (IN + 1) * OUT, 0)
    assert (summary.inputs, summary.outputs) == (4 * BATCH * (IN + OUT), 4 * (1 + BATCH * OUT))
    assert "total" in str(summary) and not session.from_cache
    with caplog.at_level(logging.INFO, "gradkiln"):
        gk.build_session(regression(), device=any_device)
    assert "rules fired" in caplog.text


def test_inference_session_shares_and_has_no_optimizer(build, any_device):
    trained, twin, batch = build(regression(), any_device), Twin(), samples()
    trained.step(batch)
    twin.step(batch)
    session = gk.build_inference_session(regression(), share=trained)
    trained.close()
    session.step(batch)
    close(session.read_output("pred"), twin.predict(batch["x"]))
    twin.assert_matches(session)
    assert session.memory_summary().optimizer == 0
    for call in (session.backward, lambda: session.set_learning_rate(1), lambda: gk.Trainer(session)):
        with pytest.raises(gk.InputError, match="built for inference"):
            call()


def test_closing_or_dropping_a_session_frees_its_memory(build, gpu_like):
    gc.disable()
    try:
        for finish in (gk.Session.close, lambda _: None):
            session = build(regression(), gpu_like)
            memory = weakref.ref(engine_of(session).state.parameters["fc.w"].memory)
            session.step(samples())
            session.step()
            finish(session)
            del session
            assert memory() is None
    finally:
        gc.enable()
    with build(regression(), gpu_like) as session:
        session.step(samples())
    with pytest.raises(gk.InputError, match="closed"):
        session.step()


def test_named_sizes_share_parameters_and_warn_when_they_keep_changing(
    build, any_device, caplog, monkeypatch
):
    monkeypatch.setattr("gradkiln.train.engine.engine._SIZES_BEFORE_WARNING", 3)
    monkeypatch.setattr("gradkiln.train.engine.engine._MOST_BOUND", 2)
    session, twin = build(regression("batch"), any_device), Twin()
    with pytest.raises(gk.InputError, match="named sizes"):
        session.plan()
    for count in (4, 1, 4, 3, 1):
        batch = samples(count)
        session.step({"x": batch["x"].ravel(), "labels": batch["labels"]})
        close(session.read_loss(), twin.step(batch))
        assert session.read_output(1).shape == (count, OUT)
    assert caplog.text.count("keep changing") == 1
    session.set_input("x", samples(3)["x"])
    with pytest.raises(gk.InputError, match="batch=3"):
        session.step()
    session.set_input("labels", samples(3)["labels"])
    session.step()
    twin.step(samples(3))
    twin.assert_matches(session)


def lookup():
    g = gk.Graph()
    table = g.parameter("table", [6, 2], init=np.arange(12.0).reshape(6, 2))
    ids, shift = g.input("ids", [3], dtype="int32"), g.input("shift", [], dtype="int32")
    g.set_outputs([g.sum_all(g.embedding(ids, table) + g.embedding(ids + shift, table))])
    return g


def test_ids_are_range_checked_on_the_host_and_on_the_device(build, device):
    session = build(lookup(), device, optimizer=gk.Optimizer.sgd(0))
    for ids, message in [
        ([0, 6, 1], "6"),
        ([0, 2**32, 1], "does not fit in int32"),
        ([0.0, 1, 2], "integers"),
    ]:
        with pytest.raises(gk.InputError, match=message):
            session.set_input("ids", ids)
    for finish in (session.wait, session.read_loss):
        session.step({"ids": np.array([0, 5, 1], "int64"), "shift": 1})
        session.step({"ids": [0, 5, 1], "shift": 0})
        with pytest.raises(gk.InputError, match=r"computed .* out of range(.|\n)*ids \+ shift"):
            finish()
        assert session.read_loss() == 2 * (1 + 21 + 5)


def test_ids_are_checked_against_a_size_that_another_input_gives(any_device):
    g = gk.Graph()
    g.set_outputs([g.embedding(g.input("ids", [2], dtype="int32"), g.input("table", ["rows", 2]))])
    session = gk.build_inference_session(g, device=any_device)
    session.set_input("ids", [0, 3])
    session.step({"table": np.ones((4, 2))})
    with pytest.raises(gk.InputError, match="'ids'"):
        session.step({"table": np.ones((3, 2))})
    session.set_input("ids", [0, 4])
    for call in (session.step, lambda: session.run({"table": np.ones((4, 2))})):
        with pytest.raises(gk.InputError, match="'ids'"):
            call()
