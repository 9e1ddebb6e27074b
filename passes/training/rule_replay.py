"""Emits an optimizer's traced rule, for one parameter or for a stack of those of one shape."""

from collections.abc import Callable, Iterable, Sequence

from ...ir.dtypes import is_half
from ...ir.kernel import Node
from ...ir.ops import Kind
from ...ir.program import Builder, Value
from ...ir.state.rule_body import Operand, RuleBody, operand_of
from ...ir.support.reachable import reachable
from ...ir.types import ceil_div

Operands = Callable[[Operand], Value]

# A stack that is this large fills any device, and a larger one would only take more scratch memory.
_STACK_BYTES = 2**27
_MOST_STACKED = 32


def replay(
    b: Builder, body: RuleBody, operands: Operands, only: Iterable[int] | None = None
) -> dict[int, Value]:
    """The value of each node, or of those that it takes to compute `only`."""
    numbers = (
        range(len(body.nodes)) if only is None else sorted(reachable(only, lambda n: body.nodes[n].args))
    )
    values: dict[int, Value] = {}
    for number in numbers:
        node = body.nodes[number]
        operand = operand_of(node)
        args = (values[arg] for arg in node.args)
        values[number] = operands(operand) if operand else b.emit(node.op, *args, **node.attr)
    return values


def stacks(body: RuleBody, names: list[str], most_bytes: int) -> list[list[str]]:
    """The parameters that share this body, in even runs that each make one stack."""
    largest = max(node.type.nbytes for node in body.nodes)
    most = max(1, min(_MOST_STACKED, min(most_bytes, _STACK_BYTES) // largest))
    size = ceil_div(len(names), ceil_div(len(names), most))
    return [names[first : first + size] for first in range(0, len(names), size)]


def replay_together(b: Builder, body: RuleBody, each: Sequence[Operands]) -> list[dict[int, Value]]:
    """The new weight and state of each parameter. One batched product stands for one of each of them."""
    if len(each) == 1:
        return [replay(b, body, each[0])]
    stack = _Stack(b, body, each)
    wanted = [body.weight, *body.state.values()]
    return [{number: stack.parts(number)[n] for number in wanted} for n in range(len(each))]


class _Stack:
    """A node has a value for each parameter, or one with the parameters as a new first axis, or both.

    Values are stacked where they are first rounded or multiplied. What is made from stacks alone stays one.
    """

    def __init__(self, b: Builder, body: RuleBody, each: Sequence[Operands]) -> None:
        self._b, self._nodes, self._count = b, body.nodes, len(each)
        self._parts: dict[int, list[Value]] = {}
        self._stacked: dict[int, Value] = {}
        factors = {self._source(arg) for node in body.nodes if node.op == "matmul" for arg in node.args}
        for number, node in enumerate(body.nodes):
            if operand := operand_of(node):
                self._parts[number] = [operands(operand) for operands in each]
            elif stacked := self._on_stacks(node):
                self._stacked[number] = stacked
            else:
                args = [self.parts(arg) for arg in node.args]
                self._parts[number] = [
                    b.emit(node.op, *(arg[n] for arg in args), **node.attr) for n in range(self._count)
                ]
            if number not in self._stacked and (number in factors or is_half(node.type.dtype)):
                rows = (b.reshape(x, (1, *x.shape)) for x in self._parts[number])
                self._stacked[number] = b.emit("concat", *rows, axis=0)

    def parts(self, number: int) -> list[Value]:
        if number not in self._parts:
            b, whole, shape = self._b, self._stacked[number], self._nodes[number].type.shape
            starts = ((n, *[0] * len(shape)) for n in range(self._count))
            self._parts[number] = [b.reshape(b.crop(whole, (1, *shape), start), shape) for start in starts]
        return self._parts[number]

    def _source(self, number: int) -> int:
        while self._nodes[number].op in ("transpose", "reshape"):
            number = self._nodes[number].args[0]
        return number

    def _is_common(self, number: int) -> bool:
        return not self._nodes[number].type.shape and len(set(self._parts.get(number, ()))) == 1

    def _on_stacks(self, node: Node) -> Value | None:
        b, attrs, shape = self._b, node.attr, node.type.shape
        loose = [arg for arg in node.args if arg not in self._stacked]
        if len(loose) == len(node.args) or not all(map(self._is_common, loose)):
            return None
        args = [self._stacked.get(arg) or self._parts[arg][0] for arg in node.args]
        if node.kind is Kind.POINTWISE:
            ones = [[1] * (1 + len(shape) - len(x.shape)) for x in args]
            args = [
                b.reshape(x, (self._count, *more, *x.shape[1:])) if x.shape else x
                for x, more in zip(args, ones, strict=True)
            ]
        elif node.op == "reshape":
            attrs["shape"] = (self._count, *shape)
        elif node.op == "transpose" or node.kind is Kind.REDUCE:
            attrs["axes"] = (0,) * (node.op == "transpose") + tuple(axis + 1 for axis in attrs["axes"])
        elif node.op != "matmul":
            return None
        return b.emit(node.op, *args, **attrs)
