"""Whether one plan can serve a range of sizes, and each tensor's layout in it. No compiler is imported."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import Any

from ...ir.ops import OPS, Kind
from ...ir.ops.axes import APART, Fates, Role, elementwise
from ...ir.support.errors import ShapeError
from ...ir.support.origins import describe
from ...ir.types import MAX_INDEX, TensorType
from ..analysis import size_info
from ..analysis.ranges import Range, Ranges
from ..analysis.traversal import live_operands, lowered, source_of
from ..arguments import check_extent
from ..graph import Graph
from ..operators.loops import LOOP_NODES
from ..recorder import known_values
from ..sizes import Dim, Dims, Size, grows, least, name_of, names_in, resolve, substitute
from ..tensor import Tensor
from .layouts import Axis, Layout, plain, regrouped, varies, varying_axes

# The operators that may do more with a varying axis than keep it: each has a rule in rules.py.
_WITH_RULES = (
    *("reshape", "slice", "place", "concat", "take", "gather", "scatter_add", "windows"),
    *("sum", "max", "min", "cumsum", "running", "recurrence", "sort", "search"),
    *("matmul", "conv2d", "conv2d_input_grad", "attention"),
)
# Of those, the ones that know what to do with an axis that the operator table calls mixed.
_SORTS_AND_SCANS = ("sort", "search", "cumsum", "recurrence")
_MAY_VARY = ("shape", "size", "count", "starts", "value", "length", "low", "high", "positive")
# They pass gradients to each other, so all agree on plain axes.
_CUSTOM = ("custom", "joint", "incoming", "rule")
# Lowering has its own rules for these on integers of two words, which know nothing of run-time sizes.
_NOT_ON_LONGS = ("max", "min", "running", "divided")


class NeedsExactSizes(Exception):
    """It says which operator does, and where. `brief` says so without quoting the user's source."""

    def __init__(self, message: str, brief: str = "") -> None:
        super().__init__(message)
        self.brief = brief or message


