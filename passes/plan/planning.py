"""From a fused IRModule to an ExecutionPlan: order the calls, join them, place their tensors, compile."""

import time
from collections.abc import Callable, Sequence

from ...ir.dtypes import to_memory
from ...ir.kernel import Launch
from ...ir.plan import NO_KERNEL, Buffer, Dispatch, ExecutionPlan, KernelCode
from ...ir.program import IRModule, read
from ..context import PassContext
from ..work import narrow_format, work
from .loops import plan_bodies, repeated
from .memory import Place, place_tensors
from .ordering import Group, order_tasks
from .sizes import check_sizes
from .skipping import mark_skips
from .tasks import Tensor, find_tasks

Compile = Callable[[Sequence[Launch]], tuple[Sequence[bytes], Sequence[KernelCode]]]


def dispatch_groups(ir_module: IRModule, context: PassContext) -> list[Group]:
    """The tasks of each dispatch, in the plan's order."""
    return _placed_groups(ir_module, context)[0]


def _placed_groups(
    ir_module: IRModule, context: PassContext
) -> tuple[list[Group], dict[Tensor, Place], tuple[int, ...]]:
    groups = _ordered_groups(ir_module, context)
    places, arenas = place_tensors(groups, context.spec)
    return repeated(groups, places), places, arenas


def _ordered_groups(ir_module: IRModule, context: PassContext) -> list[Group]:
    tasks = find_tasks(read(ir_module))
    for task in tasks:
        check_sizes(task, context.spec)
    if "skip" not in context.disabled:
        mark_skips(tasks, context.spec)
    plan_bodies(tasks, context.spec, lambda body: _ordered_groups(body, context))
    return order_tasks(tasks, context.spec, join="join" not in context.disabled)


def draft_plan(ir_module: IRModule, context: PassContext) -> tuple[ExecutionPlan, list[Launch]]:
    """The plan without code, and the launch that each of its kernels is to be."""
    used: list[Launch] = []

    def postpone(launches: Sequence[Launch]) -> tuple[list[bytes], list[KernelCode]]:
        used.extend(launches)
        return [], []

    return make_plan(ir_module, context, postpone), used


def make_plan(ir_module: IRModule, context: PassContext, compile: Compile) -> ExecutionPlan:
    started, record = time.perf_counter(), context.record
    groups, places, arenas = _placed_groups(ir_module, context)

    buffers: list[Buffer] = []
    constants: dict[int, bytes] = {}
    numbers: dict[Tensor | str, int] = {}

    def buffer(tensor: Tensor) -> int:
        key = tensor if tensor.slot is None else tensor.slot
        if key not in numbers:
            numbers[key] = len(buffers)
            arena, offset = places[tensor][:2] if tensor.slot is None else (0, 0)
            buffers.append(Buffer(tensor.type, tensor.slot, arena, offset))
            if tensor.constant is not None:
                constants[numbers[key]] = to_memory(tensor.constant.array, tensor.type.dtype).tobytes()
        return numbers[key]

    launches: dict[Launch, int] = {}
    dispatches = tuple(
        Dispatch(
            kernel=NO_KERNEL
            if group[0].collective
            else launches.setdefault(tuple(task.kernel for task in group), len(launches)),
            operands=tuple(buffer(tensor) for task in group for tensor in (*task.inputs, *task.outputs)),
            writes=tuple(buffer(tensor) for task in group for tensor in task.outputs),
            label=_label(group),
            origins=tuple(dict.fromkeys(origin for task in group for origin in task.origins)),
            operators=tuple(work(task.kernel).operators for task in group),
            nbytes=sum(work(task.kernel).nbytes for task in group),
            flops=sum(work(task.kernel).flops for task in group),
            collective=group[0].collective,
            narrow=narrow_format(task.kernel for task in group),
        )
        for group in groups
    )
    record.dispatches, record.distinct_launches = len(dispatches), len(launches)
    planned = time.perf_counter()
    record.seconds["plan"] = planned - started
    binaries, kernels = compile(list(launches)) if launches else ((), ())
    record.seconds["codegen"] = time.perf_counter() - planned
    return ExecutionPlan(tuple(buffers), arenas, constants, tuple(binaries), tuple(kernels), dispatches)


def _label(group: Group) -> str:
    if group[0].collective:
        return f"{group[0].collective} of {len(group[0].inputs)} tensors"
    return " + ".join(f"{task.kernel.name} {task.kernel.domain}" for task in group)
