"""Searching and merging rows that are in order, as one thread of any back end does it."""

from collections.abc import Callable

from ...ir.kernel import Kernel
from ...ir.ops.base import RESULT
from .evaluator import Evaluator
from .index import Guard, Index, within
from .writer import Expr, integer


def hold_sorted(e: Evaluator, key: Expr, payload: Callable[[], Expr]) -> None:
    """Gives the evaluator whichever results of a sort its kernel makes."""
    kernel = e.kernel
    e.hold({n: payload() if kernel.nodes[n].attr.get(RESULT) else key for n in kernel.anchors})


def _count_leading(e: Evaluator, length: int, passes: Callable[[Index], Expr]) -> Expr:
    """How many of range(length) pass a test that all those before them pass too. It has no loop."""
    m, found = e.math, integer(0)
    for bit in reversed(range(length.bit_length())):
        more = m.let(m.minimum(m.let(found + integer(1 << bit)), integer(length)))
        probe = Index.variable(m.let(more - integer(1)), length)
        found = m.let(m.select(passes(probe), more, found))
    return found


def search(kernel: Kernel, e: Evaluator, position: Index, guard: Guard) -> None:
    """Holds one element of a search."""
    node, m = kernel.nodes[kernel.anchors[0]], e.math
    rows, keys = node.args
    *batch, length = kernel.nodes[rows].type.shape
    first = position // node.type.shape[-1] * length if batch else Index()
    key = e.value(keys, position, guard)

    def comes_before(probe: Index) -> Expr:
        entry = e.value(rows, first + probe, guard)
        return m.negate(m.less(key, entry)) if node.attr["right"] else m.less(entry, key)

    e.hold({kernel.anchors[0]: _count_leading(e, length, comes_before)})


def merge(kernel: Kernel, e: Evaluator, row: Index, start: Index, count: int) -> None:
    """Makes up to `count` elements of one row of a merge, from `start` on.

    A search finds how many of the earlier ones came from the first run, which wins ties.
    """
    node, w, m = kernel.nodes[kernel.anchors[0]], e.writer, e.math
    keys, payload = node.args
    length, made = kernel.nodes[keys].type.shape[-1], node.type.shape[-1]

    def read(run: int, place: Index) -> tuple[Expr, Expr]:
        place, inside = within(place, length)
        return e.value(keys, (row * 2 + run) * length + place, inside), w.holds(inside)

    def is_earlier(probe: Index) -> Expr:
        rival = start - 1 - probe
        (own, _), (other, exists) = read(0, probe), read(1, rival)
        beyond = m.less(integer(length - 1), w.index(rival))
        return m.either(beyond, m.both(exists, m.negate(m.less(other, own))))

    taken = w.array(1, "int32")
    taken[0] = _count_leading(e, length, is_earlier)
    with w.loop(count) as step:
        place, wanted = within(start + step, made)
        with w.when(wanted):
            left = Index.variable(w.let(taken[0]), length + 1)
            right = Index.variable(w.let(w.index(place - left)), length + 1)
            (first, has_first), (second, has_second) = read(0, left), read(1, right)
            from_first = w.let(m.both(has_first, m.negate(m.both(has_second, m.less(second, first)))))
            taken[0] = w.index(left) + m.cast(from_first, "int32")
            source = w.let(m.select(from_first, w.index(left), w.index(right + length)))
            at = row * (2 * length) + Index.variable(source, 2 * length)
            hold_sorted(e, m.select(from_first, first, second), lambda: e.value(payload, at))
            e.queue(range(len(kernel.outputs)), row * made + place)
            e.flush()
