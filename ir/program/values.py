"""An IRModule as passes see it: a Program of Values."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, Union

from .. import encoding
from ..kernel import Kernel, Node
from ..ops import OPS, Kind
from ..ops.base import for_result
from ..support.errors import CompileError
from ..support.reachable import reachable
from ..types import Origin, Shape, TensorType

if TYPE_CHECKING:
    from .builder import Builder

Operand = Union["Value", float]


class IRModule(Protocol):
    """TVM's class of this name, which a type checker cannot see."""

    def __getitem__(self, name: str) -> Any: ...


class Value:
    """One Relax variable with its binding decoded. While its Builder is open, it takes arithmetic.

    `binding` is Relax's, where the value has a plain one or is an exact copy of such a value.
    `checked` says that the verifier has compared its variable's type with the operator table's.
    """

    __slots__ = (
        *("_spelling", "args", "attrs", "binding", "builder", "checked"),
        *("kind", "op", "origin", "type", "var"),
    )

    def __init__(
        self,
        var: Any,
        op: str,
        args: Sequence["Value"],
        attrs: dict[str, Any],
        type: TensorType,
        origin: Origin | None = None,
        builder: "Builder | None" = None,
        binding: Any = None,
        spelling: str | None = None,
    ) -> None:
        self.var, self.op, self.args, self.attrs = var, op, tuple(args), attrs
        self.type, self.origin, self.builder, self.binding = type, origin, builder, binding
        self._spelling, self.checked = spelling, False
        # A call of a kernel has none.
        if op != "fused":
            self.kind: Kind = OPS[op].kind

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def spelling(self) -> str:
        """Its attributes as text, which is equal only where they mean the same."""
        if self._spelling is None:
            self._spelling = encoding.spelling(self.attrs)
        return self._spelling

    def settle(self, attrs: dict[str, Any], spelling: str | None, type: TensorType) -> None:
        """Takes the attributes and the type that Relax gives back."""
        self.attrs, self._spelling, self.type = attrs, spelling, type

    def on(self, args: Sequence["Value"]) -> "Value":
        """The same operator on other operands of the same types. It belongs to no IRModule."""
        return Value(None, self.op, args, self.attrs, self.type, self.origin, None, None, self._spelling)

    @property
    def call(self) -> Hashable:
        """Equal for the results of one call of an operator, and for no other values."""
        return key_of(self.op, self.args, for_result(self.attrs)) if OPS[self.op].results else self

    def _apply(self, op: str, *operands: Operand) -> "Value":
        if self.builder is None:
            raise CompileError("a value of a finished module must be copied into a Builder first")
        return self.builder.emit(op, *operands)

    def __add__(self, other: Operand) -> "Value":
        return self._apply("add", self, other)

    def __radd__(self, other: float) -> "Value":
        return self._apply("add", other, self)

    def __sub__(self, other: Operand) -> "Value":
        return self._apply("sub", self, other)

    def __rsub__(self, other: float) -> "Value":
        return self._apply("sub", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return self._apply("mul", self, other)

    def __rmul__(self, other: float) -> "Value":
        return self._apply("mul", other, self)

    def __truediv__(self, other: Operand) -> "Value":
        return self._apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return self._apply("div", other, self)

    def __matmul__(self, other: "Value") -> "Value":
        return self._apply("matmul", self, other)

    def __neg__(self) -> "Value":
        return self._apply("neg", self)

    def __repr__(self) -> str:
        return f"<{self.op} {self.type}>"


@dataclass(frozen=True)
class Program:
    """`main`, decoded. `values` is in order of definition and starts with the slots.

    After fusion a call of a kernel is a run of values of op "fused", one for each of its outputs. They
    share their `args`; their attributes are `kernel`, `output` (which one) and `origins` (the user's lines).
    """

    values: list[Value]
    results: dict[str, Value]

    @property
    def slots(self) -> dict[str, Value]:
        return {value.attrs["slot"]: value for value in self.values if value.op == "slot"}

    def users(self) -> dict[Value, list[Value]]:
        users: dict[Value, list[Value]] = {value: [] for value in self.values}
        for value in self.values:
            for arg in value.args:
                users[arg].append(value)
        return users

    def uses(self) -> Counter[Value]:
        """As an operand or as a result."""
        return Counter([*(arg for value in self.values for arg in value.args), *self.results.values()])


def needed(roots: Iterable[Value]) -> set[Value]:
    """The roots, and all that they are computed from."""
    return reachable(roots, lambda value: value.args)


def key_of(op: str, args: Sequence[Value], attrs: Mapping[str, Any]) -> tuple[Any, ...]:
    return op, tuple(args), encoding.spelling(attrs)


def fused_values(kernel: Kernel, args: Sequence[Value], origins: tuple[Origin, ...]) -> list[Value]:
    return [
        Value(
            None, "fused", args, {"kernel": kernel, "output": n, "origins": origins}, kernel.nodes[node].type
        )
        for n, node in enumerate(kernel.outputs)
    ]


def kernel_of(inputs: Sequence[Value], body: Sequence[Value], outputs: Sequence[Value]) -> Kernel:
    """The kernel that loads `inputs`, computes `body` in that order, and stores `outputs`."""
    number = {value: n for n, value in enumerate([*inputs, *body])}
    nodes = [Node("slot", (), (), value.type) for value in inputs]
    for value in body:
        args = tuple(number[arg] for arg in value.args)
        nodes.append(Node(value.op, args, tuple(sorted(value.attrs.items())), value.type))
    return Kernel(tuple(nodes), len(inputs), tuple(number[value] for value in outputs))
