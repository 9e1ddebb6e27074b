"""Running a Variant: its Session, on the memory of the model and the optimizer."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from ...backends.devices import name_of
from ...backends.runtime import Memory
from ...frontend.analysis import parameter_info
from ...ir.plan import written_slots
from ...ir.state import slots, update_rule
from ...ir.state.precision import SCALE, STREAK
from ...ir.state.storage import HALVES
from ...ir.support.errors import InputError
from ...ir.types import TensorType
from ..build import options
from ..build.bounds import AUTO, EXACT, GivenBounds
from ..build.compiler import STEP
from ..build.sessions import TrainingOptions, build_engine
from ..distributed.ranks import ALONE
from ..engine.binding import BoundPlan
from ..engine.scratch import Scratch
from ..engine.state import State, allocate
from ..optim.traced import kinds_of
from ..session import Session, runner_of
from .batch_transfer import TensorMemory, Transfer, TransferInPlace, main_plan
from .fetch_on_use import is_asleep
from .lent_tensors import Lent
from .mirrored_tensors import Mirrored
from .optimizers import Change
from .settings import Settings
from .sizes import Spread, names_of
from .tensors import borrow, ordered
from .updates import OwnUpdate, Update, update_for
from .variant import Match, Variant

# A GPU's faults are looked for once in so many calls, among the steps that were queued the time before.
_CALLS_BETWEEN_LOOKS = 8


class Execution:
    """All of a step's Executions share `scratch`, and have half copies and summed gradients in `common`."""

    def __init__(
        self,
        variant: Variant,
        spread: Spread,
        settings: Settings,
        common: dict[tuple[str, TensorType], Memory],
        scratch: Scratch,
    ) -> None:
        self.variant, self._settings, self._device = variant, settings, settings.device
        self._is_training, self._spread = variant.optimized is not None, spread
        names = options.trained_names(variant.graph, 0, None)[0] if self._is_training else ()
        self.trained = {name: variant.parameters[name] for name in names}
        self._scratch = scratch
        # How many sets of sizes have been given a plan that was built for bounds.
        self.bounded_sizes = 0
        self._common = {}
        for slot, type in self._common_slots().items():
            if (slot, type) not in common:
                common[slot, type] = allocate(self._device, type, repr(slot))
            self._common[slot] = common[slot, type]
        self._doubles = self._count_doubles()
        self._moved_before: set[int] = set()
        self._restless: set[int] = set()
        self._seed = torch.zeros(1, dtype=torch.int32, device="cpu")
        self._fault_code = torch.empty((), dtype=torch.int32, device=settings.place)
        self._fault_memory = borrow(self._device, self._fault_code) if settings.in_place else None
        self._build()

    def _common_slots(self) -> dict[str, TensorType]:
        types = {name: TensorType(tuple(x.shape)) for name, x in self.variant.parameters.items()}
        precision, _ = options.precision_for(self.variant.graph, self._settings.precision, False, None)
        summed = self.trained if self._settings.accumulate > 1 else ()
        totals = {update_rule.state(update_rule.ACCUMULATED, name): types[name] for name in summed}
        return precision.slots(types) | totals

    def _keywords(self, bounds: GivenBounds) -> TrainingOptions:
        keywords = self._settings.keywords_for(self._is_training)
        keywords |= {"device": name_of(self._device), "bounds": bounds}
        keywords |= {"optimizer": self._update.optimizer} if self._update else {}
        return cast(TrainingOptions, keywords)

    def keywords_now(self) -> TrainingOptions:
        """Of a build that has this one's plans, with the bounds that its sizes have come to have."""
        stated = self._engine.compiler.bounds.stated
        return self._keywords({name: stated.get(name, EXACT) or AUTO for name in names_of(self.variant.axes)})

    def build_again(self) -> None:
        """With the settings and tuning records as they are now."""
        self.settle()
        state = self._engine.state
        self._build()
        self._take_over(state)

    def _build(self) -> None:
        settings = self._settings
        self._update: Update | None = update_for(settings, self.trained, 0) if self._is_training else None
        # The engine decides how long a plan stays bound, and so holds memory.
        self._bound = weakref.WeakValueDictionary[Any, BoundPlan]()
        self._transfers = weakref.WeakKeyDictionary[BoundPlan, Transfer]()
        self._current: Transfer | None = None
        self._calls = self._made = self._counted = 0
        self._earlier_faults: Callable[[], None] | None = None
        keywords = self._keywords(settings.sizes.bounds_for(self.variant.axes))
        ranks = settings.ranks if self._is_training else ALONE
        engine = build_engine(self.variant.graph, keywords, self._is_training, ranks=ranks, lent=self._hold())
        engine.compiler.even_batches, engine.scratch = True, self._scratch
        engine.compiler.report.exact_sizes += self.variant.exact_sizes
        if settings.in_place:
            given = self._device, engine.compiler.bounds.room, settings.place
            engine.training, engine.evaluation = TensorMemory(*given), TensorMemory(*given)
        engine.compiler.joined_terms(STEP, engine.state.schema)
        self.session, self._engine = Session(engine), engine
        self._runner, self._zero = runner_of(self.session), self._device.allocate(4)
        if ranks.size > 1:
            # Ranks may give any tensor the leader's values, now or in a later step.
            self._holdings.expect_writes(self._tensors)
            self._on_the_tensors(engine.align)

    def _on_the_tensors(self, work: Callable[..., None], *args: Any) -> None:
        self._holdings.before_step()
        try:
            with ordered(self._device):
                work(*args)
        finally:
            self._holdings.after_step()

    @torch.inference_mode(False)
    def _hold(self) -> dict[str, Memory]:
        self._parameters = self.variant.parameters
        self._tensors = {slots.parameter(name): x for name, x in self._parameters.items()}
        self._tensors |= self._update.tensors if self._update else {}
        self._kinds = {id(x): (x.shape, x.device) for x in self._tensors.values()}
        storages = parameter_info.storages(self.variant.graph)
        halves = {slots.parameter(name): HALVES[storage] for name, storage in storages.items()}
        self._holdings: Lent | Mirrored
        if self._settings.in_place:
            self._holdings = Lent(self._device, self._tensors, halves, self._restless)
        else:
            self._holdings = Mirrored(self._device, self._tensors, halves, self._weak_settle())
        return self._holdings.memory | self._common

    def _weak_settle(self) -> Callable[[], None]:
        """For tensors that outlive this."""
        method = weakref.WeakMethod(self.settle)

        def settle() -> None:
            if alive := method():
                alive()

        return settle

    def _hold_again(self) -> None:
        self._engine.state.lend(self._hold())
        self._engine.half_copies.unbind()
        self._unbind()

    def _unbind(self) -> None:
        self._engine.bound.clear()
        self._bound.clear()
        self._current = None

    def is_housed(self) -> bool:
        """Follows the tensors that were given other memory, unless in another type, or another tensor's."""
        moved, replaced = self._holdings.moved(), self.variant.parameters is not self._parameters
        if (moved or replaced or self._holdings.copies_any()) and self._count_doubles() > self._doubles:
            return False
        if moved:
            self._settings.check_model()
            if any((x.shape, x.device) != self._kinds[id(x)] for x in moved):
                return False
            self._restless |= self._moved_before.intersection(map(id, moved))
            self._moved_before.update(map(id, moved))
        if moved or replaced:
            self._hold_again()
        return True

    def _count_doubles(self) -> int:
        """The tensors that start where another does, as after `a.data = b.data`. None that sleeps can."""
        starts = [x.data_ptr() for x in self.variant.parameters.values() if not is_asleep(x)]
        return len(starts) - len(set(starts))

    def _follow_optimizer(self, update: Update) -> None:
        state, before, change = self._engine.state, update.optimizer, update.poll()
        if change is Change.NONE:
            return
        if change is Change.RATES and state.optimizer is before:
            return state.set_rates(update.optimizer)
        if change is Change.STRUCTURE:
            self.settle()
            old, update = update, update_for(self._settings, self.trained, self._made)
            if kinds_of(old.optimizer, state.schema.trained) != kinds_of(
                update.optimizer, state.schema.trained
            ):
                # This Session would start the new kind's state from zero.
                return self.build_again()
            self._update = update
            if list(map(id, old.tensors.values())) != list(map(id, update.tensors.values())):
                self._hold_again()
        rule = state.schema.update
        state.set_optimizer(update.optimizer)
        if state.schema.update is not rule:
            self._hold_again()

    def _transfer_for(self, bound: BoundPlan) -> Transfer:
        transfer = self._transfers[bound]
        if transfer is not self._current:
            transfer.make_current()
            if not self._current or self._current.written != transfer.written:
                self._draws = slots.DRAWS in transfer.written and "seed" not in self._settings.keywords
                among_ranks = self._engine.state.ranks.size > 1
                self._holdings.expect_writes(self._tensors if among_ranks else transfer.written)
            self._current = transfer
        return transfer

    def _bind(self, match: Match) -> BoundPlan:
        engine, kind = self._engine, TransferInPlace if self._settings.in_place else Transfer
        if engine.compiler.bounds.extend_to(self._spread.ragged_with(match.sizes)):
            self._unbind()
        bound = self._bound[match.shapes] = main_plan(engine, match.sizes)
        self.bounded_sizes += bool(bound.entry.bounds)
        known = [transfer.written for other, transfer in self._transfers.items() if other.plan is bound.plan]
        written = known[0] if known else frozenset(written_slots(bound.plan))
        self._transfers[bound] = kind(engine, bound, written, self._weak_settle())
        return bound

    def run(self, leaves: Sequence[Any], match: Match) -> Any:
        variant = self.variant
        with self._runner.lock:
            # Behind the steps that were made through the Session, or were cut short.
            self._runner.engine()
            self._publish()
            if self._update:
                self._follow_optimizer(self._update)
            bound = self._bound.get(match.shapes) or self._bind(match)
            transfer = self._transfer_for(bound)
            transfer.take(variant.inputs(leaves, match))
            counters = self._engine.state.counters
            counted = counters.steps
            try:
                self._on_the_tensors(self._launch, bound)
                results = transfer.give(variant.dtypes)
                counted += 1
                self._count_batches(1)
                if bound.may_fault:
                    self._look_for_faults(results)
                self._publish()
            except (KeyboardInterrupt, SystemExit):
                # A script may save the optimizer now, and the update may have been made.
                # Another rank may have stopped before its launch, and then ours never ends.
                if self._engine.state.ranks.size == 1:
                    self.settle()
                self._publish()
                self._count_batches(counters.steps > counted)
                raise
            return variant.result(results, match)

    def _launch(self, bound: BoundPlan) -> None:
        device, memory = self._device, self._engine.state.memory
        if self._draws:
            device.write(memory[slots.SEED], self._seed.random_().numpy())
            device.copy(memory[slots.DRAWS], self._zero)
        self._engine.launch(bound)
        if bound.may_fault and self._fault_memory:
            device.copy(self._fault_memory, memory[slots.FAULT])

    def _count_batches(self, batches: int) -> None:
        """Where the model itself does, as batch norm does."""
        if batches and self.variant.counts:
            torch._foreach_add_(self.variant.counts, [batches * n for n in self.variant.times_counted])

    def _look_for_faults(self, results: list[torch.Tensor]) -> None:
        if self._device.spec.backend == "cpu" or isinstance(self._update, OwnUpdate):
            # An optimizer that runs as itself must not be given the gradients of an earlier step.
            return self.settle()
        if self._settings.in_place and results[0].is_floating_point():
            # PyTorch reads the loss without us, and the error comes only some calls later.
            results[0].masked_fill_(self._fault_code != 0, math.nan)
        self._calls += 1
        if self._calls % _CALLS_BETWEEN_LOOKS == 1:
            check, self._earlier_faults = self._earlier_faults, self._engine.faults_later()
            if check:
                self._raise_from(check)

    def settle(self) -> None:
        """Raises if a step met a fault. It waits, unless none can have."""
        self._raise_from(self._engine.check_faults)

    def _raise_from(self, check: Callable[[], None]) -> None:
        counters = self._engine.state.counters
        queued = counters.steps
        try:
            check()
        except InputError:
            self._count_batches(counters.steps - queued)
            self._earlier_faults = None
            self._publish()
            raise

    def _publish(self) -> None:
        if self._update:
            state = self._engine.state
            if state.counters.count_lost or self._counted != state.counters.updates:
                asks = state.counters.count_lost or state.schema.precision.adapts
                self._made = state.counters.updates_made() if asks else state.counters.updates
                self._update.publish(self._made)
                self._counted = state.counters.updates

    def continue_from(self, other: "Execution") -> None:
        other.settle()
        self._take_over(other._engine.state)

    def _take_over(self, theirs: State) -> None:
        """The loss scale, the count of draws, and an update that is half made."""
        ours = self._engine.state
        if pending := theirs.counters.pending:
            if ours.schema.trained != theirs.schema.trained:
                raise InputError(
                    f"other parameters would train than in the {pending} batches that have been "
                    "accumulated: make that change after an update"
                )
            progress = theirs.counters.progress()
            begun = {name: progress[name] for name in ("pending", "weight")}
            ours.counters.restore_progress(ours.counters.progress() | begun)
            theirs.counters.restore_progress(progress | dict.fromkeys(begun, 0))
        for slot in ours.memory.keys() & {SCALE, STREAK, slots.DRAWS}:
            self._device.copy(ours.memory[slot], theirs.memory[slot])

    def mark_edited(self) -> None:
        """Among ranks, the next step starts from the leader's values."""
        for parameter in self._engine.state.parameters.values():
            parameter.edited = True

    def bring_to_device(self) -> None:
        """For what the user does with the Session."""
        if self.is_housed():
            self._on_the_tensors(lambda: None)
