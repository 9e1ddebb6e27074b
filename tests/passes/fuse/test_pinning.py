import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.devices import survey
from gradkiln.frontend.lowering import lower
from gradkiln.ir.program import Builder, read
from gradkiln.ir.types import TensorType
from gradkiln.passes.context import PassContext
from gradkiln.passes.fuse import fuse
from gradkiln.passes.pipeline import run_passes

from support import random_graphs as graphs
from support.graph_generator import GROUPS
from support.plans import BRANCHING, plan_of


def test_the_gradient_of_a_max_over_log_softmax_finds_its_maximum(device, monkeypatch):
    # The seed draws that graph only from the other groups.
    for group in ("order", "scatter", "running"):
        monkeypatch.setitem(GROUPS, group, 0)
    assert graphs.mismatches(224, device) == []


@pytest.mark.parametrize("scalars", [False, True])
def test_what_is_compared_with_its_maximum_is_computed_once(any_device, scalars):
    g = gk.Graph()
    w, x = g.parameter("w", [5, 7], np.zeros((5, 7))), g.input("x", [5, 7])
    rows = g.concat([g.erf(w[:1, :1]), x[:1]], 1) if scalars else g.erf(w * x)
    g.set_outputs([g.sum_all(g.max(g.relu(rows), 1)), g.argmax(rows, 0)])
    module = lower(g, sizes={}, training=True, outputs=[0, 1], loss=0, wrt=["w"])
    program = read(run_passes(module, PassContext(survey(any_device)[0].spec)))
    kernels = [v.attrs["kernel"] for v in program.values if v.op == "fused" and v.attrs["output"] == 0]
    (kernel,) = [kernel for kernel in kernels for node in kernel.nodes if node.op == "erf"]
    assert "erf" in [kernel.nodes[n].op for n in kernel.outputs]


def test_a_table_whose_gradient_reads_it_is_updated_in_place():
    b = Builder()
    table, ids = b.slot("table", TensorType((512, 64))), b.slot("ids", TensorType((4,), "int32"))
    rows = b.emit("take", table, ids, axis=0) * 0.5
    module = b.finish({"table": table - b.emit("scatter_add", b.full(0.0, table.shape), ids, rows, axis=0)})
    plan, _ = plan_of(fuse(module, PassContext(BRANCHING)), BRANCHING)
    assert sum(plan.arenas) < table.type.nbytes
