"""One trace of a step, and the test of whether it serves a call."""

import copy
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...frontend.importers.pytorch.live.call import NUMBERS, Request, Returned, is_input
from ...frontend.importers.pytorch.live.graph import live_graph
from ...frontend.importers.pytorch.live.nests import Form, rebuilt
from ...frontend.importers.pytorch.live.varying_numbers import MOST_NUMBERS, evaluated, value_for
from .arguments import Signature, check_detached
from .fetch_on_use import contents_of
from .python_changes import Changed, Watch
from .sizes import Axes, names_of

SHAPE = "a shape"

_requires_grad = operator.attrgetter("requires_grad")
_hooks_of = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


class Match(NamedTuple):
    """A call that a Variant serves. `sources` are its values that vary."""

    shapes: tuple[torch.Size, ...]
    sizes: dict[str, int]
    sources: list[Any]


class Variant:
    """`parameters` has the tensor for each of the Graph's. It is a new dict whenever one is another."""

    def __init__(self, request: Request, axes: Axes, place: torch.device) -> None:
        live = live_graph(request, axes, place)
        for x in live.inputs.values():
            check_detached(x, f"a tensor of shape {list(x.shape)} that the loss reads")
        self.graph, self.parameters, self.reachable = live.graph, live.parameters, live.reachable
        self.counts, self.times_counted = [x for x, _ in live.counts], [times for _, times in live.counts]
        self.optimized, self.axes, self.freedom = request.optimized, axes, len(names_of(axes))
        # Why sizes that vary are fixed in it.
        self.exact_sizes: list[str] = []
        self.dtypes = [x.dtype for x in live.results if isinstance(x, Returned)]
        self._held, self._formulas, self._allows = live.inputs, live.formulas, live.allows
        self._form, self._results = live.result_form, live.results
        self._varying = request.varying
        self._kinds = list(map(type, self._sources(request.leaves)))
        positions = {each for each in request.varying if isinstance(each, int)}
        self.signature = Signature(request.form, request.names, request.leaves, axes, positions)
        self._given = [(n, request.names[n]) for n, x in enumerate(request.leaves) if is_input(x)]
        ignored = {each.key for each in request.varying if not isinstance(each, int)}
        if request.optimized is None:
            ignored |= {(id(vars(each)), "training") for each in live.modules}
        self._watch = Watch(live.surroundings, ignored, live.compiled_in)
        self._trainable = [x for x in live.parameters.values() if id(x) in (request.optimized or ())]
        self._training = [tuple(map(copy.copy, each)) for each in self._training_now()]
        self._held_kinds = [(x.shape, x.dtype) for x in self._held.values()]
        self._sizes: dict[tuple[torch.Size, ...], dict[str, int] | None] = {}

    def _training_now(self) -> list[tuple[Any, ...]]:
        trains = tuple(map(_requires_grad, contents_of(self._trainable)))
        # A tensor that sleeps keeps its hooks itself.
        with torch._C.DisableTorchFunctionSubclass():
            return [trains, *map(_hooks_of, self._trainable)]

    def _sources(self, leaves: Sequence[Any]) -> list[Any]:
        return [leaves[each] if isinstance(each, int) else each.read() for each in self._varying]

    def look(self, form: Form, leaves: Sequence[Any]) -> Match | Changed:
        shapes, replaced = self.signature.look(form, leaves), self._watch.look()
        if isinstance(replaced, Changed):
            also = shapes.varying if isinstance(shapes, Changed) else ()
            return Changed(replaced.label, (*replaced.varying, *also))
        if replaced:
            self._replace(replaced)
        if isinstance(shapes, Changed):
            return shapes
        if self._training_now() != self._training:
            return Changed("requires_grad, or a hook on a parameter")
        if self._held and [(x.shape, x.dtype) for x in self._held.values()] != self._held_kinds:
            return Changed("the type of a tensor that the loss reads")
        sources = self._sources(leaves) if self._varying else []
        if sources and not (list(map(type, sources)) == self._kinds and self._formulas.hold_for(sources)):
            labels = (self.signature.names[x] if isinstance(x, int) else x.label for x in self._varying)
            return Changed(" or ".join(labels))
        sizes = self.sizes_for(shapes)
        return Changed(SHAPE) if sizes is None else Match(shapes, sizes, sources)

    def sizes_for(self, shapes: tuple[Any, ...]) -> dict[str, int] | None:
        """The named ones, or None if the trace does not hold for tensors of these shapes."""
        if shapes not in self._sizes:
            sizes = self.signature.sizes(shapes)
            self._sizes[shapes] = sizes if sizes is not None and self._allows(sizes) else None
        return self._sizes[shapes]

    def _replace(self, replaced: dict[int, torch.Tensor]) -> None:
        self._held = {name: replaced.get(id(x), x) for name, x in self._held.items()}
        self.counts = [replaced.get(id(x), x) for x in self.counts]
        if any(id(x) in replaced for x in self.parameters.values()):
            self.parameters = {name: replaced.get(id(x), x) for name, x in self.parameters.items()}

    def inputs(self, leaves: Sequence[Any], match: Match) -> dict[str, torch.Tensor]:
        inputs = {name: leaves[n] for n, name in self._given}
        inputs.update(self._held)
        if self._formulas.numbers:
            numbers = [float(evaluated(formula, match.sources)) for formula in self._formulas.numbers]
            inputs[NUMBERS] = torch.zeros(MOST_NUMBERS, dtype=torch.float32, device="cpu")
            inputs[NUMBERS][: len(numbers)] = torch.tensor(numbers, dtype=torch.float32, device="cpu")
        return inputs

    def result(self, tensors: list[torch.Tensor], match: Match) -> Any:
        if self._form is None:
            return tensors[0]
        remaining = iter(tensors)
        leaves = (
            next(remaining) if type(x) is Returned else value_for(x, match.sources) for x in self._results
        )
        return rebuilt(self._form, leaves)
