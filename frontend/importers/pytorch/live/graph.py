"""The Graph of a call on a live model. It holds none of the model's values, which may change at any time."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from .....ir.support.errors import GraphError, InputError
from ....graph import Graph
from ....tensor import Tensor
from ... import turn_to_trace
from ...common.dtypes import held_as
from ...common.widths import declared_input, needs_64_bits
from ..aten.call import array_of, dtype_name
from ..aten.nodes import inputs_of
from ..aten.reader import is_statistic
from ..buffers import declared_state
from ..graph import Importer, is_count, is_moved_by_norm, kept_writes
from ..shared_memory import refuse_shared_state
from ..short_slices import read_for_any_length
from ..single_sizes import Axes
from ..trace import Trace, trace_one_mode
from ..weights import declared_weight
from .call import FoundMoreError, LiveCall, Reached, Request, is_compiled_in
from .nests import Form
from .surroundings import Surroundings
from .varying_numbers import MOST_NUMBERS, Formulas

_MOST_ATTEMPTS = 64


class LiveGraph(NamedTuple):
    """parameters   the tensor that each of the Graph's is
    inputs       the tensor for each input that is no argument
    compiled_in  the tensors that the Graph holds as constants
    reachable    every parameter that the function could have used, in those `modules` or not
    allows       whether the trace holds at some named sizes

    The others are a LiveCall's.
    """

    graph: Graph
    parameters: dict[str, Any]
    inputs: dict[str, Any]
    compiled_in: list[Any]
    modules: list[Any]
    reachable: list[Any]
    allows: Callable[[Mapping[str, int]], bool]
    surroundings: Surroundings
    formulas: Formulas
    counts: list[Any]
    result_form: Form
    results: list[Any]


class _LiveImporter(Importer):
    def __init__(self, trace: Trace, call: LiveCall) -> None:
        super().__init__(trace)
        self.call, self.compiled_in = call, list(call.compiled_in.values())
        self.parameters: dict[str, Any] = {}
        self.held_inputs = dict(call.captured)

    def _declare_inputs(self, int64_inputs: Any) -> None:
        for name, x in self.trace.examples.items():
            axes = self.trace.axes.get(name, {})
            self.example_sizes |= {size: x.shape[axis] for axis, size in axes.items()}
            with self.refusals.noting("input", repr(name)):
                self.inputs[name] = self._input(name, x, axes) if x.numel() else array_of(x)

    def _input(self, name: str, x: Any, axes: Mapping[int, str]) -> Tensor:
        """Integers come in as PyTorch has them. The host never sees them, so the device checks them."""
        g, is_long = self.g, x.dtype is torch.int64
        shape = [axes.get(axis, size) for axis, size in enumerate(x.shape)]
        given = declared_input(g, name, shape, dtype_name(x.dtype), is_long)
        if given.dtype != "int32":
            return given
        if not is_long or needs_64_bits(array_of(x)):
            return g._required(given, 1, "is checked on the device")
        low = g._emit("wrapped", given, dtype="int32")
        fits = g.min(g.reshape(g.equal(low, given), [-1]))
        return g._asserted(low, fits, f"{name!r} needs more than 32 bits, which it did not in the first call")

    def _declare_state(self) -> None:
        module, program = self.trace.module, self.trace.training
        held = dict(module.named_parameters(remove_duplicate=False))
        held |= dict(module.named_buffers(remove_duplicate=False))
        changed = {held.get(name) for name, node in kept_writes(program) if not is_statistic(node)}
        names: dict[Any, str] = {}
        for name, x in held.items():
            names.setdefault(x, name.removeprefix("model."))
        used, updated = {x: names[x] for x in changed if x is not None}, set(changed)
        for spec, node in inputs_of(program.exported):
            if node.users and (x := held.get(program.weights.get(spec.target, ""))) is not None:
                used[x] = names[x]
                if is_moved_by_norm(node) or self._trains(x):
                    updated.add(x)
        refuse_shared_state(used, updated, self.refusals)
        for x in (x for x in names if x in used):
            name = names[x] + "_" * (names[x] in self.trace.examples)
            with self.refusals.noting("weights", repr(name)):
                self.declared[x] = self._held(name, x, x in changed)
                if x in changed and name in self.parameters and not x.requires_grad:
                    self.written |= {alias: name for alias, each in held.items() if each is x}
        self.state = {name: self.declared.get(x) for name, x in held.items()}

    def _trains(self, x: Any) -> bool:
        return x.requires_grad and id(self.call.aliases.get(id(x), x)) in (self.call.request.optimized or ())

    def _held(self, name: str, x: Any, changed: bool) -> Any:
        own = self.call.aliases.get(id(x), x)
        if is_compiled_in(x) and not (self._trains(x) and x.numel()):
            self.compiled_in.append(own)
            return array_of(x).copy()
        if held_as(dtype_name(x.dtype)) != "float32" and (not changed or is_count(name)):
            self.held_inputs[name] = own
            return self._input(name, x, {})
        self.parameters[name] = own
        if x.is_floating_point():
            return declared_weight(self.g, name, x, self._trains(x), with_values=False)
        return declared_state(self.g, name, x)


def _attempt(call: LiveCall, axes: Axes) -> LiveGraph:
    importers = []

    def read(trace: Trace) -> Graph:
        importer = _LiveImporter(trace, call)
        graph = importer.graph(())
        importers.append(importer)
        return graph

    evaluating = call.request.optimized is None
    graph = read_for_any_length(lambda: trace_one_mode(call.module, call.examples, axes, evaluating), read)
    last = importers[-1]
    # Those that PyTorch took in by a way that no mode hears of.
    reached = {id(spot.read()) for spot in call.surroundings.spots.values()} | call.surroundings.unplaced
    # The program's constants also have the buffers that a state_dict leaves out.
    exported = last.trace.training.exported
    constants = (exported.constants[name] for name in exported.graph_signature.lifted_tensor_constants)
    unheard = [x for x in constants if id(x) in reached and id(x) not in call.compiled_in]
    return LiveGraph(
        graph,
        last.parameters,
        last.held_inputs,
        last.compiled_in + unheard,
        list(call.module.modules()),
        [call.aliases.get(id(x), x) for x in call.module.parameters()],
        last.trace.training.allows(),
        call.surroundings,
        call.formulas,
        call.counts,
        call.result_form,
        call.results,
    )


def live_graph(request: Request, axes: Axes, place: Any) -> LiveGraph:
    """`place` is the device of the model's tensors."""
    reached, failure = Reached(), ""
    with turn_to_trace():
        for _ in range(_MOST_ATTEMPTS):
            call = LiveCall(request, reached, torch.zeros(MOST_NUMBERS, dtype=torch.float32, device=place))
            try:
                return _attempt(call, axes)
            except GraphError as error:
                # What stood for a new find may have been the cause, but not twice.
                if isinstance(error.__cause__, FoundMoreError) or (call.found_more and str(error) != failure):
                    failure = str(error)
                elif call.refusal:
                    raise InputError(call.refusal) from None
                else:
                    raise
    raise InputError("the loss reaches other modules or tensors each time that it is called")
