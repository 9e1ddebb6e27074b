"""Loops. A body is recorded once, among the Graph's other nodes, on placeholders that lowering resolves:

loop_start   holds the operands together: the starts of `carries` values, and then the sequences
loop_operand the carry, or the sequence's row, at `place` among those
loop_end     of the start, the next carries, and the values to stack
loop_result  the last carry, or the stack, at `place` among those
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ...ir.support.errors import GraphError, ShapeError
from ...ir.support.origins import describe
from ...ir.types import Origin, TensorType
from ..arguments import as_flag, need
from ..recorder import Recorder, is_number, operator, user_line
from ..sizes import Dims
from ..tensor import Tensor

if TYPE_CHECKING:
    from ..graph import Graph

LOOP_NODES = ("loop_start", "loop_operand", "loop_end", "loop_result")

_NOT_IN_A_BODY = {
    "grad": "g.grad: differentiate the scan's results instead",
    "joint": "a custom gradient: put the whole scan inside it instead",
    "write_state": "an operator that updates state, such as running statistics or a cache: carry it instead",
}


def _leaves(nest: Any) -> list[Any]:
    if isinstance(nest, dict):
        nest = [nest[key] for key in sorted(nest, key=repr)]
    if isinstance(nest, list | tuple):
        return [leaf for each in nest for leaf in _leaves(each)]
    return [] if nest is None else [nest]


def _like(nest: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(nest, dict):
        made = {key: _like(nest[key], leaves) for key in sorted(nest, key=repr)}
        return {key: made[key] for key in nest}
    if isinstance(nest, list | tuple):
        return getattr(nest, "_make", type(nest))(_like(each, leaves) for each in nest)
    return None if nest is None else next(leaves)


def _outline(nest: Any) -> str:
    """Lists and tuples are alike."""
    if isinstance(nest, dict):
        return "{" + ", ".join(f"{key!r}: {_outline(nest[key])}" for key in sorted(nest, key=repr)) + "}"
    if isinstance(nest, list | tuple):
        return "(" + ", ".join(map(_outline, nest)) + ")"
    return str(nest._type) if isinstance(nest, Tensor) else repr(nest)


class Loops(Recorder):
    # The number of the trip, in each loop whose body is being recorded.
    _trips: tuple[Tensor, ...] = ()

    def scan(self: "Graph", body: Callable[..., Any], init: Any, xs: Any, reverse: bool = False) -> Any:
        """[A loop](../guide/loops.md) over the first axis of `xs`: the last carry, and every `y`.

        `body(carry, x)` returns the next carry and a `y`. Each may be a tuple, list or dict of tensors.
        """
        line, outer = self._origin if self._operator else user_line(), self._trips
        if not callable(body):
            raise GraphError(f"scan needs a function as its body, but got {body!r}\n  {describe(line)}")
        given = iter(self._open_loop(_leaves(init), _leaves(xs), reverse))
        try:
            returned = body(carry := _like(init, given), _like(xs, given))
            if not (isinstance(returned, list | tuple) and len(returned) == 2):
                problem = f"to return the next carry and a y, which may be None, but got {_outline(returned)}"
                raise GraphError(f"scan needs its body {problem}\n  {describe(line)}")
            self._refuse_other_carry(carry, returned[0], line)
            results = iter(self._close_loop(_leaves(returned)))
        finally:
            self._trips = outer
        return _like(init, results), _like(returned[1], results)

    def _open_loop(self, inits: list[Any], xs: list[Any], reverse: Any) -> list[Tensor]:
        """The carries and the rows. What is recorded until `_close_loop` is the body."""
        trip, *given = self._scan(self._begin, inits, xs, reverse)
        self._trips = (*self._trips, trip)
        return given

    def _close_loop(self, made: list[Any]) -> list[Tensor]:
        """From the next carries and the values to stack, the last carries and the stacks."""
        start, self._trips = self._trips[-1]._args[0], self._trips[:-1]
        for node in self._nodes[start._number :]:
            if node._op in _NOT_IN_A_BODY:
                problem = f"scan's body cannot hold {_NOT_IN_A_BODY[node._op]}"
                raise GraphError(f"{problem}\n  {describe(node._origin)}")
        return self._scan(self._end, start, made)

    @operator
    def _scan(self, step: Callable[..., list[Tensor]], *arguments: Any) -> list[Tensor]:
        """As an operator around the whole, it would claim the body's nodes too."""
        return step(*arguments)

    def _begin(self, inits: list[Any], xs: list[Any], reverse: Any) -> list[Tensor]:
        inits, xs = [self._tensor(x) for x in inits], [self._tensor(x) for x in xs]
        need(len(xs) > 0, "a sequence, whose length is the number of trips", None)
        need(all(x.shape for x in xs), "sequences that have an axis to run over", *xs)
        need(len({x.shape[0] for x in xs}) == 1, "sequences of equal length", *xs)
        operands, attrs = (*inits, *xs, self._iota(xs[0].shape[0])), {"trips": xs[0].shape[0]}
        attrs |= {"carries": len(inits), "reverse": as_flag(reverse, "reverse")}
        start = self._node("loop_start", operands, TensorType(()), **attrs)
        types = [TensorType(x.shape[n >= len(inits) :], x.dtype) for n, x in enumerate(operands)]
        *given, trip = (self._node("loop_operand", (start,), type, place=n) for n, type in enumerate(types))
        return [trip, *given]

    def _refuse_other_carry(self, carry: Any, returned: Any, line: Origin | None) -> None:
        if _outline(carry) != _outline(returned):
            before, after = _leaves(carry), _leaves(returned)
            changed = (y for x, y in zip(before, after, strict=False) if _outline(x) != _outline(y))
            lines = [*[y._origin for y in changed if isinstance(y, Tensor)][:1], line]
            problem = (
                "scan needs a carry that keeps its shapes and dtypes, "
                f"but its body is given {_outline(carry)} and returns {_outline(returned)}"
            )
            raise ShapeError("\n  ".join([problem, *map(describe, dict.fromkeys(lines))]))

    def _end(self, start: Tensor, returned: list[Any]) -> list[Tensor]:
        for x in returned:
            need(isinstance(x, Tensor) or is_number(x), "its body to return tensors", x)
        made, attrs = [self._tensor(x) for x in returned], start._attrs
        carries = start._args[: attrs["carries"]]
        fits = [x._type for x in carries] == [x._type for x in made[: len(carries)]]
        need(fits, "a carry that keeps its shapes and dtypes", *carries, *made[: len(carries)])
        end = self._node("loop_end", (start, *made), TensorType(()))
        types = [
            x._type if n < attrs["carries"] else TensorType((attrs["trips"], *x.shape), x.dtype)
            for n, x in enumerate(made)
        ]
        return [self._node("loop_result", (end,), type, place=n) for n, type in enumerate(types)]

    def _random_bits(self, shape: Dims) -> Tensor:
        """In a body, one draw is the key of a generator that also counts the trips."""
        if not self._trips:
            return super()._random_bits(shape)
        key, zero = super()._random_bits(()), self._full(0, "int32")
        for trip in self._trips[:-1]:
            key = self._emit("random_bits", key, trip, zero, zero)
        return self._emit("random_bits", key, self._trips[-1], zero, self._emit("iota", shape=shape))
