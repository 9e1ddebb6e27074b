"""Lowering the nodes of frontend/operators/loops.py."""

from collections.abc import Iterable
from typing import Any

from ...ir.loops import Loop, is_placeholder
from ...ir.program import Builder, Value, needed
from ...ir.state import slots
from ...ir.support.errors import GraphError
from ...ir.support.origins import describe
from ..tensor import Tensor


class Loops:
    """Follows a lowering node by node. `written` has the slots that it has written so far."""

    def __init__(self, b: Builder, written: dict[str, Value]) -> None:
        self._b, self._written = b, written
        self._loops: dict[Tensor, Loop] = {}
        self._ends: dict[Tensor, list[Value]] = {}
        # The placeholders of each start, and the results of each end.
        self._values: dict[Tensor, list[Value]] = {}

    def lowered(self, node: Tensor, args: list[Value], attrs: dict[str, Any]) -> Value:
        if node._op == "loop_start":
            loop = self._loops[node] = Loop(self._b, attrs["trips"], attrs["reverse"])
            carries = attrs["carries"]
            self._values[node] = [*map(loop.carry, args[:carries]), *map(loop.row, args[carries:])]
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
        codes = [x for x in [self._written.get(slots.FAULT)] if x and x in loop.varying()]
        finals, stacks = loop.close(loop.starts, [*stacked, *codes], differentiable=True)
        for code in codes:
            self._written[slots.FAULT] = self._b.reshape(self._b.emit("max", stacks[code], axes=(0,)), ())
        return [*(finals[x] for x in loop.starts), *(stacks[x] for x in stacked)]

    def refuse_escapes(self, results: Iterable[Value]) -> None:
        escaped = filter(is_placeholder, needed(results)) if self._loops else ()
        for value in escaped:
            raise GraphError(
                "a tensor of a scan's body is used outside it, where it has no value: "
                f"return it from the body\n  {describe(value.origin)}"
            )
