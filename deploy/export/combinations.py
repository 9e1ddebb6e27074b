"""The sizes that a module's plans are built for, from `sizes=`, `bounds=` and what a Session has run."""

import itertools
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...frontend.bounded.survey import NeedsExactSizes, Survey
from ...frontend.sizes import Size, names_in
from ...ir.support.checks import check_name, one_or_several, whole_number
from ...ir.support.errors import InputError
from ...ir.types import MAX_INDEX
from ...train.build.bounds import Bounds, GivenBounds, next_bound
from .signature import Signature

log = logging.getLogger("gradkiln")

DEFAULT_BATCHES = (1, 8, 32)
MOST_VARIANTS = 256
# Of the sizes that a Session has run at, only the latest get exact plans.
_MOST_RECENT = 8

Sizes = Mapping[str, int | Iterable[int]] | Sequence[Mapping[str, int | Iterable[int]]]


class Combination(NamedTuple):
    """The sizes of one plan. Those that its `survey` names are bounds."""

    sizes: dict[str, int]
    survey: Survey | None = None

    @property
    def bounded(self) -> list[str]:
        return self.survey.names if self.survey else []


class _Choice(NamedTuple):
    value: int
    is_bound: bool = False
    is_stated: bool = True


class Combinations:
    """`inherited` are a Session's bounds, and `seen` the sizes that it has run at, the latest last.

    found        the plans to build
    exact_sizes  for each name that has exact plans in place of a bound, the operator that needs them
    """

    def __init__(
        self,
        signature: Signature,
        sizes: Sizes | None = None,
        bounds: GivenBounds = None,
        inherited: Bounds | None = None,
        seen: Iterable[Mapping[str, int]] = (),
    ) -> None:
        self._signature, graph = signature, signature.graph
        self._names = signature.size_names
        self._asked, self._inherited = Bounds(graph, bounds), inherited or Bounds(graph, "exact")
        self._mentioned: Collection[str] = self._names if isinstance(bounds, str) else bounds or ()
        self._seen = [{name: each[name] for name in self._names if name in each} for each in seen]
        self._found: dict[tuple[Any, ...], Combination] = {}
        self.exact_sizes: dict[str, str] = {}
        for group in self._groups(sizes):
            for choices in self._choices(group):
                self._add(choices)
        self.found = list(self._found.values())
        if not self.found:
            raise InputError(f"give the sizes to build for (sizes=): {'; '.join(self.exact_sizes.values())}")
        for name, why in self.exact_sizes.items():
            log.warning("the module takes %r only at the values that it is built for: %s", name, why)

    def _groups(self, sizes: Sizes | None) -> Sequence[Mapping[str, Any]]:
        groups: Any = [{}] if sizes is None else [sizes] if isinstance(sizes, Mapping) else sizes
        if not (
            isinstance(groups, Sequence) and groups and all(isinstance(each, Mapping) for each in groups)
        ):
            raise InputError(f"sizes takes {{name: values}}, such as {{'batch': [1, 32]}}, but got {sizes!r}")
        known = sorted(set().union(*(names_in(x.shape) for x in self._signature.graph.inputs.values())))
        for name in itertools.chain(*groups):
            if not known:
                raise InputError(
                    f"the graph has no named size, so {name!r} cannot be chosen: "
                    f"declare it in an input's shape, as in [{name!r}, 784]"
                )
            check_name(name, known, "named size")
        return groups

    def _choices(self, group: Mapping[str, Any]) -> Iterator[dict[str, _Choice]]:
        """Every combination, but automatic bounds only as they were met together, and all at their top."""
        listed = {name: self._listed(name, group) for name in self._names}
        climbing = {name: self._rungs(name) for name, choices in listed.items() if not choices}
        met = [
            tuple(rungs[each[name]] for name, rungs in climbing.items())
            for each in self._seen
            if climbing.keys() <= each.keys()
        ]
        top = tuple(max(rungs.values()) for rungs in climbing.values())
        for choices in itertools.product(*filter(None, listed.values())):
            given = dict(zip((name for name in listed if name not in climbing), choices, strict=True))
            for rungs in sorted({*met, top}):
                chosen = given | dict(zip(climbing, rungs, strict=True))
                yield {name: chosen[name] for name in self._names}

    def _listed(self, name: str, group: Mapping[str, Any]) -> list[_Choice]:
        """Empty for a name whose bounds are automatic, and follow the values that it was seen with."""
        values, is_asked = _values(name, group[name]) if name in group else [], name in self._mentioned
        source = self._asked if is_asked else self._inherited
        stated = source.stated if is_asked or not values else {}
        bounds = _values(name, stated[name]) if stated.get(name) else []
        if name == self._signature.batch:
            return [_Choice(rows) for rows in values + bounds or DEFAULT_BATCHES]
        if values or bounds:
            if name in stated and not bounds:
                bounds = [next_bound(value) for value in values]
            return [
                *map(_Choice, values),
                *(_Choice(bound, bound > 1, bool(stated[name])) for bound in bounds),
            ]
        if not (recent := [each[name] for each in self._recent([name])]):
            raise InputError(self._missing(name))
        # A size that never changed need not pay for a bound.
        if name in stated and (is_asked or len(recent) > 1):
            return []
        return [*map(_Choice, sorted(recent))]

    def _rungs(self, name: str) -> dict[int, _Choice]:
        """By each value seen: the ladder's bound for the largest, or the half or quarter that holds it."""
        values = {each[name] for each in self._seen if name in each}
        top = next_bound(max(values))
        rungs = [_Choice(bound, bound > 1, False) for bound in (top // 4, top // 2, top)]
        return {value: next(rung for rung in rungs if rung.value >= value) for value in values}

    def _recent(self, names: Collection[str]) -> list[dict[str, int]]:
        having = (each for each in reversed(self._seen) if all(name in each for name in names))
        distinct = dict.fromkeys(tuple(each[name] for name in names) for each in having)
        return [dict(zip(names, values, strict=True)) for values in list(distinct)[:_MOST_RECENT]]

    def _missing(self, name: str) -> str:
        has_loss = any(output.shape in ((), (1,)) for output in self._signature.output_tensors)
        advice = ". If one output is a loss, choose the others (outputs= or --outputs)" * has_loss
        return (
            f"give the values of the size {name!r} to build for (sizes= or --size), or its bound (bounds= or "
            f"--bounds). No other can be served, because {self._signature.interactions[name]}{advice}"
        )

    def _add(self, choices: Mapping[str, _Choice]) -> None:
        """Where a bound cannot be had, or leaves out recent sizes, those get exact plans as in a Session."""
        sizes = {name: choice.value for name, choice in choices.items()}
        wanted = [name for name, choice in choices.items() if choice.is_bound]
        if (key := (*sizes.values(), *sorted(wanted))) in self._found:
            return
        survey = self._survey(sizes, wanted)
        lost = [name for name in wanted if not (survey and name in survey.names)]
        if not lost:
            self._found[key] = Combination(sizes, survey)
            if len(self._found) > MOST_VARIANTS:
                raise InputError(f"a module holds at most {MOST_VARIANTS} combinations of sizes")
        exact = (
            [{name: sizes[name] for name in lost}] if lost and all(choices[n].is_stated for n in lost) else []
        )
        for recent in self._recent(lost or wanted) if wanted else ():
            is_within = all(value <= sizes[name] for name, value in recent.items())
            if is_within and (lost or not (survey and survey.serves(sizes | recent))):
                exact.append(recent)
        for each in exact:
            self._add({**choices, **{name: _Choice(value) for name, value in each.items()}})

    def _survey(self, sizes: Mapping[str, int], wanted: Sequence[str]) -> Survey | None:
        """With all the names that are wanted at run time, or else with as many as the graph allows."""
        if not wanted:
            return None
        found = self._try_survey(sizes, wanted)
        if isinstance(found, Survey):
            return found
        survey = None
        for name in wanted:
            found = self._try_survey(sizes, [*(survey.names if survey else ()), name])
            if isinstance(found, Survey):
                survey = found
            else:
                self.exact_sizes.setdefault(name, found)
        return survey

    def _try_survey(self, sizes: Mapping[str, int], names: Sequence[str]) -> Survey | str:
        try:
            survey = Survey(self._signature.graph, self._signature.output_tensors, False, sizes, names)
        except NeedsExactSizes as why:
            return why.brief
        # Lowering for exact sizes says what is wrong with them.
        if any(not isinstance(size, Size) for size, _ in survey.conditions):
            return "the graph is wrong at the other sizes"
        return survey


def _values(name: str, given: Any) -> list[int]:
    listed = itertools.islice(one_or_several(given), MOST_VARIANTS + 1)
    values = [whole_number(n, f"the size {name!r}", 1) for n in listed]
    if not values or max(values) > MAX_INDEX:
        raise InputError(f"the size {name!r} needs values from 1 to {MAX_INDEX:,}")
    return sorted(values)
