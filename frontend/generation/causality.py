"""Proving that caches can stand for a model's past, and finding what they must hold.

An axis that runs along the text is needed in one of two roles: for a step's own positions, or for all so far.
The logits are needed for the first. Attention, or a sum along the text, needs its keys for the second. What
tokens decide and is needed so is cached. Such a sum must hide later positions, which `masking` checks.
"""

import math
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from ...ir.ops.axes import APART, Role
from ..analysis.traversal import fates
from ..sizes import Dim, names_in
from ..tensor import Tensor
from .model import VIEWS, LanguageModel, refusal


class Span(Enum):
    NEW = "new"
    PAST = "past"
    # The past, for a product that rounds it to the build's precision anyway.
    ROUNDED_PAST = "rounded past"


class Use(NamedTuple):
    """A node, with a span for each of its axes that runs along the text."""

    node: Tensor
    spans: tuple[Span, ...]


# For each such axis of an operand, the node's axis that takes its place, or the span that it is read for.
Links = tuple[int | Span, ...]
# Index i of an axis lies at position i // step % seq. One that is the same at all positions has no step.
_Steps = dict[int, Dim]
_STATEFUL = "write_state", "random", "grad"


class Causality:
    """`uses` has all that a step computes, operands first."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self._links: dict[Tensor, list[Links]] = {}
        needed, steps = {model.logits}, dict[Tensor, _Steps]()
        for node in reversed(model.nodes):
            if node in needed and not model.is_table(node):
                needed.update(model.operands(node))
        for node in filter(needed.__contains__, model.nodes):
            steps[node] = self._follow(node, steps)
        wanted: dict[Tensor, dict[tuple[Span, ...], None]] = {model.logits: {(Span.NEW,): None}}
        self.uses: list[Use] = []
        for node in filter(needed.__contains__, reversed(model.nodes)):
            found = [Use(node, spans) for spans in wanted[node]]
            if cached := [use for use in found if self.is_cached(use)]:
                found = [*cached, *{Use(node, (Span.NEW,)), *found}.difference(cached)]
            self.uses += found
            for arg, spans in (each for use in found for each in self.operands(use)):
                wanted.setdefault(arg, {})[spans] = None
        self.uses.reverse()

    def is_cached(self, use: Use) -> bool:
        """Not a view, which may repeat what it shows."""
        model, (node, spans) = self.model, use
        if node not in model.textual or len(spans) != 1 or spans == (Span.NEW,):
            return False
        return self._is_plain(node) and not (node._op in VIEWS and self._is_plain(model.operands(node)[0]))

    def _is_plain(self, x: Tensor) -> bool:
        return [x.shape[axis] for axis in self.model.axes_of_seq(x)] == [self.model.seq]

    def operands(self, use: Use) -> list[Use]:
        model, (node, spans) = self.model, use
        if self.is_cached(use):
            return [Use(node, (Span.NEW,))]
        if model.is_table(node):
            return []
        if node in model.routing.inner:
            if set(spans) - {Span.NEW}:
                raise refusal(node)
            return [Use(x, (Span.NEW,) * len(model.axes_of_seq(x))) for x in model.operands(node)]
        span_of, found = dict(zip(model.axes_of_seq(node), spans, strict=True)), []
        for arg, links in zip(model.operands(node), self._links[node], strict=True):
            own = [link if isinstance(link, Span) else span_of[link] for link in links]
            is_rounded = node._op == "matmul" and node not in model.graph._precise
            if len(own) == 1 and own != [Span.NEW] and node._op not in VIEWS:
                own = [Span.ROUNDED_PAST if is_rounded else Span.PAST]
            elif len(own) == 2:
                own = [span if span is Span.NEW else Span.PAST for span in own]
            looks_back = any(isinstance(link, Span) for link in links)
            if (len(own) == 2 and own.count(Span.NEW) != 1) or (looks_back and spans != (Span.NEW,)):
                raise refusal(node)
            found.append(Use(arg, tuple(own)))
        return found

    def looks_back(self) -> Iterator[Use]:
        """The attention among the text's tokens, and the sums and maxima along it."""
        for use in self.uses:
            links = (link for each in self._links.get(use.node, ()) for link in each)
            if not self.is_cached(use) and any(isinstance(link, Span) for link in links):
                yield use

    def is_self_attention(self, node: Tensor) -> bool:
        return node._op == "attention" and 2 in self.model.axes_of_seq(self.model.operands(node)[1])

    def _follow(self, node: Tensor, steps: dict[Tensor, _Steps]) -> _Steps:
        """Notes the node's links, and gives its steps."""
        model, op = self.model, node._op
        axes, args = model.axes_of_seq(node), model.operands(node)
        if model.is_table(node):
            return dict.fromkeys(axes, 1)
        if node in model.routing.inner and op not in _STATEFUL:
            return self._routed(node, steps)
        sized = () if op == "required" else tuple(x for key, x in node._attrs.items() if key != "shape")
        if op in _STATEFUL or names_in(sized) & names_in(model.seq) or len(axes) > 2:
            raise refusal(node)
        if not axes and not any(map(model.axes_of_seq, args)):
            self._links[node] = [()] * len(args)
            return {}
        if op == "reshape":
            self._links[node] = [tuple(axes)]
            return self._reshaped(node, args[0], steps[args[0]])
        if node is model.ids or model.is_table_slice(node):
            self._links[node] = [()] * len(args)
            if not self._is_plain(node) or (args and node._attrs["steps"][axes[0]] != 1):
                raise refusal(node)
            return {axes[0]: 1}
        links = self._attention_links(node) if self.is_self_attention(node) else self._axis_links(node)
        self._links[node], found = links, dict[int, Dim]()
        for x, own in zip(args, links, strict=True):
            for axis, link in zip(model.axes_of_seq(x), own, strict=True):
                step = steps[x].get(axis)
                if isinstance(link, int) and step and found.setdefault(link, step) != step:
                    raise refusal(node)
        linked = {link for own in links for link in own}
        if op not in ("full", "broadcast_to") and not linked.issuperset(axes):
            raise refusal(node)
        return found

    def _routed(self, node: Tensor, steps: dict[Tensor, _Steps]) -> _Steps:
        """Nothing else that depends on the length may be read there, since a step's rows start at 0."""
        model, routing = self.model, self.model.routing
        for x in set(model.operands(node)) - routing.inner:
            fits = steps[x] == {0: routing.edges[x]} if x in routing.edges else x not in model.timed
            if not fits:
                raise refusal(node)
        return {0: routing.edges[node]} if node in routing.edges else {}

    def _reshaped(self, node: Tensor, x: Tensor, steps: _Steps) -> _Steps:
        before, after, found = self.model.axes_of_seq(x), self.model.axes_of_seq(node), {}
        if len(before) != len(after):
            raise refusal(node)
        for source, axis in zip(before, after, strict=True):
            stride = steps.get(source, 1) * math.prod(x.shape[source + 1 :])
            inner = math.prod(node.shape[axis + 1 :])
            if stride % inner != 0 or node.shape[axis] * inner % (stride * self.model.seq) != 0:
                raise refusal(node)
            found[axis] = stride // inner
        return found

    def _attention_links(self, node: Tensor) -> list[Links]:
        """It keeps caches of its own, so it needs only the new keys and values."""
        model, args = self.model, self.model.operands(node)
        if not all(model.axes_of_seq(x) == [2] and self._is_plain(x) for x in args[:3]):
            raise refusal(node)
        extras = (tuple(2 if axis == 2 else Span.PAST for axis in model.axes_of_seq(x)) for x in args[3:])
        return [(2,), (Span.NEW,), (Span.NEW,), *extras]

    def _axis_links(self, node: Tensor) -> list[Links]:
        model, args, axes = self.model, self.model.operands(node), self.model.axes_of_seq(node)
        sums, links = node._op in ("sum", "max", "matmul") and len(axes) == 1, []
        for x, each in zip(args, fates(node, args), strict=True):
            own, along = list[int | Span](), model.axes_of_seq(x)
            for axis, fate in enumerate(each):
                if axis in along and fate.role is Role.REDUCED and sums and x.shape[axis] == model.seq:
                    own.append(Span.PAST)
                elif axis in along or fate.to in axes:
                    if fate.to is None or fate.to not in axes or fate.role not in APART:
                        raise refusal(node)
                    own += [fate.to] * (axis in along)
            links.append(tuple(own))
        return links
