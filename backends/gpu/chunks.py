"""Operands as tensor cores take them: in which format, and which chunks of 16 bytes are plain copies."""

from collections.abc import Callable

from tvm import tirx

from ...ir.dtypes import is_half
from ...ir.kernel import Kernel
from ..tir.evaluator import Evaluator, Operands
from ..tir.index import ALWAYS, Guard, Index
from ..tir.probes import Load
from ..tir.writer import Expr, integer
from .block import Block

# An element of a tile, by row and column; zero where the guard fails.
Element = Callable[[Evaluator, Index, Index, Guard], Expr]

_COPIES = ("slot", "reshape", "transpose", "broadcast_to", "slice", "concat")


def number_format(kernel: Kernel, n: int) -> str | None:
    """The format in which tensor cores can take a node without changing it."""
    node = kernel.nodes[n]
    if is_half(node.type.dtype):
        return node.type.dtype
    while node.op in _COPIES[1:-1]:
        node = kernel.nodes[node.args[0]]
    return "tf32" if node.op == "round_tf32" else None


def is_copied(kernel: Kernel, n: int, dtype: str) -> bool:
    """Whether each element of a node is an element in memory, of this type."""
    node = kernel.nodes[n]
    return (
        node.op in _COPIES
        and node.type.dtype == dtype
        and all(is_copied(kernel, a, dtype) for a in node.args)
    )


def product_format(kernel: Kernel) -> str | None:
    """That of a contraction's operands, if they agree."""
    left, right = (number_format(kernel, arg) for arg in kernel.nodes[kernel.anchors[0]].args[:2])
    return left if left == right else None


def chunk_sources(block: Block, element: Element, row: Index, columns: list[Index]) -> list[Load]:
    """Each place that a chunk may come from, if all are aligned runs."""
    real, writer = block.evaluator, block.writer
    lanes: list[list[Load]] = []

    class Probe(Operands):
        def load(self, operand: int, position: Index, guard: Guard) -> Expr:
            lanes[-1].append(Load(operand, position, guard))
            return self.math.real(0)

    with writer.scope(lambda _: tirx.Evaluate(integer(0))):
        for column in columns:
            lanes.append([])
            element(
                Evaluator(real.kernel, Probe(writer, real.math, real.operands.array)), row, column, ALWAYS
            )
    whole = all(
        lane == [(operand, position + i, guard) for operand, position, guard in lanes[0]]
        for i, lane in enumerate(lanes)
    )
    aligned = all(position % len(columns) == Index() for _, position, _ in lanes[0])
    return lanes[0] if whole and aligned else []
