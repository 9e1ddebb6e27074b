"""Tensors with no operands."""

import math
from typing import Any

import numpy as np

from ...ir.support.errors import GraphError
from ...ir.types import TensorType, show
from ..arguments import INT_MAX, as_array, as_dtype, as_flag, as_int, as_shape, need
from ..recorder import Recorder, is_number, number_as, operator
from ..sizes import Dims, Size, names_in
from ..tensor import Tensor


def fit_initial(values: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = as_array(values, "float32")
    fits = array.shape in (shape, (math.prod(shape),))
    need(fits, f"initial values of shape {show(shape)}, or as many in one axis", list(array.shape))
    return array.reshape(shape)


class Leaves(Recorder):
    def _check_name(self, name: Any) -> None:
        need(isinstance(name, str) and name != "", "a name", name)
        if name in self._inputs or name in self._parameters:
            kind = "an input" if name in self._inputs else "a parameter"
            raise GraphError(f"the graph already has {kind} named {name!r}; use that tensor again instead")

    @operator
    def input(self, name: str, shape: Any, dtype: Any = "float32") -> Tensor:
        """Data given at run time. A string in `shape` names a size that may vary from step to step.

        `dtype` is "float32", "int32" or "bool". Other integer types are held as int32.
        """
        self._check_name(name)
        self._inputs[name] = self._node("input", (), TensorType(as_shape(shape), as_dtype(dtype)), name=name)
        return self._inputs[name]

    @operator
    def parameter(self, name: str, shape: Any, init: Any = None, trainable: bool = True) -> Tensor:
        """Float32 values that a Session keeps. `init` is an array, a number or an initializer.

        Without `init`, the parameter must be set before the first step.
        """
        self._check_name(name)
        shape = as_shape(shape)
        need(not names_in(shape), "fixed sizes", list(shape))
        need(not isinstance(init, Size), "initial values that are fixed", init)
        if init is not None and not callable(init):
            init = number_as(init, "float32") if is_number(init) else fit_initial(init, shape)
        if not as_flag(trainable, "trainable"):
            self._frozen.add(name)
        self._initial[name] = init
        self._parameters[name] = self._node("parameter", (), TensorType(shape), name=name)
        return self._parameters[name]

    @operator
    def constant(self, array: Any, dtype: Any = None) -> Tensor:
        """A copy of `array`, compiled into the plan. A list of Python ints serves as ids or as floats."""
        return self._constant(array, None if dtype is None else as_dtype(dtype))

    @operator
    def scalar(self, value: Any, dtype: Any = "float32") -> Tensor:
        """A number or a named size, as a tensor of shape []."""
        need(is_number(value), "a number", value)
        return self._full(value, as_dtype(dtype))

    def _nothing(self, shape: Dims, dtype: str) -> Tensor:
        """A tensor with no elements. It can only be an output, and is held as one zero that nobody reads."""
        zero = self._full(0, dtype)
        zero._type = TensorType(shape, dtype)
        return zero

    @operator
    def random_uniform(self, shape: Any) -> Tensor:
        """Values in [0, 1), fresh on each step and run."""
        # The top 24 bits are all that a float32 holds exactly, and so the result never rounds up to 1.
        top = self._emit("quotient", self._random_bits(as_shape(shape)), self._full(2**7, "int32"))
        return self._emit("cast", top, dtype="float32") * 2.0**-24

    @operator
    def random_normal(self, shape: Any) -> Tensor:
        """Standard normal values, fresh on each step and run."""
        squared = self._emit("log", 1.0 - self.random_uniform(shape)) * -2.0
        # A device's logarithm may come out just above zero near 1.
        radius = self._emit("sqrt", self._emit("abs", squared))
        return radius * self._emit("cos", (self.random_uniform(shape) - 0.5) * (2 * math.pi))

    @operator
    def random_int(self, low: int, high: int, shape: Any) -> Tensor:
        """Integers in [low, high), fresh on each step and run."""
        low, high = as_int(low, "low"), as_int(high, "high")
        need(0 < high - low <= INT_MAX, f"high - low to be from 1 to {INT_MAX:,}", low, high)
        drawn = self._emit("remainder", self._random_bits(as_shape(shape)), self._full(high - low, "int32"))
        return drawn + low if low else drawn
