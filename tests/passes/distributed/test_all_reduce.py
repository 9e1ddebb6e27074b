"""The plans of several ranks, planned for each kind of device. tests/train/distributed runs them."""

import dataclasses

import pytest

import gradkiln as gk
from gradkiln.backends import compile_launches
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.backends.runtime import bind
from gradkiln.ir.types import TensorType
from gradkiln.passes.distributed import buckets
from gradkiln.passes.pipeline import run_passes
from gradkiln.passes.plan.planning import make_plan
from gradkiln.train.build.compiler import STEP
from gradkiln.train.build.sessions import build_engine

from programs.rank_runs import model

CLIPPED = gk.Optimizer.adam(0.1).with_grad_clip(1.0)


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1024)


@pytest.fixture
def cpu(need):
    need("cpu")


def planned(batch, sharded, spec=None, disabled=(), compile=lambda launches: ((), ()), loss="mean"):
    engine = build_engine(model(loss=loss), {"device": "cpu", "optimizer": CLIPPED}, True)
    schema = dataclasses.replace(engine.state.schema, ranks=3, sharded=sharded)
    types = {"x": TensorType((batch, 5)), "labels": TensorType((batch,), "int32")}
    entry = engine.entry(STEP, engine.all_outputs, types)
    _, context = engine.compiler.describe(entry, schema)
    context.spec, context.disabled = spec or context.spec, disabled
    return make_plan(run_passes(engine.compiler.lower(entry, schema), context), context, compile), engine


def exchanges(plan):
    """All that another rank must match: each one's operator, its bucket's size and what it sends."""
    found = []
    for dispatch in filter(lambda each: each.collective, plan.dispatches):
        sent = [plan.buffers[n] for n in dispatch.operands[: len(dispatch.operands) // 2]]
        (arena,) = {buffer.arena for buffer in sent}
        found.append((dispatch.collective, plan.arenas[arena], [(x.offset, x.type.size) for x in sent]))
    return found


@pytest.mark.parametrize(
    ("sharded", "order"),
    [
        (False, ["all_reduce"] * 2),
        (True, ["all_reduce", *["reduce_scatter"] * 3, "all_reduce", *["all_gather"] * 3]),
    ],
)
@pytest.mark.usefixtures("cpu")
def test_exchanges_are_the_same_whatever_the_batch_the_device_and_the_passes(sharded, order):
    first = exchanges(planned(4, sharded)[0])
    assert [name for name, *_ in first] == order
    assert exchanges(planned(1, sharded, spec_for("sm_90"), ("rewrite", "fuse", "join"))[0]) == first


@pytest.mark.usefixtures("cpu")
def test_a_bucket_waits_only_for_its_own_gradients_and_cuda_compiles_the_rest():
    pytest.importorskip("cuda.bindings")
    spec = spec_for("sm_90")
    plan, _ = planned(4, False, spec, ("join",), lambda launches: compile_launches(launches, spec))
    first, second = (n for n, dispatch in enumerate(plan.dispatches) if dispatch.collective)
    after = plan.dependencies()
    assert first not in after[second] and set(after[second]).isdisjoint(after[first])
    assert {dispatch.kernel for dispatch in plan.dispatches if not dispatch.collective} == set(
        range(len(plan.kernels))
    )


@pytest.mark.usefixtures("cpu")
def test_no_kernel_reads_what_is_sent_though_the_batch_size_is_sent_and_also_weights_the_gradients():
    plan, _ = planned(4, False, disabled=("rewrite", "fuse", "join"), loss="terms")
    sent = {n for each in plan.dispatches if each.collective for n in each.operands if n not in each.writes}
    read = {
        n for each in plan.dispatches if not each.collective for n in each.operands if n not in each.writes
    }
    assert sent and sent.isdisjoint(read)


@pytest.mark.usefixtures("cpu")
def test_such_a_plan_is_refused_in_one_process():
    plan, engine = planned(4, False, disabled=("rewrite", "fuse"))
    only_exchanges = dataclasses.replace(
        plan, dispatches=tuple(each for each in plan.dispatches if each.collective)
    )
    with pytest.raises(gk.DeviceError, match="for several ranks"):
        bind(engine.device, only_exchanges, dict.fromkeys(buffer.slot for buffer in plan.buffers))


@pytest.mark.usefixtures("cpu")
def test_a_loops_gradients_are_exchanged_after_its_last_trip():
    g = gk.Graph()
    w = g.parameter("w", [3, 3], init=0.1)
    x = g.transpose(g.input("x", [2, 5, 3]), [1, 0, 2])
    _, every = g.scan(lambda h, row: (g.tanh(h @ w + row),) * 2, x[0], x)
    g.set_outputs([g.mean(every)])
    engine = build_engine(g, {"device": "cpu", "optimizer": CLIPPED}, True)
    schema = dataclasses.replace(engine.state.schema, ranks=3)
    entry = engine.entry(STEP, engine.all_outputs, {"x": TensorType((2, 5, 3))})
    _, context = engine.compiler.describe(entry, schema)
    plan = make_plan(run_passes(engine.compiler.lower(entry, schema), context), context, lambda _: ((), ()))
    products = [n for n, dispatch in enumerate(plan.dispatches) if "matmul" in dispatch.label]
    last_exchange = max(n for n, dispatch in enumerate(plan.dispatches) if dispatch.collective)
    # Besides the trips, one makes the states again and one makes the gradient of the weight.
    assert len(products) == 2 * 5 + 2 and products[-1] < last_exchange