class Survey:
    """Of the nodes that `roots` need, built at `sizes`, of which those of `bounded` are only bounds.

    layouts     of each node
    wanted      the layouts in which each node takes its operands
    conditions  the ranges that sizes must lie in, each with the first node that needs it: what lowering
                would check at exact sizes, and what the bounds must hold
    """

    def __init__(
        self,
        graph: Graph,
        roots: Sequence[Tensor],
        training: bool,
        sizes: Mapping[str, int],
        bounded: Container[str],
    ) -> None:
        self.sizes, self.names = sizes, sorted(name for name in sizes if name in bounded)
        exact = {name: size for name, size in sizes.items() if name not in bounded}
        self.free = functools.cache(functools.partial(substitute, sizes=exact))
        self.padded = functools.cache(functools.partial(resolve, sizes=sizes))
        self.roots, self.nodes, self._graph = roots, lowered(graph, roots, training), graph
        live = set(self.nodes)
        self.operands = {node: live_operands(graph, node, training, live) for node in self.nodes}
        self.layouts: dict[Tensor, Layout] = {}
        self.wanted: dict[Tensor, list[Layout]] = {}
        self.fates: dict[Tensor, Fates] = {}
        self.conditions: dict[tuple[Dim, Range], Tensor] = {}
        ranges = Ranges(graph, sizes, self.span)
        for node in self.nodes:
            self._node = node
            try:
                ranges.follow(node, self.operands[node])
                self._visit(node, any(map(ranges.is_long, (node, *self.operands[node]))))
            except (NeedsExactSizes, ShapeError) as why:
                message = f"{node._operator or node._op} {why}, {describe(node._origin)}"
                raise NeedsExactSizes(message, f"{size_info.called(node)} {why}") from None

    def serves(self, sizes: Mapping[str, int]) -> bool:
        """Where it does not, the graph is usually wrong at those sizes, and an exact plan says why."""
        try:
            return all(span.holds(resolve(size, sizes)) for size, span in self.conditions)
        except ShapeError:
            return False

    def outgrown(self, sizes: Mapping[str, int]) -> str | None:
        """Why it does not serve sizes at which the graph may well be right, as with a length of `9 - n`."""
        with contextlib.suppress(ShapeError):
            for (size, span), node in self.conditions.items():
                if resolve(size, sizes) > span.high > 0:
                    problem = f"has the size {size}, which can be larger than at the bounds"
                    return f"{node._operator or node._op} {problem}, {describe(node._origin)}"
        return None

    def shape(self, node: Tensor) -> Dims:
        return () if 0 in node.shape else self.free(node.shape)

    def attrs(self, node: Tensor) -> dict[str, Any]:
        return {key: self.free(value) if names_in(value) else value for key, value in node._attrs.items()}

    def span(self, size: Dim) -> Range:
        """What a size that is used as a number can be."""
        free, at_bounds = self.free(size), self.padded(size)
        if grows(free):
            span = Range(least(free), at_bounds)
        else:
            most = max(abs(at_bounds), abs(resolve(free, dict.fromkeys(self.names, 1))), *self.sizes.values())
            span = Range(-most, most)
        if isinstance(free, Size) and span.largest_size > MAX_INDEX:
            raise NeedsExactSizes(f"counts to {free}, which does not fit in 32 bits")
        self._allow(free, *span)
        return span

    def _allow(self, size: Dim, low: float, high: float = math.inf) -> None:
        if isinstance(size, Size) or not low <= size <= high:
            self.conditions.setdefault((size, Range(low, high)), self._node)

    def _visit(self, node: Tensor, has_longs: bool) -> None:
        op, shape, attrs, given = node._op, self.shape(node), self.attrs(node), self.operands[node]
        check_extent(self.padded(shape))
        self._note_conditions(node, shape, attrs)
        held = self.wanted[node] = [self.layouts[x] for x in given]
        self.layouts[node] = plain(shape)
        if op in LOOP_NODES:
            self.wanted[node] = [plain(self.shape(x)) for x in given]
            return
        varying = [key for key, value in attrs.items() if names_in(value)]
        if not (varying or varies(shape) or any(map(varying_axes, held))):
            return
        if op == "resampling_table" or not set(varying) <= set(_MAY_VARY):
            raise NeedsExactSizes("is worked out for each size")
        is_plain = all(name_of(size) for size in shape if isinstance(size, Size))
        if op == "input" and not (is_plain or attrs.get("has_room")):
            raise NeedsExactSizes("has an axis whose size is computed from others")
        if has_longs and op in _NOT_ON_LONGS:
            raise NeedsExactSizes("works on integers of 64 bits")
        if op == "grad":
            self.layouts[node] = held[1]
        elif op in _CUSTOM:
            self.wanted[node] = [plain(self.shape(x)) for x in given]
        elif op == "reshape":
            same_memory = self.padded(math.prod(shape)) == self.padded(math.prod(self.shape(given[0])))
            self.layouts[node] = (same_memory and regrouped(held[0], shape)) or plain(shape)
        elif given:
            self._follow_axes(node, shape, attrs)

    def _follow_axes(self, node: Tensor, shape: Dims, attrs: dict[str, Any]) -> None:
        op, given = node._op, self.operands[node]
        result, types = TensorType(shape), [TensorType(self.shape(x), x.dtype) for x in given]
        fates = OPS[op].fates(result, types, attrs) if op in OPS else elementwise(result, *types)
        if op == "write_state":
            fates[1] = ()
        self.fates[node], wanted = fates, [list(self.layouts[x]) for x in given]
        # Axes that meet, by the result's axis or by the group that is summed over.
        meeting: dict[tuple[bool, int | None], list[tuple[int, int]]] = defaultdict(list)
        for place, each in enumerate(fates):
            for axis, (role, to, group) in enumerate(each):
                if not varies(wanted[place][axis]):
                    continue
                if role not in APART and (
                    op not in _WITH_RULES or (role is Role.MIXED and op not in _SORTS_AND_SCANS)
                ):
                    raise NeedsExactSizes(f"mixes the elements along an axis of {types[place].shape[axis]}")
                # The attention operator draws its dropout by position.
                if role not in (Role.KEPT, Role.REDUCED) or (attrs.get("dropout") and axis > 1):
                    wanted[place][axis] = (types[place].shape[axis],)
                if role is Role.KEPT or (role is Role.REDUCED and len(given) > 1):
                    meeting[role is Role.KEPT, to if role is Role.KEPT else group].append((place, axis))
        layout = list(plain(shape))
        for (is_kept, to), members in meeting.items():
            # The largest operand stays as it is.
            options = [(self.padded(types[place].size), wanted[place][axis]) for place, axis in members]
            chosen: Axis = max(options, key=lambda option: (option[0], len(option[1])))[1]
            for place, axis in members:
                wanted[place][axis] = chosen
            if is_kept and to is not None:
                layout[to] = chosen
        self.layouts[node], self.wanted[node] = tuple(layout), [tuple(each) for each in wanted]
        moves = self.wanted[node] != [self.layouts[x] for x in given]
        is_pointwise = op in OPS and OPS[op].kind in (Kind.POINTWISE, Kind.MARKER)
        if moves and is_pointwise and node.dtype != "float32" and self._graph._must_fit:
            raise NeedsExactSizes("joins imported integers whose axes were merged in different ways")

    def _note_conditions(self, node: Tensor, shape: Dims, attrs: dict[str, Any]) -> None:
        for size in shape:
            self._allow(size, 1, self.padded(size))
        given = self.operands[node]
        match node._op:
            case "reshape":
                self._allow(math.prod(shape) - math.prod(self.shape(given[0])), 0, 0)
            case "required":
                self._allow(attrs["positive"], 1)
            case "full" if isinstance(attrs["value"], Size):
                self.span(attrs["value"])
            case "slice":
                spans = zip(self.shape(given[0]), attrs["starts"], attrs["steps"], shape, strict=True)
                for size, start, step, count in spans:
                    for end in start, start + step * (count - 1):
                        self._allow(end, 0)
                        self._allow(size - end, 1)
            case "checked" if (known := known_values(source_of(self._graph, given[0]))) is not None:
                if (ids := known[known != attrs["ignore"]]).size:
                    self._allow(int(ids.min()) - attrs["low"], 0)
                    self._allow(attrs["high"] - int(ids.max()), 1)
