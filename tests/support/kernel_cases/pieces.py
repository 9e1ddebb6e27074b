"""The inputs and the small builders that the groups share."""

import numpy as np

NAN, INF = np.nan, np.inf


def integers(low, high, *shape):
    return np.random.default_rng([high - low, *shape]).integers(low, high, shape, "int32")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def each_of(*ops):
    return lambda b, *xs: [b.emit(op, *xs) for op in ops]


def one(op, **attrs):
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
