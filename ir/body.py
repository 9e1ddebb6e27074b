"""The body of a loop or a sweep, as an attribute of the call that runs it."""

from typing import Any

from .types import TensorType


def operand_slot(number: int) -> str:
    return f"operand.{number}"


def result_slot(number: int) -> str:
    return f"result.{number}"


class Body:
    """An IRModule that compares by the digest among its own attributes.

    Its slots are numbered as the call's operands are, and its results as the call's.
    """

    def __init__(self, module: Any) -> None:
        self.module, self.digest = module, str(module.attrs["digest"])
        self.types = [
            TensorType(tuple(map(int, each.shape.values)), str(each.dtype))
            for each in module["main"].ret_ty.fields
        ]

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body) and other.digest == self.digest

    def __repr__(self) -> str:
        return f"Body({self.digest})"
