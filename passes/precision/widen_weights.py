"""Reads frozen weights from their storage. To the earlier passes they are float32, with half copies."""

import functools

from ...ir.copier import Copier
from ...ir.ops import Kind
from ...ir.ops.gather import LOOKUPS
from ...ir.program import IRModule, Value, read
from ...ir.state import slots
from ...ir.state.precision import half_copy
from ...ir.state.storage import HALVES, stored_type
from ..context import PassContext


def widen_weights(ir_module: IRModule, context: PassContext) -> IRModule:
    """Each product widens its weight anew, once its other operand is there.

    Fusion then does that in the product's prologue, or into scratch memory just before it. No later pass can
    merge two of them, and so keep a wide weight from the forward pass to the backward one.
    """
    program = read(ir_module)
    homes = {
        slot: (slots.parameter(name), storage)
        for name, storage in context.precision.stored
        for slot in (slots.parameter(name), half_copy(name))
    }
    b = Copier(program)
    # The stored weights, and what only rearranges or rounds them.
    views: set[Value] = set()

    @functools.cache
    def widened(value: Value, after: tuple[Value, ...] = (), exact: bool = False) -> Value:
        if value not in views:
            return b.copies[value]
        if value.op == "slot":
            return _from_storage(b, value, *homes[value.attrs["slot"]], after, exact)
        if value.op == "cast":
            widens = value.dtype == "float32" and not after
            return b.cast(widened(value.args[0], after, widens), value.dtype)
        args = [widened(arg, after, exact) for arg in value.args]
        if value.op == "concat" and len({arg.dtype for arg in args}) > 1:
            args = [b.cast(arg, "float32") for arg in args]
        return b.emit(value.op, *args, **value.attrs)

    def rule(value: Value) -> Value | None:
        moves = value.op == "cast" or (value.kind is Kind.MOVEMENT and value.op not in LOOKUPS)
        if value.attrs.get("slot") in homes or (moves and not views.isdisjoint(value.args)):
            views.add(value)
            return widened(value)
        if value.kind is not Kind.CONTRACTION or views.isdisjoint(value.args):
            return None
        others = [b.copies[arg] for arg in value.args[:2] if arg not in views]
        after = tuple(b.reshape(b.crop(x, (1,) * len(x.shape)), ()) for x in others)
        return b.emit(value.op, *(widened(arg, after) for arg in value.args), **value.attrs)

    return b.finish(b.run(rule))


def _from_storage(
    b: Copier, weight: Value, slot: str, storage: str, after: tuple[Value, ...], exact: bool
) -> Value:
    """`exact` is for a half copy that is only widened again: rounding it would cost time and digits."""
    stored = b.slot(slot, stored_type(weight.shape, storage))
    if storage not in HALVES:
        dtype = "float32" if exact else weight.dtype
        return b.emit("unpack", stored, *after, shape=weight.shape, storage=storage, dtype=dtype)
    if stored.dtype == weight.dtype:
        return stored
    if after and weight.dtype != "float32":
        stored = b.emit("barrier", stored, *after)
    return b.cast(b.cast(stored, "float32"), "float32" if exact else weight.dtype)
