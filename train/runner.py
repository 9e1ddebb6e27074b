"""The side of a Session that the rest of the package uses: its turns, its Engine and its launches."""

import weakref
from collections.abc import Mapping
from typing import Any

from ..ir.support.errors import InputError
from .build.compiler import RUN
from .data.loader import Filler
from .data.padding import Padded, repadded
from .engine.binding import BoundPlan
from .engine.engine import Engine
from .engine.named_memory import CheckedInput, check_present
from .engine.replay import Backlog
from .metrics.meter import Meter


class Runner:
    def __init__(self, engine: Engine, share: "Runner | None") -> None:
        self._open: Engine | None = engine
        self.backlog: Backlog = share.backlog if share else Backlog()
        if share:
            with self.lock:
                engine.relatives = share.engine().relatives
                engine.relatives.add(engine)
        # The Trainer whose configuration was applied last.
        self.configured_by: object = None
        # Whatever else keeps device memory for this Session, to be cleared when it closes.
        self.stores: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def lock(self) -> Any:
        return self.backlog.lock

    def engine(self) -> Engine:
        """Every operation but a repeated step starts here."""
        if self._open is None:
            raise InputError("this Session is closed")
        self.backlog.flush()
        return self._open

    def trainable(self, operation: str) -> Engine:
        engine = self.engine()
        if engine.loss is None:
            raise InputError(f"{operation} needs a training Session, but this one was built for inference")
        return engine

    def launch(
        self, engine: Engine, kind: str, inputs: Mapping[str, Any] | None, exact: bool = False
    ) -> BoundPlan:
        """For a loop, which holds no turn between its steps."""
        with self.lock:
            self.backlog.flush()
            return self.queue(engine, kind, inputs, exact)

    def queue(
        self, engine: Engine, kind: str, inputs: Mapping[str, Any] | None, exact: bool = False
    ) -> BoundPlan:
        given = {} if inputs is None else engine.checker.check(repadded(engine, inputs, kind != RUN))
        if given:
            types = {name: each.type for name, each in given.items()}
            if engine.set_by_name:
                types = engine.named_types() | types
        else:
            types = {name: held.type for name, held in engine.training.inputs.items()}
        remedy = "pass it with the other inputs of each step, or call set_input to keep one value"
        check_present(engine.needed(kind, engine.all_outputs), types, remedy)
        exact = exact or isinstance(inputs, Padded)
        bound = engine.prepare(kind, engine.all_outputs, types, engine.training, exact=exact)
        engine.checker.recheck(bound.entry.sizes, engine.training.ids, given)
        engine.training.write(given)
        engine.set_by_name.difference_update(given)
        if type(inputs) is Filler:
            with engine.idling():
                engine.launch(bound)
        else:
            engine.launch(bound)
        engine.outputs = bound.outputs
        return bound

    def evaluate(
        self,
        engine: Engine,
        outputs: tuple[int, ...],
        given: Mapping[str, CheckedInput],
        meter: Meter | None = None,
        exact: bool = False,
    ) -> BoundPlan:
        """The caller holds the lock."""
        self.backlog.flush()
        needed = engine.needed(RUN, outputs, meter)
        kept = {
            name: engine.training.inputs[name]
            for name in engine.set_by_name.intersection(needed) - set(given)
        }
        types = {name: each.type for source in (kept, given) for name, each in source.items()}
        check_present(needed, types, "pass it to run, or choose outputs= that do not need it")
        bound = engine.prepare(RUN, outputs, types, engine.evaluation, meter, exact)
        ids = {name: words for name, words in engine.training.ids.items() if name in kept}
        engine.checker.recheck(bound.entry.sizes, ids, given)
        engine.evaluation.write({name: given[name] for name in needed if name in given})
        for name, (type, memory) in kept.items():
            engine.device.copy(engine.evaluation.hold(name, type), memory)
        engine.launch(bound)
        return bound

    def close(self) -> None:
        if self._open is not None:
            try:
                engine = self.engine()
                engine.device.wait()
                # The parameters live on, so their users must learn of steps that changed nothing.
                if engine.state.is_shared and engine.loss is not None:
                    engine.check_faults()
            finally:
                self._open = None
                for store in self.stores:
                    store.clear()
