"""Tells the kernels of a plan for bounds which rows and terms lie beyond the true sizes."""

import functools
from collections.abc import Sequence

from ...ir.device import DeviceSpec
from ...ir.kernel import Kernel, Node, Skips
from ...ir.ops import Kind
from ...ir.state import slots
from ...ir.types import MAX_INDEX, TensorType
from .spans import NOWHERE, Known, Spans, along, in_result, in_units, known_in, true_sizes, unneeded_inputs
from .tasks import Task, Tensor

# A smaller kernel has too little work to repay the test.
LEAST_ELEMENTS = 4096


def mark_skips(tasks: Sequence[Task], spec: DeviceSpec) -> None:
    """`tasks` come after their producers."""
    sizes = next((x for task in tasks for x in task.inputs if x.slot == slots.SIZES), None)
    if sizes is None:
        return
    held: dict[Tensor, Known] = {sizes: true_sizes(sizes.type)}
    known: dict[Task, list[Known]] = {}
    for task in (task for task in tasks if not task.collective):
        known[task] = known_in(task.kernel, [held.get(x, Known()) for x in task.inputs])
        held.update((x, known[task][n]) for x, n in zip(task.outputs, task.kernel.outputs, strict=True))

    unneeded: dict[Tensor, Spans] = {}
    for task in (task for task in reversed(tasks) if not task.collective):
        kernel, outputs = (
            task.kernel,
            [unneeded.get(x, NOWHERE) if x.scratch else NOWHERE for x in task.outputs],
        )
        for x, spans in zip(task.inputs, unneeded_inputs(kernel, known[task], outputs), strict=True):
            unneeded[x] = unneeded.get(x, spans) & spans
        skips = Skips(
            tuple(sorted(_rows(kernel, known[task], outputs))), tuple(sorted(_terms(kernel, known[task])))
        )
        largest = max(node.type.size for node in kernel.nodes)
        if (
            any(skips)
            and LEAST_ELEMENTS <= largest <= MAX_INDEX // 2
            and len(kernel.operands) < spec.max_operands
        ):
            task.kernel, task.inputs = _with_skips(kernel, skips, sizes.type), [sizes, *task.inputs]


def _rows(kernel: Kernel, known: Sequence[Known], unneeded: Sequence[Spans]) -> Spans:
    blank = [(n, spans | known[n].zero) for n, spans in zip(kernel.outputs, unneeded, strict=True)]
    if kernel.kind is Kind.REDUCE:
        row = kernel.nodes[kernel.reductions[0]]
        blank = [
            (n, spans if kernel.nodes[n].type.size == row.type.size else in_result(kernel, row, 0, spans))
            for n, spans in blank
        ]
    common = frozenset.intersection(*(spans for _, spans in blank))
    if kernel.name == "matmul" and not kernel.reductions:
        return frozenset(in_units(common, kernel.domain.shape[-1]))
    return common if kernel.kind in (Kind.POINTWISE, Kind.REDUCE) else NOWHERE


def _terms(kernel: Kernel, known: Sequence[Known]) -> Spans:
    if kernel.name != "matmul":
        return NOWHERE
    sides = zip(kernel.nodes[kernel.anchors[0]].args, (-1, -2), strict=True)
    left, right = (frozenset(along(known[n].zero, kernel.nodes[n].type, axis)) for n, axis in sides)
    return left & right


@functools.lru_cache(maxsize=1024)
def _with_skips(kernel: Kernel, skips: Skips, sizes: TensorType) -> Kernel:
    nodes = (node._replace(args=tuple(arg + 1 for arg in node.args)) for node in kernel.nodes)
    outputs = tuple(n + 1 for n in kernel.outputs)
    return Kernel((Node("slot", (), (), sizes), *nodes), kernel.inputs + 1, outputs, skips)
