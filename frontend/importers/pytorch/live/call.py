"""A call of a function on a live model, as a module that can be traced.

Whatever tensors the function reaches, through the model or otherwise, become the trace's weights or inputs.
"""

import contextlib
import enum
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

from .....ir.support.errors import InputError
from ...torch_names import COUNT_OF_BATCHES
from ..intercepts import Intercepts
from .nests import Form, flatten, rebuilt
from .surroundings import Spot, Surroundings
from .varying_numbers import Formulas, Varying, call_as_with_numbers

NUMBERS = "numbers"
_PLAIN = (type(None), bool, int, float, str, bytes, np.generic, enum.Enum, torch.dtype, torch.device, range)


def is_plain(value: Any) -> bool:
    """Whether an equal value of its type is as good."""
    return all(map(is_plain, value)) if type(value) in (tuple, torch.Size) else isinstance(value, _PLAIN)


def is_compiled_in(x: Any) -> bool:
    """A Graph has no float64 but in constants."""
    return x.dtype is torch.float64 or not x.numel()


def _is_meta(x: Any) -> bool:
    """PyTorch makes such a tensor on the way to a fake one, as for `torch.from_numpy`."""
    with torch._C.DisableTorchFunction():
        return bool(x.is_meta)


class Request(NamedTuple):
    """function   called with the model and the arguments
    form       of the positional and the keyword arguments, as a pair
    names      of the `leaves`
    varying    the positions of leaves, and the spots, whose values must not be compiled in
    optimized  the ids of the tensors that may train, or None for an evaluation
    """

    model: Any
    function: Callable[..., Any]
    form: Form
    leaves: Sequence[Any]
    names: Sequence[str]
    varying: Sequence[int | Spot]
    optimized: Collection[int] | None


class Reached:
    """What earlier attempts at a trace found outside the model. A new find means another attempt.

    Once it `is_whole`, any further tensor is one that the loss has just made, as with `torch.from_numpy`.
    """

    def __init__(self) -> None:
        self.modules: dict[int, Any] = {}
        self.tensors: dict[int, Any] = {}
        self.is_whole = False

    def __len__(self) -> int:
        return len(self.modules) + len(self.tensors)


class FoundMoreError(Exception):
    pass


