"""Takes each loop's body through the passes that follow autodiff, once, as a program of its own.

A trip's kernels will be bound to rows of the stacks, so each row is padded to the device's alignment.
"""

import dataclasses
import functools
from collections.abc import Callable

from ...ir.body import Body, operand_slot
from ...ir.copier import Copier
from ...ir.loops import all_results, body_of, for_each_loop
from ...ir.ops.loops import stack_type
from ...ir.program import Builder, IRModule, Value, read
from ...ir.short_products import has_short_products
from ...ir.types import Shape, TensorType
from ..context import PassContext, Record
from .batching import transposed
from .whole_trips import as_one_kernel


def compile_bodies(
    ir_module: IRModule, context: PassContext, run_passes: Callable[..., IRModule]
) -> IRModule:
    b, alignment, record = Copier(read(ir_module)), context.spec.alignment, context.record

    @functools.cache
    def compiled(body: Body, shared: range) -> tuple[Body, str]:
        """With the slot of the operand that it takes transposed, if any."""
        own = dataclasses.replace(context, record=Record(), observer=None, folded=None, guarded=False)
        module, done, whole = body.module, "update", None
        if has_short_products(own.spec) and own.precision.is_half and "fuse" not in own.disabled:
            module, done = run_passes(module, own, done, "place_casts"), "place_casts"
            whole = as_one_kernel(module, set(map(operand_slot, shared)), own.spec.max_operands)
            own.record.fusions.update(["whole trip"] if whole else [])
        fused, turned = whole or (run_passes(module, own, done), "")
        record.rules.update(own.record.rules)
        record.fusions.update(own.record.fusions)
        return body_of(fused), turned

    def with_fused_body(value: Value) -> list[Value]:
        attrs, operands = value.attrs, b.operands(value)
        if "alignment" in attrs:
            return all_results(b, value, operands)
        carries, body = attrs["carries"], attrs["body"]
        for n in range(carries, carries + attrs["sequences"]):
            operands[n] = _padded(b, operands[n], alignment)
        fused, turned = compiled(body, range(carries + attrs["sequences"], len(operands)))
        operands = [transposed(b, x) if operand_slot(n) == turned else x for n, x in enumerate(operands)]
        results = all_results(b, value, operands, body=fused, alignment=alignment)
        stacks = zip(results[carries:], body.types[carries:], strict=True)
        return [*results[:carries], *(_cropped(b, x, row) for x, row in stacks)]

    return b.finish(b.run(for_each_loop(with_fused_body)))


def _padded(b: Builder, x: Value, alignment: int) -> Value:
    trips, row = x.shape[0], TensorType(x.shape[1:], x.dtype)
    shape = stack_type(row, trips, alignment).shape
    if shape == x.shape:
        return x
    return b.pad(b.reshape(x, (trips, row.size)), shape, 0.0 if "float" in x.dtype else 0)


def _cropped(b: Builder, x: Value, row: TensorType) -> Value:
    shape: Shape = (x.shape[0], *row.shape)
    return x if x.shape == shape else b.reshape(b.crop(x, (shape[0], row.size)), shape)
