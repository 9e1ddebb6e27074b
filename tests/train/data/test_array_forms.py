"""The same numbers, however they are held, train the same."""

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend.analysis.parameter_info import initial_value

from support.train import Twin, close, regression


def tensor(array):
    return pytest.importorskip("torch").tensor(array)


FORMS = {
    "float64": lambda a: a.astype("f8"),
    "big-endian": lambda a: a.astype(">f4"),
    "Fortran order": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, -1)[..., ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "read-only and unaligned": lambda a: np.frombuffer(b"." + a.tobytes(), "f4", offset=1).reshape(a.shape),
    "uint8": lambda a: a.astype("u1"),
    "lists": np.ndarray.tolist,
    "torch, transposed": lambda a: tensor(a.T.copy()).t(),
    "torch, with gradients": lambda a: tensor(a).requires_grad_(),
    "torch, bfloat16": lambda a: tensor(a).bfloat16(),
    "torch, lazily negated": lambda a: (tensor(a) * -1j).conj().imag,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_sessions_loaders_and_learners_take_it(form, any_device, plan_folder):
    random, twin = np.random.default_rng(0), Twin()
    x, labels, weight = (random.integers(4, size=shape).astype("f4") for shape in [(8, 5), (8, 3), (5, 3)])
    batch = {"x": x[:4], "labels": labels[:4]}
    learner = gk.Learner(regression(), gk.Optimizer.sgd(0.01), device=any_device, cache=plan_folder / "forms")
    session = learner.session()

    session.set_parameter("fc.w", form(weight))
    twin.values["fc.w"] = weight.astype("f8")
    close(session.run({"x": form(x[:4])}, "pred")[0], twin.predict(x[:4]))
    session.step({name: form(array) for name, array in batch.items()})
    twin.step(batch)
    # PyTorch's DataLoader gives its batches as lists.
    for pair in (tuple, list):
        learner.step(pair(map(form, batch.values())))
        twin.step(batch)
    learner.fit(gk.DataLoader(form(x), form(labels), batch_size=4), epochs=1)
    twin.epoch({"x": x, "labels": labels}, 4, 0)
    twin.assert_matches(session)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_graph_takes_it_as_an_initial_value(form):
    g, weight = gk.Graph(), np.arange(6, dtype="f4").reshape(2, 3)
    g.parameter("w", [2, 3], init=form(weight))
    np.testing.assert_array_equal(initial_value(g, "w", 0), weight)
