"""Fusion: which kernel computes each value. egglog lists the placements, and their cost picks among them."""

from pathlib import Path

from ...ir.ops import Kind
from ...ir.program import IRModule, read
from ..context import PassContext
from ..egraph.extraction import extract
from .choices import read_choices
from .collectives import Cut
from .emit import Group, emit
from .facts import describe
from .groups import groups, kinds_of_fusion
from .loops import LoopCut
from .placements import list_placements
from .prepare import operand_limit, prepare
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
    described = describe(found, set(program.results.values()), spec, context.tile_sums)

    choices = read_choices(list_placements(described, rules), described, found.scalars, spec, max_operands)
    record.egraphs["fuse"] = sum(map(len, choices.eclasses))

    computed = (value for value in program.results.values() if value.kind is not Kind.LEAF)
    roots = [choices.memory[described.number[value]] for value in computed]
    start = [0] * len(choices.eclasses)
    chosen = extract(choices.eclasses, roots, choices.stages, start, choices.capacities, context.cache)
    kernels = list(groups(chosen, described, found))
    for group in kernels:
        record.fusions.update(kinds_of_fusion(group))
    return cut.mend(loops.mend(emit(program, kernels)))
