"""The squared norm of many tensors together, in few kernels."""

from collections.abc import Iterable

from ...ir.program import Builder, Value

# A tensor up to this size is read by the last sum itself. A larger one first has its own sums of such runs.
_RUN = 4096
_SHORTEST_RUN = 256


def sum_of_squares(b: Builder, tensors: Iterable[Value]) -> Value:
    small, parts = [], []
    for x in tensors:
        size = x.type.size
        if size <= _RUN:
            small.append(b.reshape(x, (size,)))
            continue
        run = next((n for n in range(_RUN, _SHORTEST_RUN, -1) if size % n == 0), size)
        rows = b.reshape(x, (size // run, run))
        parts.append(b.reshape(b.emit("sum", rows * rows, axes=(1,)), (size // run,)))
    if small:
        joined = _joined(b, small)
        parts.append(joined * joined)
    return b.reshape(b.emit("sum", _joined(b, parts), axes=(0,)), ())


def _joined(b: Builder, vectors: list[Value]) -> Value:
    return b.emit("concat", *vectors, axis=0) if len(vectors) > 1 else vectors[0]
