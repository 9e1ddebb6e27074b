"""The reader from ATen operators, apart from `torch.export`."""

import math

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional

import gradkiln as gk
from gradkiln.frontend.importers.common.refusals import Refusals
from gradkiln.frontend.importers.pytorch.aten.reader import Reader

from support.aten import assert_reads_alike, read

aten = torch.ops.aten


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def whole(x):
    return (x * 3).long()


FUNCTIONS = {
    "products": lambda x, y: (x @ y.T, torch.addmm(x[:, :1], x, y.T, beta=0, alpha=2), F.linear(x, y[0])),
    "whole products": lambda x, y: (whole(x) @ whole(y).T, whole(x) @ whole(y)[0]),
    "constant": lambda x, y: x * torch.tensor([1.0, 2, 3, 4, 5]),
    "inverses": lambda x, y: (x.atan2(y), x.atan(), x.asinh(), (x * 0.3).asin(), (x * 0.3).acos()),
    "areas": lambda x, y: ((x * 0.3).atanh(), (x * x + 1.5).acosh(), x.expm1(), whole(x).atan()),
    "origin": lambda x, y: (x - x.round()).mul(0).atan2(y * 0).sin(),
    "remainders": lambda x, y: (x % y, x.fmod(y), x % 0.3, 2.5 % y.detach(), whole(x) % 0.7, whole(x) % 4),
    "quotients": lambda x, y: [x.div(y, rounding_mode=mode) for mode in ("floor", "trunc", None)],
    "rounding": lambda x, y: [f(z) for f in (torch.round, torch.ceil, torch.sign) for z in (x, whole(x))],
    "scalars": lambda x, y: (aten.add.Scalar(x, 2, 3), aten.sub.Scalar(x, 2), aten.div.Scalar(x, 3)),
    "soft targets": lambda x, y: F.cross_entropy(x, y.softmax(1), label_smoothing=0.1),
    "ranking": lambda x, y: F.margin_ranking_loss(x, y, y.sign(), 0.2),
    "logic": lambda x, y: (
        x.relu().logical_and(whole(y)),
        x.relu().logical_not(),
        (x > 0).logical_xor(y > 0),
    ),
    "moments": lambda x, y: (torch.var_mean(x, 1), x.var(0, correction=0.5), torch.std_mean(y)),
    "low norms": lambda x, y: [torch.linalg.vector_norm(x, order, 1) for order in (0, 0.5, -1)],
    "positions": lambda x, y: (x.argmin(), x.argmax(1, True), (x > 0).max(0)),
    "norms": lambda x, y: (F.layer_norm(x, (5,), y[0], y[1]), F.group_norm(x.T[None], 1, y[0], y[1])),
    "movement": lambda x, y: (x.flip(0, -1), x.select_scatter(y[:, 0], 1, -2), x.T.triu(1)),
    "writes inside": lambda x, y: F.pad(x[None], (1, 2), "circular"),
    "inner pads": lambda x, y: [F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate")],
    "no axes": lambda x, y: [
        f(x[0, 0], -1) for f in (torch.softmax, torch.cumsum, torch.max, torch.argmin, torch.prod, torch.sort)
    ],
    "picks of no axes": lambda x, y: [
        f(x[0, 0], 0, torch.tensor(index)) for f in (torch.gather, torch.index_select) for index in (0, [0])
    ],
    "no elements": lambda x, y: (
        x[:, :0].sum(1),
        x[:0].prod(),
        x[:, :0] @ y.T[:0],
        (x[:0] > 0).all(0),
        x[:0] * 2,
    ),
    "parts of nothing": lambda x, y: (F.pad(x[:0], (0, 0, 1, 1), value=2), x.split([0, 3]), x[:0].sort()),
    "no writes": lambda x, y: x.index_add(0, torch.zeros(0, dtype=torch.long), y[:0]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_of_two_matrices(name):
    assert_reads_alike(FUNCTIONS[name], drawn(3, 5), drawn(3, 5, seed=1))


def test_a_quotient_that_rounds_up_to_a_whole_number_is_still_below_it():
    pair = torch.tensor([1.0, -1.0, 3.0, 0.5]), torch.tensor([0.1, 0.1, -math.inf, 0.0])
    assert_reads_alike(lambda x, y: x.div(y, rounding_mode="floor"), *pair)


def test_what_follows_from_a_refused_value_is_not_listed():
    with pytest.raises(gk.GraphError, match="two real tensors") as caught:
        read(lambda x: (torch.complex(x, x) * 2).abs(), drawn(3))
    assert str(caught.value).count("complex tensors") == 1


def test_a_graph_that_writes_in_place_is_refused():
    library = torch.library.Library("reader_test", "FRAGMENT")
    library.impl(library.define("clear(Tensor(a!) x) -> ()"), lambda x: None, "CompositeExplicitAutograd")
    for write in (aten.zero_.default, torch.ops.reader_test.clear.default):
        graph, refusals = torch.fx.Graph(), Refusals()
        x = graph.placeholder("x")
        graph.call_function(write, (x,))
        graph.output([x])
        g = gk.Graph()
        Reader(g, refusals, {}, {}).read(torch.fx.GraphModule({}, graph), {x: g.input("x", [2])}, [x])
        with pytest.raises(gk.GraphError, match="writes in place"):
            refusals.raise_if_any("the function")
