"""How much of a kernel's work lies within the true sizes, by its Skips."""

from collections.abc import Callable, Sequence

from tvm import tirx

from ...ir.kernel import Span
from ...ir.types import ceil_div
from .contraction import Contraction
from .evaluator import Evaluator
from .index import Guard, Index, Integer, at_least, below
from .writer import Expr, integer


def true_count(e: Evaluator, spans: Sequence[Span], total: int, start: Index, count: Integer) -> Index:
    """Of `count` neighbours among `total`, from `start` on, how many come before a tail to skip."""
    w, count = e.writer, Index.of(count)
    found = w.index(count)
    for span in spans:
        offset = start if span.period == total else start % span.period
        fewer = tirx.Min(found, tirx.Max(_true_part(e, span) - w.index(offset), integer(0)))
        in_one_period = below(offset + count, span.period + 1)
        found = fewer if span.period == total else tirx.Select(w.holds(in_one_period), fewer, found)
        found = w.let(found)
    return Index.variable(found, count.hi + 1)


def _true_part(e: Evaluator, span: Span) -> Expr:
    """Of each period."""
    name, scale, offset = span.size
    held = tirx.Min(e.value(0, Index.of(name)), integer(ceil_div(span.extent - offset, scale)))
    return tirx.Max(tirx.Min(held * scale + offset, integer(span.extent)), integer(0)) * span.stride


def branches(e: Evaluator, total: int, start: Index, count: int) -> tuple[Guard, Guard]:
    """Whether any of those rows must be computed, and whether none."""
    found = true_count(e, e.kernel.skips.rows, total, start, count)
    return at_least(found, 1), below(found, 1)


def trips_of(
    e: Evaluator, view: Contraction, batch: Index, first_row: Index, rows: int, depth: int
) -> tuple[Index, Callable[[Index], Index]]:
    """`view.trips` for a tile of `rows` rows, without those that can be skipped. It enters the batch."""
    w, skips = e.writer, view.kernel.skips
    view.enter(e, batch)
    count, start = view.trips(w, batch, depth)
    fitting = [s for s in skips.terms if s.period > depth and (s.period % depth == 0 or s.period == view.k)]
    if fitting:
        span = min(fitting, key=lambda span: span.period)
        each = w.let(tirx.Max(tirx.Div(_true_part(e, span) + (depth - 1), integer(depth)), integer(1)))
        periods, whole = view.k // span.period, ceil_div(span.period, depth)
        count = Index.variable(w.let(each * periods), periods * whole + 1)

        def start_in_periods(trip: Index) -> Index:
            passed = tirx.Div(w.index(trip), each) * (whole - each)
            return Index.variable(w.let(w.index(trip) + passed), periods * whole + 1) * depth

        start = start_in_periods if periods > 1 else start
    if skips.rows:
        needed, _ = branches(e, view.batch * view.m, batch * view.m + first_row, rows)
        count = Index.variable(w.let(tirx.Select(w.holds(needed), w.index(count), integer(0))), count.hi + 1)
    return count, start
