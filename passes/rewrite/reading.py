"""Reads the saturated e-graph back as operators of the dialect, with its cycles cut."""

import functools
import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from ...ir.ops import OPS
from ...ir.ops.base import with_size
from ...ir.types import TensorType
from ..egraph.engine import EGraph, Table
from .loading import Loaded

CONSTRUCTORS = (
    *("Leaf", "Real", "Whole", "Unary", "Binary", "Where", "Scale", "Broadcast", "Reshape", "Transpose"),
    *("Slice", "Place", "Concat", "Reduce", "Matmul", "Other"),
)


class Term(NamedTuple):
    """An e-node as it stands in the e-graph: its operands are e-classes, and the rest is in `data`."""

    constructor: str
    operands: tuple[int, ...]
    data: tuple[Any, ...]


class Operation(NamedTuple):
    """What a term means. A `factor` is one more operand, a literal."""

    op: str
    attrs: tuple[tuple[str, Any], ...]
    type: TensorType
    factor: float | None = None


@dataclass
class Alternatives:
    """An acyclic e-graph. The first term of each e-class is its shallowest; `order` lists operands first."""

    terms: list[list[tuple[Term, Operation]]]
    types: list[TensorType]
    order: list[int]
    eclass_of: dict[int, int]
    size: int


def read_alternatives(egraph: EGraph, loaded: Loaded) -> Alternatives:
    tables = egraph.tables([*CONSTRUCTORS, "TermAt", "Nil", "Cons", "Last", "More"])
    number: dict[Any, int] = {}
    eclass_of = {
        term: number.setdefault(eclass, len(number))
        for (term,), eclass, _ in sorted(tables["TermAt"].rows(), key=lambda row: row[0])
    }
    found = list(_terms(tables, number))
    first, order = _construct(found, len(number))

    operators = list(loaded.operators)

    @functools.cache
    def operation(constructor: str, data: tuple[Any, ...], operands: tuple[TensorType, ...]) -> Operation:
        if constructor == "Leaf":
            leaf = loaded.leaves[data[0]]
            return Operation(leaf.op, tuple(leaf.attrs.items()), leaf.type)
        if constructor == "Scale":
            return Operation("mul", (), operands[0], data[0])
        op, attrs = operators[data[0]] if constructor == "Other" else _spell(constructor, data, operands)
        return Operation(op, tuple(dict(attrs).items()), OPS[op].infer(*operands, **dict(attrs)))

    types = [TensorType(())] * len(number)

    def meaning(term: Term) -> tuple[Term, Operation]:
        return term, operation(term.constructor, term.data, tuple([types[each] for each in term.operands]))

    terms: list[list[tuple[Term, Operation]]] = [[] for _ in number]
    for eclass in order:
        terms[eclass].append(meaning(first[eclass]))
        types[eclass] = terms[eclass][0][1].type
    current = [(eclass, term) for eclass, term, subsumed in found if not subsumed or term is first[eclass]]
    for eclass, term in _without_cycles(current, order):
        if term is not first[eclass]:
            terms[eclass].append(meaning(term))
    return Alternatives(terms, types, order, eclass_of, len(found))


def _terms(tables: dict[str, Table], number: dict[Any, int]) -> Iterator[tuple[int, Term, bool]]:
    for constructor in CONSTRUCTORS:
        for eclass in tables[constructor].eclasses:
            number.setdefault(eclass, len(number))
    cells = {cell: inputs for name in ("Cons", "More", "Last") for inputs, cell, _ in tables[name].rows()}

    @functools.cache
    def entries(cell: Any) -> tuple[Any, ...]:
        found = []
        while cell in cells:
            head, cell = (*cells[cell], None)[:2]
            found.append(head)
        return tuple(found)

    for constructor in CONSTRUCTORS:
        # A constructor's operands are adjacent: after an operator's name, or else first.
        start = int(constructor in ("Unary", "Binary", "Reduce"))
        count = {"Leaf": 0, "Real": 0, "Whole": 0, "Binary": 2, "Concat": 2, "Matmul": 2, "Where": 3}.get(
            constructor, 1
        )
        has_list = constructor in ("Broadcast", "Reshape", "Transpose", "Reduce")
        for inputs, eclass, subsumed in tables[constructor].rows():
            if constructor == "Other":
                operands, data = entries(inputs[1]), inputs[:1]
            else:
                operands, data = inputs[start : start + count], inputs[:start] + inputs[start + count :]
            if has_list:
                data = *data[:-1], entries(data[-1])[::-1]
            yield number[eclass], Term(constructor, tuple([number[x] for x in operands]), data), subsumed


