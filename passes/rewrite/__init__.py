"""Algebraic rewriting. egglog finds the equal forms of a program, and their cost picks among them."""

from pathlib import Path

from ...ir.program import IRModule, read
from ...ir.types import Origin
from ..context import PassContext
from ..egraph.engine import EGraph, as_facts
from .choosing import choose
from .loading import Loaded
from .reading import read_alternatives
from .writing import write

RULES = Path(__file__).parent
# Most programs saturate well before this. What one round leaves undone is still a correct program.
ROUNDS = 16
MERGE_ROUNDS = 3


def rewrite(ir_module: IRModule, context: PassContext, rules: Path = RULES) -> IRModule:
    """`rules` is the folder that holds terms.egg and algebra.egg."""
    program, record = read(ir_module), context.record
    loaded = Loaded(program)
    egraph = EGraph([rules / "terms.egg", rules / "algebra.egg"], as_facts(loaded.facts))
    egraph.run("(run load) (saturate (run shapes))")
    for _ in range(ROUNDS):
        if not egraph.run("(run simplify) (saturate (run shapes))"):
            break
    egraph.run("(saturate (run find-siblings))")
    egraph.run(f"(repeat {MERGE_ROUNDS} (run find-sums) (run merge) (saturate (run shapes)))")

    found = read_alternatives(egraph, loaded)
    record.egraphs["rewrite"] = found.size
    # Rules with no name belong to terms.egg, and those named find-... only prepare for others.
    record.rules.update(
        {rule: n for rule, n in egraph.matches.items() if not rule.startswith(("(", "find-"))}
    )
    if loaded.folded:
        record.rules["fold-constants"] += loaded.folded

    results = {slot: found.eclass_of[loaded.terms[value]] for slot, value in program.results.items()}
    origins: dict[int, Origin | None] = {}
    for term, eclass in found.eclass_of.items():
        origins.setdefault(eclass, loaded.origins[term])
    return write(choose(found, results.values(), context.spec, context.cache), origins, results)
