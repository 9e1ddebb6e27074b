"""Puts the optimizer into the graph: each gradient result becomes an update of its parameter's slots."""

import functools
from collections import defaultdict

from ...ir.copier import Copier
from ...ir.program import Builder, IRModule, Value, read
from ...ir.state import rule_body, slots, update_rule
from ...ir.state.ranks import BATCH_WEIGHT, GUARDED, LABELLED, RankSharing
from ...ir.state.rule_body import Operand
from ...ir.state.update_rule import ACCUMULATED, NO_LABELS, RING, ParameterRule, Setting, UpdateRule
from ...ir.support.errors import CompileError
from ..context import PassContext
from ..distributed.sharding import Sharding
from ..precision.loss_scale import Overflow, less_skipped
from .rule_replay import replay, replay_together, stacks
from .squared_norm import sum_of_squares


def update(ir_module: IRModule, context: PassContext) -> IRModule:
    """A gradient may be any value: returning gradient slots to themselves makes a bare update."""
    if context.update is None:
        return ir_module
    program, prefix = read(ir_module), slots.GRADIENTS
    gradients = {
        slot.removeprefix(prefix): x for slot, x in program.results.items() if slot.startswith(prefix)
    }
    trained = defaultdict(list)
    for name, gradient in gradients.items():
        if slots.parameter(name) in program.results:
            raise CompileError(f"parameter {name!r} is both trained and written by the graph")
        trained[gradient].append(name)

    b, skips, sharing = Copier(program), context.precision.adapts, context.sharing
    step = _Step(b, context.update, skips, sharing if sharing and sharing.sharded else None)
    together, overflow = context.update.clip or context.update.accumulate or skips or step.sharding, None

    def with_update(value: Value) -> Value:
        """Right after its gradient, which then need not stay in memory until the end."""
        copy = b.again(value)
        for name in () if together else trained.get(value, ()):
            step.apply(name, copy)
        return copy

    results = b.run(with_update)
    if together:
        ready = {name: b.copies[gradient] for name, gradient in gradients.items()}
        if step.sharding and context.loss is None:
            ready = {name: step.sharding.own(gradient) for name, gradient in ready.items()}
        if context.update.accumulate:
            given = [results[slot] for slot in (BATCH_WEIGHT, *GUARDED) if slot in results]
            ready = step.accumulated(ready, *(given if context.loss and not context.even else [b.full(1.0)]))
        if skips:
            overflow = Overflow(b, ready.values(), step.due, step.sharding.total if step.sharding else None)
            step.due = overflow.goes_ahead
        for name, gradient in (step.clipped(ready) if context.update.clip else ready).items():
            b.origin = gradients[name].origin
            step.apply(name, gradient)
    step.apply_waiting(context.spec.max_buffer_bytes)
    kept = {slot: value for slot, value in results.items() if not slot.startswith(prefix)}
    for slot in (BATCH_WEIGHT, *GUARDED):
        kept.pop(slot, None)
    if context.loss is not None:
        step.remember(kept[context.loss], kept.pop(LABELLED, None))
    return b.finish(kept | step.results | (overflow.results(kept) if overflow else {}))


