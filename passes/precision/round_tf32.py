"""In tf32, values stay float32 in memory, and lose their last bits where a product reads them."""

import functools

from ...ir.copier import Copier
from ...ir.kernel import Kernel, Node
from ...ir.loops import in_each_body
from ...ir.program import IRModule, Value, read
from ..context import PassContext
from .narrow_operands import narrow_operands


def round_tf32(ir_module: IRModule, context: PassContext) -> IRModule:
    """Rounds the operands of contractions and attention right where they are read.

    It comes after fusion, so that a template finds the rounding beside its anchor whatever was stored.
    The halves that an optimizer's rule multiplies stay as they are.
    """
    if context.precision.name != "tf32":
        return ir_module
    b, with_tf32 = Copier(read(ir_module)), functools.cache(_with_tf32)
    loop = in_each_body(b, lambda body: round_tf32(body, context))

    def rounding(value: Value) -> Value | None:
        args = b.operands(value)
        if value.op == "fused":
            return b.call_again(value, with_tf32(value.attrs["kernel"]), args)
        if (count := narrow_operands(value.op, value.kind, value.attrs)) and args[0].dtype == "float32":
            args[:count] = (b.emit("round_tf32", arg) for arg in args[:count])
            return b.emit(value.op, *args, **value.attrs)
        return loop(value)

    return b.finish(b.run(rounding))


def _with_tf32(kernel: Kernel) -> Kernel:
    nodes: list[Node] = []
    number: dict[int, int] = {}
    rounded: dict[int, int] = {}
    for n, node in enumerate(kernel.nodes):
        args = [number[arg] for arg in node.args]
        for position, arg in enumerate(args[: narrow_operands(node.op, node.kind, node.attr)]):
            if nodes[arg].op != "round_tf32" and nodes[arg].type.dtype == "float32" and arg not in rounded:
                rounded[arg] = len(nodes)
                nodes.append(Node("round_tf32", (arg,), (), nodes[arg].type))
            args[position] = rounded.get(arg, arg)
        number[n] = len(nodes)
        nodes.append(node._replace(args=tuple(args)))
    return Kernel(tuple(nodes), kernel.inputs, tuple(number[n] for n in kernel.outputs))
