"""Cumulative operators. Vectors run along a row that is contiguous, and otherwise across rows."""

from dataclasses import dataclass

from tvm import tirx

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel
from ....ir.types import ceil_div
from ...settings import nearest_first
from ...tir.index import Guard, Index, within
from ...tir.scans import State, scan_of
from ...tir.views import Lines
from ...tir.writer import Array, integer
from .axes import Axis
from .frame import Frame, element_work, task_count, task_counts

WIDEST = 256


@dataclass(frozen=True)
class Settings:
    """`strips` make a task. A strip is one contiguous row, or up to `width` rows that lie side by side."""

    strips: int
    width: int

    def emit(self, kernel: Kernel, f: Frame) -> None:
        f.work = work(kernel)
        view, sweep = Lines(kernel), _Sweep(f)
        vectors = ceil_div(min(self.width, view.inner), f.w.lanes)
        pieces = ceil_div(view.inner, vectors * f.w.lanes)
        strips = Axis(f.w, view.outer * pieces, 1, self.strips)
        with strips.block(f.task(strips.blocks)).walk(vectors=False) as strip:
            if view.inner == 1:
                sweep.along(strip.index)
            else:
                sweep.across(*divmod(strip.index, pieces), vectors)


class _Sweep:
    """What a sum of floats carries from one vector to the next is a float64."""

    def __init__(self, f: Frame) -> None:
        self.f, self.view, self.node = f, Lines(f.kernel), f.kernel.nodes[f.kernel.anchors[0]]
        self.reverse, self.exclusive = (self.node.attr.get(flag) for flag in ("reverse", "exclusive"))
        self.scan = scan = scan_of(f.kernel, f.e)
        widens = (scan.reduction, scan.dtypes[0]) == ("sum", "float32")
        self.carried = ("float64", *scan.dtypes[1:]) if widens else scan.dtypes
        self.identity = tuple(map(f.w.wide, scan.identity()))

    def along(self, row: Index) -> None:
        w, m, length, fold = self.f.w, self.f.math, self.view.length, self.scan.fold
        carry, count = self._carries(1), ceil_div(length, w.lanes)
        with w.loop(count) as trip:
            step, guard = within(self._in_order(trip, count) * w.lanes + w.lane, length)
            position = row * length + step
            pairs = zip(self._element(position, guard), self.identity, strict=True)
            running = tuple(w.let(m.select(w.holds(guard), *pair) if guard else pair[0]) for pair in pairs)
            for doubling in range((min(length, w.lanes) - 1).bit_length()):
                running = fold(self._delayed(running, 1 << doubling), running)
            own = self._delayed(running, 1) if self.exclusive else running
            if count > 1:
                last = [integer(0 if self.reverse else w.lanes - 1)] * w.lanes
                before, _ = self._carry_on(carry, Index(), tuple(tirx.Shuffle([x], last) for x in running))
                own = fold(before, self._widened(own))
            self._finish(own, position, guard)

    def across(self, slab: Index, piece: Index, vectors: int) -> None:
        w, view, carries = self.f.w, self.view, self._carries(vectors)
        used = w.least(ceil_div(view.inner, w.lanes) - piece * vectors, vectors)
        with w.loop(view.length) as trip, w.loop(used) as n:
            vector = w.narrowed(piece * vectors + n, ceil_div(view.inner, w.lanes))
            column, guard = within(vector * w.lanes + w.lane, view.inner)
            position = (slab * view.length + self._in_order(trip, view.length)) * view.inner + column
            before, after = self._carry_on(carries, n, self._element(position, guard))
            self._finish(before if self.exclusive else after, position, guard)

    def _in_order(self, trip: Index, count: int) -> Index:
        return count - 1 - trip if self.reverse else trip

    def _element(self, position: Index, guard: Guard) -> State:
        return tuple(map(self.f.w.wide, self.scan.element(position, guard)))

    def _widened(self, state: State) -> State:
        m = self.f.math
        return tuple(m.let(m.cast(*pair)) for pair in zip(state, self.carried, strict=True))

    def _carries(self, vectors: int) -> list[Array]:
        w = self.f.w
        arrays = [w.array(vectors, f"{dtype}x{w.lanes}") for dtype in self.carried]
        with w.loop(vectors) as n:
            for array, start in zip(arrays, self._widened(self.identity), strict=True):
                array[n] = start
        return arrays

    def _carry_on(self, carries: list[Array], n: Index, state: State) -> tuple[State, State]:
        """What was carried before and after `state` joined it."""
        before = tuple(self.f.w.let(array[n]) for array in carries)
        after = self.scan.fold(before, self._widened(state))
        for array, part in zip(carries, after, strict=True):
            array[n] = part
        return before, after

    def _delayed(self, state: State, by: int) -> State:
        """Each lane takes that which comes `by` steps before it, or the identity."""
        lanes = self.f.w.lanes
        sources = (n + by if self.reverse else n - by for n in range(lanes))
        order = [integer(n if 0 <= n < lanes else lanes) for n in sources]
        pairs = zip(state, self.identity, strict=True)
        return tuple(self.f.w.let(tirx.Shuffle(list(pair), order)) for pair in pairs)

    def _finish(self, state: State, position: Index, guard: Guard) -> None:
        result = self.f.math.cast(self.scan.result(state), self.node.type.dtype)
        self.f.e.hold({self.f.kernel.anchors[0]: result})
        self.f.finish(self.f.outputs, position, guard)


def work(kernel: Kernel) -> float:
    return kernel.domain.size * (element_work(kernel) + 8)


def _for_tasks(view: Lines, tasks: int) -> Settings:
    # Whole cache lines, so that no two tasks write to one.
    width = min(16 * ceil_div(view.inner, 16 * ceil_div(tasks, view.outer)), WIDEST)
    return Settings(ceil_div(view.outer * ceil_div(view.inner, width), tasks), width)


def default(kernel: Kernel, spec: DeviceSpec) -> Settings:
    return _for_tasks(Lines(kernel), task_count(work(kernel), spec))


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[Settings]:
    found = (_for_tasks(Lines(kernel), tasks) for tasks in task_counts(spec))
    return nearest_first(default(kernel, spec), found)
