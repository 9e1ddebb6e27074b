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


def _number_marker(name: str, gradient: Callable[..., Any]) -> Op:
    """It only holds its operands together, and nothing reads its value."""
    return Op(
        name,
        Kind.MARKER,
        lambda *_, **__: TensorType(()),
        _has_no_value,
        gradient,
        axes=mixed,
        work=one_sweep,
    )


def _scaled_gradient(b: Any, g: Any, y: Any, loss: Any, scale: Any) -> tuple[Any, None]:
    b.loss_scale = scale
    return g * scale, None


def _custom_gradient(b: Any, g: Any, y: Any, x: Any, joint: Any, place: int) -> tuple[None, Any]:
    b.arrived[joint.attrs["number"], place] = g
    return None, b.full(0.0)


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
    # A mask that is true within the run-time sizes. What a `where` hides by it is no part of the model.
    _marker("within", lambda *_: (None,)),
    # Its gradient goes to the second operand: the same value, written so that ties break as they should.
    _marker("surrogate", lambda b, g, *_: (None, g)),
    # The loss, whose gradient starts from the second operand instead of 1.
    _marker("scaled", _scaled_gradient),
    # A user's gradient: see passes/training/custom_rules.py. Each output is a `custom` of its value and the
    # `joint` of the inputs. The `rule` holds the inputs' gradients, made from `incoming` and `saved` values.
    _marker("custom", _custom_gradient),
    _number_marker("joint", lambda b, g, y, *inputs, number: b.by_rule(number, len(inputs))),
    _number_marker("rule", lambda b, g, y, *operands, **_: (None,) * len(operands)),
    _marker("incoming", lambda *_, **__: (None,)),
    _marker("saved", lambda b, g, y, x: (g,)),
]
