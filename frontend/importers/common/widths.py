"""Integers of 8, 16 and 64 bits where they enter and leave a Graph, and where they wrap."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ....ir.dtypes import SMALL_INTEGERS
from ....ir.support.errors import InputError
from ....ir.support.reachable import reachable
from ....ir.types import Constant, TensorType
from ...analysis.ranges import INT32, Range, Ranges
from ...analysis.traversal import ordered
from ...arguments import as_shape
from ...graph import Graph, Source
from ...recorder import operator, user_line
from ...sizes import names_in
from ...tensor import Tensor
from .dtypes import held_as

TOO_LONG = "needs more than 32 bits, and goes to an operator or an output that has only 32"
NARROW = ("int32", *SMALL_INTEGERS)

# An output's dtype is chosen for named sizes of this. Beyond it, a result that does not fit is an error.
_LARGE_SIZE = 2**15


def needs_64_bits(array: np.ndarray) -> bool:
    is_long = array.dtype.kind in "iu" and array.size > 0
    return is_long and not Range(int(array.min()), int(array.max())).within(INT32)


def _as_integer(g: Graph, leaf: Tensor, what: str) -> Tensor:
    if leaf.dtype == "int64":
        g._must_fit[leaf] = Source(f"{what} {TOO_LONG}", user_line(), 64)
    return g._emit("as_integer", leaf)


@operator
def long_constant(g: Graph, array: np.ndarray) -> Tensor:
    return _as_integer(g, g._emit("constant", data=Constant(array.astype("int64"))), "a constant")


@operator
def _input(g: Graph, name: str, shape: Any, dtype: str) -> Tensor:
    g._check_name(name)
    g._inputs[name] = g._node("input", (), TensorType(as_shape(shape), dtype), name=name)
    return _as_integer(g, g._inputs[name], f"the input {name!r}")


def declared_input(g: Graph, name: str, shape: Any, dtype: str, is_long: bool = False) -> Tensor:
    """An int64 takes a word, as ids, masks and labels can, unless it `is_long`."""
    if dtype in SMALL_INTEGERS or is_long:
        return _input(g, name, shape, dtype)
    return g.input(name, shape, held_as(dtype))


def checked_long_inputs(names: Any, dtypes: Mapping[str, str]) -> Collection[str]:
    """The keyword `int64_inputs`, given the dtype of each of the model's inputs."""
    names, known = [names] if isinstance(names, str) else names, [n for n in dtypes if dtypes[n] == "int64"]
    if not isinstance(names, Collection) or not all(name in known for name in names):
        raise InputError(
            f"int64_inputs needs names from the model's int64 inputs, {known}, but got {names!r}"
        )
    return names


def may_be_long(g: Graph, x: Tensor) -> bool:
    """A quick look, at whether any arithmetic in 64 bits leads to it."""

    def integers_read(node: Tensor) -> list[Tensor]:
        stops = node._op in ("wrapped", "checked")
        return [] if stops else [arg for arg in node._args if arg.dtype in ("int32", "int64")]

    sources = (g._must_fit.get(node) for node in reachable([x], integers_read))
    return x.dtype == "int32" and any(source and source.bits == 64 for source in sources)


def wrapped(g: Graph, x: Any, dtype: str) -> Any:
    """A tensor, an array or a number, as the model's dtype holds it."""
    if dtype not in NARROW:
        return x
    if isinstance(x, Tensor):
        wraps = x.dtype == "int32" and (dtype != "int32" or may_be_long(g, x))
        return g._emit("wrapped", x, dtype=dtype) if wraps else x
    if type(x) is int:
        return np.array(x).astype(dtype).item()
    return x.astype(dtype).astype("int64") if isinstance(x, np.ndarray) and x.dtype.kind == "i" else x


def in_output_dtype(g: Graph, x: Tensor, dtype: str) -> Tensor:
    """In the model's dtype, but for an int64 that is known to fit in int32."""
    if 0 in x.shape:
        return x
    if dtype == "int64" and may_be_long(g, x):
        nodes = ordered(g, [x])
        names = set().union(*(names_in(each.shape) for each in g._inputs.values()))
        ranges = Ranges(g, dict.fromkeys(names, _LARGE_SIZE))
        for node in nodes:
            ranges.follow(node, node._args)
        return g._emit("as_output", x, dtype=dtype) if ranges.is_long(x) else x
    return g._emit("as_output", x, dtype=dtype) if dtype in SMALL_INTEGERS else x
