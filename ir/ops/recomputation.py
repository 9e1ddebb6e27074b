"""Two operators that have the value of their first operand, and exist for passes/training/recompute.py."""

from typing import Any

from .base import Kind, Op


def _edge_gradient(b: Any, g: Any, y: Any, x: Any, segment: int, backward: int) -> tuple[Any]:
    return (b.emit("edge", g, segment=segment, backward=1),)


def _first(x: Any, *_: Any, **__: Any) -> Any:
    return x


def _first_code(m: Any, x: Any, *_: Any, **__: Any) -> Any:
    return x


OPS = [
    # A value that leaves the segment which made it, or with `backward` the gradient that comes in there.
    Op("edge", Kind.POINTWISE, _first, _first, _edge_gradient, _first_code, flops=0),
    # To every pass it is a new value, which waits for its second operand: a number, or one of its shape.
    Op("barrier", Kind.POINTWISE, _first, _first, lambda b, g, *_: (g, None), _first_code, flops=0),
]
