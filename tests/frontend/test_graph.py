"""Editing a Graph, and what a Session learns from it."""

import subprocess
import sys

import numpy as np
import pytest

from gradkiln.frontend import initializers
from gradkiln.frontend.analysis import graph_digest, graph_info, parameter_info
from gradkiln.frontend.analysis.traversal import ordered
from gradkiln.frontend.graph import Graph
from gradkiln.ir.state import slots

from support.operators import evaluate, run_slots


def small(scale=2.0, rows=3, init=0.0, trainable=True, axis=0, name="x", dtype="float32"):
    g = Graph()
    x, w = g.cast(g.input(name, [rows, 3], dtype), "float32"), g.parameter("w", [3], init, trainable)
    g.set_outputs([g.sum(x * w * scale + g.constant(np.full(3, scale)), axis)])
    return g


def test_the_fingerprint_covers_what_shapes_the_code_and_no_more():
    base = graph_digest.fingerprint(small())
    assert graph_digest.fingerprint(small(init=1.0)) == base
    changes = {
        "constants": small(scale=3.0),
        "shapes": small(rows="batch"),
        "parameters": small(trainable=False),
        "attributes": small(axis=1),
        "dtypes": small(dtype="int32"),
    }
    for part, g in changes.items():
        assert graph_digest.fingerprint(g)[part] != base[part]
    assert graph_digest.fingerprint(small(name="y")) != base


def test_replace_rewires_earlier_uses_but_not_a_snapshot():
    g = Graph()
    hidden = g.parameter("w", [], init=3) * 2
    g.set_outputs({"square": hidden * hidden, "hidden": hidden})
    before = graph_info.snapshot(g)
    g.replace(hidden, hidden + g.parameter("extra", [], init=1))
    g.freeze("w*")
    assert list(run_slots(g, wrt=["extra"]).values()) == [49, 7, 14]
    assert list(run_slots(before).values()) == [36, 6]
    assert (parameter_info.trainable(g), parameter_info.trainable(before)) == (["extra"], ["w"])
    assert list(g.outputs) == graph_info.output_names(g) == ["square", "hidden"]


def test_replacing_a_result_that_equals_its_operand_leaves_the_operand_alone():
    g = Graph()
    x = g.parameter("x", [2], init=[1, 2])
    view = g.reshape(x, [2])
    g.set_outputs([view + x])
    g.replace(view, g.constant([10.0, 20.0]))
    assert run_slots(g)[slots.output(0)].tolist() == [11, 22]


def test_inputs_needed_and_parameters_reached():
    g = Graph()
    x, labels = g.input("x", ["batch", 2]), g.input("labels", ["batch"], "int32")
    used, stopped, compared, _ = (g.parameter(name, [2]) for name in ("used", "stopped", "compared", "spare"))
    logits = g.where(x > compared, x * used, g.stop_gradient(stopped))
    g.set_outputs([g.cross_entropy_loss(logits, labels), logits, g.random_normal(["batch"]), used])
    needed = [graph_info.inputs_needed(g, [index], False) for index in range(4)]
    assert needed == [["x", "labels"], ["x"], ["x"], []]
    assert parameter_info.reached(g, 0) == ["used"]


def test_values_know_their_operator_line_and_scope():
    g = Graph()
    x = g.input("x", [2, 3])
    with g.scope("block"), g.scope("inner"):
        line = sys._getframe().f_lineno + 1
        y = g.softmax(x)
    g.exp(x)
    g.set_outputs([y * 2])
    found = [x for x in ordered(g, g.outputs) if x in set(g._values)]
    assert [(v._operator, v._scope) for v in found] == [
        ("input", ()),
        ("softmax", ("block", "inner")),
        ("mul", ()),
    ]
    assert (found[1], found[1]._origin) == (y, (__file__, line))


def test_initial_values_depend_on_the_seed_and_the_name_alone():
    g, other, source = Graph(), Graph(), np.ones(6)
    for graph, names in ((g, "ab"), (other, "ba")):
        for name in names:
            graph.parameter(name, [200, 50], init=initializers.normal(0.5, 1.0))
    g.parameter("copied", [2, 3], init=source)
    g.parameter("unset", [1])
    g.parameter("kaiming", [64, 8, 5, 5], init=initializers.kaiming_normal())
    g.parameter("xavier", [300, 100], init=initializers.xavier_uniform())
    source[:] = 0
    value = {name: parameter_info.initial_value(g, name, 7) for name in g.parameters}
    assert (value["a"] == parameter_info.initial_value(other, "a", 7)).all()
    assert (value["a"] != value["b"]).any() and (value["a"] != parameter_info.initial_value(g, "a", 8)).any()
    assert (value["a"].mean(), value["a"].std()) == pytest.approx((1, 0.5), abs=0.02)
    assert (value["kaiming"].var(), value["xavier"].var()) == pytest.approx((2 / 200, 2 / 400), rel=0.05)
    assert value["copied"].tolist() == [[1] * 3] * 2 and value["unset"] is None


def test_numpy_values_on_either_side():
    g = Graph()
    x = g.constant([1.0, 2.0])
    results = evaluate(g, [np.float32(2) * x, np.array([3.0, 4.0]) - x, np.eye(2) @ x, x[np.int64(1)]])
    assert [result.tolist() for result in results] == [[2, 4], [2, 2], [1, 2], 2]


def test_a_chain_of_20000_operators_is_built_and_hashed_without_the_compiler():
    script = """
import sys
from gradkiln.frontend.analysis import graph_digest, graph_info, parameter_info
from gradkiln.frontend.graph import Graph
g = Graph()
x = g.parameter("w", [3])
for _ in range(10_000):
    x = -g.tanh(x)
g.set_outputs([g.sum(x)])
graph_digest.fingerprint(graph_info.snapshot(g))
told = parameter_info.reached(g, 0), len(set(g._values))
print(*told, {"tvm", "egglog.bindings", "scipy"} & set(sys.modules))
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert printed.stdout == "['w'] 20002 set()\n"
