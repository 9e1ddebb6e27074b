"""Any contraction as a batch of matrix products."""

from collections.abc import Callable

from ...ir.kernel import Kernel
from ...ir.types import ceil_div
from .evaluator import Evaluator
from .index import Guard, Index, flatten, unflatten
from .probes import stride_along
from .writer import Expr, Writer

# An operand of a contraction at (batch, its row or column of the result, k). Zero where the guard fails.
Reader = Callable[[Evaluator, Index, Index, Index, Guard], Expr]


class Contraction:
    """result[batch, m, n] = sum over k of a(batch, m, k) * b(batch, n, k).

    Indices must be in range where their guard holds; `within` sees to that.
    """

    batch: int
    m: int
    n: int
    k: int
    # Whether runs of neighbours along m or n can be contiguous in memory, as tiles that are turned need.
    has_runs_across = True

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.anchor = kernel, kernel.anchors[0]
        self.node = kernel.nodes[self.anchor]
        self.left, self.right = self.node.args[:2]
        # The nodes under `a` and `b`.
        self.operands = self.left, self.right
        self.shapes = [kernel.nodes[arg].type.shape for arg in self.node.args]

    def grid(self, tile: tuple[int, int]) -> tuple[int, int, int]:
        """The batch, and the tiles of that size down and across one result."""
        return self.batch, ceil_div(self.m, tile[0]), ceil_div(self.n, tile[1])

    def tile_at(self, number: Index, tile: tuple[int, int]) -> tuple[Index, list[Index]]:
        """The batch, and the first row and column of that tile of the grid.

        Neighbouring numbers sweep the smaller operand, so the larger one is read from memory once.
        """
        batches, rows, columns = self.grid(tile)
        if self.m >= self.n:
            batch, row, column = unflatten(number, (batches, rows, columns))
        else:
            batch, column, row = unflatten(number, (batches, columns, rows))
        return batch, [row * tile[0], column * tile[1]]

    def enter(self, e: Evaluator, batch: Index) -> None:
        """Loads whatever says where one product of the batch lies. All that follows is about that one."""

    def a(self, e: Evaluator, batch: Index, m: Index, k: Index, guard: Guard) -> Expr:
        raise NotImplementedError

    def b(self, e: Evaluator, batch: Index, n: Index, k: Index, guard: Guard) -> Expr:
        raise NotImplementedError

    def position(self, batch: Index, m: Index, n: Index) -> Index:
        """Where an element lies in the anchor's result."""
        return flatten((batch, m, n), (self.batch, self.m, self.n))

    def place(self, batch: Index, m: Index, n: Index, guard: Guard) -> tuple[Index, Guard]:
        """`position`, with a guard for the elements that the result lacks."""
        return self.position(batch, m, n), guard

    def trips(self, writer: Writer, batch: Index, depth: int) -> tuple[Index, Callable[[Index], Index]]:
        """How many runs of `depth` terms hold all that are not zero, and the k at which each starts."""
        return Index.of(ceil_div(self.k, depth)), lambda trip: trip * depth

    def runs_along_k(self, read: Reader, extent: int) -> bool:
        """Whether the memory under `a` (of extent m) or `b` (of extent n) is closer along k than across."""
        zero, always = Index(), frozenset[Index]()
        along = stride_along(self.kernel, lambda e, k: read(e, zero, zero + extent // 2, k, always), self.k)
        across = stride_along(self.kernel, lambda e, i: read(e, zero, i, zero + self.k // 2, always), extent)
        return along < across


class Convolution(Contraction):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        attr = self.node.attr
        self.stride, self.padding, self.dilation = attr["stride"], attr["padding"], attr["dilation"]
        self.groups = attr["groups"]

    def _phase(self, batch: Index) -> tuple[Index, list[Index]]:
        """Where the batch runs over groups and the phases of the stride, which of each."""
        group, *phase = unflatten(batch, (self.groups, *self.stride))
        return group, phase
