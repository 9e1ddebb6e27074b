"""Whatever changes a module's backward pass from outside its operators. A trace keeps none of it."""

from collections.abc import Iterator
from typing import Any

import torch

from .state import tensors_held

_REGISTRATIONS = (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook)


class HookWatch(torch.overrides.TorchFunctionMode):
    """Notes the hooks that a forward pass puts on tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _REGISTRATIONS:
            hook = args[1] if len(args) > 1 else kwargs["hook"]
            self.found.append(f"{getattr(hook, '__qualname__', type(hook).__name__)} on a tensor in forward")
        return func(*args, **(kwargs or {}))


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


def standing_hooks(module: Any) -> Iterator[str]:
    """Where there are gradient hooks before the forward pass starts."""
    shared = torch.nn.modules.module
    if shared._global_backward_hooks or shared._global_backward_pre_hooks:
        yield "a global backward hook"
    for path, each in module.named_modules():
        if each._backward_hooks or each._backward_pre_hooks:
            yield f"a backward hook on {repr(path) if path else 'the module'}"
    for name, x in (dict(module.named_parameters()) | tensors_held(module)).items():
        if x.requires_grad and not x.is_inference() and not torch.nn.parameter.is_lazy(x):
            step = torch.autograd.graph.get_gradient_edge(x).node
            if x._backward_hooks or x._post_accumulate_grad_hooks or is_hooked(step):
                yield f"a hook on {name!r}"


def hooks_refused(places: list[str]) -> str:
    places = list(dict.fromkeys(places))
    more = f" and {len(places) - 3} more" if len(places) > 3 else ""
    return f"gradient hooks are not supported, and it has {', '.join(places[:3])}{more}"
