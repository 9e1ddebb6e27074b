"""What a trace has noted about a call: where it was made, and in what precision."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .....ir.support.source_tree import ROOT
from .....ir.types import Origin
from ....recorder import user_line

FULL_PRECISION = "gradkiln_full_precision"
_TORCH_FOLDER = os.path.join(os.path.dirname(torch.__file__), "")


def tensors_of(node: Any) -> list[Any]:
    return [x for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]


def inputs_of(program: Any) -> list[tuple[Any, Any]]:
    """Each spec of an exported program's signature, with its node."""
    nodes = program.graph.find_nodes(op="placeholder")
    return list(zip(program.graph_signature.input_specs, nodes, strict=True))


def outputs_of(program: Any) -> list[tuple[Any, Any]]:
    return list(zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True))


def writes(node: Any) -> bool:
    return hasattr(node.target, "_schema") and node.target._schema.is_mutable


def layers_of(node: Any) -> list[str]:
    """The paths of the submodules that a call lies in, outermost first."""
    paths = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
    return [path.removeprefix("module.") for path in paths if path.startswith("module.")]


def holders_of_layers(nodes: Iterable[Any]) -> set[str]:
    """The submodules around a list of blocks, such as a model's trunk. They are no layer themselves."""
    blocks = defaultdict[tuple[str, ...], set[str]](set)
    for paths in map(layers_of, nodes):
        item = next((n for n, path in enumerate(paths) if path.rpartition(".")[2].isdecimal()), len(paths))
        if paths[item + 1 :]:
            blocks[tuple(paths[:item])].add(paths[item])
    return {holder for holders, items in blocks.items() if len(items) > 1 for holder in holders}


def label_of(node: Any) -> str:
    return str(
        node.target if hasattr(node.target, "_schema") else getattr(node.target, "__name__", node.target)
    )


def line_of(node: Any) -> Origin | None:
    """The innermost line of the module's own code that led to a call."""
    return own_line(re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or ""))


def own_line(frames: Iterable[tuple[str, Any]]) -> Origin | None:
    """The last of these files and lines that is neither PyTorch's nor an importer's."""
    theirs = (_TORCH_FOLDER, str(ROOT / "frontend" / "importers"))
    own = [Origin(file, int(line)) for file, line in frames if not file.startswith(theirs)]
    return own[-1] if own else user_line()


def in_full_precision(node: Any) -> bool:
    return FULL_PRECISION in node.meta.get("custom", {})
