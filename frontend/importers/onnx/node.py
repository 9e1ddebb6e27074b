"""One ONNX node with its operands, as a converter sees it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from ...tensor import Tensor
from ..common.dtypes import held_as
from ..common.refusals import UnsupportedError, refuse_unless
from ..common.values import Value, tensor
from .settings import Settings


def dtype_named(number: int) -> str:
    known = number in onnx.TensorProto.DataType.values()
    name = onnx.TensorProto.DataType.Name(number).lower() if known else f"number {number}"
    return {"float": "float32", "double": "float64"}.get(name, name)


def dtype_numbered(number: int) -> str:
    """Graph's dtype for one of ONNX's."""
    return held_as(dtype_named(number))


class Attributes(dict[str, Any]):
    """Remembers which were read, so that one that a converter ignores can be refused."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.unread = set(values)

    def __getitem__(self, name: str) -> Any:
        self.unread.discard(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def text(self, name: str, default: str) -> str:
        return self[name].decode(errors="replace") if name in self else default

    def choice(self, name: str, *allowed: str) -> str:
        """The first is the default."""
        chosen = self.text(name, allowed[0])
        refuse_unless(chosen in allowed, f"the attribute {name}={chosen!r} is not supported")
        return chosen


class Node:
    def __init__(
        self,
        contents: Settings,
        proto: Any,
        opset: int,
        inputs: Sequence[Value],
        attrs: dict[str, Any],
        from_torch: bool,
    ) -> None:
        self.g, self.contents, self.opset, self.from_torch = contents.g, contents, opset, from_torch
        self.op: str = proto.op_type
        self.inputs, self.attrs = list(inputs), Attributes(attrs)
        self.outputs: list[str] = list(proto.output)

    def input(self, position: int) -> Value:
        return self.inputs[position] if position < len(self.inputs) else None

    def tensor(self, position: int) -> Tensor:
        if self.input(position) is None:
            raise UnsupportedError(f"its input {position} is missing")
        return tensor(self.g, self.inputs[position])

    def tensors(self) -> list[Tensor]:
        return [self.tensor(position) for position in range(len(self.inputs))]

    def optional(self, position: int) -> Tensor | None:
        return None if self.input(position) is None else self.tensor(position)

    def setting(self, name: str, position: int, default: Any = None) -> Any:
        """A list of numbers that is an input, or an attribute in older operator sets."""
        if self.input(position) is not None:
            return self.contents.required(self.inputs[position], name).reshape(-1).tolist()
        return np.ravel(self.attrs[name]).tolist() if name in self.attrs else default

    def number(self, name: str, position: int) -> Any:
        numbers = self.setting(name, position, [])
        refuse_unless(len(numbers) == 1, f"needs its {name} to be one number, but got {len(numbers)}")
        return numbers[0]

    def as_axis(self, axis: int, rank: int | None = None) -> int:
        """Counted from the start, by default among the axes of the first input."""
        rank = len(self.inputs[0].shape) if rank is None else rank
        refuse_unless(-rank <= axis < rank, f"there is no axis {axis} among {rank}")
        return axis % rank

    def axis(self, default: int) -> int:
        return self.as_axis(self.attrs.get("axis", default))


Converter = Callable[[Node], Any]
