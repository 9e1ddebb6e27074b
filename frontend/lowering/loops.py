"""Lowering the nodes of frontend/operators/loops.py."""

from collections.abc import Iterable
from typing import Any

from ...ir.loops import Loop, is_placeholder
from ...ir.program import Builder, Value, needed
from ...ir.state import slots
from ...ir.support.errors import GraphError
from ...ir.support.origins import describe
from ..bounded.rules import Rules
from ..bounded.trips import Trips
from ..sizes import Size
from ..tensor import Tensor


class Loops:
    """Follows a lowering node by node. `written` has the slots that it has written so far."""

    def __init__(self, b: Builder, written: dict[str, Value], bounded: Rules | None) -> None:
        self._b, self._written, self._bounded = b, written, bounded
        # Of the loops whose length is known only at run time.
        self._trips: dict[Loop, Trips] = {}
        self._loops: dict[Tensor, Loop] = {}
        self._ends: dict[Tensor, list[Value]] = {}
        # The placeholders of each start, and the results of each end.
        self._values: dict[Tensor, list[Value]] = {}

    def lowered(self, node: Tensor, args: list[Value], attrs: dict[str, Any]) -> Value:
        if node._op == "loop_start":
            loop = self._loops[node] = Loop(self._b, attrs["trips"], attrs["reverse"])
            carries = attrs["carries"]
            sequences, rules = args[carries:], self._bounded
            if rules and isinstance(length := rules.survey.free(node._attrs["trips"]), Size):
                trips = self._trips[loop] = Trips(self._b, rules.places, loop, length)
                sequences = [trips.filled(x) for x in sequences]
            self._values[node] = [*map(loop.carry, args[:carries]), *map(loop.row, sequences)]
        elif node._op == "loop_end":
            self._ends[node] = args[1:]
        else:
            # Not before, since the faults of the end's own operands are reported after it.
            if (end := node._args[0]) in self._ends:
                self._values[end] = self._closed(self._loops[end._args[0]], self._ends.pop(end))
            return self._values[node._args[0]][attrs["place"]]
        return self._b.full(0.0)

    def _closed(self, loop: Loop, made: list[Value]) -> list[Value]:
        """Each trip has a fault code of its own, if the body checks anything."""
        loop.nexts, stacked = dict(zip(loop.starts, made, strict=False)), made[len(loop.starts) :]
        trips, carried = self._trips.get(loop), list[Value]()
        if trips:
            carried = [] if loop.reverse else list(loop.nexts.values())
            loop.nexts = {x: trips.handed_on(loop.starts[x], y) for x, y in loop.nexts.items()}
        codes = [x for x in [self._written.get(slots.FAULT)] if x and x in loop.varying()]
        finals, stacks = loop.close(loop.starts, [*stacked, *carried, *codes], differentiable=True)
        for code in codes:
            self._written[slots.FAULT] = self._b.reshape(self._b.emit("max", stacks[code], axes=(0,)), ())
        last, every = [finals[x] for x in loop.starts], [stacks[x] for x in stacked]
        return trips.results(last, [stacks[x] for x in carried], every) if trips else [*last, *every]

    def refuse_escapes(self, results: Iterable[Value]) -> None:
        escaped = filter(is_placeholder, needed(results)) if self._loops else ()
        for value in escaped:
            raise GraphError(
                "a tensor of a scan's body is used outside it, where it has no value: "
                f"return it from the body\n  {describe(value.origin)}"
            )
