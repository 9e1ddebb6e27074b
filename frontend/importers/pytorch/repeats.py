"""Whether the calls in one trace compute the same. Values that are computed alike get one number."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch

from .gradient_marks import shared_operand

# What `torch.export` makes of a `with` block. It runs in line, on its operands themselves.
_BLOCKS = (torch.ops.higher_order.wrap_with_autocast, torch.ops.higher_order.wrap_with_set_grad_enabled)


@dataclasses.dataclass
class _Memory:
    """Shared by a tensor and its views. `writes` numbers all that was done to it in place."""

    writes: int = -1
    written_from_copies: bool = False


@dataclasses.dataclass
class _Value:
    number: int
    memory: _Memory
    made_from_copies: bool = False

    def reads_copies(self) -> bool:
        return self.made_from_copies or self.memory.written_from_copies

    def now(self) -> list[int]:
        return [self.number, self.memory.writes]


def _is_cast(node: Any) -> bool:
    return getattr(node.target, "overloadpacket", None) is torch.ops.aten.to


def _shared(node: Any) -> tuple[Any, bool]:
    """As `shared_operand`, with the parts of a split, and without the calls that are seen to copy."""
    if node.target is operator.getitem and shared_operand(node.args[0])[0] is not None:
        return node.args[0], False
    if _is_cast(node) and node.meta["val"].dtype is not node.args[0].meta["val"].dtype:
        return None, False
    if node.target is torch.ops.aten.contiguous.default and not node.args[0].meta["val"].is_contiguous():
        return None, False
    return shared_operand(node)


class _Numbering:
    def __init__(self, copies: Sequence[Any]) -> None:
        self._copies, self._numbers = copies, dict[Any, int]()

    def value(self, *what: Any) -> _Value:
        return _Value(self._numbers.setdefault(what, len(self._numbers)), _Memory())

    def results(self, module: Any, given: Sequence[_Value], modes: tuple[Any, ...] = ()) -> Any:
        """`modes` are those of the blocks around it."""
        values: dict[Any, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), given, strict=True))
        for node in module.graph.nodes:
            if node.op == "call_function":
                values[node] = self._call(module, node, values, modes)
        return torch.fx.node.map_arg(module.graph.output_node().args[0], values.__getitem__)

    def _call(self, module: Any, node: Any, values: dict[Any, Any], modes: tuple[Any, ...]) -> Any:
        if node.target in _BLOCKS:
            at = next(n for n, x in enumerate(node.args) if isinstance(x, torch.fx.Node))
            body, operands = getattr(module, node.args[at].target), [values[x] for x in node.args[at + 1 :]]
            return self.results(body, operands, (*modes, node.target, *node.args[:at]))
        if node.target is operator.getitem and not isinstance(values[node.args[0]], _Value):
            return values[node.args[0]][node.args[1]]
        if node in self._copies:
            return _Value(values[node.args[0]].number, _Memory(), made_from_copies=True)
        shared, writes = _shared(node)
        if _is_cast(node) and shared is not None:
            # It returns its operand itself, which the trace then knows by this node.
            return values[shared]
        for each in node.all_input_nodes:
            if each not in values:
                values[each] = self._attribute(operator.attrgetter(each.target)(module))
        operands = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: values[x].now())
        made = self.value(node.target, repr(operands), modes)
        made.made_from_copies = any(values[x].reads_copies() for x in node.all_input_nodes)
        if shared is not None:
            made.memory = values[shared].memory
        if writes:
            made.memory.writes, made.memory.written_from_copies = made.number, made.made_from_copies
        return made

    def _attribute(self, held: Any) -> _Value:
        """A body, such as a side of `torch.cond`, is what it makes of its operands."""
        if not isinstance(held, torch.fx.GraphModule):
            return self.value("object", id(held))
        given = [self.value("operand", n) for n, _ in enumerate(held.graph.find_nodes(op="placeholder"))]
        made = torch.utils._pytree.tree_leaves(self.results(held, given))
        return self.value("body", repr([x.now() if isinstance(x, _Value) else x for x in made]))


def same_each_time(program: Any, count: int) -> bool:
    """A call returns `count` tensors. The first gets copies of the inputs, which no other may read."""
    signature, given = program.graph_signature, []
    clones = program.graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default)
    numbering = _Numbering(clones[: len(signature.user_inputs)])
    for node in program.graph.find_nodes(op="placeholder"):
        x = program.constants.get(signature.inputs_to_lifted_tensor_constants.get(node.name))
        what = node.name if x is None else (x.shape, x.detach().cpu().double().numpy().tobytes())
        given.append(numbering.value(what))
    results = numbering.results(program.graph_module, given)
    remembers = any(x.reads_copies() for x in results[count:])
    return not remembers and all(x.now() == results[n % count].now() for n, x in enumerate(results))
