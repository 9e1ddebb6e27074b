"""One call of a PyTorch operator with its operands, as a converter sees it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ....graph import Graph
from ....sizes import Dim, Dims
from ....tensor import Tensor
from ...common.dtypes import held_as
from ...common.values import tensor
from .sizes import size_of


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_held(dtype: Any) -> str:
    """A float64 gets this far only as a constant."""
    return "float32" if dtype is torch.float64 else held_as(dtype_name(dtype))


def array_of(x: Any) -> np.ndarray:
    """Halves become float32 and small integers int64. A float64 stays one until a Graph needs it."""
    held, x = dtype_held(x.dtype), x.detach().cpu()
    return (x.to(getattr(torch, held.replace("int32", "int64"))) if x.element_size() < 4 else x).numpy()


def arguments(node: Any) -> dict[str, Any]:
    """All of a call's arguments by name, with the defaults filled in."""
    if not hasattr(node.target, "_schema"):
        return {str(position): value for position, value in enumerate(node.args)}
    return {
        each.name: node.args[position]
        if position < len(node.args)
        else node.kwargs.get(each.name, each.default_value)
        for position, each in enumerate(node.target._schema.arguments)
    }


class Call:
    """`args` has every argument by its name in the operator's schema.

    `evaluating` says that the trace serves evaluation alone, so that nothing in it may depend on the mode.
    """

    def __init__(
        self, g: Graph, node: Any, args: dict[str, Any], symbols: Mapping[Any, Dim], evaluating: bool
    ) -> None:
        self.g, self.node, self.target, self.args, self.evaluating = g, node, node.target, args, evaluating
        self._example, self._symbols = node.meta.get("val"), symbols

    def __getitem__(self, name: str) -> Any:
        return self.args[name]

    @property
    def x(self) -> Tensor:
        """The first argument."""
        return tensor(self.g, next(iter(self.args.values())))

    def tensor(self, name: str, dtype: str | None = None) -> Tensor:
        x = self.args[name]
        x = tensor(self.g, float(x) if dtype == "float32" and isinstance(x, int) else x)
        return x if dtype in (None, x.dtype) else self.g.cast(x, dtype)

    def optional(self, name: str, dtype: str | None = None) -> Tensor | None:
        return None if self.args[name] is None else self.tensor(name, dtype)

    def size(self, value: Any) -> Dim:
        return size_of(value, self._symbols)

    @property
    def shape(self) -> Dims:
        """The result's, according to PyTorch."""
        return tuple(map(self.size, self._example.shape))

    @property
    def dtype(self) -> str:
        return dtype_held(self._example.dtype)


Converter = Callable[[Call], Any]


def each(names: str, converter: Converter, *overloads: str) -> dict[str, Converter]:
    """Entries of a table, for each of the operators in each of the overloads."""
    return {
        f"{name}.{overload}": converter for name in names.split() for overload in overloads or ["default"]
    }
