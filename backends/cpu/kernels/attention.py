"""Attention and its gradients, a block of scores at a time.

A task owns a block of queries (of keys, for dk and dv) and streams the other side past it. What it owns
lies along the lanes, so a softmax needs no work across lanes and no two tasks add to the same element.
"""

import functools
import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel
from ...settings import nearest_first
from ...tir.attention_pairs import Pair
from ...tir.index import ALWAYS, Guard, Index, at_least, below, flatten, unflatten
from ...tir.views import Attention
from ...tir.writer import Expr
from .axes import Axis, Block, Place
from .frame import Frame
from .routines import Matrix, multiply, transpose


@dataclass(frozen=True)
class Settings:
    """A task owns `owned` positions, and meets `streamed` of the other side's at a time."""

    owned: int = 64
    streamed: int = 48

    def emit(self, kernel: Kernel, f: Frame) -> None:
        f.work = work(kernel)
        view = Attention(kernel)
        if view.forward:
            _Task(f, view, self, owns_queries=True).forward()
        elif "attention_dq" in view.anchors:
            _Task(f, view, self, owns_queries=True).query_gradient()
        else:
            _Task(f, view, self, owns_queries=False).key_gradients()


def work(kernel: Kernel) -> float:
    view = Attention(kernel)
    return view.batch * view.heads * view.queries * view.keys * (view.dim + view.value_dim + 20)


def default(kernel: Kernel, spec: DeviceSpec) -> Settings:
    return Settings()


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[Settings]:
    view = Attention(kernel)
    longest = max(view.queries, view.keys)
    found = (
        Settings(owned, streamed)
        for owned in (16, 32, 64, 128, 256)
        for streamed in (16, 32, 48, 96, 144, 192)
        if owned < 2 * max(longest, 64) and streamed < 2 * max(longest, 48)
    )
    return nearest_first(Settings(), found)


