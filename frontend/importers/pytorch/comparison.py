"""Whether two traces of a module, in other modes or at other sizes, compute the same."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..torch_names import COUNT_OF_BATCHES
from .aten.call import arguments
from .kept_whole import DROPOUTS

aten = torch.ops.aten


def outline(program: Any, training: bool) -> list[Any]:
    """What a trace computes, less the differences between the modes that Graph's own operators make."""
    numbers: dict[Any, Any] = {}
    lines: list[Any] = []
    for node in program.graph.nodes:
        given = arguments(node)
        drops = node.target in DROPOUTS and (training or not given["train"])
        counts = node.target is aten.add_.Tensor and node.args[0].name.endswith(COUNT_OF_BATCHES)
        if drops or counts or node.target is aten.contiguous.default:
            numbers[node] = numbers[node.args[0]]
            continue
        if training and node.target is aten.batch_norm.default and given["running_mean"] is not None:
            given["training"] = False
        if training and node.target is aten.scaled_dot_product_attention.default:
            given["dropout_p"] = 0.0
        numbers[node] = f"%{len(lines)}"
        inner = getattr(program.graph_module, node.target, None) if node.op == "get_attr" else None
        constant = program.constants.get(
            program.graph_signature.inputs_to_lifted_tensor_constants.get(node.name)
        )
        contents = constant.detach().cpu().double().numpy().tobytes() if constant is not None else None
        lines.append(
            (node.target, torch.fx.node.map_arg(given, numbers.get), getattr(inner, "code", None), contents)
        )
    return lines


def _aliasing(node: Any) -> Any:
    """How a call's result shares the memory of its first argument, or None if it does not."""
    schema = getattr(node.target, "_schema", None)
    return schema.arguments[0].alias_info if schema and schema.arguments else None


def _steps(program: Any) -> list[Any]:
    """The calls that compute a tensor. A trace leaves out views and copies that it can see to be idle."""
    return [
        node
        for node in program.graph.nodes
        if isinstance(node.meta.get("val"), torch.Tensor)
        and node.op == "call_function"
        and (not _aliasing(node) or _aliasing(node).is_write)
    ]


def same_path(fixed: Any, varying: Any, sizes: dict[Any, int], squeezed: bool = False) -> bool:
    """Whether a trace with varying sizes does, at `sizes`, what one with fixed sizes does.

    With `squeezed`, axes of size 1 may be missing, except in a call that names an axis.
    """

    def shape(node: Any, exactly: bool) -> list[int]:
        found = [
            size if isinstance(size, int) else int(size.node.expr.xreplace(sizes))
            for size in node.meta["val"].shape
        ]
        return [size for size in found if exactly or size != 1]

    def alike(a: Any, b: Any, exactly: bool) -> bool:
        if isinstance(a, torch.fx.Node) and isinstance(b, torch.fx.Node):
            return not isinstance(a.meta.get("val"), torch.Tensor) or shape(a, exactly) == shape(b, exactly)
        return not isinstance(b, int | float | str) or repr(a) == repr(b)

    def same_call(a: Any, b: Any) -> bool:
        exactly = not squeezed or arguments(a).get("dim") not in (None, -1, [-1])
        left, right = (pytree.tree_leaves(arguments(node)) for node in (a, b))
        fits = a.target == b.target and len(left) == len(right)
        return fits and all(alike(*pair, exactly) for pair in zip(left, right, strict=True))

    calls = [[*_steps(program), program.graph.output_node()] for program in (fixed, varying)]
    return len(calls[0]) == len(calls[1]) and all(map(same_call, *calls))
