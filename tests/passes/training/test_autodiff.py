"""The driver: which values a sweep covers, what it leaves behind, and what it refuses."""

import collections
import dataclasses

import numpy as np
import pytest

from gradkiln.frontend.graph import Graph
from gradkiln.frontend.lowering import lower
from gradkiln.ir.ops import OPS, Kind
from gradkiln.ir.program import read
from gradkiln.ir.state import slots
from gradkiln.ir.support.errors import GradientError
from gradkiln.passes.training.autodiff import autodiff

from support.operators import evaluate, run_slots


def differentiated(g):
    return read(autodiff(lower(g, sizes={}, training=True, outputs=[0], loss=0, wrt=list(g.parameters))))


def test_one_sweep_serves_all_parameters_and_skips_the_input():
    g = Graph()
    x = g.input("x", [2, 3, 4])
    for layer in range(3):
        x = g.softmax(x @ g.parameter(f"w{layer}", [4, 4]))
    g.set_outputs([g.sum(x)])
    values = differentiated(g).values
    products = [value for value in values if value.op == "matmul"]
    assert len(products) == 3 + 3 + 2
    assert all(len(value.shape) == 2 for value in products)
    assert collections.Counter(value.op for value in values)["max"] == 3
    assert not any(value.kind is Kind.MARKER for value in values)


def test_a_gradient_keeps_the_line_of_its_operator():
    g = Graph()
    y = g.sin(g.parameter("w", [2]))
    g.set_outputs([g.sum(y)])
    origins = {value.op: value.origin for value in differentiated(g).values}
    assert origins["cos"] == origins["sin"] != origins["sum"]
    assert origins["cos"].file == __file__


def test_what_the_loss_does_not_reach_gets_zeros():
    g = Graph()
    used, stopped, _ = (g.parameter(name, [2], init=3) for name in ("used", "stopped", "spare"))
    g.set_outputs([g.sum(used * g.stop_gradient(stopped) + g.cast(g.cast(stopped, "int32"), "float32"))])
    written = run_slots(g, wrt=list(g.parameters))
    assert [written[slots.gradient(name)].tolist() for name in g.parameters] == [[3, 3], [0, 0], [0, 0]]


def test_a_target_is_not_confused_with_an_equal_expression():
    g = Graph()
    x = g.parameter("x", [], init=3)
    a, b, view = x * 2, x * 2, g.reshape(x, [])
    one, other = g.scalar(1), g.scalar(1)
    y = a * b * one * other + view
    later = x + 1
    assert evaluate(g, g.grad(y, [a, view, x, one, later, y])) == [6, 1, 25, 36, 0, 1]


def test_gradients_nest_and_stop_gradient_holds_at_every_order():
    g = Graph()
    x = g.parameter("x", [], init=2)
    derivatives = [x**4 * g.stop_gradient(x)]
    for _ in range(5):
        derivatives.append(g.grad(derivatives[-1], x))
    assert evaluate(g, derivatives) == [32, 64, 96, 96, 48, 0]


def test_a_gradient_penalty_trains_the_weights():
    g = Graph()
    x, w = g.input("x", [2]), g.parameter("w", [2], init=[3, 4])
    g.set_outputs([g.sum(g.grad(g.sum(x * x * w), x) ** 2)])
    assert run_slots(g, {"x": [1, 2]}, wrt=["w"])[slots.gradient("w")].tolist() == [24, 128]


def test_all_operators_without_a_gradient_are_listed_at_once(monkeypatch):
    monkeypatch.setitem(OPS, "attention_dq", dataclasses.replace(OPS["attention_dq"], gradient=None))
    g = Graph()
    x = g.parameter("x", [1, 1, 3, 2], init=np.arange(6))
    first = g.attention(x, x, x)
    second = g.attention(first, first, first, causal=True)
    g.set_outputs([g.sum(g.grad(g.sum(second), x) ** 2)])
    with pytest.raises(GradientError) as raised:
        differentiated(g)
    heading, *lines = str(raised.value).split("\n")
    assert heading == "these operators have no gradient:"
    assert sorted(line.split(": ")[1].split(" =")[0] for line in lines) == ["first", "second"]
    assert all("attention_dq" in line and "test_autodiff.py" in line for line in lines)


def test_a_chain_of_20000_operators():
    g = Graph()
    x = g.parameter("w", [1], init=2)
    for _ in range(20_000):
        x = -x
    g.set_outputs([x])
    assert len(differentiated(g).values) > 40_000
