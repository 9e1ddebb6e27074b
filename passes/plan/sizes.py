"""Refuses the tensors that a device cannot hold, and those whose elements a kernel cannot count."""

from ...ir.device import DeviceSpec
from ...ir.kernel import Kernel, Node
from ...ir.ops import Kind
from ...ir.ops.gather import LOOKUPS
from ...ir.support.errors import DeviceError, ShapeError
from ...ir.support.origins import describe
from ...ir.types import MAX_INDEX, show
from .tasks import Task

# Random bits read a position as unsigned, and would repeat from here on.
_MOST_POSITIONS = 2**32
_ELSEWHERE = "use a smaller batch, or another device"


def check_sizes(task: Task, spec: DeviceSpec) -> None:
    for tensor in (*task.inputs, *task.outputs):
        if tensor.type.nbytes > spec.max_buffer_bytes:
            what = "an intermediate tensor" if tensor.slot is None else repr(tensor.slot)
            raise DeviceError(
                f"{what} of {tensor.type} takes {tensor.type.nbytes:,} bytes, but {spec.name} allows "
                f"{spec.max_buffer_bytes:,} in one buffer: {_ELSEWHERE}{_lines(task)}"
            )
    for node in task.kernel.nodes:
        if problem := _uncountable(node, task.kernel):
            raise ShapeError(f"{problem}: use a smaller batch{_lines(task)}")
        if node.type.size <= MAX_INDEX:
            continue
        if task.collective:
            raise ShapeError(f"ranks cannot exchange {node.type}, which has more than {MAX_INDEX:,} elements")
        # A view is never stored, and its positions fold into those of its operand.
        if not spec.has_int64 and node.kind is not Kind.MOVEMENT:
            raise DeviceError(
                f"{node.name} of {node.type} is past the {MAX_INDEX:,} elements that {spec.name} can index: "
                f"{_ELSEWHERE}{_lines(task)}"
            )


def _uncountable(node: Node, kernel: Kernel) -> str | None:
    if node.op == "iota" and node.type.size > _MOST_POSITIONS:
        return f"one draw has at most {_MOST_POSITIONS:,} random numbers, but this is {show(node.type.shape)}"
    if node.op in (*LOOKUPS, "scatter_add"):
        places = kernel.nodes[node.args[0]].type.shape[node.attr["axis"]]
        if places > MAX_INDEX:
            return f"{node.op} needs ids for {places:,} places, but int32 ends at {MAX_INDEX:,}"
    return None


def _lines(task: Task) -> str:
    return "".join(f"\n  {describe(origin)}" for origin in task.origins)
