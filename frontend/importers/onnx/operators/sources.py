"""Operators that read no elements: constants, sizes, ranges and random draws."""

import math

import numpy as np

from ....tensor import Tensor
from ...common import indexing
from ...common.refusals import refuse_unless
from ...common.values import Value, dtype_of, vector_of
from ..node import Converter, Node, dtype_numbered


def _constant(n: Node) -> Value:
    refuse_unless(len(n.attrs) == 1, f"needs one value, but got {list(n.attrs)}")
    (name,) = n.attrs
    refuse_unless(
        name in ("value", "value_float", "value_floats", "value_int", "value_ints"),
        f"{name} is not supported",
    )
    return np.asarray(n.attrs[name], "float32" if "float" in name else "int64" if "int" in name else None)


def _range(n: Node) -> Value:
    start, stop, step = (n.number(name, at) for at, name in enumerate(("start", "limit", "delta")))
    refuse_unless(step != 0, "needs a delta other than zero")
    return indexing.counted(n.g, start, stop, step, dtype_of(n.inputs[0]))


def _eye(n: Node) -> Tensor:
    g, x = n.g, n.inputs[0]
    refuse_unless(len(x.shape) == 2, f"needs a matrix, but got {len(x.shape)} axes")
    ones = g.equal(g._iota(x.shape[1]) - g._iota(x.shape[0], 1), n.attrs.get("k", 0))
    return g.cast(ones, dtype_numbered(n.attrs["dtype"]) if "dtype" in n.attrs else dtype_of(x))


def _random(n: Node) -> Tensor:
    shape = n.inputs[0].shape if n.inputs else n.attrs["shape"]
    refuse_unless(dtype_numbered(n.attrs.get("dtype", 1)) == "float32", "only floats can be drawn")
    if "Normal" in n.op:
        return n.g.random_normal(shape) * n.attrs.get("scale", 1.0) + n.attrs.get("mean", 0.0)
    low, high = n.attrs.get("low", 0.0), n.attrs.get("high", 1.0)
    return n.g.random_uniform(shape) * (high - low) + low


CONVERTERS: dict[str, Converter] = {
    "Constant": _constant,
    "Shape": lambda n: vector_of(n.g, n.inputs[0].shape[n.attrs.get("start") : n.attrs.get("end")]),
    "Size": lambda n: n.g.scalar(math.prod(n.inputs[0].shape), "int32"),
    "ConstantOfShape": lambda n: indexing.filled(
        n.g, n.setting("shape", 0), n.attrs.get("value", np.float32(0)).reshape(())
    ),
    "Range": _range,
    "EyeLike": _eye,
    **{f"Random{kind}{like}": _random for kind in ("Normal", "Uniform") for like in ("", "Like")},
}