class _Substitutes(torch.overrides.TorchFunctionMode):
    def __init__(self, substitute: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._substitute = substitute

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs or {}))
        given = [self._substitute(x, func, leaves) for x in leaves]
        if any(x is not y for x, y in zip(leaves, given, strict=True)):
            args, kwargs = pytree.tree_unflatten(given, structure)
        if any(type(x) is Varying for x in leaves):
            return call_as_with_numbers(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


class LiveCall:
    """One attempt at a trace. `module` takes `examples` by name, and returns the result's tensors.

    captured  the tensors from outside that are inputs, by name
    aliases   the user's tensor for each parameter that stands for one, by the parameter's id
    counts    batch norms' counts of batches, each with what a call adds to it
    results   the leaves of the result, with the dtype in place of each tensor. Numbers may vary
    refusal   the words of an InputError, which are to reach the user as they are
    """

    def __init__(self, request: Request, reached: Reached, numbers: Any) -> None:
        self.request, self._reached = request, reached
        self.formulas, self.counts = Formulas(), list[Any]()
        self.compiled_in: dict[int, Any] = {}
        self.result_form: Form = None
        self.results: list[Any] = []
        self.refusal: str | None = None
        self._own_modules = {id(vars(each)) for each in request.model.modules()}
        self._is_tracing = False
        self.surroundings = Surroundings(self._note_module)
        self.surroundings.see(request.model, "model")
        self.surroundings.see(request.function, "loss")
        for name, leaf in zip(request.names, request.leaves, strict=True):
            if not is_input(leaf):
                self.surroundings.see(leaf, name)
        held = (x for each in (request.model, *reached.modules.values()) for x in each.parameters())
        for x in (*held, *reached.tensors.values()):
            for hook in (x._backward_hooks or {}).values():
                self.surroundings.see(hook, "a gradient hook")
        self.module = self._module()
        self._homes = {
            id(x): (store, name, x)
            for each in self.module.modules()
            for store in (each._parameters, each._buffers)
            for name, x in store.items()
            if x is not None
        }
        self.aliases: dict[int, Any] = {}
        self.captured: dict[str, Any] = {}
        for n, x in enumerate(x for x in reached.tensors.values() if id(x) not in self._homes):
            self._capture(f"captured_{n}", x)
        given = zip(request.names, request.leaves, strict=True)
        self.examples = {name: x for name, x in given if is_input(x)} | self.captured | {NUMBERS: numbers}
        self._known, self._is_tracing = len(reached), True

    def _module(self) -> Any:
        def forward(_: Any, /, **tensors: Any) -> list[Any]:
            try:
                return self._call(tensors)
            except InputError as error:
                self.refusal = str(error)
                raise

        # Refusals are in the name of the class, and the checks for Python's state start at the attributes.
        kind = type(type(self.request.model).__name__, (torch.nn.Module,), {"forward": forward})
        module = kind()
        module.model, module.reaches = self.request.model, lambda: None
        module.reaches.loss = self.request.function
        module.reaches.arguments = [x for x in self.request.leaves if not isinstance(x, torch.Tensor)]
        for n, each in enumerate(self._reached.modules.values()):
            module.add_module(f"other_{n}", each)
        return module

    def _capture(self, name: str, x: Any) -> None:
        if isinstance(x, torch.nn.Parameter) or id(x) in (self.request.optimized or ()):
            alias = torch.nn.Parameter(x.detach(), x.requires_grad)
            for hook in (x._backward_hooks or {}).values():
                alias.register_hook(hook)
            for hook in (x._post_accumulate_grad_hooks or {}).values():
                alias.register_post_accumulate_grad_hook(hook)
            self.module.register_parameter(name, alias)
            self.aliases[id(alias)], self._homes[id(x)] = x, (self.module._parameters, name, alias)
        else:
            self.captured[name] = x

    def _note_module(self, module: Any) -> None:
        held = (*module.parameters(), *module.buffers())
        if id(vars(module)) in self._own_modules or any(isinstance(x, FakeTensor) for x in held):
            return
        if self._is_tracing and not held:
            return  # The loss may have made it.
        self._own_modules |= {id(vars(each)) for each in module.modules()}
        if id(module) not in self._reached.modules:
            self._reached.modules[id(module)] = module
            if self._is_tracing:
                self._reached.is_whole = False
                raise FoundMoreError

    @property
    def found_more(self) -> bool:
        return len(self._reached) > self._known

    def _call(self, tensors: Mapping[str, Any]) -> list[Any]:
        request, stand_ins = self.request, {id(x): tensors[name] for name, x in self.captured.items()}
        stand_ins |= {key: store[name] for key, (store, name, _) in self._homes.items()}
        counters = {key: x for key, (_, name, x) in self._homes.items() if name == COUNT_OF_BATCHES}
        versions = {id(x): x._version for x in (*tensors.values(), *map(stand_ins.__getitem__, counters))}

        def substitute(x: Any, func: Any, operands: Sequence[Any]) -> Any:
            if type(x) is Varying:
                return self.formulas.operand(x, func, operands, tensors[NUMBERS])
            if not isinstance(x, torch.Tensor) or isinstance(x, FakeTensor):
                return x
            if id(x) not in stand_ins:
                if _is_meta(x):
                    return x
                stand_ins[id(x)] = self._newly_found(x)
            return stand_ins[id(x)]

        leaves = [tensors.get(name, x) for name, x in zip(request.names, request.leaves, strict=True)]
        with self._varying(leaves), _Substitutes(substitute), self.surroundings.noting_reads():
            args, kwargs = rebuilt(request.form, iter(leaves))
            returned = request.function(request.model, *args, **kwargs)
            self._trace_hooks()
        outputs = self._outputs(returned, lambda x: substitute(x, None, ()))
        if self.found_more:
            self._reached.is_whole = True
            raise FoundMoreError
        for name in (name for name, x in tensors.items() if x._version != versions[id(x)]):
            what = "a tensor that is no buffer" if name in self.captured else f"its argument {name!r}"
            raise InputError(f"the loss changes {what} in place: change a clone, or register it as a buffer")
        added = {key: stand_ins[key]._version - versions[id(stand_ins[key])] for key in counters}
        self.counts = [(counters[key], times) for key, times in added.items() if times]
        return outputs

    def _trace_hooks(self) -> None:
        """Here, so that what they read counts as what the loss does."""
        for mode in torch.overrides._get_current_function_mode_stack():
            if isinstance(mode, Intercepts):
                mode.hooks.trace()

    def _newly_found(self, x: Any) -> Any:
        """What stands for it until this attempt is over."""
        with torch._C.DisableTorchFunction():
            if is_compiled_in(x):
                return self.compiled_in.setdefault(id(x), x)
            if self._reached.is_whole:
                return x
            self._reached.tensors[id(x)] = x
            shape, dtype, device = x.shape, x.dtype, x.device
        return torch.zeros(shape, dtype=dtype, device=device)

    @contextlib.contextmanager
    def _varying(self, leaves: list[Any]) -> Iterator[None]:
        swapped = []
        for n, source in enumerate(self.request.varying):
            if isinstance(source, int):
                leaves[source] = Varying(self.formulas, n, leaves[source])
            else:
                swapped.append((source, source.read(), Varying(self.formulas, n, source.read())))
        try:
            for spot, _, stand_in in swapped:
                assert spot.write
                spot.write(stand_in)
            yield
            for spot in (spot for spot, _, stand_in in swapped if spot.read() is not stand_in):
                raise InputError(f"the loss itself changes {spot.label}")
        finally:
            for spot, value, _ in swapped:
                assert spot.write
                spot.write(value)

    def _outputs(self, returned: Any, traced: Callable[[Any], Any]) -> list[Any]:
        loss = returned[0] if isinstance(returned, tuple) and returned else returned
        if not isinstance(loss, torch.Tensor):
            raise InputError(
                f"the loss must be a tensor, or a tuple that starts with one, not {type(loss).__name__}"
            )
        is_number = loss.is_floating_point() and all(isinstance(n, int) and n == 1 for n in loss.shape)
        if self.request.optimized is not None and not is_number:
            raise InputError(
                f"the loss must be one floating-point number, but is {loss.dtype}{list(loss.shape)}: "
                "reduce it, or give gk.compile a loss= function"
            )
        leaves: list[Any] = []
        self.result_form = flatten(returned, leaves)
        for x in leaves:
            if not (type(x) is Varying or isinstance(x, torch.Tensor) or is_plain(x)):
                raise InputError(
                    f"a compiled step can return tensors and constants, but not a {type(x).__name__}"
                )
        self.results = [Returned(x.dtype) if isinstance(x, torch.Tensor) else x for x in leaves]
        return [traced(x) for x in leaves if isinstance(x, torch.Tensor)]


class Returned(NamedTuple):
    dtype: Any


def is_input(x: Any) -> bool:
    """Of an argument. A parameter is itself, as it would be in a closure."""
    return type(x) is torch.Tensor or (isinstance(x, torch.Tensor) and not isinstance(x, torch.nn.Parameter))
