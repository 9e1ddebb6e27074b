"""Which ONNX operators are read, and how.

TVM converts those of BY_TVM. For the others here it has no converter, or one that gives wrong values or
gradients, fails on named sizes, or makes a kernel where Graph needs an operator. Where a converter
gives None, the standard's own definition of the operator serves.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ....ir.ops.base import broadcast
from ...arguments import as_axis
from ...sizes import names_in
from ...tensor import Tensor
from ..common import arithmetic, indexing
from ..common.refusals import refuse_unless
from ..common.values import Value, dtype_of, is_empty, vector_of
from .layers import LAYERS
from .node import Node, dtype_numbered

BY_TVM = """
    Abs Add And ArgMax ArgMin BiasGelu Ceil Cos Cosh DepthToSpace Div Equal Erf Exp FastGelu Flatten Floor
    Gelu GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GroupNormalization
    Hardmax IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mod Mul Neg Not Or Reciprocal
    Relu Round Shrink Sigmoid Sign Sin Sinh Softmax Softsign Sqrt Sub Sum Tan Tanh ThresholdedRelu Transpose
    Where Xor
""".split()  # noqa: SIM905

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_OF_NOTHING = {
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare"), 0),
    **dict.fromkeys(("ReduceLogSum", "ReduceLogSumExp", "ReduceMax"), -math.inf),
    "ReduceMin": math.inf,
    "ReduceProd": 1,
}


def _constant(n: Node) -> Value:
    (name,) = n.attrs
    refuse_unless(
        name in ("value", "value_float", "value_floats", "value_int", "value_ints"),
        f"{name} is not supported",
    )
    return np.asarray(n.attrs[name], "float32" if "float" in name else "int64" if "int" in name else None)


def _cast(n: Node, dtype: str) -> Value:
    return n.inputs[0] if dtype_of(n.inputs[0]) == dtype else n.g.cast(n.tensor(0), dtype)


def _clip(n: Node) -> Tensor:
    x, low, high = n.tensor(0), n.attrs.get("min", n.optional(1)), n.attrs.get("max", n.optional(2))
    return x if low is None and high is None else n.g.clip(x, low, high)


def _is_inf(n: Node) -> Tensor:
    g, x = n.g, n.tensor(0)
    wanted = g.where(x > 0.0, n.attrs.get("detect_positive", 1), g.scalar(n.attrs.get("detect_negative", 1)))
    return g.equal(g.abs(x), math.inf) & (wanted > 0.0)


def _log_softmax(n: Node) -> Tensor:
    """The standard asks for log-probabilities that keep their precision near zero."""
    if n.opset < 13:
        return n.by_tvm()
    g, x, axis = n.g, n.tensor(0), n.attrs.get("axis", -1)
    shifted = g._shifted(x, axis)
    largest = g.equal(shifted, 0.0)
    others = g.sum(g.where(largest, 0.0, g.exp(shifted)), axis, True)
    ties = g.sum(g.cast(largest, "float32"), axis, True) - 1.0
    return g._emit("surrogate", shifted - g._emit("log1p", others + ties), g.log_softmax(x, axis))


def _reduce(n: Node) -> Any:
    """TVM skips the whole operator where it should only reduce over no axes."""
    axes, over_none = n.setting("axes", 1), n.attrs.get("noop_with_empty_axes")
    if is_empty(n.inputs[0]) and n.op in _OF_NOTHING and not (over_none and not axes):
        x, keepdims = n.inputs[0], bool(n.attrs.get("keepdims", 1))
        shape = x.sum(tuple(axes) if axes else None, keepdims=keepdims).shape
        refuse_unless(x.dtype.kind != "i", "a tensor with no elements is not supported")
        return np.full(shape, _OF_NOTHING[n.op] if x.dtype.kind == "f" else _OF_NOTHING[n.op] > 0, x.dtype)
    if over_none and not axes:
        n.inputs, n.attrs["keepdims"], axes = [n.tensor(0)[..., None]], 0, [-1]
    n.inputs, n.opset = [n.tensor(0), np.array(axes or [], "int64")], max(n.opset, 18)
    if n.op == "ReduceLogSumExp":
        return _log_sum_exp(n, axes or None)
    if n.op == "ReduceL2" and (x := n.tensor(0)).dtype == "float32":
        return arithmetic.root(n.g, n.g.sum(x * x, axes or None, bool(n.attrs.get("keepdims", 1))))
    return n.by_tvm()


def _log_sum_exp(n: Node, axes: Any) -> Tensor:
    g, x, keepdims = n.g, n.tensor(0), bool(n.attrs.get("keepdims", 1))
    largest = g.stop_gradient(g.max(x, axes, True))
    shift = g.where(g.abs(largest) < math.inf, largest, 0.0)
    return g.sum(g.log(g.sum(g.exp(x - shift), axes, True)) + shift, axes, keepdims)


def _with_axes(n: Node) -> Any:
    """TVM's Squeeze fails where they are an attribute."""
    axes = n.setting("axes", 1)
    n.inputs, n.opset = [n.inputs[0], np.array(axes, "int64") if axes else None], max(n.opset, 13)
    return n.by_tvm()


