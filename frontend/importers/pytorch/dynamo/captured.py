"""A graph as Dynamo hands it over, made plain: one list of calls, whose Python floats the host works out."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .....ir.support.origins import describe, printable
from ...common.refusals import UnsupportedError, first_line, refuse_unless
from ..aten.nodes import label_of, line_of
from ..autocast import autocast_kept
from ..scans import SCAN, outlined
from .fast_paths import FAST_PATHS

CHECKPOINT = "gradkiln_checkpoint"

_CHECKPOINTED = torch.ops.higher_order.tag_activation_checkpoint
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_IN_PLACE = {
    getattr(operator, f"i{name}"): getattr(operator, name) for name in ("add", "sub", "mul", "truediv")
}
# These take a tensor of no axes as they do a float.
_ARITHMETIC = (*_IN_PLACE, *_IN_PLACE.values(), operator.lt, operator.le, operator.gt, operator.ge)


def _enter_autocast(*settings: Any) -> Any:
    mode = torch.autocast(*settings)
    mode.__enter__()
    return mode


_STAND_INS: dict[Any, Any] = {
    **FAST_PATHS,
    SCAN: outlined,
    torch._C._autograd._get_data_attr: lambda x: x.detach(),
    # Under export, Dynamo's own two only leave a mark, and the calls between them are cast as before.
    torch.amp._enter_autocast: _enter_autocast,
    torch.amp._exit_autocast: lambda mode: mode.__exit__(None, None, None),
}


def example_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else node


def _copy_into(module: Any, source: Any, values: dict[Any, Any], checkpoint: str | None) -> Any:
    """Adds the calls of `source` to those of `module`, and gives its results."""
    graph = module.graph
    for node in source.graph.nodes:
        if node.op == "output":
            return torch.fx.node.map_arg(node.args[0], values.__getitem__)
        if node in values:
            continue
        if node.target is _CHECKPOINTED:
            body = getattr(source, node.args[0].target)
            operands = torch.fx.node.map_arg(node.args[1:], values.__getitem__)
            given = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
            values[node] = _copy_into(module, body, given, checkpoint or node.name)
        elif node.target is operator.getitem and isinstance(values.get(node.args[0]), list | tuple):
            values[node] = values[node.args[0]][node.args[1]]
        else:
            copy = values[node] = graph.node_copy(node, values.__getitem__)
            # A float that is passed as a tensor must not change with `total += x`.
            if copy.target in _IN_PLACE and isinstance(example_of(copy.args[0]), torch.SymFloat):
                copy.target = _IN_PLACE[copy.target]
            if checkpoint:
                copy.meta["custom"] = {**copy.meta.get("custom", {}), CHECKPOINT: checkpoint}
            if node.op in ("get_attr", "call_module"):
                copy.target = copy.name
                setattr(module, copy.name, operator.attrgetter(node.target)(source))
    raise AssertionError("an fx graph ends with its output")


def _is_wrapped_float(node: Any) -> bool:
    """Dynamo passes a float that may change as a tensor."""
    wrapped = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return wrapped and example_of(node).dtype is torch.float64 and not example_of(node).ndim


def _is_number(node: Any) -> bool:
    if node.op != "call_function":
        return node.op == "call_method" and node.target == "item"
    wraps = node.target is torch.scalar_tensor and node.kwargs.get("dtype") is torch.float64
    return isinstance(example_of(node), _NUMBERS) or (wraps and all(x.op == "output" for x in node.users))


def _takes_tensor_as_float(node: Any) -> bool:
    result = example_of(node)
    is_arithmetic = node.target in _ARITHMETIC and isinstance(result, torch.Tensor)
    # Among tensors with no axes, a float32 would widen a half.
    return is_arithmetic and (result.ndim > 0 or result.dtype is torch.float32)


def _names_offset(node: Any) -> bool:
    return "as_strided" in str(node.target) and (len(node.args) > 3 or "storage_offset" in node.kwargs)


class Captured:
    """held      tensors that follow Dynamo's arguments in each call
    tensors   the positions of the arguments that are tensors
    weights   of those that are parameters
    resized   of those whose sizes or strides may change
    sizes     the position of each argument that is an int
    computed  the calls that the host works out
    varying   the floats that are only used in arithmetic with tensors, and so need no trace for each value
    fixed     the numbers that do need one
    placed    the calls that name an offset in their operand's storage
    """

    def __init__(self, module: Any, examples: Sequence[Any]) -> None:
        self.module = torch.fx.GraphModule(torch.nn.Module(), torch.fx.Graph())
        self.outputs = list(_copy_into(self.module, module, {}, None))
        self.module.graph.output(tuple(self.outputs))
        # A tensor that the graph holds itself may change from call to call like any other.
        attributes = {x: getattr(self.module, x.target) for x in self.module.graph.find_nodes(op="get_attr")}
        held = {node: x for node, x in attributes.items() if isinstance(x, torch.Tensor)}
        self.arguments = [*self.module.graph.find_nodes(op="placeholder"), *held]
        self.held, examples = tuple(held.values()), [*examples, *held.values()]
        self._floats = {node: n for n, node in enumerate(self.arguments) if _is_wrapped_float(node)}
        self.sizes = {x: n for n, x in enumerate(self.arguments) if not isinstance(examples[n], torch.Tensor)}
        plain = self._floats | self.sizes
        self.tensors = [n for n, node in enumerate(self.arguments) if node not in plain]
        self.weights = {n for n in self.tensors if isinstance(examples[n], torch.nn.Parameter)}
        self.resized = [n for n in self.tensors if self._may_change_shape(example_of(self.arguments[n]))]
        self.placed = [x for x in self.module.graph.nodes if x.op.startswith("call") and _names_offset(x)]
        self.computed: list[Any] = []
        known = set(plain)
        for node in self.module.graph.nodes if self._floats else ():
            if _is_number(node) and known.issuperset(node.all_input_nodes):
                self.computed.append(node)
                known.add(node)
        self.varying: list[Any] = []
        self.fixed = list(self.sizes)
        for node in (*self._floats, *self.computed):
            users = [user for user in node.users if user not in known and user.op != "output"]
            is_float = isinstance(example_of(node), torch.SymFloat)
            if users:
                free = is_float and all(map(_takes_tensor_as_float, users))
                (self.varying if free else self.fixed).append(node)

    @staticmethod
    def _may_change_shape(example: Any) -> bool:
        return example is None or not all(type(n) is int for n in (*example.shape, *example.stride()))

    def numbers(self, args: Sequence[Any]) -> dict[Any, Any]:
        """The value of each node that the host works out."""
        values = {node: args[n] for node, n in self.sizes.items()}
        values |= {node: args[n].item() for node, n in self._floats.items()}
        for node in self.computed:
            operands, keywords = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = operands[0] if node.target == "item" else node.target(*operands, **keywords)
        return values

    def key(self, args: Sequence[Any], numbers: Mapping[Any, Any]) -> tuple[Any, ...]:
        """All that a trace depends on, and that Dynamo's guards leave open."""
        fixed = [repr(numbers[x]) for x in self.fixed]
        offsets = [args[n].storage_offset() > 0 for n in self.tensors] if self.placed else ()
        return *fixed, *offsets, *[(args[n].shape, args[n].stride()) for n in self.resized]

    def inputs(self, args: Sequence[Any], numbers: Mapping[Any, Any]) -> list[Any]:
        """The tensors that a trace takes."""
        floats = [torch.tensor(numbers[node], dtype=torch.float32, device="cpu") for node in self.varying]
        return [args[n] for n in self.tensors] + floats

    def run(
        self, inputs: Sequence[Any], numbers: Mapping[Any, Any], stand_ins: Mapping[Any, Callable[..., Any]]
    ) -> dict[Any, Any]:
        """The value of every node, on tensors that are being traced, with `stand_ins` for some functions."""
        values = dict(numbers)
        for node in self._floats.keys() & self.fixed:
            values[node] = torch.tensor(numbers[node], dtype=torch.float64)
        values |= zip([*(self.arguments[n] for n in self.tensors), *self.varying], inputs, strict=True)
        interpreter = _Interpreter(self.module, {**_STAND_INS, **stand_ins})
        with torch.fx.traceback.preserve_node_meta(), autocast_kept():
            interpreter.run(initial_env=values, enable_io_processing=False)
        return values


class _Interpreter(torch.fx.Interpreter):
    def __init__(self, module: Any, stand_ins: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback, self._stand_ins = False, stand_ins

    def run_node(self, node: Any) -> Any:
        try:
            return super().run_node(node)
        except Exception as error:
            place = printable(describe(line_of(node)))
            raise UnsupportedError(f"{label_of(node)}: {first_line(error)}\n  {place}") from error

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        called = self.fetch_attr(target)
        refuse_unless(
            not called.state_dict(), f"Dynamo has not traced into a {type(called).__name__} that has weights"
        )
        return called(*args, **kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        # Dynamo writes `addcmul_` and the like with this, which exists only once Inductor is loaded.
        if str(target).startswith("prims.fma"):
            return args[0] * args[1] + args[2]
        return self._stand_ins.get(target, target)(*args, **kwargs)

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        # A view that PyTorch's own kernels allow may not fit the strides that a decomposition leaves.
        if target == "view" and not kwargs and not isinstance(args[1], torch.dtype):
            target = "reshape"
        return super().call_method(target, args, kwargs)
