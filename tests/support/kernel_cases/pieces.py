"""The inputs and the small builders that the groups share."""

import numpy as np

from gradkiln.ir.ops import OPS

NAN, INF = np.nan, np.inf


def integers(low, high, *shape):
    return np.random.default_rng([high - low, *shape]).integers(low, high, shape, "int32")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def each_of(*ops):
    return lambda b, *xs: [b.emit(op, *xs) for op in ops]


def one(op, **attrs):
    """`op` may also name one of an operator's several results."""
    for each in OPS.values():
        if op in each.results:
            return lambda b, *xs, each=each: b.emit(each.name, *xs, result=each.results.index(op), **attrs)
    return lambda b, *xs: b.emit(op, *xs, **attrs)


def swapped(b, x):
    rank = len(x.shape)
    return b.emit("transpose", x, axes=(*range(rank - 2), rank - 1, rank - 2))


def softmax(axes):
    def build(b, x):
        weights = b.emit("exp", x - b.emit("max", x, axes=axes))
        total = b.emit("sum", weights, axes=axes)
        return [weights / total, b.emit("log", total)]

    return build
