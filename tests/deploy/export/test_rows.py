import re

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.deploy.export.combinations import Combinations
from gradkiln.deploy.export.signature import Signature
from gradkiln.deploy.module.routes import cheapest_pieces

from support.operators import evaluate


def weight(g, *shape):
    return g.parameter(f"w{len(g.parameters)}", shape, init=np.random.default_rng(0).normal(size=shape))


def statistics(g):
    return [g.parameter(name, [4], init=1.0, trainable=False) for name in ("mean", "var")]


def looked_up(g, x, rows, columns, stride=96):
    """From the flattened `x`, as the importers read `x[rows, columns]`."""
    n, flat = x.shape[0], g.reshape(x, [-1])
    return g.take(flat, g._positions(rows, n) * stride + g._positions(columns, 96))


def largest(g, x):
    return g.argmax(x[:, 0], -1)


# Each takes [n, 4, 4, 6].
APART = {
    "linear": lambda g, x, n: g.gelu(x @ weight(g, 6, 3) + weight(g, 3)),
    "rows as columns": lambda g, x, n: weight(g, 2, 96) @ g.transpose(g.reshape(x, [n, 96])),
    "batched product": lambda g, x, n: g.matmul_bt(x, x),
    "flattened": lambda g, x, n: g.reshape(x, [-1, 3]),
    "time major and back": lambda g, x, n: g.reshape(
        g.tanh(g.reshape(g.transpose(x, [1, 0, 2, 3]), [-1, 6])), [4, n, 24]
    ),
    "convolutions": lambda g, x, n: g.max_pool_2d(
        g.conv_transpose2d(g.conv2d(x, weight(g, 2, 4, 3, 3)), weight(g, 2, 3, 2, 2)), 2
    ),
    "norms": lambda g, x, n: g.layer_norm(g.group_norm(g.batch_norm(x, None, None, *statistics(g)), 2)),
    "attention": lambda g, x, n: g.attention(g.rope(x), x, x, causal=True, mask=x[..., :4] > -1),
    "moved about": lambda g, x, n: g.pad(g.concat([x[:, ::-1], x], 2), [(0, 0), (1, 0), (0, 0), (0, 2)]),
    "ids": lambda g, x, n: g.embedding(g.argmax(x, -1), weight(g, 6, 2)),
    "taken and scattered": lambda g, x, n: g.scatter_add(x, [0, 0], g.take(x, [3, 1], 1), 1),
    "dropout": lambda g, x, n: g.softmax(g.dropout(x, 0.5), 1),
    "upsampled": lambda g, x, n: g.upsample_2x(x),
    "its own entries": lambda g, x, n: looked_up(g, x, g._iota(n, 1), [5, -1, 0]),
    "its own entries by value": lambda g, x, n: looked_up(g, x, g._iota(n)[:, None], largest(g, x) - 3),
    "its own rows": lambda g, x, n: g.take(x, g._iota(n), 0),
}
MIXED = {
    "mean": lambda g, x, n: x - g.mean(x, 0),
    "softmax": lambda g, x, n: g.softmax(x, 0),
    "batch statistics": lambda g, x, n: g.batch_norm(x),
    "pairs": lambda g, x, n: g.matmul_bt(x[:, 0, 0], x[:, 0, 0]),
    "covariance": lambda g, x, n: g.matmul_at(x[:, 0, 0], x[:, 0, 0]),
    "outer sum": lambda g, x, n: x[:, None] + x[None],
    "reversed": lambda g, x, n: x[::-1],
    "shifted": lambda g, x, n: g.concat([x[1:], x[:1]]),
    "padded": lambda g, x, n: g.pad(x, 1),
    "stacked": lambda g, x, n: g.concat([x, x]),
    "tiled": lambda g, x, n: g.tile(x, [2, 1, 1, 1]),
    "read across": lambda g, x, n: g.sum(g.reshape(x, [96, n]), 0),
    "interleaved": lambda g, x, n: g.reshape(g.transpose(x, [1, 0, 2, 3]), [-1, 6]),
    "two orders": lambda g, x, n: g.reshape(x, [-1, 6]) + g.reshape(g.transpose(x, [1, 0, 2, 3]), [-1, 6]),
    "gathered": lambda g, x, n: g.take(x, g.argmax(x[:, 0, 0, :2], -1), 0),
    "attending across": lambda g, x, n: g.attention(*[g.transpose(x, [2, 1, 0, 3])] * 3),
    "turned by place": lambda g, x, n: g.rope(x[:, 0, 0]),
    "convolved across": lambda g, x, n: g.conv2d(g.transpose(x, [2, 1, 0, 3]), weight(g, 2, 4, 3, 3), 1, 1),
    "a weight for each": lambda g, x, n: x[:, 0, 0] + weight(g, 9, 6)[:n],
    "shared noise": lambda g, x, n: x + g.random_normal([6]),
    "gradient": lambda g, x, n: g.grad(g.mean(x * x), x),
    "its number": lambda g, x, n: largest(g, x) + g._iota(n, 1),
    "the entries of the row before": lambda g, x, n: looked_up(g, x, g._iota(n, 1) + -1, largest(g, x)),
    "the first row's entries": lambda g, x, n: looked_up(g, x, g._iota(n, 1) * 0, largest(g, x)),
    "entries at another stride": lambda g, x, n: looked_up(g, x, g._iota(n, 1), largest(g, x), 48),
    "entries past its own": lambda g, x, n: g.take(x, g._iota(n, 1) * 96 + g._positions(largest(g, x), 97)),
    "entries that another row chose": lambda g, x, n: looked_up(g, x, g._iota(n, 1), largest(g, x)[:, 0]),
    "entries of a transpose": lambda g, x, n: looked_up(
        g, g.reshape(g.transpose(x), [n, 96]), g._iota(n, 1), [0]
    ),
    "a weight by its number": lambda g, x, n: x[:, 0, 0] + g.embedding(g._iota(n), weight(g, 9, 6)),
}


