"""Making a step's traces. What has been seen to change is left free in the next, if the loss allows it."""

import gc
import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ...frontend.analysis.graph_info import loops_along_a_first_axis
from ...frontend.importers.pytorch.live.call import Request
from ...frontend.importers.pytorch.live.nests import Form
from ...frontend.importers.pytorch.live.surroundings import Spot
from ...frontend.importers.pytorch.live.varying_numbers import can_vary
from ...ir.support.errors import GraphError, InputError
from .arguments import argument_names, check_argument, shapes_of
from .python_changes import Changed
from .settings import Settings, models_loss
from .sizes import Axes, Shapes, Spread, in_words, names_of, without
from .variant import SHAPE, Variant

log = logging.getLogger("gradkiln")

_TRACES_BEFORE_WARNING = 8
_MOST_TRIED_APART = 3


class Tracer:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._traces = settings, 0
        self._shapes: list[Shapes] = []
        # Arguments by their names, and spots by their keys.
        self._varying: dict[Any, str | Spot] = {}
        # What the loss has been found to need fixed.
        self._fixed: set[Any] = set()
        # By the axes that could not be left free: how often in a row, and why.
        self._failures, self._reasons = Counter[str](), dict[str, str]()
        self._why_fixed = ""

    def trace(
        self, form: Form, leaves: Sequence[Any], changes: list[Changed], optimized: Collection[int] | None
    ) -> tuple[Variant, Spread]:
        """`changes` are what kept the other traces from serving. With no `optimized`, it evaluates."""
        settings = self._settings
        is_default = settings.loss is models_loss
        names = argument_names(form, settings.model.forward if is_default else settings.loss, not is_default)
        for name, x in zip(names, leaves, strict=True):
            check_argument(name, x, optimized)
        shapes = shapes_of(names, leaves)
        if optimized is not None and not self._shapes:
            settings.sizes.check_arguments(shapes)
        everyones = [shapes] if optimized is None else settings.ranks.collect("tracing the step", shapes)
        seen = [*self._shapes, *everyones, shapes]
        axes = settings.sizes.axes_for(seen)
        self._note(changes)
        request = Request(settings.model, settings.loss, form, leaves, names, (), optimized)
        variant = self._freest(request, axes, [tuple(map(tuple, each.values())) for each in everyones])
        self._tell_of_fixed(variant, axes)
        if optimized is not None:
            settings.check_reached(variant.reachable)
            self._tell_of_untrained(variant)
        self._shapes += everyones
        if not settings.in_place:
            # What is left of the trace holds the tensors, which could then not sleep.
            gc.collect()
        return variant, settings.sizes.spread(variant.axes, seen)

    def _note(self, changes: list[Changed]) -> None:
        for each in (each for changed in changes for each in changed.varying):
            self._varying[each if isinstance(each, str) else each.key] = each
        self._traces += 1
        if changes:
            log.info("tracing the step again, since %s changed", changes[0].label)
        if changes and self._traces == _TRACES_BEFORE_WARNING:
            log.warning(
                "the step has been traced and compiled %d times, now since %s changed. %s",
                self._traces,
                changes[0].label,
                f"Pad the batches to a few sizes, since {self._why_fixed}"
                if self._why_fixed and changes[0].label == SHAPE
                else "Pass what keeps changing as a tensor, or keep it out of the loss.",
            )

    def _free_values(self, request: Request) -> Iterator[tuple[Any, int | Spot]]:
        for key, each in self._varying.items():
            if key in self._fixed:
                continue
            if not isinstance(each, str):
                yield from [(key, each)] if _can_vary_now(each) else ()
            elif each in request.names and can_vary(request.leaves[position := request.names.index(each)]):
                yield key, position

    def _freest(self, request: Request, axes: Axes, shapes: list[Any]) -> Variant:
        """It has to serve all the `shapes`."""
        free, place = dict(self._free_values(request)), self._settings.place
        is_joined = self._settings.ranks.size > 1 and request.optimized is not None
        # One value that must be fixed should not fix the others.
        all_but_one = [{key: each for key, each in free.items() if key != left} for left in free]
        choices = [free, *all_but_one[-_MOST_TRIED_APART:], {}]
        names = names_of(axes)
        # Nor should one size.
        namings = [axes, *(without(axes, name) for name in names[:_MOST_TRIED_APART]), {}]
        # A failure may be that of a special size, so what has failed is tried again, ever more seldom.
        due = [each for each in namings if self._failures[repr(each)].bit_count() < 2]
        attempts = [(named, values) for values in choices for named in due]
        for named, values in (each for n, each in enumerate(attempts) if each not in attempts[:n]):
            try:
                variant = Variant(request._replace(varying=list(values.values())), named, place)
                if is_joined and loops_along_a_first_axis(variant.graph):
                    raise GraphError("ranks take a first axis for the batch, but a loop runs over it")
            except (GraphError, InputError) as error:
                if not (named or values):
                    raise
                log.info("the loss needs more to be fixed than %s: %s", [*named, *values], error)
                self._reasons[repr(named)] = " ".join(str(error).split())
                continue
            if not named or all(variant.sizes_for(each) is not None for each in shapes):
                self._fixed |= free.keys() - values.keys()
                self._failures.update({repr(each) for each in namings[: namings.index(named)]})
                del self._failures[repr(named)]
                return variant
            self._reasons[repr(named)] = "the trace for any size does not hold at those of this call"
        raise AssertionError("the last attempt fixes everything")

    def _tell_of_fixed(self, variant: Variant, axes: Axes) -> None:
        fixed = [name for name in names_of(axes) if name not in names_of(variant.axes)]
        if fixed:
            where = " or ".join(in_words(axes, name) for name in fixed)
            self._why_fixed = f"a trace cannot leave {where} free: {self._reasons[repr(axes)]}"
            variant.exact_sizes.append(self._why_fixed)
            if set(fixed) & set(names_of(self._settings.sizes.axes)):
                self._settings.warn_once(f"named_sizes cannot be followed, since {self._why_fixed}")

    def _tell_of_untrained(self, variant: Variant) -> None:
        own = set(map(id, self._settings.model.parameters()))
        left = (name for name, x in variant.parameters.items() if x.requires_grad and id(x) in own)
        if names := [name for name in left if id(variant.parameters[name]) not in (variant.optimized or ())]:
            self._settings.warn_once(
                f"{len(names)} of the model's parameters, such as {names[0]!r}, require a gradient but "
                "are not the optimizer's, so they get none. For several optimizers, give gk.compile a list."
            )


def _can_vary_now(spot: Spot) -> bool:
    try:
        return can_vary(spot.read())
    except IndexError:
        return False
