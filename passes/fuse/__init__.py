"""Fusion: which kernel computes each value. egglog lists the placements, and their cost picks among them."""

from pathlib import Path

from ...ir.ops import Kind
from ...ir.program import IRModule, read
from ..context import PassContext
from ..egraph.extraction import extract
from .choices import read_choices
from .collectives import Cut
from .emit import Group, emit
from .facts import Description, describe
from .groups import Kernels, by_kernel, groups, kinds_of_fusion
from .loops import LoopCut
from .placements import list_placements
from .prepare import operand_limit, prepare
from .stamping import shortened
from .survey import survey

RULES = Path(__file__).parent


def unfused(ir_module: IRModule, context: PassContext) -> IRModule:
    """One kernel for each operator."""
    cut = Cut(read(ir_module))
    loops = LoopCut(cut.program)
    program = prepare(loops.program, context.spec)
    computed = (value for value in program.values if value.kind not in (Kind.LEAF, Kind.GENERATOR))
    return cut.mend(loops.mend(emit(program, (Group({value}, {value: value}) for value in computed))))


def fuse(ir_module: IRModule, context: PassContext, rules: Path = RULES) -> IRModule:
    """`rules` is the folder that holds placement.egg and fusion.egg."""
    spec, record = context.spec, context.record
    cut = Cut(read(ir_module))
    loops = LoopCut(cut.program)
    max_operands = operand_limit(loops.program, spec)
    program = prepare(loops.program, spec)
    found = survey(program, max_operands - 1)
    results = {value for value in program.results.values() if value.kind is not Kind.LEAF}
    whole = describe(found, results, spec, context.tile_sums)

    def solved(described: Description) -> Kernels:
        placements = list_placements(described, rules)
        choices = read_choices(placements, described, found.scalars, spec, max_operands)
        record.egraphs["fuse"] = sum(map(len, choices.eclasses))
        roots = [choices.memory[t] for value, t in described.number.items() if value in results]
        start = [0] * len(choices.eclasses)
        return by_kernel(
            extract(choices.eclasses, roots, choices.stages, start, choices.capacities, context.cache)
        )

    short = shortened(whole, found, results)
    stamped = short and short.stamped(solved(short.described), [whole.number[value] for value in results])
    kernels = groups(stamped or solved(whole), whole, found)
    for group in kernels:
        record.fusions.update(kinds_of_fusion(group))
    return cut.mend(loops.mend(emit(program, kernels)))
