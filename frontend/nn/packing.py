"""Several texts in one row: a copy of a model in which none sees another, and each starts at position 0.

A value that reads no input, such as a rotary table or a mask, stays as it is, and is looked up by position
where it meets one that does. Attention, fused or spelt out, hides the other texts. Every other operator must
keep the positions apart, or be part of a routing to experts.
"""

import functools
import math
from typing import NamedTuple, NoReturn

from ...ir.ops import OPS, Kind
from ...ir.ops.axes import Role
from ...ir.support.errors import GraphError
from ...ir.support.origins import describe
from ...ir.support.reachable import reachable
from ..analysis.graph_info import undone_on_error
from ..analysis.routing import Routing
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


class _Places(NamedTuple):
    """Scores have two places for positions. A batch that is fixed at one row has none."""

    seq: frozenset[_Place]
    batch: frozenset[_Place]

    def fill(self, x: Tensor) -> bool:
        return all(x.shape[place.axis] == place.size for place in self.seq | self.batch)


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
    routing = Routing(nodes, functools.partial(operands, g), math.prod(positions.shape))
    packer = _Packer(g, g._ids(positions, "position", 0, positions.shape[1]), routing)
    for node in nodes:
        packer.visit(node)
    need(output in packer.copies, "an output that depends on an input of [batch, seq]", output)
    if packer.has_pairs(output):
        _refuse(output, "its output compares positions")
    return packer.copies[output]


def _refuse(node: Tensor, why: str) -> NoReturn:
    raise GraphError(
        f"this model cannot take several texts in a row, since {why}\n  {describe(node._origin)}"
    )


