"""`gk.compile`: a PyTorch model, its loss and its optimizer as one step."""

import operator
import threading
from collections.abc import Sequence
from typing import Any

import torch

from ...backends.runtime import Memory
from ...frontend.importers.pytorch.nests import Form, flatten
from ...ir.support.errors import InputError
from ..session import Session
from .execution import Execution
from .settings import Settings
from .sleep import contents_of, wake_all
from .tracer import Tracer
from .updates import drop_gradients
from .variant import Match
from .watch import Changed

# Each holds scratch memory.
_MOST_KEPT = 8


class CompiledStep:
    """Made by `gk.compile`. A call is `zero_grad`, the loss, `backward`, clipping and the update."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._lock = settings, threading.RLock()
        self._tracers = {training: Tracer(settings) for training in (False, True)}
        # The latest first.
        self._executions: dict[bool, list[Execution]] = {False: [], True: []}
        self._last: Execution | None = None
        self._totals: dict[tuple[str, Any], Memory] = {}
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
            if self._last is None:
                raise InputError(
                    "there is no Session before the first step, whose arguments decide its shapes"
                )
            self._last.bring_to_device()
            return self._last.session

    def _prepare(self, training: bool, args: Any, kwargs: Any) -> tuple[Execution, list[Any], Match]:
        settings, leaves = self._settings, list[Any]()
        if torch.is_autocast_enabled(settings.place.type):
            settings.check_autocast()
        form = flatten((args, kwargs), leaves)
        if training:
            self._follow_groups()
        position, found, changes = self._find(training, form, leaves)
        if training and settings.ranks.size > 1 and not self._ranks_agree(position):
            found = None
        if found is None:
            found = self._compile(training, form, leaves, changes)
        elif position and (not training or settings.ranks.size == 1):
            self._executions[training].insert(0, self._executions[training].pop(position))
        return found[0], leaves, found[1]

    def _follow_groups(self) -> None:
        now = self._settings.optimized()
        if len(now) != len(self._optimized) or not all(map(operator.is_, now, self._optimized)):
            self._optimized, self._optimized_ids = now, frozenset(map(id, now))

    def _find(
        self, training: bool, form: Form, leaves: Sequence[Any]
    ) -> tuple[int, tuple[Execution, Match] | None, list[Changed]]:
        changes = []
        for position, execution in enumerate(self._executions[training]):
            variant = execution.variant
            if training and variant.optimized is not self._optimized_ids:
                changes.append(Changed("the optimizer's parameters"))
            elif isinstance(found := variant.look(form, leaves), Changed):
                changes.append(found)
            elif execution.is_housed():
                return position, (execution, found), changes
            else:
                changes.append(Changed("the type or the memory of a tensor"))
        return -1, None, changes

    def _versions_now(self) -> list[int]:
        return [x._version for x in contents_of(self._optimized)]

    def _ranks_agree(self, position: int) -> bool:
        """On which trace to use. If one has none or another, they all make one that serves every rank."""
        is_edited = self._versions_now() != self._versions
        numbers = self._settings.ranks.meet("choosing the step's trace", 2 * (position + 1) + is_edited)
        if any(number % 2 for number in numbers):
            for execution in self._executions[True]:
                execution.mark_edited()
        return len({number // 2 for number in numbers}) == 1

    def _compile(
        self, training: bool, form: Form, leaves: Sequence[Any], changes: list[Changed]
    ) -> tuple[Execution, Match]:
        settings, kept = self._settings, self._executions[training]
        wake_all()
        settings.check_model()
        with torch.inference_mode(False), torch.autocast(settings.place.type, enabled=False):
            variant = self._tracers[training].trace(
                form, leaves, changes, self._optimized_ids if training else None
            )
            match = variant.look(form, leaves)
            if isinstance(match, Changed):
                raise InputError(f"{match.label} changes by itself, so no trace of the loss would hold")
            execution = Execution(variant, settings, self._totals)
        for dropped in kept[_MOST_KEPT - 1 :]:
            dropped.settle()
        kept[:] = execution, *kept[: _MOST_KEPT - 1]
        return execution, match
