"""Where a tensor's true elements lie in memory that is laid out for the bounds.

Each axis is as long as at the bounds, and is a product of factors. An element is true if its index along
every factor is below that factor's true size. An axis of one factor is plain: its true elements come first.
More factors come from merging axes, as [batch, seq] into rows, which then moves no data.
"""

from collections.abc import Iterable

from ..sizes import Dim, Dims, Size, exact_quotient

Axis = tuple[Dim, ...]
Layout = tuple[Axis, ...]


def varies(sizes: Iterable[Dim]) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def varying_axes(layout: Layout) -> list[int]:
    return [number for number, axis in enumerate(layout) if varies(axis)]


def plain(shape: Dims) -> Layout:
    return tuple((size,) for size in shape)


def merged(axes: Iterable[Axis]) -> Axis:
    """As one axis, in the fewest factors: only the first is ever fixed."""
    factors: list[Dim] = []
    for factor in (factor for axis in axes for factor in axis if factor != 1):
        if factors and not isinstance(factor, Size):
            factors[-1] *= factor
        else:
            factors.append(factor)
    return tuple(factors) or (1,)


def regrouped(layout: Layout, shape: Dims) -> Layout | None:
    """The same memory in another shape, if its factors can be dealt to the new axes."""
    left, axes = list(merged(layout)), []
    for size in reversed(shape):
        factors: list[Dim] = []
        while size != 1:
            if not left:
                return None
            last = left.pop()
            if (rest := exact_quotient(size, last)) is not None:
                factors, size = [last, *factors], rest
            elif not isinstance(size, Size) and (isinstance(last, Size) or last % size == 0):
                left.append(last // size)
                factors, size = [size, *factors], 1
            else:
                return None
        axes.append(merged([tuple(factors)]))
    return tuple(reversed(axes)) if left in ([], [1]) else None
