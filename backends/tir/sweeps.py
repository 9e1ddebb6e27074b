"""One chunk of a sweep's body in registers, for one place along its other axes."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tvm import tirx

from ...ir.body import Body, operand_slot
from ...ir.kernel import Kernel
from ...ir.ops.base import RESULT
from ...ir.ops.sweeps import Cutting, Summary
from ...ir.program import kernel_of, read
from ...ir.types import ceil_div
from .evaluator import Evaluator, Operands
from .index import ALWAYS, Guard, Index, flatten, unflatten, within
from .probes import Load
from .writer import Expr, integer


class Column(NamedTuple):
    """`other` counts through all the axes that the sweep does not name."""

    other: Index
    chunk: Index
    neighbour: Index
    guard: Guard


@functools.lru_cache(maxsize=64)
def _as_kernel(body: Body, operands: int) -> tuple[Kernel, tuple[int, ...]]:
    """With the number of the operand that each input is."""
    program = read(body.module)
    used = tuple(n for n in range(operands) if operand_slot(n) in program.slots)
    computed = [value for value in program.values if value.op != "slot"]
    inputs = [program.slots[operand_slot(n)] for n in used]
    return kernel_of(inputs, computed, list(program.results.values())), used


class Sweep:
    """`summaries` has those that this kernel makes, by anchor."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, node = kernel, kernel.nodes[kernel.anchors[0]]
        self.body, used = _as_kernel(node.attr["body"], len(node.args))
        self.operands = [node.args[n] for n in used]
        self.cutting = cutting = Cutting.of(node.attr["body"].types[0].shape, node.attr)
        self.length, self.looped, self.neighbours = (cutting.shape[axis] for axis in cutting.axes)
        self.others = [cutting.shape[axis] for axis in cutting.order[:-3]]
        self.grid = (
            math.prod(self.others),
            ceil_div(self.length, cutting.chunk),
            ceil_div(self.neighbours, cutting.width),
        )
        numbers = {n: kernel.nodes[n].attr.get(RESULT, 0) for n in kernel.anchors}
        self.summaries = {n: Summary(node.attr["summaries"][number]) for n, number in numbers.items()}
        self.results = {n: self.body.outputs[number] for n, number in numbers.items()}

    def rows(self, anchor: int) -> int:
        """Of its summary, for one chunk."""
        return self.cutting.chunk // self.cutting.runs(self.summaries[anchor])[0]

    def finish(
        self, e: Evaluator, anchor: int, value: Expr, at: Column, row: Index | int, looped: Index | int
    ) -> None:
        """Queues the outputs that follow from one element of a summary. `at` has its place among the last."""
        kernel, shape = self.kernel, self.kernel.nodes[anchor].type.shape
        step, guard = within(at.chunk * self.rows(anchor) + row, shape[-3], at.guard)
        position = flatten((at.other, step, looped, at.neighbour), (self.grid[0], *shape[-3:]))
        sources = (kernel.sources[n] or {kernel.anchors[0]} for n in kernel.outputs)
        e.hold({anchor: value})
        e.queue([n for n, own in enumerate(sources) if anchor in own], position, guard)

    def prefetch(self, e: Evaluator, at: Column) -> None:
        """Evaluates now the operands that are the same all along the looped axis."""
        ends: list[list[Load]] = [[], []]
        with e.writer.scope(lambda _: tirx.Evaluate(integer(0))):
            for loads, looped in zip(ends, (0, self.looped - 1), strict=True):
                self._terms(e, at, Index.of(looped), functools.partial(self._noted, e, loads))
        for operand, position, guard in filter(set(ends[1]).__contains__, ends[0]):
            e.value(self.operands[operand], position, guard)

    def _noted(self, e: Evaluator, loads: list[Load], load: Load) -> Expr:
        loads.append(load)
        return e.math.literal(0, self.body.nodes[load.operand].type.dtype)

    def terms(self, e: Evaluator, at: Column, looped: Index) -> dict[int, list[Expr]]:
        """For each anchor, its `rows`. They are zero beyond the last neighbour, if summed over those."""
        return self._terms(e, at, looped, lambda load: e.masked(self.operands[load.operand], *load[1:]))

    def _terms(
        self, e: Evaluator, at: Column, looped: Index, load: Callable[[Load], Expr]
    ) -> dict[int, list[Expr]]:
        class Outer(Operands):
            def load(self, operand: int, position: Index, guard: Guard) -> Expr:
                return load(Load(operand, position, guard))

        chunk = _Chunk(self, Evaluator(self.body, Outer(e.writer, e.math, e.operands.array)), at, looped)
        return {anchor: chunk.summarised(self.results[anchor], how) for anchor, how in self.summaries.items()}


