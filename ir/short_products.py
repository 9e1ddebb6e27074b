"""A small product of halves whose epilogue mixes its columns, as the gates of a recurrent cell do.

Its columns fall into `parts` runs of equal width. Whatever follows it is made of such runs too, and each of
its elements reads only the same row, and the same place in any run. So one thread makes them all.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .device import DeviceSpec
from .dtypes import is_half
from .ops import Kind
from .types import Shape, ceil_div

# What the warps of a block take between them in one step along the inner axis.
DEPTH = 256
# Of a block: the weights in its registers, the left operand in its shared memory, and its sums.
_MOST_WEIGHTS, _MOST_LEFT, _MOST_SUMS = 2**15, 2**15, 2**10
# Blocks read the same operands again. Beyond so many elements in all, larger tiles gain more than a launch.
_MOST_READ = 12 * 2**20
_MOST_RUNS = 8
_FREE = Kind.GENERATOR, Kind.POINTWISE, Kind.MOVEMENT


def has_short_products(spec: DeviceSpec) -> bool:
    return spec.tensor_cores in ("mma", "wgmma")


class ShortProduct(NamedTuple):
    rows: int
    width: int
    parts: int
    depth: int

    def blocks(self, tile: tuple[int, int]) -> int:
        return ceil_div(self.rows, tile[0]) * ceil_div(self.width, tile[1])

    def tiles(self) -> list[tuple[int, int]]:
        """The rows, and the columns of each part, that a block may take."""
        depth = ceil_div(self.depth, DEPTH) * DEPTH
        return [
            (rows, columns)
            for rows, columns in itertools.product((16, 32, 64), (8, 16, 32))
            if self.depth % 8 == 0
            and self.parts * columns * depth <= _MOST_WEIGHTS
            and rows * depth <= _MOST_LEFT
            and self.parts * columns * rows <= _MOST_SUMS
            and self.blocks((rows, columns)) * (rows + self.parts * columns) * depth <= _MOST_READ
        ]


def short_product(nodes: Sequence[Any], outputs: Sequence[int]) -> ShortProduct | None:
    """If a Kernel's nodes are one. Both operands lie in memory along the inner axis."""
    anchors = [n for n, node in enumerate(nodes) if node.op != "slot" and node.kind not in _FREE]
    if len(anchors) != 1 or (product := nodes[anchors[0]]).op != "matmul" or len(product.type.shape) != 2:
        return None
    left, right = (nodes[n] for n in product.args)
    turned = right.op == "transpose" and right.attr["axes"] == (1, 0) and nodes[right.args[0]].op == "slot"
    if not (
        turned and left.op == "slot" and is_half(left.type.dtype) and left.type.dtype == right.type.dtype
    ):
        return None
    following, starts = set(anchors), list[int]()
    for n, node in enumerate(nodes):
        if not following.isdisjoint(node.args):
            read = [nodes[arg].type.shape for arg in node.args if arg in following or node.op == "concat"]
            if (own := _starts_of_runs(node, read)) is None:
                return None
            following.add(n)
            starts += own
    (rows, columns), shapes = product.type.shape, [nodes[n].type.shape for n in (*following, *outputs)]
    if any(len(shape) != 2 or shape[0] != rows for shape in shapes):
        return None
    width = math.gcd(*starts, *(shape[1] for shape in shapes))
    found = ShortProduct(rows, width, columns // width, left.type.shape[1])
    return found if found.tiles() and max(shape[1] for shape in shapes) <= _MOST_RUNS * width else None


def _starts_of_runs(node: Any, read: list[Shape]) -> list[int] | None:
    """The columns by which it moves its operands, unless it does anything else to their order."""
    if node.kind is Kind.POINTWISE or node.op == "reshape":
        return [] if all(shape == node.type.shape for shape in read) else None
    if node.op == "concat":
        return [shape[1] for shape in read] if node.attr["axis"] == 1 else None
    moves = node.op in ("slice", "place") and node.attr["steps"] == (1, 1) and node.attr["starts"][0] == 0
    return [node.attr["starts"][1]] if moves else None
