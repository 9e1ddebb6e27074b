"""Seeded inputs for one kernel, and the outputs that they should give."""

import numpy as np

from ...ir.dtypes import is_float, is_half, rounded, to_memory
from ...ir.kernel import Kernel, Node
from ...ir.ops import ANCHORS, OPS, Kind
from ...ir.ops.grouped import GROUPED
from ...ir.state.storage import INT8_ZERO, NF4_LEVELS, Blocks
from ...ir.types import MAX_INDEX

# A prime, so that large tensors, which repeat this many numbers, have no two rows alike.
_DRAWN = 1_000_003
_NEED_POSITIVE = ("sqrt", "rsqrt", "log", "log1p", "pow", "bce")
_KEEP_SIGNS = ("sum", "add", "div", "reshape")


def products_per_element(kernel: Kernel) -> int:
    """The length of a contraction's sums; 1 for any other kernel."""
    if kernel.kind is not Kind.CONTRACTION:
        return 1
    node = kernel.nodes[kernel.anchors[0]]
    cost = OPS[node.op].cost(node.type, [kernel.nodes[arg].type for arg in node.args])
    return max(cost.flops // (2 * node.type.size), 1)


def reference_seconds(kernel: Kernel) -> float:
    """Roughly what NumPy takes, on one core."""
    products = kernel.domain.size * products_per_element(kernel)
    if kernel.kind is Kind.ATTENTION:
        q, k = (kernel.nodes[arg].type for arg in kernel.nodes[kernel.anchors[0]].args[:2])
        products = 2 * len(kernel.anchors) * q.size * k.shape[2]
    slow = sum(node.type.size for node in kernel.nodes if node.op in ("erf", "scatter_add", "random_bits"))
    elements = sum(node.type.size for node in kernel.nodes) + 30 * slow
    return elements * 5e-9 + products * (1e-10 if kernel.name in ("matmul", *GROUPED) else 1.5e-9)


def inputs(kernel: Kernel) -> list[np.ndarray]:
    """Values for which every operator is defined, and sums stay near one so that nothing saturates."""
    # For each node, the inputs that reach it without passing an anchor, and those that it adds up.
    feeds = [{n} for n in range(kernel.inputs)]
    terms = feeds.copy()
    positive, multiplied, limits = set[int](), set[int](), dict[int, int]()
    ends, codes = dict[int, int](), dict[int, Node]()
    # For an input whose exponentials may be multiplied together, how many of them are.
    compounded, exponents = dict[int, int](), set[int]()
    for node in kernel.nodes[kernel.inputs :]:
        reaching = set[int]().union(*(feeds[arg] for arg in node.args))
        feeds.append(set() if node.kind in ANCHORS else reaching)
        terms.append(set[int]().union(*(terms[arg] for arg in node.args if node.op in _KEEP_SIGNS)))
        if node.op in _NEED_POSITIVE or node.op == "div":
            for arg in node.args[1:] if node.op == "div" else node.args:
                positive |= feeds[arg] | terms[arg]
        if node.kind in (Kind.CONTRACTION, Kind.ATTENTION):
            multiplied |= reaching
        if node.op == "exp":
            exponents |= reaching
        if node.op == "recurrence" or (node.op == "running" and node.attr["reduction"] == "prod"):
            compounded |= dict.fromkeys(feeds[node.args[0]] & exponents, node.type.shape[node.attr["axis"]])
        if node.op == "sweep":
            compounded |= dict.fromkeys(reaching, node.attr["chunk"])
        if node.op == "unpack":
            codes[node.args[0]] = node
        if node.op in GROUPED:
            ends = dict.fromkeys(feeds[node.args[2]], kernel.nodes[node.args[0]].type.shape[0])
        if node.op in ("take", "gather", "scatter_add"):
            rows = kernel.nodes[node.args[0]].type.shape[node.attr["axis"]]
            limits |= {n: min(rows, limits.get(n, rows)) for n in feeds[node.args[1]]}
    scale = 0.5 if kernel.kind is Kind.ATTENTION else products_per_element(kernel) ** -0.25
    random, arrays = np.random.default_rng(int(kernel.key, 16)), []
    for n, type in enumerate(kernel.operands[: kernel.inputs]):
        count = min(type.size, _DRAWN)
        drawn: np.ndarray
        if n == 0 and any(kernel.skips):
            # Other inputs could not be what skipping takes them for, so nothing lies beyond these sizes.
            drawn = np.full(count, MAX_INDEX)
        elif n in codes:
            drawn = _random_codes(codes[n], random, scale if n in multiplied else 1)
        elif n in ends:
            drawn = random.multinomial(ends[n], np.full(count, 1 / count)).cumsum()
        elif not is_float(type.dtype):
            drawn = random.integers(limits.get(n, 4) if type.dtype == "int32" else 2, size=count)
        elif n in positive or type.size == 1:
            drawn = random.uniform(0.25, 0.75, count)
        else:
            spread = scale if n in multiplied else compounded.get(n, 1) ** -0.5
            drawn = random.standard_normal(count, "float32") * spread
        drawn = rounded(drawn, type.dtype) if is_half(type.dtype) else to_memory(drawn, type.dtype)
        arrays.append(np.resize(drawn, type.shape))
    return arrays


def _random_codes(unpack: Node, random: np.random.Generator, scale: float) -> np.ndarray:
    """Any other words would have scales and levels next to zero, under which every candidate looks right."""
    blocks = Blocks.of(unpack.type.shape, unpack.attr["storage"])
    words = np.resize(random.integers(2**32, size=min(blocks.words, _DRAWN), dtype="uint32"), blocks.words)
    scales = words[blocks.first_scale : blocks.first_level].view("<f4")
    scales[:] = (
        np.resize(random.uniform(1, 2, 1009), scales.size) * scale / (INT8_ZERO if blocks.bits == 8 else 1)
    )
    words[blocks.first_level :] = NF4_LEVELS.view("<u4")[: blocks.words - blocks.first_level]
    return words.view("int32")


def reference(kernel: Kernel) -> list[bytes]:
    """The outputs, worked out in float64."""
    from ...ir.reference import run_kernel

    results = zip(run_kernel(kernel, inputs(kernel)), kernel.operands[kernel.inputs :], strict=True)
    with np.errstate(over="ignore"):
        return [to_memory(array, type.dtype).tobytes() for array, type in results]
