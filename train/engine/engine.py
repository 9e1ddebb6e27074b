"""Finding the bound plan for a Session's inputs, and launching it. Session and the loop both drive this."""

import contextlib
import logging
import threading
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ...backends.runtime import Memory
from ...frontend.analysis import fault_info, graph_info
from ...frontend.sizes import name_of
from ...ir.state import slots, update_rule
from ...ir.support.errors import InputError
from ...ir.types import TensorType
from ..build.compiler import APPLY, RUN, STEP, Compiler, Entry
from ..metrics.meter import Meter
from .arrays import from_bytes
from .binding import BoundPlan, bound_plan, resized
from .half_copies import HalfCopies
from .named_memory import DeviceArray, InputChecker, SizedMemory
from .replay import Replay
from .scratch import Scratch
from .state import State

log = logging.getLogger("gradkiln")

# Each bound plan holds its inputs, outputs and code. One that is let go is bound again without compiling.
_MOST_BOUND = 32
_MOST_SIZES = 1024
_SIZES_BEFORE_WARNING = 8


class Engine:
    """`run` has inputs and outputs of its own, so that evaluating leaves those of training alone."""

    def __init__(self, compiler: Compiler, state: State, unreached: frozenset[str]) -> None:
        """`unreached` are the parameters that would be trained if the loss depended on them."""
        self.compiler, self.state, self.unreached = compiler, state, unreached
        self.graph, self.device, self.loss = compiler.graph, state.device, compiler.loss
        self.output_names = graph_info.output_names(self.graph)
        self.output_tensors = graph_info.output_tensors(self.graph)
        self.all_outputs = tuple(range(len(self.output_tensors)))
        self.exchanger = state.ranks.exchanger
        self.main_kind = RUN if self.loss is None else STEP
        self.checker = InputChecker(self.graph, room := compiler.bounds.room)
        self.half_copies = HalfCopies(compiler, state)
        self.training, self.evaluation = SizedMemory(self.device, room), SizedMemory(self.device, room)
        # The training inputs whose values came from set_input.
        self.set_by_name: set[str] = set()
        self.gradients: dict[str, Memory] = {}
        self.has_gradients = False
        # The gradients that APPLY reads.
        self.applied: dict[str, Memory] = {}
        # Every STEP feeds it.
        self.meter: Meter | None = None
        # Of the last step or backward pass.
        self.outputs: dict[int, DeviceArray] = {}
        self.bound: OrderedDict[tuple[Any, ...], BoundPlan] = OrderedDict()
        # The named sizes of the latest entries, which outlast their being bound.
        self.sizes_met: deque[tuple[tuple[str, int], ...]] = deque(maxlen=_MOST_SIZES)
        self.scratch = Scratch(self.device)
        self._needed: dict[tuple[bool, tuple[int, ...]], list[str]] = {}
        self._sizes_seen: set[tuple[tuple[str, int], ...]] = set()
        # Those of the Sessions that share parameters, and so should hear of each other's faults.
        self.relatives = weakref.WeakSet([self])
        self._looping = threading.RLock()

    def needed(self, kind: str, outputs: tuple[int, ...], meter: Meter | None = None) -> list[str]:
        if kind == APPLY:
            return []
        meter = self.meter if kind == STEP else meter
        key = kind != RUN, outputs
        if key not in self._needed:
            self._needed[key] = graph_info.inputs_needed(self.graph, outputs, kind != RUN)
        return list(dict.fromkeys((*self._needed[key], *meter.inputs))) if meter else self._needed[key]

    def entry(
        self,
        kind: str,
        outputs: tuple[int, ...],
        types: Mapping[str, TensorType],
        meter: Meter | None = None,
        exact: bool = False,
    ) -> Entry:
        meter = self.meter if kind == STEP else meter
        used = {name: types[name] for name in self.needed(kind, outputs, meter)}
        sizes = tuple(sorted(self.checker.sizes(used).items()))
        entry = Entry(kind, outputs, sizes, meter, self._samples(used))
        if exact:
            return entry
        return self.compiler.bounded(
            entry, [name_of(n) for name in used for n in self.graph.inputs[name].shape[:1]]
        )

    def _samples(self, types: Mapping[str, TensorType]) -> int:
        """The commonest first size among the inputs, or among those that give it a name."""
        batched = [name for name, type in types.items() if type.shape]
        named = [name for name in batched if not isinstance(self.graph.inputs[name].shape[0], int)]
        counts = Counter(types[name].shape[0] for name in named or batched)
        return max(counts, key=counts.__getitem__, default=1)

    def named_types(self) -> dict[str, TensorType]:
        """Of the inputs that `set_input` gave. Any other that is held belongs to an earlier batch."""
        return {name: self.training.inputs[name].type for name in self.set_by_name}

    def known_types(self) -> dict[str, TensorType]:
        """Of the inputs that are fixed in shape or have been set."""
        return self.checker.fixed | {name: held.type for name, held in self.training.inputs.items()}

    def bind_main(self) -> None:
        """Compiles and binds the plan of `step`, if its sizes are known."""
        types = self.known_types()
        self.half_copies.bind()
        if set(self.needed(self.main_kind, self.all_outputs)) <= set(types):
            self._find(self.main_kind, self.all_outputs, types, self.training)

    def align(self) -> None:
        """Among ranks, makes their parameters equal."""

    def idling(self) -> contextlib.AbstractContextManager[None]:
        """Among ranks, the batches of the steps inside count for nothing."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def looping(self) -> Iterator[None]:
        """Around a Trainer's or a Learner's epochs. Two at once would take each other's losses."""
        if not self._looping.acquire(blocking=False):
            raise InputError("another thread is already training this Session")
        try:
            yield
        finally:
            self._looping.release()

    def unbind_stale_steps(self) -> None:
        """Lets go of steps that are bound to another optimizer's state."""
        for key in [key for key in self.bound if key[0] not in (None, self.state.schema.update)]:
            del self.bound[key]

    def _find(
        self,
        kind: str,
        outputs: tuple[int, ...],
        types: Mapping[str, TensorType],
        sized: SizedMemory,
        meter: Meter | None = None,
        exact: bool = False,
    ) -> BoundPlan:
        rule = self.state.schema.update if kind in (STEP, APPLY) else None
        meter = self.meter if kind == STEP else meter
        purpose = rule, kind, outputs, sized, meter, exact and bool(self.compiler.bounds)
        key = *purpose, *(types[name] for name in self.needed(kind, outputs, meter))
        bound = self.bound.get(key)
        if bound is None:
            entry = self.entry(kind, outputs, types, meter, exact)
            bound = self.bound[key] = self._at_other_sizes(purpose, entry) or self._bind(entry, sized)
            self.sizes_met.append(entry.sizes)
            while len(self.replays()) > _MOST_BOUND or len(self.bound) > _MOST_SIZES:
                self.bound.popitem(last=False)
        self.bound.move_to_end(key)
        return bound

    def replays(self) -> set[Replay]:
        """One for each plan that is bound."""
        return {bound.replay for bound in self.bound.values()}

    def _at_other_sizes(self, purpose: tuple[Any, ...], entry: Entry) -> BoundPlan | None:
        """On the memory of a bound plan that serves the entry too."""
        built = entry.built
        for key, other in reversed(self.bound.items()) if entry.bounds else ():
            if (
                other.entry.bounds == entry.bounds
                and other.entry.built == built
                and key[: len(purpose)] == purpose
            ):
                return resized(self, other, entry)
        return None

    def prepare(
        self,
        kind: str,
        outputs: tuple[int, ...],
        types: Mapping[str, TensorType],
        sized: SizedMemory,
        meter: Meter | None = None,
        exact: bool = False,
    ) -> BoundPlan:
        """The entry point for inputs of these types, compiled and bound if need be, and ready to launch.

        A RUN or BACKWARD of all the outputs may feed a `meter`. A STEP feeds `self.meter`. `exact` asks
        for a plan of just these sizes, as data of one size does.
        """
        bound = self._find(kind, outputs, types, sized, meter, exact)
        if not bound.checked:
            self.state.check_set(bound.parameters)
            bound.checked = True
        self.half_copies.refresh()
        if kind != RUN:
            self.state.check_not_averaged(self.state.schema.trained, "train")
        if kind in (STEP, APPLY):
            self.state.start_averages()
            if self.state.counters.count_lost:
                self.state.counters.recount()
        return bound

    def prepare_apply(self) -> BoundPlan:
        """An update by the gradients in `applied`."""
        # This plan has no guard, and must not go ahead behind a step that met a fault.
        self.check_faults()
        self.applied = self.applied or self.state.allocate_gradients()
        return self.prepare(APPLY, (), {}, self.training)

    def _bind(self, entry: Entry, sized: SizedMemory) -> BoundPlan:
        self._note_sizes(tuple(each for each in entry.sizes if each[0] not in dict(entry.bounds)))
        plan = self.compiler.plan(entry, self.state.schema)
        return bound_plan(self, entry, plan, sized, self._unbind_from)

    def _unbind_from(self, arena: Memory) -> None:
        for key in [key for key, bound in self.bound.items() if arena in bound.arenas]:
            del self.bound[key]

    def _note_sizes(self, sizes: tuple[tuple[str, int], ...]) -> None:
        if sizes not in self._sizes_seen:
            self._sizes_seen.add(sizes)
            if len(self._sizes_seen) == _SIZES_BEFORE_WARNING:
                log.warning(
                    "the named sizes keep changing: %s is the %dth set, and each needs a plan of its own. %s",
                    dict(sizes),
                    _SIZES_BEFORE_WARNING,
                    "Pad the inputs to a few sizes, since " + "; ".join(reasons)
                    if (reasons := self.compiler.report.exact_sizes)
                    else 'Build with bounds="auto" to serve them from a few plans.',
                )

    def launch(self, bound: BoundPlan, steps: int = 1, replay: Replay | None = None) -> None:
        """`replay` stands in for the bound plan's own when it does more around each step."""
        state, kind, meter = self.state, bound.entry.kind, bound.entry.meter
        if bound.true_sizes:
            bound.true_sizes.set(bound.entry)
        if bound.may_fault:
            state.faults.launched += 1
        if state.copies_stale:
            self.half_copies.refresh()
        if state.is_shared:
            for parameter, kept in bound.written:
                parameter.changed(except_copy=kept)
        updates, most = kind in (STEP, APPLY), 1 if meter and meter.on_host else update_rule.FACTOR_RING
        while steps:
            count = most if steps > most else steps
            steps -= count
            if updates and state.counters.schedule:
                state.counters.supply_factors(count, kind == STEP)
            try:
                (replay or bound.replay).run(count, kind)
                if updates:
                    state.counters.count_steps(count, kind == STEP)
            except BaseException:
                state.counters.count_lost |= updates
                raise
            if meter:
                meter.count(bound, count)

    def read(self, held: DeviceArray) -> np.ndarray:
        return self.read_all([held])[0]

    def read_all(self, tensors: list[DeviceArray]) -> list[np.ndarray]:
        """Queues every read before it waits for any."""
        check_faults = self.faults_later()
        reads = [self.device.read_later(held.memory) for held in tensors[:-1]]
        last = self.device.read(tensors[-1].memory)
        raws = [*(read() for read in reads), last]
        check_faults()
        return [from_bytes(raw, held.type) for raw, held in zip(raws, tensors, strict=True)]

    def check_faults(self) -> None:
        self.faults_later()()

    def faults_later(self) -> Callable[[], None]:
        """A function that raises if the work queued so far met a fault, such as an index out of range."""
        if not (self.state.is_shared or self.state.faults.possible):
            return lambda: None
        engines = self.relatives if self.state.is_shared else (self,)
        codes = [(each, each.state.faults.code_later()) for each in engines if each.state.faults.possible]

        def check() -> None:
            for engine, read in codes:
                if code := read():
                    raise engine._fault(code)

        return check

    def _fault(self, code: int) -> InputError:
        self.state.dismiss_fault()
        self.state.faults.reported, self.has_gradients = True, False
        message = (
            "another rank's batch has an index or an integer that is out of range"
            if code == slots.FAULT_ELSEWHERE
            else fault_info.fault_message(self.graph, code)
        )
        undone = "\n  that call, and any steps queued behind it, changed nothing"
        message += undone * (self.loss is not None)
        # Not the one that is raised, whose traceback would keep its callers' memory.
        self.state.faults.last = InputError(message)
        return InputError(message)
