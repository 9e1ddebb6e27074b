"""Running an optimizer's rule once on Tensors, and keeping what it computes."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..ir.kernel import Node
from ..ir.ops import OPS, Kind
from ..ir.ops.full_precision import FULL
from ..ir.state import rule_body
from ..ir.state.rule_body import RuleBody
from ..ir.support.errors import GraphError, ShapeError
from ..ir.support.origins import describe
from ..ir.types import Origin, Shape, TensorType
from .analysis.traversal import operands, ordered, source_of
from .graph import Graph
from .recorder import is_number, known_values, operator, range_problem, user_line
from .sizes import names_in
from .tensor import Operand, Tensor

# The number by which a group's count of updates is ahead of the Session's.
HEAD_START = "head_start"

_PASSING = ("alias", "stop_gradient", "as_integer", "divided")


class RuleGraph(Graph):
    """The Graph that a rule is given. Its products are float32 in any build, unless the rule rounds them."""

    @operator
    def round_bf16(self, x: Operand) -> Tensor:
        """The nearest bfloat16, as float32. A product of two such tensors runs on tensor cores."""
        return self._emit("cast", self._emit("cast", self._float(x), dtype="bfloat16"), dtype="float32")

    def _emit(self, op: str, *args: Tensor, **attrs: Any) -> Tensor:
        if op == "matmul" and len(halves := [x for x in map(self._half, args) if x is not None]) == 2:
            return super()._emit(op, *halves, **attrs)
        if OPS[op].kind in (Kind.CONTRACTION, Kind.ATTENTION):
            attrs[FULL] = 1
        return super()._emit(op, *args, **attrs)

    def _check_comparison(self, other: object) -> None:
        # `if numbers.step == 1` would never hold.
        if is_number(other) and not self._operator:
            raise GraphError(
                "a Tensor has no value while a rule is traced: choose with g.where(g.equal(x, number), a, b)"
                f"\n  {describe(user_line())}"
            )

    def _half(self, x: Tensor) -> Tensor | None:
        if x._op == "cast" and x._args[0].dtype == "bfloat16":
            return x._args[0]
        half = self._half(x._args[0]) if x._op in ("alias", "transpose", "reshape", "broadcast_to") else None
        return half if half is None or x._op == "alias" else self._emit(x._op, half, **x._attrs)


def _operand(g: RuleGraph, kind: str, name: str = "", shape: Shape = ()) -> Tensor:
    return g._node("slot", (), TensorType(shape), kind=kind, name=name)


class Numbers:
    """The run-time numbers, as Tensors of shape []. The optimizer's own are attributes, by their names."""

    def __init__(self, g: RuleGraph, names: Collection[str], zeros: Collection[str]) -> None:
        self._g, self._names, self._zeros = g, names, zeros
        self._once: dict[str, Tensor] = {}

    @property
    def lr(self) -> Tensor:
        """The rate, with the schedule's factor and the parameter's multiplier."""
        return self.group_lr * self.lr_multiplier

    @property
    def group_lr(self) -> Tensor:
        return _operand(self._g, rule_body.RATE)

    @property
    def lr_multiplier(self) -> Tensor:
        return _operand(self._g, rule_body.MULTIPLIER)

    @property
    def step(self) -> Tensor:
        """The number of this update, from 1."""
        count = _operand(self._g, rule_body.COUNT)
        return count + self._number(rule_body.VALUE, HEAD_START) if HEAD_START in self._names else count

    def one_minus(self, name: str) -> Tensor:
        """1 - that number, with all of its digits however near it is to one."""
        return self._number(rule_body.SHARE, name)

    def bias_correction(self, name: str) -> Tensor:
        """1 - that number ** step, by its series where the subtraction would cancel."""
        g, x = self._g, self.step * self._number(rule_body.HORIZON, name)
        series = 1 - x * (1 / 6)
        for n in (5, 4, 3, 2):
            series = 1 - x * (1 / n) * series
        return g.where(x < 0.25, x * series, 1 - g.exp(-x))

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._number(rule_body.VALUE, name)

    def _number(self, form: str, name: str) -> Tensor:
        if not isinstance(name, str) or name not in self._names:
            given = ", ".join(["lr", "step", *self._names])
            raise GraphError(
                f"the optimizer has no number {name!r}, but only {given}\n  {describe(user_line())}"
            )
        if name in self._zeros and form != rule_body.HORIZON:
            return self._g.scalar(float(form == rule_body.SHARE))
        return _operand(self._g, form, name)


