"""Leaves in each loop only what must wait for the trip before. Other products run once, for all trips.

What needs no carry comes before the loop. What no carry needs comes after it, and so does a carry that only
adds such things up, as a weight's gradient does.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator

from ...ir.copier import Copier
from ...ir.dtypes import is_half
from ...ir.loops import OpenedLoop, body_of, for_each_loop
from ...ir.ops import ANCHORS, Kind
from ...ir.ops.base import RESULT
from ...ir.program import IRModule, Program, Value, read
from ...ir.short_products import has_short_products
from ...ir.support.reachable import reachable
from ..context import PassContext
from .batching import batched, can_batch, summed_product
from .rotate import rotated

# A larger stack is not worth its memory: each trip's part of it is work enough for a kernel.
MAX_STACK_BYTES = 2**30

_Change = Callable[[OpenedLoop, Collection[int]], list[Value | None]]


def hoist_loops(ir_module: IRModule, context: PassContext) -> IRModule:
    limit = min(MAX_STACK_BYTES, context.spec.max_buffer_bytes)
    hoisted = _in_each_loop(_pruned(ir_module), lambda loop, used: _Hoisting(loop, used, limit).results())
    if has_short_products(context.spec):
        hoisted = _in_each_loop(_pruned(hoisted), rotated)
    return _pruned(hoisted)


def _pruned(ir_module: IRModule) -> IRModule:
    """Without the results that nothing reads. An earlier loop's may have served only those."""

    def width(program: Program) -> int:
        bodies = {x.call: x.attrs["body"] for x in program.values if x.op == "scan"}
        return sum(len(body.types) + width(read(body.module)) for body in bodies.values())

    before, now = None, width(read(ir_module))
    while now != before:
        ir_module = _in_each_loop(ir_module, OpenedLoop.closed_again)
        before, now = now, width(read(ir_module))
    return ir_module


def _in_each_loop(ir_module: IRModule, change: _Change) -> IRModule:
    """The inner loops first."""
    program = read(ir_module)
    used: defaultdict[Hashable, set[int]] = defaultdict(set)
    for value in program.values:
        if value.op == "scan":
            used[value.call].add(value.attrs.get(RESULT, 0))
    if not used:
        return ir_module
    b = Copier(program)

    def changed(value: Value) -> list[Value | None]:
        body = body_of(_in_each_loop(value.attrs["body"].module, change))
        return change(OpenedLoop(b, b.operands(value), value.attrs | {"body": body}), used[value.call])

    return b.finish(b.run(for_each_loop(changed)))


def _is_view(value: Value) -> bool:
    """Its operand is no larger, and kernels read through it."""
    widens = value.op == "cast" and is_half(value.args[0].dtype)
    return widens or value.op in ("reshape", "transpose", "broadcast_to")


