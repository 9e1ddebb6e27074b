"""Bad input is refused where it is written, with the operator, what it got and the user's line."""

import numpy as np
import pytest

from gradkiln.frontend import initializers
from gradkiln.frontend.analysis import fault_info, graph_info, parameter_info
from gradkiln.frontend.graph import Graph
from gradkiln.ir.state import slots
from gradkiln.ir.support.errors import GradientError, GraphError, InputError, ShapeError

from support.operators import run_slots


def f(g, *shape, dtype="float32"):
    return g.input(f"x{len(g.inputs)}", shape, dtype)


def i(g, *shape):
    return f(g, *shape, dtype="int64")


SHAPE_ERRORS = {
    "input: the shape [0, 3] has an empty": lambda g: f(g, 0, 3),
    "input: the shape [-1, 3] has an empty or negative": lambda g: f(g, -1, 3),
    "input: the shape [2147483648] has more than 2,147,483,647 elements along": lambda g: f(g, 2**31),
    "input: the shape [4294967296, 4294967296] has more": lambda g: f(g, np.int64(2**32), np.int64(2**32)),
    "input needs sizes that are ints or names, but got 2.5": lambda g: f(g, 2.5),
    "input needs sizes that are ints or names, but got None": lambda g: f(g, None, 3),
    'input needs the dtype "float32", "int32" or "bool"': lambda g: f(g, 2, dtype="float64"),
    "input needs a name": lambda g: g.input([2], "x"),
    "parameter needs fixed sizes": lambda g: g.parameter("w", ["batch", 2]),
    "parameter needs initial values of shape [2, 3]": lambda g: g.parameter("w", [2, 3], np.ones((3, 2))),
    "parameter needs values that fit float32": lambda g: g.parameter("w", [1], [1e300]),
    "constant needs values that fit int32, but got 4294967296": lambda g: g.constant([1, 2**32]),
    "constant: the shape [0] has an empty": lambda g: g.constant([]),
    "constant: a list could not be read": lambda g: g.constant([[1], [2, 3]]),
    "random_int needs high - low": lambda g: g.random_int(3, 3, [2]),
    "add cannot broadcast [2, 3] with [4]": lambda g: f(g, 2, 3) + f(g, 4),
    "add cannot broadcast [batch] with [32]": lambda g: f(g, "batch") + f(g, 32),
    "add needs a tensor or an array of real numbers, but got None": lambda g: f(g, 2) + None,
    "where needs a tensor or an array of real numbers, but got the result of ==": lambda g: g.where(
        f(g, 2) == 0, 1.0, 2.0
    ),
    "mul needs a tensor or an array of real numbers, but got the result": lambda g: f(g, 2) * (i(g, 2) != 0),
    "mean needs a tensor or an array of real numbers, but got the result": lambda g: g.mean(
        np.arange(2) == i(g, 2)
    ),
    "add of float32[2097152, 1] and float32[2097152]: the shape": lambda g: f(g, 2**21, 1) + f(g, 2**21),
    "mul needs operands of one dtype (convert with g.cast), but got float32[2] and int32[2]": lambda g: (
        f(g, 2) * i(g, 2)
    ),
    "and needs only bool, but got int32[2] and int32[2]": lambda g: i(g, 2) & i(g, 2),
    "not needs only bool, but got float32[2]": lambda g: ~f(g, 2),
    "slice needs integers (choose by a mask with g.where), but got bool[2]": lambda g: f(g, 2)[f(g, 2) > 0],
    "attention needs dropout to be a finite number from 0 to 1": lambda g: g.attention(
        *[f(g, 1, 1, 2, 2)] * 3, dropout=2
    ),
    "mul needs a number that fits its int32 tensor": lambda g: i(g, 2) * 0.5,
    "mul needs a number that fits float32": lambda g: f(g, 2) * 1e40,
    "gelu needs float32 (convert with g.cast), but got int32[2]": lambda g: g.gelu(i(g, 2)),
    "swiglu of float32[2] and float32[3]": lambda g: g.swiglu(f(g, 2), f(g, 3)),
    "where needs a bool condition": lambda g: g.where(f(g, 2), 1, 2),
    "bias_add needs a bias that broadcasts": lambda g: g.bias_add(f(g, 4, 1), f(g, 3)),
    "dropout needs p to be a finite number from 0 to 1, but got 1.5": lambda g: g.dropout(f(g, 2), 1.5),
    "reshape needs a tensor that fills [4, -1], but got float32[2, 3]": lambda g: g.reshape(
        f(g, 2, 3), [4, -1]
    ),
    "reshape needs at most one -1": lambda g: g.reshape(f(g, 2, 3), [-1, -1]),
    "reshape of float32[6]: the shape [-2, -3]": lambda g: g.reshape(f(g, 6), [-2, -3]),
    "transpose needs each axis once": lambda g: g.transpose(f(g, 2, 3), [0, 0]),
    "concat needs one dtype and equal sizes": lambda g: g.concat([f(g, 2, 3), f(g, 2, 4)], 0),
    "concat needs a list of tensors": lambda g: g.concat([], 0),
    "split needs 2 equal parts": lambda g: g.split(f(g, 5), 2),
    "slice of float32[5]: the shape [0] has an empty": lambda g: f(g, 5)[3:3],
    "slice needs an index within axis 1 of float32[2, 3], but got 3": lambda g: f(g, 2, 3)[0, 3],
    "slice needs at most one ... and one index for each axis": lambda g: f(g, 2)[0, 0],
    "slice needs a step other than zero": lambda g: f(g, 2)[::0],
    "pad needs pads that are not negative": lambda g: g.pad(f(g, 5), (-1, 0)),
    "pad needs one (before, after) pair": lambda g: g.pad(f(g, 5, 5), (1, 1, 1, 1)),
    "broadcast_to needs a tensor that broadcasts to [1]": lambda g: g.broadcast_to(f(g, 5), [1]),
    "take of float32[5]: index -6 is out of range": lambda g: g.take(f(g, 5), [0, -6]),
    "embedding of float32[5, 2]: id 5 is out of range": lambda g: g.embedding([5], f(g, 5, 2)),
    "embedding needs integer ids and a 2-D table": lambda g: g.embedding(f(g, 3), f(g, 5, 2)),
    "scatter_add of float32[5] and int32[2] and float32[3]": lambda g: g.scatter_add(
        f(g, 5), i(g, 2), f(g, 3)
    ),
    "sum needs an axis of float32[2, 3], but got 2": lambda g: g.sum(f(g, 2, 3), 2),
    "mean needs each axis at most once": lambda g: g.mean(f(g, 2, 3), (1, -1)),
    "softmax needs an axis of float32[2], but got 1": lambda g: g.softmax(f(g, 2), 1),
    "matmul needs equal inner sizes, but got [2, 5, 3] @ [4, 7]": lambda g: f(g, 2, 5, 3) @ f(g, 4, 7),
    "matmul needs batch axes that broadcast": lambda g: f(g, 2, 5, 3) @ f(g, 3, 3, 7),
    "matmul_bt needs equal inner sizes, but got [5, 3] @ [3, 7].T": lambda g: g.matmul_bt(
        f(g, 5, 3), f(g, 3, 7)
    ),
    "layer_norm needs parameters of shape [3]": lambda g: g.layer_norm(f(g, 2, 3), f(g, 1)),
    "group_norm needs [batch, channels, ...] with channels": lambda g: g.group_norm(f(g, 2, 5, 3), 2),
    "batch_norm needs both running statistics": lambda g: g.batch_norm(
        f(g, 2, 3), running_mean=g.parameter("m", [3])
    ),
    "attention needs query heads that divide": lambda g: g.attention(
        f(g, 1, 3, 4, 2), *[f(g, 1, 2, 4, 2)] * 2
    ),
    "attention needs a bool mask": lambda g: g.attention(*[f(g, 1, 2, 4, 2)] * 3, mask=f(g, 4, 4)),
    "attention needs window to be": lambda g: g.attention(*[f(g, 1, 2, 4, 2)] * 3, window=0),
    "rope needs [..., seq, dim] with a fixed, even dim": lambda g: g.rope(f(g, 4, 3)),
    "kv_cache of float32[1, 1, 2, 3]: position 3 is out": lambda g: g.kv_cache("k", f(g, 1, 1, 2, 3), 3, 4),
    "conv2d needs NCHW and OIHW": lambda g: g.conv2d(f(g, 1, 3, 8, 8), f(g, 4, 2, 3, 3)),
    "conv2d needs a window that fits": lambda g: g.conv2d(f(g, 1, 3, 2, 8), f(g, 4, 3, 3, 3)),
    "conv2d needs stride to be": lambda g: g.conv2d(f(g, 1, 3, 8, 8), f(g, 4, 3, 3, 3), stride=0),
    "conv1d needs weights [out, channels / groups, length]": lambda g: g.conv1d(f(g, 1, 3, 8), f(g, 4, 2, 3)),
    "conv_transpose2d needs output_padding": lambda g: g.conv_transpose2d(
        *[f(g, 2, 2, 3, 3)] * 2, output_padding=1
    ),
    "max_pool_2d needs padding of at most half": lambda g: g.max_pool_2d(f(g, 1, 1, 4, 4), 2, padding=2),
    "avg_pool_2d needs a padded input that holds": lambda g: g.avg_pool_2d(f(g, 1, 1, 2, 4), 3),
    "cross_entropy_loss needs float32 labels of": lambda g: g.cross_entropy_loss(f(g, 4, 3), f(g, 4)),
    "cross_entropy_loss of float32[2, 3]: class 3 is out": lambda g: g.cross_entropy_loss(
        f(g, 2, 3), [-100, 3]
    ),
    "mse_loss needs float32 of equal shapes, but got float32[4, 1] and float32[4]": lambda g: g.mse_loss(
        f(g, 4, 1), f(g, 4)
    ),
    "l1_loss needs reduction to be": lambda g: g.l1_loss(f(g, 4), f(g, 4), reduction="avg"),
    "set_outputs needs a Tensor, but got 3": lambda g: g.set_outputs([3]),
    "set_outputs needs a list or dict of tensors": lambda g: g.set_outputs([]),
    "replace needs tensors of one shape": lambda g: g.replace(f(g, 2), f(g, 3)),
}


