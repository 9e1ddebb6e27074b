"""Whether a graph treats the rows of a batch independently, so that it may be padded and cut into chunks.

The batch axis is followed through every operator. Whatever is not known to keep rows apart mixes them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ....ir.ops import OPS
from ....ir.ops.axes import APART
from ...graph import Graph
from ...operators.loops import LOOP_NODES
from ...sizes import Dim, Dims, names_in
from ...tensor import Tensor
from ..loops import passed_on
from ..size_info import called
from ..traversal import fates, operands, ordered
from .row_numbers import Span, counted_axis, span_of, unwrapped
from .row_verdicts import verdict_of


class Rows(NamedTuple):
    """Index i along `axis` belongs to row `i // run % batch`."""

    axis: int
    run: Dim = 1


class Interaction(Exception):
    """Rows depend on each other, on their number or on their place."""

    def __init__(self, node: Tensor, doing: str = "mixes its rows") -> None:
        super().__init__(f"{called(node)} {doing}")


class _Walk:
    """rows     of the nodes that keep rows apart: None for one that all rows share
    mixing   of the others. It counts only if it reaches an output or a check
    spans    the bounds of integers that keep rows apart
    numbers  the integers that count rows
    verdicts how some of the nodes that mix rows sum them up
    """

    def __init__(self, batch: Dim, inputs: Mapping[Tensor, int]) -> None:
        self.batch, self.inputs = batch, inputs
        self.rows: dict[Tensor, Rows | None] = {}
        self.mixing: dict[Tensor, Interaction] = {}
        self.spans: dict[Tensor, Span | None] = {}
        self.numbers: dict[Tensor, tuple[Rows, Span]] = {}
        self.verdicts: dict[Tensor, str] = {}
        self._passed: dict[Tensor, Sequence[Tensor]] = {}

    def visit(self, node: Tensor, args: Sequence[Tensor]) -> None:
        if node._op == "write_state":
            raise Interaction(node, "keeps state from run to run")
        if node._op == "surrogate":
            # Its second operand serves only a gradient.
            args = [args[0]] * 2
        if node._op == "asserted" and self.verdicts.get(args[1]) == "all":
            # It holds for a batch if it does for each chunk, and padding repeats a row.
            args = [args[0]] * 2
        is_integer = node.dtype in ("int32", "int64")
        if is_integer and (counted := self._counted(node, args)):
            self.numbers[node] = counted
        try:
            self.rows[node] = self._own_rows(node, args) or self._rows(node, args)
        except Interaction as interaction:
            if verdict := verdict_of(node, args, self.rows, self.verdicts):
                self.verdicts[node] = verdict
            elif node._op not in OPS and node not in self.numbers:
                raise
            self.mixing[node] = interaction.with_traceback(None)
        if is_integer and node in self.rows:
            self.spans[node] = span_of(node, args, [self.spans.get(arg) for arg in args], self.batch)

    def _counted(self, node: Tensor, args: Sequence[Tensor]) -> tuple[Rows, Span] | None:
        if (axis := counted_axis(node, self.batch)) is not None:
            return Rows(axis), Span(0, 0, 1)
        sources = args if (indices := unwrapped(node, args)) is None else [indices]
        counter = next((arg for arg in sources if arg in self.numbers), None)
        if counter is None:
            return None
        rows, span = self.numbers[counter]
        spans = [span if arg is counter else self.spans.get(arg) for arg in args]
        found = span_of(node, args, spans, self.batch)
        if found is None or found.stride == 0:
            return None
        # The operands that unwrap an index have its rows.
        given = [rows if arg is counter or node._op == "where" else self.rows[arg] for arg in args]
        followed = _follow(node, args, given, self.batch)
        return (followed, found) if followed and self._varies_only_by(node, followed) else None

    def _own_rows(self, node: Tensor, args: Sequence[Tensor]) -> Rows | None:
        """Those of a look-up in which each row finds only its own entries."""
        if node._op != "take" or args[1] not in self.numbers:
            return None
        (table, ids), axis = args, node._attrs["axis"]
        rows, span = self.numbers[ids]
        matches = (
            self.rows.get(table) == Rows(axis, span.stride) and table.shape[axis] == self.batch * span.stride
        )
        return Rows(axis + rows.axis, rows.run) if matches and span.stays_in_its_row() else None

    def _rows(self, node: Tensor, args: Sequence[Tensor]) -> Rows | None:
        for arg in args:
            if arg in self.mixing:
                raise self.mixing[arg]
        names = names_in(self.batch)
        if any(names & names_in(value) for key, value in node._attrs.items() if key != "shape"):
            raise Interaction(node, "depends on that size")
        varying, rows = self._varying(node), None
        if node in self.inputs:
            rows = Rows(self.inputs[node])
        elif node._op in LOOP_NODES:
            rows = self._through_loop(node, args)
        elif any(self.rows[arg] for arg in args):
            rows = _follow(node, args, [self.rows[arg] for arg in args], self.batch)
            if rows is None:
                raise Interaction(node)
        elif varying and node._op in ("full", "broadcast_to", "random"):
            rows = Rows(varying[0], _divided(node.shape[varying[0]], self.batch))
        elif node._op == "random":
            raise Interaction(node, "draws numbers that the rows share")
        if varying and not (rows and self._varies_only_by(node, rows)):
            raise Interaction(node, "depends on that size or on the order of its rows")
        return rows

    def _through_loop(self, node: Tensor, args: Sequence[Tensor]) -> Rows | None:
        """A carry must hold its rows in one place on every trip."""
        if node._op in ("loop_start", "loop_end"):
            self._passed[node] = args
            carries = self._passed[args[0]][: args[0]._attrs["carries"]] if node._op == "loop_end" else ()
            if any(self.rows[x] != self.rows[y] for x, y in zip(carries, args[1:], strict=False)):
                raise Interaction(node)
            return None
        x, more = passed_on(node, self._passed.__getitem__)
        if (rows := self.rows[x]) and rows.axis + more < 0:
            raise Interaction(node)
        return rows and Rows(rows.axis + more, rows.run)

    def _varying(self, node: Tensor) -> list[int]:
        return [axis for axis, size in enumerate(node.shape) if names_in(self.batch) & names_in(size)]

    def _varies_only_by(self, node: Tensor, rows: Rows) -> bool:
        return self._varying(node) in ([], [rows.axis]) and _holds_rows(node.shape, rows, self.batch)


def batch_axes(
    graph: Graph, outputs: Sequence[Tensor], batch: Dim, inputs: Mapping[Tensor, int]
) -> list[int | None]:
    """Each output's batch axis, given those of the inputs. `batch` is a named size or a fixed one."""
    walk = _Walk(batch, inputs)
    for node in ordered(graph, outputs, training=False):
        walk.visit(node, operands(graph, node, training=False))
    for output in outputs:
        if output in walk.mixing:
            raise walk.mixing[output]
        rows = walk.rows[output]
        if rows and output.shape[rows.axis] != batch * rows.run:
            raise Interaction(output, "interleaves its rows")
    return [rows.axis if (rows := walk.rows[output]) else None for output in outputs]


