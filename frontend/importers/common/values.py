"""What flows between the operators of a model while it is read.

A value is a Tensor, or a NumPy array where it is a constant. Exporters compute shapes with ordinary
operators, so small tensors are worked out here, as arrays that may hold named sizes.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....ir.ops import OPS, Kind
from ....ir.support.reachable import reachable
from ...arguments import INT_MIN
from ...graph import Graph
from ...sizes import Dim, Size, larger, least, names_in, smaller
from ...tensor import Tensor
from .refusals import UnsupportedError
from .widths import long_constant, needs_64_bits

Value = Any

_MOST_WORKED_OUT = 1024
_SAME_VALUE = ("alias", "as_integer", "checked", "stop_gradient", "surrogate")
_HELD_AS = {"float32": "float32", "int32": "int64", "int64": "int64", "bool": "bool"}
# The operators' own references have 32 bits.
_IN_64_BITS = {
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
}


class _UndecidedError(Exception):
    pass


def _less(a: Dim, b: Dim) -> bool:
    if least(b - a) > 0:
        return True
    if least(a - b) >= 0:
        return False
    raise _UndecidedError


def _equal(a: Dim, b: Dim) -> bool:
    if a != b and INT_MIN not in (a, b) and least(a - b) <= 0 and least(b - a) <= 0:
        raise _UndecidedError
    return bool(a == b)


_OF_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "quotient": operator.floordiv,
    "remainder": operator.mod,
    "abs": lambda x: larger(x, -x),
    "less": _less,
    "greater": lambda a, b: _less(b, a),
    "equal": _equal,
    "minimum": smaller,
    "maximum": larger,
    "where": lambda condition, a, b: a if condition else b,
}


def _plain(array: Any, dtype: str) -> np.ndarray:
    array = np.asarray(array)
    named = array.dtype == object and any(isinstance(each, Size) for each in array.flat)
    if named and dtype != "int32":
        raise _UndecidedError
    return array if named else array.astype(_HELD_AS.get(dtype, "float32"))


def _work_out(node: Tensor, operands: list[np.ndarray]) -> Any:
    if node._op == "full":
        return np.full(node.shape, node._attrs["value"], object)
    if node._op == "checked":
        ids, limits = operands[0], node._attrs
        if not all(least(n - limits["low"]) >= 0 and least(limits["high"] - n) > 0 for n in ids.flat):
            raise _UndecidedError
    if node._op == "cast" and node.dtype == "int32" and node._args[0].dtype == "float32":
        # What does not fit is left to the device, which reports it if it is used.
        fits = (operands[0] >= INT_MIN) & (operands[0] < -INT_MIN)
        if not np.all(fits):
            raise _UndecidedError
    named = any(x.dtype == object for x in operands)
    # A size fits in 32 bits.
    in_32_bits = node._op == "divided" or (node._op == "wrapped" and node._attrs["dtype"] == "int32")
    if node._op in _SAME_VALUE or (named and in_32_bits):
        return operands[0]
    if node._op == "divided" and not operands[2].all():
        raise _UndecidedError
    if node._op not in OPS or names_in(tuple(node._attrs.values())):
        raise _UndecidedError
    op = OPS[node._op]
    if named:
        if node._op in _OF_SIZES:
            return np.frompyfunc(_OF_SIZES[node._op], len(operands), 1)(*operands)
        if op.kind is not Kind.MOVEMENT or (node._op == "take" and operands[1].dtype == object):
            raise _UndecidedError
    if node.dtype not in _HELD_AS:
        raise _UndecidedError
    with np.errstate(all="ignore"):
        return _IN_64_BITS.get(node._op, op.reference)(*operands, **node._attrs)


class Contents:
    """The elements of those tensors of a graph that depend on no input's values and on no parameter."""

    def __init__(self, g: Graph) -> None:
        self.g = g
        self._seen = 0
        self._arrays: dict[Tensor, np.ndarray] = {}

    def of(self, x: Value) -> np.ndarray | None:
        if not isinstance(x, Tensor):
            return np.asarray(x)
        for node in self.g._nodes[self._seen :]:
            small = not names_in(node.shape) and math.prod(node.shape) <= _MOST_WORKED_OUT
            if small and all(arg in self._arrays for arg in node._args):
                try:
                    result = _work_out(node, [self._arrays[arg] for arg in node._args])
                    self._arrays[node] = _plain(result, node.dtype)
                except _UndecidedError:
                    continue
        self._seen = len(self.g._nodes)
        return self._arrays.get(x)

    def assume(self, x: Tensor, elements: np.ndarray) -> None:
        """For the tensors that are made from now on."""
        self._arrays[x] = elements

    def settled(self, x: Value) -> Value:
        """`x` as an array if its elements are fixed."""
        array = self.of(x) if isinstance(x, Tensor) else None
        return x if array is None or array.dtype == object else array

    def required(self, x: Value, what: str) -> np.ndarray:
        array = self.of(x)
        if array is not None:
            return array
        sources = reachable([x], lambda node: node._args)
        names = [name for name, leaf in (self.g.inputs | self.g.parameters).items() if leaf in sources]
        cause = f"it depends on {names[0]!r}" if names else "it cannot be worked out from the named sizes"
        raise UnsupportedError(f"needs its {what} to be known before the graph runs, but {cause}")


def tensor(g: Graph, x: Value) -> Tensor:
    if is_empty(x):
        raise UnsupportedError("a tensor with no elements is not supported")
    if isinstance(x, Tensor):
        return x
    if isinstance(x, Size):
        return g.scalar(x, "int32")
    array = np.asarray(x)
    if needs_64_bits(array):
        return long_constant(g, array)
    if array.ndim == 0 and array == array:
        return g.scalar(array.item(), dtype_of(array))
    return g.constant(array)


def dtype_of(x: Value) -> str:
    if isinstance(x, Tensor):
        return x.dtype
    return {"f": "float32", "b": "bool"}.get(np.asarray(x).dtype.kind, "int32")


def is_empty(x: Value) -> bool:
    return isinstance(x, np.ndarray | Tensor) and 0 in x.shape


def nothing(g: Graph, shape: Sequence[Dim], dtype: str) -> Value:
    """A value with no elements. An array cannot have named sizes."""
    return g._nothing(tuple(shape), dtype) if names_in(tuple(shape)) else np.zeros(shape, _HELD_AS[dtype])


def as_output(g: Graph, x: Value) -> Tensor:
    return g._nothing(x.shape, dtype_of(x)) if is_empty(x) else tensor(g, x)


def hides_only(array: np.ndarray) -> bool:
    """Whether it is an attention mask to be added: zeros, and -10000 or less where it hides."""
    return bool((array <= -1e4).any() and ((array == 0) | (array <= -1e4)).all())


def vector_of(g: Graph, sizes: Sequence[Dim]) -> Value:
    if not names_in(tuple(sizes)):
        return np.array(sizes, "int64")
    return g.concat([g.reshape(g.scalar(size, "int32"), [1]) for size in sizes])
