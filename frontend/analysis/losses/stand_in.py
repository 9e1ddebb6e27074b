"""A graph's loss under stand-in weights, in NumPy, to find out whether two batches mean the same to it.

The weights are arbitrary, so what leaves this loss as it is, to float64's precision, leaves the real one too.
"""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ....ir.ops import OPS
from ....ir.support.errors import GraphError, InputError, ShapeError
from ....ir.support.origins import describe
from ...graph import Graph
from ...operators.attention import rope_table
from ...operators.loops import LOOP_NODES
from ...recorder import range_problem
from ...resampling import resampling_table
from ...sizes import names_in, resolve
from ...tensor import Tensor
from .. import size_info
from ..loops import Trips
from ..traversal import operands, ordered

_SAME = ("alias", "by_mode", "read_state", "write_state", "stop_gradient", "surrogate", "asserted")
# A weight of more elements than this is never read, and a product with it is of low rank.
_SMALL_WEIGHT = 2**16
_RANK = 8


class StandIn:
    """`frozen` reads a parameter that is not trained, which may be a mask. It gives None for any other."""

    def __init__(
        self, graph: Graph, loss: Tensor, training: bool, frozen: Callable[[str], np.ndarray | None]
    ) -> None:
        self.graph, self.loss, self._training, self._frozen = graph, loss, training, frozen
        self.nodes = ordered(graph, [loss], training)
        self._weights: set[Tensor] = set()
        self._fed: set[Tensor] = set()
        for node in self.nodes:
            args = self.args(node)
            if node._op == "input" or names_in(node.shape) or not self._fed.isdisjoint(args):
                self._fed.add(node)
            elif node._op == "parameter" or not self._weights.isdisjoint(args):
                self._weights.add(node)

    def args(self, node: Tensor) -> tuple[Tensor, ...]:
        return operands(self.graph, node, self._training)

    def largest(self, sizes: Mapping[str, int]) -> int:
        """The most elements that any value but a weight has."""
        return max(math.prod(resolve(x.shape, sizes)) for x in self._fed)

    def loss_of(self, batch: Mapping[str, np.ndarray], sizes: Mapping[str, int], draw: float) -> float:
        """Every uniform random number is `draw`. Bad sizes raise a ShapeError, and bad ids an InputError."""
        needed = {self.loss}
        for node in reversed(self.nodes):
            needed.update(self._read_by(node) if node in needed else ())
        readers = Counter(x for node in needed for x in self._read_by(node))
        values: dict[Tensor, np.ndarray] = {}
        trips, repeats = Trips(), any(node._op in LOOP_NODES for node in needed)
        with np.errstate(all="ignore"):
            for node in trips.each_turn([node for node in self.nodes if node in needed]):
                type = size_info.tensor_type(node, sizes)
                attrs = {key: resolve(value, sizes) for key, value in node._attrs.items()}
                args = [values[x] for x in self._read_by(node)]
                if node._op == "input":
                    value = batch[attrs["name"]]
                elif node._op in LOOP_NODES:
                    value = trips.value(node, args, attrs)
                elif node._op == "random":
                    value = np.full(type.shape, int(draw * 2**31))
                else:
                    value = self._value(node, args, attrs)
                dtype = {"int32": "int64", "bool": "bool"}.get(type.dtype, "float64")
                values[node] = np.asarray(value, dtype)
                if values[node].shape != type.shape:
                    raise ShapeError(f"{node._operator} does not fit the sizes {dict(sizes)}")
                for x in self._read_by(node):
                    readers[x] -= 1
                    if not readers[x] and not repeats:
                        del values[x]
        return float(values[self.loss].item())

    def _read_by(self, node: Tensor) -> tuple[Tensor, ...]:
        args = self.args(node)
        is_wide = node._op == "matmul" and args[1] in self._weights and args[1]._type.size > _SMALL_WEIGHT
        return args[:1] if is_wide or node._op in _SAME else args

    def _value(self, node: Tensor, args: list[np.ndarray], attrs: dict[str, Any]) -> Any:
        match node._op:
            case "parameter":
                real = self._frozen(attrs["name"]) if node._type.size <= 64 * _SMALL_WEIGHT else None
                return _arbitrary(attrs["name"], node.shape) if real is None else real
            case "matmul" if len(args) == 1:
                inner, columns = self.args(node)[1].shape[-2:]
                name = str(node._number)
                return args[0] @ _arbitrary(name, (inner, _RANK)) @ _arbitrary(name, (_RANK, columns))
            case "take":
                # np.take would first copy the whole table.
                table, axis = args[0], attrs["axis"]
                return table[(slice(None),) * axis + (args[1].clip(0, table.shape[axis] - 1),)]
            case "reshape" if args[0].size != math.prod(attrs["shape"]):
                raise ShapeError(f"{node._operator} cannot give the shape {attrs['shape']}")
            case "rope_table":
                return rope_table(**attrs)
            case "resampling_table":
                return resampling_table(**attrs)
            case "checked":
                if problem := range_problem(args[0], **attrs):
                    raise InputError(problem)
            case "required":
                if attrs["positive"] < 1:
                    raise ShapeError(f"{node._operator} {attrs['problem']}")
            case "cast" if attrs["dtype"] != "int32":
                pass
            case op if op in _SAME or (op not in OPS and len(args) == 1):
                pass
            case "grad":
                raise GraphError(f"its loss holds a gradient, {describe(node._origin)}")
            case op:
                return OPS[op].reference(*args, **attrs)
        return args[0]


def _arbitrary(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Vectors are positive, as a variance must be. A matrix's rows overlap, so it takes little memory."""
    rng = np.random.default_rng(zlib.crc32(name.encode(errors="replace")))
    if len(shape) < 2:
        return rng.uniform(0.2, 0.8, shape)
    width = math.prod(shape[1:])
    pool = rng.normal(size=shape[0] + width - 1) / math.sqrt(min(shape[0], width))
    return np.lib.stride_tricks.sliding_window_view(pool, width).reshape(shape)
