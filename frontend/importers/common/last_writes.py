"""Which of a scatter's writes is the last to its place, found with scatters that can only add.

The writes to a place compete on the digits of their positions, from the highest. Each adds a power that its
digit selects. The powers lie so far apart that a sum stays below the next power up from its largest.
"""

import math
from collections.abc import Sequence

import numpy as np

from ...graph import Graph
from ...sizes import Dim, Size
from ...tensor import Tensor

# Of the 253 powers of two that are normal in float32.
_EXPONENTS = 240


def _digits(count: Dim) -> list[tuple[int, int]]:
    """The lowest bit and the width of each. Up to 2 ** lowest rivals share a digit, which narrows it."""
    bits, lowest, digits = 31 if isinstance(count, Size) else (count - 1).bit_length(), 0, []
    while lowest < bits:
        width = min((_EXPONENTS // (lowest + 2)).bit_length() - 1, bits - lowest)
        digits.append((lowest, width))
        lowest += width
    return digits[::-1]


def last_writes(g: Graph, rows: Tensor, size: Dim, apart: Sequence[int]) -> Tensor:
    """A mask that broadcasts to `rows`. Writes that differ on an axis in `apart` never meet."""
    rivals = tuple(1 if axis in apart else length for axis, length in enumerate(rows.shape))
    positions, leading = g._iota(*rivals), g.scalar(True, "bool")
    for lowest, width in _digits(math.prod(rivals)):
        powers = 2.0 ** (np.arange(2**width + 1) * (lowest + 2) - _EXPONENTS // 2)
        above = g._emit("quotient", positions, g.scalar(2**lowest, "int32"))
        digit = g._emit("remainder", above, g.scalar(2**width, "int32"))
        own, higher = (g._emit("take", g.constant(each), digit, axis=0) for each in (powers[:-1], powers[1:]))
        sums = g.scatter_add(g.broadcast_to(0.0, [size]), rows, g.where(leading, own, 0.0))
        leading = leading & (g._emit("take", sums, rows, axis=0) < higher)
    return leading
