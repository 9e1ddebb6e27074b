"""Numbers the e-classes of the placements, and puts a price on each e-node."""

import functools
import operator
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...ir.device import DeviceSpec
from ...ir.ops import Kind
from ...ir.program import Value
from .. import cost
from ..egraph.extraction import ENode
from .facts import MAX_NODES, Description
from .placements import ACTIONS, Placements

BESIDE_SHARE = 0.25  # of a further result's work, that the first result of its call has not done already
# Every e-node costs something, so that of two equal plans the plainer one wins.
EPSILON = 1e-6
_IN_ORDER = operator.itemgetter(0, 1, 2, 3)


class Step(NamedTuple):
    """An e-node's meaning, which its label holds as a plain tuple, since few are ever chosen.

    `operands` are e-classes, in order and with repeats.
    """

    action: str
    kernel: int
    value: int
    operands: tuple[int, ...]


@dataclass
class Choices:
    """The first e-node of each e-class belongs to the plan that gives each storable value a kernel."""

    eclasses: list[list[ENode]]
    stages: list[int]
    memory: dict[int, int]
    capacities: dict[Hashable, int]


def read_choices(
    found: Placements, described: Description, scalars: Collection[Value], spec: DeviceSpec, max_operands: int
) -> Choices:
    stores = found.stores
    # Values that cost the same wherever they stand, as those of repeated layers do, share a number.
    alike: dict[Hashable, int] = {}
    first_alike = [
        alike.setdefault(x and (x.op, x.type, x in scalars, *[arg.type for arg in x.args]), t)
        for t, x in enumerate(described.values)
    ]

    @functools.cache
    def price(t: int, access: cost.Access, action: str) -> float:
        value = described.values[t]
        if value is None:
            return 0.0
        if action == "Load":
            return cost.load(spec, value.type, access)
        if action == "Store":
            return cost.traffic(spec, value.type)
        if value in scalars:
            return 0.0
        work = cost.arithmetic(spec, value.op, [arg.type for arg in value.args], value.type)
        return work * access.evaluations * (BESIDE_SHARE if action == "Beside" else 1.0)

    choices = Choices([], [], {}, {})
    eclasses, memory = choices.eclasses, choices.memory
    launches: dict[int, tuple[int, float, dict[Any, int]]] = {}
    for k in sorted(stores):
        anchor = described.values[k]
        slowdown = (
            cost.reduction_slowdown(spec, anchor.type) if anchor and anchor.kind is Kind.REDUCE else 1.0
        )
        buffers, nodes = ("operands", k), ("nodes", k)
        choices.capacities.update({buffers: max_operands, nodes: MAX_NODES})
        number: dict[Any, int] = {}
        launches[k] = len(eclasses), slowdown, number
        eclasses.append([ENode(spec.launch_us, (), ("Launch", k, k, ()))])
        for t, _, rank, _, access, eclass, given in sorted(found.steps[k], key=_IN_ORDER):
            action = ACTIONS[rank]
            if action == "Load":
                # A leaf is in memory already.
                operands: tuple[int, ...] = (memory[t],) if t in memory else ()
            else:
                operands = tuple([number.get(each, -1) for each in given])
                if -1 in operands:
                    continue
            step, spent = (action, k, t, operands), price(first_alike[t], access, action) * slowdown + EPSILON
            children = operands if len(operands) < 2 else tuple(dict.fromkeys(operands))
            if action == "Load":
                node = ENode(spent, children, step, buffers)
            elif t in stores:
                node = ENode(spent, (*children, launches[k][0]), step, nodes, t)
            else:
                node = ENode(spent, children, step, nodes)
            if (n := number.setdefault(eclass, len(eclasses))) < len(eclasses):
                eclasses[n].append(node)
            else:
                eclasses.append([node])
        memory[k] = len(eclasses)
        eclasses.append([])
        sources = ((storer, launches[storer][2].get(source, -1)) for storer, source in stores[k])
        for storer, source in sorted(sources, key=lambda store: (-store[0], store[1])):
            if source >= 0:
                launch, slowdown, _ = launches[storer]
                step = "Store", storer, k, (source, launch)
                spent = price(first_alike[k], cost.Access(), "Store") * slowdown + EPSILON
                eclasses[-1].append(ENode(spent, (source, launch), step, ("operands", storer)))
        choices.stages += [described.stages[k]] * (len(eclasses) - len(choices.stages))
    return choices
