"""What an entry of the operator table holds."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from ..support.errors import ShapeError
from ..types import Shape, TensorType, show


class Kind(Enum):
    """How kernels treat an operator."""

    LEAF = "leaf"  # lives in memory
    GENERATOR = "generator"  # has no operands, and is computed wherever it is used
    POINTWISE = "pointwise"
    MOVEMENT = "movement"  # each element is one element of an operand, or a fill value
    REDUCE = "reduce"
    CONTRACTION = "contraction"
    ATTENTION = "attention"
    SCATTER = "scatter"
    COLLECTIVE = "collective"  # made by all the ranks together, outside every kernel
    MARKER = "marker"  # an instruction to autodiff, which removes it


ANCHORS = (Kind.REDUCE, Kind.CONTRACTION, Kind.ATTENTION, Kind.SCATTER)


@dataclass(frozen=True)
class Op:
    """A primitive. Its callables take the operands by position and the attributes by name.

    infer      operand types to the result's type; raises ShapeError
    reference  the meaning, in NumPy
    gradient   `(b, g, y, *operands, **attrs)` to one gradient, or None, per operand. `b` is the Builder,
               `y` the result and `g` its gradient. A gradient may keep the result's broadcast shape.
    code       for pointwise operators, `(m, *scalars, **attrs)` to a scalar; `m` is the back end's Math
    relax      Relax's own operator of the same meaning, if it has one
    flops      the rough cost of one element
    """

    name: str
    kind: Kind
    infer: Callable[..., TensorType]
    reference: Callable[..., Any]
    gradient: Callable[..., Any] | None = None
    code: Callable[..., Any] | None = None
    relax: str | None = None
    flops: int = 1


def require(holds: bool, op: str, need: str, *got: TensorType) -> None:
    if not holds:
        raise ShapeError(f"{op} needs {need}, but got {' and '.join(map(str, got))}")


def broadcast(op: str, *shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        wide = {size for size in sizes if size != 1}
        if len(wide) > 1:
            raise ShapeError(f"{op} cannot broadcast {' with '.join(map(show, shapes))}")
        result.append(wide.pop() if wide else 1)
    return tuple(result)


def with_size(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with one axis replaced by `sizes`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
