"""Integer arithmetic as other frameworks have it, and which of it must be watched on the device.

Their integers have 64 bits, and Graph's 32.
"""

from collections.abc import Sequence

from ....ir.types import Origin
from ...arguments import INT_MIN
from ...graph import Graph, Source
from ...recorder import known_values, operator
from ...tensor import Tensor
from .refusals import refuse_unless

# Operators whose result always fits, whatever their inner steps seem to risk.
_ALWAYS_FIT = ("whole_quotient", "whole_remainder", "truncated")


def watch(g: Graph, nodes: Sequence[Tensor], label: str, origin: Origin | None, wraps: bool = False) -> None:
    """`nodes` were made of one operator. `wraps` says that it has only 32 bits in the model too."""

    def grows(node: Tensor) -> bool:
        if node._op == "cast":
            return node._args[0].dtype == "float32"
        return node._op in ("add", "sub", "mul", "neg", "abs", "sum", "cumsum") and not wraps

    for x in nodes:
        if x._operator == "nonzero_divisor":
            g._must_fit[x] = Source(f"{label} divides an integer by zero", origin)
        elif x.dtype == "int32" and grows(x) and x._operator not in _ALWAYS_FIT:
            problem = f"a result of {label} does not fit in the 32 bits that integers are computed in"
            g._must_fit[x] = Source(problem, origin)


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


def _refuse_floats(a: Tensor) -> None:
    refuse_unless(a.dtype == "int32", "a whole quotient or a remainder of floats is not supported")


def quotient(g: Graph, a: Tensor, b: Tensor, floor: bool = False) -> Tensor:
    """Towards zero, or with `floor` downwards."""
    _refuse_floats(a)
    whole, divisors = _whole_quotient(g, a, _checked(g, b), floor), known_values(b)
    if divisors is not None and (divisors != -1).all():
        return whole
    # The one quotient that can overflow is a negation, which is watched.
    return g.where(g.equal(b, -1), -a, whole)


def remainder(g: Graph, a: Tensor, b: Tensor, floor: bool = False) -> Tensor:
    """With the dividend's sign, or with `floor` the divisor's."""
    _refuse_floats(a)
    return _whole_remainder(g, a, _checked(g, b), floor)
