"""Loss scaling, which keeps small gradients from vanishing in float16. All of it runs on the device."""

import math
from collections.abc import Callable, Iterable, Mapping

from ...ir.program import Builder, Value
from ...ir.state import slots
from ...ir.state.precision import GROWTH_INTERVAL, SCALE, SCALE_RANGE, SKIPPED, STREAK
from ...ir.types import TensorType

_NUMBER, _COUNTER = TensorType(()), TensorType((), "int32")


def scaled_gradient(b: Builder, loss: Value, weights: Value) -> Value:
    """The backward pass runs scaled. What comes out of it, for clipping or for the user, does not."""
    scale = b.slot(SCALE, _NUMBER)
    return b.emit("grad", b.emit("scaled", loss, scale), weights) * (1 / scale)


def less_skipped(b: Builder, updates: Value) -> Value:
    """How many of the updates that were due were made."""
    return updates - b.slot(SKIPPED, _COUNTER)


class Overflow:
    """Skips an update whose gradients are not all finite. `due` is None where every step makes an update.

    `goes_ahead` says whether the update is made. `total` sums over the ranks, where each has only shards.
    """

    def __init__(
        self,
        b: Builder,
        gradients: Iterable[Value],
        due: Value | None,
        total: Callable[[Value], Value] | None = None,
    ) -> None:
        self._b, self._due = b, due
        peaks = []
        for x in gradients:
            b.origin = x.origin
            peak = (
                b.emit("max", b.emit("abs", x), axes=tuple(range(len(x.shape))))
                if x.type.size > 1
                else b.emit("abs", x)
            )
            peaks.append(b.reshape(peak, (1,)))
        b.origin = None
        peak = peaks[0] if len(peaks) == 1 else b.emit("max", b.emit("concat", *peaks, axis=0), axes=(0,))
        self._finite = b.emit("less", b.reshape(peak, ()), math.inf)
        if total:
            self._finite = b.emit("equal", total(b.emit("where", self._finite, 0.0, 1.0)), 0.0)
        self.goes_ahead = self._finite if due is None else b.emit("and", due, self._finite)

    def results(self, written: Mapping[str, Value]) -> dict[str, Value]:
        """The scale and its counters, and those of the graph's own `written` slots that must stay finite."""
        b, finite = self._b, self._finite
        b.origin = None
        scale, streak, skipped = b.slot(SCALE, _NUMBER), b.slot(STREAK, _COUNTER), b.slot(SKIPPED, _COUNTER)
        grows = b.emit("greater", streak + 1, GROWTH_INTERVAL - 1)
        factor = b.emit("where", finite, b.emit("where", grows, 2.0, 1.0), 0.5)
        new = {
            SCALE: b.emit("minimum", b.emit("maximum", scale * factor, SCALE_RANGE[0]), SCALE_RANGE[1]),
            STREAK: b.emit("where", b.emit("and", finite, b.emit("not", grows)), streak + 1, 0),
            SKIPPED: b.emit("where", finite, skipped, skipped + 1),
        }
        statistics = {slot: x for slot, x in written.items() if slot.startswith(slots.PARAMETERS)}
        return self._only_if(self._due, new) | self._only_if(finite, statistics)

    def _only_if(self, condition: Value | None, new: dict[str, Value]) -> dict[str, Value]:
        if condition is None:
            return new
        return {
            slot: self._b.emit("where", condition, x, self._b.slot(slot, x.type)) for slot, x in new.items()
        }
