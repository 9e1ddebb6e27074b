"""A module as a function from tensors to tensors, which notes what else a call does."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ....ir.support.errors import InputError
from .hooks import backward_steps, is_hooked, weight_hooks
from .intercepts import intercepting
from .python_state import noting_changes
from .tensor_state import (
    assignments_as_writes,
    held_in_eval,
    tensors_held,
    versions,
)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """Of a dict, a named tuple or a dataclass."""
    if isinstance(value, Mapping):
        return value
    if hasattr(value, "_asdict"):
        return value._asdict()
    return vars(value) if dataclasses.is_dataclass(value) else None


def _tensors_in(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """With their names. Whatever else a module returns, such as None or a cache, is left out."""
    if isinstance(value, torch.Tensor):
        yield ".".join(path), value
    elif (fields := _fields(value)) is not None:
        for key, each in fields.items():
            yield from _tensors_in(each, (*path, str(key)))
    elif isinstance(value, list | tuple):
        for position, each in enumerate(value):
            yield from _tensors_in(each, (*path, str(position)))


class FlatModule(torch.nn.Module):
    def __init__(self, module: Any, example_inputs: Any) -> None:
        super().__init__()
        args = example_inputs if isinstance(example_inputs, list | tuple) else (example_inputs,)
        args, kwargs = ((), dict(example_inputs)) if isinstance(example_inputs, Mapping) else (args, {})
        try:
            bound = inspect.signature(module.forward).bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"example_inputs do not fit {type(module).__name__}.forward: {error}") from None
        paths, structure = pytree.tree_flatten_with_path(dict(bound.arguments))
        keywords = [p.name for p in bound.signature.parameters.values() if p.kind is p.VAR_KEYWORD]
        leaves = {}
        for path, leaf in paths:
            steps = [str(*dataclasses.astuple(step)) for step in path]
            leaves[".".join(steps[steps[0] in keywords :])] = leaf
        examples = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}
        if not examples:
            raise InputError("example_inputs must hold at least one torch.Tensor")
        found: dict[str, Any] = {}
        hooks = weight_hooks(module)
        trained = {name: x for name, x in module.named_parameters() if x.requires_grad}

        def call(module: Any, tensors: tuple[Any, ...]) -> list[Any]:
            given = leaves | dict(zip(examples, tensors, strict=True))
            filled = inspect.BoundArguments(bound.signature, pytree.tree_unflatten(given.values(), structure))
            before, found["changed"], counts = tensors_held(module), [], versions(module)
            with (
                found["autocast"](),
                noting_changes(module, found["changed"]),
                intercepting(module, tensors, hooks, trained) as mode,
            ):
                returned = module(*filled.args, **filled.kwargs)
                outputs = dict(_tensors_in(returned))
                results = mode.finish(list(outputs.values()))
            results, after = assignments_as_writes(module, before, results), tensors_held(module)
            found["written"] = [
                name for name, count in versions(module).items() if counts.get(name, count) != count
            ]
            found["by_name"] = _fields(returned) is not None
            found["replaced"] = [name for name, x in before.items() if after.get(name) is not x]
            steps = backward_steps(list(outputs.values()))
            own = {x._forward_cls for x in steps if hasattr(x, "_forward_cls")}
            found["own_gradients"] = {each.__name__ for each in own - mode.functions}
            found["hooks"] = sorted(f"a hook on {x.name()}" for x in steps if is_hooked(x))
            found["outputs"], found["questions"] = list(outputs), mode.questions
            return results

        # Kept in closures, since `torch.export` inspects and restores a module's attributes.
        self.module, self.call, self.examples, self.found = module, call, lambda: examples, lambda: found
        frozen = held_in_eval(module)
        self.frozen = lambda: frozen

    def forward(self, *tensors: Any) -> list[Any]:
        return self.call(self.module, tensors)
