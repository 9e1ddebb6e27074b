import re

import numpy as np
import pytest

from gradkiln.frontend import nn
from gradkiln.frontend.graph import Graph
from gradkiln.ir import reference
from gradkiln.ir.program import read
from gradkiln.ir.state import slots
from gradkiln.ir.types import Constant, Origin, TensorType
from gradkiln.ir.verifier import Stage, verify
from gradkiln.passes.rewrite import RULES, rewrite

from support.egraphs import (
    CPU,
    GPU,
    assert_same_values,
    context,
    edited_rules,
    module_of,
    operators,
    random_module,
    training_module,
)

SHAPES = {
    "x": (3, 5),
    "y": (3, 5),
    "z": (3, 5),
    "row": (5,),
    "one": (1, 1),
    "u": (5, 2),
    "v": (5, 4),
    "w": (5, 3),
}
INPUTS = {**SHAPES, "cube": (2, 3, 4), "n": TensorType((5,), "int32")}


class Words:
    """Short names for what the cases below emit."""

    def __init__(self, b, **inputs):
        self.b = b
        self.__dict__.update(inputs)

    def __getattr__(self, op):
        return lambda *operands, **attrs: self.b.emit(op, *operands, **attrs)

    def t(self, x, *axes):
        return self.transpose(x, axes=axes or (1, 0))

    def wide(self, x, shape=(3, 5)):
        return self.broadcast_to(x, shape=shape)

    def cut(self, x, start, length):
        return self.slice(x, starts=(0, start), steps=(1, 1), shape=(3, length))

    def put(self, x, start, length):
        return self.place(x, starts=(0, start), steps=(1, 1), shape=(3, length), fill=0.0)

    def softmax(self, x):
        return self.exp(x) / self.sum(self.exp(x), axes=(1,))


