"""The values that say, at run time, which elements are true and where they lie."""

import functools
import math
from collections.abc import Iterable

from ...ir.ops.base import with_size
from ...ir.program import Builder, Value
from ...ir.state import slots
from ...ir.types import Shape, TensorType
from ..arguments import check_countable
from ..sizes import Dim, Size, least, rebuilt
from .layouts import Axis, Layout, merged, varies, varying_axes
from .survey import Survey


class Places:
    def __init__(self, b: Builder, survey: Survey) -> None:
        self._b, self._names, self._padded = b, survey.names, survey.padded

    def size(self, size: Dim) -> Value:
        """Its true value, as an int32 scalar."""
        b = self._b
        if not isinstance(size, Size):
            return b.full(size, dtype="int32")
        sizes = b.slot(slots.SIZES, TensorType((len(self._names),), "int32"))
        return rebuilt(
            size,
            lambda name: b.element(sizes, self._names.index(name)),
            self._quotient,
            lambda first, second: b.emit("minimum", self.size(first), self.size(second)),
        )

    def _quotient(self, dividend: Dim, divisor: Dim) -> Value:
        b, x, y = self._b, self.size(dividend), self.size(divisor)
        if least(dividend) >= 0 and least(divisor) > 0:
            return b.emit("quotient", x, y)
        x, y = b.emit("where", b.emit("less", y, 0), -x, x), b.emit("abs", y)
        negative = b.emit("less", x, 0)
        whole = b.emit("quotient", b.emit("where", negative, -1 - x, x), y)
        return b.emit("where", negative, -1 - whole, whole)

    def _indices(self, axis: Axis) -> list[Value]:
        """Along each factor, in shapes that broadcast to all the factors."""
        ones = (1,) * len(axis)
        return [
            self._b.emit("iota", shape=with_size(ones, n, size)) for n, size in enumerate(self._padded(axis))
        ]

    def _along(self, x: Value, axis: Axis, shape: Shape) -> Value:
        return self._b.reshape(self._b.broadcast_to(x, self._padded(axis)), shape)

    def _line(self, layout: Layout, number: int) -> Shape:
        return with_size((1,) * len(layout), number, math.prod(self._padded(layout[number])))

    def inside(self, layout: Layout, axes: Iterable[int] | None = None) -> Value | None:
        """Whether each place along those axes is true, or None if all are. It broadcasts to the tensor."""
        b, tests = self._b, []
        for number in varying_axes(layout) if axes is None else axes:
            axis = layout[number]
            for index, factor in zip(self._indices(axis), axis, strict=True):
                if isinstance(factor, Size):
                    test = b.emit("less", index, self.size(factor))
                    tests.append(self._along(test, axis, self._line(layout, number)))
        return functools.reduce(functools.partial(b.emit, "and"), tests) if tests else None

    def masked(self, x: Value, layout: Layout, fill: float = 0, axes: Iterable[int] | None = None) -> Value:
        b, inside = self._b, self.inside(layout, axes)
        if inside is None:
            return x
        # An int64 has an axis more than its layout, for its two words.
        inside = b.reshape(inside, inside.shape + (1,) * (len(x.shape) - len(layout)))
        return b.emit("where", b.emit("within", inside), x, b.full(fill, dtype=x.dtype))

    def positions(self, layout: Layout) -> Value:
        """Each true element's row-major position among the true ones."""
        axis, shape = merged(layout), tuple(math.prod(self._padded(each)) for each in layout)
        if len(axis) == 1:
            return self._b.emit("iota", shape=shape)
        first, *others = self._indices(axis)
        for index, factor in zip(others, axis[1:], strict=True):
            first = first * self.size(factor) + index
        return self._along(first, axis, shape)

    def _places(self, axis: Axis, positions: Value) -> Value:
        """Where the true elements at those positions lie along an axis."""
        b, places, stride = self._b, [], 1
        for factor in reversed(axis[1:]):
            size = self.size(factor)
            index, positions = b.emit("remainder", positions, size), b.emit("quotient", positions, size)
            places.append(index if stride == 1 else index * stride)
            stride *= self._padded(factor)
        return sum(places, positions if stride == 1 else positions * stride)

    def taken(self, x: Value, number: int, places: Value, layout: Layout) -> Value:
        """Along an axis, by places of that layout. Beyond the true sizes it reads and scatters nothing."""
        return self._b.emit("take", x, self.masked(places, layout, -1), axis=number)

    def moved(self, x: Value, held: Layout, wanted: Layout) -> Value:
        """In another layout of the same shape."""
        for number, (old, new) in enumerate(zip(held, wanted, strict=True)):
            if old != new:
                x = self.taken(x, number, self._places(old, self.positions((new,))), (new,))
        return x

    def reshaped(self, x: Value, held: Layout, wanted: Layout) -> Value:
        """The true elements in the same order, in any shape and layout. Further axes of `x` stay."""
        b, words = self._b, x.shape[len(held) :]
        shape = (*(math.prod(self._padded(axis)) for axis in wanted), *words)
        old, new = merged(held), merged(wanted)
        if x.type.size == math.prod(shape) and self._padded(old) == self._padded(new) and old[1:] == new[1:]:
            return b.reshape(x, shape)
        # Whole rows move together.
        width = math.gcd(_fixed_tail(held), _fixed_tail(wanted))
        old, new = ((*axis[:-1], axis[-1] // width) for axis in (old, new))
        check_countable(self._padded(old))
        rows = b.reshape(x, (math.prod(self._padded(old)), width * math.prod(words)))
        return b.reshape(self.taken(rows, 0, self._places(old, self.positions((new,))), (new,)), shape)


def _fixed_tail(layout: Layout) -> int:
    after = max(varying_axes(layout), default=-1) + 1
    return math.prod(axis[0] for axis in layout[after:] if not varies(axis))
