"""Layers of one weight. Their initial values follow PyTorch's distributions unless `init` is given."""

import math
from typing import Any

from ..arguments import as_flag, as_int, as_pair, need
from ..graph import Graph
from ..initializers import Initializer, normal, uniform
from ..provenance import provenance_of
from ..tensor import Tensor
from .layer import Layer


def _initial(fan_in: int, init: Any) -> tuple[Any, Initializer | float]:
    """Of the weight and of the bias."""
    spread = uniform(-(fan_in**-0.5), fan_in**-0.5)
    return (spread, spread) if init is None else (init, 0.0)


class Linear(Layer):
    """`x @ weight + bias`, with a weight of [n_in, n_out]. With `init`, the bias starts at 0."""

    def __init__(
        self, g: Graph, name: str, n_in: int, n_out: int, bias: bool = True, init: Any = None
    ) -> None:
        with self._declaring(g, name):
            n_in, n_out = as_int(n_in, "n_in", 1), as_int(n_out, "n_out", 1)
            weights, biases = _initial(n_in, init)
            self.weight = self._parameter("weight", [n_in, n_out], weights)
            self.bias = self._parameter("bias", [n_out], biases) if as_flag(bias, "bias") else None
        provenance_of(g).linear.add(self.weight._attrs["name"])

    def __call__(self, x: Tensor) -> Tensor:
        y = self._g.matmul(x, self.weight)
        return y if self.bias is None else y + self.bias


class Embedding(Layer):
    """The rows of `weight`, [count, width], at integer ids."""

    def __init__(self, g: Graph, name: str, count: int, width: int, init: Any = None) -> None:
        with self._declaring(g, name):
            shape = [as_int(count, "count", 1), as_int(width, "width", 1)]
            self.weight = self._parameter("weight", shape, normal() if init is None else init)

    def __call__(self, ids: Tensor) -> Tensor:
        return self._g.embedding(ids, self.weight)


class Conv2d(Layer):
    """`g.conv2d` and a bias. `weight` is [n_out, n_in / groups, height, width]."""

    def __init__(
        self,
        g: Graph,
        name: str,
        n_in: int,
        n_out: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        init: Any = None,
    ) -> None:
        with self._declaring(g, name):
            n_in, n_out = as_int(n_in, "n_in", 1), as_int(n_out, "n_out", 1)
            groups = as_int(groups, "groups", 1)
            need(
                n_in % groups == n_out % groups == 0,
                f"channels that divide into {groups} groups",
                n_in,
                n_out,
            )
            steps = (
                as_pair(stride, "stride", 1),
                as_pair(padding, "padding", 0),
                as_pair(dilation, "dilation", 1),
            )
            self._options = (*steps, groups)
            shape = [n_out, n_in // groups, *as_pair(kernel_size, "kernel_size", 1)]
            weights, biases = _initial(math.prod(shape[1:]), init)
            self.weight = self._parameter("weight", shape, weights)
            self.bias = self._parameter("bias", [n_out], biases) if as_flag(bias, "bias") else None

    def __call__(self, x: Tensor) -> Tensor:
        y = self._g.conv2d(x, self.weight, *self._options)
        return y if self.bias is None else y + self.bias[:, None, None]
