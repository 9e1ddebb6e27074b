"""Lowering the integers of an imported model, which have 8 to 64 bits.

One that is known to fit in 32 is the Graph's own operator. Any other has its low word as its value, and a
high word beside it. An operator with no rule for those reads the low word, and faults unless that is all.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...ir.ops.widths import WIDTH_MARKERS
from ...ir.program import Builder, Value
from ...ir.types import Shape
from ..analysis.ranges import INT32, INT64, KEEPS_VALUE, Range, Ranges, range_of
from ..analysis.traversal import operands
from ..arguments import INT_MIN
from ..graph import Graph
from ..tensor import Tensor
from .longs import Long, Longs
from .pending_faults import PendingFaults, Plain, Report

_ARITHMETIC = ("add", "sub", "mul", "neg", "abs", "maximum", "minimum", "shift_left", "shift_right")
_COMPARISONS = ("less", "greater", "equal")
_WORD_BY_WORD = ("bit_and", "bit_or", "bit_xor", "reshape", "transpose", "broadcast_to", "slice", "concat")


class Integers:
    """Follows a lowering node by node. `codes` has the fault code of each node that an importer watches."""

    def __init__(
        self,
        b: Builder,
        graph: Graph,
        ranges: Ranges,
        codes: dict[Tensor, int],
        report: Report,
    ) -> None:
        self._b, self._graph, self._codes = b, graph, codes
        self._needed = bool(codes) or any(node._op in WIDTH_MARKERS for node in graph._nodes)
        self._ranges, self._longs = ranges, Longs(b)
        self._faults = PendingFaults(b, report)
        self._highs: dict[Tensor, Value] = {}
        # For each long integer, the code of the node that made it so.
        self._causes: dict[Tensor, int] = {}

    def lowered(
        self,
        node: Tensor,
        given: Sequence[Tensor],
        args: list[Value],
        attrs: dict[str, Any],
        plain: Plain,
        may_fault: bool,
    ) -> Value:
        if not self._needed:
            return plain(args)
        ranges = self._ranges
        longs = [x for x in given if ranges.is_long(x)]
        exact = ranges.follow(node, given)
        if ranges.is_long(node):
            self._causes[node] = self._codes.get(node) or self._causes[longs[0]]
        result: Long | Value | None = None
        if longs or node._op in WIDTH_MARKERS or (ranges.is_long(node) and given):
            result = self._by_rule(node, given, args, attrs, plain, longs)
        elif node in self._codes and not exact.within(INT32):
            result = self._wrapping(node._op, args)
        if result is None:
            for x, low in zip(given, args, strict=True):
                if x in longs:
                    self._require_word(x, low, self._codes.get(node))
            result = plain(args)
        if isinstance(result, Long):
            shape = np.broadcast_shapes(result.low.shape, result.high.shape)
            result, self._highs[node] = (self._b.broadcast_to(word, shape) for word in result)
        if may_fault:
            self._follow_faults(node, given, args, plain, result, exact, bool(longs))
        return result

    def _follow_faults(
        self,
        node: Tensor,
        given: Sequence[Tensor],
        args: list[Value],
        plain: Plain,
        result: Value,
        exact: Range,
        reads_long: bool,
    ) -> None:
        own = slice(None) if node._op != "divided" else slice(1, 3) if reads_long else slice(1)
        self._faults.inherit(node, given[own], args[own], plain)
        if node in self._codes and node._op == "alias" and exact.holds(0):
            self._faults.add(node, self._is_zero(node, result), self._codes[node])
        if node in self._codes and node._op == "cast":
            whole = INT64 if self._graph._must_fit[node].bits == 64 else INT32
            if not exact.within(whole):
                self._faults.add(node, self._is_beyond(args[0], -whole.low), self._codes[node])

    def pass_over(self, node: Tensor) -> None:
        """For a node that is lowered as it stands, since no fault could be reported from it."""
        self._ranges.follow_blindly(node)

    def finish(self, roots: Sequence[Tensor], values: Mapping[Tensor, Value]) -> None:
        for root in roots:
            if self._needed and root.dtype == "int32" and self._ranges.is_long(root):
                self._require_word(root, values[root])
        self._faults.use(roots)

    def for_metrics(self, output: Tensor, values: Mapping[Tensor, Value]) -> Value:
        """They read 32 bits."""
        if output.dtype != "int64":
            return values[output]
        x = operands(self._graph, output)[0]
        self.finish([x], values)
        return values[x]

    def _require_word(self, x: Tensor, low: Value, code: int | None = None) -> None:
        too_long = self._b.emit("not", self._longs.fits(Long(low, self._highs[x])))
        self._faults.add(x, too_long, code or self._causes[x])

    def _is_zero(self, x: Tensor, low: Value) -> Value:
        bits = self._b.emit("bit_or", low, self._highs[x]) if self._ranges.is_long(x) else low
        return self._b.emit("equal", bits, 0)

    def _is_beyond(self, x: Value, limit: float) -> Value:
        """NaN fails both comparisons. The lower bound is the float just below the lowest integer."""
        b, lowest = self._b, -limit * (1 + 2.0**-23)
        return b.emit("not", b.emit("and", b.emit("greater", x, lowest), b.emit("less", x, float(limit))))

    def _long(self, x: Tensor, low: Value) -> Long:
        if self._ranges.is_long(x):
            return Long(low, self._highs[x])
        return self._longs.extended(low, self._ranges.held[x].low < 0)

    def _by_rule(
        self,
        node: Tensor,
        given: Sequence[Tensor],
        args: list[Value],
        attrs: dict[str, Any],
        plain: Plain,
        longs: Sequence[Tensor],
    ) -> Long | Value | None:
        b, op, math, held = self._b, node._op, self._longs, self._ranges.held

        def long(place: int) -> Long:
            return self._long(given[place], args[place])

        def whole(place: int) -> Long:
            return Long(*(b.broadcast_to(word, args[place].shape) for word in long(place)))

        match op:
            case "as_integer" if given[0].dtype == "int64":
                shape = args[0].shape[:-1]
                return Long(*(b.reshape(_column(b, args[0], shape, n), shape) for n in range(2)))
            case "as_output" if node.dtype == "int64":
                shape = args[0].shape
                return b.emit("concat", *(b.reshape(word, (*shape, 1)) for word in whole(0)), axis=len(shape))
            case "as_integer" | "as_output":
                return args[0]
            case "wrapped":
                return self._wrapped(given[0], args[0], attrs["dtype"])
            case "divided" if set(given[1:]).isdisjoint(longs):
                return args[0]
            case "divided":
                largest = held[given[1]].largest_size // max(held[given[2]].least_size, 1)
                return math.divided(long(1), long(2), largest, **attrs)
            case "checked":
                # By now its range is the checked one, so the high word is looked up.
                return plain(
                    [b.emit("where", math.fits(Long(args[0], self._highs[given[0]])), args[0], INT_MIN)]
                )
            case "cast" if given[0].dtype == "float32":
                return math.from_float(args[0])
            case "cast" if node.dtype == "float32":
                return math.to_float(long(0), held[given[0]])
            case "where":
                return math.where(args[0], long(1), long(2))
            case "sum" | "cumsum":
                terms = int(np.prod([args[0].shape[n] for n in attrs.get("axes") or [attrs["axis"]]]))
                return math.summed(lambda digits: plain([digits]), whole(0), terms, held[given[0]])
            case "running":
                return math.running(whole(0), *args[1:], **attrs)
            case "max" | "min":
                return math.extreme(op, whole(0), **attrs)
            case "take" | "gather" if given[0] in longs:
                if given[1] in longs:
                    self._require_word(given[1], args[1])
                return Long(*(plain([word, args[1]]) for word in whole(0)))
            case "place" | "windows":
                # The high word's fill is the sign. Flipping these bits around the operator makes it that.
                flip = int(attrs["fill"]) ^ -int(attrs["fill"] < 0)
                high = b.emit("bit_xor", plain([b.emit("bit_xor", whole(0).high, flip)]), flip)
                return Long(plain(args), high)
        if op in KEEPS_VALUE:
            return Long(plain(args), whole(0).high)
        if op in _WORD_BY_WORD:
            return Long(*(plain(list(words)) for words in zip(*map(whole, range(len(args))), strict=True)))
        if op in (*_ARITHMETIC, *_COMPARISONS):
            return getattr(math, op)(*map(long, range(len(args))))
        return None

    def _wrapping(self, op: str, args: list[Value]) -> Value | None:
        """Arithmetic that has 32 bits in the model too. A compiler takes Graph's own never to wrap."""
        b = self._b
        if op in ("neg", "abs"):
            negated = b.emit("wrapping_sub", 0, args[0])
            return negated if op == "neg" else b.emit("where", b.emit("less", args[0], 0), negated, args[0])
        return b.emit(f"wrapping_{op}", *args) if op in ("add", "sub", "mul") else None

    def _wrapped(self, x: Tensor, low: Value, dtype: str) -> Value:
        b, spare = self._b, 32 - np.iinfo(dtype).bits
        if not spare or self._ranges.held[x].within(range_of(dtype)):
            return low
        if dtype.startswith("u"):
            return b.emit("bit_and", low, range_of(dtype).high)
        return b.emit("shift_right", b.emit("shift_left", low, spare), spare)


def _column(b: Builder, pairs: Value, shape: Shape, number: int) -> Value:
    return b.crop(pairs, (*shape, 1), (*(0 for _ in shape), number))
