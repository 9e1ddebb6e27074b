"""Repeats the reductions that prepare a vector in every row of the sum that multiplies by it.

A norm before a matrix-vector product, or a softmax before a weighted sum, has too few rows to share a kernel
with that sum, and on a GPU its own launch takes longer than doing its work again for each row.
"""

import itertools

from ...ir.copier import Copier
from ...ir.device import DeviceSpec
from ...ir.ops import OPS, Kind
from ...ir.program import IRModule, Value, read
from ...ir.state import slots
from ...ir.state.precision import half_copy
from ...ir.state.storage import CODE_BITS
from ...ir.types import Shape, with_rank
from ..context import PassContext

# How many operators back from a sum a reduction is looked for.
_REACH = 24

# A value, and its shape with the axes of the sum that reads it.
_View = tuple[Value, Shape]


def repeat_reductions(ir_module: IRModule, context: PassContext) -> IRModule:
    program = read(ir_module)
    sweeps = (_Sweep(value) for value in program.values if _is_row_product(value))
    coded = _coded_slots(context)
    wanted = {
        sweep.total: sweep
        for sweep in sweeps
        if (sweep.only_scales() if _reads(sweep.total, coded) else sweep.pays(context.spec))
    }
    if not wanted:
        return ir_module
    b = Copier(program)
    return b.finish(b.run(lambda value: wanted[value].emit(b) if value in wanted else None))


def _is_row_product(value: Value) -> bool:
    return value.op == "sum" and value.args[0].op == "mul" and value.attrs["axes"] == (len(value.shape) - 1,)


def _coded_slots(context: PassContext) -> set[str]:
    """The weights that the template for codes reads. It makes a sum that all rows share once in a block."""
    has_template = context.spec.backend in ("cuda", "vulkan")
    names = [name for name, storage in context.precision.stored if has_template and storage in CODE_BITS]
    return {slot for name in names for slot in (slots.parameter(name), half_copy(name))}


def _reads(total: Value, weights: set[str]) -> bool:
    for factor in total.args[0].args:
        while factor.op == "cast":
            factor = factor.args[0]
        if factor.attrs.get("slot") in weights:
            return True
    return False


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size > 1)


class _Sweep:
    """`repeated` has the values under a sum that are or follow a reduction of fewer rows, operands first."""

    def __init__(self, total: Value) -> None:
        self.total, self.domain = total, total.args[0].shape
        self.repeated: dict[_View, list[_View]] = {}
        self._seen: set[_View] = set()
        self._visit((total.args[0], self.domain), _REACH)

    def _visit(self, view: _View, reach: int) -> bool:
        if view not in self._seen and reach:
            self._seen.add(view)
            operands = self._operands(*view)
            follows = [self._visit(operand, reach - 1) for operand in operands]
            if any(follows) or (operands and view[0].kind is Kind.REDUCE):
                self.repeated[view] = operands
        return view in self.repeated

    def _operands(self, value: Value, shape: Shape) -> list[_View]:
        """None, where the value's rows are not the sum's."""
        if value.op == "reshape":
            return [(value.args[0], shape)]
        if value.kind is Kind.REDUCE:
            x, wide = value.args[0], (*shape[:-1], self.domain[-1])
            along = [axis for axis in value.attrs["axes"] if x.shape[axis] > 1]
            is_last = len(along) == 1 and _squeezed(x.shape[along[0] :]) == wide[-1:]
            return [(x, wide)] if is_last and shape[-1] == 1 and wide != self.domain else []
        if (
            value.kind is not Kind.POINTWISE
            or value.op == "barrier"
            or _squeezed(value.shape) != _squeezed(shape)
        ):
            return []
        views = []
        for arg in value.args:
            padded = with_rank(arg.shape, len(value.shape))
            sizes = (own for own, whole in zip(padded, value.shape, strict=True) if whole > 1)
            views.append((arg, tuple(next(sizes) if size > 1 else 1 for size in shape)))
        return views

    def pays(self, spec: DeviceSpec) -> bool:
        each = sum(
            1 if value.kind is Kind.REDUCE else OPS[value.op].flops
            for value, shape in self.repeated
            if value.kind is Kind.REDUCE or (value.kind is Kind.POINTWISE and shape[-1] > 1)
        )
        flops = each * self.total.args[0].type.size
        return bool(self.repeated) and flops / spec.flops_per_us < spec.launch_us

    def only_scales(self) -> bool:
        """Whether one sum is repeated, and the products need not wait for it."""
        if [value.op for value, _ in self.repeated if value.kind is Kind.REDUCE] != ["sum"]:
            return False
        value, shape = self.total.args[0], self.domain
        while value.op in ("mul", "reshape"):
            (value, shape), *others = (each for each in self.repeated[value, shape] if each in self.repeated)
            if others:
                return False
        return _inverts(value) and shape[-1] == 1

    def emit(self, b: Copier) -> Value:
        made: dict[_View, Value] = {}
        for (value, shape), operands in self.repeated.items():
            b.origin = value.origin
            args = [made.get(view) or b.reshape(b.copies[view[0]], view[1]) for view in operands]
            if value.kind is Kind.REDUCE:
                result = b.emit(value.op, b.broadcast_to(args[0], self.domain), **self.total.attrs)
            else:
                result = args[0] if value.op == "reshape" else b.emit(value.op, *args, **value.attrs)
            made[value, shape] = result
        b.origin = self.total.origin
        scales = {made[view] for view in made if view[1][-1] == 1 and _inverts(view[0])}
        terms, scale = _without_scale(made[self.total.args[0], self.domain], set(made.values()), scales)
        total = b.emit("sum", b.broadcast_to(terms, self.domain), **self.total.attrs)
        return total * scale if scale else total


def _inverts(value: Value) -> bool:
    return value.op == "rsqrt" or (value.op == "div" and value.args[0].op == "full")


def _without_scale(product: Value, repeated: set[Value], scales: set[Value]) -> tuple[Value, Value | None]:
    """Takes out the factor that normalises a row, so that the sum need not wait for it."""
    for factor, rest in itertools.permutations(product.args) if product.op == "mul" else ():
        if factor in scales:
            return rest, factor
        if factor in repeated:
            terms, scale = _without_scale(factor, repeated, scales)
            if scale:
                return terms * rest, scale
    return product, None
