"""Reading a graph of ATen operators into a Graph, call by call."""

import contextlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .....ir.support.reachable import reachable
from .....ir.types import show
from ....graph import Graph
from ....sizes import Dim, Dims, resolve
from ...common.integers import watch
from ...common.refusals import Refusals, UnsupportedError, refuse_unless
from ...common.values import Contents, Value, dtype_of, nothing, tensor
from ...common.widths import NARROW, wrapped
from .advice import SPARSE, never_expressible, reads_sparse_weight
from .bits import in_common_dtype
from .call import Call, arguments, array_of, dtype_held, dtype_name
from .doubles import folded_in_float64
from .edges import converted, has_no_elements
from .halves import Halves
from .nodes import holders_of_layers, in_full_precision, label_of, layers_of, line_of, tensors_of, writes
from .numbers import float_of
from .sizes import size_of
from .table import converter_of

_BATCH_NORM = torch.ops.aten._native_batch_norm_legit_functional.default
# Each check that it makes has the line that asked for it.
_TIES_CHECKS = "gradkiln.finish.default"
operands_of = operator.attrgetter("all_input_nodes")


def is_statistic(node: Any) -> bool:
    """A new running mean or variance. Each has the same position among the operands as among the results."""
    return node.target is operator.getitem and node.args[0].target is _BATCH_NORM and node.args[1] in (3, 4)


def _goes_on_to_batch_norm(node: Any) -> bool:
    """As when one layer is called twice. Graph's own operator then continues from the first call's."""
    used = any(result.args[1] == 0 for result in node.args[0].users)
    return used and all(user.target is _BATCH_NORM for user in node.users)


def _follows_refusal(node: Any) -> bool:
    return any(never_expressible(x) for x in node.all_input_nodes if x.op == "call_function")


class Reader:
    """Adds calls to `g`, and notes in `refusals` those that it cannot.

    `symbols` has the named size for each of PyTorch's, and `example_sizes` the value that each name had in
    the trace. `evaluating` says that the trace serves evaluation alone.
    """

    def __init__(
        self,
        g: Graph,
        refusals: Refusals,
        symbols: Mapping[Any, Dim],
        example_sizes: Mapping[str, int],
        evaluating: bool = False,
    ) -> None:
        self.g, self.refusals, self.contents = g, refusals, Contents(g)
        self.symbols, self.example_sizes, self.evaluating = symbols, example_sizes, evaluating
        self.halves = Halves(self.contents)

    def read(self, module: Any, values: dict[Any, Value], wanted: Sequence[Any]) -> None:
        """Adds to `values`, which has those of an fx module's placeholders, all that `wanted` needs."""
        live = reachable(wanted, operands_of)
        for node in filter(writes, module.graph.nodes):
            self.refusals.add(label_of(node), "the trace still writes in place", origin=line_of(node))
        self.halves.begin(module, values)
        holders = holders_of_layers(module.graph.nodes)
        for node in (node for node in module.graph.nodes if node in live):
            line, start = line_of(node), len(self.g._nodes)
            with (
                self.refusals.noting(label_of(node), (layers_of(node) or [""])[-1], line),
                self.g._precise_if(in_full_precision(node)),
                contextlib.ExitStack() as scopes,
            ):
                for layer in (path for path in layers_of(node) if path not in holders):
                    scopes.enter_context(self.g.scope(layer))
                if node.op == "call_function":
                    self._convert(node, values)
                elif node.op == "get_attr":
                    held = operator.attrgetter(node.target)(module)
                    values[node] = array_of(held) if isinstance(held, torch.Tensor) else held
            # They took the line that called the importer, which would be all that reports could name.
            for made in () if label_of(node) == _TIES_CHECKS else self.g._nodes[start:]:
                made._origin = line

    def _convert(self, node: Any, values: dict[Any, Value]) -> None:
        """It leaves the node without a value if an operand has none, which has been refused already."""
        example = node.meta.get("val")
        dtype = dtype_name(getattr(example, "dtype", None))
        if reason := never_expressible(node):
            return refuse_unless(_follows_refusal(node), reason)
        refuse_unless(not reads_sparse_weight(node), SPARSE)
        if isinstance(example, torch.SymInt | int):
            values[node] = size_of(example, self.symbols)
            return
        if isinstance(example, torch.SymFloat):
            if all(each in values for each in node.all_input_nodes):
                values[node] = float_of(self.g, node.target, torch.fx.node.map_arg(node.args, values.get))
            return
        if tensors_of(node) and all(map(has_no_elements, tensors_of(node))):
            empties = [nothing(self.g, self._shape(x), dtype_held(x.dtype)) for x in tensors_of(node)]
            values[node] = empties[0] if isinstance(example, torch.Tensor) else tuple(empties)
            return
        if (constant := folded_in_float64(node, values)) is not None:
            values[node] = constant
            return
        converter, start = converter_of(node.target), len(self.g._nodes)
        if not converter and node.target is not operator.getitem:
            return refuse_unless(
                _follows_refusal(node), "Graph has no equivalent: write it with other operators"
            )
        if not all(each in values for each in node.all_input_nodes):
            return
        if is_statistic(node) and _goes_on_to_batch_norm(node):
            result = values[node.args[0].args[node.args[1]]]
        elif converter is None:
            source, position = node.args
            if position >= len(values[source]):
                problem = f"its output {position} is not supported"
                return self.refusals.add(label_of(source), problem, origin=line_of(source))
            result = values[source][position]
        else:
            if isinstance(example, torch.Tensor):
                dtype_held(example.dtype)
            args = dict(torch.fx.node.map_arg(arguments(node), values.__getitem__))
            args = in_common_dtype(self.g, node, args)
            result = converted(converter, Call(self.g, node, args, self.symbols, self.evaluating))
            wraps = dtype in NARROW
            watch(self.g, self.g._nodes[start:], label_of(node), line_of(node), wraps)
        if not isinstance(result, tuple):
            result = self._as_traced(wrapped(self.g, result, dtype), example)
            result = self.halves.result(node, result, self.g._nodes[start:])
        values[node] = result

    def _shape(self, example: Any) -> Dims:
        return tuple(size_of(size, self.symbols) for size in example.shape)

    def _as_traced(self, x: Value, example: Any) -> Value:
        """Checks a result against PyTorch's, and takes over its way of writing named sizes."""
        shape = self._shape(example)
        if x.shape == (1,) and not shape:
            x = self.g._reshape(tensor(self.g, x), shape)
        same = resolve(tuple(x.shape), self.example_sizes) == resolve(shape, self.example_sizes)
        if not same or dtype_of(x) != dtype_held(example.dtype):
            raise UnsupportedError(
                f"it came out as {dtype_of(x)}{show(x.shape)}, not {example.dtype}{show(shape)}"
            )
        return self.contents.settled(x if x.shape == shape else self.g._reshape(tensor(self.g, x), shape))
