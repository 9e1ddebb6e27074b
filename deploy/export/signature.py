"""What a module of a graph takes and gives."""

import itertools
from typing import Any

from ...frontend.analysis import graph_info
from ...frontend.analysis.rows.independent_rows import Interaction, batch_axes
from ...frontend.graph import Graph
from ...frontend.sizes import is_int, named, names_in
from ...frontend.tensor import Tensor
from ...ir.support.errors import InputError
from ...train.build.options import output_indices
from ..module.contents import Port


class Signature:
    """`chosen` indexes the graph's outputs. `batch` and `interactions` are as in Contents.

    `fixed_batch` has the rows of a graph that names no size, if they stay apart.
    """

    def __init__(self, graph: Graph, outputs: Any) -> None:
        self.graph, names = graph, graph_info.output_names(graph)
        self.chosen = output_indices(names, range(len(names)) if outputs is None else outputs)
        if not self.chosen or len(set(self.chosen)) < len(self.chosen):
            raise InputError(f"a module needs one output or more, each chosen once, but got {outputs!r}")
        self.output_tensors = [graph_info.output_tensors(graph)[index] for index in self.chosen]
        for index, output in zip(self.chosen, self.output_tensors, strict=True):
            if 0 in output.shape:
                raise InputError(
                    f"the output {names[index] or index!r} has no elements, which a module cannot give: "
                    "choose the others (outputs= or --outputs)"
                )
        self._inputs = {
            name: graph.inputs[name] for name in graph_info.inputs_needed(graph, self.chosen, False)
        }
        self.input_names, self.input_tensors = list(self._inputs), list(self._inputs.values())
        # By axis, so that of several sizes whose rows are independent the outermost comes first.
        columns = itertools.zip_longest(*(tensor.shape for tensor in self._inputs.values()))
        self.size_names = list(
            dict.fromkeys(n for sizes in columns for s in sizes for n in sorted(names_in(s)))
        )
        self.batch: str | None = None
        self.interactions: dict[str, str] = {}
        self._axes: dict[Tensor, int | None] = {}
        self.fixed_batch: dict[str, int] = {}
        self._find_batch()
        self.inputs = tuple(self._port(name, tensor) for name, tensor in self._inputs.items())
        self.outputs = tuple(
            self._port(names[n], x) for n, x in zip(self.chosen, self.output_tensors, strict=True)
        )

    def _find_batch(self) -> None:
        tensors = self.input_tensors
        for name in sorted(self.size_names, key=lambda name: name != "batch"):
            having = [x for x in tensors if name in names_in(x.shape)]
            if all(name in x.shape for x in having):
                self._try_batch(name, named(name), {x: x.shape.index(name) for x in having})
            else:
                self.interactions[name] = "an input's size is computed from it"
        if self.size_names or not any(x.shape[1:] for x in tensors):
            return
        # With a single row, nothing in a graph shows how it would treat several.
        firsts = {x.shape[0] for x in tensors if x.shape}
        if len(firsts) == 1 and 1 not in firsts:
            (rows,) = firsts
            self._try_batch("batch", rows, {x: 0 for x in tensors if x.shape})
            self.fixed_batch = {"batch": rows} if self.batch else {}

    def _try_batch(self, name: str, size: Any, inputs: dict[Tensor, int]) -> None:
        try:
            axes = batch_axes(self.graph, self.output_tensors, size, inputs)
        except Interaction as interaction:
            self.interactions[name] = str(interaction)
            return
        if self.batch is None:
            self.batch, self._axes = name, inputs | dict(zip(self.output_tensors, axes, strict=True))
        else:
            self.interactions[name] = f"only one size is padded, and that is {self.batch}"

    def _port(self, name: str | None, tensor: Tensor) -> Port:
        shape, axis = list(tensor.shape), self._axes.get(tensor)
        if self.fixed_batch and axis is not None:
            shape[axis] = shape[axis] // self.fixed_batch["batch"] * named("batch")
        return Port(name, tensor.dtype, tuple(int(n) if is_int(n) else str(n) for n in shape), axis)
