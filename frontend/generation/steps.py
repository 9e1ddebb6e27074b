"""The graphs of a step: a language model's, copied for a few positions, with caches for the earlier ones."""

import functools

import numpy as np

from ...ir.ops.base import with_size
from ..analysis.traversal import source_of
from ..graph import Graph
from ..sizes import Dims, substitute
from ..tensor import Tensor
from . import one_token
from .caches import Caches
from .causality import Causality, Span, Use
from .copying import copy_of, made_like
from .encoder import TURN, Encoder
from .masking import Masking
from .one_token import Scoring
from .state import POSITION, TOKENS, finished, kept
from .tables import Tables, query_and_key


class Steps:
    """For texts of up to `length` tokens, in caches of `capacity`. Products take operands of `dtype`."""

    def __init__(
        self, causality: Causality, encoder: Encoder, batch: int, length: int, capacity: int, dtype: str
    ) -> None:
        self.causality, self.encoder, self.dtype = causality, encoder, dtype
        self.batch, self.length, self.capacity = batch, length, capacity
        self.tables = Tables(causality, batch, length)
        self.masking = Masking(causality, self.tables)
        self.masking.check()

    def prompt_graph(self, count: int) -> Graph:
        """Puts the next `count` tokens in the caches. It computes nothing that only logits need."""
        step = _Step(self, count)
        moved = step.position + count
        return finished(step.g, spare=step.caches.written(step.g._write_state(moved, step.position, moved)))

    def token_graph(self) -> Graph:
        """Reads one token of each row, and gives the scores of the next."""
        step = self._token_step
        return finished(step.g, scores=step.caches.written(step.logits), following=step.position + 1)

    def cache_bytes(self) -> dict[str, int]:
        return self._token_step.caches.nbytes

    @functools.cached_property
    def _token_step(self) -> "_Step":
        return _Step(self, 1)


