"""g.scan, against the same loop unrolled in a Graph. tests/long/loops.py has more builds."""

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend.analysis.losses.stand_in import StandIn
from gradkiln.frontend.analysis.unrolled import hint_about_scan
from gradkiln.frontend.lowering import lower
from gradkiln.ir.state import slots
from gradkiln.ir.state.precision import Precision
from gradkiln.passes.context import PassContext
from gradkiln.passes.pipeline import run_passes

from support.operators import evaluate, run_slots
from support.plans import BRANCHING, SERIAL, execute, plan_of


def unrolled(g):
    def scan(body, carry, xs, reverse=False):
        several, ys = isinstance(xs, tuple), []
        for n in range((xs[0] if several else xs).shape[0])[:: -1 if reverse else 1]:
            carry, y = body(carry, tuple(x[n] for x in xs) if several else xs[n])
            ys.insert(0 if reverse else len(ys), y)
        if ys[0] is None:
            return carry, None
        return carry, tuple(map(g.stack, zip(*ys, strict=True))) if isinstance(ys[0], tuple) else g.stack(ys)

    return scan


def recurrent(g, scan, p, trips):
    w, u, out, bias = p(5, 7), p(7, 7), p(7, 2), p(7)

    def body(h, x):
        h = g.tanh(x @ w + h @ u + bias)
        return h, g.sigmoid(h @ out)

    return scan(body, p(3, 7), p(trips, 3, 5))


def backwards_with_several(g, scan, p, trips):
    """Two carries change places, one counts, one only adds up, and one is never read."""
    w, table, shared = p(3, 3), p(6, 3), p(3)

    def body(carry, x):
        a, b, count, total, _ = carry
        row = g.embedding(g.minimum(count, 5), table)
        new = g.sin(w @ b) * x[0] + g.where(x[1] > 0, row, shared)[:, None]
        return (new, a, count + 1, total + g.sum(new * new), x[1]), (a, x[0], shared, new)

    start = p(3, 2), p(3, 2), g.scalar(0, "int32"), p(), p(3)
    (a, b, _, total, last), ys = scan(body, start, (p(trips, 3, 2), p(trips, 3)), True)
    return a, b, total, last, *ys


def nested(g, scan, p, trips):
    w = p(3, 3)

    def outer(h, rows):
        def inner(c, x):
            c = g.tanh(c @ w + x * h)
            return c, g.softmax(c, -1)

        last, every = scan(inner, h * 0.5, rows, True)
        return last + g.mean(every, 0), every

    return scan(outer, p(2, 3), p(trips, 2, 2, 3))


def stacked_layers(g, scan, p, trips):
    """The weights are the sequence. Its rows need no padding on any device."""

    def layer(x, w):
        return x + g.layer_norm(g.gelu(x @ w)) * g.constant(np.linspace(0, 1, 8, dtype="float32")), None

    first = scan(layer, p(8, 8), weights := p(trips, 8, 8))[0]
    return [scan(layer, g.stop_gradient(first) + first, weights)[0]]


def no_carry(g, scan, p, trips):
    w = p(4, 3)
    return [scan(lambda _, x: (None, g.max(g.concat([w @ x, w[:, :2]], 1), 1)), None, p(trips, 3, 2))[1]]


def penalised(g, scan, p, trips):
    w, xs = p(3, 3), p(trips, 2, 3)
    h, ys = scan(lambda h, x: (g.tanh(h @ w + x), h * h), p(2, 3), xs)
    return g.grad(g.sum(h) + g.sum(ys), [xs, w])


CASES = recurrent, backwards_with_several, nested, stacked_layers, no_carry, penalised


def graph_of(cases, trips, loop=True):
    g, rng, results = gk.Graph(), np.random.default_rng(0), []

    def p(*shape):
        return g.parameter(
            f"p{len(g.parameters)}", shape, init=np.array(rng.normal(0, 0.6, shape), "float32")
        )

    for number, case in enumerate(cases):
        with g.scope(f"case{number}"):
            results += case(g, g.scan if loop else unrolled(g), p, trips)
    weighted = (x * np.array(rng.normal(size=x.shape), "float32") for x in results)
    g.set_outputs([sum(map(g.sum, weighted)), *results])
    return g


def expected_of(cases, trips):
    g = graph_of(cases, trips, loop=False)
    return run_slots(g, wrt=list(g.parameters))


