"""The squared norm of many tensors together, in few kernels."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable

from ...ir.program import Builder, Value
from ...ir.types import ceil_div

# A tensor up to this size is read by the last sum itself. Larger ones first have sums of runs up to as long.
_RUN = 4096
_SHORTEST_RUN = 256
# Of several tensors at once, shorter runs keep enough rows to fill a GPU.
_SHARED_RUN = 1024
# The squares of so many, added up, are the longest expression that fusion keeps out of memory.
_MOST_TOGETHER = 16


def sum_of_squares(b: Builder, tensors: Iterable[Value]) -> Value:
    """Tensors of one size, as those of a model's layers are, share a sum."""
    small, by_size = [], defaultdict(list)
    for x in tensors:
        if x.type.size <= _RUN:
            small.append(b.reshape(x, (x.type.size,)))
        else:
            by_size[x.type.size].append(x)
    parts = []
    for alike in by_size.values():
        count = ceil_div(len(alike), ceil_div(len(alike), _MOST_TOGETHER))
        parts += [_sums_of_runs(b, alike[first : first + count]) for first in range(0, len(alike), count)]
    if small:
        joined = _joined(b, small)
        parts.append(joined * joined)
    return b.reshape(b.emit("sum", _joined(b, parts), axes=(0,)), ())


def _sums_of_runs(b: Builder, alike: list[Value]) -> Value:
    size, longest = alike[0].type.size, _SHARED_RUN if len(alike) > 1 else _RUN
    runs = *range(longest, _SHORTEST_RUN, -1), *range(longest, _RUN + 1)
    run = next((n for n in runs if size % n == 0), size)
    rows = [b.reshape(x, (size // run, run)) for x in alike]
    squares = functools.reduce(operator.add, (x * x for x in rows))
    return b.reshape(b.emit("sum", squares, axes=(1,)), (size // run,))


def _joined(b: Builder, vectors: list[Value]) -> Value:
    return b.emit("concat", *vectors, axis=0) if len(vectors) > 1 else vectors[0]
