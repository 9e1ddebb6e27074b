"""Puts a low-rank update, `x @ w + scale * (u @ b)`, in the form `x @ w + (scale * u) @ b`.

The rewrite can then make one product of `[x, u]` and `[w; b]`, and no gradient as large as the result is
scaled. Either product by itself would be stored, and kept for the backward pass.
"""

from collections import Counter

from ...ir.copier import Copier
from ...ir.program import IRModule, Value, read
from ..context import PassContext

# A thin axis is at most this long, and at most this share of the one that it stands beside.
MOST_RANK, MOST_SHARE = 128, 0.25
# A factor beyond this, or its inverse, might take an operand out of its type's range.
MOST_SCALE = 256


def is_thin(length: int, beside: int) -> bool:
    return length <= min(MOST_RANK, MOST_SHARE * beside)


def updates(total: Value) -> bool:
    """Whether it adds a product over a thin axis to another."""
    if total.op != "add" or any(x.op != "matmul" for x in total.args):
        return False
    return _is_update(*total.args)


def low_rank(ir_module: IRModule, context: PassContext | None = None) -> IRModule:
    program = read(ir_module)
    uses = program.uses()
    found = {x: parts for x in program.values if x.op == "add" and (parts := _parts(x, uses))}
    if not found:
        return ir_module
    b, has_short_range = Copier(program), context and context.precision.dtype == "float16"

    def regrouped(total: Value) -> Value | None:
        if total not in found:
            return None
        whole, thin, scale, biases = found[total]
        u, factor = b.operands(thin)
        unscaled, own = _under_scales(thin.args[0], uses)
        if has_short_range and 1 < abs(scale * own) <= MOST_SCALE:
            # Scaling the activation needs no kernel of its own, but it may overflow where a weight does not.
            u, factor = b.reshape(b.copies[unscaled], u.shape), factor * (scale * own)
        elif scale != 1:
            u *= scale
        update = b.emit("matmul", u, factor, **thin.attrs)
        x = b.reshape(b.copies[whole] + update, total.shape)
        for shape, bias in biases:
            x = b.reshape(b.reshape(x, shape) + b.copies[bias], total.shape)
        return x

    return b.finish(b.run(regrouped))


_Biases = list[tuple[tuple[int, ...], Value]]


def _parts(total: Value, uses: Counter[Value]) -> tuple[Value, Value, float, _Biases] | None:
    for first, second in (total.args, total.args[::-1]):
        (whole, biases), (thin, scale) = _under_biases(first, uses), _under_scales(second, uses)
        alone = all(x.op == "matmul" and uses[x] == 1 for x in (whole, thin))
        in_range = 1 / MOST_SCALE <= abs(scale) <= MOST_SCALE
        if alone and in_range and first.shape == second.shape and _is_update(whole, thin):
            return whole, thin, scale, biases
    return None


def _is_update(whole: Value, thin: Value) -> bool:
    alike = (whole.type, whole.attrs, whole.args[0].dtype) == (thin.type, thin.attrs, thin.args[0].dtype)
    return alike and whole.dtype == "float32" and is_thin(thin.args[0].shape[-1], whole.args[0].shape[-1])


def _under_biases(x: Value, uses: Counter[Value]) -> tuple[Value, _Biases]:
    biases: _Biases = []
    while uses[x] == 1 and x.op in ("reshape", "add"):
        inner, *others = sorted(x.args, key=lambda arg: -_own_size(arg))
        if inner.type.size != x.type.size or any(_own_size(each) == x.type.size for each in others):
            break
        biases += [(x.shape, each) for each in others]
        x = inner
    return x, biases


def _under_scales(x: Value, uses: Counter[Value]) -> tuple[Value, float]:
    scale = 1.0
    while uses[x] == 1 and x.op in ("reshape", "mul"):
        inner, *others = sorted(x.args, key=lambda arg: arg.op == "full")
        if inner.type.size != x.type.size or any(each.op != "full" for each in others):
            break
        for each in others:
            scale *= each.attrs["value"]
        x = inner
    return x, scale


def _own_size(x: Value) -> int:
    return (x.args[0] if x.op == "broadcast_to" else x).type.size