def _prelu(n: Node) -> Any:
    """Before operator set 7, a list of slopes has one for each channel."""
    if n.opset < 7 and len(n.inputs[1].shape) == 1:
        n.inputs[1] = n.g.reshape(n.tensor(1), (-1, *(1 for _ in n.inputs[0].shape[2:])))
    return n.by_tvm()


def _reshape(n: Node) -> Value:
    x, shape = n.inputs[0], n.setting("shape", 1)
    if not n.attrs.get("allowzero"):
        shape = [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    return (
        x.reshape(shape)
        if isinstance(x, np.ndarray) and not names_in(tuple(shape))
        else n.g.reshape(n.tensor(0), shape)
    )


def _slice(n: Node) -> Value:
    x, starts, stops = n.inputs[0], n.setting("starts", 1), n.setting("ends", 2)
    axes, steps = n.setting("axes", 3, range(len(starts))), n.setting("steps", 4, [1] * len(starts))
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        size = x.shape[axis]
        # Going backwards, ONNX moves a start before the beginning up to it, where Python gives nothing.
        start = max(start, -size) if not names_in((start, size)) else start
        x = indexing.sliced(n.g, x, axis, start, stop, step)
    return x


def _parts(n: Node, axis: int, lengths: list[Any]) -> list[Value]:
    cuts = [0, *itertools.accumulate(lengths[:-1]), None]
    return [indexing.sliced(n.g, n.inputs[0], axis, *span, 1) for span in itertools.pairwise(cuts)]


def _split(n: Node) -> tuple[Value, ...]:
    x, axis, count = n.tensor(0), n.attrs.get("axis", 0), n.attrs.get("num_outputs", len(n.outputs))
    size = x.shape[axis]
    lengths = n.setting("split", 1) or [(size + count - 1) // count] * count
    return tuple(_parts(n, axis, lengths))


def _split_to_sequence(n: Node) -> list[Value]:
    """A sequence is a list, of a length that is fixed."""
    x = n.tensor(0)
    axis, keepdims = as_axis(n.attrs.get("axis", 0), x), n.attrs.get("keepdims", 1)
    if n.input(1) is None and not keepdims:
        return [x[(slice(None),) * axis + (at,)] for at in range(int(x.shape[axis]))]
    lengths = n.setting("split", 1, [1])
    if n.input(1) is None or n.inputs[1].shape == ():
        lengths *= -(-int(x.shape[axis]) // lengths[0])
    return _parts(n, axis, lengths)


def _pad(n: Node) -> Tensor:
    x, pads = n.tensor(0), n.setting("pads", 1)
    axes = [as_axis(axis, x) for axis in n.setting("axes", 3, range(len(x.shape)))]
    pairs = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    every = [pairs.get(axis, (0, 0)) for axis in range(len(x.shape))]
    (value,) = n.setting("value", 2) or [0]
    return indexing.padded(n.g, x, every, n.attrs.text("mode", "constant"), value)


def _expand(n: Node) -> Tensor:
    x = n.tensor(0)
    return n.g.broadcast_to(x, broadcast("Expand", x.shape, tuple(n.setting("shape", 1))))


def _range(n: Node) -> Value:
    bounds = (n.setting(name, position)[0] for position, name in enumerate(("start", "limit", "delta")))
    start, stop, step = bounds
    return indexing.counted(n.g, start, stop, step, dtype_of(n.inputs[0]))


def _gather(n: Node) -> Value:
    x, ids, axis = n.inputs[0], n.inputs[1], n.attrs.get("axis", 0)
    if isinstance(x, np.ndarray) and isinstance(ids, np.ndarray):
        return np.asarray(np.take(x, ids, axis))
    x = n.tensor(0)
    if isinstance(ids, np.ndarray) and ids.ndim == 0:
        return x[(slice(None),) * as_axis(axis, x) + (int(ids),)]
    return n.g.take(x, n.tensor(1), axis)


def _coordinates(n: Node) -> list[Tensor]:
    if n.op.endswith("ND"):
        return indexing.last_axis_coordinates(n.g, n.tensor(1), n.attrs.get("batch_dims", 0))
    return indexing.element_coordinates(n.g, n.tensor(1), n.attrs.get("axis", 0))


def _gather_at(n: Node) -> Tensor:
    return indexing.gathered(n.g, n.tensor(0), _coordinates(n))


def _scatter_at(n: Node) -> Tensor:
    reduction = n.attrs.text("reduction", "none")
    return indexing.scattered(n.g, n.tensor(0), _coordinates(n), n.tensor(2), reduction)


def _one_hot(n: Node) -> Tensor:
    g, depth, choices = n.g, int(n.setting("depth", 1)[0]), n.tensor(2)
    ids = g.cast(n.tensor(0), "int32")
    axis = n.attrs.get("axis", -1) % (len(ids.shape) + 1)
    ids = g.reshape(g.where(ids < 0, ids + depth, ids), (*ids.shape[:axis], 1, *ids.shape[axis:]))
    classes = g._iota(depth, *(1,) * (len(ids.shape) - axis - 1))
    return g.where(g.equal(ids, classes), choices[1], choices[0])


def _trilu(n: Node) -> Tensor:
    diagonal = 0 if n.input(1) is None else n.g.reshape(n.tensor(1), [])
    return indexing.triangle(n.g, n.tensor(0), diagonal, bool(n.attrs.get("upper", 1)))


def _cumulative_sum(n: Node) -> Tensor:
    options = (bool(n.attrs.get(name)) for name in ("reverse", "exclusive"))
    return n.g.cumsum(n.tensor(0), n.setting("axis", 1)[0], *options)


def _random(n: Node) -> Tensor:
    shape = n.inputs[0].shape if n.inputs else n.attrs["shape"]
    refuse_unless(dtype_numbered(n.attrs.get("dtype", 1)) == "float32", "only floats can be drawn")
    if "Normal" in n.op:
        return n.g.random_normal(shape) * n.attrs.get("scale", 1.0) + n.attrs.get("mean", 0.0)
    low, high = n.attrs.get("low", 0.0), n.attrs.get("high", 1.0)
    return n.g.random_uniform(shape) * (high - low) + low


CONVERTERS: dict[str, Callable[[Node], Any]] = {
    **dict.fromkeys(BY_TVM, Node.by_tvm),
    **{f"Reduce{kind}": _reduce for kind in _REDUCTIONS.split()},
    **LAYERS,
    "Constant": _constant,
    "Identity": lambda n: n.inputs[0],
    "Cast": lambda n: _cast(n, dtype_numbered(n.attrs["to"])),
    "CastLike": lambda n: _cast(n, dtype_of(n.inputs[1])),
    "Gemm": lambda n: n.by_tvm() if len(n.inputs[0].shape) == len(n.inputs[1].shape) == 2 else None,
    "MatMul": lambda n: np.matmul(*n.inputs) if all(map(is_empty, n.inputs)) else n.by_tvm(),
    "LogSoftmax": _log_softmax,
    "Clip": _clip,
    "PRelu": _prelu,
    "IsInf": _is_inf,
    "Pow": lambda n: arithmetic.power(n.g, n.tensor(0), n.tensor(1)),
    "Log1p": lambda n: n.g._emit("log1p", n.tensor(0)),
    "Expm1": lambda n: arithmetic.expm1(n.g, n.tensor(0)),
    "Softplus": lambda n: n.g.softplus(n.tensor(0)),
    "HardSwish": lambda n: arithmetic.hard_swish(n.g, n.tensor(0)),
    "HardSigmoid": lambda n: arithmetic.hard_sigmoid(
        n.g, n.tensor(0), n.attrs.get("alpha", 0.2), n.attrs.get("beta", 0.5)
    ),
    "Elu": lambda n: arithmetic.elu(n.g, n.tensor(0), n.attrs.get("alpha", 1.0)),
    "Selu": lambda n: arithmetic.elu(
        n.g, n.tensor(0), n.attrs.get("alpha", 1.6732632), n.attrs.get("gamma", 1.050701)
    ),
    "Einsum": lambda n: arithmetic.einsum(
        n.g, n.attrs.text("equation", ""), [n.tensor(i) for i in range(len(n.inputs))]
    ),
    "CumSum": _cumulative_sum,
    "Shape": lambda n: vector_of(n.g, n.inputs[0].shape[n.attrs.get("start") : n.attrs.get("end")]),
    "Size": lambda n: n.g.scalar(math.prod(n.inputs[0].shape), "int32"),
    "ConstantOfShape": lambda n: indexing.filled(
        n.g, n.setting("shape", 0), n.attrs.get("value", np.float32(0)).reshape(())
    ),
    "Range": _range,
    "Reshape": _reshape,
    **dict.fromkeys(("Squeeze", "Unsqueeze"), _with_axes),
    "Concat": lambda n: indexing.joined(n.g, n.inputs, n.attrs["axis"]),
    "Slice": _slice,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "SequenceAt": lambda n: n.inputs[0][n.setting("position", 1)[0]],
    "Pad": _pad,
    "Expand": _expand,
    "Tile": lambda n: n.g.tile(n.tensor(0), n.setting("repeats", 1)),
    "Gather": _gather,
    **dict.fromkeys(("GatherElements", "GatherND"), _gather_at),
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND"), _scatter_at),
    "OneHot": _one_hot,
    "Trilu": _trilu,
    **{f"Random{kind}{like}": _random for kind in ("Normal", "Uniform") for like in ("", "Like")},
}
