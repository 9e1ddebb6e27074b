"""Settings, such as a slice's bounds, that depend on named sizes.

ONNX's Div rounds towards zero and a Size's rounds down. They agree unless the dividend is negative, so a
node whose setting rests on such a division is refused at the sizes for which it is.
"""

import numpy as np

from ....ir.support.reachable import reachable
from ...arguments import INT_MAX
from ...graph import Graph
from ...sizes import Dim, Size, larger, least, names_in, smaller
from ...tensor import Tensor
from ..common.values import Contents, Value


class Settings(Contents):
    def __init__(self, g: Graph, clamps: bool) -> None:
        super().__init__(g)
        self._clamps, self.has_clamped = clamps, False
        self._assuming = Contents(g)
        self._dividends: dict[Tensor, list[Dim]] = {}
        self._relied_on: dict[Dim, None] = {}

    def note_division(
        self, result: Tensor, a: Tensor, b: Tensor, divide: np.ufunc, rounds_down: bool
    ) -> None:
        """`divide` gives `result` if the division `rounds_down`, or the dividend is not negative."""
        divisors = self.of(b)
        if self.of(result) is not None or divisors is None or divisors.dtype == object or divisors.min() < 1:
            return
        dividends = self._assuming.of(a)
        if dividends is None:
            return
        if rounds_down or all(isinstance(size, Size) or size >= 0 for size in dividends.flat):
            self._assuming.assume(result, np.asarray(divide(dividends, divisors.astype(object)), object))
            self._dividends[result] = [] if rounds_down else list(dividends.flat)

    def required(self, x: Value, what: str) -> np.ndarray:
        assumed = self._assuming.of(x) if self._dividends and self.of(x) is None else None
        if assumed is None:
            return super().required(x, what)
        for node in sorted(reachable([x], lambda node: node._args), key=lambda node: node._number):
            self._relied_on |= dict.fromkeys(self._dividends.get(node, ()))
        return assumed

    def clamped(self, size: Dim, start: Dim, stop: Dim) -> tuple[Dim, Dim]:
        """The fixed bounds of a slice that goes forwards, held within a named size that may be below them."""
        if not (self._clamps and isinstance(size, Size)) or names_in((start, stop)) or stop == start + 1:
            return start, stop
        far, shortest = INT_MAX // 2, max(least(size), 1)
        early, late = -far < start < -shortest, shortest < stop < far
        self.has_clamped |= early or late
        return larger(size + start, 0) if early else start, smaller(stop, size) if late else stop

    def checked(self, results: list[Value]) -> list[Value]:
        """A node's results, each with the checks that its settings call for."""
        dividends, self._relied_on = self._relied_on, {}
        for size in dividends:
            problem = f"needs {size}, which the model divides, not to be negative"
            results = [
                self.g._required(x, size + 1, problem) if isinstance(x, Tensor) else x for x in results
            ]
        return results
