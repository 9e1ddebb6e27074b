"""Cumulative operators. Vectors run along a row that is contiguous, and otherwise across rows."""

from dataclasses import dataclass

from tvm import tirx

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel
from ....ir.ops.reduce import CUMULATIVE
from ....ir.types import ceil_div
from ...settings import nearest_first
from ...tir.index import Guard, Index, within
from ...tir.views import Lines
from ...tir.writer import Expr, integer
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
    """What is carried from one vector of floats to the next is a float64."""

    def __init__(self, f: Frame) -> None:
        self.f, self.view, self.node = f, Lines(f.kernel), f.kernel.nodes[f.kernel.anchors[0]]
        self.reverse, self.exclusive = self.node.attr["reverse"], self.node.attr["exclusive"]
        self.reduction, self.dtype = CUMULATIVE[self.node.op], self.node.type.dtype
        self.carried = "float64" if (self.reduction, self.dtype) == ("sum", "float32") else self.dtype
        self.identity = f.w.wide(f.math.identity(self.reduction, self.dtype))

    def along(self, row: Index) -> None:
        w, m, length = self.f.w, self.f.math, self.view.length
        carry, count = w.array(1, f"{self.carried}x{w.lanes}"), ceil_div(length, w.lanes)
        carry[0] = m.cast(self.identity, self.carried)
        with w.loop(count) as trip:
            step, guard = within(self._in_order(trip, count) * w.lanes + w.lane, length)
            position = row * length + step
            running = w.wide(self.f.e.value(self.node.args[0], position, guard))
            running = w.let(m.select(w.holds(guard), running, self.identity) if guard else running)
            for doubling in range((min(length, w.lanes) - 1).bit_length()):
                running = self._combine(self._delayed(running, 1 << doubling), running)
            own = self._delayed(running, 1) if self.exclusive else running
            if count > 1:
                own = self._combine(carry[0], m.cast(own, self.carried))
                total = tirx.Shuffle([running], [integer(0 if self.reverse else w.lanes - 1)] * w.lanes)
                carry[0] = self._combine(carry[0], m.cast(total, self.carried))
            self._finish(own, position, guard)

    def across(self, slab: Index, piece: Index, vectors: int) -> None:
        w, m, view = self.f.w, self.f.math, self.view
        carries = w.array(vectors, f"{self.carried}x{w.lanes}")
        with w.loop(vectors) as n:
            carries[n] = m.cast(self.identity, self.carried)
        used = w.least(ceil_div(view.inner, w.lanes) - piece * vectors, vectors)
        with w.loop(view.length) as trip, w.loop(used) as n:
            vector = w.narrowed(piece * vectors + n, ceil_div(view.inner, w.lanes))
            column, guard = within(vector * w.lanes + w.lane, view.inner)
            position = (slab * view.length + self._in_order(trip, view.length)) * view.inner + column
            term = w.wide(self.f.e.value(self.node.args[0], position, guard))
            before = w.let(carries[n])
            carries[n] = after = self._combine(before, m.cast(term, self.carried))
            self._finish(before if self.exclusive else after, position, guard)

    def _in_order(self, trip: Index, count: int) -> Index:
        return count - 1 - trip if self.reverse else trip

    def _delayed(self, x: Expr, by: int) -> Expr:
        """Each lane takes that which comes `by` steps before it, or the identity."""
        lanes = self.f.w.lanes
        sources = (n + by if self.reverse else n - by for n in range(lanes))
        return tirx.Shuffle([x, self.identity], [integer(n if 0 <= n < lanes else lanes) for n in sources])

    def _combine(self, earlier: Expr, later: Expr) -> Expr:
        return self.f.math.let(self.f.math.combine(self.reduction, earlier, later))

    def _finish(self, result: Expr, position: Index, guard: Guard) -> None:
        self.f.e.hold({self.f.kernel.anchors[0]: self.f.math.cast(result, self.dtype)})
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
