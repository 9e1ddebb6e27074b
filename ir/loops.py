"""Writing and reading calls of `scan`.

While a loop is open, its body lies in the Builder of the program around it, and reads placeholders for the
carries and the rows. Closing it cuts out what depends on those. So all else is computed once, outside.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from .body import Body, operand_slot, result_slot
from .copier import Copier
from .ops import Kind
from .ops.base import RESULT, for_result
from .printer import format_program
from .program import Builder, IRModule, Program, Value, read
from .support.reachable import reachable
from .types import TensorType

_PLACEHOLDER = "trip."


def body_of(ir_module: Any) -> Body:
    digest = hashlib.sha256(format_program(read(ir_module)).encode(errors="surrogatepass")).hexdigest()
    return Body(ir_module.with_attr("digest", digest[:32]))


def is_placeholder(value: Value) -> bool:
    return value.op == "slot" and value.attrs["slot"].startswith(_PLACEHOLDER)


def in_each_body(b: Copier, change: Callable[[IRModule], IRModule]) -> Callable[[Value], Value | None]:
    """A rule that copies each loop with a changed body, of the same slots and results."""
    return for_each_loop(
        lambda x: all_results(b, x, b.operands(x), body=body_of(change(x.attrs["body"].module)))
    )


def for_each_loop(replace: Callable[[Value], Sequence[Any]]) -> Callable[[Value], Value | None]:
    """A rule for a Copier. `replace` is given one result of each call, and makes them all."""
    made: dict[Hashable, Sequence[Value]] = {}

    def rule(value: Value) -> Value | None:
        if value.op != "scan":
            return None
        if value.call not in made:
            made[value.call] = replace(value)
        result = made[value.call][value.attrs.get(RESULT, 0)]
        assert result, "the Copier would copy the loop a second time"
        return result

    return rule


class Loop:
    """starts  what each carry's placeholder is on the first trip
    nexts   and on the next one
    rows    the sequence that each other placeholder is a row of
    """

    def __init__(self, b: Builder, trips: int, reverse: bool) -> None:
        self.b, self.trips, self.reverse, self._first = b, trips, reverse, len(b.values)
        self.starts: dict[Value, Value] = {}
        self.nexts: dict[Value, Value] = {}
        self.rows: dict[Value, Value] = {}

    def _placeholder(self, type: TensorType) -> Value:
        return self.b.slot(f"{_PLACEHOLDER}{len(self.b.values)}", type)

    def carry(self, start: Value) -> Value:
        self.starts[placeholder := self._placeholder(start.type)] = start
        return placeholder

    def row(self, sequence: Value) -> Value:
        """Each call gives a placeholder of its own."""
        self.rows[placeholder := self._placeholder(TensorType(sequence.shape[1:], sequence.dtype))] = sequence
        return placeholder

    def varying(self) -> dict[Value, None]:
        """In order, the values that may differ from trip to trip."""
        found: dict[Value, None] = {}
        for value in self.b.values[self._first :]:
            if value in self.starts or value in self.rows or any(arg in found for arg in value.args):
                found[value] = None
        return found

    def needed(self, roots: Iterable[Value]) -> list[Value]:
        """In order, the varying values that the roots need on their own trip or an earlier one."""
        varying = self.varying()

        def follow(x: Value) -> Iterable[Value]:
            return [self.nexts[x]] if x in self.starts else x.args if x in varying else ()

        return list(filter(reachable(roots, follow).__contains__, varying))

    def before_each_trip(self, carry: Value, nexts: Value) -> Value:
        """The stack of a carry's values, from that of its next ones."""
        b, first = self.b, self.b.reshape(self.starts[carry], (1, *carry.shape))
        if self.trips == 1:
            return first
        others = b.crop(nexts, (self.trips - 1, *carry.shape), (int(self.reverse), *(0 for _ in carry.shape)))
        return b.emit("concat", *((others, first) if self.reverse else (first, others)), axis=0)

    def close(
        self, finals: Iterable[Value], stacked: Iterable[Value], differentiable: bool = False
    ) -> tuple[dict[Value, Value], dict[Value, Value]]:
        """The last value of each carry among `finals`, and the stack of each value among `stacked`.

        A loop that is `differentiable` stacks its carries too, since its gradient starts each trip from them.
        """
        stacked = list(stacked)
        inside = self.needed([*finals, *stacked])
        carries = [x for x in inside if x in self.starts]
        nexts = [self.nexts[x] for x in carries]
        stacked = list(dict.fromkeys([*stacked, *nexts * differentiable]))
        if not (carries or stacked):
            return {}, {}
        operands = [self.starts[x] for x in carries]
        operands += dict.fromkeys(self.rows[x] for x in inside if x in self.rows)
        sequences, body = len(operands) - len(carries), Builder()
        copies = {x: body.slot(operand_slot(n), x.type) for n, x in enumerate(carries)}

        def copy(value: Value) -> Value:
            """What costs nothing to read through stays inside, where it is never stored."""
            if value not in copies:
                if value.kind is Kind.GENERATOR or value.op in ("broadcast_to", "reshape"):
                    copies[value] = body.copy(value, {arg: copy(arg) for arg in value.args})
                else:
                    copies[value] = body.slot(operand_slot(len(operands)), value.type)
                    operands.append(value)
            return copies[value]

        for x in inside:
            if x in self.rows:
                copies[x] = body.slot(operand_slot(operands.index(self.rows[x], len(carries))), x.type)
            elif x.op == "edge":
                # Recomputation takes a loop whole.
                copies[x] = copies[x.args[0]]
            elif x not in copies:
                copies[x] = body.copy(x, {arg: copy(arg) for arg in x.args})
        results = {result_slot(n): copy(x) for n, x in enumerate([*nexts, *stacked])}
        made = self.b.emit_all(
            "scan",
            *operands,
            body=body_of(body.finish(results)),
            carries=len(carries),
            sequences=sequences,
            trips=self.trips,
            reverse=int(self.reverse),
        )
        return dict(zip(carries, made, strict=False)), dict(zip(stacked, made[len(carries) :], strict=True))


