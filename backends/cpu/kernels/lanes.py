"""TIR on whole vectors. An Index that holds `lane` stands for one value in each lane of a register."""

import functools
from collections.abc import Callable

from tvm import ir, tirx

from ...tir.index import Atom, Guard, Index
from ...tir.writer import Expr, Writer, dtype_of, integer
from ..host import InstructionSet


def lanes_of(x: Expr) -> int:
    return int(dtype_of(x).partition("x")[2] or 1)


def element_of(x: Expr) -> str:
    return dtype_of(x).partition("x")[0]


def like(x: Expr, element: str) -> str:
    """The dtype of `element`s in as many lanes as x has."""
    return element if lanes_of(x) == 1 else f"{element}x{lanes_of(x)}"


def matched(*xs: Expr) -> list[Expr]:
    lanes = max(map(lanes_of, xs))
    return [x if lanes_of(x) == lanes else tirx.Broadcast(x, lanes) for x in xs]


def intrinsic(dtype: str, name: str, *args: Expr) -> Expr:
    return tirx.call_llvm_intrin(dtype, f"llvm.{name}", *args)


class LaneWriter(Writer):
    """`cost` adds up roughly how many vector instructions have been written. `called` names functions."""

    def __init__(self, isa: InstructionSet) -> None:
        super().__init__()
        self.isa, self.lanes, self.cost, self.irregular = isa, isa.lanes, 0.0, 0
        self.lane = Index.variable(tirx.Ramp(integer(0), integer(1), isa.lanes), isa.lanes)
        self.called: set[str] = set()
        self._bound: dict[int, Expr] = {}

    def let(self, value: Expr) -> Expr:
        """Through a local variable, which LLVM turns into a register.

        A Bind would hand the value to TVM's analyser, which fails on vectors of bools.
        """
        if id(value) in self._bound or isinstance(value, ir.Var | tirx.IntImm | tirx.FloatImm):
            return value
        self.cost += 1 if lanes_of(value) > 1 else 0.25
        if element_of(value) == "bool":
            # TVM gives a local of bools a bit for each, and then writes a byte for each.
            byte = self.let(tirx.Cast(like(value, "int8"), value))
            bound = tirx.NE(*matched(byte, integer(0, "int8")))
        else:
            local = self.array(1, dtype_of(value))
            local[0] = value
            bound = local[0]
        self._bound[id(bound)] = bound
        return bound

    def wide(self, x: Expr) -> Expr:
        return x if lanes_of(x) > 1 else tirx.Broadcast(x, self.lanes)

    def variable(self, x: Expr, extent: int, start: int = 0) -> Index:
        return Index.variable(self.let(x), extent, start) if extent > 1 else Index.of(start)

    def narrowed(self, index: Index, extent: int) -> Index:
        """An index that is known to lie in range(extent), though its terms do not show it."""
        return index if index.lo >= 0 and index.hi < extent else self.variable(self.offset(index), extent)

    def least(self, index: Index, bound: int) -> Index:
        if index.hi <= bound or index.lo >= bound:
            return index if index.hi <= bound else Index.of(bound)
        least = tirx.Min(self.offset(index), integer(bound, self.width(index)))
        return self.variable(least, bound - index.lo + 1, index.lo)

    def _sum(self, terms: list[Expr]) -> Expr:
        return functools.reduce(lambda a, b: tirx.Add(*matched(a, b)), sorted(terms, key=lanes_of))

    def _matched(self, *xs: Expr) -> list[Expr]:
        return matched(*xs)

    def _divided(self, atom: Atom) -> Expr:
        if varies(atom):
            self.cost += 6
            self.irregular += 1
        return super()._divided(atom)

    def _dividend(self, atom: Atom) -> Expr:
        """Loads here also run where their guard fails, at a clamped position.

        A negative dividend would then give a huge quotient, and LLVM drops the clamp of a sum that overflows.
        """
        dividend = self.offset(atom.inner)
        if atom.kind == "mod" or all(term.kind in ("expr", "mod", "div") for term in atom.inner.terms):
            return dividend
        return tirx.Max(*matched(dividend, integer(0, element_of(dividend))))

    def holds(self, guard: Guard) -> Expr:
        def test() -> Expr:
            slacks = sorted((self.offset(s) for s in sorted(guard, key=lambda i: i.key)), key=lanes_of)
            tests = [self._not_negative(slack) for slack in slacks] or [tirx.const(True, "bool")]
            return self.let(functools.reduce(lambda a, b: tirx.And(*matched(a, b)), tests))

        return self.once(guard, test)

    def trial(self, body: Callable[[], object]) -> tuple[float, bool]:
        """The cost of what `body` writes, and whether it all keeps to lane order. None of it is kept."""
        cost, irregular, declared = self.cost, self.irregular, len(self._declarations)
        with self.scope(lambda _: tirx.Evaluate(integer(0))):
            body()
        del self._declarations[declared:]
        return self.cost - cost, self.irregular == irregular


def varies(atom: Atom) -> bool:
    """Whether its lanes differ."""
    return lanes_of(atom.inner) > 1 if atom.kind == "expr" else any(map(varies, atom.inner.terms))