# For each rule: a program, and the operators that are left of it.
CASES = {
    "commute-mul": (lambda s: s.maximum(s.x * s.y, s.y * s.x), "maximum mul"),
    "commute-add": (lambda s: s.maximum(s.x + s.y, s.y + s.x), "add maximum"),
    "add-neg": (lambda s: -s.y + s.x, "sub"),
    "sub-neg": (lambda s: s.x - -s.y, "add"),
    "neg-neg": (lambda s: s.neg(-s.n), ""),
    "add-zero": (lambda s: 0.0 + s.x, ""),
    "sub-zero": (lambda s: s.x - 0.0, ""),
    "mul-one": (lambda s: s.x * s.b.full(1.0, (3, 5)), ""),
    "div-one": (lambda s: s.x / 1.0, ""),
    "add-zero-int": (lambda s: s.n + 0, ""),
    "mul-one-int": (lambda s: 1 * s.n, ""),
    "where-same": (lambda s: s.where(s.less(s.x, s.y), s.row, s.row), "broadcast_to"),
    "mul-literal": (lambda s: 3.0 * s.x, "mul"),
    "add-self": (lambda s: 0.3 * s.x + s.x * 0.3, "mul"),
    "scale-scale": (lambda s: s.x * 3.0 * 5.0 * 7.0, "mul"),
    "scale-quotient": (lambda s: s.x / 3.0 * 5.0, "mul"),
    "divide-scaled": (lambda s: s.x * 3.0 / 5.0, "mul"),
    "add-scaled": (lambda s: s.x * 3.0 + s.x * 5.0, "mul"),
    "scale-neg": (lambda s: -s.x * 3.0, "mul"),
    "neg-scale": (lambda s: -(s.x * 3.0), "mul"),
    "broadcast-same": (lambda s: s.wide(s.x), ""),
    "broadcast-broadcast": (lambda s: s.wide(s.wide(s.row), (2, 3, 5)), "broadcast_to"),
    "unary-of-broadcast": (lambda s: s.exp(s.wide(s.row)) + s.x, "add exp"),
    "scale-of-broadcast": (lambda s: s.wide(s.row) * 2.0 + s.x, "add mul"),
    "broadcast-left": (lambda s: s.wide(s.row) - s.x, "sub"),
    "broadcast-right": (lambda s: s.x - s.wide(s.row), "sub"),
    "broadcast-condition": (lambda s: s.where(s.wide(s.less(s.row, 0.0)), s.x, s.y), "less where"),
    "broadcast-then": (lambda s: s.where(s.less(s.x, 0.0), s.wide(s.row), s.y), "less where"),
    "broadcast-else": (lambda s: s.where(s.less(s.x, 0.0), s.y, s.wide(s.row)), "less where"),
    "reshape-of-uniform": (lambda s: s.reshape(s.wide(s.one, (5, 3)), shape=(3, 5)) * s.x, "mul reshape"),
    "reshape-same": (lambda s: s.reshape(s.x, shape=(3, 5)), ""),
    "reshape-reshape": (lambda s: s.reshape(s.reshape(s.x, shape=(15,)), shape=(5, 3)), "reshape"),
    "transpose-to-reshape": (lambda s: s.t(s.reshape(s.row, shape=(5, 1))), "reshape"),
    "transpose-transpose": (lambda s: s.t(s.t(s.cube, 1, 2, 0), 0, 2, 1), "transpose"),
    "transpose-matmul": (lambda s: s.t(s.t(s.x) @ s.y), "matmul transpose"),
    "transpose-scaled-matmul": (lambda s: s.t(s.t(s.x) @ s.y * 2.0), "matmul mul transpose"),
    "transpose-sum-with-matmul": (
        lambda s: s.t(s.t(s.u) @ s.t(s.x) + s.t(s.x @ s.u * 3.0)),
        "add matmul mul",
    ),
    "slice-all": (lambda s: s.cut(s.x, 0, 5), ""),
    "slice-slice": (lambda s: s.cut(s.cut(s.x, 1, 4), 2, 2), "slice"),
    "slice-concat-left": (lambda s: s.cut(s.concat(s.x, s.y, s.z, axis=1), 0, 5), ""),
    "slice-concat-right": (lambda s: s.cut(s.concat(s.x, s.y, s.z, axis=1), 6, 3), "slice"),
    "slice-place": (lambda s: s.cut(s.put(s.x, 2, 9), 3, 4), "slice"),
    "slice-beside-place": (lambda s: s.cut(s.put(s.x, 2, 9), 7, 2), ""),
    "place-all": (lambda s: s.put(s.x, 0, 5), ""),
    "concat-slices": (lambda s: s.concat(s.cut(s.x, 0, 2), s.cut(s.x, 2, 3), axis=1), ""),
    "places-to-concat": (lambda s: s.put(s.x, 5, 10) + s.put(s.y, 0, 10), "concat"),
    "three-places-to-concat": (
        lambda s: s.put(s.x, 10, 15) + s.put(s.y, 0, 15) + s.put(s.z, 5, 15),
        "concat",
    ),
    "reduce-nothing": (lambda s: s.max(s.one, axes=(1,)), ""),
    "sum-of-neg": (lambda s: s.y + s.sum(-s.x, axes=(0,)), "sub sum"),
    "sum-of-broadcast": (lambda s: s.sum(s.wide(s.x, (4, 3, 5)), axes=(0, 2)), "mul reshape sum"),
    "log-softmax": (lambda s: s.log(s.softmax(s.x)), "exp log sub sum"),
    "sigmoid": (lambda s: s.x / (1.0 + s.exp(-s.x)), "mul sigmoid"),
    "merge-two-projections": (lambda s: (s.x @ s.u, s.x @ s.v), "concat matmul slice slice"),
    "merge-three-projections": (
        lambda s: (s.x @ s.u, s.x @ s.v, s.x @ s.w),
        "concat matmul slice slice slice",
    ),
    "merge-sum-of-matmuls": (lambda s: s.x @ s.u + s.y @ s.sin(s.u), "concat concat matmul sin"),
}

