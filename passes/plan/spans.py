"""What the masks of a plan for bounds prove: where a value is zero, and where nothing needs it.

Both are sets of Spans, and hold beyond any one of them. They follow from the kernels' own operators, so
they do not rest on what lowering meant.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...ir.kernel import Kernel, Node, Span, TrueSize
from ...ir.ops import OPS, Kind
from ...ir.ops.axes import Role
from ...ir.types import TensorType

Spans = frozenset[Span]
NOWHERE: Spans = frozenset()

_VIEWS = ("reshape", "broadcast_to", "transpose", "slice")
# They give zero where all their operands are zero.
_KEEP_ZEROS = (*_VIEWS, "concat", "cast", "round_tf32", "add")
_PASS_NEEDS = (Kind.POINTWISE, Kind.MOVEMENT, Kind.REDUCE, Kind.CONTRACTION, Kind.ATTENTION)
# Stands in the Span of a count, until a comparison gives it a size.
_NO_SIZE = TrueSize(0, 0, 0)


class Known(NamedTuple):
    """zero      where the value is zero or false
    is_zero   whether it is so everywhere
    counts    holds the Span whose digit each element is
    size      what every element is. With a scale of 0 it is a constant
    is_sizes  whether it is the vector of true sizes
    """

    zero: Spans = NOWHERE
    is_zero: bool = False
    counts: Spans = NOWHERE
    size: TrueSize | None = None
    is_sizes: bool = False


def true_sizes(type: TensorType) -> Known:
    return Known(is_sizes=True, size=TrueSize(0) if type.size == 1 else None)


def known_in(kernel: Kernel, inputs: Sequence[Known]) -> list[Known]:
    """Of each node."""
    found = list(inputs)
    for node in kernel.nodes[kernel.inputs :]:
        found.append(_known(kernel, node, [found[arg] for arg in node.args]))
    return found


def _known(kernel: Kernel, node: Node, args: list[Known]) -> Known:
    def zero(place: int) -> Spans:
        return in_result(kernel, node, place, args[place].zero)

    match node.op:
        case "full":
            value, is_int = node.attr["value"], node.type.dtype == "int32"
            is_zero = value == 0 and math.copysign(1, value) > 0
            return Known(is_zero=is_zero, size=TrueSize(0, 0, int(value)) if is_int else None)
        case "iota":
            return Known(counts=frozenset([Span(1, node.type.size, _NO_SIZE)]))
        case "slice" if args[0].is_sizes and node.type.size == 1:
            return Known(size=TrueSize(node.attr["starts"][0]))
        case "add" | "sub" | "mul" if args[0].size and args[1].size:
            return Known(size=_combined(node.op, args[0].size, args[1].size))
        case "less" | "greater":
            place = int(node.op == "greater")
            counts, size = in_result(kernel, node, place, args[place].counts), args[1 - place].size
            if size and size.scale > 0:
                return Known(frozenset(_cut(span, size) for span in counts))
        case "and":
            return Known(zero(0) | zero(1))
        case "where" if args[2].is_zero:
            return Known(zero(0) | zero(1))
        case "where":
            return Known((zero(0) | zero(1)) & zero(2))
        case op if op in _VIEWS:
            counts = in_result(kernel, node, 0, args[0].counts)
            return Known(zero(0), args[0].is_zero, counts, args[0].size)
        case op if op in _KEEP_ZEROS:
            others = [zero(place) for place, arg in enumerate(args) if not arg.is_zero]
            return Known(frozenset.intersection(*others)) if others else Known(is_zero=True)
    return Known()


def _combined(op: str, a: TrueSize, b: TrueSize) -> TrueSize | None:
    if a.scale and b.scale:
        return None
    name = a.name if a.scale else b.name
    if op == "mul":
        return TrueSize(name, a.scale * b.offset + b.scale * a.offset, a.offset * b.offset)
    sign = 1 if op == "add" else -1
    return TrueSize(name, a.scale + sign * b.scale, a.offset + sign * b.offset)


def _cut(span: Span, size: TrueSize) -> Span:
    """In lowest terms, so that a count of seq * heads gives the Span of one of seq."""
    unit = math.gcd(span.extent, size.scale, size.offset)
    least = TrueSize(size.name, size.scale // unit, size.offset // unit)
    return Span(span.stride * unit, span.extent // unit, least)


def unneeded_inputs(kernel: Kernel, known: Sequence[Known], outputs: Sequence[Spans]) -> list[Spans]:
    """Where each input may hold anything, if the outputs may where they say."""
    found: dict[int, Spans] = {}

    def note(n: int, spans: Spans) -> None:
        found[n] = found.get(n, spans) & spans

    for n, spans in zip(kernel.outputs, outputs, strict=True):
        note(n, spans)
    for n in reversed(range(kernel.inputs, len(kernel.nodes))):
        node = kernel.nodes[n]
        for place, arg in enumerate(node.args):
            spans = found.get(n, NOWHERE)
            if (node.op, place) == ("where", 1):
                spans |= in_result(kernel, node, 0, known[node.args[0]].zero)
            # A processor may trap on a division by zero, though nothing reads the result.
            if node.kind not in _PASS_NEEDS or (node.op in ("quotient", "remainder") and place == 1):
                spans = NOWHERE
            note(arg, _carried(kernel, node, place, spans, forward=False))
    return [found.get(n, NOWHERE) for n in range(kernel.inputs)]


def in_result(kernel: Kernel, node: Node, place: int, spans: Spans) -> Spans:
    """Those of an operand's Spans that lie along axes which the node keeps."""
    return _carried(kernel, node, place, spans, forward=True)


def _carried(kernel: Kernel, node: Node, place: int, spans: Spans, forward: bool) -> Spans:
    if not spans:
        return NOWHERE
    types = [kernel.nodes[arg].type for arg in node.args]
    keeps_order = node.kind is Kind.POINTWISE or node.op in ("reshape", "broadcast_to")
    if keeps_order and types[place].size == node.type.size:
        return spans
    found: set[Span] = set()
    for axis, fate in enumerate(OPS[node.op].fates(node.type, types, node.attr)[place]):
        if fate.role is Role.KEPT and fate.to is not None:
            ends = (types[place], axis), (node.type, fate.to)
            source, (target, to) = ends if forward else reversed(ends)
            stride = math.prod(target.shape[to + 1 :])
            found.update(span._replace(stride=span.stride * stride) for span in along(spans, *source))
    return frozenset(found)


def along(spans: Iterable[Span], type: TensorType, axis: int) -> Iterator[Span]:
    """Those that lie within one axis, in terms of its index."""
    return (
        span
        for span in in_units(spans, math.prod(type.shape[axis:][1:]))
        if not type.shape[axis] % span.period
    )


def in_units(spans: Iterable[Span], unit: int) -> Iterator[Span]:
    """Those that never cut a run of `unit` positions, in terms of such runs."""
    return (span._replace(stride=span.stride // unit) for span in spans if span.stride % unit == 0)
