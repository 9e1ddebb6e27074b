"""The operators' values and gradients on the NumPy reference, against PyTorch and finite differences."""

import numpy as np
import pytest

from gradkiln.frontend.graph import Graph
from gradkiln.ir.ops import OPS, words
from gradkiln.ir.state import slots

from support.operator_cases import GROUPS, SIZES, Draw, cases
from support.operators import Bench, assert_close, evaluate, run_slots, torch_case, torch_gradients

# Everything is float64 but the constants, such as the rotary tables.
TOLERANCE = 3e-7


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("group", GROUPS)
def test_values_and_gradients_match_pytorch(group, size):
    torch = pytest.importorskip("torch")
    bench = Bench(cases(group, size))
    ours = bench.expected()
    for n, case in enumerate(bench.cases):
        leaves, result, loss = torch_case(torch, case, bench.incoming[n])
        assert bench.results[n].shape == result.shape, case.name
        assert (bench.results[n].dtype == "float32") == result.is_floating_point(), case.name
        assert_close(ours[slots.output(n + 1)], result.detach(), TOLERANCE, case.name)
        for name, expected in zip(bench.leaves[n], torch_gradients(torch, loss, leaves), strict=True):
            assert_close(ours[slots.gradient(name)], expected.detach(), TOLERANCE, f"{case.name} d{name}")


@pytest.mark.parametrize("group", GROUPS)
def test_second_derivatives_match_pytorch(group):
    torch = pytest.importorskip("torch")
    bench = Bench(cases(group, "prime"))
    g, ours, theirs = bench.g, [], []
    for n, case in enumerate(bench.cases):
        leaves, result, loss = torch_case(torch, case, bench.incoming[n])
        pytorch_has_none = case.name.startswith("grid_sample") and torch.__version__ < "2.13"
        if not loss.requires_grad or pytorch_has_none:
            continue
        # Squaring makes the incoming gradient depend on the operands, so linear rules are tested too.
        tensors = list(bench.leaves[n].values())
        first = g.grad(g.sum_all(bench.results[n] ** 2 * bench.incoming[n]), tensors)
        ours += g.grad(sum(g.sum_all(x * Draw("second")(*x.shape)) for x in first), tensors)
        first = torch_gradients(torch, (result**2 * torch.tensor(bench.incoming[n])).sum(), leaves)
        probe = sum((x * torch.tensor(Draw("second")(*x.shape))).sum() for x in first)
        theirs += [(case.name, x.detach()) for x in torch_gradients(torch, probe, leaves)]
    for actual, (name, expected) in zip(evaluate(g, ours, bench.inputs), theirs, strict=True):
        assert_close(actual, expected, TOLERANCE, name)


@pytest.mark.parametrize("group", ["matmul", "norm", "attention", "shape"])
def test_gradients_match_finite_differences(group):
    bench, step = Bench(cases(group, "odd")), 1e-6
    gradients = bench.expected()
    moves = {}
    for case, leaves in zip(bench.cases, bench.leaves, strict=True):
        for name in leaves:
            start = case.operands[int(name.split(".")[1])].astype("float64") * 2
            moves[name] = start, Draw(name)(*start.shape).astype("float64")

    def losses(distance):
        state = {slots.parameter(name): start + distance * way for name, (start, way) in moves.items()}
        return np.array(evaluate(bench.g, bench.losses, bench.inputs, state=state))

    slopes = (losses(step) - losses(-step)) / (2 * step)
    for case, leaves, slope in zip(bench.cases, bench.leaves, slopes, strict=True):
        predicted = sum((gradients[slots.gradient(name)] * moves[name][1]).sum() for name in leaves)
        assert_close(predicted, slope, 1e-6, case.name)


def test_third_derivatives_of_pooling_and_convolution_match_pytorch():
    torch = pytest.importorskip("torch")
    fn, r, g = torch.nn.functional, Draw("third"), Graph()
    arrays = r(2, 2, 7, 5), r(3, 2, 3, 2)
    ours = [g.parameter(name, array.shape, init=array) for name, array in zip("xw", arrays, strict=True)]
    theirs = [torch.tensor(array).double().requires_grad_() for array in arrays]
    y = g.mean(g.tanh(g.avg_pool_2d(g.conv2d(*ours, padding=1), 3, 2, 1)))
    z = fn.avg_pool2d(fn.conv2d(*theirs, padding=1), 3, 2, 1).tanh().mean()
    for _ in range(3):
        y = sum(g.sum(x * x) for x in g.grad(y, ours))
        z = sum((x * x).sum() for x in torch_gradients(torch, z, theirs))
    np.testing.assert_allclose(evaluate(g, [y])[0], z.item(), rtol=1e-9)


def test_the_cases_cover_every_method():
    used = {x._operator for group in GROUPS for x in Bench(cases(group, "one")).g._values}
    public = {name for name in dir(Graph) if not name.startswith("_")}
    of_the_graph = {
        "inputs",
        "outputs",
        "parameters",
        "set_outputs",
        "scope",
        "scan",
        "full_precision",
        "freeze",
        "unfreeze",
        "replace",
        "grad",
        "custom_gradient",
    }
    with_state = {"dropout", "kv_cache", "random_int", "random_normal", "random_uniform"}
    assert public - used == of_the_graph | with_state


def test_only_collectives_and_operators_with_no_floats_lack_a_rule():
    leaves = {"slot", "constant", "full", "iota", "grad"}
    not_float = {"greater", "less", "equal", "and", "or", "not", "quotient", "remainder", "random_bits"}
    not_float |= {"pair_kept"}
    collectives = {"all_reduce", "reduce_scatter", "all_gather"}
    without = {name for name, op in OPS.items() if op.gradient is None}
    ordering = {"sort_key", "sort", "merge", "search"}
    on_words = {op.name for op in words.OPS}
    assert without == leaves | on_words | not_float | ordering | collectives | {"sweep", "resume"}


def test_no_comparison_holds_for_a_nan():
    g = Graph()
    x = g.constant(np.array([np.nan, 0, 1, 2], "float32"))
    at_most, at_least, both = evaluate(g, [x <= 1, np.ones(4) <= x, np.array([1, 1, 1, 0], bool) & (x >= 1)])
    assert (at_most.tolist(), at_least.tolist(), both.tolist()) == ([0, 1, 1, 0], [0, 0, 1, 1], [0, 0, 1, 0])


def test_nan_stays_visible():
    g = Graph()
    x = g.constant(np.array([[[[1, np.nan], [3, 2]]]], "float32"))
    tensors = [g.relu(x), g.clip(x, 0, 2), g.max(x), g.max_pool_2d(x, 2), g.softplus(x), g.leaky_relu(x)]
    g.set_outputs([g.argmax(x), *tensors])
    position, *results = run_slots(g).values()
    assert position == 1
    assert all(np.isnan(result).sum() == 1 for result in results)
