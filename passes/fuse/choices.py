"""Reads the saturated e-graph of placements, and puts a price on each e-node."""

import functools
import itertools
import operator
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from ...ir.device import DeviceSpec
from ...ir.ops import Kind
from ...ir.program import Value
from .. import cost
from ..egraph.engine import EGraph, Row
from ..egraph.extraction import ENode
from .facts import MAX_NODES, Description

COMPUTING = ("Op0", "Op1", "Op2", "Op3", "Beside")
INDICES = {"Own": (-3,), "Result": (-2,), "Anywhere": (-1,)}
BESIDE_SHARE = 0.25  # of a further result's work, that the first result of its call has not done already
# Every e-node costs something, so that of two equal plans the plainer one wins.
EPSILON = 1e-6


@dataclass(slots=True)
class Step:
    """An e-node's meaning. `operands` are e-classes, in order and with repeats."""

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
    egraph: EGraph, described: Description, scalars: Collection[Value], spec: DeviceSpec, max_operands: int
) -> Choices:
    tables = egraph.tables([*INDICES, "Through", "Load", "Store", *COMPUTING])
    paths, accesses = _read_indices(tables, described)

    # Rows become (kernel, value, path, ...), and in that order each comes after its operands.
    rows = [
        (inputs[0], inputs[1], paths[inputs[2]], rank, action, eclass, inputs[2], inputs[3:])
        for rank, action in enumerate(("Load", *COMPUTING))
        for inputs, eclass, _ in tables[action]
    ]
    rows.sort(key=operator.itemgetter(0, 1, 2, 3))
    by_kernel = {k: list(own) for k, own in itertools.groupby(rows, operator.itemgetter(0))}
    stores: dict[int, list[tuple[int, Any]]] = {}
    for (k, t, _, source), _, _ in tables["Store"]:
        stores.setdefault(t, []).append((k, source))

    @functools.cache
    def price(t: int, index: Any, action: str) -> float:
        value = described.values[t]
        if value is None:
            return 0.0
        if action == "Load":
            return cost.load(spec, value.type, accesses[index])
        if action == "Store":
            return cost.traffic(spec, value.type)
        if value in scalars:
            return 0.0
        work = cost.arithmetic(spec, value.op, [arg.type for arg in value.args], value.type)
        return work * accesses[index].evaluations * (BESIDE_SHARE if action == "Beside" else 1.0)

    choices = Choices([], [], {}, {})
    eclasses, memory = choices.eclasses, choices.memory
    number: dict[Any, int] = {}
    launches: dict[int, tuple[int, float]] = {}
    for k in sorted(stores):
        anchor = described.values[k]
        slowdown = (
            cost.reduction_slowdown(spec, anchor.type) if anchor and anchor.kind is Kind.REDUCE else 1.0
        )
        buffers, nodes = ("operands", k), ("nodes", k)
        choices.capacities.update({buffers: max_operands, nodes: MAX_NODES})
        launches[k] = len(eclasses), slowdown
        eclasses.append([ENode(spec.launch_us, (), Step("Launch", k, k, ()))])
        for _, t, _, _, action, eclass, index, given in by_kernel[k]:
            if action == "Load":
                # A leaf is in memory already.
                operands: tuple[int, ...] = (memory[t],) if t in memory else ()
            else:
                operands = tuple([number.get(each, -1) for each in given])
                if -1 in operands:
                    continue
            if eclass not in number:
                number[eclass] = len(eclasses)
                eclasses.append([])
            step, spent = Step(action, k, t, operands), price(t, index, action) * slowdown + EPSILON
            if action == "Load":
                node = ENode(spent, operands, step, buffers)
            elif t in stores:
                node = ENode(spent, (*dict.fromkeys(operands), launches[k][0]), step, nodes, duty=t)
            else:
                node = ENode(spent, tuple(dict.fromkeys(operands)), step, nodes)
            eclasses[number[eclass]].append(node)
        memory[k] = len(eclasses)
        eclasses.append([])
        for storer, source in sorted(stores[k], key=lambda store: -store[0]):
            if source in number:
                launch, slowdown = launches[storer]
                step = Step("Store", storer, k, (number[source], launch))
                spent = price(k, None, "Store") * slowdown + EPSILON
                eclasses[-1].append(ENode(spent, step.operands, step, ("operands", storer)))
        choices.stages += [described.stages[k]] * (len(eclasses) - len(choices.stages))
    return choices


def _read_indices(
    tables: Mapping[str, list[Row]], described: Description
) -> tuple[dict[Any, tuple[int, ...]], dict[Any, cost.Access]]:
    """Each index as the maps that lead to it, and how often it is visited."""
    paths: dict[Any, tuple[int, ...]] = {}
    accesses: dict[Any, cost.Access] = {}
    for name, path in INDICES.items():
        for row in tables[name]:
            paths[row.eclass] = path
            accesses[row.eclass] = cost.Access(0.0, 0.0) if name == "Anywhere" else cost.Access()
    behind: dict[Any, list[Row]] = {}
    for row in tables["Through"]:
        behind.setdefault(row.inputs[0], []).append(row)
    pending = list(paths)
    for outer in pending:
        for (_, map), index, _ in behind.get(outer, ()):
            paths[index] = (*paths[outer], map)
            accesses[index] = accesses[outer].through(described.accesses[map])
            pending.append(index)
    return paths, accesses
