"""Mixed precision: contractions and attention get narrow operands, and all else stays float32."""

from collections.abc import Mapping
from typing import Any

from ...ir.copier import Copier
from ...ir.dtypes import is_half
from ...ir.loops import in_each_body
from ...ir.ops import Kind
from ...ir.ops.full_precision import FULL
from ...ir.program import IRModule, Value, read
from ...ir.state import slots
from ..context import PassContext
from ..shaping.low_rank import updates
from .casts import narrowed, rounded_to
from .loss_scale import scaled_gradient


def narrow_operands(op: str, kind: Kind, attrs: Mapping[str, Any]) -> int:
    """How many of an operator's first operands take the narrow type."""
    if FULL in attrs:
        return 0
    if kind is Kind.ATTENTION:
        return 3 if op == "attention" else 4
    return 2 if kind is Kind.CONTRACTION else 0


def _is_narrowed(product: Value) -> bool:
    return FULL not in product.attrs and product.args[0].dtype == "float32"


def precision(ir_module: IRModule, context: PassContext) -> IRModule:
    """Casts the operands, and rounds the results so that they can be stored in half. Also scales the loss.

    Autodiff's BackwardCopier then does the same for the backward pass.
    """
    dtype, b = context.precision.dtype, Copier(read(ir_module))
    loop = in_each_body(b, lambda body: precision(body, context))

    def in_half(value: Value) -> Value | None:
        if is_half(dtype) and updates(value) and all(map(_is_narrowed, value.args)):
            # Only their sum is rounded, so that they can become one product.
            whole, thin = (rounded.args[0].args[0] for rounded in b.operands(value))
            return rounded_to(b, whole + thin, dtype)
        count = narrow_operands(value.op, value.kind, value.attrs)
        if not count or value.args[0].dtype == dtype:
            return loop(value)
        args = b.operands(value)
        args[:count] = (narrowed(b, arg, dtype) for arg in args[:count])
        return rounded_to(b, b.emit(value.op, *args, **value.attrs), dtype)

    results = b.run(in_half)
    for slot, value in results.items():
        if context.precision.scaled and value.op == "grad" and slot.startswith(slots.GRADIENTS):
            b.origin = value.origin
            results[slot] = scaled_gradient(b, *value.args)
    return b.finish(results)
