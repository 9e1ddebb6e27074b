import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend.lowering import lower
from gradkiln.ir import reference
from gradkiln.ir.program import needed, read
from gradkiln.ir.state import slots
from gradkiln.passes.shaping.low_rank import low_rank
from gradkiln.passes.training import remake_operands as module
from gradkiln.passes.training.autodiff import autodiff

WIDTH, INNER, RANK = 72, 136, 8


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(module, "LEAST_ELEMENTS", 2000)


def adapted(rows=35, dropout=0.0):
    g, rng = gk.Graph(), np.random.default_rng(0)

    def layer(name, x, n_in, n_out):
        w, a, b = (
            g.parameter(f"{name}.{part}", shape, rng.normal(size=shape) / shape[0] ** 0.5)
            for part, shape in (("w", [n_in, n_out]), ("a", [n_in, RANK]), ("b", [RANK, n_out]))
        )
        return x @ w + (g.dropout(x, dropout) @ a @ b) * 1.5

    x = layer("first", g.input("x", [2, rows, WIDTH]), WIDTH, WIDTH)
    y = x * g.rsqrt(g.mean(x * x, -1, keepdims=True))
    hidden = g.silu(layer("gate", y, WIDTH, INNER)) * layer("up", y, WIDTH, INNER)
    g.set_outputs([g.mean(g.sin(x + layer("down", hidden, INNER, WIDTH)))])
    g.freeze("*.w")
    return g


def differentiated(g, trained):
    return autodiff(low_rank(lower(g, sizes={}, training=True, outputs=[0], loss=0, wrt=trained)))


def kept_inputs(ir_module):
    """The sizes of the left operands of forward products that the backward pass reads too."""
    program = read(ir_module)
    forward, users = needed([program.results[slots.output(0)]]), program.users()
    operands = {x.args[0] for x in forward if x.op == "matmul" and x.args[0].shape[1] > RANK}
    return sorted(x.shape[1] for x in operands if not forward.issuperset(users[x]))


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_only_the_input_of_the_graph_is_kept(dropout):
    g, rng = adapted(dropout=dropout), np.random.default_rng(1)
    before = differentiated(g, tuple(name for name in g.parameters if not name.endswith("w")))
    after = module.remake_operands(before)
    assert INNER in kept_inputs(before) and kept_inputs(after) == [WIDTH]
    given = {s: (rng.normal(size=x.shape) / 8).astype(x.dtype) for s, x in read(before).slots.items()}
    found = reference.run(after, given)
    for slot, expected in reference.run(before, given).items():
        np.testing.assert_array_equal(found[slot], expected)


def test_what_a_whole_weight_needs_is_kept():
    g = adapted()
    before = differentiated(g, tuple(g.parameters))
    assert module.remake_operands(before) is before


def test_a_device_is_as_near_the_reference_as_without_the_two_passes(device, monkeypatch):
    g, x = adapted(), np.random.default_rng(2).normal(size=(2, 35, WIDTH)).astype("float32")
    trained = tuple(name for name in g.parameters if not name.endswith("w"))

    def distances(precision):
        session = gk.build_session(adapted("seq"), device=device, precision=precision, bounds={"seq": [48]})
        session.backward({"x": x})
        given = {slots.parameter(name): session.read_param(name) for name in g.parameters}
        exact = reference.run(differentiated(g, trained), given | {slots.input("x"): x})
        pairs = ((session.read_param_grad(name), exact[slots.gradient(name)]) for name in trained)
        return np.array([np.linalg.norm(found - want) / np.linalg.norm(want) for found, want in pairs])

    assert distances("fp32").max() < 1e-5
    halves = distances("bf16")
    monkeypatch.setenv("GRADKILN_DISABLE_PASSES", "low_rank,remake_operands")
    assert (halves <= 2 * distances("bf16")).all()
