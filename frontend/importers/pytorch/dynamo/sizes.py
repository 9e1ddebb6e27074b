"""The sizes that Dynamo has left symbolic, and which calls one trace serves once some of them have names."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...common.refusals import refuse_unless
from .captured import Captured, example_of
from .survey import layout_of

# What these give depends on strides, which one trace does not follow from size to size.
_OF_STRIDES = ("as_strided", "stride", "storage_offset")


def _expression(size: Any) -> Any:
    is_symbolic = isinstance(size, torch.SymInt) and not size.node.expr.is_number
    return size.node.expr if is_symbolic else None


class SymbolicAxes:
    """`axes` has a name for each axis that is symbolic, by the input's number. Equal sizes share one."""

    def __init__(self, captured: Captured) -> None:
        self.names: dict[Any, str] = {}
        self.axes: dict[int, dict[int, str]] = {}
        for number, position in enumerate(captured.tensors):
            for axis, size in enumerate(getattr(example_of(captured.arguments[position]), "shape", ())):
                if (expression := _expression(size)) is not None:
                    name = self.names.setdefault(expression, f"size_{len(self.names)}")
                    self.axes.setdefault(number, {})[axis] = name
        # The name of the size that each int argument is, if any.
        self.arguments = {x: self.names.get(_expression(example_of(x))) for x in captured.sizes}

    def sizes(self, inputs: Sequence[Any]) -> dict[str, int]:
        return {name: inputs[n].shape[axis] for n in self.axes for axis, name in self.axes[n].items()}


class Naming:
    """Some of those sizes, which a trace is to leave free. `sizes` has their values in a call.

    They are numbered anew, so that a later graph with further symbols finds the same plans in the cache.
    """

    def __init__(self, captured: Captured, symbolic: SymbolicAxes, sizes: Mapping[str, int]) -> None:
        names = {name: f"size_{n}" for n, name in enumerate(sizes)}
        self._captured, self.sizes = captured, {names[name]: size for name, size in sizes.items()}
        axes = {n: {a: names[x] for a, x in each.items() if x in names} for n, each in symbolic.axes.items()}
        self.axes = {n: each for n, each in axes.items() if each}
        self._arguments = {node: names[x] for node, x in symbolic.arguments.items() if x in names}
        # The numbers that follow from sizes alone, and of those the ones that the trace works out itself.
        of_sizes, self._free = set(captured.sizes), set(self._arguments)
        for node in captured.computed:
            if of_sizes.issuperset(node.all_input_nodes) and node not in captured.varying:
                of_sizes.add(node)
                self._free |= set() if self._free.isdisjoint(node.all_input_nodes) else {node}
        used = (node for node in captured.fixed if any(user.op != "output" for user in node.users))
        self._fixed = [node for node in used if node not in self._free]

    def check(self) -> None:
        for node in self._captured.module.graph.nodes:
            name = getattr(node.target, "__name__", str(node.target))
            refuse_unless(
                not (node.op.startswith("call") and name.startswith(_OF_STRIDES)), f"it calls {name}"
            )

    def key(self, inputs: Sequence[Any], numbers: Mapping[Any, Any]) -> tuple[Any, ...]:
        """As `Captured.key`, apart from the named sizes."""
        found: list[Any] = [repr(numbers[node]) for node in self._fixed]
        for number in map(self._captured.tensors.index, self._captured.resized):
            x, axes = inputs[number], self.axes.get(number, {})
            layout, shape = layout_of(x), [axes.get(axis, size) for axis, size in enumerate(x.shape)]
            found.append((*shape, layout.order, layout.strides == x.stride(), 0 in x.stride()))
        return tuple(found)

    def traced(self, tensors: Sequence[Any], numbers: Mapping[Any, Any]) -> dict[Any, Any]:
        """The numbers for a run on tensors whose named sizes are symbolic."""
        sizes = {name: tensors[n].shape[axis] for n in self.axes for axis, name in self.axes[n].items()}
        kept = {node: value for node, value in numbers.items() if node not in self._free}
        return kept | {node: sizes[name] for node, name in self._arguments.items()}
