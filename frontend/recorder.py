"""The record behind a Graph: how nodes are added, checked and traced to the user's line.

A node is a primitive of the operator table, or one of these, which lowering resolves:

input, parameter   a slot
alias              its operand, as a tensor of its own
by_mode            its first operand in training, and its second in evaluation
random             31 random bits an element, from the generator numbered `stream`
checked            its operand: ids that must lie in [low, high) or equal `ignore`
asserted           its first operand; it is a fault, with the message `problem`, unless the second is true
required           its operand, as long as the size `positive` is above zero
rope_table         the cosines or signed sines of a rotary embedding
resampling_table   the positions or the weights with which an axis is resized
read_state         the parameter `name` as the earlier write_state nodes left it
write_state        its first operand; the second is the new value of the parameter `name`

A gradient of the user's own is made of the markers `custom`, `joint`, `incoming` and `rule`.
"""

import functools
import numbers
import os
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, TypeVar, cast

import numpy as np

from ..ir.dtypes import is_integer
from ..ir.ops import OPS
from ..ir.support.errors import GradkilnError, GraphError, ShapeError
from ..ir.support.origins import describe
from ..ir.support.source_tree import PACKAGES, ROOT
from ..ir.types import Constant, Origin, TensorType
from .arguments import INT_MAX, INT_MIN, Needs, as_array, check_countable, check_extent, need
from .provenance import Provenance
from .sizes import Dim, Dims, Size
from .tensor import Operand, Tensor

_SOURCE_FOLDERS = tuple(os.path.join(ROOT, package, "") for package in PACKAGES)
_BUILT_IN_MODELS = str(ROOT / "cli" / "workloads.py")
_FLOAT_MAX = float(np.finfo("float32").max)

_Method = TypeVar("_Method", bound=Callable[..., Any])


def user_line() -> Origin | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_SOURCE_FOLDERS):
        if frame.f_code.co_filename == _BUILT_IN_MODELS:
            break
        frame = frame.f_back
    return frame and Origin(frame.f_code.co_filename, frame.f_lineno)


def operator(method: _Method) -> _Method:
    """Marks a Graph method. The outermost call names the nodes made under it, and any error."""
    name = method.__name__.lstrip("_")

    @functools.wraps(method)
    def call(graph: "Recorder", *args: Any, **kwargs: Any) -> Any:
        if graph._operator:
            return method(graph, *args, **kwargs)
        graph._operator, graph._origin, start = name, user_line(), len(graph._nodes)
        try:
            result = method(graph, *args, **kwargs)
            graph._memo.clear()
            if isinstance(result, list):
                return [graph._publish(tensor, start) for tensor in result]
            return result if result is None else graph._publish(result, start)
        except GradkilnError as error:
            del graph._nodes[start:]
            message = _in_users_terms(error, name, [*args, *kwargs.values()])
            kind = ShapeError if isinstance(error, Needs) else type(error)
            raise kind(f"{message}\n  {describe(graph._origin)}") from None
        finally:
            graph._operator = ""

    return cast(_Method, call)


def _in_users_terms(error: GradkilnError, name: str, arguments: list[Any]) -> str:
    if isinstance(error, Needs):
        return f"{name} {error}"
    if str(error).startswith(f"{name} "):
        return str(error)
    flat = (x for each in arguments for x in (each if isinstance(each, list | tuple) else [each]))
    types = " and ".join(str(x._type) for x in flat if isinstance(x, Tensor))
    return f"{name} of {types}: {error}" if types and isinstance(error, ShapeError) else f"{name}: {error}"


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_ | Size)


def number_as(value: Any, dtype: str) -> Any:
    """A Python number as an attribute of that dtype."""
    if isinstance(value, Size):
        return value
    if dtype == "float32":
        need(not _FLOAT_MAX < abs(value) < float("inf"), "a number that fits float32", value)
        return float(value)
    low, high = (0, 1) if dtype == "bool" else (INT_MIN, INT_MAX)
    fits = low <= value <= high and value == int(value)
    need(fits, f"a number that fits its {dtype} tensor (cast the tensor to use any other)", value)
    return int(value)


