"""Turns the extracted placements into one group of values for each kernel."""

from collections import Counter
from collections.abc import Mapping

from ...ir.ops import ANCHORS, Kind
from ...ir.program import Value
from ...ir.support.reachable import reachable
from ..egraph.extraction import ENode
from .choices import Step
from .emit import Group
from .facts import Description
from .survey import VIEWS, Survey

Steps = list[tuple[int, Step]]  # each with its e-class
Kernels = dict[int, Steps]


def by_kernel(chosen: Mapping[int, ENode]) -> Kernels:
    kernels: Kernels = {}
    for eclass, node in chosen.items():
        if (step := Step._make(node.label)).action != "Launch":
            kernels.setdefault(step.kernel, []).append((eclass, step))
    return kernels


def groups(kernels: Kernels, described: Description, found: Survey) -> list[Group]:
    return [_group(kernels[k], described, found) for k in sorted(kernels)]


def _group(steps: Steps, described: Description, found: Survey) -> Group:
    """A value may be loaded at one index and computed at another, so what is computed here is a copy."""
    made: dict[int, list[Value]] = {}
    copies: dict[tuple[Value, ...], Value] = {}
    body: set[Value] = set()
    stores: dict[Value, Value] = {}
    for eclass, step in sorted(steps, key=lambda each: (each[1].value, each[1].action == "Store")):
        value = described.values[step.value]
        if value is None:
            made[eclass] = [each for operand in step.operands for each in made[operand]]
        elif step.action == "Load":
            made[eclass] = [value]
        elif step.action == "Store":
            stores[value] = made[step.operands[0]][0]
        elif value in found.scalars:
            body |= found.scalars[value]
            made[eclass] = [value]
        else:
            if step.action == "Beside":
                args = list(made[step.operands[0]][0].args)
            else:
                given = (each for operand in step.operands for each in made[operand])
                args = [arg if arg.kind is Kind.GENERATOR else next(given) for arg in value.args]
            key = (value, *args)
            if key not in copies:
                copies[key] = value.on(args)
                body.add(copies[key])
            made[eclass] = [copies[key]]
    return Group(body, stores)


def kinds_of_fusion(group: Group) -> Counter[str]:
    """What the report says about one kernel."""
    reductions = [value for value in group.body if value.kind is Kind.REDUCE]
    others = [value for value in group.body if value.kind in ANCHORS and value.kind is not Kind.REDUCE]
    anchors = others or reductions
    name = anchors[0].kind.value if anchors else "pointwise"
    name = anchors[0].op if name == Kind.OTHER.value else name
    before = reachable(anchors, lambda value: value.args if value in group.body else ())
    work = [value for value in group.body if value.kind not in ANCHORS]
    holds = {
        "pointwise chain": not anchors and len(work) > 1,
        f"{name} prologue": any(value in before and value.op not in VIEWS for value in work),
        f"{name} through a view": any(value in before and value.op in VIEWS for value in work),
        f"{name} epilogue": bool(anchors) and any(value not in before for value in work),
        "several reductions": len(reductions) > 1,
        "tile sums": bool(others and reductions),
        f"{name} twins": len(others) > 1,
        "several outputs": len(group.stores) > 1,
    }
    return Counter(kind for kind, found in holds.items() if found)
