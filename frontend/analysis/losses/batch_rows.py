"""Which of a graph's values depend on the batch, and which of those still have a row for each sample."""

import math
from collections.abc import Callable, Sequence

from ....ir.ops import OPS, Kind
from ....ir.ops.axes import Role
from ...sizes import Dim, names_in
from ...tensor import Tensor
from ..loops import passed_on
from ..traversal import fates

LOSSES = ("cross_entropy_loss", "bce_loss", "bce_with_logits_loss", "mse_loss", "l1_loss")
# The operators whose divisions of a sum are by its number of elements.
MEANS = ("mean", "mean_all", "var", "batch_norm", "group_norm", "layer_norm", "rms_norm", *LOSSES)
# An axis of size 1 that these reduce leaves no node but a reshape.
REDUCERS = ("sum", "sum_all", *MEANS)
# Where these mix rows, as attention or a convolution of one group for each sample, that is the model's doing.
_MODEL_MIXES = (Kind.ATTENTION, Kind.CONTRACTION, Kind.MARKER)


class BatchRows:
    """sizes    the inputs' first sizes: the batch's, and others where inputs have rows of their own
    names    those in `sizes`. With none, the rows are followed from node to node
    batched  the nodes that depend on the batch
    axis     where those of them that still have rows hold them
    """

    def __init__(self, nodes: Sequence[Tensor], args: Callable[[Tensor], tuple[Tensor, ...]]) -> None:
        self._args = args
        sources = [x for x in nodes if x._op == "input" and x.shape]
        sources = sources or [x for x in nodes if x._op == "random" and x.shape]
        named = [x for x in sources if names_in(x.shape[0])]
        sources = named or [x for x in sources if x.shape[0] != 1] or sources
        self.sizes: tuple[Dim, ...] = tuple({x.shape[0] for x in sources})
        self.names = names_in(self.sizes)
        drawn = [x for x in nodes if x._op == "random" and x.shape and x.shape[0] in self.sizes]
        self.axis = dict.fromkeys(sources + drawn, 0)
        self.batched = set(self.axis)
        self._ends = {node._args[0]: node for node in nodes if node._op == "loop_end"}
        # A carry that starts without rows may get them from a trip, and hand them to another on the next.
        known = 0
        self._visit(nodes)
        while self._ends and known < (known := len(self.axis)):
            self._visit(nodes)

    def _visit(self, nodes: Sequence[Tensor]) -> None:
        args = self._args
        for node in nodes:
            axis = self._named_axis(node) if self.names else self._follow(node, args(node))
            if axis is not None and not self._runs_over_rows(node, args(node)):
                self.axis[node] = axis
            if axis is not None or not self.batched.isdisjoint(args(node)):
                self.batched.add(node)

    def _named_axis(self, node: Tensor) -> int | None:
        return next((n for n, size in enumerate(node.shape) if names_in(size) & self.names), None)

    def _follow(self, node: Tensor, args: tuple[Tensor, ...]) -> int | None:
        if node._op in ("loop_operand", "loop_result"):
            x, more = passed_on(node, self._args)
            if node._op == "loop_operand" and not more and x not in self.axis:
                x = self._args(self._ends[node._args[0]])[1 + node._attrs["place"]]
            return self.axis[x] + more if x in self.axis and self.axis[x] + more >= 0 else None
        arg = next((x for x in args if x in self.axis), None)
        if arg is None or not node.shape:
            return None
        axis, rank = self.axis[arg], len(node.shape)
        if node._op == "reshape":
            before = math.prod(arg.shape[:axis])
            places = [n for n in range(rank) if math.prod(node.shape[:n]) == before]
            if arg.shape[axis] == 1 and node._operator in REDUCERS:
                return next((n for n in places if node.shape[n] == 1), None)
            return next((n for n in places if node.shape[n] != 1 or 1 in self.sizes), 0)
        if node._op.startswith("conv2d") and axis == 1:
            return axis  # An image that came without a batch axis has its channels for rows.
        table = fates(node, args)
        for fate in (each[self.axis[x]] for x, each in zip(args, table, strict=True) if x in self.axis):
            if fate.role is not Role.REDUCED and fate.to is not None:
                return fate.to
        # Rows that are looked up or scattered stand where the ids put them.
        return next((min(n, rank - 1) for n, fate in enumerate(table[0]) if fate.role is Role.INDEXED), None)

    def _runs_over_rows(self, node: Tensor, args: tuple[Tensor, ...]) -> bool:
        """As a running sum does, whose rows grow with the batch."""
        if node._op not in OPS or OPS[node._op].kind in _MODEL_MIXES:
            return False
        table = zip(args, fates(node, args), strict=True)
        return any(
            each[self.axis[x]].role in (Role.ORDERED, Role.MIXED) for x, each in table if x in self.axis
        )
