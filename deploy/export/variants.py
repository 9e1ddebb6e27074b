"""What a module must know of each plan, to run it with no graph: its shapes, its ids and its conditions."""

import itertools
import math
from collections.abc import Iterator, Sequence

from ...frontend.analysis import fault_info, size_info
from ...frontend.bounded.survey import Survey
from ...frontend.sizes import Dim, grows, least, names_in, resolve, terms_of
from ...ir.plan import ExecutionPlan
from ...ir.support.errors import ShapeError
from ..module.contents import Condition, IdRange, RunTimeSizes, Variant
from ..module.formulas import NUMBERS, Formula, formula_of, is_well_formed, value_of
from .combinations import Combination
from .signature import Signature

# Up to so many combinations of sizes, a condition is tried at each, and left out if it never fails.
_MOST_TRIED = 4096


def variant_of(signature: Signature, combination: Combination, plan: ExecutionPlan) -> Variant:
    sizes, survey = combination
    inputs, outputs = (
        tuple(size_info.tensor_type(x, sizes).shape for x in side)
        for side in (signature.input_tensors, signature.output_tensors)
    )
    numbers = {tensor: n for n, tensor in enumerate(signature.input_tensors)}
    checks = fault_info.id_ranges(signature.graph, signature.output_tensors)
    named = dict.fromkeys(
        IdRange(numbers[source], **limits) for source, limits in checks if source in numbers
    )
    ids = tuple(each._replace(low=resolve(each.low, sizes), high=resolve(each.high, sizes)) for each in named)
    run_time = _run_time_sizes(signature, survey, list(named)) if survey else RunTimeSizes()
    return Variant(sizes | signature.fixed_batch, inputs, outputs, ids, plan, run_time)


def _run_time_sizes(signature: Signature, survey: Survey, ids: Sequence[IdRange]) -> RunTimeSizes:
    def formula(size: Dim) -> Formula:
        found = formula_of(survey.free(size), survey.names)
        fits = all(token in NUMBERS for token in found if isinstance(token, int))
        if not (fits and is_well_formed(found, len(survey.names))):
            raise ShapeError(f"a module cannot work out the size {size} when it runs: export exact sizes")
        return found

    needs: dict[Formula, str] = {}
    for margin, need in _conditions(survey):
        needs.setdefault(formula(margin), need)
    return RunTimeSizes(
        tuple(survey.names),
        tuple(tuple(map(formula, x.shape)) for x in signature.output_tensors),
        tuple((formula(each.low), formula(each.high)) for each in ids),
        tuple(Condition(*each) for each in needs.items()),
    )


def _conditions(survey: Survey) -> Iterator[tuple[Dim, str]]:
    """Those that sizes from 1 to the bounds could break, each as a size that must not be negative."""
    # A traced module's own words say more than those of the first operator that would fail.
    ordered = sorted(survey.conditions.items(), key=lambda each: not size_info.stated_need(each[1]))
    for (size, (low, high)), node in ordered:
        for margin in (size - low, high - size) if high < math.inf else (size - low,):
            if not _always_holds(survey, margin):
                need = size_info.stated_need(node) or _worded(margin)
                yield margin, f"{size_info.called(node)} {need}"


def _always_holds(survey: Survey, margin: Dim) -> bool:
    if least(margin) >= 0 or (grows(-margin) and survey.padded(margin) >= 0):
        return True
    names = sorted(names_in(margin))
    if math.prod(survey.sizes[name] for name in names) > _MOST_TRIED:
        return False
    formula, spans = formula_of(margin, names), (range(1, survey.sizes[name] + 1) for name in names)
    values = (value_of(formula, sizes) for sizes in itertools.product(*spans))
    return all(value is not None and value >= 0 for value in values)


def _worded(margin: Dim) -> str:
    spare = terms_of(margin).get((), 0)
    if grows(spare - margin):
        return f"needs {spare - margin} to be at most {spare}"
    return f"needs {margin - spare} to be at least {-spare}"
