"""A region as one program, which holds its forward and its backward pass."""

from .....ir.copier import Copier
from .....ir.program import IRModule, read
from .....ir.state import slots
from ....lowering import lower
from .region import Region


def lower_region(region: Region) -> IRModule:
    """The caller gives the draw counter anew for each run, and each run starts with no fault."""
    count, survey = len(region.targets), region.survey
    whole = lower(
        region.graph,
        sizes={},
        training=True,
        outputs=range(count + 2),
        recompute=1 if region.recomputes else None,
    )
    b = Copier(read(whole))
    lowered = b.run(lambda x: b.full(0, dtype="int32") if x.attrs.get("slot") == slots.FAULT else None)
    results = {slot: lowered[slots.output(n)] for n, slot in enumerate(region.targets)}
    results |= {slot: x for slot, x in lowered.items() if slot == slots.FAULT or slot.startswith(slots.RULES)}
    for number in sorted(set().union(*(result.reaches for result in survey.results)) & region.sources.keys()):
        type = survey.inputs[number].type
        gradient = b.emit("grad", lowered[slots.output(count + 1)], b.slot(region.sources[number], type))
        # Autodiff gives float32 even for a half.
        results[slots.gradient(str(number))] = (
            gradient if type.dtype == "float32" else b.emit("cast", gradient, dtype=type.dtype)
        )
    return b.finish(results)
