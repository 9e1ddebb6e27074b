"""Products of groups of rows, as batches of matrix products that find their rows at run time."""

from collections.abc import Callable

from tvm import tirx

from ...ir.kernel import Kernel
from ...ir.types import ceil_div
from .contraction import Contraction
from .evaluator import Evaluator
from .index import Guard, Index, below, flatten, within
from .writer import Expr, Writer, integer

# A multiple of the rows of nearly every GPU's tile.
_HEIGHT = 128


class Grouped(Contraction):
    """One product has `count` rows from `first` on, and the matrix numbered `group`.

    Until `enter` these are variables that nothing defines, which serve for trials and not for code.
    """

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.rows, self.groups = self.shapes[0][0], self.shapes[2][0]
        self.first, self.count, self.group = (
            Index.variable(tirx.Var(name, "int32"), self.rows + 1) for name in ("first", "count", "group")
        )

    def _start(self, e: Evaluator, group: Expr) -> Expr:
        """The first row of a group. The rows of none count as one more, and any after that are empty."""
        w = e.writer
        before = w.let(tirx.Min(tirx.Max(group - 1, integer(0)), integer(self.groups - 1)))
        end = e.value(self.node.args[2], Index.variable(before, self.groups))
        end = tirx.Min(tirx.Max(end, integer(0)), integer(self.rows))
        end = tirx.Select(group > self.groups, integer(self.rows), end)
        return w.let(tirx.Select(group > 0, end, integer(0)))

    def _take_rows(self, w: Writer, first: Expr, end: Expr, most: int) -> None:
        self.first = Index.variable(w.let(tirx.Min(first, integer(self.rows))), self.rows + 1)
        count = tirx.Min(tirx.Max(end - first, integer(0)), integer(most))
        self.count = Index.variable(w.let(count), most + 1)

    def _element(self, row: Index, column: Index, width: int, guard: Guard) -> tuple[Index, Guard]:
        """In a matrix that has all the rows."""
        row, guard = within(self.first + row, self.rows, guard | below(row, self.count))
        return flatten((row, column), (self.rows, width)), guard


class GroupedMatmul(Grouped):
    """Each product has up to `m` rows of one group.

    Group g's begin at number `start // m + g`, which leaves room for all of them and lets a binary search
    find the group. Some products are left without rows.
    """

    def __init__(self, kernel: Kernel, height: int = _HEIGHT) -> None:
        super().__init__(kernel)
        _, self.k, self.n = self.shapes[1]
        self.m = min(height, self.rows)
        self.batch = self.rows // self.m + self.groups + 1

    def enter(self, e: Evaluator, batch: Index) -> None:
        w, number, group, start = e.writer, e.writer.index(batch), integer(0), integer(0)
        for bit in reversed(range(self.groups.bit_length())):
            later = w.let(tirx.Min(group + (1 << bit), integer(self.groups)))
            its_start = self._start(e, later)
            reached = w.let(tirx.Div(its_start, integer(self.m)) + later <= number)
            group = w.let(tirx.Select(reached, later, group))
            start = w.let(tirx.Select(reached, its_start, start))
        first = w.let(start + (number - tirx.Div(start, integer(self.m)) - group) * self.m)
        self._take_rows(w, first, self._start(e, w.let(group + 1)), self.m)
        self.group = Index.variable(group, self.groups + 1)

    def terms(self, w: Writer, count: int) -> Index:
        """`count`, or none for a product that lacks rows or a matrix."""
        has_work = w.holds(below(Index(), self.count) | below(self.group, self.groups))
        return Index.variable(w.let(tirx.Select(has_work, integer(count), integer(0))), count + 1)

    def trips(self, writer: Writer, batch: Index, depth: int) -> tuple[Index, Callable[[Index], Index]]:
        return self.terms(writer, ceil_div(self.k, depth)), lambda trip: trip * depth

    def a(self, e: Evaluator, batch: Index, m: Index, k: Index, guard: Guard) -> Expr:
        return e.masked(self.left, *self._element(m, k, self.k, guard))

    def b(self, e: Evaluator, batch: Index, n: Index, k: Index, guard: Guard) -> Expr:
        group, guard = within(self.group, self.groups, guard)
        return e.masked(self.right, flatten((group, k, n), self.shapes[1]), guard)

    def place(self, batch: Index, m: Index, n: Index, guard: Guard) -> tuple[Index, Guard]:
        return self._element(m, n, self.n, guard)


class GroupedWeightGradient(Grouped):
    """Each product is a group's, and its terms are that group's rows."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        (self.batch, self.m, self.n), self.k = self.node.type.shape, self.rows

    def enter(self, e: Evaluator, batch: Index) -> None:
        w = e.writer
        first, end = (self._start(e, w.let(w.index(batch + i))) for i in (0, 1))
        self._take_rows(w, first, end, self.rows)

    def trips(self, writer: Writer, batch: Index, depth: int) -> tuple[Index, Callable[[Index], Index]]:
        return (self.count + depth - 1) // depth, lambda trip: trip * depth

    def a(self, e: Evaluator, batch: Index, m: Index, k: Index, guard: Guard) -> Expr:
        return e.masked(self.left, *self._element(k, m, self.m, guard))

    def b(self, e: Evaluator, batch: Index, n: Index, k: Index, guard: Guard) -> Expr:
        return e.masked(self.right, *self._element(k, n, self.n, guard))
