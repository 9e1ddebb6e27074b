import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend.lowering import lower
from gradkiln.ir.program import read
from gradkiln.passes.context import PassContext
from gradkiln.passes.shaping.row_products import row_products

from support.plans import BRANCHING

RNG = np.random.default_rng(0)
SHAPES = {"gate": (19, 24), "up": (19, 24), "down": (19, 7), "wide": (24, 7)}
# Whole numbers of sixteenths, which every precision holds.
WEIGHTS = {name: RNG.integers(-16, 17, shape) / 16 for name, shape in SHAPES.items()}


def model(rows=1):
    g = gk.Graph()
    x, w = g.input("x", [rows, 24]), {name: g.parameter(name, x.shape, x) for name, x in WEIGHTS.items()}
    both = g.matmul_bt(x, w["gate"]) * g.matmul_bt(x, w["up"])
    g.set_outputs([both, both @ w["down"] + x @ w["wide"]])
    return g


def products(g):
    module = row_products(lower(g, sizes={}, training=False, outputs=[0, 1]), PassContext(BRANCHING))
    return sum(x.op == "matmul" for x in read(module).values)


def test_only_one_row_with_no_gradient_becomes_sums():
    assert (products(model()), products(model(2))) == (0, 4)
    g = model()
    g.set_outputs([g.outputs[0], g.grad(g.sum_all(g.outputs[1]), g.inputs["x"])])
    assert products(g) == 4


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_row_is_not_rounded(precision, device, tmp_path):
    x = RNG.normal(size=(1, 24))
    both = (x @ WEIGHTS["gate"].T) * (x @ WEIGHTS["up"].T)
    with gk.build_inference_session(model(), device=device, precision=precision) as session:
        gk.export(session, tmp_path / "model.gkm")
        with gk.load(tmp_path / "model.gkm", device=device) as module:
            for found, mixed in (session.run({"x": x}), module.run({"x": x})):
                np.testing.assert_allclose(found, both, rtol=1e-4, atol=1e-5)
                expected = both @ WEIGHTS["down"] + x @ WEIGHTS["wide"]
                np.testing.assert_allclose(mixed, expected, atol=1e-4 if precision == "fp32" else 0.5)