class _Chunk:
    def __init__(self, sweep: Sweep, e: Evaluator, at: Column, looped: Index) -> None:
        self.sweep, self.e, self.at, self.looped, cutting = sweep, e, at, looped, sweep.cutting
        self.steps = [within(at.chunk * cutting.chunk + n, sweep.length) for n in range(cutting.chunk)]
        self.positions = []
        for step, _ in self.steps:
            named = (*unflatten(at.other, sweep.others), step, looped, at.neighbour)
            coordinates = (named[cutting.order.index(axis)] for axis in range(len(named)))
            self.positions.append(flatten(coordinates, cutting.shape))
        self._states: dict[tuple[tuple[int, ...], int], list[Expr]] = {}

    def summarised(self, n: int, summary: Summary) -> list[Expr]:
        m, count = self.e.math, len(self.steps)
        if summary & (Summary.FIRST | Summary.LAST):
            return list(self._values(n, [count - 1 if summary & Summary.LAST else 0]))
        mask = self.at.guard if summary & Summary.NEIGHBOURS else ALWAYS
        values = list(self._values(n, range(count), mask))
        return [m.let(m.combine_all("sum", values))] if summary & Summary.TIME else values

    def _values(self, n: int, steps: Sequence[int], mask: Guard = ALWAYS) -> Iterator[Expr]:
        """Zero beyond the end of the time, and where `mask` fails."""
        e, m = self.e, self.e.math
        states = {source: self._resumed(source) for source in sorted(e.kernel.sources[n])}
        for step in steps:
            e.hold({source: each[step] for source, each in states.items()})
            exists = self.steps[step][1]
            value = e.value(n, self.positions[step], self.at.guard | exists)
            yield (
                m.let(m.select(e.writer.holds(kept), value, m.real(0))) if (kept := mask | exists) else value
            )

    def _resumed(self, n: int) -> list[Expr]:
        node = self.e.kernel.nodes[n]
        reverse, exclusive = node.attr["reverse"], node.attr["exclusive"]
        if (node.args, reverse) not in self._states:
            self._states[node.args, reverse] = self._chain(reverse, *node.args)
        states = self._states[node.args, reverse]
        return (states[:-1] if exclusive else states[1:])[:: -1 if reverse else 1]

    def _chain(self, reverse: int, a: int, b: int, starts: int) -> list[Expr]:
        """The start, and the state after each step in the order of their turns."""
        e, m, at, sweep, zero = self.e, self.e.math, self.at, self.sweep, self.e.math.real(0)
        shape = (*sweep.grid[:2], sweep.looped, sweep.neighbours)
        states = [e.value(starts, flatten((at.other, at.chunk, self.looped, at.neighbour), shape), at.guard)]
        order = range(len(self.steps))[:: -1 if reverse else 1]
        for factor, term in zip(list(self._values(a, order)), list(self._values(b, order)), strict=True):
            cut = m.either(m.equal(factor, zero), m.equal(states[-1], zero))
            states.append(m.let(m.select(cut, term, m.fma(factor, states[-1], term))))
        return states
