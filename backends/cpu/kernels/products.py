"""What the templates for contractions share."""

from collections.abc import Callable

from ....ir.kernel import Kernel
from ...tir.contraction import Contraction
from ...tir.evaluator import before_moves
from ...tir.index import ALWAYS, Guard, Index, flatten
from ...tir.probes import loads_of
from ...tir.views import contraction_of
from ...tir.writer import Expr
from .axes import anywhere
from .frame import Frame
from .phases import Phases
from .routines import Matrix

# Takes the sum at (batch, m, n), under a guard, through the epilogue to the outputs.
Finish = Callable[[Index, Index, Index, Guard, Expr], None]


def view_of(kernel: Kernel) -> Contraction:
    return Phases(kernel) if Phases.suits(kernel) else contraction_of(kernel)


def epilogue(f: Frame, view: Contraction) -> Finish:
    if isinstance(view, Phases):
        f.shapes.add(view.pixels)

    def finish(batch: Index, m: Index, n: Index, guard: Guard, total: Expr) -> None:
        f.e.hold({view.anchor: total})
        if isinstance(view, Phases):
            f.finish(f.outputs, *view.place(batch, m, n, guard))
        else:
            f.finish(f.outputs, view.position(batch, m, n), guard)

    return finish


def epilogue_run(f: Frame, view: Contraction, finish: Finish) -> int:
    """The runs of columns in which the epilogue is cheapest."""
    somewhere = anywhere(view.batch), anywhere(view.m)
    return f.best_run(view.n, lambda n, guard: finish(*somewhere, n, guard, f.math.real(1))).run


def stored(f: Frame, view: Contraction, side: int) -> Matrix | None:
    """Operand a or b of every batch, one below another, if it lies in memory as a float32 matrix."""
    is_matmul = f.kernel.name == "matmul"
    source = before_moves(f.kernel, view.node.args[side if is_matmul else 1 - side])
    if source.op != "slot" or source.type.dtype != "float32":
        return None
    # The routines that would read it count in 32 bits.
    if f.w.width(source.type.size) != "int32":
        return None
    shape = (view.batch, view.k, view.n) if side else (view.batch, view.m, view.k)
    batch, i, j = map(anywhere, shape)
    read, at = (view.b, (j, i)) if side else (view.a, (i, j))
    loads = loads_of(f.kernel, lambda e: read(e, batch, *at, ALWAYS))
    dense = [load[1:] for load in loads] == [(flatten((batch, i, j), shape), ALWAYS)]
    return Matrix(f.buffers[loads[0].operand], Index(), shape[2]) if dense else None
