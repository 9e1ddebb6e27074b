"""Writing and reading Relax modules. Every pass reads one with `read` and writes one with a Builder.

An IRModule's `main` is one dataflow block. Each of its parameters is a slot (named memory that a Session
owns), and each of its results is written to a slot. A slot that is both is updated, and
its readers see the old value.

A call with several results is a tuple in Relax. Passes never see that: each item is a Value, with the call's
operator and operands. So they copy, share and drop results one by one, as they do any other value.

Relax's objects never change, so an IRModule shares with the one before it each binding that a pass only
copied. Decoding takes longer than most passes' own work, so an IRModule keeps the values that it was
written from. Their attributes and types are read back from Relax once for each distinct kind of call.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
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

_PROGRAM = "gradkiln_program"  # the attribute in which an IRModule keeps it


class IRModule(Protocol):
    """TVM's class of this name, which a type checker cannot see."""

    def __getitem__(self, name: str) -> Any: ...

    def get_global_vars(self) -> Any: ...


class Value:
    """One Relax variable with its binding decoded. While its Builder is open, it takes arithmetic.

    `binding` is Relax's, where the value has a plain one or is an exact copy of such a value.
    `checked` says that the verifier has compared its variable's type with the operator table's.
    """

    __slots__ = (
        *("_spelling", "args", "attrs", "binding", "builder", "checked"),
        *("kind", "op", "origin", "type", "var"),
    )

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
        spelling: str | None = None,
    ) -> None:
        self.var, self.op, self.args, self.attrs = var, op, tuple(args), attrs
        self.type, self.origin, self.builder, self.binding = type, origin, builder, binding
        self._spelling, self.checked = spelling, False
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
    def spelling(self) -> str:
        """Its attributes as text, which is equal only where they mean the same."""
        if self._spelling is None:
            self._spelling = encoding.spelling(self.attrs)
        return self._spelling

    def on(self, args: Sequence["Value"]) -> "Value":
        """The same operator on other operands of the same types. It belongs to no IRModule."""
        return Value(None, self.op, args, self.attrs, self.type, self.origin, None, None, self._spelling)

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
        self._functions: dict[Kernel, tuple[Any, Any, Kernel]] = {}
        self._forms: dict[Hashable, encoding.Form] = {}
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
        key = _key(op, args, attrs)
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
        if kernel not in self._functions:
            name = ir.GlobalVar(f"{kernel.name}_{len(self._functions)}")
            function, written = self._function(kernel)
            relax.expr._update_type(name, function.ty)
            self._functions[kernel] = name, function, written
        outputs = _fused_values(self._functions[kernel][2], args, tuple(origins))
        for value in outputs:
            value.var = self._var(value.type)
            self._keep(value)
        return outputs

    def finish(self, results: Mapping[str, Value]) -> IRModule:
        """The IRModule that computes `results`, less every value and slot that they do not need."""
        live = needed(results.values())
        slots = [value for value in self._slots.values() if value in live]
        body = [x for x in self.values if x.op == "fused" or (x in live and x.op != "slot")]
        attrs = {"global_symbol": "main", "results": list(results)}
        main = _assemble(slots, self._bind(slots, body), list(results.values()), attrs)
        functions = {name: function for name, function, _ in self._functions.values()}
        ir_module = ir.IRModule({ir.GlobalVar("main"): main, **functions})
        setattr(ir_module, _PROGRAM, Program([*slots, *body], dict(results)))
        # A build pauses the cycle collector, so values that knew their Builder would pile up.
        for value in self.values:
            value.builder = None
        self._finished = True
        return ir_module

    def _function(self, kernel: Kernel) -> tuple[Any, Kernel]:
        """With the kernel as Relax holds it."""
        values: list[Value] = []
        for n, node in enumerate(kernel.nodes):
            if node.op == "slot":
                var = relax.Var(f"in{n}", encoding.relax_type(node.type))
            else:
                var = encoding.variable(f"v{n}", node.type)
            values.append(Value(var, node.op, [values[arg] for arg in node.args], node.attr, node.type))
        inputs, body = values[: kernel.inputs], values[kernel.inputs :]
        bindings, outputs = self._bind(inputs, body), [values[n] for n in kernel.outputs]
        return _assemble(inputs, bindings, outputs, {"Primitive": True}), kernel_of(inputs, body, outputs)

    def _bind(self, slots: Iterable[Value], body: Iterable[Value]) -> list[Any]:
        """It leaves each value as decoding would give it. A tuple is bound before the first of its items."""
        decoder = encoding.Decoder()
        for slot in slots:
            slot.type, slot.origin = decoder.read_type(slot.var), None
            slot.attrs = slot.attrs | {"shape": slot.type.shape}
        bindings: list[Any] = []
        tuples: dict[Hashable, tuple[Any, Origin | None]] = {}

        def bind_tuple(call: Hashable, whole: Any, origin: Origin | None) -> None:
            tuples[call] = relax.DataflowVar(f"t{len(bindings)}", whole.ty), origin
            bindings.append(encoding.binding(tuples[call][0], whole))

        for value in body:
            if value.binding is not None:
                bindings.append(value.binding)
                continue
            operands = [arg.var for arg in value.args]
            if value.op == "fused":
                # A kernel's outputs follow one another, so only the latest call of one is needed.
                if (item := value.attrs["output"]) == 0:
                    name, function, _ = self._functions[value.attrs["kernel"]]
                    bind_tuple(
                        None, encoding.kernel_call(name, function, operands, value.attrs["origins"]), None
                    )
                bindings.append(encoding.binding(value.var, encoding.item(tuples[None][0], item)))
            elif OPS[value.op].results:
                item, whole = value.attrs.get(RESULT, 0), for_result(value.attrs)
                form = self._form(value, operands, whole, encoding.spelling(whole))
                if (call := value.call) not in tuples:
                    bind_tuple(call, form.call(operands, value.origin), value.origin)
                var, value.origin = tuples[call]
                value.attrs, value._spelling, value.type = (
                    for_result(form.attrs, item),
                    None,
                    form.types[item],
                )
                bindings.append(encoding.binding(value.var, encoding.item(var, item)))
            else:
                if value.op == "constant":
                    expr, value.origin = encoding.constant(value.attrs["data"]), None
                else:
                    form = self._form(value, operands, value.attrs, value.spelling)
                    value.attrs, value._spelling, value.type = form.attrs, form.spelling, form.types[0]
                    expr = form.call(operands, value.origin)
                value.binding = encoding.binding(value.var, expr)
                bindings.append(value.binding)
        return bindings

    def _form(self, value: Value, operands: list[Any], attrs: dict[str, Any], spelling: str) -> encoding.Form:
        types = [arg.type for arg in value.args]
        if (form := self._forms.get(key := (value.op, spelling, *types))) is None:
            form = self._forms[key] = encoding.form_of(value.op, operands, types, attrs)
        return form

    def _var(self, type: TensorType) -> Any:
        return encoding.variable(f"v{len(self.values)}", type)

    def _keep(self, value: Value) -> Value:
        self.values.append(value)
        return value


