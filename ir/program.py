"""Writing and reading Relax modules. Every pass reads one with `read` and writes one with a Builder.

An IRModule's `main` is one dataflow block. Each of its parameters is a slot (named memory that a Session
owns), and each of its results is written to a slot. A slot that is both is updated, and
its readers see the old value.

A call with several results is a tuple in Relax. Passes never see that: each item is a Value, with the call's
operator and operands. So they copy, share and drop results one by one, as they do any other value.

Relax's objects never change, so an IRModule shares with the one before it each binding that a pass only
copied. Such a binding is neither written nor decoded again.
"""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, Union

from tvm import ir, relax

from . import encoding
from .dtypes import is_float
from .kernel import Kernel, Node
from .ops import OPS, Kind
from .ops.base import RESULT, for_result
from .support.errors import CompileError
from .support.reachable import reachable
from .types import Origin, Shape, TensorType

Operand = Union["Value", float]


class IRModule(Protocol):
    """TVM's class of this name, which a type checker cannot see."""

    def __getitem__(self, name: str) -> Any: ...

    def get_global_vars(self) -> Any: ...


class Value:
    """One Relax variable with its binding decoded. While its Builder is open, it takes arithmetic.

    `binding` is Relax's, where the value was read from a plain one or is an exact copy of such a value.
    """

    __slots__ = ("args", "attrs", "binding", "builder", "kind", "op", "origin", "type", "var")

    def __init__(
        self,
        var: Any,
        op: str,
        args: Sequence["Value"],
        attrs: dict[str, Any],
        type: TensorType,
        origin: Origin | None = None,
        builder: "Builder | None" = None,
        binding: Any = None,
    ) -> None:
        self.var, self.op, self.args, self.attrs = var, op, tuple(args), attrs
        self.type, self.origin, self.builder, self.binding = type, origin, builder, binding
        # A call of a kernel has none.
        if op != "fused":
            self.kind: Kind = OPS[op].kind

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def call(self) -> Hashable:
        """Equal for the results of one call of an operator, and for no other values."""
        return _key(self.op, self.args, for_result(self.attrs)) if OPS[self.op].results else self

    def _apply(self, op: str, *operands: Operand) -> "Value":
        if self.builder is None:
            raise CompileError("a value of a finished module must be copied into a Builder first")
        return self.builder.emit(op, *operands)

    def __add__(self, other: Operand) -> "Value":
        return self._apply("add", self, other)

    def __radd__(self, other: float) -> "Value":
        return self._apply("add", other, self)

    def __sub__(self, other: Operand) -> "Value":
        return self._apply("sub", self, other)

    def __rsub__(self, other: float) -> "Value":
        return self._apply("sub", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return self._apply("mul", self, other)

    def __rmul__(self, other: float) -> "Value":
        return self._apply("mul", other, self)

    def __truediv__(self, other: Operand) -> "Value":
        return self._apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return self._apply("div", other, self)

    def __matmul__(self, other: "Value") -> "Value":
        return self._apply("matmul", self, other)

    def __neg__(self) -> "Value":
        return self._apply("neg", self)

    def __repr__(self) -> str:
        return f"<{self.op} {self.type}>"


@dataclass(frozen=True)
class Program:
    """`main`, decoded. `values` is in order of definition and starts with the slots.

    After fusion a call of a kernel is a run of values of op "fused", one for each of its outputs. They
    share their `args`; their attributes are `kernel`, `output` (which one) and `origins` (the user's lines).
    """

    values: list[Value]
    results: dict[str, Value]

    @property
    def slots(self) -> dict[str, Value]:
        return {value.attrs["slot"]: value for value in self.values if value.op == "slot"}

    def users(self) -> dict[Value, list[Value]]:
        users: dict[Value, list[Value]] = {value: [] for value in self.values}
        for value in self.values:
            for arg in value.args:
                users[arg].append(value)
        return users

    def uses(self) -> Counter[Value]:
        """As an operand or as a result."""
        return Counter([*(arg for value in self.values for arg in value.args), *self.results.values()])


def needed(roots: Iterable[Value]) -> set[Value]:
    """The roots, and all that they are computed from."""
    return reachable(roots, lambda value: value.args)


class Builder:
    """Emits an IRModule. New values get `origin`. Equal expressions are emitted once."""

    def __init__(self) -> None:
        self.origin: Origin | None = None
        self.values: list[Value] = []
        self._slots: dict[str, Value] = {}
        self._known: dict[tuple[Any, ...], Value] = {}
        self._types: dict[tuple[Any, ...], TensorType] = {}
        self._functions: dict[Kernel, tuple[Any, Any]] = {}
        self._encoder = encoding.Encoder()
        self._inherited: set[int] = set()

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
        key = _key(op, args, attrs)
        if (value := self._known.get(key)) is None:
            types = [arg.type for arg in args]
            signature = op, key[-1], *types
            if (type := self._types.get(signature)) is None:
                type = self._types[signature] = OPS[op].infer(*types, **attrs)
            value = Value(self._var(type), op, args, attrs, type, self.origin, self)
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
        args = [copies[arg] for arg in value.args]
        binding = value.binding
        for new, old in zip(args, value.args, strict=True):
            if new.var is not old.var:
                if new.type != old.type:
                    return self.emit(value.op, *args, **value.attrs)
                binding = None
        # A variable is bound once, however often its value is copied.
        if value.binding is None or (address := value.var.__chandle__()) in self._inherited:
            return self.emit(value.op, *args, **value.attrs)
        key = _key(value.op, args, value.attrs)
        if (copy := self._known.get(key)) is None:
            self._inherited.add(address)
            copy = Value(value.var, value.op, args, value.attrs, value.type, value.origin, self, binding)
            self._known[key] = self._keep(copy)
        return copy

    def call(self, kernel: Kernel, args: Sequence[Value], origins: Iterable[Origin] = ()) -> list[Value]:
        """Calls a fused kernel, which becomes a private function marked Primitive."""
        if kernel not in self._functions:
            name, function = ir.GlobalVar(f"{kernel.name}_{len(self._functions)}"), _function(kernel)
            relax.expr._update_type(name, function.ty)
            self._functions[kernel] = name, function
        outputs = _fused_values(kernel, args, tuple(origins))
        for value in outputs:
            value.var = self._var(value.type)
            self._keep(value)
        return outputs

    def finish(self, results: Mapping[str, Value]) -> IRModule:
        """The IRModule that computes `results`, less every value and slot that they do not need."""
        live = needed(results.values())
        bindings = self._bind(x for x in self.values if x.op == "fused" or (x in live and x.op != "slot"))
        slots = [value for value in self._slots.values() if value in live]
        attrs = {"global_symbol": "main", "results": list(results)}
        main = _assemble(slots, bindings, list(results.values()), attrs)
        ir_module = ir.IRModule({ir.GlobalVar("main"): main, **dict(self._functions.values())})
        self._close()
        return relax.transform.Normalize()(ir_module)

    def _close(self) -> None:
        """A build pauses the cycle collector, so values that knew their Builder would pile up."""
        for value in self.values:
            value.builder = None

    def _bind(self, values: Iterable[Value]) -> list[Any]:
        """A tuple is bound before the first of its items."""
        bindings: list[Any] = []
        tuples: dict[Hashable, Any] = {}
        for value in values:
            if value.binding is not None:
                bindings.append(value.binding)
                continue
            is_fused = value.op == "fused"
            if is_fused or OPS[value.op].results:
                # A kernel's outputs follow one another, so only the latest call of one is needed.
                call, item = (
                    (None, value.attrs["output"]) if is_fused else (value.call, value.attrs.get(RESULT, 0))
                )
                if call not in tuples or (is_fused and item == 0):
                    whole = self._tuple(value)
                    tuples[call] = relax.DataflowVar(f"t{len(bindings)}", whole.ty)
                    bindings.append(relax.VarBinding(tuples[call], whole))
                expr = ir.TupleGetItem(tuples[call], item)
            else:
                operands, type = [arg.var for arg in value.args], encoding.relax_type(value.type)
                expr = self._encoder.encode(value.op, operands, value.attrs, type, value.origin)
            bindings.append(encoding.binding(value.var, expr))
        return bindings

    def _tuple(self, item: Value) -> Any:
        operands = [arg.var for arg in item.args]
        if item.op == "fused":
            name, function = self._functions[item.attrs["kernel"]]
            spans = ir.SequentialSpan([encoding.span(origin) for origin in item.attrs["origins"]])
            return ir.Call(name, operands, span=spans, ret_ty=function.ret_ty)
        type = encoding.tuple_type(each.type for each in _results(item.op, item.args, item.attrs))
        return self._encoder.encode(item.op, operands, for_result(item.attrs), type, item.origin)

    def _var(self, type: TensorType) -> Any:
        return encoding.variable(f"v{len(self.values)}", type)

    def _keep(self, value: Value) -> Value:
        self.values.append(value)
        return value


def _key(op: str, args: Sequence[Value], attrs: Mapping[str, Any]) -> tuple[Any, ...]:
    return op, *args, repr(sorted(attrs.items())) if attrs else ""


def _results(
    op: str, args: Sequence[Value], attrs: Mapping[str, Any], origin: Origin | None = None
) -> list[Value]:
    types = [arg.type for arg in args]
    each = (for_result(attrs, n) for n in range(OPS[op].result_count(attrs)))
    return [Value(None, op, args, own, OPS[op].infer(*types, **own), origin) for own in each]


def _assemble(params: list[Value], bindings: list[Any], results: list[Value], attrs: dict[str, Any]) -> Any:
    type = encoding.tuple_type(value.type for value in results)
    returned = relax.Var("results", type)
    last = relax.VarBinding(returned, ir.Tuple([value.var for value in results]))
    body = relax.SeqExpr([relax.DataflowBlock([*bindings, last])], returned)
    return relax.Function([p.var for p in params], body, type, attrs=ir.make_node("ir.DictAttrs", **attrs))


def _function(kernel: Kernel) -> Any:
    b = Builder()
    values: list[Value] = []
    for number, node in enumerate(kernel.nodes):
        if node.op == "slot":
            values.append(b.slot(f"in{number}", node.type))
        else:
            args = [values[arg] for arg in node.args]
            values.append(b._keep(Value(b._var(node.type), node.op, args, node.attr, node.type)))
    bindings = b._bind(values[kernel.inputs :])
    return _assemble(
        values[: kernel.inputs], bindings, [values[n] for n in kernel.outputs], {"Primitive": True}
    )


def _fused_values(kernel: Kernel, args: Sequence[Value], origins: tuple[Origin, ...]) -> list[Value]:
    return [
        Value(
            None, "fused", args, {"kernel": kernel, "output": n, "origins": origins}, kernel.nodes[node].type
        )
        for n, node in enumerate(kernel.outputs)
    ]


_decoded: ContextVar[tuple[IRModule, Program] | None] = ContextVar("decoded", default=None)


@contextlib.contextmanager
def already_read(ir_module: IRModule, program: Program) -> Iterator[None]:
    """Inside, `read(ir_module)` gives `program`, and another IRModule is decoded only where it differs.

    Decoding takes longer than most passes' own work.
    """
    token = _decoded.set((ir_module, program))
    try:
        yield
    finally:
        _decoded.reset(token)


def read(ir_module: IRModule) -> Program:
    if (known := _decoded.get()) and known[0] is ir_module:
        return known[1]
    values, results = _read_function(ir_module["main"], ir_module, known[1].values if known else ())
    return Program(values, dict(zip(map(str, ir_module["main"].attrs["results"]), results, strict=True)))


def _read_function(
    function: Any, ir_module: Any, earlier: Sequence[Value] = ()
) -> tuple[list[Value], list[Value]]:
    # By address, since TVM compares two variables in Python. `function` keeps them all alive.
    by_var: dict[int, Value] = {}
    calls: dict[int, list[Value]] = {}
    kernels: dict[str, Kernel] = {}
    decoder, types = encoding.Decoder(), dict[Hashable, TensorType]()
    decoded = {value.binding.__chandle__(): value for value in earlier if value.binding is not None}

    def values_of(variables: Sequence[Any]) -> list[Value]:
        return [by_var[var.__chandle__()] for var in variables]

    for var in encoding.items(function.params):
        held = decoder.read_type(var)
        attrs = {"slot": str(var.name), "shape": held.shape, "dtype": held.dtype}
        by_var[var.__chandle__()] = Value(var, "slot", (), attrs, held)
    *bindings, last = encoding.items(function.body.blocks[0].bindings)
    for binding in bindings:
        if (old := decoded.get(binding.__chandle__())) is not None:
            args = [by_var[arg.var.__chandle__()] for arg in old.args]
            value = Value(old.var, old.op, args, old.attrs, old.type, old.origin, None, binding)
            by_var[old.var.__chandle__()] = value
            continue
        var, expr = binding.var, binding.value
        # By class alone, since TVM makes `isinstance` slow.
        if type(expr) is ir.TupleGetItem:
            value = by_var[var.__chandle__()] = calls[expr.tuple_value.__chandle__()][expr.index]
            value.var = var
        elif type(expr) is ir.Call and type(expr.op) is ir.GlobalVar:
            name = expr.op.name_hint
            if name not in kernels:
                kernels[name] = _read_kernel(ir_module[name])
            origins = tuple(map(encoding.origin_of, encoding.items(expr.span.spans)))
            args = values_of(encoding.items(expr.args))
            calls[var.__chandle__()] = _fused_values(kernels[name], args, origins)
        else:
            op, operands, attrs, key = decoder.decode(expr)
            args, origin = values_of(operands), encoding.read_origin(expr)
            if OPS[op].results:
                calls[var.__chandle__()] = _results(op, args, attrs, origin)
            else:
                signature = key, *[arg.type for arg in args]
                if (inferred := types.get(signature)) is None:
                    inferred = types[signature] = OPS[op].infer(*signature[1:], **attrs)
                by_var[var.__chandle__()] = Value(var, op, args, attrs, inferred, origin, None, binding)
    return list(by_var.values()), values_of(encoding.items(last.value.fields))


def _read_kernel(function: Any) -> Kernel:
    values, results = _read_function(function, None)
    inputs = len(function.params)
    return kernel_of(values[:inputs], values[inputs:], results)


def kernel_of(inputs: Sequence[Value], body: Sequence[Value], outputs: Sequence[Value]) -> Kernel:
    """The kernel that loads `inputs`, computes `body` in that order, and stores `outputs`."""
    number = {value: n for n, value in enumerate([*inputs, *body])}
    nodes = [Node("slot", (), (), value.type) for value in inputs]
    for value in body:
        args = tuple(number[arg] for arg in value.args)
        nodes.append(Node(value.op, args, tuple(sorted(value.attrs.items())), value.type))
    return Kernel(tuple(nodes), len(inputs), tuple(number[value] for value in outputs))
