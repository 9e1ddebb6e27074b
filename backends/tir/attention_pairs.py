"""What attention does for one query and one key, in the templates that take scores one by one."""

import math

from ...ir.ops.pair_dropout import COLUMN, ROW, is_kept, survivor_factor, word
from .evaluator import Evaluator
from .index import ALWAYS, Guard, Index
from .views import Attention
from .writer import Expr


class Pair:
    """`at` is the batch, the head, the query and the key, which are in range where the guard holds."""

    def __init__(
        self, view: Attention, e: Evaluator, at: tuple[Index, Index, Index, Index], guard: Guard
    ) -> None:
        self.view, self.e, self.at, self.guard = view, e, at, guard

    def added(self) -> Expr:
        """The bias or zero, and minus infinity where the key is hidden."""
        view, m = self.view, self.e.math
        bias = m.real(0) if view.bias is None else view.of_pair(self.e, view.bias, self.at, self.guard)
        return self.e.writer.let(
            m.select(view.visible(self.e, *self.at, self.guard), bias, m.real(-math.inf))
        )

    def score(self, dot: Expr, added: Expr | None = None) -> tuple[Expr, Expr]:
        """Minus infinity where the key is hidden; and the score's slope by the dot product.

        A template that has stored what `added` gave can pass it, and the mask and the bias are not read.
        """
        view, m, let = self.view, self.e.math, self.e.writer.let
        if added is None:
            visible = view.visible(self.e, *self.at, self.guard)
            added = None if view.bias is None else view.of_pair(self.e, view.bias, self.at, self.guard)
        else:
            visible = m.both(self.e.writer.holds(self.guard), m.negate(m.equal(added, m.real(-math.inf))))
        slope = m.real(view.scale)
        if view.softcap:
            tangent = let(m.tanh(let(m.mul(dot, m.real(view.scale / view.softcap)))))
            score = m.mul(tangent, m.real(view.softcap))
            slope = m.mul(m.real(1) - m.mul(tangent, tangent), slope)
        else:
            score = m.mul(dot, slope)
        if view.bias is not None:
            score = score + added
        return let(m.select(visible, score, m.real(-math.inf))), slope

    def dropped(self, x: Expr) -> Expr:
        """A weight or its gradient, after dropout."""
        view, m, writer, (batch, head, query, key) = self.view, self.e.math, self.e.writer, self.at
        if not view.dropout:
            return x
        seed = view.of_pair(self.e, view.seeds, (batch, head, 0, 0), ALWAYS)

        def word_of(position: Index, side: int) -> Expr:
            name = view.seeds, head, position, side
            return writer.once(name, lambda: word(m, seed, writer.index(position), side))

        kept = is_kept(m, word_of(query, ROW), word_of(key, COLUMN), view.dropout)
        return writer.let(m.select(kept, m.mul(x, m.real(survivor_factor(view.dropout))), m.real(0)))