@pytest.mark.parametrize("message", SHAPE_ERRORS)
def test_bad_shapes_dtypes_and_options(message):
    with pytest.raises(ShapeError) as raised:
        SHAPE_ERRORS[message](Graph())
    problem, where = str(raised.value).split("\n")
    assert problem.startswith(message)
    assert where.startswith("  at test_graph_errors.py:")


def test_the_error_shows_the_line_and_leaves_the_graph_usable():
    g = Graph()
    h, w2 = f(g, 64, 784), f(g, 256, 10)
    with pytest.raises(ShapeError) as raised:
        h = h @ w2
    assert str(raised.value) == (
        "matmul needs equal inner sizes, but got [64, 784] @ [256, 10]\n"
        f"  at test_graph_errors.py:{raised.tb.tb_lineno}: h = h @ w2"
    )
    assert g.matmul_bt(h, h).shape == (64, 64)


def test_a_malformed_graph():
    g, other = Graph(), Graph()
    x, foreign = g.input("x", [2]), other.input("x", [2])
    for misuse in (lambda: x + foreign, lambda: g.set_outputs([foreign]), lambda: g.relu(foreign)):
        with pytest.raises(GraphError, match="belongs to another graph"):
            misuse()
    with pytest.raises(GraphError, match="already has an input named 'x'"):
        g.parameter("x", [2])
    g.parameter("w", [2])
    with pytest.raises(GraphError, match=r"no parameter matches 'v\*'; the graph has \['w'\]"):
        g.freeze("v*")
    with pytest.raises(GraphError, match="no outputs"):
        graph_info.inputs_needed(g, [0], True)
    with pytest.raises(GraphError, match="no value while the graph is built"):
        bool(x > 0)
    with pytest.raises(GradientError, match=r"one float32 number to differentiate, but got float32\[2\]"):
        g.grad(x, x)
    g.set_outputs([x])
    with pytest.raises(GradientError, match="the loss must be one float32 number"):
        run_slots(g, {"x": [1, 2]}, wrt=["w"])


