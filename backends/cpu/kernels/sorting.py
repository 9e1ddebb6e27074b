"""Sorts, merges and searches. A task sorts whole rows: by insertion if few keys are kept, or by radix."""

from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel
from ....ir.ops import OPS
from ....ir.types import ceil_div
from ...settings import nearest_first
from ...tir import sorted_runs
from ...tir.index import Index, within
from ...tir.writer import Expr, integer
from .axes import Axis
from .frame import Frame, element_work, task_count, task_counts

_FEW_KEPT = 64
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS


@dataclass(frozen=True)
class Settings:
    """`block` makes a task: so many rows of a sort, or elements of a merge or a search."""

    block: int

    def emit(self, kernel: Kernel, f: Frame) -> None:
        f.work = work(kernel)
        {"sort": self._sort, "merge": self._merge, "search": self._search}[_op(kernel)](kernel, f)

    def _sort(self, kernel: Kernel, f: Frame) -> None:
        rows = Axis(f.w, _units(kernel), 1, self.block)
        with rows.block(f.task(rows.blocks)).walk(vectors=False) as row:
            _Row(f, row.index).emit()

    def _merge(self, kernel: Kernel, f: Frame) -> None:
        count = kernel.domain.shape[-1]
        run = min(self.block, count)
        in_row = ceil_div(count, run)
        runs = Axis(f.w, kernel.domain.size // count * in_row, 1, ceil_div(self.block, run))
        with runs.block(f.task(runs.blocks)).walk(vectors=False) as each:
            row, number = divmod(each.index, in_row)
            sorted_runs.merge(kernel, f.e, row, number * run, run)

    def _search(self, kernel: Kernel, f: Frame) -> None:
        axis = Axis(f.w, kernel.domain.size, kernel.domain.size, self.block)
        with axis.block(f.task(axis.blocks)).walk(vectors=True) as place:
            sorted_runs.search(kernel, f.e, place.index, place.guard)
            f.finish(f.outputs, place.index, place.guard)


class _Row:
    """Scratch memory holds cells of a key and its first place, and a second copy of them for a radix sort."""

    def __init__(self, f: Frame, row: Index) -> None:
        self.f, self.w, self.row = f, f.w, row
        self.source, self.payload = f.kernel.nodes[f.kernel.anchors[0]].args
        self.length, self.count = f.kernel.nodes[self.source].type.shape[-1], f.kernel.domain.shape[-1]
        self.cells = f.integers(4 * self.length)

    def emit(self) -> None:
        f, w = self.f, self.w
        self._insert() if self.count <= _FEW_KEPT else self._by_radix()
        with w.loop(self.count) as n:
            at = self.row * self.length + w.variable(self.cells[n * 2 + 1], self.length)
            sorted_runs.hold_sorted(f.e, self.cells[n * 2], lambda: f.e.value(self.payload, at))
            f.finish(f.outputs, *within(self.row * self.count + n, f.kernel.domain.size))

    def _keys(self) -> Iterator[tuple[Index, Expr]]:
        """Yields once, inside the loop over the row."""
        with self.w.loop(self.length) as n:
            yield n, self.f.e.value(self.source, self.row * self.length + n)

    def _insert(self) -> None:
        """The cell after the last that is kept takes whatever falls off the end."""
        w, cells, hole = self.w, self.cells, self.w.array(1, "int32")
        at = Index.variable(hole[0], self.count + 1)
        for n, key in self._keys():
            hole[0] = tirx.Min(w.index(n), integer(self.count))
            larger = tirx.if_then_else(hole[0] > 0, key < cells[at * 2 - 2], tirx.const(False, "bool"))
            with w.scope(lambda body, larger=larger: tirx.While(larger, body)):  # type: ignore[misc]
                cells[at * 2], cells[at * 2 + 1] = cells[at * 2 - 2], cells[at * 2 - 1]
                hole[0] = hole[0] - 1
            cells[at * 2], cells[at * 2 + 1] = key, w.index(n)

    def _by_radix(self) -> None:
        w, cells, rounds = self.w, self.cells, 32 // _DIGIT_BITS
        starts, total = w.array(rounds * _DIGITS, "int32"), w.array(1, "int32")

        def bucket(key: Expr, round: int) -> Index:
            digit = (key >> integer(round * _DIGIT_BITS)) & integer(_DIGITS - 1)
            unsigned = digit ^ integer(_DIGITS // 2) if round == rounds - 1 else digit
            return w.variable(unsigned, _DIGITS) + round * _DIGITS

        with w.loop(rounds * _DIGITS) as n:
            starts[n] = integer(0)
        for n, key in self._keys():
            cells[n * 2], cells[n * 2 + 1] = key, w.index(n)
            for round in range(rounds):
                starts[bucket(key, round)] += 1
        for round in range(rounds):
            source, target = (side % 2 * self.length for side in (round, round + 1))
            total[0] = integer(target)
            with w.loop(_DIGITS) as digit:
                size = w.let(starts[digit + round * _DIGITS])
                starts[digit + round * _DIGITS] = total[0]
                total[0] += size
            with w.loop(self.length) as n:
                key = w.let(cells[(n + source) * 2])
                own = bucket(key, round)
                place = w.variable(starts[own], 2 * self.length)
                starts[own] = w.index(place + 1)
                cells[place * 2], cells[place * 2 + 1] = key, cells[(n + source) * 2 + 1]


def _op(kernel: Kernel) -> str:
    return kernel.nodes[kernel.anchors[0]].op


def _units(kernel: Kernel) -> int:
    return kernel.domain.size // (kernel.domain.shape[-1] if _op(kernel) == "sort" else 1)


def work(kernel: Kernel) -> float:
    node = kernel.nodes[kernel.anchors[0]]
    own = OPS[node.op].cost(node.type, [kernel.nodes[arg].type for arg in node.args])
    return own.flops + kernel.domain.size * element_work(kernel)


def default(kernel: Kernel, spec: DeviceSpec) -> Settings:
    return Settings(ceil_div(_units(kernel), task_count(work(kernel), spec)))


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[Settings]:
    found = (Settings(ceil_div(_units(kernel), tasks)) for tasks in task_counts(spec))
    return nearest_first(default(kernel, spec), found)
