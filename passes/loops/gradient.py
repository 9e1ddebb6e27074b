"""A loop's gradient is a loop in the other direction, whose carries are the gradients of the first one's.

Each of its trips computes the body again from the carries that the first loop stacked. That depends on no
gradient, so `hoist_loops` makes a few large kernels of it.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from ...ir.dtypes import is_float
from ...ir.loops import Loop, OpenedLoop
from ...ir.program import Builder, Value
from ...ir.support.reachable import reachable

# From the gradients of some values, and targets, to the gradient of each value between them.
Sweep = Callable[[Mapping[Value, Value], set[Value]], dict[Value, Value]]


def loop_gradient(
    b: Builder,
    sweep: Sweep,
    active: Container[Value],
    given: Sequence[Value | None],
    results: Sequence[Value],
) -> list[Value | None]:
    """For each operand of the call that has these `results`. Only those that are `active` need one."""
    operands, attrs, origin = results[0].args, results[0].attrs, b.origin
    carries, shared = attrs["carries"], attrs["carries"] + attrs["sequences"]
    # The markers keep the sweep from going on to what these are made of.
    watched = [b.emit("watch", x, number=-len(b.values)) if x in active else x for x in operands[shared:]]
    forward = OpenedLoop(b, [*operands[:shared], *watched], attrs)
    stacks = dict(zip(forward.made[carries:], results[carries:], strict=True))
    arriving = [(x, g) for x, g in zip(forward.made, given, strict=True) if g]
    reached = _reached(forward, (x for x, _ in arriving))

    backward = Loop(b, forward.trips, not forward.reverse)
    same = {x: backward.row(forward.before_each_trip(x, stacks[y])) for x, y in forward.nexts.items()}
    same |= {x: backward.row(sequence) for x, sequence in forward.rows.items()}
    for value in forward.varying():
        if value not in same:
            same[value] = b.copy(value, {arg: same.get(arg, arg) for arg in value.args})
    b.origin = origin

    passed = {
        x: backward.carry(g or b.full(0.0, x.shape))
        for x, g in zip(forward.starts, given, strict=False)
        if x in reached
    }
    seeds: dict[Value, Value] = {}
    rows = [(y, backward.row(g)) for y, g in zip(forward.made[carries:], given[carries:], strict=True) if g]
    for y, g in [*((forward.nexts[x], g) for x, g in passed.items()), *rows]:
        y = same.get(y, y)
        seeds[y] = seeds[y] + g if y in seeds else g
    wanted = {n: same.get(x, x) for n, x in enumerate(forward.given) if x in passed or operands[n] in active}
    found = sweep(seeds, set(wanted.values()))
    b.origin = origin

    for x, g in passed.items():
        backward.nexts[g] = found.get(same[x]) or b.full(0.0, x.shape)
    finals = {n: passed[x] for n, x in enumerate(forward.starts) if x in passed}
    parts = {n: found[x] for n, x in wanted.items() if n >= carries and x in found}
    for n in (n for n in parts if n >= shared):
        total = finals[n] = backward.carry(b.full(0.0, parts[n].shape))
        backward.nexts[total] = total + parts[n]
    stacked = {n: part for n, part in parts.items() if n < shared}
    last, every = backward.close(finals.values(), stacked.values(), differentiable=True)
    gradients = {n: last[x] for n, x in finals.items()} | {n: every[x] for n, x in stacked.items()}
    return [gradients.get(n) for n in range(len(operands))]


def _reached(loop: Loop, roots: Iterable[Value]) -> set[Value]:
    """All that a gradient of the roots flows to, on any trip."""
    varying = loop.varying()

    def follow(x: Value) -> Iterable[Value]:
        if x in loop.nexts:
            return [loop.nexts[x]]
        return (y for y in x.args if is_float(y.dtype)) if x in varying and x.op != "stop_gradient" else ()

    return reachable(roots, follow)
