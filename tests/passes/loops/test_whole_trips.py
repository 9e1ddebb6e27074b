"""Trips that are one kernel on tensor cores, against PyTorch and the reference."""

import dataclasses

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends import settings_space
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.backends.devices import open_device
from gradkiln.frontend.initializers import normal
from gradkiln.frontend.lowering import lower
from gradkiln.ir.state.precision import Precision
from gradkiln.passes.context import PassContext
from gradkiln.passes.pipeline import run_passes

from support.kernels import Case, Half, check_forced, part
from support.plans import plan_of

torch = pytest.importorskip("torch")

SPEC = spec_for("sm_90")


def gates(b, h, weight, given, c):
    sums = b.emit("matmul", h, b.emit("transpose", weight, axes=(1, 0))) * 0.1 + given
    first, second, third = (b.crop(sums, c.shape, (0, n * c.shape[1])) for n in range(3))
    new = b.emit("sigmoid", first) * b.emit("tanh", c) + second
    return new, b.emit("concat", new * third, c, axis=1), b.emit("exp", c)


@pytest.mark.parametrize(("rows", "width", "depth"), [(37, 19, 264), (1, 8, 8)])
def test_any_tile_matches_the_reference(need_or_emulate, rows, width, depth):
    device = need_or_emulate("cuda")
    if not (spec := open_device(device).spec).tensor_cores:
        pytest.skip("the card has no tensor cores that gradkiln uses")
    halves = Half("bfloat16", (rows, depth)), Half("bfloat16", (3 * width, depth))
    whole, pairs = part(gates, *halves, (rows, 3 * width), (rows, width)), []
    for n, settled in enumerate([(), (1, 2), (1, 3)][: 1 if rows == 1 else 3]):
        kernel = dataclasses.replace(whole.kernel, settled=settled)
        offered = list(settings_space(kernel, spec).values())
        pairs.append((Case(f"settled {settled}", [whole._replace(kernel=kernel)]), offered[2 * n]))
    check_forced(device, pairs)


def recurrent(layer, batch, length, width, bidirectional=False):
    g = gk.Graph()
    x = g.parameter("x", [batch, length, 8], init=normal(1.0))
    shape, count = [1 + bidirectional, batch, width], 2 if layer is gk.nn.Lstm else 1
    starts = [g.parameter(f"start{n}", shape, init=normal(1.0)) for n in range(count)]
    every, last = layer(g, "rnn", 8, width, bidirectional=bidirectional)(
        x, starts if starts[1:] else starts[0]
    )
    g.set_outputs([sum(g.sum(g.sin(y)) for y in (every, *(last if starts[1:] else [last])))])
    return g


@pytest.mark.parametrize(("ours", "theirs"), [(gk.nn.Lstm, torch.nn.LSTM), (gk.nn.Gru, torch.nn.GRU)])
def test_gradients_are_pytorchs(need_or_emulate, ours, theirs):
    both = ours is gk.nn.Gru
    g = recurrent(ours, 5, 4, 24, both)
    session, report = gk.build_session_with_report(g, device=need_or_emulate("cuda"), precision="bf16")
    session.backward()
    given = {name: torch.tensor(session.read_param(name)).double().requires_grad_() for name in g.parameters}
    starts = tuple(x for name, x in given.items() if name.startswith("start"))
    weights = {name.removeprefix("rnn."): x for name, x in given.items() if name.startswith("rnn.")}
    layer = theirs(8, 24, batch_first=True, bidirectional=both)
    every, last = torch.func.functional_call(
        layer, weights, (given["x"], starts if starts[1:] else starts[0])
    )
    sum(y.sin().sum() for y in (every, *(last if starts[1:] else [last]))).backward()
    for name, x in given.items():
        assert np.linalg.norm(session.read_param_grad(name) - x.grad.numpy()) < 0.01 * x.grad.norm(), name
    assert report.fusions["whole trip"] == 2 or not open_device("cuda").spec.tensor_cores


@pytest.mark.parametrize("layer", [gk.nn.Lstm, gk.nn.Gru])
def test_a_trip_is_one_launch_that_reads_early_only_what_is_settled(layer):
    g = recurrent(layer, 16, 9, 64)
    module = lower(g, sizes={}, training=True, outputs=[0], loss=0, wrt=list(g.parameters))
    plan, launches = plan_of(run_passes(module, PassContext(SPEC, precision=Precision("bf16"))), SPEC)
    trips = [n for n, each in enumerate(plan.dispatches) if launches[each.kernel][0].settled is not None]
    early = [n for n in trips if launches[plan.dispatches[n].kernel][0].settled]
    assert (len(trips), len(early)) == (18, 16) and len(plan.dispatches) < 18 + 25
    for n in early:
        dispatch, awaited = plan.dispatches[n], plan.dependencies()[n]
        assert awaited == [n - 1]
        written = [plan.buffers[x] for x in plan.dispatches[n - 1].writes]
        for read in (plan.buffers[dispatch.operands[x]] for x in launches[dispatch.kernel][0].settled):
            assert read.slot or all(
                x.offset + x.type.nbytes <= read.offset or read.offset + read.type.nbytes <= x.offset
                for x in written
            )


@pytest.mark.parametrize("bounded", [["seq"], ["batch", "seq"]])
def test_a_trip_stays_one_launch_under_bounds(bounded):
    g = gk.Graph()
    every, _ = gk.nn.Lstm(g, "rnn", 8, 32, bidirectional=True)(g.input("x", ["batch", "seq", 8]))
    g.set_outputs([g.mean(every * every)])
    sizes, context = {"batch": 16, "seq": 8}, PassContext(SPEC, precision=Precision("bf16"))
    module = lower(
        g, sizes=sizes, training=True, outputs=[0], loss=0, wrt=list(g.parameters), bounded=bounded
    )
    plan, launches = plan_of(run_passes(module, context), SPEC)
    assert sum(launches[each.kernel][0].settled is not None for each in plan.dispatches) == 4 * 8
