"""What a module of a graph takes and gives, and the sizes to build it for."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...frontend.analysis import fault_info, graph_info, size_info
from ...frontend.analysis.independent_rows import Interaction, batch_axes
from ...frontend.graph import Graph
from ...frontend.sizes import is_int, named, names_in, resolve
from ...frontend.tensor import Tensor
from ...ir.plan import ExecutionPlan
from ...ir.support.errors import InputError
from ...ir.types import MAX_INDEX
from ...train.build.options import output_indices
from ...train.engine.arrays import check_name, one_or_several, whole_number
from ..module.contents import IdRange, Port, Variant

DEFAULT_BATCHES = (1, 8, 32)
MOST_VARIANTS = 256

Sizes = Mapping[str, int | Iterable[int]] | Sequence[Mapping[str, int | Iterable[int]]]


class Signature:
    """`chosen` indexes the graph's outputs. `batch` and `interactions` are as in Contents."""

    def __init__(self, graph: Graph, outputs: Any) -> None:
        self._graph, names = graph, graph_info.output_names(graph)
        self.chosen = output_indices(names, range(len(names)) if outputs is None else outputs)
        if not self.chosen or len(set(self.chosen)) < len(self.chosen):
            raise InputError(f"a module needs one output or more, each chosen once, but got {outputs!r}")
        self._outputs = [graph_info.output_tensors(graph)[index] for index in self.chosen]
        for index, output in zip(self.chosen, self._outputs, strict=True):
            if 0 in output.shape:
                raise InputError(
                    f"the output {names[index] or index!r} has no elements, which a module cannot give: "
                    "choose the others (outputs= or --outputs)"
                )
        self._inputs = {
            name: graph.inputs[name] for name in graph_info.inputs_needed(graph, self.chosen, False)
        }
        self.input_names = list(self._inputs)
        # By axis, so that of several sizes whose rows are independent the outermost comes first.
        columns = itertools.zip_longest(*(tensor.shape for tensor in self._inputs.values()))
        self._size_names = list(
            dict.fromkeys(n for sizes in columns for s in sizes for n in sorted(names_in(s)))
        )
        self.batch: str | None = None
        self.interactions: dict[str, str] = {}
        self._axes: dict[Tensor, int | None] = {}
        self._fixed_batch: dict[str, int] = {}
        self._find_batch()
        self.inputs = tuple(self._port(name, tensor) for name, tensor in self._inputs.items())
        self.outputs = tuple(self._port(names[n], x) for n, x in zip(self.chosen, self._outputs, strict=True))

    def _find_batch(self) -> None:
        tensors = list(self._inputs.values())
        for name in sorted(self._size_names, key=lambda name: name != "batch"):
            having = [x for x in tensors if name in names_in(x.shape)]
            if all(name in x.shape for x in having):
                self._try_batch(name, named(name), {x: x.shape.index(name) for x in having})
            else:
                self.interactions[name] = "an input's size is computed from it"
        if self._size_names or not any(x.shape[1:] for x in tensors):
            return
        # With a single row, nothing in a graph shows how it would treat several.
        firsts = {x.shape[0] for x in tensors if x.shape}
        if len(firsts) == 1 and 1 not in firsts:
            (rows,) = firsts
            self._try_batch("batch", rows, {x: 0 for x in tensors if x.shape})
            self._fixed_batch = {"batch": rows} if self.batch else {}

    def _try_batch(self, name: str, size: Any, inputs: dict[Tensor, int]) -> None:
        try:
            axes = batch_axes(self._graph, self._outputs, size, inputs)
        except Interaction as interaction:
            self.interactions[name] = str(interaction)
            return
        if self.batch is None:
            self.batch, self._axes = name, inputs | dict(zip(self._outputs, axes, strict=True))
        else:
            self.interactions[name] = f"only one size is padded, and that is {self.batch}"

    def _port(self, name: str | None, tensor: Tensor) -> Port:
        shape, axis = list(tensor.shape), self._axes.get(tensor)
        if self._fixed_batch and axis is not None:
            shape[axis] = shape[axis] // self._fixed_batch["batch"] * named("batch")
        return Port(name, tensor.dtype, tuple(int(n) if is_int(n) else str(n) for n in shape), axis)

    def combinations(
        self, sizes: Sizes | None, seen: Iterable[Mapping[str, int]] = ()
    ) -> list[dict[str, int]]:
        """The named sizes of each plan. One that is not given takes the values that it was `seen` with."""
        groups: Any = [{}] if sizes is None else [sizes] if isinstance(sizes, Mapping) else sizes
        if not (
            isinstance(groups, Sequence) and groups and all(isinstance(each, Mapping) for each in groups)
        ):
            raise InputError(f"sizes takes {{name: values}}, such as {{'batch': [1, 32]}}, but got {sizes!r}")
        known = sorted(set().union(*(names_in(x.shape) for x in self._graph.inputs.values())))
        seen, found = list(seen), {}
        for group in groups:
            for name in group:
                if not known:
                    raise InputError(
                        f"the graph has no named size, so {name!r} cannot be chosen: "
                        f"declare it in an input's shape, as in [{name!r}, 784]"
                    )
                check_name(name, known, "named size")
            choices = [self._values(name, group, seen) for name in self._size_names]
            for values in itertools.product(*choices):
                found[values] = dict(zip(self._size_names, values, strict=True))
                if len(found) > MOST_VARIANTS:
                    raise InputError(f"a module holds at most {MOST_VARIANTS} combinations of sizes")
        return list(found.values())

    def _values(self, name: str, given: Mapping[str, Any], seen: list[Mapping[str, int]]) -> Sequence[int]:
        if name in given:
            listed = itertools.islice(one_or_several(given[name]), MOST_VARIANTS + 1)
            values = [whole_number(n, f"the size {name!r}", 1) for n in listed]
            if not values or max(values) > MAX_INDEX:
                raise InputError(f"the size {name!r} needs values from 1 to {MAX_INDEX:,}")
            return sorted(values)
        if name == self.batch:
            return DEFAULT_BATCHES
        values = sorted({each[name] for each in seen if name in each})
        if not values:
            has_loss = any(output.shape in ((), (1,)) for output in self._outputs)
            advice = "\nIf one output is a loss, choose the others (outputs= or --outputs)" * has_loss
            raise InputError(
                f"give the values of the size {name!r} to build for (sizes= or --size). "
                f"No other can be served, because {self.interactions[name]}{advice}"
            )
        return values

    def variant(self, sizes: dict[str, int], plan: ExecutionPlan) -> Variant:
        inputs, outputs = (
            tuple(size_info.tensor_type(x, sizes).shape for x in side)
            for side in (self._inputs.values(), self._outputs)
        )
        numbers = {tensor: n for n, tensor in enumerate(self._inputs.values())}
        ranges = fault_info.id_ranges(self._graph, self._outputs)
        ids = [IdRange(numbers[source], **limits) for source, limits in ranges if source in numbers]
        ids = [each._replace(low=resolve(each.low, sizes), high=resolve(each.high, sizes)) for each in ids]
        return Variant(sizes | self._fixed_batch, inputs, outputs, tuple(dict.fromkeys(ids)), plan)
