"""Finding what a kernel would load, and from where, before any code is written."""

from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx

from ...ir.kernel import Kernel
from .evaluator import Evaluator, Operands
from .index import Guard, Index
from .scalar import Math
from .writer import Array, Expr, Writer


class Load(NamedTuple):
    operand: int
    position: Index
    guard: Guard


def loads_of(kernel: Kernel, read: Callable[[Evaluator], object]) -> list[Load]:
    """What `read` would load. No code is kept."""
    writer, loads = Writer(), []
    writer.serve(kernel)

    class Probe(Operands):
        def load(self, operand: int, position: Index, guard: Guard) -> Expr:
            loads.append(Load(operand, position, guard))
            return self.math.literal(0, kernel.nodes[operand].type.dtype)

    read(Evaluator(kernel, Probe(writer, Math(writer), lambda _: Array(writer, None))))
    return loads


def stride_along(kernel: Kernel, read: Callable[[Evaluator, Index], object], extent: int) -> int:
    """How far apart in memory neighbours along some axis are: `read` evaluates something at one of them.

    Each load counts by its buffer's size, and one that does not move counts as far. Use it to choose the
    axis that vector lanes or neighbouring threads should follow.
    """
    i = Index.variable(tirx.Var("i", "int32"), extent)
    steps = [
        (kernel.nodes[operand].type.size, abs(position.at({i: 1}) - position.at({i: 0})))
        for operand, position, _ in loads_of(kernel, lambda e: read(e, i))
    ]
    moving = [(-size, step) for size, step in steps if step and extent > 1]
    return min(moving)[1] if moving else 2**31
