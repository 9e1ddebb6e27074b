"""Tracing what acts in PyTorch's backward pass: `autograd.Function`, hooks and `autograd.grad`."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch.utils.hooks import RemovableHandle

from ..common.refusals import UnsupportedError, first_line, refuse_unless
from .hooks import hooks_refused
from .marks import ops


def _is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def needs_gradient(x: Any) -> bool:
    return _is_float(x) and x.requires_grad


def _several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _copy(x: Any) -> Any:
    """For a backward function, whose writes in place must not reach the forward pass."""
    return None if x is None else x.clone()


def name_of(hook: Any) -> str:
    return getattr(hook, "__qualname__", type(hook).__name__)


class _Context(torch.autograd.function.FunctionCtx):
    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(map(needs_gradient, args))
        self.to_save: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Any, ...] = ()
        self.saved_tensors: tuple[Any, ...] = ()

    @property
    def saved_variables(self) -> Any:
        return self.saved_tensors


def _fitted(gradient: Any, x: Any, owner: str) -> Any:
    """As PyTorch takes a gradient: in any float dtype, and in any shape that the input broadcasts to."""
    sizes = zip(reversed(x.shape), reversed(getattr(gradient, "shape", ())), strict=False)
    fits = isinstance(gradient, torch.Tensor) and gradient.ndim >= x.ndim
    refuse_unless(
        fits and all(own in (size, 1) for own, size in sizes),
        f"{owner} returns {list(getattr(gradient, 'shape', [gradient]))} for a tensor of {list(x.shape)}",
    )
    return (gradient if gradient.shape == x.shape else gradient.sum_to_size(x.shape)).to(x.dtype)


def _called(function: Callable[..., Any], owner: str, *args: Any) -> Any:
    try:
        return function(*args)
    except UnsupportedError:
        raise
    except Exception as error:
        raise UnsupportedError(f"{owner} cannot be traced: {first_line(error)}") from error


def takes_context(function: Any) -> bool:
    return function.setup_context is torch.autograd.Function.setup_context


def applied(function: Any, forward: Callable[..., Any], args: Sequence[Any], tokens: list[Any]) -> Any:
    """`function.apply(*args)`, where an argument requires a gradient."""
    if function is torch.utils.checkpoint.CheckpointFunction:
        return args[0](*args[2:])
    # A checkpoint of PyTorch 2.11 keeps its inputs with this one, whose result nothing reads.
    if function is getattr(torch.utils.checkpoint, "_NoopSaveInputs", None):
        return forward(*args)
    context, inputs = _Context(args), [place for place, x in enumerate(args) if needs_gradient(x)]
    joint = ops.joint([args[place] for place in inputs])
    with torch.no_grad():
        if takes_context(function):
            result = forward(context, *args)
        else:
            result = forward(*args)
            function.setup_context(context, tuple(args), result)
    values, fixed = list(result) if isinstance(result, tuple) else [result], context.non_differentiable
    places = [n for n, y in enumerate(values) if _is_float(y) and not any(y is x for x in fixed)]
    if not places:
        return result
    outputs = [ops.custom(y, joint, n) if n in places else y for n, y in enumerate(values)]
    # A saved output has a second derivative by this rule too, unless it is just an argument.
    own = {id(y): output for y, output in zip(values, outputs, strict=True)} | {id(x): x for x in args}
    context.saved_tensors = tuple(_copy(own.get(id(x), x)) for x in context.to_save)
    incoming = [
        ops.incoming(y) if n in places else torch.zeros_like(y) if isinstance(y, torch.Tensor) else None
        for n, y in enumerate(outputs)
    ]
    backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    owner = f"{function.__name__}.backward"
    gradients = _several(_called(backward, owner, context, *map(_copy, incoming)))
    refuse_unless(
        len(gradients) >= len(args) and all(x is None for x in gradients[len(args) :]),
        f"{owner} returns {len(gradients)} gradients for {len(args)} arguments",
    )
    given = {
        n: _fitted(gradients[place], args[place], owner)
        for n, place in enumerate(inputs)
        if gradients[place] is not None
    }
    tokens.append(ops.rule(incoming[places[0]], list(given.values()), list(given)))
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


class Hooks:
    """Each is traced as late as can be, since until then it may be removed, or what it reads may change."""

    def __init__(self, tokens: list[Any]) -> None:
        self._tokens = tokens
        self._registered: OrderedDict[int, tuple[Any, Any, str]] = OrderedDict()
        self._traced: dict[int, str] = {}

    def register(self, x: Any, hook: Callable[[Any], Any], place: str) -> RemovableHandle:
        handle = RemovableHandle(self._registered)
        self._registered[handle.id] = ops.incoming(ops.hooked(x)), hook, place
        return handle

    def trace(self) -> None:
        if removed := [place for key, place in self._traced.items() if key not in self._registered]:
            raise UnsupportedError(hooks_refused(removed, "that are removed after autograd.grad"))
        for key, (incoming, hook, place) in list(self._registered.items()):
            if key not in self._traced:
                self._traced[key], gradient = place, _copy(incoming)
                version, result = gradient._version, _called(hook, place, gradient)
                if result is None and gradient._version == version:
                    raise UnsupportedError(hooks_refused([place], "that only look at the gradient"))
                result = _fitted(gradient if result is None else result, incoming, place)
                self._tokens.append(ops.rule(incoming, [result], [0]))


def gradients_of(outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> tuple[Any, ...]:
    """`torch.autograd.grad`. An input that is not used has a gradient of zeros."""
    refuse_unless(not options.get("is_grads_batched"), "autograd.grad with is_grads_batched is not supported")
    outputs, inputs = _several(outputs), _several(inputs)
    refuse_unless(
        all(map(needs_gradient, outputs + inputs)), "autograd.grad needs tensors that require a gradient"
    )
    given = [None] * len(outputs) if grad_outputs is None else _several(grad_outputs)
    for y, x in zip(outputs, given, strict=True):
        fits = y.numel() == 1 if x is None else x.shape == y.shape
        refuse_unless(
            fits, f"autograd.grad needs grad_outputs for an output of {list(y.shape)}, in that shape"
        )
    given = [torch.ones_like(y) if x is None else x for y, x in zip(outputs, given, strict=True)]
    found = ops.grad([ops.watched(x) for x in inputs], outputs, given)
    return tuple(x if options.get("create_graph") else x.detach() for x in found)
