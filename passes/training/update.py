"""Puts the optimizer into the graph: each gradient result becomes an update of its parameter's slots."""

from collections import defaultdict

from ...ir.copier import Copier
from ...ir.program import Builder, IRModule, Value, read
from ...ir.state import slots, update_rule
from ...ir.state.ranks import BATCH_WEIGHT, GUARDED, LABELLED, RankSharing
from ...ir.state.update_rule import NO_LABELS, RING, Settings, UpdateRule
from ...ir.support.errors import CompileError
from ...ir.types import TensorType
from ..context import PassContext
from ..distributed.sharding import Sharding
from ..precision.loss_scale import Overflow, less_skipped
from .squared_norm import sum_of_squares


def update(ir_module: IRModule, context: PassContext) -> IRModule:
    """A gradient may be any value: returning gradient slots to themselves makes a bare update."""
    if context.update is None:
        return ir_module
    program, prefix = read(ir_module), slots.gradient("")
    gradients = {
        slot.removeprefix(prefix): x for slot, x in program.results.items() if slot.startswith(prefix)
    }
    trained = defaultdict(list)
    for name, gradient in gradients.items():
        if slots.parameter(name) in program.results:
            raise CompileError(f"parameter {name!r} is both trained and written by the graph")
        trained[gradient].append(name)

    b, skips, sharing = Copier(program), context.precision.adapts, context.sharing
    types = (
        dict(sharing.trained) if sharing else {name: gradient.type for name, gradient in gradients.items()}
    )
    step = _Step(b, context.update, types, skips, sharing if sharing and sharing.sharded else None)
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
            ready = step.accumulated(ready, *(given if context.loss else [b.full(1.0)]))
        if skips:
            overflow = Overflow(b, ready.values(), step.due, step.sharding.total if step.sharding else None)
            step.due = overflow.goes_ahead
        for name, gradient in (step.clipped(ready) if context.update.clip else ready).items():
            b.origin = gradients[name].origin
            step.apply(name, gradient)
    kept = {slot: value for slot, value in results.items() if not slot.startswith(prefix)}
    for slot in (BATCH_WEIGHT, *GUARDED):
        kept.pop(slot, None)
    if context.loss is not None:
        step.remember(kept[context.loss], kept.pop(LABELLED, None))
    return b.finish(kept | step.results | (overflow.results(kept) if overflow else {}))


class _Step:
    """Emits one step of a rule, and gathers the new contents of the slots that it writes."""

    def __init__(
        self,
        b: Builder,
        rule: UpdateRule,
        parameters: dict[str, TensorType],
        skips: bool,
        sharded: RankSharing | None,
    ) -> None:
        self.b, self.rule, self.parameters = b, rule, parameters
        self.sharding = Sharding(b, sharded) if sharded else None
        self.state_slots = rule.slots(parameters, sharded.ranks if sharded else 1)
        self.results: dict[str, Value] = {}
        vector = self.load(update_rule.SETTINGS)
        self.setting = {name: b.element(vector, n) for n, name in enumerate(Settings._fields)}
        done = self.load(update_rule.STEP)
        updates = self.store(update_rule.STEP, done + 1)
        # Where this is a value, parameters and their state change only if it is true.
        self.due: Value | None = None
        if rule.accumulate:
            updates = self._count_pending(done)
        count = b.emit("cast", less_skipped(b, updates) if skips else updates, dtype="float32")
        if rule.scheduled:
            entry = b.emit("remainder", done, update_rule.FACTOR_RING)
            factor = b.emit("take", self.load(update_rule.FACTORS), entry, axis=0)
            self.setting["learning_rate"] = self.store(
                update_rule.RATE, self.setting["learning_rate"] * factor
            )
        self.step_size = self.setting["learning_rate"]
        if rule.kind in ("adam", "adamw"):
            first, second = (_ramp(b, count * self.setting[f"{n}_horizon"]) for n in ("first", "second"))
            self.step_size = self.store(update_rule.STEP_SIZE, self.step_size / first)
            self.correction = self.store(update_rule.CORRECTION, b.emit("rsqrt", second))
        elif rule.kind == "adagrad":
            slowed = self.step_size / (1 + (count - 1) * self.setting["lr_decay"])
            self.step_size = self.store(update_rule.STEP_SIZE, slowed)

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
            b.origin, slot = gradient.origin, update_rule.state("accumulated", name)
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
        b, home = self.b, slots.parameter(name)
        weight = b.slot(home, self.parameters[name])
        if self.sharding:
            shard = self.sharding.own(weight)
            new = self._updated(name, gradient, shard)
            new = self.sharding.whole(name, b.emit("where", self.due, new, shard) if self.due else new)
        else:
            new = self._updated(name, gradient, weight)
        self.store(home, new)
        if self.rule.ema:
            self._approach(update_rule.average(name), new, self.setting["average_share"])
        if self.due is not None:
            kept = [update_rule.state(role, name) for role in self.rule.roles if role != "accumulated"]
            kept += [home] * (not self.sharding) + [update_rule.average(name)] * self.rule.ema
            for slot in kept:
                old = b.slot(slot, self.results[slot].type)
                self.store(slot, b.emit("where", self.due, self.results[slot], old))

    def _updated(self, name: str, gradient: Value, weight: Value) -> Value:
        rule, setting = self.rule, self.setting
        multiplier = self.load(update_rule.multiplier(name))
        if rule.decays(name) and rule.kind == "adamw":
            weight = weight * (1 - setting["learning_rate"] * multiplier * setting["weight_decay"])
        elif rule.decays(name):
            gradient = gradient + setting["weight_decay"] * weight
        direction = gradient if rule.kind == "sgd" else self._normalised(name, gradient)
        if rule.momentum:
            slot = update_rule.state("velocity", name)
            velocity = self.store(slot, setting["momentum"] * self.load(slot) + direction)
            direction = direction + setting["momentum"] * velocity if rule.nesterov else velocity
        return weight - self.step_size * multiplier * direction

    def _normalised(self, name: str, gradient: Value) -> Value:
        """The direction of a rule that divides by the size of recent gradients."""
        b, rule, setting = self.b, self.rule, self.setting
        first, second = (update_rule.state(role, name) for role in ("first_moment", "second_moment"))
        share = setting["second_share"]
        if rule.kind == "adagrad":
            power = self.store(second, self.load(second) + gradient * gradient)
        else:
            # Not by _approach, which would turn a square that has overflowed into NaN.
            power = self.store(second, (1 - share) * self.load(second) + share * gradient * gradient)
        if rule.kind in ("adam", "adamw"):
            mean = self._approach(first, gradient, setting["first_share"])
            return mean / (b.emit("sqrt", power) * self.correction + setting["epsilon"])
        if rule.centered:
            mean = self._approach(first, gradient, share)
            power = power - mean * mean
        return gradient / (b.emit("sqrt", power) + setting["epsilon"])

    def _approach(self, slot: str, target: Value, share: Value) -> Value:
        return self.store(slot, self.load(slot) + share * (target - self.load(slot)))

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


def _ramp(b: Builder, x: Value) -> Value:
    """1 - exp(-x), by its series where the subtraction would cancel."""
    series = 1 - x * (1 / 6)
    for n in (5, 4, 3, 2):
        series = 1 - x * (1 / n) * series
    return b.emit("where", b.emit("less", x, 0.25), x * series, 1 - b.emit("exp", -x))
