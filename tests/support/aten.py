"""Comparing the ATen reader with PyTorch on a plain function, which `make_fx` traces in milliseconds."""

import numpy as np
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

from gradkiln.frontend.graph import Graph
from gradkiln.frontend.importers.common.refusals import Refusals
from gradkiln.frontend.importers.common.values import as_output
from gradkiln.frontend.importers.pytorch.aten.call import dtype_held
from gradkiln.frontend.importers.pytorch.aten.decomposition import in_core_operators
from gradkiln.frontend.importers.pytorch.aten.reader import Reader, array_of
from gradkiln.ir.state import slots

from support.importers import outputs_of
from support.operators import run_slots


def read(function, *inputs):
    """The graph, and its inputs by name. Float operands are the parameters "x0", "x1" and so on."""
    copies = [x.detach().clone() for x in inputs]
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True) as mode:
        fakes = [mode.from_tensor(x) for x in copies]
        module = in_core_operators(lambda *given: tree_leaves(function(*given)), *fakes)
    g, refusals, values, feed = Graph(), Refusals(), {}, {}
    for n, (node, x) in enumerate(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)):
        if not x.numel():
            values[node] = array_of(x)
        elif x.is_floating_point():
            values[node] = g.parameter(f"x{n}", x.shape, array_of(x))
        else:
            values[node], feed[f"x{n}"] = g.input(f"x{n}", x.shape, dtype_held(x.dtype)), x.numpy()
    results = module.graph.output_node().args[0]
    Reader(g, refusals, {}, {}).read(module, values, results)
    refusals.raise_if_any("the function")
    g.set_outputs([as_output(g, values[node]) for node in results])
    return g, feed


def assert_reads_alike(function, *inputs, tolerance=1e-5):
    """The results, and the gradients of a random mix of them, on the reference against PyTorch's float64."""
    g, feed = read(function, *inputs)
    leaves = [x.detach().double().requires_grad_() if x.is_floating_point() else x for x in inputs]
    expected, outputs = tree_leaves(function(*(x.clone() for x in leaves))), outputs_of(g)
    theirs, ours = torch.zeros((), requires_grad=True), g.scalar(0.0)
    for number, (result, output) in enumerate(zip(expected, outputs, strict=True)):
        if result.is_floating_point() and result.numel():
            mix = np.random.default_rng(number).normal(size=result.shape).astype("float32")
            theirs, ours = theirs + (result * torch.tensor(mix)).sum(), ours + g.sum_all(output * mix)
        assert output.shape == result.shape
    theirs.backward()
    g.set_outputs([ours, *outputs])
    written = run_slots(g, feed, wrt=list(g.parameters))
    pairs = {f"result {n}": (slots.output(n + 1), x.detach()) for n, x in enumerate(expected) if x.numel()}
    for name in g.parameters:
        leaf = leaves[int(name[1:])]
        gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
        pairs[f"gradient of {name}"] = slots.gradient(name), gradient
    for label, (slot, wanted) in pairs.items():
        found = np.asarray(written[slot], "float64")
        assert found.shape == wanted.shape, label
        np.testing.assert_allclose(found, wanted.double().numpy(), tolerance, tolerance, err_msg=label)
