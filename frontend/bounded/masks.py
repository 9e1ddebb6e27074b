"""Which float tensors are set to zero beyond the true sizes, where they are made.

Anything may stand beyond the true sizes, in a value or in its gradient. So what is summed over such an axis
is masked first, and a mask on a value masks its gradient too. The sums that only autodiff will make, as for
a weight's gradient, are provided for here, so that no pass has to know of run-time sizes.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from ...ir.ops import OPS, Kind
from ...ir.ops.axes import APART, Role
from ..tensor import Tensor
from .layouts import varies, varying_axes
from .survey import Survey

# Each element of their result beyond the true sizes is one such of their operand.
_KEEP_ZEROS = ("alias", "by_mode", "required", "stop_gradient", "transpose")
# What they pass to an operand is the result's own gradient.
_LINEAR = ("add", "sub", "where")


def _is_carry(node: Tensor) -> bool:
    return node._op == "loop_operand" and node._attrs["place"] < node._args[0]._attrs["carries"]


class Masks:
    """active  the nodes that may get a gradient
    masked  those whose value is masked
    zero    those that hold zeros beyond the true sizes: the masked ones, and views of them
    spared  the products, and their reshapes, whose whole gradient comes from a masked sum, as under a bias
    spread  by node, the places of the operands that are broadcast along a varying axis, and masked then
    carried by a loop's start, the places of the carries that are masked before they reach a trip
    """

    def __init__(self, survey: Survey, trained: Collection[Tensor]) -> None:
        self._survey = survey
        self.active = {*trained, *(survey.operands[node][1] for node in survey.nodes if node._op == "grad")}
        for node in survey.nodes:
            follows = node.dtype == "float32" and node._op != "stop_gradient"
            # A carry also follows from the body's later nodes.
            if follows and (_is_carry(node) or not self.active.isdisjoint(survey.operands[node])):
                self.active.add(node)
        # A second derivative runs forward from the target, so it misses a mask that was applied up to there.
        self.masked = {x for x in survey.nodes if x._op == "grad" and varying_axes(survey.layouts[x])}
        self.zero = set(self.masked)
        self.spread: dict[Tensor, list[int]] = {}
        self.carried: defaultdict[Tensor, set[int]] = defaultdict(set)
        self._read_as_zeros: set[Tensor] = set()
        for node in survey.fates:
            self._visit(node)
        self.spared = set(self._under_masked_sums())
        self.masked -= self.spared
        self.zero -= self.spared

    def _visit(self, node: Tensor) -> None:
        survey, kind = self._survey, OPS[node._op].kind if node._op in OPS else Kind.MARKER
        given, fates = survey.operands[node], survey.fates[node]
        varying = set(varying_axes(survey.layouts[node]))
        # The operands whose gradient gathers from several places along a varying axis.
        gathering = [
            place
            for place, x in enumerate(given)
            if node in self.active
            and x in self.active
            and not varying <= {fate.to for fate in fates[place] if fate.role is Role.KEPT}
        ]
        if kind is Kind.POINTWISE and node._op not in _LINEAR:
            self.spread[node] = gathering
        elif gathering and kind is not Kind.MARKER and node._op not in ("concat", "place"):
            self.masked.add(node)
            self.zero.add(node)
        if kind in (Kind.CONTRACTION, Kind.ATTENTION):
            sums_forward = any(
                fate.role not in APART and varies(axis)
                for each, layout in zip(fates, survey.wanted[node], strict=True)
                for fate, axis in zip(each, layout, strict=True)
            )
            for x in given if sums_forward or gathering else ():
                self._clear(x)

    def _under_masked_sums(self) -> Iterator[Tensor]:
        survey = self._survey
        uses = Counter([*survey.roots, *(x for node in survey.nodes for x in survey.operands[node])])
        for total in (node for node in survey.nodes if node._op == "add" and node in self.masked):
            for path in ([x] for x in survey.operands[total] if x.shape == total.shape):
                while (x := path[-1])._op == "reshape" and uses[x] == 1:
                    path.append(survey.operands[x][0])
                is_product = x._op in OPS and OPS[x._op].kind is Kind.CONTRACTION
                if is_product and uses[x] == 1 and x not in self._read_as_zeros:
                    yield from path

    def _clear(self, x: Tensor) -> None:
        self._read_as_zeros.add(x)
        if x.dtype != "float32" or not varying_axes(self._survey.layouts[x]) or x in self.zero:
            return
        self.zero.add(x)
        # At the source the mask joins the kernel that stores it, and serves all its views.
        if self._is_view(x):
            self._clear(self._survey.operands[x][0])
        elif _is_carry(x):
            self.carried[x._args[0]].add(x._attrs["place"])
        else:
            self.masked.add(x)

    def _is_view(self, x: Tensor) -> bool:
        survey = self._survey
        if x._op in _KEEP_ZEROS:
            return True
        if x._op not in ("reshape", "broadcast_to", "slice"):
            return False
        source = survey.layouts[survey.operands[x][0]]
        if x._op == "reshape":
            return bool(varying_axes(source))
        kept = {fate.to for fate in survey.fates[x][0] if fate.role is Role.KEPT}
        return kept.issuperset(varying_axes(survey.layouts[x]))
