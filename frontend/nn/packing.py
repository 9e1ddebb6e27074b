"""Several texts in one row: a copy of a model in which none sees another, and each starts at position 0.

A value that reads no input, such as a rotary table or a mask, stays as it is, and is looked up by position
where it meets one that does. Attention gains segments. Every other operator must keep the positions apart.
"""

import math
from typing import NamedTuple, NoReturn

from ...ir.ops import OPS, Kind
from ...ir.ops.axes import Role
from ...ir.support.errors import GraphError
from ...ir.support.origins import describe
from ...ir.support.reachable import reachable
from ..analysis.graph_info import undone_on_error
from ..analysis.traversal import fates, operands, ordered
from ..arguments import need
from ..graph import Graph
from ..recorder import current, operator
from ..sizes import Dim
from ..tensor import Tensor


class _Place(NamedTuple):
    """Index i of that axis lies in row, or at position, i // step % size."""

    axis: int
    step: Dim
    size: Dim

    def fills(self, x: Tensor) -> bool:
        return x.shape[self.axis] == self.size


class _Places(NamedTuple):
    """A batch that is fixed at one row has no place."""

    seq: _Place
    batch: _Place | None = None


def packed(g: Graph, output: Tensor, positions: Tensor) -> Tensor:
    """`output` for rows that hold several texts, each as if it stood alone in its row.

    `positions` are integers of [batch, seq] that count up from 0 in each text. `output` itself stays as it
    is, so that the same Graph can generate.
    """
    if not isinstance(g, Graph):
        raise GraphError(f"packed needs a Graph as its first argument, but got {type(g).__name__}")
    with undone_on_error(g):
        return _packed(g, output, positions)


@operator
def _packed(g: Graph, output: Tensor, positions: Tensor) -> Tensor:
    output, positions = current(g._successors, g._own(output)), g._own(positions)
    fits = len(positions.shape) == 2 and positions.shape[1] != 1
    need(fits, "positions of [batch, seq], with room for several", positions)
    nodes = ordered(g, [output])
    need(positions not in nodes, "an output that does not read the positions already", output)
    packer = _Packer(g, g._ids(positions, "position", 0, positions.shape[1]))
    for node in nodes:
        packer.visit(node)
    need(output in packer.copies, "an output that depends on an input of [batch, seq]", output)
    return packer.copies[output]


def _refuse(node: Tensor, why: str) -> NoReturn:
    raise GraphError(
        f"this model cannot take several texts in a row, since {why}\n  {describe(node._origin)}"
    )


