"""A fused kernel as plain, hashable data: what fusion may make and what the templates must accept.

A kernel has at most one kind of anchor: any number of reductions of one shape over the same axes, or the
results of one call of another anchor. Each result is a node and an anchor of its own. The rules:

- Whatever does not depend on an anchor is free: any mix of generators, pointwise and movement operators.
  It is computed on demand at any index, which makes it a prologue where an anchor reads it.
- What depends on an anchor keeps that anchor's row-major order: pointwise operators and reshapes of the same
  size only. It depends on one anchor alone, except among reductions.
- Among reductions a value is per row (the size of their results) or full (the size of their operands).
  A per-row value in the results' shape may be broadcast to the operands' shape, and be reduced again.
- A free output has the size of the kernel's domain, or among reductions that of their results.
- On a GPU, float reductions may also follow a contraction, over the rows of the shape that `in_runs` gives.
  Its result is then one of their full values.
- A kernel that is a whole trip of a loop may instead be a short product, as ir/short_products.py has it.
"""

import functools
import hashlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .ops import ANCHORS, OPS, Kind
from .ops.base import RESULT, for_result
from .ops.contraction import in_runs
from .short_products import ShortProduct, short_product
from .support.errors import CompileError
from .types import TensorType, with_rank


class Node(NamedTuple):
    op: str
    args: tuple[int, ...]
    attrs: tuple[tuple[str, Any], ...]
    type: TensorType

    @property
    def kind(self) -> Kind:
        return OPS[self.op].kind

    @property
    def attr(self) -> dict[str, Any]:
        return dict(self.attrs)

    @property
    def name(self) -> str:
        """The operator's, or the result's own where there are several."""
        return OPS[self.op].result_name(self.attr)


class TrueSize(NamedTuple):
    """`scale` times element `name` of the true sizes, plus `offset`."""

    name: int
    scale: int = 1
    offset: int = 0


class Span(NamedTuple):
    """A position is beyond it if its digit, `position // stride % extent`, is `size` or more."""

    stride: int
    extent: int
    size: TrueSize

    @property
    def period(self) -> int:
        return self.stride * self.extent


class Skips(NamedTuple):
    """Work that a template may leave out, beyond any one of the Spans. The true sizes are then input 0.

    rows   Zeros may be stored in every output, and a matmul's sums may be zero. They count a matmul's rows
           through all its batches, the results of reductions, or the elements of a kernel with no anchor.
    terms  Along a matmul's inner axis: both operands are zero.
    """

    rows: tuple[Span, ...] = ()
    terms: tuple[Span, ...] = ()


