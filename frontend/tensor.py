"""Tensor: one value of a Graph."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from ..ir.support.errors import GraphError
from ..ir.types import Origin, TensorType
from .sizes import Dims, Size

if TYPE_CHECKING:
    from .graph import Graph

# A Tensor, a Python number, a named size, or an array, which becomes a constant.
Operand = Any

# What to write for the methods of PyTorch's tensors that a Graph has under another name, or needs not.
_IN_PLACE_OF = {
    **dict.fromkeys(["view", "flatten", "squeeze"], "g.reshape(x, shape)"),
    **dict.fromkeys(["permute", "transpose", "T"], "g.transpose(x, axes)"),
    **dict.fromkeys(["float", "long", "to", "astype"], "g.cast(x, dtype)"),
    **dict.fromkeys(["size", "dim", "ndim"], "x.shape"),
    **dict.fromkeys(["item", "numpy"], "session.run to get values"),
    "unsqueeze": "x[:, None]",
    "expand": "g.broadcast_to(x, shape)",
    "masked_fill": "g.where(mask, value, x)",
    "clamp": "g.clip(x, min, max)",
    "detach": "g.stop_gradient(x)",
    "backward": "session.step or session.backward",
}


class Identity:
    """What `==` and `!=` give: whether two tensors are one object, so that lists of them can be searched.

    It is not a bool, since an operator would take that for a constant where elements were meant.
    """

    __slots__ = ("_holds",)

    def __init__(self, holds: bool) -> None:
        self._holds = holds

    def __bool__(self) -> bool:
        return self._holds

    def __repr__(self) -> str:
        return "the result of == or != (compare elements with g.equal)"


class Tensor:
    """A value that is not computed yet. It takes Python's operators, indexing, unpacking and numbers.

    It never changes once made. `_op` is a primitive of the operator table or one of the nodes that
    lowering resolves; `_operator` is the Graph method that the user called.
    """

    __slots__ = ("_args", "_attrs", "_graph", "_number", "_op", "_operator", "_origin", "_scope", "_type")

    # Makes NumPy hand `array * tensor` over to the reflected methods.
    __array_ufunc__ = None

    def __init__(
        self, graph: "Graph", op: str, args: tuple["Tensor", ...], attrs: dict[str, Any], type: TensorType
    ) -> None:
        self._graph, self._op, self._args, self._attrs, self._type = graph, op, args, attrs, type
        self._number: int = len(graph._nodes)
        self._operator: str = graph._operator
        self._origin: Origin | None = graph._origin
        self._scope: tuple[str, ...] = graph._scope

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """The graph first: it lists its nodes in order, so pickling never recurses along a deep chain."""
        return None, {name: getattr(self, name) for name in ("_graph", *self.__slots__)}

    @property
    def shape(self) -> Dims:
        """Ints, and named sizes, which compare equal to their names and can be used in other shapes."""
        return self._type.shape

    @property
    def dtype(self) -> str:
        """One of "float32", "int32" and "bool"."""
        return self._type.dtype

    def __add__(self, other: Operand) -> "Tensor":
        return self._graph.add(self, other)

    def __radd__(self, other: Operand) -> "Tensor":
        return self._graph.add(other, self)

    def __sub__(self, other: Operand) -> "Tensor":
        return self._graph.sub(self, other)

    def __rsub__(self, other: Operand) -> "Tensor":
        return self._graph.sub(other, self)

    def __mul__(self, other: Operand) -> "Tensor":
        return self._graph.mul(self, other)

    def __rmul__(self, other: Operand) -> "Tensor":
        return self._graph.mul(other, self)

    def __truediv__(self, other: Operand) -> "Tensor":
        return self._graph.div(self, other)

    def __rtruediv__(self, other: Operand) -> "Tensor":
        return self._graph.div(other, self)

    def __pow__(self, other: Operand) -> "Tensor":
        return self._graph.pow(self, other)

    def __rpow__(self, other: Operand) -> "Tensor":
        return self._graph.pow(other, self)

    def __matmul__(self, other: Operand) -> "Tensor":
        return self._graph.matmul(self, other)

    def __rmatmul__(self, other: Operand) -> "Tensor":
        return self._graph.matmul(other, self)

    def __lt__(self, other: Operand) -> "Tensor":
        return self._graph.less(self, other)

    def __gt__(self, other: Operand) -> "Tensor":
        return self._graph.greater(self, other)

    def __le__(self, other: Operand) -> "Tensor":
        return self._graph._less_equal(self, other)

    def __ge__(self, other: Operand) -> "Tensor":
        return self._graph._greater_equal(self, other)

    def __and__(self, other: Operand) -> "Tensor":
        return self._graph._and(self, other)

    def __or__(self, other: Operand) -> "Tensor":
        return self._graph._or(self, other)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> "Tensor":
        return self._graph._not(self)

    def __eq__(self, other: object) -> Any:
        self._graph._check_comparison(other)
        return Identity(self is other)

    def __ne__(self, other: object) -> Any:
        self._graph._check_comparison(other)
        return Identity(self is not other)

    __hash__ = object.__hash__

    def __neg__(self) -> "Tensor":
        return self._graph.neg(self)

    def __abs__(self) -> "Tensor":
        return self._graph.abs(self)

    def __getitem__(self, index: Any) -> "Tensor":
        return self._graph._slice(self, index)

    def __iter__(self) -> Iterator["Tensor"]:
        if not self.shape or isinstance(self.shape[0], Size):
            raise GraphError(f"unpacking a Tensor needs a first axis of fixed size, but got {self._type}")
        return (self[row] for row in range(self.shape[0]))

    def __contains__(self, other: object) -> NoReturn:
        """Python would otherwise compare with each row, and always say no."""
        raise GraphError("a Tensor has no values for `in` to search; compare elements with g.equal")

    # Hidden from mypy, which would take every misspelt attribute for a good one.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            advice = _IN_PLACE_OF.get(name)
            if advice is None and not name.startswith("_") and hasattr(self._graph, name):
                advice = f"g.{name}(x, ...)"
            raise AttributeError(f"a Tensor has no attribute {name!r}" + f"; use {advice}" * bool(advice))

    def __bool__(self) -> NoReturn:
        raise GraphError("a Tensor has no value while the graph is built; choose with g.where(cond, a, b)")

    def __repr__(self) -> str:
        name = f" {self._attrs['name']!r}" if "name" in self._attrs else ""
        return f"<Tensor {self._operator}{name} {self._type}>"
