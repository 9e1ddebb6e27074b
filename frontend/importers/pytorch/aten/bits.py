"""PyTorch's bitwise operators and shifts, and how its integers of fewer than 64 bits meet wider ones."""

from typing import Any

import torch

from ....graph import Graph
from ....tensor import Tensor
from ...common import integers
from ...common.widths import NARROW, wrapped
from .call import Call, Converter, arguments, dtype_name, each

# These work element by element too, though PyTorch does not say so.
_UNTAGGED = ("div.", "floor_divide.", "__lshift__.", "__rshift__.")
# They do in PyTorch 2.14, and not in 2.16.
_BOUNDS_WRAP = bool(torch.zeros((), dtype=torch.uint8, device="cpu").clamp(min=-1))


def in_common_dtype(g: Graph, node: Any, args: dict[str, Any]) -> dict[str, Any]:
    """A number, or a tensor with no axes, wraps to the dtype of the other operand."""
    if node.target is torch.ops.aten.clamp.default and _BOUNDS_WRAP:
        dtype = dtype_name(node.meta["val"].dtype)
        return args | {name: wrapped(g, args[name], dtype) for name in ("min", "max")}
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target.__name__.startswith(
        _UNTAGGED
    )
    if not {"self", "other"} <= args.keys() or not is_pointwise:
        return args
    given = arguments(node)
    examples = {
        name: torch.fx.node.map_arg(given[name], lambda x: x.meta["val"]) for name in ("self", "other")
    }
    dtypes = {name: getattr(x, "dtype", None) for name, x in examples.items()}
    is_plain = all(isinstance(x, torch.Tensor | int) for x in examples.values())
    if (
        not is_plain
        or node.meta["val"].is_floating_point()
        or not any(dtype_name(x) in NARROW for x in dtypes.values())
    ):
        return args
    common = torch.result_type(*examples.values())
    return args | {
        name: wrapped(g, args[name], dtype_name(common)) for name in dtypes if dtypes[name] != common
    }


def _bitwise(name: str) -> Converter:
    def convert(c: Call) -> Tensor:
        return integers.bitwise(c.g, name, c.tensor("self", c.dtype), c.tensor("other", c.dtype))

    return convert


BITS: dict[str, Converter] = {
    **{
        f"bitwise_{name}.{overload}": _bitwise(name)
        for name in ("and", "or", "xor")
        for overload in ("Tensor", "Scalar", "Scalar_Tensor")
    },
    **each("bitwise_left_shift", _bitwise("left"), "Tensor", "Tensor_Scalar", "Scalar_Tensor"),
    **each("bitwise_right_shift", _bitwise("right"), "Tensor", "Tensor_Scalar", "Scalar_Tensor"),
    **each("__lshift__", _bitwise("left"), "Tensor", "Scalar"),
    **each("__rshift__", _bitwise("right"), "Tensor", "Scalar"),
    "bitwise_not.default": lambda c: integers.inverted(c.g, c.x),
}