# For each rule that matches what autodiff writes: a loss, as a function of a parameter and an input.
GRADIENTS = {
    "log-softmax-gradient": lambda g, w, y: -g.sum(y * g.log(g.softmax(w))),
    "log-softmax-gradient-of-sum": lambda g, w, y: -g.mean(g.sum(g.log(g.softmax(w)) * y, -1)),
    "sigmoid-gradient": lambda g, w, y: g.sum(w / (1 + g.exp(-w)) * y),
    "silu-gradient": lambda g, w, y: g.sum(g.swiglu(w, y) * y),
}


def program(make):
    return module_of(lambda b, **inputs: make(Words(b, **inputs)), **INPUTS)


def rewritten(module, used=None, rules=RULES):
    result = rewrite(module, used or context(), rules)
    verify(result, Stage.DIFFERENTIATED, "rewrite")
    return result


def gradient_module(loss, shape=(3, 5)):
    g = Graph()
    g.set_outputs([loss(g, g.parameter("w", shape), g.input("y", shape))])
    return training_module(g)


def test_every_rule_has_a_case():
    names = re.findall(r':name "(?!find-)([^"]+)"', (RULES / "algebra.egg").read_text())
    assert sorted(names) == sorted([*CASES, *GRADIENTS])


@pytest.mark.parametrize("rule", CASES)
def test_rule_fires_and_keeps_values(rule):
    (make, left), used = CASES[rule], context()
    module = program(make)
    result = rewritten(module, used)
    assert used.record.rules[rule]
    assert operators(result) == left.split()
    assert_same_values(module, result, tolerance=1e-12)


@pytest.mark.parametrize("rule", GRADIENTS)
def test_gradient_rule_fires_and_keeps_values(rule):
    module, used = gradient_module(GRADIENTS[rule]), context()
    result = rewritten(module, used)
    assert used.record.rules[rule]
    assert len(operators(result)) < len(operators(module))
    assert_same_values(module, result)


@pytest.mark.parametrize(
    "rule, w, loss, gradient",
    [("log-softmax-gradient", [0, -2000], 2000, [1, -1]), ("sigmoid-gradient", [1, -2000], 0, [0, 0])],
)
def test_unstable_forms_lose_their_nan(rule, w, loss, gradient):
    module = gradient_module(GRADIENTS[rule], (2,))
    given = {slots.parameter("w"): w, slots.input("y"): [0, 1]}
    assert np.isnan(reference.run(module, given)[slots.gradient("w")]).any()
    got = reference.run(rewritten(module), given)
    np.testing.assert_allclose(got[slots.output(0)], loss)
    np.testing.assert_allclose(got[slots.gradient("w")], gradient)


@pytest.mark.parametrize("seed", range(100, 120))
def test_random_programs_keep_their_values(seed):
    module = random_module(seed, steps=60)
    assert_same_values(module, rewritten(module, context([GPU, CPU][seed % 2])))


@pytest.mark.parametrize(
    "make, left",
    [
        (lambda s: s.x * 1e30 * 1e30, "mul mul"),
        (lambda s: s.x * 1e-30 * 1e-30, "mul mul"),
        (lambda s: s.x * 1e-20 * s.y, "mul mul"),
        (lambda s: s.x * 0.0, "mul"),
        (lambda s: s.x * np.inf * 2.0, "mul mul"),
        (lambda s: s.x / 49.0, "div"),
        (lambda s: s.n + s.n, "add"),
    ],
)
def test_what_could_overflow_or_round_differently_is_left_alone(make, left):
    assert operators(rewritten(program(make))) == left.split()


def test_the_two_zeros_stay_apart():
    module = rewritten(program(lambda s: (s.abs(s.x) / 0.0, s.abs(s.x) / -0.0)))
    got = reference.run(module, {"x": np.ones((3, 5))})
    assert (got["out0"][0, 0], got["out1"][0, 0]) == (np.inf, -np.inf)


def test_constants_are_folded():
    def make(s):
        table = s.constant(data=Constant(np.arange(15, dtype="float32").reshape(5, 3)))
        return (
            s.x
            * s.t(s.cos(table * s.exp(s.b.full(0.5, (3,)))))
            * s.constant(data=Constant(np.ones(5, "float32")))
        )

    module = program(make)
    assert operators(rewritten(module)) == ["mul"]
    assert_same_values(module, rewritten(module), tolerance=1e-5)


