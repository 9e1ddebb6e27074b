"""From Values to Relax's objects."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from tvm import ir, relax

from .. import encoding
from ..kernel import Kernel
from ..ops import OPS
from ..ops.base import RESULT, for_result
from ..types import Origin
from .decoding import remember
from .values import IRModule, Program, Value, kernel_of


class Assembler:
    """Makes one IRModule, with a private function for each kernel that it calls."""

    def __init__(self) -> None:
        self._functions: dict[Kernel, tuple[Any, Any, Kernel]] = {}
        self._forms: dict[Hashable, encoding.Form] = {}

    def declare(self, kernel: Kernel) -> Kernel:
        """Gives the kernel as Relax holds it."""
        if kernel not in self._functions:
            name = ir.GlobalVar(f"{kernel.name}_{len(self._functions)}")
            function, written = self._function(kernel)
            relax.expr._update_type(name, function.ty)
            self._functions[kernel] = name, function, written
        return self._functions[kernel][2]

    def module(self, slots: list[Value], body: list[Value], results: Mapping[str, Value]) -> IRModule:
        attrs = {"global_symbol": "main", "results": list(results)}
        main = _assemble(slots, self._bind(slots, body), list(results.values()), attrs)
        functions = {name: function for name, function, _ in self._functions.values()}
        ir_module = ir.IRModule({ir.GlobalVar("main"): main, **functions})
        remember(ir_module, Program([*slots, *body], dict(results)))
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
                value.settle(for_result(form.attrs, item), None, form.types[item])
                bindings.append(encoding.binding(value.var, encoding.item(var, item)))
            else:
                if value.op == "constant":
                    expr, value.origin = encoding.constant(value.attrs["data"]), None
                else:
                    form = self._form(value, operands, value.attrs, value.spelling)
                    value.settle(form.attrs, form.spelling, form.types[0])
                    expr = form.call(operands, value.origin)
                value.binding = encoding.binding(value.var, expr)
                bindings.append(value.binding)
        return bindings

    def _form(self, value: Value, operands: list[Any], attrs: dict[str, Any], spelling: str) -> encoding.Form:
        types = [arg.type for arg in value.args]
        if (form := self._forms.get(key := (value.op, spelling, *types))) is None:
            form = self._forms[key] = encoding.form_of(value.op, operands, types, attrs)
        return form


def _assemble(params: list[Value], bindings: list[Any], results: list[Value], attrs: dict[str, Any]) -> Any:
    type = encoding.tuple_type(value.type for value in results)
    returned = relax.Var("results", type)
    last = relax.VarBinding(returned, ir.Tuple([value.var for value in results]))
    body = relax.SeqExpr([relax.DataflowBlock([*bindings, last])], returned)
    relax.expr._update_type(body, type)
    return relax.Function([p.var for p in params], body, type, attrs=ir.make_node("ir.DictAttrs", **attrs))
