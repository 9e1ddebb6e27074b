"""Keeps a recurrence's states out of memory, where they are made from smaller values and only summed.

One sweep finds what each chunk of steps does to the state, a short recurrence over the chunks finds where
each starts, and later sweeps make the states again in registers, beside the sums that read them.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...ir.body import operand_slot, result_slot
from ...ir.copier import Copier
from ...ir.device import DeviceSpec
from ...ir.loops import body_of
from ...ir.ops import Kind
from ...ir.ops.base import with_size
from ...ir.ops.running import preceding
from ...ir.ops.sweeps import Cutting, Summary
from ...ir.program import Builder, IRModule, Program, Value, read
from ...ir.state import slots
from ...ir.support.reachable import reachable
from ..context import PassContext

CHUNK = 16
WIDEST = 256  # the threads of a block
LONGEST_LOOP = 1024
_MOVES = ("reshape", "transpose", "broadcast_to", "slice", "place")
_SUMMED = Summary.TIME, Summary.LOOPED, Summary.NEIGHBOURS


@dataclass(eq=False)
class _Region:
    """Recurrences that meet, all that follows from them, and the sums in which that ends.

    before  for each value that is a recurrence's states one step earlier, that recurrence
    """

    inside: set[Value]
    before: dict[Value, Value]
    sums: list[Value]
    cutting: Cutting


def chunk_recurrences(ir_module: IRModule, context: PassContext) -> IRModule:
    program = read(ir_module)
    if not any(value.op == "recurrence" for value in program.values):
        return ir_module
    region_of = {total: region for region in _regions(program, context.spec) for total in region.sums}
    if not region_of:
        return ir_module
    turns = _turns(program, region_of)
    calls: defaultdict[tuple[_Region, int], list[Value]] = defaultdict(list)
    for total, region in region_of.items():
        calls[region, turns[total]].append(total)
    values = sorted(program.values, key=lambda value: (turns[value], value not in region_of))
    b = Copier(Program(values, program.results))
    writer, made = _Writer(b, program), dict[Value, Value]()

    def rule(value: Value) -> Value | None:
        if value in region_of and value not in made:
            together = calls[region_of[value], turns[value]]
            made.update(zip(together, writer.sums(region_of[value], together), strict=True))
        return made.get(value)

    context.record.rules["recurrence-in-chunks"] += len(set(region_of.values()))
    return b.finish(b.run(rule))


def _turns(program: Program, sums: Mapping[Value, _Region]) -> dict[Value, int]:
    """Sums of one turn do not wait for one another. A gradient that the caller gives comes after all else."""
    turns: dict[Value, int] = {}
    for value in program.values:
        given = len(sums) * value.attrs.get("slot", "").startswith(slots.INCOMING)
        turns[value] = max((turns[arg] for arg in value.args), default=given) + (value in sums)
    return turns


def _regions(program: Program, spec: DeviceSpec) -> Iterator[_Region]:
    users, results = program.users(), set(program.results.values())
    met: list[set[Value]] = []
    for recurrence in (value for value in program.values if value.op == "recurrence"):
        own = reachable([recurrence], lambda x: users[x] if _follows(x) else ())
        own = own.union(*(other for other in met if not other.isdisjoint(own)))
        met = [*(other for other in met if other.isdisjoint(own)), own]
    for reached in met:
        ordered = [value for value in program.values if value in reached]
        sums = [value for value in ordered if value.op == "sum" and value.dtype == "float32"]
        inside, shape = reached.difference(sums), ordered[0].shape
        before = {x: source for x in inside if (source := _one_step_earlier(x)) in inside}
        if inside & results or not all(_stays_in_step(x, ordered[0], before, users) for x in inside):
            continue
        loaded = _loaded(inside, inside, math.prod(shape))
        starts = sum(x.op == "recurrence" for x in inside)
        if len(loaded) + starts + max(len(sums), 2) > spec.max_operands:
            continue
        cutting = _cutting(shape, ordered[0].attrs["axis"], sums, spec)
        if cutting and all(2 * x.type.size <= math.prod(shape) for x in loaded):
            yield _Region(inside, before, sums, cutting)


def _follows(value: Value) -> bool:
    return value.op in ("recurrence", "slice", "place") or _is_repeatable(value)


def _is_repeatable(value: Value) -> bool:
    """A comparison may be with a maximum that was taken elsewhere, and so need the very same bits."""
    floats = [x for x in value.args if x.dtype not in ("int32", "bool") and x.kind is not Kind.GENERATOR]
    return value.kind is Kind.POINTWISE and not (value.dtype == "bool" and len(floats) > 1)


def _stays_in_step(
    value: Value, first: Value, before: Mapping[Value, Value], users: Mapping[Value, list[Value]]
) -> bool:
    if value.op == "slice":
        return all(user in before for user in users[value])
    if value.op == "recurrence":
        return (value.shape, value.attrs["axis"]) == (first.shape, first.attrs["axis"])
    return value in before or (_is_repeatable(value) and value.shape == first.shape)


def _one_step_earlier(value: Value) -> Value | None:
    """The recurrence, if this is what `preceding` makes of one in its own direction."""
    if value.op != "place" or value.attrs["fill"] or (part := value.args[0]).op != "slice":
        return None
    if (source := part.args[0]).op != "recurrence" or source.shape != value.shape:
        return None
    axis, zeros = source.attrs["axis"], (0,) * len(source.shape)
    starts = (zeros, with_size(zeros, axis, 1))[:: -1 if source.attrs["reverse"] else 1]
    shifts = (part.attrs["starts"], value.attrs["starts"]) == starts
    whole = part.shape == with_size(source.shape, axis, source.shape[axis] - 1)
    return source if shifts and whole and {*part.attrs["steps"], *value.attrs["steps"]} == {1} else None


def _is_computed(value: Value, inside: set[Value], size: int) -> bool:
    free = value.op in _MOVES or _is_repeatable(value)
    return value in inside or value.kind is Kind.GENERATOR or (free and 2 * value.type.size > size)


def _loaded(roots: Iterable[Value], inside: set[Value], size: int) -> set[Value]:
    reached = reachable(roots, lambda x: x.args if _is_computed(x, inside, size) else ())
    return {x for x in reached if not _is_computed(x, inside, size)}


def _summary(total: Value, cutting: Cutting) -> int:
    return sum(flag for flag, axis in zip(_SUMMED, cutting.axes, strict=True) if axis in total.attrs["axes"])


def _cutting(shape: Sequence[int], time: int, sums: list[Value], spec: DeviceSpec) -> Cutting | None:
    """The one that stores the least, if that is less than the states would be."""
    # A block keeps a chunk of each of its threads in shared memory.
    chunk = CHUNK if not spec.has_blocks or spec.shared_bytes >= 8 * CHUNK * WIDEST else CHUNK // 2
    others = [axis for axis in reversed(range(len(shape))) if axis != time]

    def width(size: int) -> int:
        """The widest that leaves few threads idle."""
        widths = (WIDEST >> n for n in range(WIDEST.bit_length()))
        return next(n for n in widths if n == CHUNK or 4 * (-size % n) <= size)

    def stored(cutting: Cutting) -> int:
        return sum(math.prod(cutting.shape_of(_summary(total, cutting))) for total in sums)

    found = [
        Cutting(tuple(shape), (time, looped, neighbours), chunk, width(shape[neighbours]))
        for neighbours, looped in itertools.permutations(others, 2)
        if shape[looped] <= LONGEST_LOOP and 2 * shape[neighbours] >= CHUNK
    ]
    best = min(found, key=lambda each: (stored(each), shape[each.axes[1]]), default=None)
    return best if best and stored(best) < math.prod(shape) else None


class _Body(Builder):
    """`operands` are the values of the program that it loads."""

    def __init__(self) -> None:
        super().__init__()
        self.operands: list[Value] = []

    def load(self, value: Value) -> Value:
        if value not in self.operands:
            self.operands.append(value)
        return self.slot(operand_slot(self.operands.index(value)), value.type)


class _Writer:
    def __init__(self, b: Copier, program: Program) -> None:
        self.b, self._place = b, {value: n for n, value in enumerate(program.values)}
        self._starts: dict[Value, Value] = {}

    def sums(self, region: _Region, sums: list[Value]) -> list[Value]:
        body, cutting = _Body(), region.cutting
        terms = self._copied(body, region, [total.args[0] for total in sums])
        partial = self._sweep(body, cutting, terms, [_summary(total, cutting) for total in sums])
        return [self._finished(*pair, cutting) for pair in zip(partial, sums, strict=True)]

    def _finished(self, x: Value, total: Value, cutting: Cutting) -> Value:
        b, order = self.b, cutting.order
        left = tuple(n for n, axis in enumerate(order) if axis in total.attrs["axes"] and x.shape[n] > 1)
        x = b.emit("sum", x, axes=left) if left else x
        long = [axis for axis in order if total.shape[axis] > 1]
        if long == sorted(long):
            return b.reshape(x, total.shape)
        return b.emit("transpose", x, axes=tuple(map(order.index, range(len(order)))))

    def _sweep(
        self, body: _Body, cutting: Cutting, results: list[Value], summaries: list[int]
    ) -> list[Value]:
        module = body.finish({result_slot(n): x for n, x in enumerate(results)})
        attrs = {"body": body_of(module), "summaries": tuple(map(int, summaries)), **cutting.attrs}
        return self.b.emit_all("sweep", *body.operands, **attrs)

    def _copied(self, body: _Body, region: _Region, roots: Sequence[Value]) -> list[Value]:
        size, copies = math.prod(region.cutting.shape), dict[Value, Value]()

        def operands(x: Value) -> Sequence[Value]:
            return region.before.get(x, x).args if _is_computed(x, region.inside, size) else ()

        for x in sorted(reachable(roots, operands), key=self._place.__getitem__):
            args = [copies[arg] for arg in operands(x)]
            if not _is_computed(x, region.inside, size):
                copies[x] = body.load(self.b.copies[x])
            elif x in region.inside and (source := region.before.get(x, x)).op == "recurrence":
                starts = body.load(self._starts_of(source, region))
                copies[x] = _resumed(body, region.cutting, source, *args, starts, exclusive=x is not source)
            else:
                copies[x] = body.emit(x.op, *args, **x.attrs)
        return [copies[x] for x in roots]

    def _starts_of(self, recurrence: Value, region: _Region) -> Value:
        if recurrence not in self._starts:
            self._starts[recurrence] = self._new_starts(recurrence, region)
        return self._starts[recurrence]

    def _new_starts(self, recurrence: Value, region: _Region) -> Value:
        b, body, cutting, reverse = self.b, _Body(), region.cutting, recurrence.attrs["reverse"]
        shape = cutting.shape_of(Summary.LAST)
        if shape[-3] == 1:
            return b.full(0.0, shape)
        factors, terms = self._copied(body, region, recurrence.args)
        whole = [
            _resumed(
                body, cutting, recurrence, factors, body.full(0.0, cutting.shape), body.full(1.0, shape)
            ),
            _resumed(body, cutting, recurrence, factors, terms, body.full(0.0, shape)),
        ]
        steps = self._sweep(body, cutting, whole, [Summary.FIRST if reverse else Summary.LAST] * 2)
        ends = b.emit("recurrence", *steps, axis=len(shape) - 3, reverse=reverse)
        return preceding(b, ends, len(shape) - 3, 0.0, reverse)


def _resumed(
    body: _Body, cutting: Cutting, recurrence: Value, *args: Value, exclusive: bool = False
) -> Value:
    reverse = int(recurrence.attrs["reverse"])
    return body.emit("resume", *args, reverse=reverse, exclusive=int(exclusive), **cutting.attrs)
