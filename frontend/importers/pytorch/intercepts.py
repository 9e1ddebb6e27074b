"""Steps in while `forward` is traced, wherever PyTorch's own trace would fail or lose a meaning."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

from ..common.refusals import UnsupportedError
from .branches import Branches
from .freezing import Freezing
from .hooks import hooks_refused
from .item_checks import Scalars, kept_from_size_solver
from .marks import ops
from .own_gradients import Hooks, applied, gradients_of, name_of, needs_gradient, takes_context
from .scans import scan_replacement
from .size_questions import Questions
from .stand_ins import stand_in_for
from .state_places import places

_COND, _INFERENCE_MODE = torch.cond, torch._C._InferenceMode
_FORK_RNG = torch.random.fork_rng.__wrapped__.__code__
_SEEDS = "it sets the random generator, which a compiled draw does not follow: draw outside, and pass that in"
_COMPARISONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.equal, torch.Tensor.equal), torch.eq),
    **dict.fromkeys((torch.allclose, torch.Tensor.allclose), torch.isclose),
}
_UNIQUES = (torch.unique, torch.unique_consecutive, torch.Tensor.unique, torch.Tensor.unique_consecutive)


def _set_grad_unseen(enabled: bool) -> None:
    with torch._C.DisableTorchFunction():
        torch.set_grad_enabled(enabled)


class Intercepts(torch.overrides.TorchFunctionMode):
    """`functions` are the kinds of `autograd.Function` whose backward it has traced.

    `weights` has the trace's tensor for each of the module's own, by the id of that.
    """

    def __init__(self, inputs: Sequence[Any], weights: Mapping[int, Any]) -> None:
        super().__init__()
        self._weights = weights
        self.tokens: list[Any] = []
        self.hooks, self.branches = Hooks(self.tokens), Branches(self.tokens)
        self._thread, self._in_pytorch = threading.get_ident(), False
        self._grad_enabled, self._inferring = torch.is_grad_enabled(), False
        self.functions: set[Any] = set()
        self._freezing = Freezing()
        self.scalars, self.questions = Scalars(inputs), Questions(self._in_module)

    def _in_module(self) -> bool:
        return threading.get_ident() == self._thread and not self._in_pytorch

    def _with_traced_weights(self, given: Any) -> Any:
        """PyTorch takes a weight that is reached through a list or a global for a constant."""
        if not any(id(x) in self._weights for x in pytree.tree_leaves(given)):
            return given
        return pytree.tree_map(lambda x: self._weights.get(id(x), x), given)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self._with_traced_weights((args, kwargs))
        if self._freezing.is_switch(func, args):
            return self._freezing.switch(*args, **(kwargs or {}))
        args, kwargs = self._freezing.applied_to((args, kwargs or {}))
        if kwargs.get("generator") is not None:
            raise UnsupportedError("it draws from a generator of its own: drop generator=, or draw outside")
        self.questions.note_call(func)
        if func is torch._C._set_grad_enabled:
            self._grad_enabled = args[0] and not self._inferring
            args = (self._grad_enabled,)
        if func is torch.autograd.grad:
            with self:
                self.hooks.trace()
            return gradients_of(*args, **kwargs)
        if func in (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook):
            return self._register(func, *args, **kwargs)
        if func in (torch.Tensor.backward, torch.autograd.backward):
            raise UnsupportedError("it calls backward() itself: use torch.autograd.grad")
        if stand_in := stand_in_for(func):
            with self:
                return stand_in(*args, **kwargs)
        if func is torch._assert_async or (func is torch._assert and isinstance(args[0], torch.Tensor)):
            return self.branches.check(args[0], "".join(args[1:]), sys._getframe(1))
        if func in _COMPARISONS and self._is_unknown(args[0]) and args[0].shape == args[1].shape:
            alike = _COMPARISONS[func](*args, **kwargs).all()
            if (truth := self.branches.truth(alike, sys._getframe(1), True)) is not None:
                return truth
        if getattr(func, "__self__", None) is vars(torch._C.TensorBase)["data"]:
            return args[0].detach().copy_(args[1]) if args[1:] else args[0].detach()
        outer, self._in_pytorch = self._in_pytorch, True
        try:
            result = func(*args, **kwargs)
        finally:
            self._in_pytorch = outer
        if func in _UNIQUES and isinstance(result, tuple):
            # PyTorch 2.11 traces the inverse and the counts in the dtype of the values.
            result = (result[0], *(x.long() for x in result[1:]))
        self.branches.note(func, args, kwargs, result)
        return result

    @contextlib.contextmanager
    def _as_grad_mode(self, inferring: bool) -> Iterator[None]:
        """A trace has no record of inference mode, and would pass gradients through it."""
        outer, self._inferring = self._inferring, inferring
        switches = torch.is_grad_enabled() == inferring
        with torch.set_grad_enabled(not inferring) if switches else contextlib.nullcontext():
            try:
                yield
            finally:
                self._inferring = outer

    def _register(self, func: Any, x: Any, hook: Callable[[Any], Any]) -> Any:
        place = f"{name_of(hook)} on a tensor in forward"
        if func is not torch.Tensor.register_hook:
            raise UnsupportedError(hooks_refused([place], "that run after accumulation"))
        if isinstance(x, torch.nn.Parameter):
            raise UnsupportedError(hooks_refused([place], "that every call adds to a weight"))
        return self.hooks.register(x, hook, place)

    def _traced_forward(self, function: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def call(*given: Any, **keywords: Any) -> Any:
            args = given[takes_context(function) :]
            # `apply` switches gradients off without telling any mode.
            is_applied = self._grad_enabled and not torch.is_grad_enabled() and not self._in_pytorch
            if keywords or not (is_applied and any(map(needs_gradient, args))):
                return forward(*given, **keywords)
            self.functions.add(function)
            _set_grad_unseen(True)
            try:
                return applied(function, forward, args, self.tokens)
            finally:
                _set_grad_unseen(False)

        return call

    def finish(self, outputs: list[Any]) -> list[Any]:
        """The outputs that the trace must return."""
        outputs = self._with_traced_weights(outputs)
        self._freezing.check_end(outputs)
        self.hooks.trace()
        return ops.finish(outputs, self.tokens) if self.tokens and outputs else outputs

    def _is_unknown(self, x: Any) -> bool:
        return threading.get_ident() == self._thread and isinstance(x, FakeTensor) and x.constant is None

    def replacements(self) -> Iterator[tuple[Any, str, Any]]:
        """What no mode is told of, or is not told of inside PyTorch's own Python functions."""
        to_bool, to_item, check_with = torch.Tensor.__bool__, torch.Tensor.item, torch._check_with

        def attribute(function: Any, name: str) -> Any:
            """`apply` may be native, and kept under another name. It always looks `forward` up."""
            found = type.__getattribute__(function, name)
            is_ours = name == "forward" and threading.get_ident() == self._thread
            return self._traced_forward(function, found) if is_ours else found

        def truth(x: Any) -> bool:
            asks = self._is_unknown(x) and x.numel() == 1
            found = self.branches.truth(x, sys._getframe(1)) if asks else None
            return to_bool(x) if found is None else found

        def item(x: Any) -> Any:
            asks = self._is_unknown(x) and x.dtype is torch.bool and x.numel() == 1
            found = self.branches.truth(x, sys._getframe(1), True) if asks else None
            if found is None:
                found = to_item(x)
                if self._in_module():
                    self.scalars.note_item(x, found)
            return found

        def check(error_type: Any, cond: Any, message: Any) -> None:
            if self._in_module() and (holds := self.scalars.as_tensor(cond)) is not None:
                self.branches.check(holds, str(message() if callable(message) else ""), sys._getframe(1))
                with kept_from_size_solver(cond):
                    check_with(error_type, cond, message)
            else:
                check_with(error_type, cond, message)

        def inference_mode(enabled: bool) -> Any:
            return (self._as_grad_mode if self._in_module() else _INFERENCE_MODE)(enabled)

        def seeding(function: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                # PyTorch puts the state back by itself, as after `fork_rng`.
                if self._in_module() and sys._getframe(1).f_code is not _FORK_RNG:
                    raise UnsupportedError(_SEEDS)
                return function(*args, **kwargs)

            return call

        yield from self.questions.replacements()
        yield scan_replacement(self.tokens)
        # `torch.manual_seed` starts with the second, under whatever name it is called.
        for owner, name in (
            (torch, "set_rng_state"),
            (torch.cuda, "manual_seed_all"),
            (torch.cuda, "manual_seed"),
        ):
            yield owner, name, seeding(getattr(owner, name))
        yield type(torch.autograd.Function), "__getattribute__", attribute
        yield torch, "_check_with", check
        yield torch._C, "_InferenceMode", inference_mode
        yield from ((FakeTensor, "__bool__", truth), (FakeTensor, "item", item))

    def cond(self, *args: Any, **kwargs: Any) -> Any:
        return (self.branches.cond if threading.get_ident() == self._thread else _COND)(*args, **kwargs)


def _names_of_cond(module: Any) -> list[Callable[[Any], None]]:
    """A writer for each, as after `from torch import cond`. No mode is told of a call."""
    homes = (vars(each) for each in list(sys.modules.values()) if type(each) is ModuleType)
    writers = [functools.partial(home.__setitem__, "cond") for home in homes if home.get("cond") is _COND]
    return writers + [write for value, write, _ in places(module).values() if value is _COND and write]


@contextlib.contextmanager
def intercepting(
    module: Any, inputs: Sequence[Any], hooks: Mapping[str, list[Any]], trained: Mapping[str, Any]
) -> Iterator[Intercepts]:
    """`hooks` are by the name of their weight. `trained` has the weights as they are outside a trace."""
    traced = module.named_parameters(remove_duplicate=False)
    mode = Intercepts(inputs, {id(trained[name]): x for name, x in traced if name in trained})
    with contextlib.ExitStack() as stack:
        for each in mode.replacements():
            stack.enter_context(mock.patch.object(*each))
        stack.enter_context(mock.patch.object(torch, "cond", mode.cond))
        for write in _names_of_cond(module):
            stack.callback(write, _COND)
            write(mode.cond)
        stack.enter_context(mode)
        for name, own in hooks.items():
            for hook in own:
                mode.hooks.register(module.get_parameter(name), hook, f"a hook on {name!r}")
        yield mode
