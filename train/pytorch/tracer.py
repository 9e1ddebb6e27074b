"""Making a step's traces. What has been seen to change is left free in the next, if the loss allows it."""

import gc
import logging
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ...frontend.importers.pytorch.live_call import Request
from ...frontend.importers.pytorch.nests import Form
from ...frontend.importers.pytorch.surroundings import Spot
from ...frontend.importers.pytorch.varying import can_vary
from ...ir.support.errors import GraphError, InputError
from .arguments import Axes, argument_names, check_argument, shapes_of, varying_axes
from .settings import Settings, models_loss
from .variant import Variant
from .watch import Changed

log = logging.getLogger("gradkiln")

_TRACES_BEFORE_WARNING = 8
_MOST_TRIED_APART = 3


class Tracer:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._traces = settings, 0
        self._shapes: list[dict[str, Any]] = []
        # Arguments by their names, and spots by their keys.
        self._varying: dict[Any, str | Spot] = {}
        # What the loss has been found to need fixed.
        self._fixed: set[Any] = set()

    def trace(
        self, form: Form, leaves: Sequence[Any], changes: list[Changed], optimized: Collection[int] | None
    ) -> Variant:
        """`changes` are what kept the other traces from serving. With no `optimized`, it evaluates."""
        settings = self._settings
        is_default = settings.loss is models_loss
        names = argument_names(form, settings.model.forward if is_default else settings.loss, not is_default)
        for name, x in zip(names, leaves, strict=True):
            check_argument(name, x, optimized)
        shapes = shapes_of(names, leaves)
        everyones = [shapes] if optimized is None else settings.ranks.collect("tracing the step", shapes)
        axes = varying_axes([*self._shapes, *everyones, shapes])
        self._note(changes)
        request = Request(settings.model, settings.loss, form, leaves, names, (), optimized)
        variant = self._freest(request, axes, [list(each.values()) for each in everyones])
        if optimized is not None:
            settings.check_reached(variant.reachable)
            self._tell_of_untrained(variant)
        self._shapes += everyones
        if not settings.in_place:
            # What is left of the trace holds the tensors, which could then not sleep.
            gc.collect()
        return variant

    def _note(self, changes: list[Changed]) -> None:
        for each in (each for changed in changes for each in changed.varying):
            self._varying[each if isinstance(each, str) else each.key] = each
        self._traces += 1
        if changes:
            log.info("tracing the step again, since %s changed", changes[0].label)
        if changes and self._traces == _TRACES_BEFORE_WARNING:
            log.warning(
                "the step has been traced and compiled %d times, now since %s changed. "
                "Pass what keeps changing as a tensor, or keep it out of the loss.",
                self._traces,
                changes[0].label,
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
        # One value that must be fixed should not fix the others.
        all_but_one = [{key: each for key, each in free.items() if key != left} for left in free]
        choices = [free, *all_but_one[-_MOST_TRIED_APART:], {}]
        attempts = [(named, values) for values in choices for named in (axes, {})]
        for named, values in (each for n, each in enumerate(attempts) if each not in attempts[:n]):
            try:
                variant = Variant(request._replace(varying=list(values.values())), named, place)
            except (GraphError, InputError) as error:
                if not (named or values):
                    raise
                log.info("the loss needs more to be fixed than %s: %s", [*named, *values], error)
                continue
            if not named or all(map(variant.serves_shapes, shapes)):
                self._fixed |= free.keys() - values.keys()
                return variant
        raise AssertionError("the last attempt fixes everything")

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
