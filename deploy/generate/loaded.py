"""A Generator that was exported. Nothing here imports the compiler."""

import contextlib
from collections.abc import Iterator

import numpy as np

from ...frontend.generation import state
from ...ir.support.checks import whole_number
from ...ir.support.errors import InputError
from ...ir.support.files import PathLike, as_path
from ...train.engine.arrays import word
from ..module.archive import opened_module
from ..module.contents import FAULT, Contents
from ..module.module import Module, holdings_of, placed
from ..module.routes import find_route
from ..module.weights import Weights
from .base import BaseGenerator
from .text import BoundStages


def load_generator(
    path: PathLike, device: str | None = None, weights: Weights | None = None, *, seed: int = 0
) -> "LoadedGenerator":
    """Loads a Generator that `export` wrote. The file holds native code, so trust it as you would a program.

    `device` and `weights` are as for `load`. `seed` fixes the draws of the calls that give none.
    """
    seed = whole_number(seed, "seed")
    with opened_module(as_path(path)) as (contents, values):
        if not contents.generation:
            raise InputError(f"{path} holds no Generator: open it with gk.load, or export a gk.Generator")
        return LoadedGenerator(contents, placed(contents, values, path, device, weights), seed)


class LoadedGenerator(BaseGenerator):
    """Made by `load_generator`. It has `generate`, `stream` and `close`, as a Generator does."""

    def __init__(self, contents: Contents, module: Module, seed: int) -> None:
        assert contents.generation
        super().__init__(contents.generation.layout, seed)
        device, memory, self._lock = holdings_of(module)
        self._contents, self._module = contents, module
        self._bound: BoundStages | None = BoundStages(device, memory, contents.generation.plans.__getitem__)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            if self._bound is None:
                raise InputError("this Generator is closed")
            yield

    def _encoded(self, inputs: dict[str, np.ndarray]) -> BoundStages:
        bound = self._bound
        assert bound
        bound.device.write(bound.memory[FAULT], word(0))
        if inputs:
            self._module.run(inputs)
            route = find_route(
                self._contents, [inputs[str(port.name)].shape for port in self._contents.inputs]
            )
            bound.write(state.SIZES, route.pieces[0][0].sizes or 0)
        return bound

    def close(self) -> None:
        with self._lock:
            self._module.close()
            self._bound = self._text = None
