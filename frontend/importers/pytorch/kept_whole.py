"""Edits of a trace that keep what PyTorch's decomposition would lose."""

from typing import Any

import torch

from .aten.call import arguments
from .gradient_marks import mark_gradients

aten = torch.ops.aten

# Whether each drops whole channels.
DROPOUTS = {
    aten.dropout.default: False,
    aten.dropout_.default: False,
    aten.feature_dropout.default: True,
    aten.feature_dropout_.default: True,
}


# Operators that PyTorch does not know survive its decomposition.
_library = torch.library.Library("gradkiln", "FRAGMENT")
_drop = _library.define("drop(Tensor x, float p, bool train, bool channels) -> Tensor")
_library.impl(_drop, lambda x, *_: x.clone(), "CompositeExplicitAutograd")

# PyTorch decomposes these whatever it is told, so they go under other names.
_KEPT_WHOLE = {}
for _op in (aten.multi_margin_loss.default, aten.multilabel_margin_loss.default):
    _name = _library.define(str(_op._schema).replace("aten::", "whole_"))
    _library.impl(_name, _op, "CompositeExplicitAutograd")
    _KEPT_WHOLE[_op] = getattr(torch.ops.gradkiln, _name).default


def _renamed(program: Any) -> dict[str, str]:
    """Decomposition pastes names into code, so the weights get plain ones. Returns the old by the new."""
    names: dict[str, str] = {}
    for spec in program.graph_signature.input_specs:
        for store in (store for store in (program.state_dict, program.constants) if spec.target in store):
            new = f"weight_{len(names)}"
            names[new], store[new] = spec.target.removeprefix("module."), store.pop(spec.target)
            spec.target = new
            break
    return names


def keep_whole(program: Any) -> None:
    """Renames the calls that decomposition must leave alone, such as dropout."""
    for module in program.graph_module.modules():
        for node in list(module.graph.nodes):
            if node.target in DROPOUTS:
                node.args, node.kwargs = (*arguments(node).values(), DROPOUTS[node.target]), {}
                node.target = torch.ops.gradkiln.drop.default
            elif node.target in _KEPT_WHOLE:
                node.target = _KEPT_WHOLE[node.target]
        module.recompile()


def prepare(program: Any) -> dict[str, str]:
    """Marks dropout and the results of `detach` and `no_grad`. Returns the module's name for each weight."""
    mark_gradients(program)
    keep_whole(program)
    return _renamed(program)
