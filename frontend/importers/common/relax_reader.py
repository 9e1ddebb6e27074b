"""The reader from Relax to Graph, which serves both importers.

TVM converts one operator at a time. Each becomes a small Relax function whose parameters have the types
that the Graph has given its operands, so a wrong shape in Relax cannot spread, and a refusal has a name.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import ir, relax, tirx

from ...graph import Graph
from ...sizes import Dim, Size
from ...tensor import Tensor
from .refusals import UnsupportedError
from .relax_operators import RULES
from .values import Value, dtype_of, tensor, vector_of

_LARGEST_CONSTANT = 64
_OF_SIZES = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
}


def through_relax(g: Graph, operands: Sequence[Any], convert: Callable[[Any, list[Any]], Any]) -> Any:
    """What `convert(builder, Relax operands)` builds, as a value or a tuple of them."""
    reader, builder = _Reader(g), relax.BlockBuilder()
    given = [reader.declare(x) for x in operands]
    with builder.function("main", params=reader.parameters), np.errstate(all="ignore"):
        result = relax.Tuple([])
        try:
            result = builder.normalize(convert(builder, given))
        finally:
            # A builder that is left unfinished prints a warning.
            builder.emit_func_output(result)
    return reader.result_of(builder.get()["main"])


class _Reader:
    def __init__(self, g: Graph) -> None:
        self.g = g
        self.parameters: list[Any] = []
        self._values: dict[Any, Any] = {}
        self._variables: dict[Size, Any] = {}

    def declare(self, x: Value) -> Any:
        if x is None:
            return None
        if isinstance(x, Size):
            if x not in self._variables:
                self._variables[x] = tirx.Var(f"n{len(self._variables)}", "int64")
                self._values[self._variables[x]] = x
            return self._variables[x]
        # TVM's converters expect indices to be int64, and mix them with their own.
        dtype = dtype_of(x).replace("int32", "int64")
        if not isinstance(x, Tensor) and x.size <= _LARGEST_CONSTANT:
            return relax.const(np.array(x, dtype), dtype)
        shape = [self.declare(size) if isinstance(size, Size) else size for size in x.shape]
        self.parameters.append(relax.Var(f"x{len(self.parameters)}", relax.TensorType(shape, dtype)))
        self._values[self.parameters[-1]] = x
        return self.parameters[-1]

    def result_of(self, function: Any) -> Any:
        for block in function.body.blocks:
            for binding in block.bindings:
                self._values[binding.var] = self._read(binding.value)
        return self._as_result(self._read(function.body.body))

    def _as_result(self, found: Any) -> Any:
        if isinstance(found, tuple):
            return tuple(map(self._as_result, found))
        if isinstance(found, list):
            return vector_of(self.g, found)
        return found if isinstance(found, Tensor | np.ndarray) else tensor(self.g, found)

    def _read(self, expr: Any) -> Any:
        """A tensor or an array, a tuple of values, a list of sizes for a shape, or a number."""
        if isinstance(expr, ir.GenericConst):
            return expr.value.numpy()
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return expr.value
        if isinstance(expr, ir.Var):
            return self._values[expr]
        if isinstance(expr, relax.ShapeExpr):
            return [self._read(size) for size in expr.values]
        if isinstance(expr, ir.Tuple):
            return tuple(map(self._read, expr.fields))
        if isinstance(expr, ir.TupleGetItem):
            return self._read(expr.tuple_value)[expr.index]
        if isinstance(expr, ir.Call):
            return self._call(expr)
        return self._size(expr)

    def _size(self, expr: Any) -> Dim:
        kind = type(expr).__name__
        if kind not in _OF_SIZES:
            raise UnsupportedError(f"it needs Relax's {kind}, which Graph has no equivalent of")
        return _OF_SIZES[kind](self._read(expr.a), self._read(expr.b))

    def _call(self, call: Any) -> Any:
        name = str(getattr(call.op, "name", call.op)).removeprefix("relax.")
        if name not in RULES:
            raise UnsupportedError(f"it needs Relax's {name}, which Graph has no equivalent of")
        return RULES[name](self.g, call.attrs, *(self._operand(self._read(arg)) for arg in call.args))

    def _operand(self, found: Any) -> Any:
        if isinstance(found, tuple):
            return tuple(map(self._operand, found))
        return tensor(self.g, found) if isinstance(found, np.ndarray) else found
