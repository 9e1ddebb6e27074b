"""Gradients of the user's own: the nodes that `custom_gradient` and the PyTorch importer make them from."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...ir.support.errors import GradientError
from ...ir.support.origins import describe
from ...ir.support.reachable import reachable
from ...ir.types import Origin, TensorType
from ..analysis.traversal import operands
from ..recorder import Recorder, user_line
from ..tensor import Tensor


def _several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype == "float32"


def _shown(x: Any) -> str:
    return str(x._type) if isinstance(x, Tensor) else type(x).__name__


def _refuse_unless(holds: bool, problem: str, *lines: Origin | None) -> None:
    if not holds:
        raise GradientError("\n  ".join([f"custom_gradient {problem}", *map(describe, dict.fromkeys(lines))]))


class Gradients(Recorder):
    def _differentiated_by(
        self, forward: Callable[..., Any], backward: Callable[..., Any]
    ) -> Callable[..., Any]:
        _refuse_unless(callable(forward) and callable(backward), "needs two functions", user_line())

        def call(*given: Any) -> Any:
            line = user_line()
            with self._for_custom_gradient(line):
                inputs = [self._apart(x) if isinstance(x, Tensor) else x for x in given]
            result = forward(*inputs)
            values = _several(result)
            fits = bool(values) and all(isinstance(y, Tensor) for y in values)
            _refuse_unless(fits, f"needs forward to return tensors, but got {result!r}", line)
            self._refuse_hidden_weights(values, inputs, line)
            with self._for_custom_gradient(line):
                joint, outputs = self._overridden([x for x in inputs if _is_float(x)], values)
                incoming = [self._incoming(y) if _is_float(y) else None for y in outputs]
            packed = tuple if isinstance(result, list | tuple) else lambda alone: alone[0]
            gradients = _several(backward(packed(incoming), packed(outputs), *inputs))
            self._refuse_misfits(inputs, gradients, line)
            with self._for_custom_gradient(line):
                self._set_rule(joint, [g for x, g in zip(inputs, gradients, strict=True) if _is_float(x)])
            self._values += outputs
            return packed(outputs)

        return call

    @contextlib.contextmanager
    def _for_custom_gradient(self, line: Origin | None) -> Iterator[None]:
        """`operator` would claim the nodes of the user's two functions too."""
        outer = self._operator, self._origin
        self._operator, self._origin = "custom_gradient", line
        try:
            yield
        finally:
            self._operator, self._origin = outer

    def _apart(self, x: Tensor) -> Tensor:
        return self._node("alias", (self._own(x),), x._type)

    def _overridden(self, inputs: Sequence[Tensor], values: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The joint, and `values` as tensors whose gradients reach `inputs` only by the joint's rule."""
        joint = self._node("joint", tuple(inputs), TensorType(()))
        return joint, [
            self._node("custom", (self._own(y), joint), y._type, place=place) if _is_float(y) else y
            for place, y in enumerate(values)
        ]

    def _incoming(self, output: Tensor) -> Tensor:
        return self._node("incoming", (output,), output._type)

    def _set_rule(self, joint: Tensor, gradients: Sequence[Tensor | None]) -> None:
        given = {place: self._own(x) for place, x in enumerate(gradients) if x is not None}
        self._rules[joint] = self._node("rule", (joint, *given.values()), joint._type, places=tuple(given))
        self._memo.clear()

    def _refuse_hidden_weights(self, values: list[Tensor], inputs: list[Any], line: Origin | None) -> None:
        given = {x for x in inputs if isinstance(x, Tensor)}

        def follow(x: Tensor) -> Sequence[Tensor]:
            return () if x in given or x._op == "stop_gradient" or not _is_float(x) else operands(self, x)

        found = reachable(map(self._own, values), follow)
        for name, x in self._parameters.items():
            _refuse_unless(
                x not in found or name in self._frozen,
                f"would give {name!r} no gradient, since forward reaches it by no argument: "
                "pass it as one, or read it through g.stop_gradient",
                line,
            )

    def _refuse_misfits(self, inputs: list[Any], gradients: list[Any], line: Origin | None) -> None:
        _refuse_unless(
            len(gradients) == len(inputs),
            f"needs backward to return a gradient or None for each of {len(inputs)} inputs, "
            f"but got {len(gradients)}",
            line,
        )
        for place, (x, g) in enumerate(zip(inputs, gradients, strict=True)):
            _refuse_unless(
                g is None or (_is_float(x) and isinstance(g, Tensor) and g._type == x._type),
                f"needs backward to return {x._type if _is_float(x) else None} for input {place}, "
                f"but got {_shown(g)}",
                g._origin if isinstance(g, Tensor) else line,
                line,
            )
