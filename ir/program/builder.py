"""Emitting the Values of a new IRModule."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tvm import relax

from .. import encoding
from ..dtypes import is_float
from ..kernel import Kernel
from ..ops import OPS
from ..ops.base import RESULT, for_result
from ..types import Origin, Shape, TensorType
from .assembling import Assembler
from .values import IRModule, Operand, Value, fused_values, key_of, needed


class Builder:
    """Emits an IRModule. New values get `origin`. Equal expressions are emitted once."""

    def __init__(self) -> None:
        self.origin: Origin | None = None
        self.values: list[Value] = []
        self._slots: dict[str, Value] = {}
        self._known: dict[tuple[Any, ...], Value] = {}
        self._types: dict[tuple[Any, ...], TensorType] = {}
        self._assembler = Assembler()
        self._inherited: set[int] = set()
        self._finished = False

    def slot(self, name: str, type: TensorType) -> Value:
        return self._slot(name, type, None)

    def _slot(self, name: str, type: TensorType, var: Any) -> Value:
        if name not in self._slots:
            var = relax.Var(name, encoding.relax_type(type)) if var is None else var
            attrs = {"slot": name, "shape": type.shape, "dtype": type.dtype}
            self._slots[name] = self._keep(Value(var, "slot", (), attrs, type, self.origin, self))
        return self._slots[name]

    def emit(self, op: str, *operands: Operand, **attrs: Any) -> Value:
        """A Python number among the operands takes the dtype of the last value beside it."""
        args = self._as_values(op, operands)
        if attrs.get(RESULT) == 0:
            del attrs[RESULT]
        key = key_of(op, args, attrs)
        if (value := self._known.get(key)) is None:
            types = [arg.type for arg in args]
            signature = op, key[-1], *types
            if (type := self._types.get(signature)) is None:
                type = self._types[signature] = OPS[op].infer(*types, **attrs)
            value = Value(self._var(type), op, args, attrs, type, self.origin, self, None, key[-1])
            self._known[key] = self._keep(value)
        return value

    def _as_values(self, op: str, operands: Sequence[Operand]) -> list[Value]:
        values = [x for x in operands if isinstance(x, Value)]
        if len(values) == len(operands):
            return values
        only_condition = op == "where" and not any(isinstance(x, Value) for x in operands[1:])
        dtype = values[-1].dtype if values and not only_condition else "float32"
        return [x if isinstance(x, Value) else self.full(x, (), dtype) for x in operands]

    def emit_all(self, op: str, *operands: Operand, **attrs: Any) -> list[Value]:
        """Every result of the operator. `emit` gives one, which is the first unless `result=` says."""
        return [self.emit(op, *operands, **for_result(attrs, n)) for n in range(OPS[op].result_count(attrs))]

    def full(self, value: float, shape: Shape = (), dtype: str = "float32") -> Value:
        plain = float(value) if is_float(dtype) else int(value)
        return self.emit("full", value=plain, shape=shape, dtype=dtype)

    def reshape(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self.emit("reshape", x, shape=shape)

    def broadcast_to(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self.emit("broadcast_to", x, shape=shape)

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.emit("cast", x, dtype=dtype)

    def crop(self, x: Value, shape: Shape, starts: Shape = ()) -> Value:
        """The block of that shape which begins at `starts`, or else at the first element."""
        return self.emit("slice", x, starts=starts or (0,) * len(shape), steps=(1,) * len(shape), shape=shape)

    def pad(self, x: Value, shape: Shape, fill: float = 0.0, starts: Shape = ()) -> Value:
        """The inverse of `crop`."""
        rank = len(shape)
        return self.emit("place", x, starts=starts or (0,) * rank, steps=(1,) * rank, shape=shape, fill=fill)

    def element(self, vector: Value, number: int) -> Value:
        return self.reshape(self.crop(vector, (1,), (number,)), ())

    def copy(self, value: Value, copies: Mapping[Value, Value]) -> Value:
        """`value`, from another IRModule, on the copies of its operands."""
        self.origin = value.origin
        if value.op == "slot":
            return self._slot(value.attrs["slot"], value.type, value.var)
        args, binding = tuple(map(copies.__getitem__, value.args)), value.binding
        for new, old in zip(args, value.args):  # noqa: B905
            if new.var is not old.var:
                if new.type != old.type:
                    return self.emit(value.op, *args, **value.attrs)
                binding = None
        # A variable is bound once, however often its value is copied.
        if value.binding is None or self._finished or (address := value.var.__chandle__()) in self._inherited:
            return self.emit(value.op, *args, **value.attrs)
        key = value.op, args, value.spelling
        if (copy := self._known.get(key)) is None:
            self._inherited.add(address)
            copy = Value(
                value.var, value.op, args, value.attrs, value.type, value.origin, self, binding, key[2]
            )
            copy.checked = value.checked
            self._known[key] = copy
            self.values.append(copy)
        return copy

    def call(self, kernel: Kernel, args: Sequence[Value], origins: Iterable[Origin] = ()) -> list[Value]:
        """Calls a fused kernel, which becomes a private function marked Primitive."""
        outputs = fused_values(self._assembler.declare(kernel), args, tuple(origins))
        for value in outputs:
            value.var = self._var(value.type)
            self._keep(value)
        return outputs

    def finish(self, results: Mapping[str, Value]) -> IRModule:
        """The IRModule that computes `results`, less every value and slot that they do not need."""
        live = needed(results.values())
        slots = [value for value in self._slots.values() if value in live]
        body = [x for x in self.values if x.op == "fused" or (x in live and x.op != "slot")]
        ir_module = self._assembler.module(slots, body, results)
        # A build pauses the cycle collector, so values that knew their Builder would pile up.
        for value in self.values:
            value.builder = None
        self._finished = True
        return ir_module

    def _var(self, type: TensorType) -> Any:
        return encoding.variable(f"v{len(self.values)}", type)

    def _keep(self, value: Value) -> Value:
        self.values.append(value)
        return value
