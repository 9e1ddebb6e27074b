"""Describes a program to the rules in placement.egg."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

from ...ir.device import DeviceSpec
from ...ir.ops import ANCHORS, Kind
from ...ir.ops.base import with_size
from ...ir.ops.contraction import in_runs
from ...ir.program import Value
from ...ir.types import Shape
from .. import cost
from .survey import UNIFORM, Survey, spread_map

MAX_NODES = 100  # evaluations in one kernel
ALLOWANCE = 40  # operators that a kernel may recompute for one operand

# How far ahead a kernel looks for work. These bound the e-graph; the cost decides within them.
SHORT_REACH = 8
CHAINED_LEVELS = 4
CHAINED_ANCHORS = 24
CHAINED_REACH = 400
STAGE = 16

NARROW_TILE = 32  # columns

# The relations whose third column is an operand. The first is a value in all but "same-call".
EDGES = ("aligned", "mapped", "pinned", "uniform")


@dataclass
class Description:
    """Numbers are the e-graph's names for values. A bundle of operands has a number but no value."""

    facts: dict[str, list[tuple[Any, ...]]] = field(default_factory=lambda: defaultdict(list))
    values: list[Value | None] = field(default_factory=list)
    number: dict[Value, int] = field(default_factory=dict)
    stages: list[int] = field(default_factory=list)
    maps: dict[Hashable, int] = field(default_factory=dict)
    accesses: dict[int, cost.Access] = field(default_factory=dict)


def describe(found: Survey, results: Collection[Value], spec: DeviceSpec, tile_sums: bool) -> Description:
    described = Description()
    facts, number = described.facts, described.number
    calls: dict[Hashable, Value] = {}
    for value in found.order:
        if value.kind is Kind.LEAF:
            number[value] = _add(described, value)
            facts["leaf"].append((number[value],))
            continue
        t = number[value] = _add_operator(described, spec, value, found)
        home = found.home[value]
        facts["home"].append((t, -1 if home is None else number[home]))
        rows = -1
        if value.kind is Kind.REDUCE:
            spread = spread_map(value.shape, value.args[0].shape)
            rows = described.maps.setdefault(spread, len(described.maps))
        elif value.kind in ANCHORS:
            if (first := calls.setdefault(value.call, value)) is not value:
                facts["same-call"].append((number[first], t))
        elif value not in found.settled:
            facts["free"].append((t, *found.extent[value]))
        facts["computed"].append((t, rows))
        if value in found.transient:
            facts["transient"].append((t,))
    summing = _summing_products(found, spec) if tile_sums and spec.has_blocks else {}
    facts["summing"] = [(number[value], described.maps[spread]) for value, spread in summing.items()]
    _add_reaches(described, found, results, summing)
    _add_stages(described)
    return described


def _summing_products(found: Survey, spec: DeviceSpec) -> dict[Value, Hashable]:
    """The contractions whose tiles suit some reductions, with the map that spreads the rows of those."""
    dtypes, products = defaultdict(set), {}
    for value in found.order:
        if value.kind is Kind.REDUCE:
            dtypes[spread_map(value.shape, value.args[0].shape)].add(value.dtype)
        elif (runs := in_runs(value.op, value.attrs, value.shape)) and not _needs_small_tiles(
            value, runs, spec
        ):
            products[value] = spread_map(with_size(runs, 1, 1), runs)
    return {value: spread for value, spread in products.items() if dtypes[spread] == {"float32"}}


def _needs_small_tiles(product: Value, runs: Shape, spec: DeviceSpec) -> bool:
    """On cooperative matrices, tiles as tall as a run would leave most multiprocessors with no block."""
    on_matrices = spec.matrix_for(product.args[0].dtype) is not None
    return on_matrices and 2 * product.type.size < spec.cores * runs[1] * NARROW_TILE


def _add(described: Description, value: Value | None) -> int:
    described.values.append(value)
    return len(described.values) - 1


def _add_operator(described: Description, spec: DeviceSpec, value: Value, found: Survey) -> int:
    edges: list[tuple[Any, ...]] = []
    for operand, position, map in found.operands[value]:
        source = described.number[operand]
        pinned = value in found.pinned.get(operand, ())
        if map == UNIFORM or (map is None and not pinned):
            edges.append(("uniform" if map else "aligned", source))
            continue
        m = described.maps.setdefault(("pinned", map) if pinned else map, len(described.maps))
        if m not in described.accesses:
            types = [arg.type for arg in value.args]
            described.accesses[m] = cost.operand_access(spec, value.op, types, value.type, position)
        edges.append(("pinned" if pinned else "mapped", source, m))

    def add(owner: Value | None, own: list[tuple[Any, ...]]) -> int:
        t = _add(described, owner)
        described.facts["arity"].append((t, len(own)))
        for p, (relation, *rest) in enumerate(own):
            described.facts[relation].append((t, p, *rest))
        return t

    while len(edges) > 3:
        bundles = [add(None, edges[start : start + 3]) for start in range(0, len(edges), 3)]
        described.facts["bundle"] += [(t,) for t in bundles]
        edges = [("aligned", t) for t in bundles]
    return add(value, edges)


def _add_reaches(
    described: Description, found: Survey, results: Collection[Value], summing: Collection[Value]
) -> None:
    """Anchors look far for work, as does a value that no earlier kernel can take. The rest look nearby."""
    number = described.number

    def add(value: Value, last: int, allowance: int = ALLOWANCE) -> None:
        described.facts["reach"].append((number[value], last))
        described.facts["allowance"].append((number[value], allowance))

    anchors = [value for value in found.order if value.kind in ANCHORS]
    for n, anchor in enumerate(anchors):
        last = number[anchor] + MAX_NODES
        if anchor.kind is Kind.REDUCE or anchor in summing:
            last = number[anchor] + CHAINED_REACH
            for distance, later in enumerate(anchors[n : n + CHAINED_ANCHORS + 1]):
                if distance == CHAINED_ANCHORS or found.level[later] > found.level[anchor] + CHAINED_LEVELS:
                    last = min(last, number[later] - 1)
                    break
        add(anchor, last)

    leader = {anchor: number[anchor] for anchor in anchors}
    astray: set[Value] = set()
    for value in found.order:
        if value.kind not in (Kind.POINTWISE, Kind.MOVEMENT):
            continue
        t, home = number[value], found.home[value]
        rows = spread_map(home.shape, home.args[0].shape) if home and home.kind is Kind.REDUCE else None
        led = [
            operand
            for operand in found.operands[value]
            if (operand.value in leader or operand.value in astray) and found.home[operand.value] is home
        ]
        follows = bool(led) and all(each in leader and map in (None, rows) for each, _, map in led)
        nearest = max(leader[operand.value] for operand in led) if follows else t
        if value in found.transient:
            add(value, t + MAX_NODES)
            if follows:
                leader[value] = nearest
            elif led:
                astray.add(value)
        elif not follows or t - nearest >= MAX_NODES // 2:
            leader[value] = t
            add(value, t + MAX_NODES)
        else:
            leader[value] = nearest
            # The results of an update have one good place, and there are many of them.
            is_result = value in results
            add(value, t if is_result else t + SHORT_REACH, 0 if is_result else ALLOWANCE)


def _add_stages(described: Description) -> None:
    """Extraction keeps an anchor and the start of its epilogue in one window."""
    start, length = 0, STAGE
    for t, value in enumerate(described.values):
        if value is not None and value.kind in ANCHORS:
            start, length = t, 3 * STAGE
        elif t - start >= length:
            start, length = t, STAGE
        described.stages.append(start)
