"""A kernel's anchor in the terms that a template iterates over."""

import math

from ...ir.kernel import Kernel
from ...ir.ops.attention_extras import extras_of
from ...ir.ops.packed_masks import PACKED, without_packed
from . import channels_first, channels_last
from .contraction import Contraction
from .evaluator import Evaluator, merge_axes
from .grouped import GroupedMatmul, GroupedWeightGradient
from .index import Guard, Index, at_least, below, flatten, unflatten
from .writer import Expr


class Reduction:
    """`rows` independent reductions of `length` elements each.

    stages       the reductions, in groups that can share a sweep; each needs the results of earlier ones
    inner        whether memory runs along the reduced elements, rather than along the rows
    run          how many of those lie side by side
    """

    def __init__(self, kernel: Kernel) -> None:
        shape, axes = kernel.swept.shape, kernel.nodes[kernel.reductions[0]].attr["axes"]
        self._runs = merge_axes(shape, [axis in axes for axis in range(len(shape))])
        self.length = math.prod(size for size, reduced in self._runs if reduced)
        self.rows = kernel.domain.size // self.length
        self.inner = not self._runs or self._runs[-1][1]
        self.run = self._runs[-1][0] if self._runs else 1
        depth: dict[int, int] = {}
        for n in kernel.reductions:
            depth[n] = max((depth[other] + 1 for other in kernel.sources[n] & depth.keys()), default=0)
        self.stages = [[n for n in depth if depth[n] == stage] for stage in range(max(depth.values()) + 1)]
        sizes = [kernel.nodes[n].type.size for n in kernel.outputs]
        self.row_outputs = [output for output, size in enumerate(sizes) if size == self.rows]
        self.full_outputs = [output for output, size in enumerate(sizes) if size != self.rows]

    def position(self, row: Index, step: Index) -> Index:
        """Where a row's element lies in the reductions' operands, and in the full outputs."""
        digits = {
            mark: iter(unflatten(index, [size for size, reduced in self._runs if reduced == mark]))
            for mark, index in ((False, row), (True, step))
        }
        return flatten((next(digits[reduced]) for _, reduced in self._runs), [size for size, _ in self._runs])


class Lines:
    """An anchor's result as [outer, length, inner] around its `axis`: `count` lines of `length` elements."""

    def __init__(self, kernel: Kernel) -> None:
        shape, axis = kernel.domain.shape, kernel.nodes[kernel.anchors[0]].attr["axis"]
        self.outer, self.inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        self.count, self.length = self.outer * self.inner, shape[axis]


def contraction_of(kernel: Kernel) -> Contraction:
    is_last = "channels_last" in kernel.nodes[kernel.anchors[0]].attr
    return (channels_last.CONVOLUTIONS if is_last else _CONTRACTIONS)[kernel.name](kernel)


class _Matmul(Contraction):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        *batch, self.m, self.n = self.node.type.shape
        self.batch, self.k = math.prod(batch), self.shapes[0][-1]

    def a(self, e: Evaluator, batch: Index, m: Index, k: Index, guard: Guard) -> Expr:
        return e.masked(self.left, flatten((batch, m, k), (self.batch, self.m, self.k)), guard)

    def b(self, e: Evaluator, batch: Index, n: Index, k: Index, guard: Guard) -> Expr:
        return e.masked(self.right, flatten((batch, k, n), (self.batch, self.k, self.n)), guard)


_CONTRACTIONS: dict[str, type[Contraction]] = {
    "matmul": _Matmul,
    "grouped_matmul": GroupedMatmul,
    "grouped_weight_grad": GroupedWeightGradient,
    **channels_first.CONVOLUTIONS,
}


class Attention:
    """The operands (as nodes) and sizes of an attention kernel.

    anchors    the node of each result that the kernel makes, by its name
    outputs    for each of those names, the outputs that follow its order
    owns_keys  whether the results have a row for each key, and not for each query
    sharing    the heads of queries for each head of keys
    """

    def __init__(self, kernel: Kernel) -> None:
        node = kernel.nodes[kernel.anchors[0]]
        self.anchors = {kernel.nodes[n].name: n for n in kernel.anchors}
        self.forward = node.op == "attention"
        self.owns_keys = node.op == "attention_dkv"
        self.q, self.k, self.v, *rest = node.args
        if not self.forward:
            self.gradient, self.lse, self.delta, *rest = rest
        self.words: int | None = rest[-2] if PACKED in node.attr else None
        self.skips: int | None = rest[-1] if PACKED in node.attr else None
        rest = list(without_packed(rest, node.attr))
        self.mask, self.bias, self.seeds = extras_of(rest, [kernel.nodes[n].type.dtype for n in rest])
        self.lse_parts = 1 if self.bias is None else 2
        self.softcap, self.dropout = (node.attr.get(name, 0.0) for name in ("softcap", "dropout"))
        self.scale, self.causal, self.window = (node.attr[name] for name in ("scale", "causal", "window"))
        self.batch, self.heads, self.queries, self.dim = kernel.nodes[self.q].type.shape
        _, self.kv_heads, self.keys, self.value_dim = kernel.nodes[self.v].type.shape
        self.sharing = self.heads // self.kv_heads
        follows = [min(kernel.sources[n], default=kernel.anchors[0]) for n in kernel.outputs]
        self.outputs = {
            name: [output for output, anchor in enumerate(follows) if anchor == n]
            for name, n in self.anchors.items()
        }

    def visible(
        self, e: Evaluator, batch: Index, head: Index, query: Index, key: Index, guard: Guard
    ) -> Expr:
        """Whether the query attends to the key. False where the guard fails."""
        guard = self.in_reach(query, key, guard)
        if self.mask is None:
            return e.writer.holds(guard)
        return self.of_pair(e, self.mask, (batch, head, query, key), guard)

    def in_reach(self, query: Index, key: Index, guard: Guard) -> Guard:
        """With what `causal` and `window` ask."""
        ahead = key - query
        if self.causal:
            guard |= below(ahead, 1)
        if self.window:
            guard |= below(ahead, self.window) | at_least(ahead, 1 - self.window)
        return guard

    def of_pair(self, e: Evaluator, n: int, at: tuple[Index | int, ...], guard: Guard) -> Expr:
        """The mask, bias or seed at (batch, head, query, key). Zero where the guard fails."""
        return e.at(n, at[4 - len(e.kernel.nodes[n].type.shape) :], guard)
