"""How each value on the way to a loss would change in a larger batch: as a sum, as a mean, or as neither."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ....ir.ops import OPS, Kind
from ....ir.support.reachable import reachable
from ....ir.types import Origin
from ...graph import Graph
from ...operators.loops import LOOP_NODES
from ...recorder import known_values
from ...sizes import Dim, Size, name_of, names_in, resolve
from ...tensor import Tensor
from ..traversal import operands, ordered
from .batch_rows import LOSSES, MEANS, REDUCERS, BatchRows

# A node, and the place of one of its operands. With no node, it is the loss itself.
Use = tuple[Tensor | None, int]

# Each has the value of its first operand.
_SAME = (
    "alias",
    "by_mode",
    "required",
    "reshape",
    "cast",
    "stop_gradient",
    "surrogate",
    "write_state",
    "asserted",
    "custom",
)
_ADDING = ("neg", "sum", "transpose", "slice", "broadcast_to", "add", "sub", "concat")
# A size that the small divisors of a quotient go into evenly.
_LARGE = 720_720 * 2**10


class Cause(NamedTuple):
    operator: str
    origin: Origin | None


def cause(node: Tensor) -> Cause:
    return Cause(node._operator, node._origin)


class Count(NamedTuple):
    """A division, at `use`, by `total`: a sum over the batch. If `guarded`, by a function of it."""

    use: Use
    total: Tensor
    guarded: bool


class Term(NamedTuple):
    """One of the parts that a value adds up.

    power    it grows as this power of the batch's size; None if it does as no power
    batched  whether it depends on the batch's data
    counts   the divisions that make it a mean over a count; `key` is equal where the divisors are
    doubt    where it was scaled by a number that may be the batch's size
    opaque   where it stopped being a sum over the rows
    """

    power: int | None = 0
    batched: bool = True
    counts: frozenset[Count] = frozenset()
    key: int | None = None
    doubt: Cause | None = None
    opaque: Cause | None = None


class LossForms:
    """`terms` is by node. `parts` has the places of the operands that a node without rows adds up or scales.

    With `by_size`, a named size that is more than the batch's, such as batch * seq, is taken for a count.
    """

    def __init__(
        self, graph: Graph, loss: Tensor, trained: Collection[str], training: bool, by_size: bool
    ) -> None:
        self._graph, self._trained, self._training, self._by_size = graph, trained, training, by_size
        nodes = ordered(graph, [loss], training)
        self.rows = BatchRows(nodes, self.args)
        self.terms: dict[Tensor, tuple[Term, ...]] = {}
        self.parts: dict[Tensor, Sequence[int]] = {}
        self._learned: set[Tensor] = set()
        self._keys: dict[Tensor, int] = {}
        self._structures: dict[Any, int] = {}
        for node in nodes:
            if self._has_gradient(node):
                self._learned.add(node)
            self.terms[node] = tuple(dict.fromkeys(self._terms(node)))

    def args(self, node: Tensor) -> tuple[Tensor, ...]:
        return operands(self._graph, node, self._training)

    def _has_gradient(self, node: Tensor) -> bool:
        if node._op == "parameter":
            return node._attrs["name"] in self._trained
        passes = node.dtype == "float32" and node._op != "stop_gradient"
        return passes and not self._learned.isdisjoint(self.args(node))

    def _terms(self, node: Tensor) -> Sequence[Term]:
        op, args, batched = node._op, self.args(node), node in self.rows.batched
        if not args:
            sized = op == "full" and not batched
            return [Term(self._degree(node._attrs["value"]) if sized else 0, batched)]
        if op == "sub" and node in self.rows.axis and node._operator in (*LOSSES, "log_softmax"):
            # Here a row's loss begins, whatever the model did to make the row.
            return [Term()]
        if op in ("mul", "div", "matmul"):
            return self._product(node)
        if op == "where" and (node in self.rows.axis or args[0] not in self.rows.batched):
            return self._added(node, (1, 2))
        if op == "where" and (place := self._ratio_unless_empty(node)):
            return self._added(node, (place,))
        if op in _SAME or op in _ADDING:
            return self._added(node, (0,) if op in _SAME else range(len(args)))
        if node in self.rows.axis:
            # What is not linear hands on a factor of the batch's size or count, but not as a factor.
            given = [term for x in args if x in self.rows.axis or op in LOOP_NODES for term in self.terms[x]]
            gathers = op in OPS and OPS[op].kind is not Kind.POINTWISE
            scaled = any(term.power != 0 or (gathers and term.counts) for term in given)
            opaque = next((term.opaque for term in given if term.opaque), cause(node))
            return [Term(None, opaque=opaque) if scaled and node.dtype == "float32" else Term()]
        steady = all(term.power == 0 for x in args for term in self.terms[x])
        return [Term(0 if steady else None, batched, opaque=cause(node) if batched or not steady else None)]

    def _ratio_unless_empty(self, node: Tensor) -> int | None:
        """The ratio's place in `where(count > 0, total / count, 0)` or `where(count == 0, 0, ...)`."""
        condition, *branches = self.args(node)
        condition = self._source(condition)
        place = {"greater": 1, "equal": 2}.get(condition._op)
        if not place or self._literal(branches[2 - place]) != 0:
            return None
        count, bound = self.args(condition)
        totals = {self._key(each.total) for each in self._merged(branches[place - 1]).counts}
        return place if self._literal(bound) == 0 and totals == {self._key(count)} else None

    def _degree(self, size: Dim) -> int | None:
        if not names_in(size) & self.rows.names:
            return 0
        once, twice = (
            resolve(
                size, {name: _LARGE * (times if name in self.rows.names else 1) for name in names_in(size)}
            )
            for times in (1, 2)
        )
        return next((power for power in range(4) if twice == once * 2**power), None)

    def _added(self, node: Tensor, places: Sequence[int]) -> Sequence[Term]:
        args, axis = [self.args(node)[place] for place in places], self.rows.axis
        terms = [term for x in args for term in self.terms[x]]
        if node in axis:
            return [self._row_term(node, args)]
        if args[0] in axis:
            adds_up = node._op == "sum" or (node._op == "reshape" and node._operator in REDUCERS)
            return [_grown(terms[0], 1) if adds_up else Term(opaque=cause(node))]
        self.parts[node] = places
        return terms

    def _row_term(self, node: Tensor, args: Sequence[Tensor]) -> Term:
        """What has no rows of its own is a statistic of the batch, or a bias, to each row that it joins."""
        if node.dtype != "float32":
            return Term()
        terms = [
            term if x in self.rows.axis else Term(term.power)
            for x in args
            if self._literal(x) != 0
            for term in self.terms[x]
        ] or [Term()]
        if len({(term.power, term.key) for term in terms}) > 1:
            return Term(None, opaque=cause(node))
        doubt = terms[0].doubt if all(term.doubt for term in terms) else None
        return terms[0]._replace(counts=frozenset().union(*(term.counts for term in terms)), doubt=doubt)

    def _product(self, node: Tensor) -> Sequence[Term]:
        args, rows = self.args(node), self.rows
        if node in rows.axis and node.dtype != "float32":
            return [Term()]
        place = int(node._op != "div" and args[0] not in rows.batched)
        x, other, sign = args[place], args[1 - place], -1 if node._op == "div" else 1
        if node._op == "div" and (count := self._count(node)):
            power = 1 if count.guarded else self.terms[other][0].power or 0
            key = self._key(other if count.guarded else count.total)
            factor = Term(-power if other in rows.batched else -1, counts=frozenset([count]), key=key)
        elif node._op == "div" and self._is_mean_of_fixed_rows(node):
            # A batch of one may seem to be averaged twice, since a reduction of it leaves no trace.
            term = self._merged(x)._replace(doubt=None)
            return [term if 1 in rows.sizes and term.power == -(x in rows.axis) else _grown(term, -1)]
        else:
            factor = self._merged(other)
            if factor.counts and sign < 0:
                factor = Term(None, opaque=cause(node))
            factor = factor._replace(power=factor.power and sign * factor.power)
            if other not in rows.batched:
                factor = factor._replace(doubt=cause(node) if self._may_be_size(node, x, other) else None)
        if other not in rows.batched and factor.power == 0 and x not in rows.axis and node not in rows.axis:
            self.parts[node] = (place,)
            return [term._replace(doubt=term.doubt or factor.doubt) for term in self.terms[x]]
        return [self._multiplied(node, x, other, factor)]

    def _multiplied(self, node: Tensor, x: Tensor, other: Tensor, factor: Term) -> Term:
        term, rows = self._merged(x), self.rows
        if node in rows.axis and node._op != "div":
            # A statistic of the batch is a number like any other to the rows that it scales.
            term, factor = (
                t if y in rows.axis or t.power else t._replace(counts=frozenset(), key=None)
                for y, t in ((x, term), (other, factor))
            )
        if term.power is None or factor.power is None or (term.counts and factor.counts):
            return Term(None, node in rows.batched, opaque=term.opaque or factor.opaque or cause(node))
        counts, key = term.counts | factor.counts, factor.key if factor.counts else term.key
        doubt = None if node._op == "matmul" or x is other or factor.counts else term.doubt or factor.doubt
        product = Term(term.power + factor.power, term.batched or factor.batched, counts, key, doubt)
        if x in rows.axis or other in rows.axis:
            # A sum over the batch that is no count scales the rows by what no one batch knows.
            totals = [t for y, t in ((x, term), (other, factor)) if y in rows.batched and y not in rows.axis]
            if any(total.power and not total.counts for total in totals):
                return Term(None, opaque=cause(node))
            return product if node in rows.axis else _grown(product, 1)
        if other not in rows.batched:
            return product._replace(opaque=term.opaque)
        if node._op == "div" and factor.counts and not term.opaque:
            return product
        reciprocal = any(each.counts and each.power == -1 for each in (term, factor))
        return product._replace(opaque=term.opaque or factor.opaque or (None if reciprocal else cause(node)))

    def _merged(self, node: Tensor) -> Term:
        """Its terms as one."""
        first, *_ = terms = self.terms[node]
        if len({term.power for term in terms}) > 1:
            return Term(None, node in self.rows.batched, opaque=cause(node))
        if len({(term.batched, term.key, term.opaque) for term in terms}) > 1:
            return Term(first.power, opaque=cause(node))
        doubt = next((term.doubt for term in terms if term.doubt), None)
        return first._replace(counts=frozenset().union(*(term.counts for term in terms)), doubt=doubt)

    def _is_mean_of_fixed_rows(self, node: Tensor) -> bool:
        """Only the operator that made it tells this division from one by a number of the user's."""
        x, divisor = self.args(node)
        if self.rows.names or node._operator not in MEANS or divisor in self.rows.batched:
            return False
        if self._literal(divisor) == 1:
            return 1 in self.rows.sizes and (x in self.rows.axis or self._ends_rows(x))
        return self._ends_rows(self.args(x)[0] if x._op == "reshape" else x)

    def _ends_rows(self, x: Tensor) -> bool:
        return x not in self.rows.axis and x._op in ("sum", "reshape") and self.args(x)[0] in self.rows.axis

    def _count(self, node: Tensor) -> Count | None:
        divisor, rows = self.args(node)[1], self.rows
        if divisor in rows.axis or divisor in self._learned or divisor._type.size != 1:
            return None
        if divisor not in rows.batched:
            source = self._source(divisor)
            size = source._attrs["value"] if source._op == "full" else None
            if not (self._by_size and isinstance(size, Size)):
                return None
            is_more = len(names_in(size) | rows.names) > 1 or (
                bool(rows.names) and not name_of(rows.sizes[0])
            )
            fits = self._degree(size) == 1 and is_more if rows.names else self._is_mean_of_fixed_rows(node)
            return Count((node, 1), divisor, False) if fits else None

        def inner(x: Tensor) -> list[Tensor]:
            return [] if self._is_total(x) or x in rows.axis or x not in rows.batched else list(self.args(x))

        between = reachable([divisor], inner)
        totals = [x for x in between if x in rows.batched and not inner(x)]
        if len(totals) != 1 or not self._is_total(totals[0]):
            return None
        term = self._merged(divisor)
        if totals[0] is divisor or (term.power == 0 and not term.opaque and not term.counts):
            return Count((node, 1), totals[0], False)
        sized = any(t.power != 0 for x in between - rows.batched for t in self.terms[x])
        averaged = any(x._op == "div" and self._is_mean_of_fixed_rows(x) for x in between)
        return None if sized or averaged else Count((node, 1), totals[0], True)

    def _is_total(self, x: Tensor) -> bool:
        plain = all(t.power == 1 and t.batched and not t.opaque and not t.counts for t in self.terms[x])
        return plain and x not in self.rows.axis and x._type.size == 1

    def _key(self, root: Tensor) -> int:
        """The same for nodes that are written alike."""
        for node in ordered(self._graph, [root], self._training):
            if node not in self._keys:
                args = tuple(self._keys[x] for x in self.args(node))
                key = self._structures.setdefault(
                    (node._op, repr(node._attrs), node.shape, args), len(self._structures)
                )
                widens = node._op == "cast" and (
                    node.dtype == "float32" or self.args(node)[0].dtype == "bool"
                )
                self._keys[node] = args[0] if widens or node._op in ("alias", "reshape") else key
        return self._keys[root]

    def _source(self, node: Tensor) -> Tensor:
        while node._op in (*_SAME, "broadcast_to"):
            node = self.args(node)[0]
        return node

    def _literal(self, node: Tensor) -> float | None:
        node = self._source(node)
        if node._op in ("mul", "div"):
            known = [known_values(self._source(x)) for x in self.args(node)]
            a, b = (None if x is None or x.size != 1 else float(x.item()) for x in known)
            return None if a is None or not b else a * b if node._op == "mul" else a / b
        values = known_values(node)
        return None if values is None or values.size != 1 else float(values.item())

    def _may_be_size(self, node: Tensor, x: Tensor, number: Tensor) -> bool:
        """Whether a fixed batch size may be part of the number that scales `x`."""
        if self.rows.names or x not in self.rows.batched or node._operator in MEANS or node._op == "matmul":
            return False
        value = self._literal(number)
        if value is None:
            # A count of constants, or a fixed size times a named one.
            source = self._source(number)
            if source._op == "full":
                rest = resolve(source._attrs["value"], dict.fromkeys(names_in(source._attrs["value"]), 1))
                return node._op == "div" and any(rest % size == 0 for size in self.rows.sizes)
            return node._op == "div" and source._op == "sum" and source not in self._learned
        if not value or not math.isfinite(value):
            return False
        factor = abs(1 / value if node._op == "div" else value)
        if x not in self.rows.axis and all(term.power == 0 for term in self.terms[x]):
            return any(size > 1 and _is_near(factor, size) for size in self.rows.sizes)
        return (node._op, factor) != ("mul", 1) and any(_hides(factor, size) for size in self.rows.sizes)


def _grown(term: Term, power: int) -> Term:
    return term if term.power is None else term._replace(power=term.power + power)


def _hides(factor: float, size: int) -> bool:
    """Whether it is 1 over a multiple of `size`, or a rounder number over `size`, as 0.0375 is 0.3 / 8."""
    times = 1 / (factor * size)
    return _is_near(times, round(times)) or _digits(factor) > max(2, _digits(factor * size))


def _digits(number: float) -> int:
    return next((n for n in range(1, 5) if _is_near(float(f"{number:.{n}g}"), number)), 5)


def _is_near(a: float, b: float) -> bool:
    """As near as float32 holds a reciprocal."""
    return math.isclose(a, b, rel_tol=1e-6)
