"""Reads the saturated e-graph of placements, and puts a price on each e-node."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...ir.device import DeviceSpec
from ...ir.ops import Kind
from ...ir.program import Value
from .. import cost
from ..egraph.engine import EGraph, Table
from ..egraph.extraction import ENode
from .facts import MAX_NODES, Description

ACTIONS = ("Load", "Op0", "Op1", "Op2", "Op3", "Beside")
INDICES = {"Own": (-3,), "Result": (-2,), "Anywhere": (-1,)}
BESIDE_SHARE = 0.25  # of a further result's work, that the first result of its call has not done already
# Every e-node costs something, so that of two equal plans the plainer one wins.
EPSILON = 1e-6
_IN_ORDER = operator.itemgetter(1, 2, 3)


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
    egraph: EGraph, described: Description, scalars: Collection[Value], spec: DeviceSpec, max_operands: int
) -> Choices:
    tables = egraph.tables([*INDICES, "Through", "Store", *ACTIONS])
    paths, accesses = _read_indices(tables, described)

    # Rows become (kernel, value, path, ...), and in that order each comes after its operands.
    rows: list[tuple[Any, ...]] = []
    for rank, action in enumerate(ACTIONS):
        (kernels, values, indices, *given), own, _ = tables[action]
        columns = kernels, values, map(paths.__getitem__, indices), itertools.repeat(rank), own, indices
        rows += zip(*columns, zip(*given, strict=True) if given else itertools.repeat(()), strict=False)
    by_kernel: dict[int, list[tuple[Any, ...]]] = defaultdict(list)
    for row in rows:
        by_kernel[row[0]].append(row)
    stores: dict[int, list[tuple[int, Any]]] = {}
    for k, t, _, source in zip(*tables["Store"].inputs, strict=True):
        stores.setdefault(t, []).append((k, source))

    # Values that cost the same wherever they stand, as those of repeated layers do, share a number.
    alike: dict[Hashable, int] = {}
    first_alike = [
        alike.setdefault(x and (x.op, x.type, x in scalars, *[arg.type for arg in x.args]), t)
        for t, x in enumerate(described.values)
    ]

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
        eclasses.append([ENode(spec.launch_us, (), ("Launch", k, k, ()))])
        for _, t, _, rank, eclass, index, given in sorted(by_kernel[k], key=_IN_ORDER):
            action = ACTIONS[rank]
            if action == "Load":
                # A leaf is in memory already.
                operands: tuple[int, ...] = (memory[t],) if t in memory else ()
            else:
                operands = tuple([number.get(each, -1) for each in given])
                if -1 in operands:
                    continue
            step, spent = (action, k, t, operands), price(first_alike[t], index, action) * slowdown + EPSILON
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
        for storer, source in sorted(stores[k], key=lambda store: -store[0]):
            if source in number:
                launch, slowdown = launches[storer]
                operands = number[source], launch
                spent = price(first_alike[k], None, "Store") * slowdown + EPSILON
                eclasses[-1].append(
                    ENode(spent, operands, ("Store", storer, k, operands), ("operands", storer))
                )
        choices.stages += [described.stages[k]] * (len(eclasses) - len(choices.stages))
    return choices


def _read_indices(
    tables: Mapping[str, Table], described: Description
) -> tuple[dict[Any, tuple[int, ...]], dict[Any, cost.Access]]:
    """Each index as the maps that lead to it, and how often it is visited."""
    paths: dict[Any, tuple[int, ...]] = {}
    accesses: dict[Any, cost.Access] = {}
    for name, path in INDICES.items():
        for index in tables[name].eclasses:
            paths[index] = path
            accesses[index] = cost.Access(0.0, 0.0) if name == "Anywhere" else cost.Access()
    behind: dict[Any, list[tuple[int, Any]]] = {}
    for (outer, map), index, _ in tables["Through"].rows():
        behind.setdefault(outer, []).append((map, index))
    pending = list(paths)
    for outer in pending:
        for map, index in behind.get(outer, ()):
            paths[index] = (*paths[outer], map)
            accesses[index] = accesses[outer].through(described.accesses[map])
            pending.append(index)
    return paths, accesses
