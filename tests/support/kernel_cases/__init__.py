"""The kernels that every back end must get right, in groups that are compiled together."""

import functools

from .elements import movement, pointwise
from .halves import half
from .launches import joined
from .pieces import each_of, integers, normal, one, swapped
from .products import attention, attentions, convolution, convolutions, matmul
from .sums import reduction, scatter

__all__ = ["GROUPS", "attentions", "cases", "convolutions", "each_of", "integers", "normal", "one", "swapped"]

GROUPS = {
    group.__name__: group
    for group in (pointwise, movement, reduction, matmul, convolution, scatter, attention, joined, half)
}


@functools.cache
def cases(group):
    return list(GROUPS[group]())