class _Step:
    """The model at `count` positions from the stored one on. Any past the length have no effect."""

    def __init__(self, steps: Steps, count: int) -> None:
        self._steps, self._count, self._length = steps, count, steps.length
        self._causality, self._model = steps.causality, steps.causality.model
        self._sizes = self._model.sizes(steps.batch, steps.length)
        self._own_sizes = self._model.sizes(steps.batch, count)
        self.g = g = Graph()
        self.position = kept(g, POSITION, (), "int32")
        self.caches = Caches(g, self.position, steps.length, steps.capacity)
        self._new = g.minimum(g._iota(count) + self.position, steps.length - 1)
        self._copies: dict[Use, Tensor] = {}
        for use in self._causality.uses:
            if use.node in self._model.timed or use.node not in self._model.sourced:
                made_like(g, use.node)
                self._copies[use] = self._copy(use)
        self.logits = self._copies[Use(self._model.logits, (Span.NEW,))]

    def _shape(self, use: Use) -> Dims:
        spans = dict(zip(self._model.axes_of_seq(use.node), use.spans, strict=True))
        return tuple(
            substitute(size, self._own_sizes if spans.get(axis) is Span.NEW else self._sizes)
            for axis, size in enumerate(use.node.shape)
        )

    def _copy(self, use: Use) -> Tensor:
        g, model, (node, spans) = self.g, self._model, use
        axes, uses, encoder = model.axes_of_seq(node), self._causality.operands(use), self._steps.encoder
        if self._causality.is_cached(use):
            dtype = self._steps.dtype if spans == (Span.ROUNDED_PAST,) else node.dtype
            return self.caches.add(self._copies[uses[0]], axes[0], dtype).filled
        if model.is_table(node):
            return g._broadcast(self._looked_up(use), self._shape(use))
        if node is model.ids:
            tokens = kept(g, TOKENS, (self._length, self._steps.batch), "int32")
            return g.transpose(self._rows(tokens, 0, Span.NEW))
        args = [
            encoder.read(g, form) if (form := encoder.form(node, place)) else self._copies[each]
            for place, each in enumerate(uses)
        ]
        if model.is_table_slice(node):
            whole = substitute(node.shape, self._sizes)
            return self._rows(copy_of(g, model.graph, node, args, whole, self._sizes), axes[0], spans[0])
        if node._op == "checked" and self._always_passes(node):
            return args[0]
        if self._causality.is_self_attention(node):
            with g._precise_if(node in model.graph._precise):
                return self._self_attention(node, args, uses[3:])
        if node._op == "attention" and axes == [2] and args[0].shape[2] == 1:
            scoring = Scoring(node._attrs["scale"], node._attrs.get("softcap"), 0, args[3:])
            return one_token.to_others(g, args[0], args[1], _turned(g, args[2]), scoring)
        sizes = self._own_sizes if node in model.routing.inner else self._sizes
        return copy_of(g, model.graph, node, args, self._shape(use), sizes)

    def _always_passes(self, check: Tensor) -> bool:
        """The host checks the prompt, and the model chooses the other tokens from its vocabulary."""
        model, low, high = self._model, check._attrs["low"], check._attrs["high"]
        is_text = source_of(model.graph, model.operands(check)[0]) is model.ids
        return is_text and isinstance(high, int) and low <= 0 and high >= model.vocabulary

    def _rows(self, table: Tensor, axis: int, span: Span) -> Tensor:
        is_taken = span is Span.NEW and table.shape[axis] > 1
        return self.g._emit("take", table, self._new, axis=axis) if is_taken else table

    def _constant(self, values: np.ndarray) -> Tensor:
        g = self.g
        return (
            g._full(values.item(), values.dtype.name, values.shape)
            if values.size == 1
            else g.constant(values)
        )

    def _looked_up(self, use: Use) -> Tensor:
        g, tables, axes = self.g, self._steps.tables, self._model.axes_of_seq(use.node)
        ahead, by_distance = tables.pairs(use) if len(axes) == 2 else (None, None)
        if by_distance is None:
            x = self._constant(tables.whole(use.node))
            for axis, span in zip(axes, use.spans, strict=True):
                x = self._rows(x, axis, span)
            return x
        behind = self._new[:, None] - g._iota(self._length)
        x = g._emit("take", g.constant(by_distance), g.maximum(behind, 0), axis=by_distance.ndim - 1)
        if ahead is not None:
            x = g.where(behind < 0, g._full(ahead, x.dtype), x)
        rank, places = len(x.shape), query_and_key(axes, use)
        order = [*(axis for axis in range(rank) if axis not in places), *places]
        return g.transpose(x, tuple(map(order.index, range(rank))))

    def _self_attention(self, node: Tensor, args: list[Tensor], extras: list[Use]) -> Tensor:
        g, attrs, (q, k, v) = self.g, node._attrs, args[:3]
        windows = [self._steps.masking.window(each) for each in extras]
        left = [x for x, window in zip(args[3:], windows, strict=True) if window is None]
        window = min(filter(None, (attrs["window"], *windows)), default=0)
        scoring = Scoring(attrs["scale"], attrs.get("softcap"), window, left)
        if (fewer := [_unrepeated(g, k), _unrepeated(g, v)])[0].shape[1] == fewer[1].shape[1]:
            k, v = fewer
        dtype, v = "float32" if node in self._model.graph._precise else self._steps.dtype, _turned(g, v)
        keys, values = self.caches.add(k, 2, dtype), self.caches.add(v, 3, dtype)
        if self._count == 1:
            return one_token.to_past(g, q, (keys.old, k), (values.old, v), self.position, scoring)
        mask, bias = (next((x for x in left if x.dtype == kind), None) for kind in ("bool", "float32"))
        k, v, scale, softcap = keys.filled, _turned(g, values.filled), scoring.scale, scoring.softcap
        return g.attention(
            q, k, v, True, window or None, mask, scale, self.position, bias=bias, softcap=softcap
        )


def _turned(g: Graph, x: Tensor) -> Tensor:
    return x._args[0] if x._op == "transpose" and x._attrs["axes"] == TURN else g.transpose(x, TURN)


def _unrepeated(g: Graph, x: Tensor) -> Tensor:
    """The heads that were each repeated in place to give those of `x`, or else `x`."""
    spread = x
    while spread._op == "reshape":
        spread = spread._args[0]
    if spread._op != "broadcast_to" or (*spread.shape[:1], *spread.shape[3:]) != (x.shape[0], *x.shape[2:]):
        return x
    (few,) = spread._args
    is_repeat = few.shape == with_size(spread.shape, 2, 1)
    return g.reshape(few, with_size(x.shape, 1, few.shape[1])) if is_repeat else x
