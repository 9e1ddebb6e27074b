"""A graph whose sizes keep changing: one trace with those sizes named, and a plan for each set of bounds."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ....frontend.analysis.graph_info import output_tensors
from ....frontend.bounded.survey import NeedsExactSizes, Survey
from ....frontend.importers.pytorch.dynamo.captured import Captured
from ....frontend.importers.pytorch.dynamo.region import Region, read_region
from ....frontend.importers.pytorch.dynamo.resizing import survey_at
from ....frontend.importers.pytorch.dynamo.sizes import Naming, SymbolicAxes
from ....ir.support.errors import GraphError
from ...build.bounds import next_bound
from ..sizes import Spread
from .compiled import Compiled, Passes

log = logging.getLogger("gradkiln")

_MOST_REGIONS = 64


class _Bounded:
    """A region with named sizes, and what has been made of it for each set of bounds."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self._surveys: dict[tuple[int, ...], Survey] = {}
        self._passes: dict[tuple[int, ...], Passes] = {}

    def passes(self, sizes: Mapping[str, int]) -> Passes:
        bounds = {name: next_bound(size) for name, size in sizes.items()}
        if (key := tuple(bounds.values())) not in self._surveys:
            graph = self.region.graph
            self._surveys[key] = Survey(graph, output_tensors(graph), True, bounds, bounds)
        if not self._surveys[key].serves(sizes):
            raise NeedsExactSizes(f"the plan for {bounds} does not hold at {sizes}")
        if key not in self._passes:
            self._passes[key] = Passes(self.region, bounds)
        return self._passes[key]


class Ragged:
    """`why_exact` is the latest reason that sizes could not share a plan."""

    def __init__(self, captured: Captured) -> None:
        self._captured, self._symbolic, self.why_exact = captured, SymbolicAxes(captured), ""
        self._spread = Spread({name: set() for name in self._symbolic.names.values()})
        self._regions: list[tuple[Any, _Bounded]] = []
        self._failures, self.traces = Counter[tuple[str, ...]](), 0

    def compiled(self, inputs: Sequence[Any], numbers: Mapping[Any, Any]) -> Compiled | None:
        """For a call at new sizes, or None if those are to have plans of their own."""
        sizes = self._ragged_sizes(inputs)
        # PyTorch traces for sizes of 2 or more.
        if not sizes or min(sizes.values()) < 2:
            return None
        naming = Naming(self._captured, self._symbolic, sizes)
        names, sizes = tuple(sizes), naming.sizes
        try:
            if bounded := self._bounded(naming, names, inputs, numbers):
                passes = bounded.passes(sizes)
                survey = survey_at(bounded.region, self._captured, inputs, numbers, sizes, passes.bounds)
                return Compiled(passes, survey, inputs, sizes)
        except (GraphError, NeedsExactSizes) as why:
            self.why_exact = " ".join(str(why).split())
            log.info("the sizes %s get plans of their own: %s", list(sizes.values()), self.why_exact)
        return None

    def _ragged_sizes(self, inputs: Sequence[Any]) -> dict[str, int]:
        sizes = self._symbolic.sizes(inputs)
        return {name: sizes[name] for name in self._spread.ragged_with(sizes)}

    def _bounded(
        self, naming: Naming, names: tuple[str, ...], inputs: Sequence[Any], numbers: Mapping[Any, Any]
    ) -> _Bounded | None:
        key, sizes = (names, naming.key(inputs, numbers)), naming.sizes
        for own, bounded in self._regions:
            if own == key and bounded.region.allows(sizes):
                return bounded
        # A failure may be that of a special size, so what has failed is tried again, ever more seldom.
        self._failures[names] += 1
        if self._failures[names].bit_count() > 1:
            return None
        region = read_region(self._captured, inputs, numbers, naming)
        if not region.allows(sizes):
            raise NeedsExactSizes("the trace for any size does not hold at those of this call")
        del self._failures[names]
        self._regions = [(key, _Bounded(region)), *self._regions[: _MOST_REGIONS - 1]]
        self.traces += 1
        return self._regions[0][1]
