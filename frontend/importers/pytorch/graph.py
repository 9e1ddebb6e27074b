"""From a traced PyTorch module to a Graph, call by call."""

from collections.abc import Container
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from ....ir.support.reachable import reachable
from ...graph import Graph
from ...sizes import named
from ...tensor import Tensor
from ..common.dtypes import held_as
from ..common.refusals import Refusals
from ..common.values import Value, as_output, hides_only, is_empty, nothing
from ..common.widths import checked_long_inputs, declared_input, in_output_dtype, needs_64_bits
from ..torch_names import COUNT_OF_BATCHES
from .aten.call import arguments, array_of, dtype_name
from .aten.nodes import inputs_of, outputs_of
from .aten.reader import Reader, is_statistic, operands_of
from .buffers import declared_state, with_write
from .shared_memory import View, refuse_shared_state, viewed, views_among
from .tensor_state import CHANGES_STATE
from .trace import Trace, Traced
from .weights import declared_weight

_USERS_OWN = (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION)


def kept_writes(program: Traced) -> list[tuple[str, Any]]:
    """The name and the new value of each tensor that the module keeps and changes."""
    kept = ((spec.target, node) for spec, node in outputs_of(program.exported) if spec.kind not in _USERS_OWN)
    return [(program.weights.get(target, str(target)), node) for target, node in kept]


def is_moved_by_norm(node: Any) -> bool:
    """Such a write is left to Graph's own operator, so it need not be among the trace's outputs."""
    calls = (arguments(user) for user in node.users if hasattr(user.target, "_schema"))
    return any(x.get("training") and node in (x.get("running_mean"), x.get("running_var")) for x in calls)


def is_count(name: str) -> bool:
    return name.endswith(COUNT_OF_BATCHES)