class _Packer:
    def __init__(self, g: Graph, positions: Tensor) -> None:
        self._g, self._positions, self._published = g, positions, set(g._values)
        starts = g._iota(1, positions.shape[1]) - positions
        self._same_text = g.equal(starts[:, None, :, None], starts[:, None, None])
        self.copies: dict[Tensor, Tensor] = {}
        self._places: dict[Tensor, _Places] = {}
        self._looked_up: dict[tuple[Tensor, int, int | None], Tensor] = {}

    def visit(self, node: Tensor) -> None:
        g, args = self._g, operands(self._g, node)
        if node._op == "input" and node.shape:
            if node.shape[:2] != self._positions.shape:
                _refuse(node, f"its input {node!r} does not start with the axes of {self._positions._type}")
            self.copies[node], self._places[node] = node, self._at(0, 1)
        elif any(x in self.copies for x in args):
            with g._in_place_of(node):
                is_attention = node._op == "attention"
                self._places[node] = self._of_attention(node, args) if is_attention else self._of(node, args)
                given = self._for_attention(args) if is_attention else self._for(node, args)
                self.copies[node] = self._copy(node, given)

    def _copy(self, node: Tensor, args: list[Tensor]) -> Tensor:
        g = self._g
        outer, g._operator = g._operator, node._operator
        copy = g._node(node._op, tuple(args), node._type, **node._attrs)
        g._operator = outer
        if node in g._must_fit:
            g._must_fit[copy] = g._must_fit[node]
        if node in self._published:
            g._values.append(copy)
        return copy

    def _at(self, batch_axis: int, seq_axis: int) -> _Places:
        batch, seq = self._positions.shape
        return _Places(_Place(seq_axis, 1, seq), None if batch == 1 else _Place(batch_axis, 1, batch))

    def _of(self, node: Tensor, args: tuple[Tensor, ...]) -> _Places:
        found = {
            _Places(*(_moved(node, args, n, place) for place in self._places[x] if place))
            for n, x in enumerate(args)
            if x in self.copies
        }
        if len(found) > 1:
            _refuse(node, f"its {node._operator} compares positions, which only fused attention may do")
        return found.pop()

    def _for(self, node: Tensor, args: tuple[Tensor, ...]) -> list[Tensor]:
        (seq, batch), given = self._places[node], []
        for x, its_fates in zip(args, fates(node, args), strict=True):
            axes = {fate.to: axis for axis, fate in enumerate(its_fates)}
            if x in self.copies or seq.axis not in axes or not self._varies(x, axes[seq.axis]):
                given.append(self.copies.get(x, x))
                continue
            if node._op in OPS and OPS[node._op].kind is Kind.POINTWISE:
                x = self._g._reshape(x, (1,) * (len(node.shape) - len(x.shape)) + x.shape)
                axes = {axis: axis for axis in range(len(x.shape))}
            if not all(place.fills(node) and place.axis in axes for place in (seq, batch) if place):
                _refuse(node, f"its {node._operator} reads a table of positions that is merged with the rows")
            given.append(self._by_position(x, axes[seq.axis], axes[batch.axis] if batch else None))
        return given

    def _of_attention(self, node: Tensor, args: tuple[Tensor, ...]) -> _Places:
        places = self._at(0, 2)
        if not all(self._places.get(x) == places and places.seq.fills(x) for x in args[:3]):
            _refuse(node, "its attention is not of each row's positions to the same positions")
        if any(x in self.copies for x in args[3:]):
            _refuse(node, "the mask or the bias of its attention depends on an input")
        return places

    def _for_attention(self, args: tuple[Tensor, ...]) -> list[Tensor]:
        mask, others = self._same_text, []
        for x in args[3:]:
            for axis in (2, 3):
                if self._varies(x, axis):
                    x = self._by_position(x, axis, None if self._positions.shape[0] == 1 else 0)
            if x.dtype == "bool":
                mask = self._g._emit("and", x, mask)
            else:
                others.append(x)
        return [*(self.copies[x] for x in args[:3]), mask, *others]

    def _varies(self, x: Tensor, axis: int) -> bool:
        """Whether the value's entries along that axis stand for positions. Random draws do not."""
        g = self._g

        def follow(item: tuple[Tensor, int]) -> list[tuple[Tensor, int]]:
            args = operands(g, item[0])
            return [
                (arg, n)
                for arg, each in zip(args, fates(item[0], args) if args else (), strict=True)
                for n, fate in enumerate(each)
                if fate == (Role.KEPT, item[1], 0)
            ]

        def makes_them(node: Tensor) -> bool:
            pointwise = node._op in OPS and OPS[node._op].kind is Kind.POINTWISE and operands(g, node)
            return not (pointwise or node._op in ("full", "random", "alias", "by_mode", "broadcast_to"))

        if x.shape[axis] == 1 or not any(makes_them(node) for node, _ in reachable([(x, axis)], follow)):
            return False
        if drawn := [node for node in ordered(g, [x]) if node._op == "random"]:
            _refuse(drawn[0], "the texts of a row would share random numbers that it draws for each position")
        return True

    def _by_position(self, table: Tensor, axis: int, batch_axis: int | None) -> Tensor:
        key = table, axis, batch_axis
        if key not in self._looked_up:
            self._looked_up[key] = self._look_up(*key)
        return self._looked_up[key]

    def _look_up(self, table: Tensor, axis: int, batch_axis: int | None) -> Tensor:
        g, (batch, seq), shape = self._g, self._positions.shape, list(table.shape)
        if batch_axis is None:
            return g._emit("take", table, g._reshape(self._positions, (seq,)), axis=axis)
        shared, shape[batch_axis] = shape[batch_axis] == 1, batch
        if shared:
            order = list(range(len(shape) + 1))
            order[axis], order[unit] = (unit := batch_axis + (batch_axis > axis)), axis
            taken = g.transpose(g._emit("take", table, self._positions, axis=axis), order)
            return g._reshape(taken, tuple(shape))
        ids = self._positions if batch_axis < axis else g.transpose(self._positions)
        ids = g._reshape(ids, tuple(size if n in (axis, batch_axis) else 1 for n, size in enumerate(shape)))
        return g._emit("gather", table, g._broadcast(ids, table.shape), axis=axis)


def _moved(node: Tensor, args: tuple[Tensor, ...], operand: int, place: _Place) -> _Place:
    if node._op == "reshape":
        stride = place.step * math.prod(args[0].shape[place.axis + 1 :])
        for axis, size in enumerate(node.shape):
            inner = math.prod(node.shape[axis + 1 :])
            if stride % inner == 0 and size * inner % (stride * place.size) == 0:
                return _Place(axis, stride // inner, place.size)
    elif (fate := fates(node, args)[operand][place.axis]).role is Role.KEPT and fate.to is not None:
        return place._replace(axis=fate.to)
    _refuse(node, f"its {node._operator} may mix positions, which only fused attention may do")
