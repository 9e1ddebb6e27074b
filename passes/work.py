"""What a kernel must do at the least: its operators, the bytes that it moves and its arithmetic."""

import functools
import math
from typing import NamedTuple

import numpy as np

from ..ir.kernel import Kernel, Node
from ..ir.ops import ANCHORS, OPS, Kind

# The matrix products over query-key pairs that each operator needs. Twins in one kernel share theirs.
# Those marked True run over the values' dimension, and the others over the keys'.
_ATTENTION_PRODUCTS = {
    "attention": {"scores": False, "result": True},
    "attention_lse": {"scores": False},
    "attention_dq": {"scores": False, "d weights": True, "dq": False},
    "attention_dk": {"scores": False, "d weights": True, "dk": False},
    "attention_dv": {"scores": False, "dv": True},
}


class Work(NamedTuple):
    """`operators` leaves out loads, constants and reshapes, which cost nothing of their own."""

    operators: tuple[str, ...]
    nbytes: int
    flops: int


@functools.lru_cache(maxsize=4096)
def work(kernel: Kernel) -> Work:
    """Each byte counts once, a multiply-add as two flops, and any other arithmetic as one an element."""
    body = kernel.nodes[kernel.inputs :]
    operators = tuple(node.op for node in body if node.op not in ("full", "reshape"))
    read = sum(_bytes_read(kernel, number) for number in range(kernel.inputs))
    written = sum(type.nbytes for type in kernel.operands[kernel.inputs :])
    flops = sum(_flops(kernel, node) for node in body) + _attention_flops(kernel)
    return Work(operators or (body[-1].op,), read + written, flops)


def _bytes_read(kernel: Kernel, number: int) -> int:
    """An input of which only a part is read, as by a slice or a look-up, costs that part."""
    whole, views, taken = kernel.nodes[number].type, {number}, 0
    for n, node in enumerate(kernel.nodes):
        if views.isdisjoint(node.args):
            continue
        if node.op in ("reshape", "transpose") and n not in kernel.outputs:
            views.add(n)
        else:
            reads = OPS[node.op].cost(node.type, [kernel.nodes[arg].type for arg in node.args]).reads
            taken += sum(count for arg, count in zip(node.args, reads, strict=True) if arg in views)
    return whole._replace(shape=(min(taken, whole.size),)).nbytes


def _flops(kernel: Kernel, node: Node) -> int:
    op, operands = OPS[node.op], [kernel.nodes[arg].type for arg in node.args]
    if op.least:
        return op.least(node.type, *operands, **node.attr)
    if op.kind in ANCHORS and op.kind is not Kind.ATTENTION:
        return op.cost(node.type, operands).flops
    return node.type.size if op.kind is Kind.POINTWISE else 0


def _attention_flops(kernel: Kernel) -> int:
    if kernel.kind is not Kind.ATTENTION:
        return 0
    anchors = [kernel.nodes[n] for n in kernel.anchors]
    q, k, v = (kernel.nodes[arg].type.shape for arg in anchors[0].args[:3])
    needed = {name: wide for node in anchors for name, wide in _ATTENTION_PRODUCTS[node.op].items()}
    causal, window = anchors[0].attr["causal"], anchors[0].attr["window"] or q[2] + k[2]
    queries = np.arange(q[2])
    ends = np.minimum(queries + (1 if causal else window), k[2])
    pairs = int(np.maximum(ends - np.maximum(queries - window + 1, 0), 0).sum())
    return 2 * math.prod(q[:2]) * pairs * sum(v[3] if wide else q[3] for wide in needed.values())
