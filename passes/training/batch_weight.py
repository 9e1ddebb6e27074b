"""How much one batch counts when several make one update, so that the update is the larger batch's.

Lowering has marked the loss's terms. Where one weight serves them all, it becomes the result BATCH_WEIGHT.
Otherwise each term is scaled to its part of the whole, and the batches' gradients are added.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping

from ...ir.copier import Copier
from ...ir.counts import as_number, labelled, samples_in_batch
from ...ir.program import Builder, IRModule, Value, read
from ...ir.state import slots, update_rule
from ...ir.state.ranks import (
    BATCH_WEIGHT,
    COUNT,
    DIVISOR,
    GUARDED,
    LABELLED,
    LABELS,
    MEAN,
    PENALTY,
    PRESENT,
    RATIO,
    SLOTS,
    SUM,
    WEIGHT,
)
from ..context import PassContext
from ..distributed.buckets import COUNTS, Buckets


def weighted(x: Value, weight: Value) -> Value:
    """What has no weight adds nothing, even if it is NaN."""
    assert x.builder
    return x.builder.emit("where", x.builder.emit("equal", weight, 0.0), 0.0, x * weight)


def batch_weight(ir_module: IRModule, context: PassContext) -> IRModule:
    assert context.loss
    program, marks = read(ir_module), defaultdict(list)
    for value in program.values:
        if value.op == "term":
            marks[value.attrs["kind"]].append(value)
    joins = context.sharing or context.weighs_batches
    if not joins and LABELS not in marks:
        return ir_module
    b = Copier(program)
    results, copies = b.run(), b.copies
    b.origin = results[context.loss].origin
    weight = samples_in_batch(b, context.samples)
    if LABELS in marks and context.update:
        results[LABELLED] = labelled(b, [copies[count] for count in marks[LABELS]])
        weight = b.emit("where", b.emit("equal", results[LABELLED], 0.0), 0.0, weight)
    if not joins:
        return b.finish(results)
    if WEIGHT in marks:
        return b.finish(results | {BATCH_WEIGHT: as_number(b, copies[marks[WEIGHT][0]])})
    if SUM not in marks and RATIO not in marks:
        return b.finish(results | {BATCH_WEIGHT: weight})
    return b.finish(results | _Parts(b, marks, context).results())


def _like(b: Builder, number: Value, x: Value) -> Value:
    return b.reshape(b.cast(number, x.dtype), x.shape)


class _Parts:
    """Scales each term of a loss to its part of the joined batches' loss."""

    def __init__(self, b: Copier, marks: Mapping[str, list[Value]], context: PassContext) -> None:
        self.b, self.marks, self.context = b, marks, context
        self.buckets = Buckets(COUNTS)
        self.totals: dict[Value, Value] = {}

    def results(self) -> dict[str, Value]:
        b, program, context = self.b, self.b.program, self.context
        assert context.loss
        loss, share = program.results[context.loss], None
        results = {context.loss: self._again(loss, self._among_ranks)}
        if context.update and context.weighs_batches:
            state_slots = context.update.slots()
            if RATIO in self.marks:
                share, guarded = self._guarded(state_slots)
                results |= dict(zip(GUARDED, guarded, strict=True))
            else:
                share = 1 / _batches_in_group(b, state_slots)

        def in_group(term: Value, x: Value) -> Value:
            x = self._among_ranks(term, x)
            return x * share if share and term.attrs["kind"] in (MEAN, PENALTY) else x

        objective = self._again(loss, in_group)
        for slot, gradient in program.results.items():
            if slot.startswith(slots.GRADIENTS):
                b.origin = gradient.origin
                results[slot] = b.emit("grad", objective, self.b.copies[gradient.args[1]])
        return results

    def _total(self, x: Value) -> Value:
        """Over the ranks."""
        if self.context.sharing and x not in self.totals:
            present = self.b.slot(PRESENT, SLOTS[PRESENT])
            self.totals[x] = self.b.emit("all_reduce", weighted(x, present), **self.buckets.place(4))
        return self.totals.get(x, x)

    def _among_ranks(self, term: Value, x: Value) -> Value:
        b, kind = self.b, term.attrs["kind"]
        if self.context.sharing and kind == COUNT:
            return _like(b, self._total(as_number(b, self.b.copies[term])), x)
        if self.context.sharing and kind in (MEAN, PENALTY):
            samples = samples_in_batch(b, self.context.samples)
            return x * (samples / self._total(samples))
        return x

    def _guarded(self, state_slots: Mapping[str, update_rule.StateSlot]) -> tuple[Value, tuple[Value, ...]]:
        """The share of the penalties, and the results GUARDED.

        The update multiplies a step's gradients by its divisor, and divides their total by the group's. So a
        penalty counts once if each step gives it as much as the group's divisor grows.
        """
        b = self.b

        def divisor(count: Value) -> Value:
            def new(term: Value, x: Value) -> Value:
                return _like(b, count, x) if term.attrs["kind"] == COUNT else x

            return as_number(b, self._again(self.marks[DIVISOR][0], new))

        count = self._total(as_number(b, self.b.copies[self.marks[COUNT][0]]))
        earlier, pending = (
            b.slot(slot, state_slots[slot].type) for slot in (update_rule.PENDING_WEIGHT, update_rule.PENDING)
        )
        own, whole = divisor(count), divisor(earlier + count)
        before = b.emit("where", b.emit("equal", pending, 0), 0.0, divisor(earlier))
        return (whole - before) / own, (own, count, whole)

    def _again(self, root: Value, new: Callable[[Value, Value], Value]) -> Value:
        """`root` once more, with each marked value replaced."""
        b, copies, again = self.b, self.b.copies, dict(self.b.copies)
        for value in self.b.program.values:
            if value.op == "term":
                b.origin = value.origin
                again[value] = new(value, again[value.args[0]])
            elif any(again[arg] is not copies[arg] for arg in value.args):
                again[value] = b.copy(value, again)
            if value is root:
                break
        return again[root]


def _batches_in_group(b: Builder, state_slots: Mapping[str, update_rule.StateSlot]) -> Value:
    """Of the group that this step belongs to, which an epoch's end may cut short."""
    group, done, pending = (
        b.slot(slot, state_slots[slot].type)
        for slot in (update_rule.GROUP, update_rule.STEP, update_rule.PENDING)
    )
    size, last = b.element(group, 0), b.element(group, 1)
    cut = b.emit("minimum", size, pending + (last - done) + 1)
    return b.emit("cast", b.emit("where", b.emit("less", last, done), size, cut), dtype="float32")
