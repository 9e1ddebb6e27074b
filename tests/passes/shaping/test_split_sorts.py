import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.frontend.lowering import lower
from gradkiln.ir import reference
from gradkiln.ir.program import read
from gradkiln.passes.context import PassContext
from gradkiln.passes.shaping.split_reductions import split_reductions
from gradkiln.passes.shaping.split_sorts import split_sorts
from gradkiln.passes.training.autodiff import autodiff

ROWS, WIDTH, IDS = 2051, 36, 2500


def embedding(rows=ROWS, width=WIDTH, ids=IDS):
    g = gk.Graph()
    found = g.embedding(g.input("ids", [ids], dtype="int32"), g.parameter("table", [rows, width]))
    g.set_outputs([g.sum_all(found * g.input("weights", [ids, width]))])
    return g


def differentiated(g):
    return autodiff(lower(g, sizes={}, training=True, outputs=[0], loss=0, wrt=("table",)))


def skewed():
    """Whole numbers, so that every order of adding them gives the same sum."""
    rng = np.random.default_rng(0)
    ids, weights = (rng.zipf(1.2, IDS) - 1) % ROWS, rng.integers(-9, 9, (IDS, WIDTH)).astype("float32")
    gradient = np.zeros((ROWS, WIDTH))
    np.add.at(gradient, ids, weights)
    return {"ids": ids, "weights": weights}, gradient


def test_a_gpu_sorts_the_ids_of_a_large_embedding():
    module = split_sorts(differentiated(embedding()), PassContext(spec_for("sm_90")))
    assert "scatter_add" not in {x.op for x in read(module).values}
    inputs, gradient = skewed()
    slots = {f"input:{name}": x for name, x in inputs.items()} | {"parameter:table": 0 * gradient}
    np.testing.assert_array_equal(reference.run(module, slots)["gradient:table"], gradient)


@pytest.mark.parametrize("sizes", [{"rows": 65}, {"ids": 128}, {"width": 4}])
def test_a_small_embedding_keeps_its_one_kernel(sizes):
    module = differentiated(embedding(**sizes))
    assert split_sorts(module, PassContext(spec_for("sm_90"))) is module


def test_the_gradient_of_skewed_ids(device):
    inputs, gradient = skewed()
    session = gk.build_session(embedding(), device=device)
    session.set_parameter("table", 0 * gradient)
    session.backward(inputs)
    np.testing.assert_array_equal(session.read_param_grad("table"), gradient)


def test_the_marks_of_equal_ids_are_followed_once_for_all_columns():
    context = PassContext(spec_for("sm_90"))
    module = split_reductions(split_sorts(differentiated(embedding()), context), context)
    marks = [x for x in read(module).values if x.op == "running" and x.dtype == "int32"]
    assert marks and all(x.shape[-1] == 1 for x in marks)
    inputs, gradient = skewed()
    slots = {f"input:{name}": x for name, x in inputs.items()} | {"parameter:table": 0 * gradient}
    np.testing.assert_array_equal(reference.run(module, slots)["gradient:table"], gradient)
