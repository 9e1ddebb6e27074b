"""A region as one program, which holds its forward and its backward pass."""

from collections.abc import Mapping

from .....ir.copier import Copier
from .....ir.program import IRModule, read
from .....ir.state import slots
from ....analysis import size_info
from ....lowering import lower
from ....tensor import Tensor
from .region import Region


def lower_region(region: Region, bounds: Mapping[str, int]) -> IRModule:
    """The caller gives the draw counter anew for each run, and each run starts with no fault."""
    count, leaves = len(region.targets), dict[int, Tensor]()
    for number in sorted(set().union(*(x.reaches for x in region.survey.results)) & region.sources.keys()):
        leaves[number] = (region.graph._inputs | region.graph._parameters)[str(number)]
    whole = lower(
        region.graph,
        sizes=bounds,
        training=True,
        outputs=range(count + 2),
        recompute=1 if region.recomputes else None,
        bounded=bounds,
        differentiated=list(leaves.values()),
    )
    b = Copier(read(whole))
    lowered = b.run(lambda x: b.full(0, dtype="int32") if x.attrs.get("slot") == slots.FAULT else None)
    results = {slot: lowered[slots.output(n)] for n, slot in enumerate(region.targets)}
    results |= {slot: x for slot, x in lowered.items() if slot == slots.FAULT or slot.startswith(slots.RULES)}
    for number, leaf in leaves.items():
        type = size_info.tensor_type(leaf, bounds)
        gradient = b.emit("grad", lowered[slots.output(count + 1)], b.slot(region.sources[number], type))
        # Autodiff gives float32 even for a half.
        results[slots.gradient(str(number))] = (
            gradient if type.dtype == "float32" else b.emit("cast", gradient, dtype=type.dtype)
        )
    return b.finish(results)
