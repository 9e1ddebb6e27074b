"""What a kernel must do at the least: its operators, the bytes that it moves and its arithmetic."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from ..ir.dtypes import is_half
from ..ir.kernel import Kernel
from ..ir.ops import ANCHORS, OPS, Kind


class Work(NamedTuple):
    """`operators` leaves out loads, constants and reshapes, which cost nothing of their own."""

    operators: tuple[str, ...]
    nbytes: int
    flops: int


@functools.lru_cache(maxsize=4096)
def work(kernel: Kernel) -> Work:
    """Each byte counts once, a multiply-add as two flops, and any other arithmetic as one an element."""
    body = kernel.nodes[kernel.inputs :]
    operators = tuple(node.name for node in body if node.op not in ("full", "reshape"))
    read = sum(_bytes_read(kernel, number) for number in range(kernel.inputs))
    written = sum(type.nbytes for type in kernel.operands[kernel.inputs :])
    return Work(operators or (body[-1].op,), read + written, _flops(kernel))


def narrow_format(kernels: Iterable[Kernel]) -> str:
    """Of the operands of the first product among them that is not in float32: "half", "tf32" or none."""
    for kernel in kernels:
        if kernel.kind in (Kind.CONTRACTION, Kind.ATTENTION):
            operand = kernel.nodes[kernel.nodes[kernel.anchors[0]].args[0]]
            if is_half(operand.type.dtype):
                return "half"
            if operand.op == "round_tf32":
                return "tf32"
    return ""


def _bytes_read(kernel: Kernel, number: int) -> int:
    """An input of which only a part is read, as by a slice or a look-up, costs that part."""
    whole, views, taken = kernel.nodes[number].type, {number}, 0
    for n, node in enumerate(kernel.nodes):
        if views.isdisjoint(node.args):
            continue
        if (
            node.op in ("reshape", "transpose", "unpack")
            and node.args[0] in views
            and n not in kernel.outputs
        ):
            views.add(n)
        else:
            reads = OPS[node.op].cost(node.type, [kernel.nodes[arg].type for arg in node.args]).reads
            taken += sum(count for arg, count in zip(node.args, reads, strict=True) if arg in views)
    return whole._replace(shape=(min(taken, whole.size),)).nbytes


def _flops(kernel: Kernel) -> int:
    flops, shared = 0, dict[str, int]()
    for node in kernel.nodes[kernel.inputs :]:
        op, operands = OPS[node.op], [kernel.nodes[arg].type for arg in node.args]
        if op.least:
            shared |= op.least(node.type, *operands, **node.attr)
        elif op.kind in ANCHORS:
            flops += op.cost(node.type, operands).flops
        elif op.kind is Kind.POINTWISE:
            flops += node.type.size
    return flops + sum(shared.values())
