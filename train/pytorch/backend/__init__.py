"""The back end of `torch.compile`. PyTorch finds it by the entry point named gradkiln."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ....frontend.importers.pytorch.dynamo.captured import Captured
from ....frontend.importers.pytorch.dynamo.region import read_region
from ....ir.support.errors import InputError
from .compiled import Compiled

log = logging.getLogger("gradkiln")

_MANY_PLANS, _MOST_PLANS = 16, 256


class _AtEachSize:
    """It compiles when it is called, where no setting of Dynamo's can turn an error into an eager run."""

    def __init__(self, captured: Captured) -> None:
        self._captured, self._lock = captured, threading.Lock()
        self._compiled: dict[tuple[Any, ...], Compiled] = {}

    def __call__(self, *args: Any) -> list[Any]:
        captured, args = self._captured, args + self._captured.held
        numbers = captured.numbers(args)
        key, inputs = captured.key(args, numbers), captured.inputs(args, numbers)
        return (self._compiled.get(key) or self._compile(key, inputs, numbers))(inputs, numbers)

    def _compile(self, key: tuple[Any, ...], inputs: list[Any], numbers: dict[Any, Any]) -> Compiled:
        with self._lock:
            if key not in self._compiled:
                if len(self._compiled) == _MOST_PLANS:
                    del self._compiled[next(iter(self._compiled))]
                self._compiled[key] = Compiled(read_region(self._captured, inputs, numbers), inputs)
                if len(self._compiled) == _MANY_PLANS:
                    log.warning(
                        "one graph has been compiled for %d sets of sizes and numbers: pad the batches to a "
                        "few sizes, and keep a number that changes in a tensor",
                        _MANY_PLANS,
                    )
            return self._compiled[key]


def backend(module: Any, examples: Sequence[Any], **settings: Any) -> Callable[..., list[Any]]:
    if given := {name: value for name, value in settings.items() if value not in (None, "default", {})}:
        raise InputError(f"the gradkiln back end takes no mode or options, but got {given}")
    return _AtEachSize(Captured(module, examples)).__call__