def assert_agree(got, expected, tolerance):
    for slot in expected.keys() - {slots.FAULT}:
        scale = max(np.abs(expected[slot]).max(), 1)
        np.testing.assert_allclose(got[slot], expected[slot], rtol=0, atol=tolerance * scale, err_msg=slot)


def run_on(device, g, **options):
    session = gk.build_session(g, device=device, **options)
    session.backward()
    got = {slots.output(n): session.read_output(n) for n in range(len(g.outputs))}
    return got | {slots.gradient(name): session.read_param_grad(name) for name in g.parameters}


@pytest.mark.parametrize("trips", [1, 4])
@pytest.mark.parametrize("case", CASES)
def test_a_scan_means_its_unrolled_loop(case, trips):
    g = graph_of([case], trips)
    assert_agree(run_slots(g, wrt=list(g.parameters)), expected_of([case], trips), 1e-12)


@pytest.mark.parametrize(
    ("spec", "cases", "trips", "recompute"),
    [(SERIAL, [stacked_layers], 1, 1), (BRANCHING, [backwards_with_several, nested], 4, None)],
    ids=["serial and recomputed", "branching"],
)
def test_any_order_that_the_plan_allows_is_right(spec, cases, trips, recompute):
    g = graph_of(cases, trips)
    outputs, wrt = range(len(g.outputs)), list(g.parameters)
    module = lower(g, sizes={}, training=True, outputs=outputs, loss=0, wrt=wrt, recompute=recompute)
    plan, launches = plan_of(run_passes(module, PassContext(spec, recompute=bool(recompute))), spec)
    assert not any(buffer.offset % spec.alignment for buffer in plan.buffers)
    given = {slots.parameter(name): x for name, x in g._initial.items()}
    got = execute(plan, launches, given, np.random.default_rng(0))
    assert_agree(got, expected_of(cases, trips), 1e-5)


def test_devices_agree(device):
    assert_agree(run_on(device, graph_of([recurrent], 3)), expected_of([recurrent], 3), 1e-5)