class OpenedLoop(Loop):
    """A call of `scan` on `operands`, as an open loop.

    given  what the body reads for each operand
    made   for each result of the call, its carry, or the value that it stacks
    """

    def __init__(self, b: Builder, operands: Sequence[Value], attrs: Mapping[str, Any]) -> None:
        super().__init__(b, attrs["trips"], bool(attrs["reverse"]))
        carries, shared, origin = attrs["carries"], attrs["carries"] + attrs["sequences"], b.origin
        self.given = [*map(self.carry, operands[:carries]), *map(self.row, operands[carries:shared])]
        self.given += operands[shared:]
        program, copies = program_of(attrs["body"]), dict[Value, Value]()
        slots = {operand_slot(n): x for n, x in enumerate(self.given)}
        for value in program.values:
            copies[value] = slots[value.attrs["slot"]] if value.op == "slot" else b.copy(value, copies)
        results = [copies[x] for x in program.results.values()]
        self.nexts = dict(zip(self.starts, results, strict=False))
        self.made, b.origin = [*self.starts, *results[carries:]], origin

    def closed_again(self, used: Iterable[int]) -> list[Value | None]:
        """What stands for each of the call's results, of those that are `used`."""
        carries, used = len(self.starts), sorted(used)
        finals, stacks = self.close(
            (self.made[n] for n in used if n < carries),
            (self.made[n] for n in used if n >= carries),
        )
        return [(finals if n < carries else stacks).get(x) for n, x in enumerate(self.made)]


@functools.lru_cache(maxsize=64)
def program_of(body: Body) -> Program:
    return read(body.module)


def all_results(b: Builder, result: Value, operands: Sequence[Value], **changes: Any) -> list[Value]:
    """Of a call like the one that gave `result`."""
    return b.emit_all("scan", *operands, **for_result(result.attrs) | changes)
