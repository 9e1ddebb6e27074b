"""Keeping the half copies of weights equal to the weights, whoever changes those."""

from typing import Any

from ...backends.runtime import bind
from ...ir.plan import ExecutionPlan, written_slots
from ...ir.state import slots
from ...ir.state.precision import half_copy
from ..build.compiler import Compiler
from .parameters import Parameter
from .replay import Replay
from .state import State


class HalfCopies:
    """A plan that writes a weight writes its own Session's copy too. Any other change leaves that stale."""

    def __init__(self, compiler: Compiler, state: State) -> None:
        self._compiler, self._state = compiler, state
        self._cast: Replay | None = None

    def bind(self) -> Replay | None:
        """The plan that makes every copy anew, if there are any."""
        state = self._state
        if self._cast is None and state.schema.precision.copied:
            types = state.schema.precision.slots(state.schema.parameters)
            plan = self._compiler.helper("half copies", {"copies": types}, self._module, plain=True)
            self._cast = Replay(state.device, bind(state.device, plan, state.memory))
        return self._cast

    def unbind(self) -> None:
        self._cast = None

    def refresh(self) -> None:
        if self._state.copies_stale and (cast := self.bind()):
            cast.run(1, "half copies")
            self._state.copies_stale = bool(self._state.lent)

    def written_by(self, plan: ExecutionPlan) -> list[tuple[Parameter, str | None]]:
        """The parameters that a plan writes, each with the type of the copy that it keeps up to date."""
        written = written_slots(plan)
        dtype = self._state.schema.precision.dtype
        return [
            (parameter, dtype if half_copy(name) in written else None)
            for name, parameter in self._state.parameters.items()
            if slots.parameter(name) in written
        ]

    def _module(self) -> Any:
        from ...ir.program import Builder

        b, schema = Builder(), self._state.schema
        weights = {
            name: b.slot(slots.parameter(name), schema.parameters[name]) for name in schema.precision.copied
        }
        return b.finish(
            {half_copy(name): b.emit("cast", x, dtype=schema.precision.dtype) for name, x in weights.items()}
        )