def test_folding_keeps_integers_exact_and_streams_in_memory():
    def make(s):
        big, stream = (s.constant(data=Constant(np.array(x, "int32"))) for x in ([2**24 + 1, 7], 4))
        return big * 3 + 1, stream + 1

    result = rewritten(program(make))
    assert operators(result) == ["add"]
    assert [x.tolist() for x in reference.run(result, {}).values()] == [[3 * 2**24 + 4, 22], 5]


def test_folding_never_makes_a_larger_constant():
    def make(s):
        column = s.constant(data=Constant(np.arange(100, dtype="float32").reshape(100, 1)))
        return column * s.t(column)

    assert operators(rewritten(program(make))) == ["mul"]


def test_a_merge_that_would_make_a_cycle_is_not_taken():
    module = program(lambda s: s.x @ s.w @ s.x @ s.u + s.x @ s.u)
    assert_same_values(module, rewritten(module))


@pytest.mark.parametrize(("other", "count"), [("bfloat16", 1), ("float16", 2), ("float32", 2)])
def test_only_products_of_one_dtype_are_summed_as_one(other, count):
    def make(b, x, u, y, v):
        return b.cast(x, "bfloat16") @ b.cast(u, "bfloat16") + b.cast(y, other) @ b.cast(v, other)

    module = module_of(make, x=(3, 5), u=(5, 4), y=(3, 7), v=(7, 4))
    result = rewritten(module)
    assert operators(result).count("matmul") == count
    assert_same_values(module, result)


def test_the_cost_decides_whether_to_merge():
    module = module_of(lambda b, x, u, v: (x @ u, x @ v), x=(64, 64), u=(64, 512), v=(64, 512))
    counts = [operators(rewritten(module, context(launch_us=us))).count("matmul") for us in (2.0, 1e-4)]
    assert counts == [1, 2]


@pytest.mark.parametrize(
    "rows, width, hidden, merged",
    [(16, 64, 176, {64 + 2 * 32, 2 * 176}), (128, 576, 1536, {576 + 2 * 288})],
)
def test_a_transformer_block_merges_its_projections_where_launches_dominate(rows, width, hidden, merged):
    """Large gate and up products stay apart, since one of them then has SwiGLU as its epilogue."""
    g = Graph()
    block = nn.TransformerBlock(
        g, "block", width, 2, hidden, kv_heads=1, rope_theta=1e4, norm="rms", activation="swiglu", bias=False
    )
    g.set_outputs([g.mean(block(g.parameter("x", [1, rows, width])) ** 2)])
    module = training_module(g)
    result = rewritten(module)
    columns = {x.shape[1] for x in read(result).values if x.op == "matmul" and x.shape[0] == rows}
    assert columns - {width, hidden} == merged
    if width < 100:
        assert_same_values(module, result)


def test_without_the_rules_nothing_is_simplified(tmp_path):
    module = gradient_module(lambda g, w, y: g.mean((w + -y) * (w + -y) * 1.0 + 0.0) * 0.5 * 4.0)
    plain = rewritten(module, rules=edited_rules(RULES, tmp_path, "algebra.egg"))
    assert_same_values(module, plain)
    assert len(operators(plain)) >= len(operators(rewritten(module))) + 3


def test_origins_survive():
    def make(b, x, y):
        b.origin = Origin("model.py", 1)
        product = b.emit("transpose", x, axes=(1, 0)) @ y
        b.origin = Origin("model.py", 2)
        flipped = b.emit("transpose", product, axes=(1, 0))
        b.origin = Origin("model.py", 3)
        return b.emit("relu", flipped) * 1.0

    values = read(rewritten(module_of(make, x=(2, 3), y=(2, 4)))).values
    assert {x.op: x.origin.line for x in values if x.args} == {"transpose": 2, "matmul": 2, "relu": 3}
