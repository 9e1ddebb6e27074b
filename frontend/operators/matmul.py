"""Matrix products."""

import math
from typing import TYPE_CHECKING

from ...ir.ops.base import broadcast
from ...ir.support.errors import ShapeError
from ...ir.types import show
from ..arguments import need
from ..recorder import Recorder, operator
from ..tensor import Operand, Tensor

if TYPE_CHECKING:
    from ..graph import Graph


class Matmul(Recorder):
    def _swapped(self: "Graph", x: Tensor) -> Tensor:
        rank = len(x.shape)
        return x if rank == 1 else self.transpose(x, (*range(rank - 2), rank - 1, rank - 2))

    def _product(self: "Graph", name: str, first: Operand, second: Operand) -> Tensor:
        a, b = self._tensor(first, "float32"), self._tensor(second, "float32")
        need(a.dtype == b.dtype == "float32" and () not in (a.shape, b.shape), "float32 with axes", a, b)
        given = (
            f"{show(a.shape)}{'.T' * (name == 'matmul_at')} @ {show(b.shape)}{'.T' * (name == 'matmul_bt')}"
        )
        a = self._swapped(a) if name == "matmul_at" else a
        b = self._swapped(b) if name == "matmul_bt" else b
        inner, rows, columns = a.shape[-1], a.shape[-2:-1], b.shape[-1:] if len(b.shape) > 1 else ()
        if inner != b.shape[-1 - len(columns)]:
            raise ShapeError(f"{name} needs equal inner sizes, but got {given}")
        try:
            batch = broadcast(name, a.shape[:-2], b.shape[:-2])
        except ShapeError:
            raise ShapeError(f"{name} needs batch axes that broadcast, but got {given}") from None
        if math.prod(b.shape[:-2]) == 1:
            # One tall product, whose weight gradient is then one product too.
            a = self._reshape(a, (math.prod(a.shape[:-1]), inner))
            b = self._reshape(b, (inner, math.prod(columns)))
        else:
            a = self._broadcast(a, (*batch, math.prod(rows), inner))
            b = self._broadcast(b, (*batch, *b.shape[-2:]))
        return self._reshape(self._emit("matmul", a, b), (*batch, *rows, *columns))

    @operator
    def matmul(self: "Graph", a: Operand, b: Operand) -> Tensor:
        """`a @ b`. Leading axes broadcast, and a 1-D operand is a vector."""
        return self._product("matmul", a, b)

    @operator
    def matmul_at(self: "Graph", a: Operand, b: Operand) -> Tensor:
        """`a @ b` with the last two axes of `a` swapped."""
        return self._product("matmul_at", a, b)

    @operator
    def matmul_bt(self: "Graph", a: Operand, b: Operand) -> Tensor:
        """`a @ b` with the last two axes of `b` swapped."""
        return self._product("matmul_bt", a, b)
