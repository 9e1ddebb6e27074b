"""The Engine of a Session that trains among ranks."""

import contextlib
import logging
import zlib
from collections.abc import Iterator, Mapping

import numpy as np

from ...backends.devices import name_of
from ...ir.state.ranks import PRESENT
from ...ir.types import TensorType
from ..build.compiler import APPLY, BACKWARD, RUN, STEP, Compiler
from ..engine.binding import BoundPlan
from ..engine.engine import Engine
from ..engine.named_memory import SizedMemory
from ..engine.replay import Replay
from ..engine.state import State
from ..metrics.meter import Meter
from .agreement import describe_graph, describe_state
from .transport import choose_exchanger

log = logging.getLogger("gradkiln")

_STARTING = {STEP: "starting a step", BACKWARD: "starting a backward pass", APPLY: "starting an update"}
_ALIGNING = "comparing its Session with the others'"


class RankEngine(Engine):
    def __init__(self, compiler: Compiler, state: State, unreached: frozenset[str]) -> None:
        super().__init__(compiler, state, unreached)
        self._aligned = self._idle = False
        state.write(PRESENT, np.ones(1, "<f4"))
        ranks = state.ranks
        ranks.agree("building a Session", lambda: describe_graph(compiler, state) | describe_state(state))
        names = ranks.collect("building a Session", name_of(self.device))
        self.exchanger, how = choose_exchanger(ranks, self.device, names)
        log.info("%d ranks on %s sum their gradients %s", ranks.size, ", ".join(dict.fromkeys(names)), how)

    def align(self) -> None:
        """Checks that the ranks update alike, and gives them the leader's values of edited parameters."""
        state, ranks = self.state, self.state.ranks
        # All the ranks hold a fault, but perhaps only some have looked, and so cleared it.
        if any(ranks.meet(_ALIGNING, state.faults.reported)):
            state.dismiss_fault()
        state.faults.reported = False
        ranks.agree(_ALIGNING, lambda: describe_state(state))
        edited = ranks.collect(_ALIGNING, [name for name, each in state.parameters.items() if each.edited])
        doubtful = {name: state.parameters[name] for name in sorted(set().union(*edited))}
        own = {
            name: zlib.crc32(self.device.read(each.memory).data)
            for name, each in doubtful.items()
            if each.is_set
        }
        first, *others = ranks.collect(_ALIGNING, own)
        for name, parameter in doubtful.items():
            if name in first and any(other.get(name) != first[name] for other in others):
                words = self.device.read(parameter.memory)
                ranks.broadcast(_ALIGNING, words)
                state.set_parameter(name, words)
            parameter.edited = False
        self._aligned = True

    def launch(self, bound: BoundPlan, steps: int = 1, replay: Replay | None = None) -> None:
        """A rate or a weight that was set on some ranks alone would otherwise part their models unseen."""
        if bound.entry.kind != RUN:
            state = self.state
            edited = state.faults.reported or any(each.edited for each in state.parameters.values())
            summary = -1 if edited else zlib.crc32(repr(describe_state(state)).encode())
            summaries = set(state.ranks.meet(_STARTING[bound.entry.kind], summary))
            if summaries != {summary} or edited:
                self.align()
        super().launch(bound, steps, replay)

    def prepare(
        self,
        kind: str,
        outputs: tuple[int, ...],
        types: Mapping[str, TensorType],
        sized: SizedMemory,
        meter: Meter | None = None,
        exact: bool = False,
    ) -> BoundPlan:
        if kind != RUN and not self._aligned:
            self.align()
        return super().prepare(kind, outputs, types, sized, meter, exact)

    @contextlib.contextmanager
    def idling(self) -> Iterator[None]:
        """Inside, this rank takes part in steps, but its batch counts for nothing."""
        if self._idle:
            yield
            return
        self._set_idle(True)
        try:
            with self.meter.ignoring() if self.meter else contextlib.nullcontext():
                yield
        finally:
            self._set_idle(False)

    def _set_idle(self, idle: bool) -> None:
        self._idle = idle
        self.state.write(PRESENT, np.array([not idle], "<f4"))
