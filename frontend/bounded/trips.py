"""A scan whose length is only bounded runs a trip for each place of the bound.

The trips beyond the true length repeat the first true one, so they meet no NaN, overflow or fault that it
does not. Nothing reads what they make, and so their gradient is zero.
"""

from collections.abc import Sequence

from ...ir.loops import Loop
from ...ir.program import Builder, Value
from ..sizes import Size
from .places import Places


class Trips:
    def __init__(self, b: Builder, places: Places, loop: Loop, length: Size) -> None:
        self._b, self._places, self._loop, self._length = b, places, loop, length
        self._numbers, self._last = b.emit("iota", shape=(loop.trips,)), places.size(length - 1)
        # A trip hands on what it made if it is true, and going forwards only if the next one is too.
        limit = places.size(length) if loop.reverse else self._last
        self._hands_on = loop.row(b.emit("less", self._numbers, limit))

    def filled(self, sequence: Value) -> Value:
        """Beyond the true length, with the row of the first trip."""
        b, row = self._b, sequence.shape[1:]
        first = self._last_row(sequence) if self._loop.reverse else b.crop(sequence, (1, *row))
        is_true = b.emit("less", self._numbers, self._places.size(self._length))
        return b.emit(
            "where", b.reshape(is_true, (self._loop.trips, *(1 for _ in row))), sequence, self._fixed(first)
        )

    def handed_on(self, start: Value, made: Value) -> Value:
        """Backwards, the first true trip gets its start this way."""
        return self._b.emit(
            "where", self._hands_on, made, start if self._loop.reverse else self._fixed(start)
        )

    def results(
        self, finals: Sequence[Value], every_carry: Sequence[Value], stacks: Sequence[Value]
    ) -> list[Value]:
        """The last carries and the stacks. `every_carry` has what each trip made, going forwards."""
        last = [self._b.reshape(self._last_row(x), x.shape[1:]) for x in every_carry]
        # The mask keeps out the gradients of the rows beyond.
        masked = (self._places.masked(x, ((self._length,),)) if x.dtype == "float32" else x for x in stacks)
        return [*(last or finals), *masked]

    def _last_row(self, x: Value) -> Value:
        return self._b.emit("take", x, self._b.reshape(self._last, (1,)), axis=0)

    def _fixed(self, x: Value) -> Value:
        return self._b.emit("stop_gradient", x) if x.dtype == "float32" else x