def _divided(size: Dim, by: Dim) -> Dim | None:
    quotient = size // by
    return quotient if quotient * by == size else None


def _holds_rows(shape: Dims, rows: Rows, batch: Dim) -> bool:
    rounds = None if rows.run is None else _divided(shape[rows.axis], batch * rows.run)
    return rounds is not None and not names_in(batch) & names_in((rounds, rows.run))


def _follow(node: Tensor, args: Sequence[Tensor], given: Sequence[Rows | None], batch: Dim) -> Rows | None:
    """The rows of the result, or None if it mixes those of its operands."""
    if node._op == "reshape" and (rows := given[0]):
        stride, shape = rows.run * math.prod(args[0].shape[rows.axis + 1 :]), node.shape
        places = (Rows(n, _divided(stride, math.prod(shape[n + 1 :]))) for n in range(len(shape)))
        return next((each for each in places if _holds_rows(shape, each, batch)), None)
    table = list(zip(args, given, fates(node, args), strict=True))
    (fate, run), *others = ((each[rows.axis], rows.run) for _, rows, each in table if rows)
    if fate.role not in APART or fate.to is None or any(other != (fate, run) for other in others):
        return None
    # An operand without rows must be the same for all of them.
    shared = (pair for x, rows, each in table if not rows for pair in zip(x.shape, each, strict=True))
    is_same = all(size == 1 and other.role in APART for size, other in shared if other.to == fate.to)
    return Rows(fate.to, run) if is_same else None