class _Hoisting:
    """early  the values that can be computed before the loop
    late   those that are computed after it, if their stacks are needed
    sums   for each carry that is taken out, what each trip adds to it
    """

    def __init__(self, loop: OpenedLoop, used: Collection[int], limit: int) -> None:
        self.loop, self.b, self.used = loop, loop.b, sorted(used)
        self.finals = [loop.made[n] for n in self.used if n < len(loop.starts)]
        self.stacked = [loop.made[n] for n in self.used if n >= len(loop.starts)]
        self.inside = dict.fromkeys(loop.needed([*self.finals, *self.stacked]))
        self.uses = Counter([*self.stacked, *(arg for x in self.inside for arg in x.args)])
        self.uses.update(y for x, y in loop.nexts.items() if x in self.inside)
        self.fitting = {x for x in self.inside if loop.trips * x.type.nbytes <= limit}
        movable = {x for x in self.fitting if x.args and can_batch(x, self.inside)}
        self.early = set(loop.rows)
        for x in filter(movable.__contains__, self.inside):
            if self.early.issuperset(self._varying(x)):
                self.early.add(x)
        self.sums = {x: term for x in self.finals if (term := self._term(x))}
        kept = [x for x in loop.starts if x in self.inside and x not in self.sums]
        self.late = self._late(movable.difference(loop.needed(kept)))
        self.stacks = dict(loop.rows)

    def _varying(self, value: Value) -> list[Value]:
        return [arg for arg in value.args if arg in self.inside]

    def _term(self, carry: Value) -> Value | None:
        total = self.loop.nexts[carry]
        if total.op != "add" or carry not in total.args or self.uses[carry] + self.uses[total] != 2:
            return None
        term = total.args[total.args[0] is carry]
        return term if term.type == carry.type and all(map(self._sums_at_once, self._parts(term))) else None

    def _parts(self, term: Value) -> Iterator[Value]:
        if self._passes_sums(term):
            for arg in term.args:
                yield from self._parts(arg)
        else:
            yield term

    def _passes_sums(self, x: Value) -> bool:
        adds = x.op == "add" and x.args[0].type == x.args[1].type
        return x in self.inside and (adds or x.op in ("reshape", "transpose"))

    def _sums_at_once(self, x: Value) -> bool:
        """Whether one kernel can sum it over the trips, from the stacks of its operands."""
        if x.op == "scatter_add":
            from_zero = x.args[0].op == "full" and not x.args[0].attrs["value"]
            return from_zero and x.attrs["axis"] == 0 and self.fitting.issuperset(x.args[1:])
        is_product = x.op == "matmul" and len(x.shape) == 2
        return (is_product or x.op == "sum") and x.dtype == "float32" and self.fitting.issuperset(x.args)

    def _late(self, free: set[Value]) -> set[Value]:
        """Pointwise work alone stays, since it costs less where its operands are made."""
        following: set[Value] = set()
        for x in filter(free.__contains__, self.inside):
            if x.kind in ANCHORS or not following.isdisjoint(x.args):
                following.add(x)
        return following | {x for x in self.inside if _is_view(x) and x in self.fitting}

    def _before(self) -> set[Value]:
        """The early products and reductions, with what can be their epilogues. A half is not widened."""
        found: set[Value] = set()
        for x in filter(self.early.__contains__, self.inside):
            keeps_order = (x.kind is Kind.POINTWISE and not _is_view(x)) or x.op == "reshape"
            alone = (y in found and self.uses[y] == 1 and y.type.size == x.type.size for y in x.args)
            if x.kind in ANCHORS or (keeps_order and any(alone)):
                found.add(x)
        return {x for x in found if not _is_view(x)}

    def results(self) -> list[Value | None]:
        loop, b, origin, carries = self.loop, self.b, self.b.origin, len(self.loop.starts)
        parts = [part for term in self.sums.values() for part in self._parts(term)]
        roots = [*self.stacked, *(arg for part in parts for arg in self._varying(part))]
        outside = reachable(roots, lambda x: self._varying(x) if x in self.late or x in self.early else ())
        self._stack_all(self.early)
        # A carry's stack is that of its next values, shifted.
        sources = {
            x: loop.nexts.get(x, x)
            for x in self.inside
            if x in outside and x not in self.late and x not in self.early
        }

        # The trip before rounds a carry in the kernel that makes it, which saves a launch.
        casts = (x for x in self.inside if x.op == "cast" and is_half(x.dtype))
        halves = [x for x in casts if x.args[0] in loop.starts and x not in sources]
        same, before = dict[Value, Value](), self._before()
        for x in self.inside:
            if x in before:
                same[x] = loop.row(self.stacks[x])
            elif x in halves:
                same[x] = loop.carry(b.cast(loop.starts[x.args[0]], x.dtype))
            elif x.args:
                same[x] = b.copy(x, {arg: same.get(arg, arg) for arg in x.args})
        loop.nexts = {x: same.get(y, y) for x, y in loop.nexts.items()}
        loop.nexts |= {same[x]: b.cast(loop.nexts[x.args[0]], x.dtype) for x in halves}
        b.origin = origin
        finals, stacks = loop.close(
            (x for x in self.finals if x not in self.sums), (same.get(y, y) for y in sources.values())
        )

        for x, y in sources.items():
            stack = stacks[same.get(y, y)]
            self.stacks[x] = loop.before_each_trip(x, stack) if x in loop.starts else stack
        self._stack_all(outside)
        finals |= {x: loop.starts[x] + self._total(term) for x, term in self.sums.items()}
        every = {x: self.stacks.get(x) or b.broadcast_to(x, (loop.trips, *x.shape)) for x in self.stacked}
        return [(finals if n < carries else every).get(x) for n, x in enumerate(loop.made)]

    def _stack_all(self, values: Collection[Value]) -> None:
        for x in self.inside:
            if x in values and x not in self.stacks:
                self.b.origin = x.origin
                self.stacks[x] = batched(self.b, x, self.stacks, self.loop.trips)

    def _total(self, x: Value) -> Value:
        b = self.b
        if self._passes_sums(x):
            return b.copy(x, {arg: self._total(arg) for arg in x.args})
        b.origin, args = x.origin, [self.stacks.get(arg, arg) for arg in x.args]
        if x.op == "matmul":
            return summed_product(b, x, *args)
        if x.op == "scatter_add":
            return b.emit(x.op, *args, **x.attrs)
        return b.reshape(b.emit("sum", *args, axes=(0, *(axis + 1 for axis in x.attrs["axes"]))), x.shape)
