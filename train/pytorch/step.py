"""`gk.compile`: a PyTorch model, its loss and its optimizer as one step."""

import contextlib
import operator
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...backends.runtime import Memory
from ...frontend.graph import Graph
from ...frontend.importers.pytorch.live.call import is_input
from ...frontend.importers.pytorch.live.nests import Form, flatten
from ...ir.support.errors import InputError
from ..build.report import OptimizeReport
from ..build.sessions import TrainingOptions
from ..engine.scratch import Scratch
from ..session import Session, engine_of
from .execution import Execution
from .fetch_on_use import contents_of, wake_all
from .python_changes import Changed
from .settings import Settings
from .tracer import Tracer
from .updates import drop_gradients
from .variant import Match

_MOST_KEPT = 8
# After so many sets of sizes, the first is taken to be just one of many.
_RAGGED = 4


class CompiledStep:
    """Made by `gk.compile`. A call is `zero_grad`, the loss, `backward`, clipping and the update."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._lock = settings, threading.RLock()
        self._tracers = {training: Tracer(settings) for training in (False, True)}
        # The latest first.
        self._executions: dict[bool, list[Execution]] = {False: [], True: []}
        self._last: Execution | None = None
        self._last_sizes: dict[str, int] = {}
        # By the mode and the shapes of a call, what served the last such.
        self._served = weakref.WeakValueDictionary[tuple[Any, ...], Execution]()
        self._common: dict[tuple[str, Any], Memory] = {}
        self._scratch = Scratch(settings.device)
        self._optimized: list[torch.Tensor] = []
        self._optimized_ids: frozenset[int] = frozenset()
        self._versions: list[int] = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            raise InputError("a step needs gradients, but they are switched off here: call step.evaluate")
        with self._lock:
            execution, leaves, match = self._prepare(True, args, kwargs)
            if execution is not self._last:
                if self._last:
                    execution.continue_from(self._last)
                self._last = execution
            self._last_sizes = match.sizes
            drop_gradients(contents_of(self._optimized))
            result = execution.run(leaves, match)
            for optimizer in self._settings.optimizers:
                optimizer._opt_called = True
            if self._settings.ranks.size > 1:
                self._versions = self._versions_now()
            return result

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Any:
        """The same function with every module in `eval()`, and no update. The modes stay as they are."""
        with self._lock:
            execution, leaves, match = self._prepare(False, args, kwargs)
            return execution.run(leaves, match)

    def sync(self) -> None:
        """Brings the model and the optimizer up to date, and raises if a step met a fault."""
        with self._lock:
            for execution in (*self._executions[True], *self._executions[False]):
                execution.settle()
            self._settings.device.wait()
            wake_all()

    @property
    def session(self) -> Session:
        """Of the last call, for its plan, its memory and the like."""
        with self._lock:
            last = self._last_for("Session")
            last.bring_to_device()
            return last.session

    @property
    def report(self) -> OptimizeReport:
        """Of the last call's trace. Its `exact_sizes` says why sizes that vary do not share a plan."""
        with self._lock:
            return engine_of(self._last_for("report").session).compiler.report

    def _last_for(self, what: str) -> Execution:
        if self._last is None:
            raise InputError(f"there is no {what} before the first step, whose arguments decide its shapes")
        return self._last

    def _prepare(self, training: bool, args: Any, kwargs: Any) -> tuple[Execution, list[Any], Match]:
        settings, leaves = self._settings, list[Any]()
        if torch.is_autocast_enabled(settings.place.type):
            settings.check_autocast()
        form = flatten((args, kwargs), leaves)
        if training:
            self._follow_groups()
        kept, shapes = self._executions[training], tuple([x.shape for x in leaves if is_input(x)])
        if training and settings.ranks.size > 1:
            found = self._agreed(form, leaves, shapes)
        else:
            found = self._find(training, form, leaves, shapes)
        if found is None:
            looks = (self._look(each, training, form, leaves) for each in kept)
            found = self._compile(training, form, leaves, [x for x in looks if isinstance(x, Changed)])
        elif found[0] is not kept[0]:
            kept.remove(found[0])
            kept.insert(0, found[0])
        if len(kept) > 1:
            self._served[training, shapes] = found[0]
            if found[0].bounded_sizes >= _RAGGED and not (training and settings.ranks.size > 1):
                self._retire_fixed(kept)
        return found[0], leaves, found[1]

    def _retire_fixed(self, kept: list[Execution]) -> None:
        """Those for sizes that the latest serves too. A change of trace waits for the device."""
        for each in [each for each in kept if not each.variant.axes]:
            if kept[0].variant.sizes_for(tuple(each.variant.signature.shapes.values())) is not None:
                kept.remove(each)
                each.settle()

    def _follow_groups(self) -> None:
        now = self._settings.optimized()
        if len(now) != len(self._optimized) or not all(map(operator.is_, now, self._optimized)):
            self._optimized, self._optimized_ids = now, frozenset(map(id, now))

    def _look(
        self, execution: Execution, training: bool, form: Form, leaves: Sequence[Any]
    ) -> Match | Changed:
        if training and execution.variant.optimized is not self._optimized_ids:
            return Changed("the optimizer's parameters")
        found = execution.variant.look(form, leaves)
        if isinstance(found, Changed) or execution.is_housed():
            return found
        return Changed("the type or the memory of a tensor")

    def _find(
        self, training: bool, form: Form, leaves: Sequence[Any], shapes: tuple[Any, ...]
    ) -> tuple[Execution, Match] | None:
        """The trace that leaves the fewest sizes free. A later, freer one would compile its plans again."""
        able = [each for each in self._executions[training] if each.variant.sizes_for(shapes) is not None]
        if len(able) > 1:
            usual = self._served.get((training, shapes))
            able.sort(key=lambda each: (each is not usual, each.variant.freedom))
        for execution in able:
            if not isinstance(found := self._look(execution, training, form, leaves), Changed):
                return execution, found
        return None

    def _versions_now(self) -> list[int]:
        return [x._version for x in contents_of(self._optimized)]

    def _agreed(
        self, form: Form, leaves: Sequence[Any], shapes: tuple[Any, ...]
    ) -> tuple[Execution, Match] | None:
        """As `_find`, among the traces that serve every rank. If there is none, they all make one."""
        kept, is_edited = self._executions[True], self._versions_now() != self._versions
        able = (n for n, each in enumerate(kept) if each.variant.sizes_for(shapes) is not None)
        looks = {n: self._look(kept[n], True, form, leaves) for n in able}
        matches = {n: found for n, found in looks.items() if not isinstance(found, Changed)}
        bits = sum(2 << n for n in matches) + is_edited
        everyones = self._settings.ranks.meet("choosing the step's trace", bits)
        if any(each & 1 for each in everyones):
            for execution in kept:
                execution.mark_edited()
        common = [(kept[n], found) for n, found in matches.items() if all(x & 2 << n for x in everyones)]
        return min(common, key=lambda each: each[0].variant.freedom, default=None)

    def _compile(
        self, training: bool, form: Form, leaves: Sequence[Any], changes: list[Changed]
    ) -> tuple[Execution, Match]:
        settings, kept = self._settings, self._executions[training]
        wake_all()
        settings.check_model()
        with torch.inference_mode(False), torch.autocast(settings.place.type, enabled=False):
            variant, spread = self._tracers[training].trace(
                form, leaves, changes, self._optimized_ids if training else None
            )
            match = variant.look(form, leaves)
            if isinstance(match, Changed):
                raise InputError(f"{match.label} changes by itself, so no trace of the loss would hold")
            execution = Execution(variant, spread, settings, self._common, self._scratch)
        for dropped in kept[_MOST_KEPT - 1 :]:
            dropped.settle()
        kept[:] = execution, *kept[: _MOST_KEPT - 1]
        return execution, match


@contextlib.contextmanager
def being_tuned(
    step: CompiledStep, given: TrainingOptions
) -> Iterator[tuple[Graph, dict[str, int], TrainingOptions]]:
    """The last call's Graph, sizes and build. Afterwards the step uses the file that `given` may name."""
    with step._lock:
        if step._settings.ranks.size > 1:
            raise InputError("a step is tuned in a single process, whose records the ranks then read")
        last = step._last_for("plan to tune")
        step.sync()
        yield last.variant.graph, step._last_sizes, last.keywords_now() | given
        step._settings.keywords |= given
        for execution in (*step._executions[True], *step._executions[False]):
            execution.build_again()
