"""Operators that PyTorch would decompose into something whose gradient is not its own at special points.

A branch that is not taken gets a harmless operand, or its gradient of zero could become NaN.
"""

import math
from collections.abc import Callable
from typing import Any

from ....arguments import as_axis
from ....tensor import Tensor
from ...common import arithmetic, indexing
from ...common.arithmetic import root
from .call import Call


def _floats(c: Call, *names: str) -> list[Tensor]:
    return [c.tensor(name, "float32") for name in names]


def _reduced(c: Call, losses: Tensor) -> Tensor:
    return c.g._reduced(losses, ("none", "mean", "sum")[c["reduction"]])


def _times_logarithm(plus_one: bool) -> Callable[[Call], Tensor]:
    """Where `x` is zero so is the result, but `x` still has the logarithm as its gradient if there is one."""

    def convert(c: Call) -> Tensor:
        g, (x, y), pole = c.g, _floats(c, "self", "other"), -float(plus_one)
        zero = g.equal(x, 0.0)
        y = g.where(zero & (y <= pole), pole + 1, y)
        product = x * g._emit("log1p" if plus_one else "log", y)
        return g._emit("surrogate", g.where(zero & g.equal(y, y), 0.0, product), product)

    return convert


def _entropy(c: Call) -> Tensor:
    g, (x,) = c.g, _floats(c, "self")
    extreme = g.equal(x, 0.0) | g.equal(x, math.inf)
    product = -x * g.log(g.where(extreme, g.stop_gradient(x), x))
    return g._emit("surrogate", g.where(x < 0.0, -math.inf, g.where(g.equal(x, 0.0), 0.0, product)), product)


def _logit(c: Call) -> Tensor:
    g, (x,), eps = c.g, _floats(c, "self"), c["eps"]
    if eps is not None and eps >= 0:
        x = g.where(x < eps, eps, g.where(x > 1 - eps, 1 - eps, x))
    return g._emit("surrogate", g.log(x / (1.0 - x)), g.log(x) - g.log(1.0 - x))


def _sinc(c: Call) -> Tensor:
    g, (x,) = c.g, _floats(c, "self")
    zero = g.equal(x, 0.0)
    angle = g.where(zero, 1.0, x) * math.pi
    return g.where(zero, 1.0, g.sin(angle) / angle)


def _binary_cross_entropy(c: Call) -> Tensor:
    losses = c.g.bce_loss(*_floats(c, "self", "target"), reduction="none")
    return _reduced(c, losses if c["weight"] is None else losses * c.tensor("weight", "float32"))


def _huber(c: Call) -> Tensor:
    """The smooth L1 loss is Huber's over its width."""
    g, width = c.g, float(c["delta" if "delta" in c.args else "beta"])
    difference = g.sub(*_floats(c, "self", "target"))
    losses = g.abs(difference)
    if width:
        near = losses < width
        inner = g.where(near, difference, 0.0)
        losses = g.where(near, inner * inner * (0.5 / width), losses - 0.5 * width)
    return _reduced(c, losses * width if "delta" in c.args else losses)


def _multi_margin(c: Call) -> Tensor:
    """A class that is exactly on the margin has no gradient."""
    g, x = c.g, c.g.reshape(c.x, c.x.shape or [1])
    target = g._ids(g.reshape(c["target"], (*x.shape[:-1], 1)), "class", 0, x.shape[-1])
    wanted = g.equal(g._iota(x.shape[-1]), target)
    margins = g.relu(x - g.sum(g.where(wanted, x, 0.0), -1, True) + float(c["margin"])) ** c["p"]
    if c["weight"] is not None:
        margins = margins * g.take(g.reshape(c.tensor("weight"), [-1]), target)
    return g.reshape(_reduced(c, g.mean(g.where(wanted, 0.0, margins), -1)), c.shape)