def graph_of(build, rows):
    g = gk.Graph()
    x = g.input("x", [rows, 4, 4, 6])
    g.set_outputs([build(g, x, x.shape[0])])
    return g


@pytest.mark.parametrize("rows", ["batch", 4])
@pytest.mark.parametrize("name", APART)
def test_rows_that_are_apart_give_the_same_in_pieces(name, rows):
    signature = Signature(graph_of(APART[name], rows), None)
    assert signature.batch == "batch", signature.interactions
    g, x = graph_of(APART[name], "batch"), np.random.default_rng(1).normal(size=(5, 4, 4, 6))
    whole, *parts = (evaluate(g, g.outputs, {"x": part}, training=False)[0] for part in (x, x[:2], x[2:]))
    np.testing.assert_allclose(np.concatenate(parts, signature.outputs[0].batch_axis), whole, atol=1e-9)


@pytest.mark.parametrize("rows", ["batch", 4, 5])
@pytest.mark.parametrize("name", MIXED)
def test_rows_that_interact_are_found(name, rows):
    signature = Signature(graph_of(MIXED[name], rows), None)
    assert signature.batch is None
    assert re.match(r"\w+ at test_rows.py:", signature.interactions["batch"])


def test_a_value_that_is_broadcast_to_the_batch_keeps_rows_apart():
    g = graph_of(lambda g, x, n: g.concat([g.broadcast_to(weight(g, 1, 4, 6), [n, 1, 4, 6]), x], 1), "batch")
    assert Signature(g, None).batch == "batch"


def test_the_number_of_rows_as_a_value_is_an_interaction():
    signature = Signature(graph_of(lambda g, x, n: x / n, "batch"), None)
    assert "depends on that size" in signature.interactions["batch"]


@pytest.mark.parametrize(("shape", "batch"), [(["seq", "batch"], "batch"), (["b", "a"], "b")])
def test_of_two_sizes_that_could_be_padded_one_is(shape, batch):
    g = gk.Graph()
    g.set_outputs([g.exp(g.input("x", shape))])
    assert Signature(g, None).batch == batch


def test_one_fixed_row_shows_nothing():
    assert Signature(graph_of(MIXED["softmax"], 1), None).batch is None


def sizes_built(signature, sizes=None, seen=()):
    return [each.sizes for each in Combinations(signature, sizes, seen=seen).found]


def test_a_loss_among_the_outputs_is_named_as_the_reason_for_needing_sizes():
    g = gk.Graph()
    scores = g.relu(g.input("x", ["batch", 3]))
    g.set_outputs([g.cross_entropy_loss(scores, g.input("labels", ["batch"], dtype="int32")), scores])
    with pytest.raises(gk.InputError, match=r"a loss, choose the others \(outputs="):
        sizes_built(Signature(g, None))
    assert sizes_built(Signature(g, [1])) == [{"batch": n} for n in (1, 8, 32)]


def test_a_language_model_pads_its_batch_and_not_its_sequence():
    g = gk.Graph()
    model = gk.models.Gpt2(g, gk.models.Gpt2Config(11, context=8, layers=1, width=8, heads=2))
    g.set_outputs([model(g.input("ids", ["batch", "seq"], dtype="int32"))])
    signature = Signature(g, None)
    assert (signature.batch, list(signature.interactions)) == ("batch", ["seq"])
    assert sizes_built(signature, {"seq": 4}) == [{"batch": n, "seq": 4} for n in (1, 8, 32)]
    assert sizes_built(signature, {"batch": 2}, seen=[{"batch": 5, "seq": 3}]) == [{"batch": 2, "seq": 3}]
    assert len(sizes_built(signature, [{"batch": 1, "seq": [2, 8]}, {"batch": 4, "seq": 2}])) == 3
    for sizes, message in [
        (None, "give the values of the size 'seq'"),
        ({"sqe": 4}, "did you mean 'seq'"),
        ({"seq": 0}, "at least 1"),
        ({"seq": []}, "needs values"),
        ({"seq": np.array(4)}, "must be an integer"),
        ({"seq": range(1, 10**9)}, "at most 256"),
        ([1, 2], "sizes takes"),
    ]:
        with pytest.raises(gk.InputError, match=message):
            sizes_built(signature, sizes)


@pytest.mark.parametrize(
    ("rows", "pieces"),
    [(1, {1: 1}), (3, {8: 1}), (9, {8: 1, 1: 1}), (30, {32: 1}), (64, {32: 2}), (101, {32: 3, 8: 1})],
)
def test_the_pieces_waste_little(rows, pieces):
    assert cheapest_pieces(rows, [8, 1, 32]) == pieces
