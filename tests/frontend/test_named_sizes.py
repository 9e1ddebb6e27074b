"""A graph over named sizes must compute what the same code does over fixed ones."""

import itertools
import operator

import numpy as np
import pytest

from gradkiln.frontend.analysis import size_info
from gradkiln.frontend.graph import Graph
from gradkiln.frontend.sizes import named, resolve
from gradkiln.ir.support.errors import InputError, ShapeError

from support.operator_cases import Draw
from support.operators import evaluate


def test_size_arithmetic_agrees_with_ints():
    rng, values = np.random.default_rng(0), {"a": 7, "b": 12}
    operators = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
    for _ in range(150):
        pool = [(named("a"), 7), (named("b"), 12), (2, 2), (3, 3)]
        for _ in range(5):
            (x, m), (y, n) = (pool[k] for k in rng.integers(len(pool), size=2))
            apply = operators[rng.integers(5 if n else 3)]
            pool.append((apply(x, y), apply(m, n)))
            assert resolve(pool[-1][0], values) == pool[-1][1]


def test_equal_sizes_are_known_to_be_equal():
    g = Graph()
    x = g.input("x", ["batch", "seq", 6])
    batch, seq, _ = x.shape
    assert x.shape == ("batch", "seq", 6)
    assert g.reshape(g.reshape(x[:, 1:], [-1, 6]), [batch, seq - 1, -1, 3]).shape == (batch, seq - 1, 2, 3)
    assert g.concat([x[:, :1], x[:, :-1]], 1).shape == x.shape
    assert g.split(g.concat([x, x]), 2)[1].shape == x.shape
    assert str(g.tile(x[:, ::2], [2, 1, 1]).shape) == "(2*batch, ((seq + 1) // 2), 6)"


def everything(g, batch, seq):
    x, ids = g.input("x", [batch, seq, 4]), g.input("ids", [batch, seq], "int32")
    table = g.parameter("table", [9, 4], init=Draw("table")(9, 4))
    h = x + table[: x.shape[1]] + g.embedding(ids, table)
    heads = g.rope(g.transpose(g.reshape(h, [batch, seq, 2, -1]), [0, 2, 1, 3]))
    image = g.conv2d(heads, Draw("w")(3, 2, 3, 1), stride=(2, 1), padding=(1, 0))
    tensors = [
        g.cross_entropy_loss(g.matmul_bt(h, table)[:, :-1], ids[:, 1:], label_smoothing=0.1),
        g.attention(heads, heads, heads, causal=True),
        g.upsample_2x(g.max_pool_2d(g.batch_norm(image), 3, 2, 1)),
        g.conv_transpose2d(heads, Draw("w")(2, 1, 3, 3), stride=2),
        g.group_norm(heads, 2),
        g.var(h, (0, 1), ddof=1) / x.shape[0],
        g.softmax(g.matmul_bt(h, h)),
        g.reshape(g.concat([h, g.pad(h, [(0, 0), (1, 2), (0, 0)])], 1), [-1]),
        g.tile(h[-1, ::-2], [batch, 2]),
        g.take(h, [0, -1], 1),
        g.argmax(h, 1),
        g.dropout(h, 0.5),
    ]
    total = sum(g.sum(g.sin(g.cast(tensor, "float32"))) for tensor in tensors)
    return [*tensors, *g.grad(total, [x, table])]


@pytest.mark.parametrize(("batch", "seq"), [(1, 2), (3, 7), (2, 8)])
def test_named_and_fixed_sizes_agree(batch, seq):
    inputs = {"x": Draw("x")(batch, seq, 4), "ids": Draw("ids").ids(0, 9, batch, seq)}
    g, fixed = Graph(), Graph()
    results = evaluate(g, everything(g, "batch", "seq"), inputs)
    for actual, expected in zip(results, evaluate(fixed, everything(fixed, batch, seq), inputs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9, strict=True)


def test_slices_agree_with_numpy():
    array, ends = np.arange(7.0), [None, 0, 2, 6, -1, -3]
    parts = [
        slice(*part) for part in itertools.product(ends, ends, [1, 2, -1, -3]) if array[slice(*part)].size
    ]
    for size, more in ((7, [slice(-20, 20), slice(20, -20, -2)]), ("n", [])):
        g = Graph()
        x = g.input("x", [size])
        results = evaluate(g, [x[part] for part in parts + more], {"x": array})
        assert [result.tolist() for result in results] == [array[part].tolist() for part in parts + more]


LATE_ERRORS = {
    r"slice: positions 0 to 4 do not fit axis 0 of \[3, 3\]": lambda g, x: x[:5],
    "slice: positions -1 to -1 do not fit": lambda g, x: x[-4],
    r"slice: the shape \[0, 3\] has an empty": lambda g, x: x[3:],
    r"reshape needs as many elements as \[4, 2\]": lambda g, x: g.reshape(x, [-1, 2]),
    "pad needs a pad of -n . 2 that is not negative": lambda g, x: g.pad(x, [(0, 2 - x.shape[0]), (0, 0)]),
    "var needs more than ddof=3 values": lambda g, x: g.var(x, 0, ddof=3),
    "split: ": lambda g, x: g.split(x, 2)[0],
    "take: index 3 is out of range": lambda g, x: g.take(x, [3], 0),
    "tile: the shape .* has more than": lambda g, x: g.tile(x, [2**29, 2**9]),
    "no input gives the named size 'other'": lambda g, x: g.random_normal(["other"]),
}


@pytest.mark.parametrize("message", LATE_ERRORS)
def test_what_only_the_real_sizes_show(message):
    g = Graph()
    y = LATE_ERRORS[message](g, g.input("x", ["n", 3]))
    with pytest.raises(ShapeError, match=rf"{message}.*\(with n=3\)\n  at test_named_sizes.py"):
        evaluate(g, [y], {"x": np.zeros((3, 3))})


def test_sizes_come_from_the_arrays():
    g = Graph()
    g.input("x", ["batch", 4])
    g.input("ids", ["batch", "seq"], "int32")
    g.input("labels", ["batch"], "int32")
    assert size_info.match_sizes(g, {"ids": (15,), "x": (12,)}) == {"batch": 3, "seq": 5}
    refused = {
        r"'x' needs the shape \[batch, 4\], but got \[4, 3\]": {"x": (4, 3)},
        r"'x' needs the shape \[batch, 4\], but got \[13\]": {"x": (13,)},
        r"'x' needs the shape \[batch, 4\], but got \[0, 4\]": {"x": (0, 4)},
        r"'ids' needs the shape \[batch, seq\], but got \[6\]": {"ids": (6,)},
        r"'labels' .* with batch=3 from input 'x', but got \[2\]": {"x": (3, 4), "labels": (2,)},
        r"no input named 'y'; the graph has \['x', 'ids', 'labels'\]": {"y": (1,)},
    }
    for message, shapes in refused.items():
        with pytest.raises(InputError, match=message):
            size_info.match_sizes(g, shapes)