def _spell(constructor: str, data: tuple[Any, ...], operands: tuple[TensorType, ...]) -> tuple[str, Any]:
    if constructor in ("Real", "Whole"):
        return "full", {
            "value": data[0],
            "shape": (),
            "dtype": "float32" if constructor == "Real" else "int32",
        }
    if constructor in ("Unary", "Binary"):
        op, _, dtype = data[0].partition(" ")
        return op, {"dtype": dtype} if dtype else {}
    if constructor in ("Broadcast", "Reshape"):
        return "reshape" if constructor == "Reshape" else "broadcast_to", {"shape": data[0]}
    if constructor == "Reduce":
        return data[0], {"axes": tuple(axis for axis, masked in enumerate(data[1]) if masked)}
    op, shape = constructor.lower(), operands[0].shape
    last = len(shape) - 1
    if constructor == "Transpose":
        return op, {"axes": tuple(last - axis for axis in data[0])}
    if constructor == "Concat":
        return op, {"axis": last - data[0]}
    if constructor in ("Slice", "Place"):
        axis, start, length = last - data[0], data[1], data[2]
        starts, steps = with_size((0,) * len(shape), axis, start), (1,) * len(shape)
        attrs: dict[str, Any] = {"starts": starts, "steps": steps, "shape": with_size(shape, axis, length)}
        if constructor == "Place":
            attrs["fill"] = 0.0 if operands[0].dtype == "float32" else 0
        return op, attrs
    return op, {}


def _construct(found: list[tuple[int, Term, bool]], count: int) -> tuple[dict[int, Term], list[int]]:
    """Builds the e-classes from the leaves up. A subsumed term serves only where no other can."""
    missing = [len(term.operands) for _, term, _ in found]
    users: list[list[int]] = [[] for _ in range(count)]
    for n, (_, term, _) in enumerate(found):
        for operand in term.operands:
            users[operand].append(n)
    ready = [(False, 0, term, n) for n, (_, term, _) in enumerate(found) if not term.operands]
    heapq.heapify(ready)
    first: dict[int, Term] = {}
    depths = [0] * count
    while ready:
        _, depth, term, n = heapq.heappop(ready)
        eclass = found[n][0]
        if eclass in first:
            continue
        first[eclass], depths[eclass] = term, depth
        for user in users[eclass]:
            missing[user] -= 1
            if not missing[user]:
                _, term, subsumed = found[user]
                heapq.heappush(ready, (subsumed, 1 + max([depths[x] for x in term.operands]), term, user))
    return first, list(first)


def _without_cycles(terms: list[tuple[int, Term]], order: list[int]) -> Iterator[tuple[int, Term]]:
    """`x * 1 = x` makes a cycle. Among e-classes that lie on one, terms may use only those built earlier."""
    users = [eclass for eclass, term in terms for _ in term.operands]
    operands = [operand for _, term in terms for operand in term.operands]
    graph = csr_array(([1.0] * len(users), (users, operands)), shape=(len(order), len(order)))
    component = connected_components(graph, connection="strong")[1].tolist()
    rank = {eclass: n for n, eclass in enumerate(order)}
    for eclass, term in terms:
        if all(component[x] != component[eclass] or rank[x] < rank[eclass] for x in term.operands):
            yield eclass, term
