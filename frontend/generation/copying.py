"""Copying a model's nodes into another graph, at other sizes."""

from collections.abc import Mapping

from ...ir.types import TensorType
from ..graph import Graph
from ..sizes import Dims, substitute
from ..tensor import Tensor
from .model import SAME


def made_like(g: Graph, node: Tensor) -> None:
    """Errors about the nodes that follow name this one's operator and line."""
    g._operator, g._origin, g._scope = node._operator or node._op, node._origin, node._scope


def copy_of(
    g: Graph, source: Graph, node: Tensor, args: list[Tensor], shape: Dims, sizes: Mapping[str, int]
) -> Tensor:
    if node._op in SAME:
        return args[0]
    attrs = {key: substitute(value, sizes) for key, value in node._attrs.items()}
    attrs |= {"shape": shape} if "shape" in attrs else {}
    with g._precise_if(node in source._precise):
        copy = g._node(node._op, tuple(args), TensorType(shape, node.dtype), **attrs)
    if node._op == "input":
        g._inputs[attrs["name"]] = copy
    if node in source._must_fit:
        g._must_fit[copy] = source._must_fit[node]
    return copy