def _multilabel_margin(c: Call) -> Tensor:
    """PyTorch's decomposition also counts the entries of `target` from its first -1 on."""
    g, x = c.g, c.g.reshape(c.x, c.x.shape or [1])
    target = g.reshape(c.tensor("target"), x.shape)
    classes = g._iota(x.shape[-1])
    listed = classes < g.min(g.where(target < 0, classes, x.shape[-1]), -1, True)
    wanted = g.max(g.equal(target[..., None], classes) & listed[..., None], -2)
    scores = indexing.gathered(g, x, indexing.element_coordinates(g, g.where(listed, target, 0), -1))
    margins = g.relu(1.0 - scores[..., None] + x[..., None, :])
    counted = g.where(listed[..., None] & ~wanted[..., None, :], margins, 0.0)
    return _reduced(c, g.sum(counted, (-2, -1)) / x.shape[-1])


def _cosine_similarity(c: Call) -> Tensor:
    """The floor under each norm is hidden from the gradient."""
    g, (a, b) = c.g, _floats(c, "x1", "x2")
    shape = (a * b).shape or (1,)

    def unit(x: Tensor) -> Tensor:
        x = g.broadcast_to(x, shape)
        norm = root(g, g.sum(x * x, c["dim"], True))
        return x / g._emit("surrogate", g.maximum(norm, c["eps"]), norm)

    return g.sum(unit(a) * unit(b), c["dim"])


def _euclidean_distances(c: Call) -> Tensor:
    g, (a, b) = c.g, _floats(c, "x1", "x2")
    squares = g.sum(a * a, -1, True) + g.sum(b * b, -1)[..., None, :] - g.matmul_bt(a, b) * 2.0
    return root(g, g.relu(squares))


def _index_fill(c: Call) -> Tensor:
    """A place that is named twice gives the value its gradient once, unlike in the other scatters."""
    g, x, axis = c.g, c.x, as_axis(c["dim"], c.x)
    counts = g.scatter_add(g.broadcast_to(0.0, [x.shape[axis]]), c.tensor("index"), 1.0)
    named = g.reshape(counts > 0.0, (-1, *(1 for _ in x.shape[axis + 1 :])))
    return g.where(named, c.tensor("value", c.dtype), x)


def _safe_softmax(c: Call) -> Tensor:
    """A row that is all minus infinity gives zeros, and so does its gradient."""
    g, x = c.g, c.tensor("self", "float32")
    hidden = g.min(g.equal(x, -math.inf), c["dim"], True)
    return g.where(hidden, 0.0, g.softmax(g.where(hidden, 0.0, x), c["dim"]))


COMPOSITES: dict[str, Callable[[Call], Any]] = {
    "hardsigmoid.default": lambda c: arithmetic.hard_sigmoid(c.g, c.x, 1 / 6, 0.5),
    "hardswish.default": lambda c: arithmetic.hard_swish(c.g, c.x),
    "celu.default": lambda c: arithmetic.elu(c.g, c.x, c["alpha"], input_scale=1 / c["alpha"]),
    **{f"xlogy.{kind}": _times_logarithm(False) for kind in ("Tensor", "Scalar_Self", "Scalar_Other")},
    **{
        f"special_xlog1py.{kind}": _times_logarithm(True)
        for kind in ("default", "self_scalar", "other_scalar")
    },
    "special_entr.default": _entropy,
    "_safe_softmax.default": _safe_softmax,
    "logit.default": _logit,
    "sinc.default": _sinc,
    "binary_cross_entropy.default": _binary_cross_entropy,
    "huber_loss.default": _huber,
    "smooth_l1_loss.default": _huber,
    "whole_multi_margin_loss.default": _multi_margin,
    "whole_multilabel_margin_loss.default": _multilabel_margin,
    "cosine_similarity.default": _cosine_similarity,
    "_euclidean_dist.default": _euclidean_distances,
    "index_fill.int_Tensor": _index_fill,
}