def test_the_habits_of_eager_tensors_are_answered_with_what_to_write():
    g = Graph()
    x = f(g, "batch", 3)
    for name, advice in {"view": "g.reshape", "mean": "g.mean", "item": "session.run"}.items():
        with pytest.raises(AttributeError, match=f"no attribute '{name}'; use {advice}"):
            getattr(x, name)
    with pytest.raises(AttributeError, match=r"no attribute 'cuda'$"):
        x.cuda()
    for tensor in (x, g.sum(x)):
        with pytest.raises(GraphError, match="first axis of fixed size"):
            list(tensor)
    with pytest.raises(GraphError, match="no values for `in`"):
        assert 0 in x[0]


def test_bad_initializers():
    g = Graph()
    g.parameter("w", [2, 3], init=lambda generator, shape: np.zeros((3, 2)))
    with pytest.raises(
        ShapeError, match=r"parameter 'w' needs initial values of shape \[2, 3\].*\n  at test"
    ):
        parameter_info.initial_value(g, "w", 0)
    with pytest.raises(ShapeError, match=r"^normal needs std to be"):
        initializers.normal(-1)


def test_ids_that_are_inputs_are_checked_on_the_host():
    g = Graph()
    labels = g.input("labels", [2, 2], "int64")
    g.set_outputs([g.cross_entropy_loss(f(g, 4, 3), g.reshape(labels, [4]))])
    fault_info.check_ids(g, "labels", np.array([[0, 2], [-100, 1]]), {})
    for bad in (3, -1, 2**32):
        with pytest.raises(InputError, match=rf"'labels': class {bad} is out of range.*0 to 2.*\n  at test"):
            fault_info.check_ids(g, "labels", np.array([[0, bad], [-100, 1]]), {})
    assert slots.FAULT not in run_slots(g, {"labels": [[0, 0], [0, 0]], "x1": np.zeros((4, 3))})


