"""What depends only on a text's length, worked out with NumPy."""

from typing import Any

import numpy as np

from ...ir.ops import OPS
from ...ir.ops.axes import APART
from ...ir.ops.base import with_size
from ...ir.support.errors import ShapeError
from ...ir.support.reachable import reachable
from ..analysis.traversal import fates
from ..operators.attention import rope_table
from ..recorder import range_problem
from ..sizes import resolve
from ..tensor import Tensor
from .model import COUNT, FILLED, SAME, LanguageModel


class Known:
    """The values of known nodes at one length. Each raises ShapeError if the model has none there."""

    def __init__(self, model: LanguageModel, batch: int, length: int) -> None:
        self._model, self.length, self._sizes = model, length, model.sizes(batch, length)
        self._whole: dict[Tensor, np.ndarray] = {}

    def shape(self, node: Tensor) -> tuple[int, ...]:
        return resolve(node.shape, self._sizes)

    def whole(self, node: Tensor) -> np.ndarray:
        if node not in self._whole:
            missing = reachable([node], lambda x: () if x in self._whole else self._model.operands(x))
            for x in filter(missing.difference(self._whole).__contains__, self._model.nodes):
                args = [self._whole[arg] for arg in self._model.operands(x)]
                self._whole[x] = self._computed(x, args, self.shape(x))
        return self._whole[node]

    def band(self, node: Tensor, axis: int, rows: np.ndarray) -> np.ndarray:
        """Those rows of a value for pairs of positions, which may be far too large to hold whole."""
        done: dict[tuple[Tensor, int], np.ndarray] = {}

        def part(x: Tensor, along: int | None) -> np.ndarray:
            if along is None:
                return self.whole(x)
            if (x, along) not in done:
                sources = self._sources(x, along)
                if sources is None:
                    done[x, along] = self.whole(x).take(rows, along)
                else:
                    args = list(map(part, self._model.operands(x), sources))
                    done[x, along] = self._computed(x, args, with_size(self.shape(x), along, len(rows)))
            return done[x, along]

        return part(node, axis)

    def _sources(self, x: Tensor, axis: int) -> list[int | None] | None:
        """The axis of each operand that gives this one row by row, where a band is worth making apart."""
        args, found = self._model.operands(x), list[int | None]()
        if len(self._model.axes_of_seq(x)) < 2 or not (args or x._op == "full"):
            return None
        for arg, each in zip(args, fates(x, args), strict=True):
            own = [n for n, fate in enumerate(each) if fate.to == axis]
            if any(each[n].role not in APART for n in own):
                return None
            found.append(next((n for n in own if arg.shape[n] != 1), None))
        return found if x._op in ("full", "broadcast_to") or set(found) != {None} else None

    def _computed(self, node: Tensor, args: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        """Floats are rounded after each operator, as on a device."""
        attrs = {key: resolve(value, self._sizes) for key, value in node._attrs.items()}
        attrs |= {"shape": shape} if "shape" in attrs else {}
        with np.errstate(all="ignore"):
            value = np.asarray(_value(node._op, args, attrs, shape))
            is_long = node.dtype == "int32" and node in self._model.graph._must_fit
            value = value.astype("int64" if is_long else node.dtype, copy=False)
        if value.shape != shape:
            raise ShapeError(f"{node._operator} does not fit a length of {self.length}")
        return value


def _value(op: str, args: list[np.ndarray], attrs: dict[str, Any], shape: tuple[int, ...]) -> Any:
    match op:
        case "input":
            filling = FILLED[attrs["name"]]
            return np.broadcast_to(np.arange(shape[1]) if filling == COUNT else filling, shape)
        case "rope_table":
            return rope_table(**attrs)
        case "checked":
            if args[0].size and (problem := range_problem(args[0], **attrs)):
                raise ShapeError(problem)
        case _ if op not in (*SAME, "required"):
            try:
                return OPS[op].reference(*args, **attrs)
            except (ValueError, IndexError) as error:
                raise ShapeError(f"{op}: {error}") from None
    return args[0]