class _Task:
    def __init__(self, f: Frame, view: Attention, settings: Settings, owns_queries: bool) -> None:
        self.f, self.w, self.m, self.view, self.owns_queries = f, f.w, f.math, view, owns_queries
        own, other = (view.queries, view.keys) if owns_queries else (view.keys, view.queries)
        self.own_axis = Axis(f.w, own, own, settings.owned)
        self.other_axis = Axis(f.w, other, other, settings.streamed)
        grid = view.batch, view.heads if owns_queries else view.kv_heads, self.own_axis.blocks
        self.batch, self.head, number = unflatten(f.task(math.prod(grid)), grid)
        self.own = self.own_axis.block(number)
        self._added: Matrix | None = None

    def forward(self) -> None:
        view, w, m, own = self.view, self.w, self.m, self.own
        wants_values = "attention" in view.anchors
        queries, kv_head = self._owned(view.q), self.head // view.sharing
        peaks, totals = self._filled(view.lse_parts, -math.inf), self._filled(1, 0)
        result = self._filled(view.value_dim, 0)
        with self._stream(self.head) as keys:
            scores = self._product(self._operand(view.k, kv_head, keys), queries, keys, view.dim)
            with own.walk(vectors=True) as q:
                running, before = w.array(1, f"float32x{w.lanes}"), peaks[0, q.local]
                running[0] = before
                with keys.walk(vectors=False) as k:
                    score, _ = self._score(scores, self.head, k, q)
                    scores[k.local, q.local] = score
                    running[0] = m.maximum(score, running[0])
                peaks[0, q.local] = running[0]
                shift = self._finite(running[0])
                decay = w.let(m.exp(before - shift))
                running[0] = w.wide(m.real(0))
                with keys.walk(vectors=False) as k:
                    weight = w.let(m.exp(scores[k.local, q.local] - shift))
                    scores[k.local, q.local] = self._pair(self.head, k, q).dropped(weight)
                    running[0] += weight
                totals[0, q.local] = m.fma(totals[0, q.local], decay, running[0])
                with w.loop(view.value_dim) as d:
                    result[d, q.local] = m.mul(result[d, q.local], decay)
            if wants_values:
                self._accumulate(result, self._operand(view.v, kv_head, keys), scores, keys, view.value_dim)
        with own.walk(vectors=True) as q:
            total = totals[0, q.local]
            total = w.let(m.select(m.equal(total, m.real(0)), m.real(1), total))
            peak, above = self._finite(peaks[0, q.local]), m.log(total)
            for number, part in enumerate([peak + above] if view.lse_parts == 1 else [peak, above]):
                peaks[number, q.local] = part
            with w.loop(view.value_dim) as d:
                result[d, q.local] = m.div(result[d, q.local], total)
        self._finish("attention", result)
        self._finish("attention_lse", peaks)

    def query_gradient(self) -> None:
        view, kv_head = self.view, self.head // self.view.sharing
        queries, gradient = self._owned(view.q), self._owned(view.gradient)
        result = self._filled(view.dim, 0)
        with self._stream(self.head) as keys:
            k_block = self._operand(view.k, kv_head, keys)
            scores = self._product(k_block, queries, keys, view.dim)
            slopes = self._product(self._operand(view.v, kv_head, keys), gradient, keys, view.value_dim)
            with self.own.walk(vectors=True) as q:
                *lse, delta = self._statistics(self.head, q)
                with keys.walk(vectors=False) as k:
                    self._differentiate(scores, slopes, self.head, k, q, lse, delta)
            self._accumulate(result, k_block, slopes, keys, view.dim)
        self._finish("attention_dq", result)

    def key_gradients(self) -> None:
        view = self.view
        keys, values = self._owned(view.k), self._owned(view.v)
        dk, dv = self._filled(view.dim, 0), self._filled(view.value_dim, 0)
        with self.w.loop(view.sharing) as member, self._stream(self.head * view.sharing + member) as queries:
            head = self.head * view.sharing + member
            q_block, g_block = (self._operand(n, head, queries) for n in (view.q, view.gradient))
            scores = self._product(q_block, keys, queries, view.dim)
            slopes = self._product(g_block, values, queries, view.value_dim)
            with queries.walk(vectors=False) as q:
                *lse, delta = self._statistics(head, q)
                with self.own.walk(vectors=True) as k:
                    self._differentiate(scores, slopes, head, q, k, lse, delta)
            if "attention_dk" in view.anchors:
                self._accumulate(dk, q_block, slopes, queries, view.dim)
            if "attention_dv" in view.anchors:
                self._accumulate(dv, g_block, scores, queries, view.value_dim)
        self._finish("attention_dk", dk)
        self._finish("attention_dv", dv)

    @contextmanager
    def _stream(self, head: Index) -> Iterator[Block]:
        """Each block of the other side that is not wholly hidden."""
        with self.w.loop(self.other_axis.blocks) as number:
            other = self.other_axis.block(number)
            queries, keys = (self.own, other) if self.owns_queries else (other, self.own)
            least_ahead = keys.start - (queries.start + queries.size - 1)
            most_ahead = keys.start + keys.size - 1 - queries.start
            guard: Guard = below(least_ahead, 1) if self.view.causal else ALWAYS
            if self.view.window:
                guard |= below(least_ahead, self.view.window) | at_least(most_ahead, 1 - self.view.window)
            with self.w.when(guard), self.w.when(self._read_masks(head, queries, keys)):
                yield other

    def _read_masks(self, head: Index, queries: Block, keys: Block) -> Guard | Expr:
        """Keeps what the mask and the bias add to a block of scores. Gives whether any of them is visible."""
        view, w, m = self.view, self.w, self.m
        if view.mask is None and view.bias is None:
            return ALWAYS
        self._added = added = self.f.matrix(queries.axis.size, keys.axis.room)
        highest = w.array(1, f"float32x{w.lanes}")
        highest[0] = w.wide(m.real(-math.inf))
        with queries.walk(vectors=False) as q, keys.walk(vectors=True) as k:
            value = w.wide(Pair(view, self.f.e, (self.batch, head, q.index, k.index), k.guard).added())
            added[q.local, k.local] = value
            highest[0] = m.maximum(value, highest[0])
        if self.owns_queries:
            self._added = self.f.matrix(keys.axis.size, queries.axis.room)
            transpose(self._added, added, queries.size, keys.size)
        return m.negate(m.equal(m.across("max", highest[0]), m.real(-math.inf)))

    def _features(self, n: int) -> Block:
        size = self.f.kernel.nodes[n].type.shape[3]
        return Axis(self.w, size, size, size + self.w.lanes).block(Index())

    def _operand(self, n: int, head: Index, positions: Block) -> Matrix:
        """[position, feature]"""
        features = self._features(n)
        block = self.f.matrix(positions.axis.size, features.axis.room)
        self.f.fill(
            block, positions, features, lambda i, d, guard: self.f.e.at(n, (self.batch, head, i, d), guard)
        )
        return block

    def _owned(self, n: int) -> Matrix:
        """[feature, position]"""
        size = self._features(n).axis.size
        block = self.f.matrix(size, self.own_axis.room)
        transpose(block, self._operand(n, self.head, self.own), self.own.size, size)
        return block

    def _filled(self, rows: int, value: float) -> Matrix:
        block = self.f.matrix(rows, self.own_axis.room)
        with self.w.loop(rows) as i, self.own.walk(vectors=True) as j:
            block[i, j.local] = self.m.real(value)
        return block

    def _product(self, streamed: Matrix, owned: Matrix, other: Block, features: int) -> Matrix:
        product = self.f.matrix(self.other_axis.size, self.own_axis.room)
        multiply(product, streamed, owned, other.size, self.own.size, features)
        return product

    def _accumulate(
        self, total: Matrix, streamed: Matrix, weights: Matrix, other: Block, features: int
    ) -> None:
        multiply(total, streamed.transposed, weights, features, self.own.size, other.size, add=1)

    def _pair(self, head: Index, other: Place, own: Place) -> Pair:
        query, key = (own, other) if self.owns_queries else (other, own)
        return Pair(self.view, self.f.e, (self.batch, head, query.index, key.index), own.guard)

    def _score(self, dots: Matrix, head: Index, other: Place, own: Place) -> tuple[Expr, Expr]:
        where = other.local, own.local
        return self._pair(head, other, own).score(dots[where], self._added[where] if self._added else None)

    def _finite(self, peak: Expr) -> Expr:
        """Zero for a query that has seen no key."""
        return self.w.let(self.m.select(self.m.equal(peak, self.m.real(-math.inf)), self.m.real(0), peak))

    def _statistics(self, head: Index, query: Place) -> list[Expr]:
        """The parts of the log-sum-exp, and the delta."""
        wanted = [*((self.view.lse, part) for part in range(self.view.lse_parts)), (self.view.delta, 0)]
        return [self.f.e.at(n, (self.batch, head, query.index, part), query.guard) for n, part in wanted]

    def _differentiate(
        self,
        scores: Matrix,
        slopes: Matrix,
        head: Index,
        other: Place,
        own: Place,
        lse: list[Expr],
        delta: Expr,
    ) -> None:
        """Turns scores into weights, and the weights' gradient into that of q @ k."""
        m, where, pair = self.m, (other.local, own.local), self._pair(head, other, own)
        score, slope = self._score(scores, head, other, own)
        weight = self.w.let(m.exp(functools.reduce(operator.sub, lse, score)))
        scores[where] = pair.dropped(weight)
        slopes[where] = m.mul(m.mul(weight, slope), pair.dropped(slopes[where]) - delta)

    def _finish(self, name: str, result: Matrix) -> None:
        if name not in self.view.anchors:
            return
        anchor = self.view.anchors[name]
        features, shape = self._features(anchor), self.f.kernel.nodes[anchor].type.shape
        wide, rows = shape[3] > 1, result.transposed
        if wide:
            rows = self.f.matrix(self.own_axis.size, features.axis.room)
            transpose(rows, result, shape[3], self.own.size)
        with self.own.walk(vectors=not wide) as i, features.walk(vectors=wide) as d:
            self.f.e.hold({anchor: rows[i.local, d.local]})
            position = flatten((self.batch, self.head, i.index, d.index), shape)
            self.f.finish(self.view.outputs[name], position, i.guard | d.guard)
