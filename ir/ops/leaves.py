"""Operators with no operands, and the markers that autodiff removes."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ..dtypes import is_float
from ..support.errors import CompileError
from ..types import TensorType
from .axes import Fates, Role, along, elementwise, mixed
from .base import Kind, Op, one_sweep


def _has_no_value(*_: Any, **__: Any) -> NoReturn:
    raise CompileError("this operator has no value of its own")


def _marker(name: str, gradient: Callable[..., Any]) -> Op:
    def first(x: Any, *_: Any, **__: Any) -> Any:
        return x

    return Op(name, Kind.MARKER, first, first, gradient, axes=elementwise, work=one_sweep)


def _grad_axes(result: TensorType, y: TensorType, x: TensorType) -> Fates:
    return [*mixed(result, y), along(Role.MIXED, x, *range(len(x.shape)))]


OPS = [
    # A parameter of the Relax function: memory that the Session owns, under the name `slot`.
    Op("slot", Kind.LEAF, lambda slot, shape, dtype: TensorType(shape, dtype), _has_no_value),
    # Always read from memory, so kernels that differ only in a constant are one kernel.
    Op("constant", Kind.LEAF, lambda data: data.type, lambda data: data.array),
    Op(
        "full",
        Kind.GENERATOR,
        lambda value, shape, dtype: TensorType(shape, dtype),
        lambda value, shape, dtype: np.full(shape, value, "float64" if is_float(dtype) else dtype),
    ),
    # Each element's row-major position.
    Op(
        "iota",
        Kind.GENERATOR,
        lambda shape: TensorType(shape, "int32"),
        lambda shape: np.arange(math.prod(shape), dtype="int32").reshape(shape),
    ),
    # The gradient of the one number `y` with respect to `x`.
    Op("grad", Kind.MARKER, lambda y, x: x, _has_no_value, axes=_grad_axes, work=one_sweep),
    # The markers below have the value of their first operand.
    _marker("stop_gradient", lambda *_: (None,)),
    # Keeps the target of a `grad` apart from any equal expression, whose uses must not count.
    _marker("watch", lambda b, g, y, x, number: (g,)),
    # A term of the loss, of a kind that says how it is weighted when batches are joined.
    _marker("term", lambda b, g, y, x, kind: (g,)),
    # An image that enters or leaves an operator in full precision, and so must not be rounded.
    _marker("unrounded", lambda b, g, y, x: (g,)),
    # Its gradient goes to the second operand: the same value, written so that ties break as they should.
    _marker("surrogate", lambda b, g, *_: (None, g)),
]