def once(numbers: Numbers, name: str, x: Tensor) -> Tensor:
    """Has a step work out `x`, which is made of the group's numbers alone, before any parameter needs it."""
    numbers._once[name] = x
    return x


Rule = Callable[[RuleGraph, Tensor, Tensor, dict[str, Tensor], Numbers], tuple[Tensor, Mapping[str, Tensor]]]


def trace_rule(
    rule: Rule, shape: Shape, roles: Mapping[str, Shape], names: Collection[str], zeros: Collection[str] = ()
) -> RuleBody:
    """`names` are those of the numbers, and `zeros` those of them that are 0 for this parameter."""
    g = RuleGraph()
    weight, gradient = (_operand(g, kind, shape=shape) for kind in (rule_body.WEIGHT, rule_body.GRADIENT))
    state = {role: _operand(g, rule_body.STATE, role, each) for role, each in roles.items()}
    numbers = Numbers(g, names, zeros)
    returned: Any = rule(g, weight, gradient, dict(state), numbers)
    where = _first_line(rule)
    if not (isinstance(returned, tuple | list) and len(returned) == 2 and isinstance(returned[1], Mapping)):
        raise GraphError(
            f"a rule returns the new weight and a dict of its state, not {returned!r}\n  {describe(where)}"
        )
    if returned[1].keys() != state.keys():
        raise GraphError(
            f"the rule's state is {list(state)}, but it returned {list(returned[1])}\n  {describe(where)}"
        )
    new_weight = _checked(g, returned[0], weight, "the new weight", where)
    new_state = {
        role: _checked(g, returned[1][role], x, f"the state {role!r}", where) for role, x in state.items()
    }
    nodes, number = _flattened(g, [new_weight, *new_state.values(), *numbers._once.values()])
    return RuleBody(
        nodes,
        number[new_weight],
        {role: number[x] for role, x in new_state.items()},
        {name: number[x] for name, x in numbers._once.items()},
    )


def _first_line(rule: Any) -> Origin | None:
    function = inspect.unwrap(getattr(rule, "func", rule))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code and Origin(code.co_filename, code.co_firstlineno)


def _checked(g: RuleGraph, new: Any, old: Tensor, what: str, where: Origin | None) -> Tensor:
    if not isinstance(new, Tensor):
        raise GraphError(f"the rule must return a Tensor as {what}, but got {new!r}\n  {describe(where)}")
    if g._own(new)._type != old._type:
        line = describe(where if new._op == "slot" else new._origin)
        raise ShapeError(f"the rule must return {old._type} as {what}, but got {new._type}\n  {line}")
    return new


def _flattened(g: RuleGraph, roots: list[Tensor]) -> tuple[tuple[Node, ...], dict[Tensor, int]]:
    """Primitives alone, each once."""
    nodes: dict[Node, int] = {}
    number: dict[Tensor, int] = {}
    for x in ordered(g, roots):
        args = operands(g, x)
        if _passes(g, x):
            number[x] = number[args[0]]
            continue
        if x._op not in OPS or OPS[x._op].kind is Kind.MARKER or names_in(x.shape):
            raise GraphError(f"a rule cannot use {_refused(x)}\n  {describe(x._origin)}")
        node = Node(x._op, tuple(number[arg] for arg in args), tuple(sorted(x._attrs.items())), x._type)
        number[x] = nodes.setdefault(node, len(nodes))
    return tuple(nodes), number


def _passes(g: RuleGraph, x: Tensor) -> bool:
    if x._op == "checked":
        ids = known_values(source_of(g, x._args[0]))
        return ids is not None and not range_problem(ids, **x._attrs)
    if x._op == "required":
        return x._attrs["positive"] >= 1
    return x._op in _PASSING and x.dtype == x._args[0].dtype


def _refused(x: Tensor) -> str:
    reasons = {
        "random": ", which draws random numbers",
        "checked": " with ids that are not constants in range",
    }
    return x._operator + reasons.get(x._op, "")
