"""Norms as people write them, in the form that Graph's own have."""

from ...ir.program import Value
from .search import Search, either_way, number, unreshaped


def _total_of(mean: Value) -> Value | None:
    """The sum, if `mean` is one over the number of its terms."""
    mean = unreshaped(mean)
    total = unreshaped(mean.args[0]) if mean.op == "div" else mean
    counts = total.op == "sum" and mean is not total and mean.type.size == total.type.size
    return total if counts and number(mean.args[1]) == total.args[0].type.size // total.type.size else None


def _in_one_sweep(s: Search, variance: Value) -> Value | None:
    """The same variance, whose gradient needs no sum that waits for another."""
    total = _total_of(variance)
    if total is None or (squares := total.args[0]).op != "mul" or squares.args[0] is not squares.args[1]:
        return None
    if (centred := squares.args[0]).op != "sub":
        return None
    x, mean = centred.args
    first = _total_of(mean)
    if first is None or first.args[0] is not x or not first.shape == mean.shape == total.shape:
        return None
    b, count = s.b, x.type.size // total.type.size
    fixed = b.emit("stop_gradient", mean)
    apart, drift = b.emit("sub", x, fixed), b.emit("sub", mean, fixed)
    spread = b.emit("sum", apart * apart, **total.attrs) / count
    return b.reshape(b.emit("surrogate", spread, spread - drift * drift), variance.shape)


def _radicand(s: Search, x: Value) -> Value | None:
    for variance, floor in [(x, None), *either_way(x, "add")]:
        if new := _in_one_sweep(s, variance):
            return s.b.emit("add", new, floor) if floor else new
    return None


def deviation(s: Search, root: Value) -> Value | None:
    """The root of a variance."""
    if (new := _radicand(s, root.args[0])) is None:
        return None
    s.fired["variance"] += 1
    return s.b.emit(root.op, new)


def division_by_root(s: Search, quotient: Value) -> Value | None:
    """Many elements over the root of one mean and a positive number."""
    x, root = quotient.args
    if root.op != "sqrt" or (root.type.size == quotient.type.size and number(x) != 1):
        return None
    radicand = root.args[0]
    if not any(_total_of(mean) and (number(floor) or 0) > 0 for mean, floor in either_way(radicand, "add")):
        return None
    s.fired["division-by-root"] += 1
    return s.b.emit("mul", x, s.b.emit("rsqrt", _radicand(s, radicand) or radicand))
