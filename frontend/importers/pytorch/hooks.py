"""Finding gradient hooks. Only those of `Tensor.register_hook` can be traced."""

from collections.abc import Iterator
from typing import Any

import torch

from .tensor_state import tensors_held


def backward_steps(outputs: list[Any]) -> set[Any]:
    pending, seen = [x.grad_fn for x in outputs], set()
    while pending:
        step = pending.pop()
        if step is not None and step not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    return seen


def is_hooked(step: Any) -> bool:
    """A step does not show its hooks, but the handle of a new one leads to them."""
    for register in (step.register_hook, step.register_prehook):
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def weight_hooks(module: Any) -> dict[str, list[Any]]:
    hooked = ((name, x) for name, x in module.named_parameters() if x.requires_grad and x._backward_hooks)
    return {name: list(x._backward_hooks.values()) for name, x in hooked}


def standing_hooks(module: Any) -> Iterator[str]:
    """Where there are any other gradient hooks before the forward pass starts."""
    shared = torch.nn.modules.module
    if shared._global_backward_hooks or shared._global_backward_pre_hooks:
        yield "a global backward hook"
    for path, each in module.named_modules():
        if each._backward_hooks or each._backward_pre_hooks:
            yield f"a backward hook on {repr(path) if path else 'the module'}"
    for name, x in (dict(module.named_parameters()) | tensors_held(module)).items():
        if x.requires_grad and not x.is_inference() and not torch.nn.parameter.is_lazy(x):
            step = torch.autograd.graph.get_gradient_edge(x).node
            on_other = x._backward_hooks and not isinstance(x, torch.nn.Parameter)
            if on_other or x._post_accumulate_grad_hooks or is_hooked(step):
                yield f"a hook on {name!r}"


def hooks_refused(places: list[str], kind: str = "other than those of Tensor.register_hook") -> str:
    places = list(dict.fromkeys(places))
    more = f" and {len(places) - 3} more" if len(places) > 3 else ""
    return f"gradient hooks {kind} are not supported, and it has {', '.join(places[:3])}{more}"
