"""The stages of compiling a Session's step, for people to look at."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from ...backends import launch_source
from ...frontend.analysis import size_info
from ...ir.plan import Buffer, ExecutionPlan
from ...ir.support.errors import InputError
from ...ir.support.imports import import_compiler
from ...train.build.compiler import compile_ir
from ...train.engine.engine import Engine
from ..sample_inputs import all_sizes

if TYPE_CHECKING:
    from ...ir.program import IRModule
    from ...passes.plan.ordering import Group


class _Reached(Exception):
    """Stops a compilation at the stage that is wanted, so that a later failure cannot hide it."""


class Inspector:
    """It compiles what a Session on this engine would, tuning records included, but binds no memory to it."""

    def __init__(self, engine: Engine, sizes: Mapping[str, int]) -> None:
        kind, outputs, known = engine.main_kind, engine.all_outputs, all_sizes(engine, sizes)
        inputs = engine.graph.inputs
        types = {name: size_info.tensor_type(inputs[name], known) for name in engine.needed(kind, outputs)}
        self.compiler = engine.compiler
        self._step = engine.entry(kind, outputs, types), engine.state.schema
        _, self._context, self._settings = self.compiler.tuned(*self._step)

    def plan(self) -> ExecutionPlan:
        return self.compiler.plan(*self._step)

    def _stages(self) -> list[str]:
        import_compiler()
        from ...passes.pipeline import PASSES

        return ["lowering", *(each.name for each in PASSES if each.serves(self._context))]

    def module_after(self, stage: str) -> "IRModule":
        """`stage` is "lowering" or the name of a pass."""
        if stage not in (stages := self._stages()):
            raise InputError(f"there is no pass {stage!r}: the IR can be shown after {', '.join(stages)}")

        def observer(done: str, ir_module: "IRModule") -> None:
            if done == stage:
                raise _Reached(ir_module)

        context = dataclasses.replace(self._context, observer=observer)
        try:
            compile_ir(lambda: self.compiler.lower(*self._step), context, self._step[0].kind)
        except _Reached as reached:
            return reached.args[0]
        raise InputError(f"{stage} did not run: GRADKILN_DISABLE_PASSES or a tuning record switches it off")

    def groups(self) -> "list[Group]":
        """The tasks of each dispatch, numbered as in the plan."""
        ir_module = self.module_after(self._stages()[-1])
        from ...passes.plan.planning import dispatch_groups

        return dispatch_groups(ir_module, self._context)

    def source(self, group: "Group") -> str:
        return launch_source(tuple(task.kernel for task in group), self._context.spec, self._settings)


class Lifetime(NamedTuple):
    """A buffer, and the first and last dispatch that use it."""

    buffer: Buffer
    constant: bool
    first: int
    last: int


def lifetimes(plan: ExecutionPlan) -> list[Lifetime]:
    """In order of first use."""
    uses: dict[int, list[int]] = {}
    for number, dispatch in enumerate(plan.dispatches):
        for index in dispatch.operands:
            uses.setdefault(index, []).append(number)
    return [Lifetime(plan.buffers[n], n in plan.constants, used[0], used[-1]) for n, used in uses.items()]
