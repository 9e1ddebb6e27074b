"""What an optimizer's rule traced to, for one shape of parameter, as plain data."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..kernel import Node
from ..ops import Kind
from ..types import TensorType

WEIGHT, GRADIENT, STATE, MULTIPLIER = "weight", "gradient", "state", "multiplier"
# The group's learning rate times the schedule's factor, and the number of the update, from 1.
RATE, COUNT = "rate", "count"
# The forms in which the host sends a number. It works out a decay's share (1 - decay) and its horizon
# (-log decay) in float64, since either would lose most of its digits if derived from a float32 near one.
VALUE, SHARE, HORIZON = "value", "share", "horizon"
NUMBER_FORMS = VALUE, SHARE, HORIZON


class Operand(NamedTuple):
    """What a node of op "slot" stands for. `name` is that of a role of the state, or of a number."""

    kind: str
    name: str = ""


def operand_of(node: Node) -> Operand | None:
    return Operand(**node.attr) if node.op == "slot" else None


@dataclass(frozen=True, eq=False)
class RuleBody:
    """nodes   in order of definition
    weight  the node of the new weight
    state   that of each role's new contents
    once    those, by name, that are the same for a whole group, and are stored rather than recomputed
    """

    nodes: tuple[Node, ...]
    weight: int
    state: Mapping[str, int]
    once: Mapping[str, int]

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr((self.nodes, self.weight, self.state, self.once)).encode()).hexdigest()

    @functools.cached_property
    def operands(self) -> list[Operand]:
        return [operand for operand in map(operand_of, self.nodes) if operand]

    @functools.cached_property
    def state_types(self) -> dict[str, TensorType]:
        return {role: self.nodes[number].type for role, number in self.state.items()}

    @functools.cached_property
    def has_products(self) -> bool:
        return any(node.op == "matmul" for node in self.nodes)

    @functools.cached_property
    def is_elementwise(self) -> bool:
        """Whether it gives a part of its results from the same part of the weight, gradient and state."""
        shape, varying = self.nodes[self.weight].type.shape, set[int]()
        for number, node in enumerate(self.nodes):
            operand = operand_of(node)
            if (operand and operand.kind in (WEIGHT, GRADIENT, STATE)) or varying.intersection(node.args):
                varying.add(number)
                if node.type.shape != shape or not (operand or node.kind is Kind.POINTWISE):
                    return False
            elif node.type.shape:
                return False
        return varying.issuperset([self.weight, *self.state.values()])