def test_a_card_agrees_on_every_case(need):
    assert_agree(run_on(need("cuda"), graph_of(CASES, 3)), expected_of(CASES, 3), 1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_only_what_needs_the_carry_is_repeated(precision):
    def launches(trips):
        g = graph_of([recurrent], trips)
        module = lower(g, sizes={}, training=True, outputs=[0], loss=0, wrt=list(g.parameters))
        plan, distinct = plan_of(
            run_passes(module, PassContext(SERIAL, precision=Precision(precision))),
            SERIAL,
            disabled=("join",),
        )
        return [distinct[each.kernel][0] for each in plan.dispatches]

    short, long = launches(20), launches(220)
    assert len(set(short)) == len(set(long))
    assert {x for x in set(short) if short.count(x) >= 20} == {x for x in set(long) if long.count(x) >= 220}
    # Of the nine products, one repeats in each direction.
    assert sum(x.name == "matmul" for x in long) - sum(x.name == "matmul" for x in short) == 2 * 200
    assert len(long) - len(short) <= 3 * 200


def test_each_trip_draws_afresh_and_its_gradient_draws_the_same():
    g = gk.Graph()
    x = g.parameter("x", [3, 4, 64], init=1.0)
    kept = g.scan(lambda _, rows: g.scan(lambda _, row: (None, g.dropout(row, 0.5)), None, rows), None, x)[1]
    g.set_outputs([g.sum(kept), kept])
    first, second = (run_slots(g, wrt=["x"], state={slots.DRAWS: n}) for n in range(2))
    masks = np.concatenate([first[slots.output(1)], second[slots.output(1)]]).reshape(-1, 64)
    assert len(np.unique(masks, axis=0)) == 24 and abs(masks.mean() - 1) < 0.1
    np.testing.assert_array_equal(first[slots.gradient("x")], first[slots.output(1)])


def summing(shape):
    g = gk.Graph()
    x = g.input("x", shape)
    start = g.broadcast_to(0.0, [x.shape[0], 3])
    last, every = g.scan(lambda s, row: (0.5 * s + row, s), start, g.transpose(x, [1, 0, 2]))
    g.set_outputs([last, g.transpose(every, [1, 0, 2])])
    return g


def halved_sums(x):
    return np.einsum("btc,t->bc", x, 0.5 ** np.arange(x.shape[1])[::-1])


def test_a_named_length_is_served_by_bounds(any_device):
    g = summing([2, "seq", 3])
    g.set_outputs([g.sum(g.outputs[0] * g.parameter("w", [], init=1.0)), g.outputs[0]])
    session, report = gk.build_session_with_report(g, device=any_device)
    for length in 5, 1:
        x = np.random.default_rng(0).normal(size=(2, length, 3)).astype("float32")
        np.testing.assert_allclose(session.run({"x": x})[1], halved_sums(x), atol=1e-6)
    assert not report.exact_sizes


def test_an_export_serves_any_batch(any_device, tmp_path):
    gk.export(
        gk.build_inference_session(summing(["batch", 5, 3]), device=any_device),
        tmp_path / "m.gkm",
        sizes={"batch": [2]},
    )
    x = np.random.default_rng(0).normal(size=(5, 5, 3)).astype("float32")
    np.testing.assert_allclose(
        gk.load(tmp_path / "m.gkm", device=any_device).run({"x": x})[0], halved_sums(x), atol=1e-6
    )


def test_an_id_out_of_range_on_any_trip_is_reported():
    g = gk.Graph()
    table = g.parameter("table", [4, 2], init=1.0)
    g.set_outputs(
        [g.scan(lambda _, id: (None, g.embedding(id, table)), None, g.input("ids", [3], "int32"))[1]]
    )
    assert [bool(run_slots(g, {"ids": ids})[slots.FAULT]) for ids in ([0, 3, 1], [0, 4, 1])] == [False, True]


def test_padding_is_judged_by_the_loops_own_loss():
    graphs = [graph_of(CASES[:3], 3, loop) for loop in (True, False)]
    losses = [StandIn(g, g.outputs[0], True, lambda _: None).loss_of({}, {}, 0.5) for g in graphs]
    assert losses[0] == pytest.approx(losses[1], rel=1e-12)


def test_only_a_long_python_loop_gets_a_hint():
    assert "g.scan compiles" in hint_about_scan(graph_of([recurrent], 64, loop=False))
    assert not hint_about_scan(graph_of([recurrent], 64))
    assert not hint_about_scan(graph_of([recurrent], 20, loop=False))


def test_containers_keep_their_form():
    g = gk.Graph()

    def body(carry, x):
        return {"n": carry["n"] + 1, "sum": carry["sum"] + x["a"][0]}, [carry["sum"], None]

    carry, ys = g.scan(body, {"sum": 0.0, "n": 10.0}, {"a": (np.float32([1, 2, 3]),)})
    assert list(carry) == ["sum", "n"] and ys[1] is None
    assert [x.tolist() for x in evaluate(g, [carry["sum"], carry["n"], ys[0]])] == [6, 13, [0, 1, 3]]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (
            lambda g, x: g.scan(lambda c, r: (r, None), 0.0, x),
            r"is given float32\[\] and returns float32\[3\]",
        ),
        (lambda g, x: g.scan(lambda c, r: (c > 0, None), 0.0, x), r"returns bool\[\]"),
        (lambda g, x: g.scan(lambda c, r: ((c, c), None), 0.0, x), "keeps its shapes and dtypes"),
        (lambda g, x: g.scan(lambda c, r: (c, None), 0.0, (x, x[1:])), "sequences of equal length"),
        (lambda g, x: g.scan(lambda c, r: (c, None), 0.0, g.sum(x)), "an axis to run over"),
        (lambda g, x: g.scan(lambda c, r: (c, None), 0.0, None), "needs a sequence"),
        (lambda g, x: g.scan(lambda c, r: c, 0.0, x), "the next carry and a y"),
        (lambda g, x: g.scan(lambda c, r: (c, "y"), 0.0, x), "to return tensors"),
        (lambda g, x: g.scan(3, 0.0, x), "a function"),
        (lambda g, x: g.scan(lambda c, r: (c, g.grad(g.sum(r), r)), 0.0, x), "cannot hold g.grad"),
    ],
)
def test_misuse_is_refused_with_the_users_line(misuse, message):
    g = gk.Graph()
    with pytest.raises(gk.GradkilnError, match=f"{message}(.|\n)*at .*test_scan.py"):
        misuse(g, g.input("x", [4, 3]))


def test_a_tensor_cannot_leave_the_body_unless_it_is_returned():
    g, inner = gk.Graph(), []
    g.scan(lambda c, x: (c, inner.append(x + c)), 0.0, np.ones(3, "float32"))
    with pytest.raises(gk.GraphError, match="used outside it"):
        evaluate(g, inner)