class _Step:
    """Emits one step of a rule, and gathers the new contents of the slots that it writes."""

    def __init__(self, b: Builder, rule: UpdateRule, skips: bool, sharded: RankSharing | None) -> None:
        self.b, self.rule = b, rule
        self.sharding = Sharding(b, sharded) if sharded else None
        self.state_slots = rule.slots(sharded.ranks if sharded else 1)
        self.results: dict[str, Value] = {}
        # The gradients of parameters whose rule has products, which those of one shape make together.
        self._waiting: dict[ParameterRule, dict[str, Value]] = defaultdict(dict)
        vector = self.load(update_rule.SETTINGS)
        self.setting = {setting: b.element(vector, n) for n, setting in enumerate(rule.settings)}
        done = self.load(update_rule.STEP)
        updates = self.store(update_rule.STEP, done + 1)
        # Where this is a value, parameters and their state change only if it is true.
        self.due: Value | None = None
        if rule.accumulate:
            updates = self._count_pending(done)
        self.count = b.emit("cast", less_skipped(b, updates) if skips else updates, dtype="float32")
        rules = dict.fromkeys(rule.parameters.values())
        self.rates = {group: self.setting[Setting(group, update_rule.LEARNING_RATE)] for group, _ in rules}
        if rule.scheduled:
            entry = b.emit("remainder", done, update_rule.FACTOR_RING)
            factor = b.emit("take", self.load(update_rule.FACTORS), entry, axis=0)
            for group, rate in self.rates.items():
                self.rates[group] = self.store(update_rule.once(rule_body.RATE, group), rate * factor)
        for group, body in rules:
            values = replay(b, body, functools.partial(self._shared, group), body.once.values())
            self.results |= {update_rule.once(name, group): values[n] for name, n in body.once.items()}

    def load(self, slot: str) -> Value:
        return self.b.slot(slot, self.state_slots[slot].type)

    def store(self, slot: str, value: Value) -> Value:
        self.results[slot] = value
        return value

    def _count_pending(self, done: Value) -> Value:
        """Decides whether this step ends its group, and gives the number of the group's update."""
        b, group = self.b, self.load(update_rule.GROUP)
        size, last = (b.element(group, n) for n in (0, 1))
        pending, updates = self.load(update_rule.PENDING) + 1, self.load(update_rule.UPDATES)
        self.due = b.emit("or", b.emit("not", b.emit("less", pending, size)), b.emit("equal", done, last))
        self.store(update_rule.PENDING, b.emit("where", self.due, 0, pending))
        self.store(update_rule.UPDATES, b.emit("where", self.due, updates + 1, updates))
        return updates + 1

    def accumulated(
        self,
        gradients: dict[str, Value],
        weight: Value | None = None,
        count: Value | None = None,
        divisor: Value | None = None,
    ) -> dict[str, Value]:
        """The weighted mean of the group's gradients so far, or with no weight their sum.

        A loss over a guarded count adds up `count` in place of the weights, and has its own `divisor`.
        """
        b, totals = self.b, {}
        assert self.due
        for name, gradient in gradients.items():
            b.origin, slot = gradient.origin, update_rule.state(ACCUMULATED, name)
            if weight is not None and weight.op != "full":
                # What has no weight adds nothing, even if it is NaN.
                gradient = b.emit("where", b.emit("equal", weight, 0.0), 0.0, gradient)
            totals[name] = self.load(slot) + (gradient if weight is None else weight * gradient)
            self.store(slot, b.emit("where", self.due, 0.0, totals[name]))
        if weight is None:
            return totals
        whole = self.load(update_rule.PENDING_WEIGHT) + (count or weight)
        self.store(update_rule.PENDING_WEIGHT, b.emit("where", self.due, 0.0, whole))
        share = 1 / (divisor or b.emit("where", b.emit("equal", whole, 0.0), 1.0, whole))
        return {name: total * share for name, total in totals.items()}

    def clipped(self, gradients: dict[str, Value]) -> dict[str, Value]:
        squares = sum_of_squares(self.b, gradients.values())
        if self.sharding:
            squares = self.sharding.total(squares)
        norm = self.store(update_rule.NORM, self.b.emit("sqrt", squares))
        scale = self.b.emit("minimum", self.load(update_rule.MAX_NORM) / (norm + 1e-6), 1.0)
        return {name: gradient * scale for name, gradient in gradients.items()}

    def apply(self, name: str, gradient: Value) -> None:
        rule = self.rule.parameters[name]
        if self.sharding and not rule.body.is_elementwise:
            # Every rank then makes the whole update, so the gradient travels in place of the new weight.
            gradient = self.sharding.whole(name, gradient)
        if rule.body.has_products:
            self._waiting[rule][name] = gradient
        else:
            self._keep(name, replay(self.b, rule.body, functools.partial(self._operand, name, gradient)))

    def apply_waiting(self, most_bytes: int) -> None:
        for (_, body), gradients in self._waiting.items():
            for names in stacks(body, list(gradients), most_bytes):
                self.b.origin = gradients[names[0]].origin
                operands = [functools.partial(self._operand, name, gradients[name]) for name in names]
                for name, values in zip(names, replay_together(self.b, body, operands), strict=True):
                    self._keep(name, values)

    def _shared(self, group: int, operand: Operand) -> Value:
        if operand.kind == rule_body.COUNT:
            return self.count
        return self.rates[group] if operand.kind == rule_body.RATE else self.setting[Setting(group, operand)]

    def _operand(self, name: str, gradient: Value, operand: Operand) -> Value:
        match operand.kind:
            case rule_body.GRADIENT:
                return gradient
            case rule_body.WEIGHT:
                sharding = self._sharding_of(name)
                return sharding.own(self._weight(name)) if sharding else self._weight(name)
            case rule_body.STATE:
                return self.load(update_rule.state(operand.name, name))
            case rule_body.MULTIPLIER:
                return self.load(update_rule.multiplier(name))
        return self._shared(self.rule.parameters[name].group, operand)

    def _sharding_of(self, name: str) -> Sharding | None:
        return self.sharding if self.rule.parameters[name].body.is_elementwise else None

    def _weight(self, name: str) -> Value:
        body = self.rule.parameters[name].body
        return self.b.slot(slots.parameter(name), body.nodes[body.weight].type)

    def _keep(self, name: str, values: dict[int, Value]) -> None:
        """Stores what a parameter's rule has made, if the update is due."""
        b, body, home = self.b, self.rule.parameters[name].body, slots.parameter(name)
        weight = values[body.weight]
        new = {update_rule.state(role, name): values[number] for role, number in body.state.items()}
        if sharding := self._sharding_of(name):
            if self.due:
                weight = b.emit("where", self.due, weight, sharding.own(self._weight(name)))
            weight = sharding.whole(name, weight)
        new[home] = weight
        if self.rule.ema:
            average, share = self.load(update_rule.average(name)), self.setting[update_rule.AVERAGE_SHARE]
            new[update_rule.average(name)] = average + share * (weight - average)
        for slot, value in new.items():
            if self.due and not (sharding and slot == home):
                value = b.emit("where", self.due, value, b.slot(slot, value.type))
            self.store(slot, value)

    def remember(self, loss: Value, labelled: Value | None) -> None:
        b = self.b
        b.origin = loss.origin
        if labelled:
            loss = b.emit("where", b.emit("equal", labelled, 0.0), NO_LABELS, loss)
        cursor = b.emit("remainder", self.load(update_rule.LOSS_CURSOR) + 1, RING)
        # By the advanced cursor, so that advancing it need not wait for this.
        here = b.emit("equal", b.emit("remainder", b.emit("iota", shape=(RING,)) + 1, RING), cursor)
        losses = b.emit("where", here, b.reshape(loss, ()), self.load(update_rule.LOSSES))
        self.results |= {update_rule.LOSS_CURSOR: cursor, update_rule.LOSSES: losses}
