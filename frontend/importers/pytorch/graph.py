"""From a traced PyTorch module to a Graph, call by call."""

import contextlib
import operator
import os
import re
from collections.abc import Container
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind

from ....ir.support.reachable import reachable
from ....ir.support.source_tree import ROOT
from ....ir.types import Origin, show
from ...graph import Graph
from ...recorder import user_line
from ...sizes import Dim, named, resolve
from ...tensor import Tensor
from ..common.integers import watch
from ..common.refusals import Refusals, UnsupportedError, refuse_unless
from ..common.values import Contents, Value, dtype_of, hides_only, tensor
from .autocast import in_full_precision
from .call import Call, dtype_held
from .modes import arguments
from .operators import CONVERTERS
from .sizes import size_of
from .state import CHANGES_STATE
from .storage import View, viewed, views_among
from .trace import Trace, Traced

_BATCH_NORM = torch.ops.aten._native_batch_norm_legit_functional.default
_USERS_OWN = (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION)
_TORCH_FOLDER = os.path.join(os.path.dirname(torch.__file__), "")
_operands = operator.attrgetter("all_input_nodes")


def _is_statistic(node: Any) -> bool:
    """A new running mean or variance. Each has the same position among the operands as among the results."""
    return node.target is operator.getitem and node.args[0].target is _BATCH_NORM and node.args[1] in (3, 4)


def _goes_on_to_batch_norm(node: Any) -> bool:
    """As when one layer is called twice. Graph's own operator then continues from the first call's."""
    used = any(result.args[1] == 0 for result in node.args[0].users)
    return used and all(user.target is _BATCH_NORM for user in node.users)


def _array(x: Any) -> np.ndarray:
    dtype_held(x.dtype)
    return x.detach().cpu().numpy()


def _layers(node: Any) -> list[str]:
    """The paths of the submodules that a call lies in, outermost first."""
    paths = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
    return [path.removeprefix("module.") for path in paths if path.startswith("module.")]


def _label(node: Any) -> str:
    return str(
        node.target if hasattr(node.target, "_schema") else getattr(node.target, "__name__", node.target)
    )


