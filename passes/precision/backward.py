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
        return g, y


def _is_slot(x: Value) -> bool:
    """Or a view of one. A weight's gradient reaches the update whole."""
    while x.kind in (Kind.MOVEMENT, Kind.MARKER) and x.op not in ("concat", "grad"):
        x = x.args[0]
    return x.op == "slot"
