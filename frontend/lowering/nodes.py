"""Lowering a Graph's nodes one after another, with the checks and the markers that go between them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...ir.ops import OPS, Kind
from ...ir.ops.full_precision import FULL
from ...ir.program import Builder, Value
from ...ir.state import slots
from ...ir.support.errors import GradientError, ShapeError
from ...ir.support.origins import describe
from ...ir.support.reachable import reachable
from ...ir.types import Constant, TensorType, in_words, show
from ..analysis import fault_info, size_info
from ..analysis.losses.loss_forms import Use
from ..analysis.losses.loss_terms import LossTerms
from ..analysis.ranges import Ranges
from ..analysis.segments import OUTSIDE, segments
from ..analysis.traversal import live_operands, lowered, operands, source_of
from ..arguments import INT_MAX, INT_MIN, check_countable
from ..bounded.rules import Rules
from ..graph import Graph
from ..operators.attention import rope_table
from ..operators.loops import LOOP_NODES
from ..recorder import known_values, range_problem
from ..resampling import resampling_table
from ..sizes import Dim, Size, resolve
from ..tensor import Tensor
from .integers import Integers
from .loops import Loops

_COUNTER = TensorType((), "int32")


def true_size(rules: Rules | None, size: Dim) -> Value | None:
    free = rules and rules.survey.free(size)
    return rules.places.size(free) if rules and isinstance(free, Size) else None


class Lowering:
    def __init__(
        self,
        b: Builder,
        graph: Graph,
        sizes: Mapping[str, int],
        training: bool,
        terms: LossTerms,
        bounded: Rules | None,
    ) -> None:
        self.graph, self.sizes, self.training, self.terms = graph, sizes, training, terms
        self.b, self.bounded = b, bounded
        # Each layer asks for the same ones.
        self._rope_table = functools.cache(lambda **attrs: Constant(rope_table(**attrs)))
        self.written: dict[str, Value] = {}
        self.rules: dict[str, Value] = {}
        self.loops = Loops(b, self.written, bounded)
        self.codes = {node: n + 1 for n, node in enumerate(fault_info.range_checks(graph))}
        codes = {source: n for n, source in enumerate(fault_info.later_faults(graph), len(self.codes) + 1)}
        self.later_codes = codes
        ranges = Ranges(graph, sizes, bounded.survey.span if bounded else None)
        self.integers = Integers(
            b, graph, ranges, {x: codes[each] for x, each in graph._must_fit.items()}, self.report
        )

    def run(self, roots: Sequence[Tensor], recompute: int | None = None) -> dict[Tensor, Value]:
        nodes = lowered(self.graph, roots, self.training)
        live = set(nodes)
        forward = reachable(roots, lambda node: live_operands(self.graph, node, self.training, live))
        watched = {operands(self.graph, node)[1] for node in nodes if node._op == "grad"}
        segment = dict.fromkeys(nodes, OUTSIDE)
        if recompute:
            segment |= segments([node for node in nodes if node in forward], recompute)
        values: dict[Tensor, Value] = {}
        # What a rule makes from the incoming gradients has no value yet that a check could read.
        unknown: set[Tensor] = set()

        def operand(node: Tensor, arg: Tensor) -> Value:
            x = values[arg]
            # A `grad` must name its target itself, or it would miss the target's other uses.
            if node._op in ("grad", "incoming") or arg._op == "joint":
                return x
            if node not in forward:
                return self.b.emit("saved", x) if arg in forward and x.args else x
            return x if segment[arg] == segment[node] else self._leaving(x, segment[arg])

        for node in nodes:
            self.b.origin = node._origin
            given = live_operands(self.graph, node, self.training, live)
            type = size_info.tensor_type(node, self.sizes)
            args = [self.marked(operand(node, arg), (node, place)) for place, arg in enumerate(given)]
            if node._op == "incoming" or not unknown.isdisjoint(given):
                unknown.add(node)
            if node in unknown and node._op == "checked":
                values[node] = args[0]
                self.integers.pass_over(node)
                continue
            if node._op == "write_state" and node not in forward:
                raise GradientError(f"a custom gradient cannot write state\n  {describe(node._origin)}")
            try:
                attrs = {key: resolve(value, self.sizes) for key, value in node._attrs.items()}
                precise = node in self.graph._precise and node._op in OPS
                plain = functools.partial(self._precise if precise else self._value, node, type, attrs=attrs)
                if self.bounded:
                    plain = functools.partial(self.bounded.lowered, node, fixed=plain)
                value = self.integers.lowered(node, given, args, attrs, plain, may_fault=node not in unknown)
            except ShapeError as error:
                raise size_info.at_sizes(node, str(error), self.sizes) from None
            if node in watched and node._op not in ("input", "parameter"):
                value = self.b.emit("watch", value, number=len(values))
            for kind in self.terms.nodes.get(node, ()):
                value = self.b.emit("term", value, kind=kind)
            values[node] = value
        self.integers.finish(roots, values)
        return values | {
            root: self._leaving(values[root], segment[root]) for root in roots if segment[root] != OUTSIDE
        }

    def marked(self, value: Value, use: Use) -> Value:
        b, kind = self.b, self.terms.uses.get(use)
        if use in self.terms.divisors:
            # The mean of nothing is then 0, with no gradient, where it would be NaN.
            value = b.emit("where", b.emit("equal", value, 0.0), 1.0, value)
        return b.emit("term", value, kind=kind) if kind else value

    def _leaving(self, value: Value, segment: int) -> Value:
        return self.b.emit("edge", value, segment=segment, backward=0) if value.args else value

    def _precise(self, node: Tensor, type: TensorType, args: list[Value], attrs: dict[str, Any]) -> Value:
        """Half precisions round products, and the images around convolutions."""

        def unrounded(x: Value) -> Value:
            is_image = len(x.shape) == 4 and x.dtype == "float32" and bool(x.args)
            return self.b.emit("unrounded", x) if is_image and x.op != "unrounded" else x

        kind = OPS[node._op].kind
        if kind is Kind.MARKER:
            return self._value(node, type, args, attrs)
        if kind in (Kind.CONTRACTION, Kind.ATTENTION):
            attrs = attrs | {FULL: 1}
        return unrounded(self._value(node, type, [unrounded(arg) for arg in args], attrs))

    def _value(self, node: Tensor, type: TensorType, args: list[Value], attrs: dict[str, Any]) -> Value:
        b = self.b
        match node._op:
            case "input":
                return b.slot(slots.input(attrs["name"]), type.in_words)
            case "constant" if type.dtype == "int64":
                return b.emit("constant", data=Constant(in_words(attrs["data"].array)))
            case "parameter":
                return b.slot(slots.parameter(attrs["name"]), type)
            case "full":
                if type.dtype == "int32" and not INT_MIN <= attrs["value"] <= INT_MAX:
                    raise ShapeError(f"the integer {attrs['value']} does not fit in 32 bits")
                return b.full(**attrs)
            case op if op in LOOP_NODES:
                return self.loops.lowered(node, args, attrs)
            case "random":
                return self._random(args[0] if args else b.emit("iota", shape=type.shape), attrs["stream"])
            case "rope_table":
                return b.emit("constant", data=self._rope_table(**attrs))
            case "resampling_table":
                return b.emit("constant", data=Constant(resampling_table(**attrs)))
            case "read_state":
                return self.written.get(slots.parameter(attrs["name"]), args[0])
            case "reshape" if args[0].shape == type.shape:
                pass
            case "write_state":
                self.written[slots.parameter(attrs["name"])] = args[1]
            case "checked":
                self._check_ids(node, args[0], attrs)
            case "required":
                if attrs["positive"] < 1:
                    # A trace's conditions are not about the tensor that carries them.
                    got = "" if node._operator == "from_torch" else f", but got {type}"
                    raise ShapeError(f"{node._operator} {size_info.stated_need(node)}{got}")
            case "asserted":
                code = self.later_codes[fault_info.asserted_by(node)]
                self.report(None, b.emit("where", args[1], 0, b.full(code, dtype="int32")))
            case "joint":
                return b.emit("joint", *args or [b.full(0.0)], number=node._number)
            case "incoming":
                output = node._args[0]
                return b.emit("incoming", *args, number=output._args[1]._number, **output._attrs)
            case "rule":
                number = args[0].attrs["number"]
                self.rules[slots.rule(number)] = b.emit("rule", *args, number=number, **attrs)
            case "custom" if len(args) == 1:
                pass
            case "alias" | "by_mode":
                pass
            case _:
                if node._op == "slice":
                    _check_slice(args[0], **attrs)
                elif node._op == "iota":
                    check_countable(type.shape)
                elif node._op == "sum" and args[0].dtype == "int32":
                    check_countable(tuple(args[0].shape[axis] for axis in attrs["axes"]))
                return b.emit(node._op, *args, **attrs)
        return args[0]

    def _random(self, positions: Value, stream: int) -> Value:
        b = self.b
        seed, draws = b.slot(slots.SEED, _COUNTER), b.slot(slots.DRAWS, _COUNTER)
        self.written[slots.DRAWS] = draws + 1
        # A constant is read from memory, so layers that differ only in their stream share a kernel.
        number = b.emit("constant", data=Constant(np.array(stream, "int32")))
        return b.emit("random_bits", seed, draws, number, positions)

    def _check_ids(self, node: Tensor, ids: Value, limits: dict[str, Any]) -> None:
        source = source_of(self.graph, operands(self.graph, node)[0])
        known = known_values(source)
        if known is not None:
            # Under bounds, the survey holds the limits against the true sizes.
            if not self.bounded and (problem := range_problem(known, **limits)):
                raise ShapeError(problem)
        elif source._op != "input":
            b, ends = self.b, (node._attrs["low"], node._attrs["high"] - 1)
            low, last = (true_size(self.bounded, end) or resolve(end, self.sizes) for end in ends)
            bad = b.emit("or", b.emit("less", ids, low), b.emit("greater", ids, last))
            if limits["ignore"] is not None:
                bad = b.emit("and", bad, b.emit("not", b.emit("equal", ids, limits["ignore"])))
            self.report(node, b.emit("where", bad, b.full(self.codes[node], dtype="int32"), 0))

    def report(self, node: Tensor | None, codes: Value) -> None:
        """Of the node's elements, if they are. The fault slot keeps the highest code that it has seen."""
        b = self.b
        if self.bounded and node is not None:
            codes = self.bounded.places.masked(codes, self.bounded.survey.layouts[node])
        if codes.type.size > 1:
            codes = b.emit("max", codes, axes=tuple(range(len(codes.shape))))
        earlier = self.written.get(slots.FAULT) or b.slot(slots.FAULT, _COUNTER)
        self.written[slots.FAULT] = b.emit("maximum", earlier, b.reshape(codes, ()))


def _check_slice(x: Value, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> None:
    for axis, (size, start, step, count) in enumerate(zip(x.shape, starts, steps, shape, strict=True)):
        last = start + step * (count - 1)
        if not (0 <= start < size and 0 <= last < size):
            raise ShapeError(f"positions {start} to {last} do not fit axis {axis} of {show(x.shape)}")
