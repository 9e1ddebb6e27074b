"""What can be said of a tensor's elements while compiling."""

import math

import numpy as np

from ...ir.ops import OPS, Kind
from ...ir.program import Program, Value

# A mask of 8192 queries and keys.
MOST_ELEMENTS = 2**26
_MOST_CHOICES = 8
_DEEPEST = 24
_KINDS = (Kind.GENERATOR, Kind.POINTWISE, Kind.MOVEMENT, Kind.REDUCE)
_OTHERS = ("constant", "cumsum", "matmul", "stop_gradient")
REARRANGES = ("reshape", "transpose", "broadcast_to", "slice", "concat", "edge", "stop_gradient")


def compact(array: np.ndarray) -> np.ndarray:
    """With one element along each axis on which it does not vary."""
    for axis, size in enumerate(array.shape):
        if size > 1:
            bits, first = array.view(f"u{array.itemsize}"), (*(slice(None),) * axis, slice(1))
            if not array.strides[axis] or (bits == bits[first]).all():
                array = array[first]
    return array


def _apply(value: Value, operands: list[np.ndarray]) -> np.ndarray:
    """Floats are rounded after each operator, as on a device."""
    with np.errstate(all="ignore"):
        return np.asarray(OPS[value.op].reference(*operands, **value.attrs)).astype(value.dtype, copy=False)


class Known:
    """Calling it gives the compact elements of a value that depends on no slot, or else None."""

    def __init__(self, program: Program) -> None:
        self._fixed: dict[Value, bool] = {}
        self._arrays: dict[Value, np.ndarray | None] = {}
        self._choices: dict[Value, np.ndarray | None] = {}
        for value in program.values:
            self.is_fixed(value)

    def is_fixed(self, x: Value) -> bool:
        if x not in self._fixed:
            plain = (x.kind in _KINDS or x.op in _OTHERS) and x.dtype in ("float32", "int32", "bool")
            self._fixed[x] = plain and all(map(self.is_fixed, x.args))
        return self._fixed[x]

    def __call__(self, x: Value) -> np.ndarray | None:
        pending = [x] if self.is_fixed(x) else []
        while pending:
            value = pending.pop()
            if waits_for := [arg for arg in value.args if arg not in self._arrays]:
                pending += [value, *waits_for]
            elif value not in self._arrays:
                self._arrays[value] = self._computed(value)
        return self._arrays.get(x)

    def _computed(self, x: Value) -> np.ndarray | None:
        operands = [array for arg in x.args if (array := self._arrays[arg]) is not None]
        if len(operands) < len(x.args):
            return None
        if x.op == "full":
            return np.full((1,) * len(x.shape), x.attrs["value"], x.dtype)
        if x.op == "broadcast_to":
            return operands[0].reshape((1,) * (len(x.shape) - operands[0].ndim) + operands[0].shape)
        if x.kind is Kind.POINTWISE:
            work = math.prod(np.broadcast_shapes(*(each.shape for each in operands)))
        else:
            operands = [np.broadcast_to(each, arg.shape) for each, arg in zip(operands, x.args, strict=True)]
            terms = x.args[0].shape[-1] if x.op == "matmul" else 1
            work = max([x.type.size * terms, *(each.size for each in operands)])
        return compact(_apply(x, operands)) if work <= MOST_ELEMENTS else None

    def choices(self, x: Value, depth: int = 0) -> np.ndarray | None:
        """A few numbers among which every element is sure to be, or None."""
        if x not in self._choices:
            found = self._possible(x, depth) if depth < _DEEPEST else None
            found = None if found is None else np.unique(found)
            self._choices[x] = found if found is not None and found.size <= _MOST_CHOICES else None
        return self._choices[x]

    def _possible(self, x: Value, depth: int) -> np.ndarray | None:
        if x.dtype == "bool":
            return np.array([False, True])
        if self.is_fixed(x) and x.op != "where":
            return self(x)
        if x.kind is not Kind.POINTWISE and x.op not in REARRANGES:
            return None
        operands = [each for arg in x.args if (each := self.choices(arg, depth + 1)) is not None]
        if len(operands) < len(x.args):
            return None
        return np.concatenate(operands) if x.op in REARRANGES else _apply(x, list(np.meshgrid(*operands)))