def _key(op: str, args: Sequence[Value], attrs: Mapping[str, Any]) -> tuple[Any, ...]:
    return op, tuple(args), encoding.spelling(attrs)


def _results(
    op: str, args: Sequence[Value], attrs: Mapping[str, Any], origin: Origin | None = None
) -> list[Value]:
    types = encoding.result_types(op, [arg.type for arg in args], attrs)
    return [Value(None, op, args, for_result(attrs, n), type, origin) for n, type in enumerate(types)]


def _assemble(params: list[Value], bindings: list[Any], results: list[Value], attrs: dict[str, Any]) -> Any:
    type = encoding.tuple_type(value.type for value in results)
    returned = relax.Var("results", type)
    last = relax.VarBinding(returned, ir.Tuple([value.var for value in results]))
    body = relax.SeqExpr([relax.DataflowBlock([*bindings, last])], returned)
    relax.expr._update_type(body, type)
    return relax.Function([p.var for p in params], body, type, attrs=ir.make_node("ir.DictAttrs", **attrs))


def _fused_values(kernel: Kernel, args: Sequence[Value], origins: tuple[Origin, ...]) -> list[Value]:
    return [
        Value(
            None, "fused", args, {"kernel": kernel, "output": n, "origins": origins}, kernel.nodes[node].type
        )
        for n, node in enumerate(kernel.outputs)
    ]


def read(ir_module: IRModule) -> Program:
    """Every caller gets the same Program, so none may change it."""
    if not hasattr(ir_module, _PROGRAM):
        setattr(ir_module, _PROGRAM, decode(ir_module))
    return getattr(ir_module, _PROGRAM)


def decode(ir_module: IRModule) -> Program:
    """From Relax's objects alone."""
    values, results = _read_function(ir_module["main"], ir_module)
    return Program(values, dict(zip(map(str, ir_module["main"].attrs["results"]), results, strict=True)))


def _read_function(function: Any, ir_module: Any) -> tuple[list[Value], list[Value]]:
    # By address, since TVM compares two variables in Python. `function` keeps them all alive.
    by_var: dict[int, Value] = {}
    calls: dict[int, list[Value]] = {}
    kernels: dict[str, Kernel] = {}
    decoder, types = encoding.Decoder(), dict[Hashable, TensorType]()

    def values_of(variables: Sequence[Any]) -> list[Value]:
        return [by_var[var.__chandle__()] for var in variables]

    for var in encoding.items(function.params):
        held = decoder.read_type(var)
        attrs = {"slot": str(var.name), "shape": held.shape, "dtype": held.dtype}
        by_var[var.__chandle__()] = Value(var, "slot", (), attrs, held)
    *bindings, last = encoding.items(function.body.blocks[0].bindings)
    for binding in bindings:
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