class Importer:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.g, self.refusals = trace, Graph(), Refusals()
        self.inputs: dict[str, Value] = {}
        self.state: dict[str, Value] = {}
        self.declared: dict[Any, Value] = {}
        # The parameter behind each name of a tensor that `forward` updates.
        self.written: dict[str, str] = {}
        self.output_dtypes: dict[str, str] = {}
        self.example_sizes: dict[str, int] = {}

    def graph(self, int64_inputs: Any) -> Graph:
        g, trace = self.g, self.trace
        self._declare_inputs(int64_inputs)
        self._declare_state()
        outputs = self._read(trace.training, trace.evaluating)
        evaluated = outputs if trace.evaluation is None else self._read(trace.evaluation, True)
        self.refusals.raise_if_any(type(trace.module).__name__)
        if trace.training.by_name and evaluated is not outputs:
            # What only evaluation returns, such as a cache, is left out.
            evaluated = {name: x for name, x in evaluated.items() if name in outputs}
        if {name: x._type for name, x in outputs.items()} != {name: x._type for name, x in evaluated.items()}:
            self.refusals.add("its outputs", "they are not the same in training and in evaluation")
            self.refusals.raise_if_any(type(trace.module).__name__)
        if evaluated is not outputs:
            outputs = {
                name: x if is_empty(x) else g._node("by_mode", (x, evaluated[name]), x._type)
                for name, x in outputs.items()
            }
        outputs = {name: in_output_dtype(g, x, self.output_dtypes[name]) for name, x in outputs.items()}
        g.set_outputs(outputs if trace.training.by_name else list(outputs.values()))
        return g

    def _declare_inputs(self, int64_inputs: Any) -> None:
        dtypes = {name: dtype_name(x.dtype) for name, x in self.trace.examples.items()}
        long_inputs = checked_long_inputs(int64_inputs, dtypes)
        for name, x in self.trace.examples.items():
            axes = self.trace.axes.get(name, {})
            self.example_sizes |= {size: x.shape[axis] for axis, size in axes.items()}
            with self.refusals.noting("input", repr(name)):
                shape = [axes.get(axis, size) for axis, size in enumerate(x.shape)]
                if 0 in shape:
                    sizes = [named(size) if isinstance(size, str) else size for size in shape]
                    self.inputs[name] = nothing(self.g, sizes, held_as(dtypes[name]))
                    continue
                is_long = name in long_inputs or (x.dtype is torch.int64 and needs_64_bits(array_of(x)))
                self.inputs[name] = declared_input(self.g, name, shape, dtypes[name], is_long)

    def _declare_state(self) -> None:
        """A tensor with several names is one parameter, under the first."""
        module = self.trace.module
        saved = module.state_dict(keep_vars=True)
        buffers = dict(module.named_buffers(remove_duplicate=False))
        held = dict(module.named_parameters(remove_duplicate=False)) | buffers
        names: dict[Any, str] = {}
        for name, x in held.items():
            names.setdefault(x, name)
        views = self._views(dict(names))
        self._refuse_shared_state(held, names)
        changed = {
            held.get(name)
            for program in self.trace.programs
            for name, node in kept_writes(program)
            if not is_statistic(node)
        }
        for x, name in names.items():
            if x not in views:
                with self.refusals.noting("weights", repr(name)):
                    array = array_of(x)
                    is_double = x.dtype is torch.float64
                    fixed = name in buffers and (name not in saved or hides_only(array) or is_double)
                    if x in changed and not (x.requires_grad or is_count(name)):
                        held_as(dtype_name(x.dtype))
                        self.declared[x] = declared_state(self.g, name, x)
                        self.written |= {alias: name for alias, each in held.items() if each is x}
                    elif fixed or array.dtype.kind != "f" or array.size == 0:
                        self.declared[x] = array
                    else:
                        held_as(dtype_name(x.dtype))
                        self.declared[x] = declared_weight(self.g, name, x, x.requires_grad)
        for x, view in views.items():
            if view.owner in self.declared:
                self.declared[x] = viewed(self.g, self.declared[view.owner], view, x)
        self.state = {name: self.declared.get(x) for name, x in held.items()}

    def _refuse_shared_state(self, held: dict[str, Any], names: dict[Any, str]) -> None:
        used: dict[Any, str] = {}
        updated = set()
        for program in self.trace.programs:
            exported, written = program.exported, {name for name, _ in kept_writes(program)}
            for spec, node in inputs_of(exported):
                name = program.weights.get(spec.target, spec.target)
                x = held.get(name, exported.constants.get(spec.target))
                if isinstance(x, torch.Tensor) and (node.users or name in written):
                    used.setdefault(x, names.get(x, name))
                    if name in written or is_moved_by_norm(node):
                        updated.add(x)
        refuse_shared_state(used, updated, self.refusals)

    def _views(self, names: dict[Any, str]) -> dict[Any, View]:
        """A plain attribute may be one too, as after `self.kept = weight.detach()`."""
        for program in self.trace.programs:
            for target, x in program.exported.constants.items():
                if isinstance(x, torch.Tensor):
                    names.setdefault(x, program.weights.get(target, target))
        return views_among(names, self.refusals)

    def _read(self, program: Traced, evaluating: bool) -> dict[str, Tensor]:
        exported, symbols = program.exported, {symbol: named(name) for symbol, name in program.names.items()}
        results = [node for spec, node in outputs_of(exported) if spec.kind is OutputKind.USER_OUTPUT]
        live, values = reachable(results, operands_of), self._placeholders(program)
        writes = self._state_writes(program, live)
        reader = Reader(self.g, self.refusals, symbols, self.example_sizes, evaluating)
        reader.read(exported.graph_module, values, [*results, *writes.values()])
        outputs = {}
        for name, node in zip(program.outputs, results, strict=True):
            if node in values:
                self.output_dtypes[name] = dtype_name(node.meta["val"].dtype)
                with self.refusals.noting("output", repr(name)):
                    outputs[name] = self._guarded(as_output(self.g, values[node]), program)
        for name, node in writes.items():
            if node in values and outputs:
                with self.refusals.noting("weights", repr(name)):
                    tied = with_write(self.g, list(outputs.values()), name, values[node])
                    outputs = dict(zip(outputs, tied, strict=True))
        return outputs

    def _guarded(self, x: Tensor, program: Traced) -> Tensor:
        for words, margin in program.conditions.items():
            self.g._operator = "from_torch"
            x = self.g._required(x, margin, f"traced a path that needs {words}")
            self.g._operator = ""
        return x

    def _state_writes(self, program: Traced, live: Container[Any]) -> dict[str, Any]:
        """By parameter. Batch norm moves its own statistics."""
        writes = {}
        for name, node in kept_writes(program):
            if is_statistic(node) and name not in self.written:
                continue
            sources = reachable([node], operands_of)
            if name in self.written and not any(map(is_statistic, sources)):
                writes[self.written[name]] = node
            elif name in self.written or (is_count(name) and any(x in live for x in sources)):
                self.refusals.add(
                    "weights", "only batch norm may use its count or change its statistics", repr(name)
                )
            elif not is_count(name) and self.state.get(name, name) is not None:
                self.refusals.add("weights", CHANGES_STATE, repr(name))
        return writes

    def _placeholders(self, program: Traced) -> dict[Any, Value]:
        values: dict[Any, Value] = {}
        exported, names = program.exported, iter(self.trace.examples)
        for spec, node in inputs_of(exported):
            if spec.kind is InputKind.USER_INPUT:
                values[node] = self.inputs.get(next(names))
            elif spec.kind is InputKind.CONSTANT_TENSOR:
                with self.refusals.noting("constant", repr(program.weights.get(spec.target, spec.target))):
                    x = exported.constants[spec.target]
                    values[node] = self.declared[x] if x in self.declared else array_of(x)
            elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
                values[node] = self.state[program.weights[spec.target]]
            else:
                self.refusals.add("input", f"a {spec.kind.name.lower()} is not supported", repr(node.name))
        return {node: value for node, value in values.items() if value is not None}


def graph_of(trace: Trace, int64_inputs: Any = ()) -> Graph:
    return Importer(trace).graph(int64_inputs)
