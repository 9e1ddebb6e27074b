"""Compiling a module's plans. This file imports the compiler, so only exporting imports it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...frontend.graph import Graph
from ...frontend.lowering import lower
from ...ir.device import DeviceSpec
from ...ir.plan import ExecutionPlan, KernelCode
from ...ir.state.precision import Precision
from ...ir.support.errors import ShapeError
from ...ir.support.progress import progress_bar
from ...passes.context import PassContext
from ...passes.fold_weights import FoldedWeights
from ...passes.pipeline import run_passes
from ...passes.plan.planning import draft_plan
from ...train.build.compiler import compile_tuned
from ..module.contents import FOLDED, slot
from ..module.manifest import MOST_ELEMENTS
from .combinations import Combination


class Plans(NamedTuple):
    """`folded` has the bytes of each slot that `folding` writes."""

    runs: list[ExecutionPlan]
    folding: ExecutionPlan
    folded: tuple[int, ...]


def compile_plans(
    graph: Graph,
    outputs: Sequence[int],
    combinations: Sequence[Combination],
    spec: DeviceSpec,
    precision: Precision,
    settings: Mapping[str, str],
) -> Plans:
    """A plan for each combination. Their code is generated together, so that no symbol is defined twice."""
    folded, drafts = FoldedWeights(lambda number: slot(FOLDED, number)), []
    # With no half copies on offer, the casts of weights stay in the program, to be folded.
    context = PassContext(spec, precision=precision, guarded=True, folded=folded)
    with progress_bar("Exporting", len(combinations) + 1) as bar:
        for each in combinations:
            module = lower(graph, sizes=each.sizes, training=False, outputs=outputs, bounded=each.bounded)
            drafts.append(draft_plan(run_passes(module, context), context))
            bar.show(1)
        if folded.slots:
            drafts.append(draft_plan(run_passes(folded.finish(), context, "fold_weights"), context))
        else:
            drafts.append((ExecutionPlan((), (), {}, (), (), ()), []))
        for plan, _ in drafts:
            _refuse_oversize(plan)
        bar.show(note="generating code")
        launches = list(dict.fromkeys(launch for _, used in drafts for launch in used))
        binaries, kernels = compile_tuned(launches, spec, settings, "export")
    code = dict(zip(launches, kernels, strict=True))
    *runs, folding = (_with_code(plan, binaries, [code[each] for each in used]) for plan, used in drafts)
    return Plans(runs, folding, tuple(value.type.nbytes for value in folded.slots))


def _refuse_oversize(plan: ExecutionPlan) -> None:
    for buffer in plan.buffers:
        if buffer.type.size > MOST_ELEMENTS:
            raise ShapeError(
                f"a module's tensors have at most {MOST_ELEMENTS:,} elements, "
                f"but {buffer.slot or 'one in between'} is {buffer.type}"
            )


def _with_code(
    plan: ExecutionPlan, binaries: Sequence[bytes], kernels: Sequence[KernelCode]
) -> ExecutionPlan:
    numbers = {old: new for new, old in enumerate(dict.fromkeys(code.binary for code in kernels))}
    return dataclasses.replace(
        plan,
        binaries=tuple(binaries[old] for old in numbers),
        kernels=tuple(dataclasses.replace(code, binary=numbers[code.binary]) for code in kernels),
    )
