"""Operators with several results: a tuple in Relax, and a value for each item everywhere else."""

import numpy as np
import pytest
from tvm import ir

from gradkiln.backends.templates import TEMPLATES, Row, template_for
from gradkiln.frontend.graph import Graph
from gradkiln.frontend.lowering import lower
from gradkiln.ir import encoding, reference
from gradkiln.ir.ops import OPS, Kind, Op
from gradkiln.ir.ops.axes import mixed
from gradkiln.ir.ops.base import one_sweep
from gradkiln.ir.printer import format_program
from gradkiln.ir.program import Builder, kernel_of
from gradkiln.ir.state import slots
from gradkiln.ir.support.errors import CompileError
from gradkiln.ir.types import TensorType
from gradkiln.ir.verifier import Stage, verify
from gradkiln.passes.pipeline import run_passes
from gradkiln.passes.training.autodiff import autodiff

from support.egraphs import CPU, assert_same_values, context, kernels, module_of, random_slots

ATTRS = {"scale": 0.5, "causal": True, "window": 0}
Q, K, V, ROW = (1, 2, 5, 4), (1, 1, 7, 4), (1, 1, 7, 3), (1, 2, 5, 1)


@pytest.fixture
def ordered(monkeypatch):
    """An operator that no pass knows: a vector in order, where each element was, and the greatest."""

    def infer(x, result=0):
        return [x, TensorType(x.shape, "int32"), TensorType((1,))][result]

    def meaning(x, result=0):
        return [np.sort(x), np.argsort(x), x.max(keepdims=True)][result]

    def gradient(b, g, y, x):
        assert g[1] is None
        last = b.emit("slice", y[1], starts=(x.shape[0] - 1,), steps=(1,), shape=(1,))
        total = b.full(0.0, x.shape)
        for ids, part in ((y[1], g[0]), (last, g[2])):
            total = b.emit("scatter_add", total, ids, part, axis=0) if part else total
        return [total]

    names = "in_order", "places", "greatest"
    op = Op("ordered", Kind.SCATTER, infer, meaning, gradient, axes=mixed, work=one_sweep, results=names)
    spelt = encoding._register("gradkiln.ordered")
    monkeypatch.setitem(OPS, op.name, op)
    monkeypatch.setitem(encoding._RELAX_OPS, op.name, spelt)
    monkeypatch.setitem(encoding._PRIMITIVES, spelt.__chandle__(), op.name)


def test_a_call_is_bound_once_and_gives_a_tuple(ordered):
    module = module_of(lambda b, x: b.emit_all("ordered", x)[::-2], x=(5,))
    call, *items, _ = (binding.value for binding in module["main"].body.blocks[0].bindings)
    assert [str(each.dtype) for each in call.ty.fields] == ["float32", "int32", "float32"]
    assert [item.index for item in items if isinstance(item, ir.TupleGetItem)] == [0, 2]
    assert format_program(verify(module, Stage.LOWERED, "lowering")).splitlines()[2:4] == [
        "  %1: float32[5] = ordered(%0)[0]",
        "  %2: float32[1] = ordered(%0)[2]",
    ]


@pytest.mark.parametrize("read_results", [(0, 1, 2), (1, 2), (0, 2), (1,)])
def test_one_kernel_makes_the_results_that_are_read_and_no_others(ordered, read_results):
    def make(b, x):
        results = b.emit_all("ordered", b.emit("tanh", x))
        return [results[n] * 3 for n in read_results]

    module = module_of(make, x=(7,))
    fused = run_passes(module, context(CPU))
    assert_same_values(module, fused)
    (kernel,) = (each for each in kernels(fused) if each.anchors)
    assert [kernel.nodes[n].name for n in kernel.anchors] == [OPS["ordered"].results[n] for n in read_results]


@pytest.mark.parametrize("weights", [(1, 1), (1, 0), (0, 1)])
def test_a_rule_gets_the_gradient_of_each_result(ordered, weights):
    def make(b, x):
        # The first result is used before the last is made.
        terms = [b.emit("sum", b.emit("ordered", x) * b.emit("ordered", x), axes=(0,))] * weights[0]
        terms += [b.emit("ordered", x, result=2) * 5.0] * weights[1]
        return b.emit("grad", sum(terms[1:], terms[0]), x)

    x = np.array([0.5, 3.0, -2.0, 1.0])
    (got,) = reference.run(autodiff(module_of(make, x=x.shape)), {"x": x}).values()
    np.testing.assert_allclose(got, weights[0] * 2 * x + weights[1] * 5 * (x == 3))


@pytest.mark.parametrize("used", [(0, 1), (1,)])
def test_a_graph_differentiates_attention_through_its_log_sum_exp(used):
    g = Graph()
    operands = [g.parameter(name, shape) for name, shape in zip("qkv", (Q, K, V), strict=True)]
    g.set_outputs([sum(g.sum(g.sin(g._emit("attention", *operands, result=n, **ATTRS))) for n in used)])
    module = autodiff(lower(g, sizes={}, training=True, outputs=[0], loss=0, wrt="qkv"))
    given = random_slots(module)
    got = reference.run(module, given)
    for name in "qkv":
        slot = slots.parameter(name)
        step = 1e-6 * np.random.default_rng(1).standard_normal(given[slot].shape)
        up, down = (reference.run(module, given | {slot: given[slot] + each}) for each in (step, -step))
        change = (up[slots.output(0)] - down[slots.output(0)]) / 2
        np.testing.assert_allclose((got[slots.gradient(name)] * step).sum(), change, 1e-6, 1e-14)


def test_results_of_different_calls_cannot_share_a_kernel():
    b = Builder()
    inputs = [b.slot(name, TensorType(shape)) for name, shape in zip("qkv", (Q, K, V), strict=True)]
    results = [
        b.emit("attention", *inputs, **ATTRS),
        b.emit("attention", *inputs, result=1, **ATTRS | {"window": 2}),
    ]
    with pytest.raises(CompileError, match="several anchors"):
        kernel_of(inputs, results, results).verify()


@pytest.mark.parametrize(
    ("op", "numbers", "key"),
    [
        ("attention", (0,), "fa08ea0d7cb67293"),
        ("attention", (1,), "f157b10f2fe7dac2"),
        ("attention", (0, 1), "05630cb727413d5c"),
        ("attention_dq", (0,), "da1f831b4d6691da"),
        ("attention_dkv", (0, 1), "a42200e95b4ca48b"),
        ("attention_dkv", (1,), "eade110d5d240be7"),
    ],
)
def test_stored_tuning_records_still_name_attentions_kernels(op, numbers, key):
    """The keys are those under which the first release stored its records."""
    b = Builder()
    shapes = (Q, K, V) if op == "attention" else (Q, K, V, (*Q[:3], V[3]), ROW, ROW)
    inputs = [b.slot(str(n), TensorType(shape)) for n, shape in enumerate(shapes)]
    results = [b.emit(op, *inputs, result=n, **ATTRS) for n in numbers]
    assert kernel_of(inputs, results, results).key == key


def test_one_row_of_templates_serves_every_result(ordered, monkeypatch):
    own = Row(object(), object())
    monkeypatch.setitem(TEMPLATES, "ordered", own)
    b = Builder()
    x = b.slot("x", TensorType((5,)))
    for result in b.emit_all("ordered", x):
        assert template_for(kernel_of([x], [result], [result]), CPU) is own.cpu
