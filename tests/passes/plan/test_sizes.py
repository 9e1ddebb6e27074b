import dataclasses

import pytest

import gradkiln as gk
from gradkiln.frontend.lowering import lower
from gradkiln.passes.context import PassContext
from gradkiln.passes.pipeline import run_passes
from gradkiln.passes.plan.planning import draft_plan

from support.plans import SERIAL

SIDE = 50_000


def graph_of(build, side=SIDE):
    g = gk.Graph()
    g.set_outputs([build(g, g.parameter("p", [SIDE], init=1.0) * g.input("x", [side, 1]))])
    return g


def planned(build, spec=SERIAL, side=SIDE, rows=SIDE):
    module = lower(graph_of(build, side), sizes={"rows": rows}, training=True, outputs=[0], loss=0, wrt=["p"])
    context = PassContext(spec)
    return draft_plan(run_passes(module, context), context)


def dropped(g, x):
    return g.sum(g.dropout(x, 0.5))


def picked(g, x):
    return g.sum(g.gather(x, g.input("ids", [SIDE, 9], dtype="int32"), 1))


@pytest.mark.parametrize("side", [SIDE, "rows"])
@pytest.mark.parametrize(
    ("build", "why"),
    [
        (lambda g, x: g.sum(g.reshape(x, [-1])), "2,147,483,647 elements along one axis"),
        (lambda g, x: g.sum(x) + g.cast(g.argmax(x), "float32"), "cannot count"),
        (lambda g, x: g.sum(x) / g.cast(g.sum(x > 0), "float32"), "cannot count"),
    ],
)
def test_what_int32_cannot_count_is_refused_with_its_line(build, why, side):
    with pytest.raises(gk.ShapeError, match=rf"(?s){why}.*test_sizes.py"):
        planned(build, side=side)


def test_a_gradient_that_scatters_to_too_many_places_is_refused():
    with pytest.raises(gk.ShapeError, match=r"(?s)needs ids for 2,500,000,000 places.*g.gather"):
        planned(picked)


def test_dropout_is_refused_only_where_its_draws_would_repeat():
    assert planned(dropped, side=2**32 // SIDE)
    with pytest.raises(gk.ShapeError, match=r"(?s)at most 4,294,967,296 random numbers.*g.dropout"):
        planned(dropped, side=2**32 // SIDE + 1)


def test_a_device_without_long_offsets_refuses_what_it_would_not_even_store():
    with pytest.raises(
        gk.DeviceError, match=r"(?s)\[50000, 50000\] is past the 2,147,483,647.*test_sizes.py"
    ):
        planned(lambda g, x: g.sum(g.tanh(x)), dataclasses.replace(SERIAL, backend="vulkan"))


def test_a_module_cannot_hold_such_a_tensor(tmp_path):
    session = gk.build_inference_session(graph_of(lambda g, x: x, "rows"), device="cpu")
    with session, pytest.raises(gk.ShapeError, match=r"at most 2,147,483,647 elements.*\[50000, 50000\]"):
        gk.export(session, tmp_path / "large.gkm", sizes={"rows": SIDE})
    assert not list(tmp_path.iterdir())
