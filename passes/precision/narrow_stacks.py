"""Has a loop stack halves, where all that reads a stack rounds it first."""

from collections.abc import Callable, Collection

from ...ir.body import result_slot
from ...ir.copier import Copier
from ...ir.loops import all_results, body_of, for_each_loop
from ...ir.ops.base import RESULT
from ...ir.program import Value, read


def narrow_stacks(b: Copier, wanted: Collection[Value], dtype: str) -> Callable[[Value], Value | None]:
    """A rule that copies loops. It gives a half for each float32 stack among `wanted`."""
    stacks = [
        x
        for x in wanted
        if x.op == "scan" and x.dtype == "float32" and x.attrs.get(RESULT, 0) >= x.attrs["carries"]
    ]

    def copied(value: Value) -> list[Value]:
        narrow = {result_slot(x.attrs.get(RESULT, 0)) for x in stacks if x.call == value.call}
        if not narrow:
            return all_results(b, value, b.operands(value))
        body = Copier(read(value.attrs["body"].module))
        results = {slot: body.cast(x, dtype) if slot in narrow else x for slot, x in body.run().items()}
        return all_results(b, value, b.operands(value), body=body_of(body.finish(results)))

    return for_each_loop(copied)
