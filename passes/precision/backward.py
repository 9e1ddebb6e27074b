"""Half types in the backward pass. Gradient rules are written for float32, and know nothing of them."""

from typing import Any

from ...ir.copier import Copier
from ...ir.dtypes import is_half
from ...ir.ops import OPS, Kind
from ...ir.program import Value
from .casts import narrowed, rounded_to
from .narrow_operands import narrow_operands


class BackwardCopier(Copier):
    """What gradient rules emit with. A gradient is float32, whatever its value's type."""

    def emit(self, op: str, *operands: Any, **attrs: Any) -> Value:
        """A product that has a half among its operands takes the others in that type too."""
        count = narrow_operands(op, OPS[op].kind, {})
        if half := next((x.dtype for x in operands[:count] if is_half(x.dtype)), None):
            operands = (*(narrowed(self, x, half) for x in operands[:count]), *operands[count:])
        return super().emit(op, *operands, **attrs)

    def for_rule(self, g: Value, y: Value) -> tuple[Value, Value]:
        """The gradient and the result, rounded as the forward pass rounds."""
        if y.kind in (Kind.CONTRACTION, Kind.ATTENTION):
            return rounded_to(self, g, y.args[0].dtype), rounded_to(self, y, y.args[0].dtype)
        if y.op == "cast" and not _is_slot(y.args[0]):
            return rounded_to(self, g, y.dtype), y
        if y.op == "add" and (half := _half_under_bias(y)):
            # The bias's gradient is then a sum of the half, and no float32 copy is stored or computed for it.
            return rounded_to(self, g, half), y
        return g, y


def _half_under_bias(total: Value) -> str | None:
    """If it adds a bias to a product of halves, which a norm may have scaled and shifted: their type."""
    x, bias = sorted(total.args, key=lambda arg: -_unspread(arg).type.size)
    if not _is_bias(_unspread(bias)) or _unspread(bias).type.size == total.type.size:
        return None
    while x.op in ("cast", "reshape", "transpose", "add", "sub", "mul", "div"):
        whole = [arg for arg in x.args if _unspread(arg).type.size == total.type.size]
        if len(whole) != 1:
            return None
        (x,) = whole
    return x.args[0].dtype if x.kind is Kind.CONTRACTION and is_half(x.args[0].dtype) else None


def _is_bias(x: Value) -> bool:
    """A vector from a slot. Batch norm adds a shift of its own to it first."""
    return x.type.size in x.shape and any(map(_is_slot, x.args if x.op == "add" else [x]))


def _unspread(x: Value) -> Value:
    return x.args[0] if x.op == "broadcast_to" else x


def _is_slot(x: Value) -> bool:
    """Or a view of one. A weight's gradient reaches the update whole."""
    while x.kind in (Kind.MOVEMENT, Kind.MARKER) and x.op not in ("concat", "grad"):
        x = x.args[0]
    return x.op == "slot"
