"""Makes one kernel of a whole body, where that is a short product (ir/short_products.py)."""

from typing import NamedTuple

from ...ir.ops import Kind
from ...ir.program import Builder, IRModule, Value, kernel_of, read
from ...ir.types import TensorType
from ..fuse.emit import Group, arrange


class WholeTrip(NamedTuple):
    """The fused body. It takes the operand in the slot `turned` transposed."""

    fused: IRModule
    turned: str


def as_one_kernel(body: IRModule, shared: set[str], max_operands: int) -> WholeTrip | None:
    """`shared` names the operands that are the same on all trips."""
    program = read(body)
    weights = {x.args[1] for x in program.values if x.op == "matmul" and len(x.shape) == 2}
    if len(weights) != 1 or (weight := weights.pop()).attrs.get("slot") not in shared:
        return None
    b, copies = Builder(), dict[Value, Value]()
    for value in program.values:
        if value is weight:
            stored = b.slot(weight.attrs["slot"], TensorType(weight.shape[::-1], weight.dtype))
            copies[value] = b.emit("transpose", stored, axes=(1, 0))
        else:
            copies[value] = b.copy(value, copies)
    # Each result needs an output of its own, though two may be one value.
    outputs = [
        Value(None, "reshape", [copies[x]], {"shape": x.shape}, x.type, x.origin)
        for x in program.results.values()
    ]
    computed = {x for x in (*copies.values(), *outputs) if x.kind is not Kind.LEAF}
    inputs, values = arrange(Group(computed, {x: x for x in outputs}))
    kernel = kernel_of(inputs, values, outputs)
    if not kernel.short_product or len(kernel.operands) > max_operands:
        return None
    fused, origins = Builder(), dict.fromkeys(x.origin for x in values if x.origin)
    made = fused.call(kernel, [fused.copy(x, {}) for x in inputs], origins)
    return WholeTrip(fused.finish(dict(zip(program.results, made, strict=True))), weight.attrs["slot"])