class Recorder:
    """What every group of operators builds on: the nodes so far, and the ways to add one."""

    def __init__(self) -> None:
        self._nodes: list[Tensor] = []
        self._values: list[Tensor] = []
        self._inputs: dict[str, Tensor] = {}
        self._parameters: dict[str, Tensor] = {}
        self._initial: dict[str, Any] = {}
        self._frozen: set[str] = set()
        # How a parameter is held while it is frozen, if not as float32.
        self._storage: dict[str, str] = {}
        self._provenance = Provenance()
        self._outputs: list[Tensor] = []
        self._output_names: list[str] | None = None
        # Tensors never change, so that copies of the graph can share them: `replace` is recorded here.
        self._rewired: dict[Tensor, tuple[Tensor, ...]] = {}
        # What stands for a tensor wherever it is used from now on.
        self._successors: dict[Tensor, Tensor] = {}
        # Constants written as lists of Python ints, which serve as floats wherever floats are wanted.
        self._untyped: set[Tensor] = set()
        # The `rule` of each `joint`. It reads the outputs, so it cannot be among their operands.
        self._rules: dict[Tensor, Tensor] = {}
        self._streams = 0
        self._memo: dict[Any, Any] = {}
        self._operator = ""
        self._origin: Origin | None = None
        self._scope: tuple[str, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_memo": {}}

    def _node(self, op: str, args: tuple[Tensor, ...], type: TensorType, **attrs: Any) -> Tensor:
        check_extent(type.shape)
        if self._successors:
            args = current_operands(self._successors, op, args)
        self._nodes.append(Tensor(cast(Any, self), op, args, attrs, type))
        return self._nodes[-1]

    def _check_comparison(self, other: object) -> None:
        """Told of what one of its tensors is compared with by `==` or `!=`."""

    def _emit(self, op: str, *args: Tensor, **attrs: Any) -> Tensor:
        return self._node(op, args, OPS[op].infer(*(arg._type for arg in args), **attrs), **attrs)

    def _publish(self, tensor: Tensor, start: int) -> Tensor:
        """A result is always a new tensor, so that `grad` and `replace` can tell it from the operand."""
        if tensor._number < start:
            tensor = self._node("alias", (tensor,), tensor._type)
        self._values.append(tensor)
        return tensor

    def _full(self, value: Any, dtype: str = "float32", shape: Dims = ()) -> Tensor:
        return self._emit("full", value=number_as(value, dtype), shape=shape, dtype=dtype)

    def _iota(self, *shape: Dim) -> Tensor:
        check_countable(shape)
        return self._emit("iota", shape=shape)

    def _random_bits(self, shape: Dims) -> Tensor:
        bits = self._node("random", (), TensorType(shape, "int32"), stream=self._streams)
        self._streams += 1
        return bits

    def _constant(self, values: Any, dtype: str | None = None) -> Tensor:
        tensor = self._emit("constant", data=Constant(as_array(values, dtype)))
        if dtype is None and tensor.dtype == "int32" and isinstance(values, list | tuple | int):
            self._untyped.add(tensor)
        return tensor

    def _own(self, x: Any) -> Tensor:
        need(isinstance(x, Tensor), "a Tensor", x)
        if x._number >= len(self._nodes) or self._nodes[x._number] is not x:
            raise GraphError(f"{x!r} belongs to another graph, where it was made {describe(x._origin)}")
        return x

    def _tensor(self, x: Operand, dtype: str | None = None) -> Tensor:
        """`x` as a tensor of this graph. `dtype` is a wish, which only untyped values follow."""
        if is_number(x):
            return self._full(x, dtype or "float32")
        x = self._own(x) if isinstance(x, Tensor) else self._constant(x)
        need(0 not in x.shape, "a tensor with elements", x)
        if x.dtype != "int32" and is_integer(x.dtype):
            return self._emit("as_integer", x)
        return self._emit("cast", x, dtype=dtype) if dtype == "float32" and x in self._untyped else x

    def _float(self, x: Operand) -> Tensor:
        x = self._tensor(x, "float32")
        need(x.dtype == "float32", "float32 (convert with g.cast)", x)
        return x

    def _alike(self, *operands: Operand) -> list[Tensor]:
        """Tensors, with the numbers among them in the dtype of the others."""
        given = [x if is_number(x) else self._tensor(x) for x in operands]
        typed = [x.dtype for x in given if isinstance(x, Tensor) and x not in self._untyped]
        if not typed and any(isinstance(x, Tensor) for x in given):
            typed = [] if any(isinstance(x, float | np.floating) for x in given) else ["int32"]
        return [self._tensor(x, typed[0] if typed else "float32") for x in given]

    def _ids(self, ids: Operand, what: str, low: Dim, high: Dim, ignore: int | None = None) -> Tensor:
        """Integer indices, range-checked as soon as their values are known."""
        ids = self._tensor(ids, "int32")
        need(ids.dtype == "int32", f"each {what} to be an integer", ids)
        attrs = {"what": what, "low": low, "high": high, "ignore": ignore}
        known = known_values(ids)
        if known is not None and not isinstance(high, Size):
            problem = range_problem(known, **attrs)
            if problem:
                raise ShapeError(problem)
        return self._node("checked", (ids,), ids._type, **attrs)

    def _required(self, x: Tensor, positive: Dim, problem: str) -> Tensor:
        """`x`, which lowering refuses at the named sizes for which `positive` is not."""
        return self._node("required", (x,), x._type, positive=positive, problem=problem)

    def _asserted(self, x: Tensor, holds: Tensor, problem: str) -> Tensor:
        """`x`, and a fault on the device unless the one bool `holds`."""
        return self._node("asserted", (x, holds), x._type, problem=problem)

    def _reshape(self, x: Tensor, shape: Dims) -> Tensor:
        """For shapes of equal size by construction, which named sizes cannot always show."""
        return x if x.shape == shape else self._node("reshape", (x,), TensorType(shape, x.dtype), shape=shape)

    def _broadcast(self, x: Tensor, shape: Dims) -> Tensor:
        return x if x.shape == shape else self._emit("broadcast_to", x, shape=shape)


def current(successors: Mapping[Tensor, Tensor], x: Tensor) -> Tensor:
    while x in successors:
        x = successors[x]
    return x


def current_operands(
    successors: Mapping[Tensor, Tensor], op: str, args: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """A gradient is still by the parameter itself, which has more uses than its successor."""
    if op == "grad" and args[1]._op == "parameter":
        return current(successors, args[0]), args[1]
    return tuple(current(successors, arg) for arg in args)


def known_values(x: Tensor) -> np.ndarray | None:
    if x._op == "full" and not isinstance(x._attrs["value"], Size):
        return np.asarray(x._attrs["value"])
    return x._attrs["data"].array if x._op == "constant" else None


def range_problem(ids: np.ndarray, what: str, low: int, high: int, ignore: int | None) -> str | None:
    if low <= ids.min() and ids.max() < high:
        return None
    bad = ids[((ids < low) | (ids >= high)) & (ids != ignore)]
    return f"{what} {bad[0]} is out of range: it must be from {low} to {high - 1}" if bad.size else None