class _Packer:
    def __init__(self, g: Graph, positions: Tensor, routing: Routing) -> None:
        self._g, self._positions, self._published, self._routing = g, positions, set(g._values), routing
        starts = g._iota(1, positions.shape[1]) - positions
        self._same_text = g.equal(starts[:, None, :, None], starts[:, None, None])
        self.copies: dict[Tensor, Tensor] = {}
        self._places: dict[Tensor, _Places] = {}
        # Weights of attention that are zero from one text to another.
        self._apart: set[Tensor] = set()
        self._hidden: dict[Tensor, Tensor] = {}
        self._looked_up: dict[tuple[Tensor, int, int | None], Tensor] = {}

    def has_pairs(self, x: Tensor) -> bool:
        return x in self._places and len(self._places[x].seq) == 2

    def visit(self, node: Tensor) -> None:
        g, args = self._g, operands(self._g, node)
        if node._op == "input" and node.shape:
            if node.shape[:2] != self._positions.shape:
                _refuse(node, f"its input {node!r} does not start with the axes of {self._positions._type}")
            self.copies[node], self._places[node] = node, self._at(0, 1)
        elif node in self._routing.inner and any(x in self.copies for x in args):
            with g._in_place_of(node):
                self._route(node, args)
        elif any(x in self.copies for x in args):
            with g._in_place_of(node):
                is_attention = node._op == "attention"
                self._places[node] = self._of_attention(node, args) if is_attention else self._of(node, args)
                given = self._for_attention(args) if is_attention else self._for(node, args)
                self.copies[node] = self._copy(node, given)
            if self.has_pairs(node) and self._keeps_texts_apart(node, args):
                self._apart.add(node)

    def _route(self, node: Tensor, args: tuple[Tensor, ...]) -> None:
        """Experts see each token alone, so they stay as they are."""
        edges, (batch, seq) = self._routing.edges, self._positions.shape
        for x in filter(edges.__contains__, (*args, node)):
            rows = [] if batch == 1 else [_Place(0, edges[x] * seq, batch)]
            places = _Places(frozenset([_Place(0, edges[x], seq)]), frozenset(rows))
            if self._places.setdefault(x, places) != places:
                _refuse(node, f"its {node._operator} reads tokens that do not lie as [batch * seq, ...]")
        self.copies[node] = self._copy(node, [self.copies.get(x, x) for x in args])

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
        rows = [] if batch == 1 else [_Place(batch_axis, 1, batch)]
        return _Places(frozenset([_Place(seq_axis, 1, seq)]), frozenset(rows))

    def _of(self, node: Tensor, args: tuple[Tensor, ...]) -> _Places:
        given = [(n, self._places[x]) for n, x in enumerate(args) if x in self.copies]
        seq = [_moved(node, args, n, place) for n, places in given for place in places.seq]
        batch = {_moved(node, args, n, place) for n, places in given for place in places.batch}
        found = _Places(frozenset(filter(None, seq)), frozenset(filter(None, batch)))
        if self._sums_over_keys(node, args):
            fits = seq.count(None) == len(args) and len(found.seq) == 1
        else:
            fits = None not in seq and len(found.seq) <= 2
        if not fits or None in batch or len(batch) > 1:
            _refuse(node, f"its {node._operator} may mix positions, which only attention may do")
        return found

    def _sums_over_keys(self, node: Tensor, args: tuple[Tensor, ...]) -> bool:
        """As a softmax of scores does, and the product of its weights and the values."""
        if node._op == "matmul":
            return args[0] in self._apart
        return node._operator == "softmax" and _kind(node) is Kind.REDUCE and self.has_pairs(args[0])

    def _keeps_texts_apart(self, node: Tensor, args: tuple[Tensor, ...]) -> bool:
        apart = [x in self._apart or (x._op == "full" and x._attrs["value"] == 0) for x in args]
        match node._op:
            case "alias" | "by_mode" | "reshape" | "transpose" | "broadcast_to":
                return all(apart)
            case "mul":
                return any(apart)
            case "where":
                return all(apart[1:])
        return node._operator == "softmax" and node in self._published

    def _for(self, node: Tensor, args: tuple[Tensor, ...]) -> list[Tensor]:
        given = []
        for x, its_fates in zip(args, fates(node, args), strict=True):
            if x not in self.copies:
                given.append(self._table(node, x, {fate.to: axis for axis, fate in enumerate(its_fates)}))
            elif node._operator == "softmax" and self.has_pairs(x) and not self._is_within_softmax(x):
                given.append(self._without_other_texts(x))
            else:
                given.append(self.copies[x])
        return given

    def _is_within_softmax(self, x: Tensor) -> bool:
        return x._operator == "softmax" and x not in self._published

    def _without_other_texts(self, scores: Tensor) -> Tensor:
        g, places = self._g, self._places[scores]
        axes = [place.axis for place in (*places.batch, *sorted(places.seq))]
        if not places.fill(scores) or axes != sorted(set(axes)):
            _refuse(scores, "the scores of its attention are not laid out as [batch, ..., seq, seq]")
        if scores not in self._hidden:
            shape = tuple(size if axis in axes else 1 for axis, size in enumerate(scores.shape))
            self._hidden[scores] = g.where(g._reshape(self._same_text, shape), self.copies[scores], -math.inf)
        return self._hidden[scores]

    def _table(self, node: Tensor, x: Tensor, axes: dict[int | None, int]) -> Tensor:
        """An operand that reads no input. `axes` gives its own axis for each of the node's."""
        places = self._places[node]
        varying = [p.axis for p in sorted(places.seq) if p.axis in axes and self._varies(x, axes[p.axis])]
        if not varying:
            return x
        if _kind(node) is Kind.POINTWISE:
            x = self._g._reshape(x, (1,) * (len(node.shape) - len(x.shape)) + x.shape)
            axes = {axis: axis for axis in range(len(x.shape))}
        if not places.fill(node) or any(place.axis not in axes for place in places.batch):
            _refuse(node, f"its {node._operator} reads a table of positions that is merged with the rows")
        for axis in varying:
            x = self._by_position(x, axes[axis], next((axes[place.axis] for place in places.batch), None))
        return x

    def _of_attention(self, node: Tensor, args: tuple[Tensor, ...]) -> _Places:
        places = self._at(0, 2)
        if not all(self._places.get(x) == places and places.fill(x) for x in args[:3]):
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
            passing = "full", "random", "alias", "by_mode", "broadcast_to"
            return _kind(node) is not Kind.POINTWISE and node._op not in passing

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


def _kind(node: Tensor) -> Kind | None:
    return OPS[node._op].kind if node._op in OPS else None


def _moved(node: Tensor, args: tuple[Tensor, ...], operand: int, place: _Place) -> _Place | None:
    """None if what stands at its indices may meet."""
    if node._op == "reshape":
        stride = place.step * math.prod(args[0].shape[place.axis + 1 :])
        for axis, size in enumerate(node.shape):
            inner = math.prod(node.shape[axis + 1 :])
            if stride % inner == 0 and size * inner % (stride * place.size) == 0:
                return _Place(axis, stride // inner, place.size)
    elif (fate := fates(node, args)[operand][place.axis]).role is Role.KEPT and fate.to is not None:
        return place._replace(axis=fate.to)
    return None
