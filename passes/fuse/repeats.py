"""Finds the layers of a described program: stretches that repeat, value for value. It knows no model.

From two anchors that look alike, it follows operands and users, and pairs each value with its like in the
next layer. So a layer takes in its weights, its gradients and its update, wherever those stand in the order.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from typing import Any, NamedTuple

from ...ir.ops import ANCHORS, Kind
from ...ir.program import Value
from .facts import EDGES, Description

LEAST_LAYERS = 8
MOST_GUESSES = 3
NEARBY = 4  # layers


class Wiring(NamedTuple):
    """By number. Values of one `kind` are the same to the rules and the prices, but for their operands.

    The last operand of a further result is the first result of its call.
    """

    kinds: list[int]
    operands: list[list[int]]


class Layers(NamedTuple):
    """places  for each value that repeats, its role and its layer
    values  the inverse of that
    alike   the layers in which every role has the same operands, counted from its own layer
    """

    places: dict[int, tuple[int, int]]
    values: dict[tuple[int, int], int]
    alike: range


def seeds(described: Description) -> Iterator[tuple[int, int]]:
    """Anchors that may be one layer apart. The rarest kind is the least likely to come twice in a layer."""
    found: dict[Hashable, list[int]] = defaultdict(list)
    for t, value in enumerate(described.values):
        if value is not None and value.kind in ANCHORS:
            found[_look(value)].append(t)
    by_count = {len(own): own for own in found.values() if len(own) >= LEAST_LAYERS}
    for count in sorted(by_count)[:MOST_GUESSES]:
        yield by_count[count][count // 2 - 1], by_count[count][count // 2]


def _look(value: Value) -> Hashable:
    if value.kind is Kind.LEAF:
        return value.type
    return value.op, value.spelling, *[arg.type for arg in value.args]


def wiring_of(described: Description, marked: Collection[Collection[Value]]) -> Wiring:
    """A value in one of the `marked` sets is unlike any that is not."""
    traits: list[list[Any]] = [[value and _look(value)] for value in described.values]
    edges: list[list[tuple[int, int]]] = [[] for _ in traits]
    for n, values in enumerate(marked):
        for t in map(described.number.__getitem__, values):
            traits[t].append(n)
    for relation, rows in described.facts.items():
        if relation in EDGES:
            for row in rows:
                traits[row[0]] += relation, row[1], row[3:]
                edges[row[0]].append(row[1:3])
        elif relation == "same-call":
            for first, t in rows:
                edges[t].append((len(traits), first))
        elif relation not in ("home", "reach", "allowance"):
            for row in rows:
                traits[row[0]] += relation, row[1:]
    kinds: dict[Hashable, int] = {}
    return Wiring(
        [kinds.setdefault((len(own), *each), len(kinds)) for each, own in zip(traits, edges, strict=True)],
        [[operand for _, operand in sorted(own)] for own in edges],
    )


def find_layers(wiring: Wiring, seed: tuple[int, int]) -> Layers:
    users: list[list[int]] = [[] for _ in wiring.kinds]
    for t, operands in enumerate(wiring.operands):
        for operand in operands:
            users[operand].append(t)
    following = _pairs(wiring, users, seed)
    preceding = {after: before for before, after in following.items()}

    starts: dict[int, list[int]] = defaultdict(list)

    def in_layer_zero(t: int) -> int:
        """The like of `t` in the run that was reached first, so that layers part cleanly in the order."""
        stride = following[t] - t
        start = next((x for x in starts[stride] if abs(t - x) < NEARBY * abs(stride)), None)
        if start is None:
            starts[stride].append(t)
            return t
        like = start + (t - start) % abs(stride)
        return (
            like if like in following and wiring.kinds[like] == wiring.kinds[t] and like not in places else t
        )

    places: dict[int, tuple[int, int]] = {}
    roles: list[int] = []
    pending = [seed[0]]
    for reached in pending:
        if reached in following and reached not in places:
            places[first := in_layer_zero(reached)] = len(roles), 0
            for links, step in (following, 1), (preceding, -1):
                t, layer = first, 0
                while (t := links.get(t, first)) not in places:
                    places[t] = len(roles), (layer := layer + step)
            roles.append(first)
            pending += wiring.operands[first] + users[first]
    values = {place: t for t, place in places.items()}

    def is_alike(layer: int) -> bool:
        for role, first in enumerate(roles):
            if (t := values.get((role, layer))) is None or len(users[t]) != len(users[first]):
                return False
            for model, operand in zip(wiring.operands[first], wiring.operands[t], strict=True):
                place = places.get(model)
                if operand != (values.get((place[0], place[1] + layer)) if place else model):
                    return False
        return bool(roles)

    start = stop = 0
    while is_alike(start - 1):
        start -= 1
    while is_alike(stop):
        stop += 1
    return Layers(places, values, range(start, stop))


def _pairs(wiring: Wiring, users: list[list[int]], seed: tuple[int, int]) -> dict[int, int]:
    """Each value's like in the next layer. What all the layers share has none."""
    kinds, operands = wiring
    following: dict[int, int] = {}
    taken: set[int] = set()
    pending = [seed]
    for a, b in pending:
        if a not in following and a != b and b not in taken and kinds[a] == kinds[b]:
            following[a] = b
            taken.add(b)
            pending += zip(operands[a], operands[b], strict=True)
            if len(users[a]) == len(users[b]):
                pending += zip(users[a], users[b], strict=True)
    return following
