"""A captured graph as a Graph, whose inputs and results lie in memory just as PyTorch's tensors do."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .....ir.dtypes import SMALL_INTEGERS, is_half
from .....ir.state import slots
from .....ir.support.errors import GraphError
from .....ir.types import TensorType
from ....analysis.traversal import operands
from ....graph import Graph
from ....sizes import Dims, named, names_in, resolve
from ....tensor import Tensor
from ... import turn_to_trace
from ...common.dtypes import held_as
from ...common.refusals import Refusals, UnsupportedError, refuse_unless
from ...common.values import Value, nothing, tensor
from ...common.widths import declared_input
from ..aten.reader import Reader
from ..failures import failure_of_export
from .captured import Captured
from .precision import TracedPrecision
from .sizes import Naming
from .survey import Layout, Survey, survey
from .trace import Trace, apart_from_caller, trace

_REFUSED = "this part of the model"


class Region(NamedTuple):
    """sources   the slot of each input that has elements, by its number
    targets   the slot of each of the Graph's outputs but the last two. That of a changed input is its own.
    changed   the inputs that are written in place
    weights   those that are parameters
    shapes    of the inputs and then the results, with any named sizes. The survey's are an example
    allows    whether it holds at some values of those

    The last output but one carries the checks. The last is the sum of the results, each times its incoming
    gradient, and so has the gradients that the backward pass must give.
    """

    survey: Survey
    graph: Graph
    precision: str
    sources: dict[int, str]
    targets: list[str]
    changed: list[int]
    weights: set[int]
    shapes: list[Dims]
    allows: Callable[[Mapping[str, int]], bool]

    @property
    def recomputes(self) -> bool:
        return bool(self.survey.differentiable) and any(node._scope for node in self.graph._nodes)


class _Builder:
    def __init__(self, found: Survey, weights: set[int], axes: Mapping[int, Mapping[int, str]]) -> None:
        self.g, self.refusals, self.survey, self.weights = Graph(), Refusals(), found, weights
        self.sources: dict[int, str] = {}
        self.sizes = {name: found.inputs[n].shape[axis] for n in axes for axis, name in axes[n].items()}
        self.shapes: list[Dims] = [
            tuple(
                named(axes[n][axis]) if axis in axes.get(n, ()) else size for axis, size in enumerate(x.shape)
            )
            for n, x in enumerate(found.inputs)
        ]

    def _entering(self, slot: str, layout: Layout, shape: Dims) -> Tensor:
        """The values in a slot, in the dtype that a Graph holds them in and with their axes in order."""
        g, (kind, _, name) = self.g, slot.partition(":")
        type = TensorType(tuple(shape[axis] for axis in layout.order), layout.type.dtype)
        if type.dtype == "int64":
            x = declared_input(g, name, type.shape, type.dtype, True)
        else:
            held = TensorType(type.shape, "int32") if type.dtype in SMALL_INTEGERS else type
            attrs: dict[str, Any] = {"has_room": True} if names_in(shape) else {}
            x = g._node(kind, (), held, name=name, **attrs)
            (g._parameters if kind == "parameter" else g._inputs)[name] = x
            if kind == "input" and held.dtype == "int32":
                x = g._required(x, 1, "is checked on the device")
        x = g._emit("cast", x, dtype="float32") if is_half(type.dtype) else x
        return g.transpose(x, layout.inverse) if layout.permuted else x

    def _leaving(self, value: Value, layout: Layout, any_shape: bool = False) -> Tensor:
        """Only a result's bytes matter, so one that is also saved in another shape is stored once."""
        g, x, dtype = self.g, tensor(self.g, value), layout.type.dtype
        held_as(dtype)
        x = g.transpose(x, layout.order) if layout.permuted else x
        while any_shape and x._op in ("reshape", "alias") and x.dtype == "float32":
            (x,) = operands(g, x)
        if dtype == "int64":
            return g._emit("as_output", x, dtype=dtype)
        return g._emit("cast", x, dtype=dtype) if is_half(dtype) else x

    def _input(self, number: int, layout: Layout) -> Value:
        held, shape = held_as(layout.type.dtype), self.shapes[number]
        if not layout.type.size:
            return nothing(self.g, shape, held)
        # Ids in an input of one word would be left for the host to check.
        is_word = held == "int32" and layout.type.dtype != "int64"
        is_weight = number in self.weights and held == "float32"
        is_parameter = (is_word or is_weight) and not names_in(shape)
        self.sources[number] = (slots.parameter if is_parameter else slots.input)(str(number))
        return self._entering(self.sources[number], layout, shape)

    def _shape_of(self, value: Value, layout: Layout) -> Dims:
        if not names_in(shape := tuple(value.shape)):
            return layout.shape
        refuse_unless(
            bool(layout.type.size) and resolve(shape, self.sizes) == layout.shape,
            "it has no elements at these sizes",
        )
        return shape

    def region(self, traced: Trace) -> Region:
        g, found, values = self.g, self.survey, dict(traced.constants)
        for number, (node, layout) in enumerate(zip(traced.inputs, found.inputs, strict=True)):
            if node.users or number in traced.writes:
                with self.refusals.noting("input", f"one of shape {list(layout.shape)}"):
                    values[node] = self._input(number, layout)
        reader = Reader(g, self.refusals, {x: named(name) for x, name in traced.names.items()}, self.sizes)
        precision = reader.halves = TracedPrecision(reader.contents)
        reader.read(traced.module, values, [*traced.results, *traced.writes.values()])
        self.refusals.raise_if_any(_REFUSED)
        *results, checks = (values[node] for node in traced.results)
        outputs, total = {}, g.scalar(0.0)
        for number, (value, (_, layout, reaches)) in enumerate(zip(results, found.results, strict=True)):
            with self.refusals.noting("result", f"one of shape {list(layout.shape)}"):
                self.shapes.append(shape := self._shape_of(value, layout))
                if layout.type.size:
                    outputs[slots.output(number)] = self._leaving(value, layout, not names_in(shape))
                    if reaches:
                        incoming = self._entering(slots.incoming(number), layout, shape)
                        total = total + g.sum_all(tensor(g, value) * incoming)
        self.refusals.raise_if_any(_REFUSED)
        changed = [number for number in traced.writes if number in self.sources]
        for number in changed:
            outputs[self.sources[number]] = self._leaving(values[traced.writes[number]], found.inputs[number])
        g.set_outputs([*outputs.values(), tensor(g, checks), total])
        return Region(
            found,
            g,
            precision.settle(),
            self.sources,
            list(outputs),
            changed,
            self.weights,
            self.shapes,
            traced.allows,
        )


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, UnsupportedError) else failure_of_export(error)
        raise GraphError(f"{_REFUSED} cannot be imported: {cause}") from error


def surveyed(captured: Captured, inputs: Sequence[Any], numbers: Mapping[Any, Any]) -> Survey:
    with turn_to_trace(), apart_from_caller(), _explaining():
        return survey(captured, inputs, numbers)


def read_region(
    captured: Captured, inputs: Sequence[Any], numbers: Mapping[Any, Any], naming: Naming | None = None
) -> Region:
    with turn_to_trace(), apart_from_caller():
        with _explaining():
            if naming:
                naming.check()
            found = survey(captured, inputs, numbers)
            traced = trace(captured, inputs, numbers, found, naming)
        weights = {n for n, position in enumerate(captured.tensors) if position in captured.weights}
        return _Builder(found, weights, naming.axes if naming else {}).region(traced)
