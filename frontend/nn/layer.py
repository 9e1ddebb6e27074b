"""What all layers share: errors in the user's terms, and no half-declared parameters after one."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ...ir.support.errors import GradkilnError, ShapeError
from ...ir.support.origins import describe
from ...ir.types import Origin
from ..arguments import Needs
from ..graph import Graph
from ..recorder import user_line
from ..tensor import Tensor


class Layer:
    _g: Graph
    _name: str

    def _declaring(self, g: Graph, name: str) -> contextlib.AbstractContextManager[None]:
        self._g, self._name = g, name
        self._need(isinstance(g, Graph), "a Graph as its first argument", g)
        self._need(isinstance(name, str) and name != "", "a name", name)
        return self._all_or_nothing(user_line())

    @contextlib.contextmanager
    def _all_or_nothing(self, origin: Origin | None) -> Iterator[None]:
        g, before = self._g, len(self._g._parameters)
        try:
            yield
        except GradkilnError as error:
            for added in list(g._parameters)[before:]:
                del g._parameters[added], g._initial[added]
                g._frozen.discard(added)
            if isinstance(error, Needs):
                raise self._complaint(error, origin) from None
            raise

    def _complaint(self, error: Needs, origin: Origin | None) -> ShapeError:
        who = type(self).__name__ + (f" {self._name!r}" if isinstance(self._name, str) else "")
        return ShapeError(f"{who} {error}\n  {describe(origin)}")

    def _need(self, holds: bool, what: str, *got: Any) -> None:
        if not holds:
            raise self._complaint(Needs(what, *got), user_line())

    def _expect(self, x: Any, rank: int, layout: str) -> None:
        self._need(isinstance(x, Tensor) and len(x.shape) == rank, f"a tensor of {layout}", x)

    def _parameter(self, role: str, shape: Any, init: Any, trainable: bool = True) -> Tensor:
        return self._g.parameter(f"{self._name}.{role}", shape, init=init, trainable=trainable)
