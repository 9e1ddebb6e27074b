"""The back end of `torch.compile`. PyTorch finds it by the entry point named gradkiln."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ....frontend.importers.pytorch.dynamo.captured import Captured
from ....frontend.importers.pytorch.dynamo.region import read_region
from ....ir.support.errors import InputError
from ...build.bounds import AUTO, EXACT
from .compiled import Compiled, Passes
from .ragged import Ragged

log = logging.getLogger("gradkiln")

_MANY_PLANS, _MOST_PLANS = 16, 256
# Those that share their plans take little memory.
_MOST_SIZES = 4096


class _AtEachSize:
    """It compiles when it is called, where no setting of Dynamo's can turn an error into an eager run."""

    def __init__(self, captured: Captured, exact: bool) -> None:
        self._captured, self._lock = captured, threading.Lock()
        self._compiled: dict[tuple[Any, ...], Compiled] = {}
        self._bounded: dict[tuple[Any, ...], Compiled] = {}
        self._ragged, self._exact_traces = None if exact else Ragged(captured), 0
        self._warned = False

    def __call__(self, *args: Any) -> list[Any]:
        captured, args = self._captured, args + self._captured.held
        numbers = captured.numbers(args)
        key, inputs = captured.key(args, numbers), captured.inputs(args, numbers)
        return (self._find(key) or self._compile(key, inputs, numbers))(inputs, numbers)

    def _find(self, key: tuple[Any, ...]) -> Compiled | None:
        return self._compiled.get(key) or self._bounded.get(key)

    def _compile(self, key: tuple[Any, ...], inputs: list[Any], numbers: dict[Any, Any]) -> Compiled:
        with self._lock:
            if found := self._find(key):
                return found
            bounded = self._ragged.compiled(inputs, numbers) if self._ragged else None
            kept, most = (self._bounded, _MOST_SIZES) if bounded else (self._compiled, _MOST_PLANS)
            if len(kept) == most:
                del kept[next(iter(kept))]
            kept[key] = bounded or self._exact(inputs, numbers)
            self._warn_of_many()
            return kept[key]

    def _exact(self, inputs: list[Any], numbers: dict[Any, Any]) -> Compiled:
        region = read_region(self._captured, inputs, numbers)
        self._exact_traces += 1
        return Compiled(Passes(region, {}), region.survey, inputs, {})

    def _warn_of_many(self) -> None:
        ragged = self._ragged
        if not self._warned and self._exact_traces + (ragged.traces if ragged else 0) >= _MANY_PLANS:
            self._warned = True
            log.warning(
                "one graph has been compiled for %d sets of sizes and numbers: pad the batches to a "
                "few sizes, and keep a number that changes in a tensor%s",
                _MANY_PLANS,
                f". Its sizes share no plan, since {ragged.why_exact}" if ragged and ragged.why_exact else "",
            )


def backend(module: Any, examples: Sequence[Any], **settings: Any) -> Callable[..., list[Any]]:
    options = dict(settings.get("options") or {})
    bounds, settings = options.pop("bounds", AUTO), settings | {"options": options}
    if given := {name: value for name, value in settings.items() if value not in (None, "default", {})}:
        raise InputError(f"the gradkiln back end takes no mode or options but bounds, and got {given}")
    if bounds not in (AUTO, EXACT):
        raise InputError(f'the option bounds is "auto" or "exact", but got {bounds!r}')
    return _AtEachSize(Captured(module, examples), bounds == EXACT).__call__
