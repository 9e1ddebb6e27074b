"""Compiling a module's plans. This file imports the compiler, so only exporting imports it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...frontend.graph import Graph
from ...frontend.lowering import lower
from ...frontend.tensor import Tensor
from ...ir.device import DeviceSpec
from ...ir.kernel import Launch
from ...ir.plan import ExecutionPlan, KernelCode
from ...ir.program import Builder
from ...ir.state import slots
from ...ir.state.precision import Precision, half_copy
from ...ir.support.errors import ShapeError
from ...ir.support.progress import progress_bar
from ...ir.types import TensorType
from ...passes.context import PassContext
from ...passes.fold_weights import FoldedWeights
from ...passes.pipeline import run_passes
from ...passes.plan.planning import draft_plan
from ...train.build.compiler import compile_tuned
from ..module.consistency import MOST_ELEMENTS
from ..module.contents import FOLDED, NO_PLAN, slot, slots_used
from .combinations import Combination

_Draft = tuple[ExecutionPlan, Sequence[Launch]]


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
    """A plan for each combination."""
    folded, drafts = FoldedWeights(lambda number: slot(FOLDED, number)), []
    # With no half copies on offer, the casts of weights stay in the program, to be folded.
    context = PassContext(spec, precision=precision, guarded=True, folded=folded)
    with progress_bar("Exporting", len(combinations) + 1) as bar:
        for each in combinations:
            drafts.append(_drafted(graph, outputs, each, context))
            bar.show(1)
        if folded.slots:
            drafts.append(draft_plan(run_passes(folded.finish(), context, "fold_weights"), context))
        else:
            drafts.append((NO_PLAN, []))
        bar.show(note="generating code")
        *runs, folding = _with_shared_code(drafts, spec, settings)
    return Plans(runs, folding, tuple(value.type.nbytes for value in folded.slots))


def compile_stages(
    stages: Sequence[tuple[Graph, Combination, DeviceSpec]],
    parameters: Mapping[str, Tensor],
    spec: DeviceSpec,
    precision: Precision,
    settings: Mapping[str, str],
) -> list[ExecutionPlan]:
    """A Generator's plans, and last the one that makes the half copies which they read.

    Nothing else is folded, so that all the stages read one copy of each weight.
    """
    drafts = []
    with progress_bar("Exporting", len(stages) + 1) as bar:
        for graph, each, own in stages:
            context, outputs = PassContext(own, precision=precision), range(len(graph.outputs))
            drafts.append(_drafted(graph, outputs, each, context))
            bar.show(1)
        b, used = Builder(), set().union(*(slots_used(plan) for plan, _ in drafts))
        copies = {
            half_copy(name): b.cast(
                b.slot(slots.parameter(name), TensorType(parameters[name].shape)), precision.dtype
            )
            for name in precision.copied
            if half_copy(name) in used
        }
        context = PassContext(spec)
        drafts.append(draft_plan(run_passes(b.finish(copies), context), context) if copies else (NO_PLAN, []))
        bar.show(note="generating code")
        return _with_shared_code(drafts, spec, settings)


def _drafted(graph: Graph, outputs: Sequence[int], sizes: Combination, context: PassContext) -> _Draft:
    module = lower(graph, sizes=sizes.sizes, training=False, outputs=outputs, bounded=sizes.bounded)
    return draft_plan(run_passes(module, context), context)


def _with_shared_code(
    drafts: Sequence[_Draft], spec: DeviceSpec, settings: Mapping[str, str]
) -> list[ExecutionPlan]:
    """It is generated together, so that no symbol is defined twice."""
    for plan, _ in drafts:
        _refuse_oversize(plan)
    launches = list(dict.fromkeys(launch for _, used in drafts for launch in used))
    binaries, kernels = compile_tuned(launches, spec, settings, "export")
    code = dict(zip(launches, kernels, strict=True))
    return [_with_code(plan, binaries, [code[each] for each in used]) for plan, used in drafts]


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