def test_computed_ids_set_the_fault_code():
    g = Graph()
    tokens, table = g.input("tokens", [3], "int32"), g.parameter("table", [5, 4], init=1)
    rows = g.embedding(tokens[:-1], table)
    g.set_outputs([g.cross_entropy_loss(rows, tokens[1:])])

    def fault(tokens, **options):
        return int(run_slots(g, {"tokens": tokens}, **options)[slots.FAULT])

    assert fault([4, 3, -100]) == 0
    assert fault([4, 3, 3], state={slots.FAULT: 1}) == 1
    assert "id is out of range: it must be from 0 to 4 for embedding" in fault_info.fault_message(
        g, fault([-1, 0, 0])
    )
    assert "g.cross_entropy_loss(rows" in fault_info.fault_message(g, fault([0, 0, 4]))


@pytest.mark.parametrize(
    ("image", "weights", "groups", "shown"),
    [
        ((1, 6, 9, 9), (8, 2, 3, 3), 4, "groups=4, but got float32[1, 6, 9, 9] and float32[8, 2, 3, 3]"),
        ((1, 8, 8, 3), (4, 3, 3, 3), 1, "channels-last image by [0, 3, 1, 2]), but got float32[1, 8, 8, 3]"),
    ],
)
def test_a_convolution_shows_the_channels_that_do_not_fit(image, weights, groups, shown):
    g = Graph()
    with pytest.raises(ShapeError) as raised:
        g.conv2d(f(g, *image), f(g, *weights), groups=groups)
    assert shown in str(raised.value)
