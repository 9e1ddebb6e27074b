"""Integer arithmetic as other frameworks have it, and which of it must be watched on the device.

Their integers have 64 bits, and Graph's 32. Lowering gives the others to the nodes that `watch` marks.
"""

from collections.abc import Sequence

from ....ir.ops import OPS, Kind
from ....ir.types import Origin
from ...arguments import INT_MIN
from ...graph import Graph, Source
from ...recorder import known_values, operator
from ...tensor import Tensor
from .refusals import refuse_unless
from .widths import TOO_LONG, may_be_long

# Operators whose result always fits, whatever their inner steps seem to risk.
_ALWAYS_FIT = ("whole_quotient", "whole_remainder", "truncated", "grid_sample", "adaptive_max_pool")
_GROW = ("add", "sub", "mul", "neg", "abs", "sum", "cumsum", "running", "shift_left")


def watch(g: Graph, nodes: Sequence[Tensor], label: str, origin: Origin | None, wraps: bool = False) -> None:
    """`nodes` were made of one operator. `wraps` says that it has at most 32 bits in the model too."""

    for x in nodes:
        if x._operator == "nonzero_divisor":
            g._must_fit[x] = Source(f"{label} divides an integer by zero", origin)
        elif x._operator in _ALWAYS_FIT:
            continue
        elif x._op == "cast" and x.dtype == "int32" and x._args[0].dtype == "float32":
            reach = "32 bits" if wraps else "64 bits, or in the 32 of what reads it"
            problem = f"{label} casts a float that is NaN or does not fit in {reach}"
            g._must_fit[x] = Source(problem, origin, 32 if wraps else 64)
        elif x._op in _GROW and x.dtype == "int32":
            g._must_fit[x] = Source(f"a result of {label} {TOO_LONG}", origin, 32 if wraps else 64)
        elif _has_no_long_form(x) and any(may_be_long(g, arg) for arg in x._args):
            g._must_fit[x] = Source(f"{label} takes only integers that fit in 32 bits", origin)


def _has_no_long_form(x: Tensor) -> bool:
    return x._op in OPS and OPS[x._op].kind is Kind.OTHER and x._op not in _GROW


def bitwise(g: Graph, name: str, a: Tensor, b: Tensor) -> Tensor:
    """`name` is "and", "or" or "xor", of bools or integers, or "left" or "right" for a shift."""
    if a.dtype == "bool":
        return a & b if name == "and" else a | b if name == "or" else ~g.equal(a, b)
    return g._emit(f"shift_{name}" if name in ("left", "right") else f"bit_{name}", a, b)


def inverted(g: Graph, x: Tensor) -> Tensor:
    return ~x if x.dtype == "bool" else bitwise(g, "xor", x, g.scalar(-1, "int32"))


@operator
def _nonzero_divisor(g: Graph, b: Tensor) -> Tensor:
    """An alias, which `watch` has checked."""
    return b


def _checked(g: Graph, b: Tensor) -> Tensor:
    known = known_values(b)
    return b if known is not None and known.all() else _nonzero_divisor(g, b)


def _sizes(g: Graph, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A dividend and a divisor that are not negative, and how many divisors have been taken out already.

    The lowest integer has no absolute value. A divisor of zero counts as one, since the CPU would trap on it.
    """
    divisor = g.maximum(g.abs(g.where(g.equal(b, INT_MIN), 1, b)), 1)
    taken = g.cast(g.equal(a, INT_MIN), "int32")
    return g.abs(a + taken * divisor), divisor, taken


def _stops_short(g: Graph, rest: Tensor, b: Tensor) -> Tensor:
    """Whether a division towards zero that leaves `rest` ends above the floor."""
    return ~g.equal(rest, 0) & ~g.equal(rest < 0, b < 0)


@operator
def _whole_remainder(g: Graph, a: Tensor, b: Tensor, floor: bool) -> Tensor:
    dividend, divisor, taken = _sizes(g, a, b)
    size = g._emit("remainder", dividend, divisor)
    rest = g.where(g.equal(b, INT_MIN), a * (1 - taken), g.where(a < 0, -size, size))
    return g.where(_stops_short(g, rest, b), rest + b, rest) if floor else rest


@operator
def _whole_quotient(g: Graph, a: Tensor, b: Tensor, floor: bool) -> Tensor:
    dividend, divisor, taken = _sizes(g, a, b)
    size = g.where(g.equal(b, INT_MIN), 0, g._emit("quotient", dividend, divisor))
    whole = g.where(g.equal(a < 0, b < 0), size + taken, -size - taken)
    return whole - g.cast(_stops_short(g, _whole_remainder(g, a, b, False), b), "int32") if floor else whole


def _divided(g: Graph, a: Tensor, b: Tensor, rest: bool, floor: bool) -> Tensor:
    b = _checked(g, b)
    in_32_bits = (_whole_remainder if rest else _whole_quotient)(g, a, b, floor)
    return g._emit("divided", in_32_bits, a, b, rest=rest, floor=floor)


def _refuse_floats(a: Tensor) -> None:
    refuse_unless(a.dtype == "int32", "a whole quotient or a remainder of floats is not supported")


def quotient(g: Graph, a: Tensor, b: Tensor, floor: bool = False) -> Tensor:
    """Towards zero, or with `floor` downwards."""
    _refuse_floats(a)
    whole, divisors = _divided(g, a, b, False, floor), known_values(b)
    if divisors is not None and (divisors != -1).all():
        return whole
    # The one quotient that can overflow is a negation, which is watched.
    return g.where(g.equal(b, -1), -a, whole)


def remainder(g: Graph, a: Tensor, b: Tensor, floor: bool = False) -> Tensor:
    """With the dividend's sign, or with `floor` the divisor's."""
    _refuse_floats(a)
    return _divided(g, a, b, True, floor)
