"""Prices each term as a guess at what it will cost once fused, and extracts the cheapest program."""

import functools
from collections.abc import Iterable

from ...ir.device import DeviceSpec
from ...ir.ops import ANCHORS, OPS, Kind
from ...ir.support.cache_folder import CacheFolder
from ...ir.types import TensorType
from .. import cost
from ..egraph.extraction import ENode, extract
from .reading import Alternatives, Operation, Term

# The part of a round trip through memory that an operator is charged, since fusion avoids most of them.
STORED_SHARE = {"reshape": 0.0, "broadcast_to": 0.05, "transpose": 0.05, "slice": 0.0, "concat": 0.05}
POINTWISE_STORED_SHARE = 0.25
# A view of a product parts it from its epilogue, which then takes this much of a launch: it may find
# another kernel to join.
LOST_EPILOGUE = 0.4
# Every operator costs something, so that of two equal programs the shorter one wins.
EPSILON = 1e-5


def choose(
    found: Alternatives, roots: Iterable[int], spec: DeviceSpec, cache: CacheFolder | None = None
) -> dict[int, tuple[Term, Operation]]:
    """The term for each e-class that the roots need, in the order of the program."""
    terms, types = found.terms, found.types
    places = _places(found)
    ordered = sorted(found.order, key=places.__getitem__)
    number = {eclass: n for n, eclass in enumerate(ordered)}
    products = {n for n, own in enumerate(terms) if any(term.constructor == "Matmul" for term, _ in own)}
    with_epilogue = _followed_by_pointwise(found)
    price_of = functools.cache(functools.partial(_price, spec))

    eclasses, start = [], []
    for eclass in ordered:
        nodes = []
        for label in terms[eclass]:
            term, operation = label
            operands = tuple([types[each] for each in term.operands])
            price = price_of(operation.op, operands, operation.type)
            if term.constructor == "Matmul":
                for position, operand in enumerate(term.operands):
                    if terms[operand][0][1].op == "concat":
                        access = cost.operand_access(spec, "matmul", operands, operation.type, position)
                        parts = _parts(found, operand)
                        price += access.evaluations * cost.arithmetic(spec, "concat", parts, types[operand])
            elif term.constructor in ("Transpose", "Slice"):
                cuts = term.operands[0] in products or (
                    term.constructor == "Transpose" and eclass in products
                )
                if cuts and (eclass in with_epilogue or term.constructor == "Transpose"):
                    price += LOST_EPILOGUE * spec.launch_us + 2 * cost.traffic(spec, operation.type)
            # Leaves cost nothing, and leaving them out keeps windows apart.
            children = dict.fromkeys(number[each] for each in term.operands if terms[each][0][0].operands)
            nodes.append(ENode(price, tuple(children), label))
        shallowest = nodes[0]
        nodes.sort(key=lambda node: (node.cost, node.label[0].constructor, node.children))
        eclasses.append(nodes)
        start.append(nodes.index(shallowest))
    chosen = extract(
        eclasses, [number[root] for root in roots], [places[eclass] for eclass in ordered], start, cache=cache
    )
    labels = {ordered[n]: node.label for n, node in chosen.items()}
    leaves = {
        each: terms[each][0] for term, _ in labels.values() for each in term.operands if each not in labels
    }
    return labels | leaves


def _price(spec: DeviceSpec, op: str, operands: tuple[TensorType, ...], result: TensorType) -> float:
    if not operands:
        return 0.0
    price = EPSILON + cost.arithmetic(spec, op, operands, result)
    if OPS[op].kind in ANCHORS:
        return price + spec.launch_us + sum(cost.traffic(spec, type) for type in (*operands, result))
    return price + STORED_SHARE.get(op, POINTWISE_STORED_SHARE) * cost.traffic(spec, result)


def _parts(found: Alternatives, eclass: int) -> list[TensorType]:
    """Of a concatenation, and of those within it."""
    term, operation = found.terms[eclass][0]
    if operation.op != "concat":
        return [found.types[eclass]]
    return [part for each in term.operands for part in _parts(found, each)]


def _places(found: Alternatives) -> list[int]:
    """Where each e-class first stands in the program. A new one stands with the first of its users."""
    places = [-1] * len(found.terms)
    for place, eclass in found.eclass_of.items():
        if places[eclass] < 0:
            places[eclass] = place
    for eclass in [n for n, place in enumerate(places) if place >= 0]:
        stack = [eclass]
        while stack:
            for term, _ in found.terms[stack.pop()]:
                for operand in term.operands:
                    if places[operand] < 0:
                        places[operand] = places[eclass]
                        stack.append(operand)
    return places


def _followed_by_pointwise(found: Alternatives) -> set[int]:
    followed: set[int] = set()
    for eclass in reversed(found.order):
        term, operation = found.terms[eclass][0]
        if OPS[operation.op].kind is Kind.POINTWISE or (operation.op == "reshape" and eclass in followed):
            followed.update(term.operands)
    return followed
