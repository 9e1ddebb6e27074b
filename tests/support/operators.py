"""Runs Graphs on the NumPy reference, and puts operator cases mid-graph."""

import numpy as np

from gradkiln.frontend.analysis import graph_info, parameter_info, size_info
from gradkiln.frontend.graph import Graph
from gradkiln.frontend.lowering import lower
from gradkiln.ir import reference
from gradkiln.ir.state import slots
from gradkiln.ir.verifier import Stage, verify
from gradkiln.passes.training.autodiff import autodiff

from support.operator_cases import Draw


def run_slots(g, inputs=None, *, training=True, wrt=(), state=None):
    """Every slot that the graph writes. `state` overrides parameters and counters, by slot."""
    inputs = {name: np.asarray(array) for name, array in (inputs or {}).items()}
    sizes = size_info.match_sizes(g, {name: array.shape for name, array in inputs.items()})
    outputs, loss = range(len(g.outputs)), 0 if wrt else None
    module = autodiff(lower(g, sizes=sizes, training=training, outputs=outputs, loss=loss, wrt=wrt))
    verify(module, Stage.DIFFERENTIATED, "autodiff")
    given = {slots.SEED: 0, slots.DRAWS: 0, slots.FAULT: 0}
    given |= {slots.parameter(name): parameter_info.initial_value(g, name, 0) for name in g.parameters}
    given |= {slots.input(name): array for name, array in inputs.items()}
    return reference.run(module, given | (state or {}))


def evaluate(g, tensors, inputs=None, **options):
    g = graph_info.snapshot(g)
    g.set_outputs(tensors)
    written = run_slots(g, inputs, **options)
    return [written[slots.output(index)] for index in range(len(tensors))]


class Bench:
    """Cases side by side in one graph. Each reads computed operands, and gets a random gradient.

    Output 0 is the loss, and output n + 1 is the result of case n.
    """

    def __init__(self, cases):
        self.g, self.cases, self.inputs = Graph(), cases, {}
        self.leaves, self.results, self.incoming, self.losses = [], [], [], []
        for number, case in enumerate(cases):
            self._add(number, case)
        self.g.set_outputs([sum(self.losses), *self.results])

    def _input(self, name, array):
        self.inputs[name] = array
        return self.g.input(name, array.shape, array.dtype)

    def _add(self, number, case):
        g, leaves, operands = self.g, {}, []
        for position, array in enumerate(case.operands):
            name = f"{number}.{position}"
            if array.dtype == np.float32:
                leaves[name] = g.parameter(name, array.shape, init=array * 2)
            operands.append(leaves[name] * 0.5 if name in leaves else self._input(name, array))
        result = case.ours(g, *operands)
        incoming = Draw(case.name)(*result.shape)
        self.losses.append(g.sum_all(g.cast(result, "float32") * self._input(f"{number}.incoming", incoming)))
        self.leaves.append(leaves)
        self.results.append(result)
        self.incoming.append(incoming)

    def expected(self):
        return run_slots(self.g, self.inputs, wrt=list(self.g.parameters))


def torch_case(torch, case, incoming):
    """The leaves, the result and the loss of one case of a Bench, in float64."""
    leaves, operands = [], []
    for array in case.operands:
        if array.dtype == np.float32:
            leaves.append(torch.tensor(array * 2, dtype=torch.float64, requires_grad=True))
            operands.append(leaves[-1] * 0.5)
        else:
            operands.append(torch.tensor(array, dtype=torch.bool if array.dtype == bool else torch.int64))
    result = case.theirs(torch, *operands)
    return leaves, result, (result.double() * torch.tensor(incoming).double()).sum()


def torch_gradients(torch, loss, leaves):
    if not loss.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)


def assert_close(actual, expected, tolerance, label):
    """Within `tolerance` of the largest expected value, or of 1."""
    actual, expected = np.asarray(actual, "float64"), np.asarray(expected, "float64")
    assert actual.shape == expected.shape, label
    assert np.isfinite(expected).all(), label
    atol = tolerance * max(np.abs(expected).max(), 1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, err_msg=label)
