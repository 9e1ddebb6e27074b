"""What a cumulative operator carries along its axis: a few numbers, and an associative way to join them."""

import functools
import math
from collections.abc import Sequence

from ...ir.kernel import Kernel
from ...ir.ops.reduce import CUMULATIVE
from .evaluator import Evaluator
from .index import Guard, Index
from .writer import Expr

State = tuple[Expr, ...]


class Scan:
    """A state of one number, which is the result. `dtypes` are those of a state's parts."""

    def __init__(self, e: Evaluator, operands: Sequence[int], reduction: str, dtype: str) -> None:
        self.e, self.m, self.operands, self.reduction = e, e.math, operands, reduction
        self.dtypes: tuple[str, ...] = (dtype,)

    def identity(self) -> State:
        return (self.m.identity(self.reduction, self.dtypes[0]),)

    def element(self, position: Index, guard: Guard) -> State:
        return tuple(self.e.value(n, position, guard) for n in self.operands)

    def join(self, earlier: State, later: State) -> State:
        return (self.m.combine(self.reduction, earlier[0], later[0]),)

    def result(self, state: State) -> Expr:
        return state[0]

    def fold(self, *states: State) -> State:
        """In pairs, which is both more accurate and a shorter chain."""

        def joined(earlier: State, later: State) -> State:
            return tuple(map(self.m.let, self.join(earlier, later)))

        while len(states) > 1:
            states = tuple(functools.reduce(joined, states[i : i + 2]) for i in range(0, len(states), 2))
        return states[0]

    def _either_zero(self, a: Expr, b: Expr) -> Expr:
        return self.m.either(*(self.m.equal(x, self.m.real(0)) for x in (a, b)))


class _Product(Scan):
    def identity(self) -> State:
        return (self.m.literal(1, self.dtypes[0]),)

    def join(self, earlier: State, later: State) -> State:
        m, (a,), (b,) = self.m, earlier, later
        if self.dtypes[0] == "int32":
            return (m.mul(a, b),)
        infinite = m.either(*(m.equal(m.let(m.abs(x)), m.real(math.inf)) for x in (a, b)))
        return (m.select(m.both(self._either_zero(a, b), infinite), m.real(0), m.mul(a, b)),)


class _LogSumExp(Scan):
    """The maximum, and the sum of the exponentials in units of its own."""

    def __init__(self, e: Evaluator, operands: Sequence[int], reduction: str, dtype: str) -> None:
        super().__init__(e, operands, reduction, dtype)
        self.dtypes = dtype, dtype

    def identity(self) -> State:
        return self.m.real(-math.inf), self.m.real(0)

    def element(self, position: Index, guard: Guard) -> State:
        return *super().element(position, guard), self.m.real(1)

    def join(self, earlier: State, later: State) -> State:
        m, (a, of_a), (b, of_b) = self.m, earlier, later
        # Two equal infinities have no difference.
        same = m.equal(m.to_bits(a), m.to_bits(b))
        ratio = m.let(m.exp(m.let(m.select(same, m.real(0), -m.abs(a - b)))))
        return m.maximum(a, b), m.select(m.less(a, b), m.fma(of_a, ratio, of_b), m.fma(of_b, ratio, of_a))

    def result(self, state: State) -> Expr:
        return state[0] + self.m.log(state[1])


class _Recurrence(Scan):
    """The a and the b of a run of steps, taken as one."""

    def __init__(self, e: Evaluator, operands: Sequence[int]) -> None:
        super().__init__(e, operands, "", "float32")
        self.dtypes = "float32", "float32"

    def identity(self) -> State:
        return self.m.real(1), self.m.real(0)

    def join(self, earlier: State, later: State) -> State:
        m, (factor, term) = self.m, later
        a, b = (m.select(self._either_zero(x, factor), m.real(0), m.mul(x, factor)) for x in earlier)
        return a, b + term

    def result(self, state: State) -> Expr:
        return state[1]


class _Restarting(Scan):
    """Another's state, and last whether the run holds a restart."""

    def __init__(self, inner: Scan, restarts: int) -> None:
        super().__init__(inner.e, [restarts], inner.reduction, "int32")
        self.inner, self.dtypes = inner, (*inner.dtypes, "int32")

    def identity(self) -> State:
        return *self.inner.identity(), self.m.literal(0, "int32")

    def element(self, position: Index, guard: Guard) -> State:
        (restarts,) = super().element(position, guard)
        return *self.inner.element(position, guard), self.m.let(self.m.cast(restarts, "int32"))

    def join(self, earlier: State, later: State) -> State:
        fresh = self.m.let(self.m.cast(later[-1], "bool"))
        joined = *self.inner.join(earlier[:-1], later[:-1]), earlier[-1]
        return tuple(self.m.select(fresh, own, both) for own, both in zip(later, joined, strict=True))

    def result(self, state: State) -> Expr:
        return self.inner.result(state[:-1])


def scan_of(kernel: Kernel, e: Evaluator) -> Scan:
    node = kernel.nodes[kernel.anchors[0]]
    if node.op == "recurrence":
        return _Recurrence(e, node.args)
    reduction = CUMULATIVE.get(node.op) or node.attr["reduction"]
    kind = {"prod": _Product, "logsumexp": _LogSumExp}.get(reduction, Scan)
    scan = kind(e, node.args[:1], reduction, node.type.dtype)
    return _Restarting(scan, node.args[1]) if node.args[1:] else scan
