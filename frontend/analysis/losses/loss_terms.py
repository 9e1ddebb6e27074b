"""What becomes of each term of a loss when batches are joined, by accumulation or among ranks.

It reads the Graph, so the answer is the same at every size of the batch, as the ranks need it to be.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from ....ir.state.ranks import COUNT, DIVISOR, LABELS, MEAN, PENALTY, RATIO, SUM, WEIGHT
from ....ir.support.errors import GraphError
from ....ir.support.origins import describe
from ...graph import Graph
from ...tensor import Tensor
from .loss_forms import LossForms, Term, Use, cause

_REMEDY = (
    'Pass reduction="mean" to the build if batches should count by their samples, '
    'or reduction="sum" if their losses add up'
)


@dataclass
class LossTerms:
    """The kinds of `term` that lowering puts on `nodes` and on `uses`, and the `divisors` that may be 0."""

    nodes: defaultdict[Tensor, list[str]] = field(default_factory=lambda: defaultdict(list))
    uses: dict[Use, str] = field(default_factory=dict)
    divisors: set[Use] = field(default_factory=set)


def label_counts(graph: Graph, loss: Tensor, trained: Collection[str], training: bool) -> LossTerms:
    """For a batch that is joined with no other: all that is needed to get by one that has no labels."""
    return _labels(LossForms(graph, loss, trained, training, by_size=False), loss)


def loss_terms(
    graph: Graph, loss: Tensor, trained: Collection[str], accumulates: bool, reduction: str | None = None
) -> LossTerms:
    """Refuses a loss whose batches it cannot weight exactly, unless `reduction` says how."""
    forms = LossForms(graph, loss, trained, True, by_size=False)
    found = _labels(forms, loss)
    sized = LossForms(graph, loss, trained, True, by_size=True)
    if len(sized.rows.names) > 1 or len({term.key for term in sized.terms[loss] if term.batched}) == 1:
        forms = sized
    terms = forms.terms[loss]
    problem = _unproved(forms, loss) or (_unequal(forms, loss) if accumulates else None)
    if problem and not reduction:
        joined = "accumulated batches" if accumulates else "the ranks' batches"
        raise GraphError(f"cannot tell how to weight {joined}, since {problem[0]}. {_REMEDY}\n  {problem[1]}")
    kinds = set(map(_kind, terms)) - {PENALTY}
    if reduction and (problem or (SUM in kinds) != (reduction == SUM)):
        _mark(found, forms, loss, lambda term: PENALTY if _kind(term) == PENALTY else reduction)
        return found
    counts = [count for term in terms for count in term.counts]
    if kinds == {RATIO} and len({t.key for t in terms if t.batched}) == 1 and not counts[0].guarded:
        found.nodes[min((count.total for count in counts), key=lambda x: x._number)].append(WEIGHT)
        return found
    _mark(found, forms, loss, _kind)
    for count in counts:
        found.uses[count.use] = DIVISOR
        found.nodes[count.total].append(COUNT)
    return found


def _labels(forms: LossForms, loss: Tensor) -> LossTerms:
    terms = forms.terms[loss]
    ratios = [term for term in terms if _kind(term) == RATIO]
    counts = [count for term in ratios for count in term.counts]
    found = LossTerms(divisors={count.use for count in counts})
    if len(ratios) == sum(term.batched for term in terms):
        # A sum need not be zero where its count is: a detector's false alarms, over the objects that it had.
        sums = (forms.args(node)[0] for node, _ in found.divisors if node is not None)
        scalars = {x for x in sums if x in forms.rows.batched and x._type.size == 1}
        for node in scalars | {count.total for count in counts}:
            found.nodes[node].append(LABELS)
    return found


def _kind(term: Term) -> str | None:
    if term.opaque or term.power not in (0, 1):
        return None
    if term.counts:
        return RATIO if term.power == 0 else None
    if not term.batched:
        return PENALTY if term.power == 0 else None
    return SUM if term.power else MEAN


def _unproved(forms: LossForms, loss: Tensor) -> tuple[str, str] | None:
    if loss in forms.rows.axis and forms.terms[loss][0].power == 0:
        return "the loss neither adds up nor averages its batch of one", describe(loss._origin)
    for term in forms.terms[loss]:
        if _kind(term) is None:
            operator, origin = term.opaque or cause(loss)
            return f"this {operator} gives no sum or mean over the batch", describe(origin)
        if term.doubt and term.batched:
            problem = "a number that scales the loss may be the batch's size (a named size leaves no doubt)"
            return problem, describe(term.doubt.origin)
    return None


def _unequal(forms: LossForms, loss: Tensor) -> tuple[str, str] | None:
    """One total of the gradients can be divided by one number only. Ranks exchange their counts first."""
    divisors = {(_kind(term), term.key) for term in forms.terms[loss] if term.batched}
    if len(divisors) <= 1 or (not forms.rows.names and {kind for kind, _ in divisors} == {SUM, MEAN}):
        return None
    return "the loss's terms are divided by different counts", describe(loss._origin)


def _mark(found: LossTerms, forms: LossForms, loss: Tensor, kind: Callable[[Term], str | None]) -> None:
    """Each of the largest parts of the loss whose terms are of one kind."""
    pending: list[tuple[Use, Tensor]] = [((None, 0), loss)]
    seen = set()
    while pending:
        use, node = pending.pop()
        first, *others = {kind(term) for term in forms.terms[node]}
        if not others:
            assert first
            found.uses[use] = first
        elif node not in seen:
            seen.add(node)
            pending += [((node, place), forms.args(node)[place]) for place in forms.parts[node]]