@dataclass(frozen=True, eq=False)
class Kernel:
    """`nodes` is in order of definition, and its first `inputs` entries are loads (op "slot").

    A kernel's operands are its inputs followed by its outputs. Each is a whole row-major buffer.

    Planning gives `settled` to a trip that is a short product: the inputs whose writers have finished before
    any kernel that this one waits for began its work.
    """

    nodes: tuple[Node, ...]
    inputs: int
    outputs: tuple[int, ...]
    skips: Skips = field(default_factory=Skips)
    settled: tuple[int, ...] | None = None

    @functools.cached_property
    def digest(self) -> str:
        """Results go by name, so that a tuning record outlasts a change in how operators group them."""
        named = tuple(
            node._replace(op=node.name, attrs=tuple(pair for pair in node.attrs if pair[0] != RESULT))
            if OPS[node.op].results
            else node
            for node in self.nodes
        )
        parts = named, self.inputs, self.outputs, *[self.skips] * any(self.skips)
        parts += (self.settled,) * (self.settled is not None)
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    @property
    def key(self) -> str:
        """Its name in tuning records."""
        return self.digest[:16]

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and other.digest == self.digest

    @functools.cached_property
    def anchors(self) -> tuple[int, ...]:
        """Reductions come last."""
        others = (n for n, node in enumerate(self.nodes) if node.kind in ANCHORS and n not in self.reductions)
        return *others, *self.reductions

    @functools.cached_property
    def reductions(self) -> tuple[int, ...]:
        return tuple(n for n, node in enumerate(self.nodes) if node.kind is Kind.REDUCE)

    @property
    def swept(self) -> TensorType:
        """The operand of the reductions."""
        return self.nodes[self.nodes[self.reductions[0]].args[0]].type

    @property
    def kind(self) -> Kind:
        return self.nodes[self.anchors[0]].kind if self.anchors else Kind.POINTWISE

    @property
    def name(self) -> str:
        return self.nodes[self.anchors[0]].name if self.anchors else "pointwise"

    @functools.cached_property
    def operands(self) -> tuple[TensorType, ...]:
        return tuple(self.nodes[n].type for n in (*range(self.inputs), *self.outputs))

    @property
    def domain(self) -> TensorType:
        """What the kernel iterates over."""
        if not self.anchors:
            return self.nodes[self.outputs[0]].type
        return self.swept if self.kind is Kind.REDUCE else self.nodes[self.anchors[0]].type

    @functools.cached_property
    def sources(self) -> tuple[frozenset[int], ...]:
        """For each node, the anchors that it is or depends on."""
        found: list[frozenset[int]] = []
        for n, node in enumerate(self.nodes):
            found.append(frozenset([n] if node.kind in ANCHORS else []).union(*(found[a] for a in node.args)))
        return tuple(found)

    @functools.cached_property
    def short_product(self) -> ShortProduct | None:
        return short_product(self.nodes, self.outputs)

    def may_overwrite(self, input: int, output: int) -> bool:
        """Whether output number `output` can share its memory with input number `input`.

        It can if each element of the input is read only where the same element of the output is made, or by
        a reduction. Templates promise to do that in one thread, with the loads before the stores, and to
        finish a row's reductions before they store any of it.
        """
        size, target = self.nodes[input].type.size, self.outputs[output]
        made = self.nodes[target].type
        if (size, self.nodes[input].type.nbytes) != (made.size, made.nbytes):
            return False
        reached = {input}
        for n, node in enumerate(self.nodes):
            reduces = node.kind is Kind.REDUCE and node.type.size < size
            if reached.intersection(node.args) and not reduces:
                if not _keeps_order(node) or node.type.size != size:
                    return False
                reached.add(n)
        # The results of one call are stored in separate sweeps.
        apart = self.kind is Kind.ATTENTION or len(self.anchors) > len(self.reductions) + 1
        others = (n for n in self.outputs if n in reached)
        return not apart or all(self.sources[n] == self.sources[target] for n in others)

    def verify(self) -> None:
        problem = self._anchor_problem() or self._order_problem() or self._output_problem()
        if problem and not self.short_product:
            raise CompileError(f"illegal kernel: {problem}\n" + "\n".join(map(str, enumerate(self.nodes))))

    def _anchor_problem(self) -> str | None:
        if any(node.kind in (Kind.LEAF, Kind.MARKER, Kind.COLLECTIVE) for node in self.nodes[self.inputs :]):
            return "it holds a constant, a marker or a collective"
        reductions = [self.nodes[n] for n in self.reductions]
        anchors = [self.nodes[n] for n in self.anchors if n not in self.reductions]
        if len({(self.nodes[each.args[0]].type.shape, each.attrs) for each in reductions}) > 1:
            return "its reductions differ in shape or axes"
        if reductions and len(anchors) == 1:
            runs = in_runs(anchors[0].op, anchors[0].attr, anchors[0].type.shape)
            fits = self.swept.shape == runs and all(
                (each.attr["axes"], each.type.dtype) == ((1,), "float32") for each in reductions
            )
            return None if fits else "its reductions do not fit its other anchor's tiles"
        calls = {(each.op, each.args, repr(for_result(each.attr))) for each in anchors}
        one_call = len(calls) == 1 and len(set(anchors)) == len(anchors)
        return "it has several anchors" if len(anchors) > 1 and (reductions or not one_call) else None

    def _order_problem(self) -> str | None:
        for n, node in enumerate(self.nodes):
            if node.kind is Kind.REDUCE:
                continue
            if len(self.sources[n]) > 1 and not self.reductions:
                return f"node {n} mixes anchors"
            for arg in (self.nodes[a].type for a in node.args if self.sources[a]):
                same = (_keeps_order(node) or node.op == "broadcast_to") and arg.size == node.type.size
                if not same and not self._spreads_row(node, arg):
                    return f"node {n} leaves its anchor's order"
        return None

    def _spreads_row(self, node: Node, arg: TensorType) -> bool:
        if not self.reductions or (node.kind is not Kind.POINTWISE and node.op != "broadcast_to"):
            return False
        row = self.nodes[self.reductions[0]].type.shape
        return node.type.shape == self.swept.shape and with_rank(arg.shape, len(row)) == row

    def _output_problem(self) -> str | None:
        sizes = {self.domain.size, *(self.nodes[n].type.size for n in self.reductions)}
        free = (self.nodes[n].type.size for n in self.outputs if not self.sources[n])
        return "an output does not fit the domain" if not sizes.issuperset(free) else None


def _keeps_order(node: Node) -> bool:
    return node.kind is Kind.POINTWISE or node.op == "reshape"


# Independent kernels that share one launch. Its operands are theirs, one kernel after another.
Launch = tuple[Kernel, ...]