def _line(node: Any) -> Origin | None:
    """The innermost line of the module's own code that led to a call."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    theirs = (_TORCH_FOLDER, str(ROOT / "frontend" / "importers"))
    own = [Origin(file, int(line)) for file, line in frames if not file.startswith(theirs)]
    return own[-1] if own else user_line()


class _Importer:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.g, self.refusals = trace, Graph(), Refusals()
        self.contents = Contents(self.g)
        self.inputs: dict[str, Tensor] = {}
        self.state: dict[str, Value] = {}
        self.declared: dict[Any, Value] = {}
        self.example_sizes: dict[str, int] = {}

    def graph(self) -> Graph:
        g, trace = self.g, self.trace
        self._declare_inputs()
        self._declare_state()
        outputs = self._read(trace.training, False)
        evaluated = outputs if trace.evaluation is None else self._read(trace.evaluation, True)
        self.refusals.raise_if_any(type(trace.module).__name__)
        if {name: x._type for name, x in outputs.items()} != {name: x._type for name, x in evaluated.items()}:
            self.refusals.add("its outputs", "they are not the same in training and in evaluation")
            self.refusals.raise_if_any(type(trace.module).__name__)
        if evaluated is not outputs:
            outputs = {name: g._node("by_mode", (x, evaluated[name]), x._type) for name, x in outputs.items()}
        g.set_outputs(outputs if trace.training.by_name else list(outputs.values()))
        return g

    def _declare_inputs(self) -> None:
        for name, x in self.trace.examples.items():
            axes = self.trace.axes.get(name, {})
            self.example_sizes |= {size: x.shape[axis] for axis, size in axes.items()}
            with self.refusals.noting("input", repr(name)):
                shape = [axes.get(axis, size) for axis, size in enumerate(x.shape)]
                self.inputs[name] = self.g.input(name, shape, dtype_held(x.dtype))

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
        for x, name in names.items():
            if x not in views:
                with self.refusals.noting("weights", repr(name)):
                    array = _array(x)
                    fixed = name in buffers and (name not in saved or hides_only(array))
                    if fixed or array.dtype.kind != "f" or array.size == 0:
                        self.declared[x] = array
                    else:
                        self.declared[x] = self.g.parameter(name, array.shape, array, x.requires_grad)
        for x, view in views.items():
            if view.owner in self.declared:
                self.declared[x] = viewed(self.g, self.declared[view.owner], view, x)
        self.state = {name: self.declared.get(x) for name, x in held.items()}

    def _views(self, names: dict[Any, str]) -> dict[Any, View]:
        """A plain attribute may be one too, as after `self.kept = weight.detach()`."""
        for program in filter(None, (self.trace.training, self.trace.evaluation)):
            for target, x in program.exported.constants.items():
                if isinstance(x, torch.Tensor):
                    names.setdefault(x, program.weights.get(target, target))
        return views_among(names, self.refusals)

    def _read(self, program: Traced, evaluating: bool) -> dict[str, Tensor]:
        exported, symbols = program.exported, {symbol: named(name) for symbol, name in program.names.items()}
        ends = list(
            zip(exported.graph_signature.output_specs, exported.graph.output_node().args[0], strict=True)
        )
        results = [node for spec, node in ends if spec.kind is OutputKind.USER_OUTPUT]
        live, values = reachable(results, _operands), self._placeholders(program)
        self._check_writes(program, [end for end in ends if end[0].kind not in _USERS_OWN], live)
        for node in (node for node in exported.graph.nodes if node in live and node.op == "call_function"):
            with (
                self.refusals.noting(_label(node), (_layers(node) or [""])[-1]),
                self.g._precise_if(in_full_precision(node)),
                contextlib.ExitStack() as scopes,
            ):
                for layer in _layers(node):
                    scopes.enter_context(self.g.scope(layer))
                self._convert(node, values, symbols, evaluating)
        outputs = {}
        for name, node in zip(program.outputs, results, strict=True):
            if node in values:
                with self.refusals.noting("output", repr(name)):
                    outputs[name] = self._guarded(tensor(self.g, values[node]), program)
        return outputs

    def _guarded(self, x: Tensor, program: Traced) -> Tensor:
        for words, margin in program.conditions.items():
            self.g._operator = "from_torch"
            x = self.g._required(x, margin, f"traced a path that needs {words}")
            self.g._operator = ""
        return x

    def _check_writes(self, program: Traced, written: list[tuple[Any, Any]], live: Container[Any]) -> None:
        for spec, node in written:
            name = program.weights.get(spec.target, str(spec.target))
            refused = self.state.get(name, name) is None
            unread_count = name.endswith("num_batches_tracked") and not any(
                x in live for x in reachable([node], _operands)
            )
            if not (_is_statistic(node) or refused or unread_count):
                self.refusals.add("weights", CHANGES_STATE, repr(name))

    def _placeholders(self, program: Traced) -> dict[Any, Value]:
        values: dict[Any, Value] = {}
        exported, names = program.exported, iter(self.trace.examples)
        nodes = exported.graph.find_nodes(op="placeholder")
        for spec, node in zip(exported.graph_signature.input_specs, nodes, strict=True):
            if spec.kind is InputKind.USER_INPUT:
                values[node] = self.inputs.get(next(names))
            elif spec.kind is InputKind.CONSTANT_TENSOR:
                with self.refusals.noting("constant", repr(program.weights.get(spec.target, spec.target))):
                    x = exported.constants[spec.target]
                    values[node] = self.declared[x] if x in self.declared else _array(x)
            elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
                values[node] = self.state[program.weights[spec.target]]
            else:
                self.refusals.add("input", f"a {spec.kind.name.lower()} is not supported", repr(node.name))
        return {node: value for node, value in values.items() if value is not None}

    def _convert(
        self, node: Any, values: dict[Any, Value], symbols: dict[Any, Dim], evaluating: bool
    ) -> None:
        """It leaves the node without a value if an operand has none, which has been refused already."""
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt | int):
            values[node] = size_of(example, symbols)
            return
        if isinstance(example, torch.Tensor) and any(
            isinstance(size, int) and not size for size in example.shape
        ):
            # Only a concatenation can use it, so its shape does not matter.
            values[node] = np.zeros(0, dtype_held(example.dtype))
            return
        known = node.target is operator.getitem or node.target.__name__ in CONVERTERS
        refuse_unless(
            known and getattr(node.target, "namespace", "aten") in ("aten", "gradkiln"),
            "Graph has no equivalent",
        )
        if not all(each in values for each in node.all_input_nodes):
            return
        if _is_statistic(node) and _goes_on_to_batch_norm(node):
            result = values[node.args[0].args[node.args[1]]]
        elif node.target is operator.getitem:
            source, position = node.args
            if position >= len(values[source]):
                return self.refusals.add(_label(source), f"its output {position} is not supported")
            result = values[source][position]
        else:
            if isinstance(example, torch.Tensor):
                dtype_held(example.dtype)
            args = dict(torch.fx.node.map_arg(arguments(node), values.__getitem__))
            start = len(self.g._nodes)
            result = CONVERTERS[node.target.__name__](Call(self.g, node, args, symbols, evaluating))
            wraps = getattr(example, "dtype", None) is torch.int32
            watch(self.g, self.g._nodes[start:], _label(node), _line(node), wraps)
        values[node] = result if isinstance(result, tuple) else self._as_traced(result, example, symbols)

    def _as_traced(self, x: Value, example: Any, symbols: dict[Any, Dim]) -> Value:
        """Checks a result against PyTorch's, and takes over its way of writing named sizes."""
        shape = tuple(size_of(size, symbols) for size in example.shape)
        same = resolve(tuple(x.shape), self.example_sizes) == resolve(shape, self.example_sizes)
        if not same or dtype_of(x) != dtype_held(example.dtype):
            raise UnsupportedError(
                f"it came out as {dtype_of(x)}{show(x.shape)}, not {example.dtype}{show(shape)}"
            )
        return self.contents.settled(x if x.shape == shape else self.g._reshape(tensor(self.g, x), shape))


def graph_of(trace: Trace) -> Graph:
    return _Importer(trace).graph()
