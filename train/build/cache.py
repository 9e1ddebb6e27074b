"""A Session's compiled plans: in memory, in its own file of them if it has one, and in the user's cache."""

import functools
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from ...frontend.analysis import graph_digest
from ...frontend.graph import Graph
from ...ir.device import DeviceSpec
from ...ir.plan import ExecutionPlan
from ...ir.support.cache_folder import cache_path
from ...ir.support.errors import DataError
from ...passes.context import PassContext
from ..distributed.ranks import ALONE, Ranks
from .plan_file import Key, holds_other_work, key_of, read_plans, write_plans
from .toolchain import toolchain_parts
from .user_cache import CachedPlan, context_parts

log = logging.getLogger("gradkiln")

_LONGEST_SHOWN = 48


class PlanCache:
    """A graph's plans, by the named parts that tell one entry point from another.

    `compiled` counts those that were in neither the memory nor the file at `path`.
    """

    def __init__(
        self,
        graph: Graph,
        spec: DeviceSpec,
        common: Mapping[str, str],
        path: Path | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        """`common` names what else shapes all the plans alike."""
        self._graph, self._spec, self._given, self._path, self._ranks = graph, spec, common, path, ranks
        self._plans = self._load(path) if path else {}
        self.loaded = len(self._plans)
        self.compiled = self._found = 0

    @property
    def served_all(self) -> bool:
        """Whether plans were found and none was compiled. With a file, only that counts."""
        if self._path:
            return self.loaded > 0 and self.compiled == 0
        return 0 < self._found == self.compiled

    @functools.cached_property
    def _common(self) -> Key:
        graph = graph_digest.fingerprint(self._graph) | graph_digest.details(self._graph)
        parts = {f"graph {name}": part for name, part in graph.items()}
        return key_of({**parts, **self._given, **toolchain_parts(self._spec)})

    @functools.cached_property
    def _lines(self) -> graph_digest.Lines:
        return graph_digest.lines(self._graph)

    def get(
        self,
        parts: Mapping[str, object],
        context: PassContext,
        compile: Callable[[], ExecutionPlan],
        tuning: Mapping[str, str] | None = None,
        of_graph: bool = True,
    ) -> ExecutionPlan:
        """A plan also goes stale when `tuning` has other settings for one of its own kernels.

        One that is not `of_graph` serves any other graph too.
        """
        key, tuning = key_of({**parts, **context_parts(context)}), tuning or {}
        if key in self._plans:
            if all(tuning.get(kernel, "") == was for kernel, was in self._plans[key].tuning.items()):
                return self._plans[key]
            log.warning("rebuilding a plan of the cache %s: its tuning records changed", self._path)
        elif self.loaded:
            nearest = min((_differences(other, key) for other in self._plans), key=len)
            log.info("plan cache %s has no such plan yet: %s", self._path, "; ".join(nearest))
        plan, identity = None, (key, sorted(tuning.items()))
        if cache_path():
            graph = (self._common, self._lines.digest) if of_graph else None
            origins = self._lines.origins if of_graph else []
            cached = CachedPlan(self._spec, (graph, identity), origins, context.record)
            plan, compile = cached.load(), functools.partial(cached.compile, compile)
        if plan is None and self._ranks.folder:
            from ..distributed.plans import compiled_once

            compile = functools.partial(compiled_once, self._ranks, (self._common, identity), compile)
        self._plans[key] = plan or compile()
        self.compiled, self._found = self.compiled + 1, self._found + (plan is not None)
        self._save()
        return self._plans[key]

    def _load(self, path: Path) -> dict[Key, ExecutionPlan]:
        try:
            if not path.exists():
                log.info("plan cache %s does not exist yet", path)
                return {}
            if not path.is_file():
                raise DataError("it is not a regular file")
            common, plans = read_plans(path)
        except (DataError, OSError) as error:
            if os.path.isfile(path) and holds_other_work(path):
                raise DataError(
                    f"{path} holds weights or data, which a plan cache would replace: give it another path"
                ) from None
            log.warning("rebuilding the plan cache %s: %s", path, error)
            return {}
        if common != self._common:
            changes = "; ".join(_differences(common, self._common))
            log.warning("rebuilding the plan cache %s: it is stale (%s)", path, changes)
            return {}
        log.info("loaded %d plans from %s", len(plans), path)
        return plans

    def _save(self) -> None:
        if self._path is None or self._ranks.local_rank:
            return
        try:
            write_plans(self._path, self._common, self._plans)
        except OSError as error:
            log.warning("cannot write the plan cache %s: %s", self._path, error.strerror or error)


def _differences(old: Key, new: Key) -> list[str]:
    before, after = dict(old), dict(new)
    found = []
    for name in sorted(before | after):
        was, now = before.get(name, "absent"), after.get(name, "absent")
        if was != now:
            short = max(len(was), len(now)) <= _LONGEST_SHOWN
            found.append(f"{name} was {was}, is {now}" if short else f"{name} changed")
    return found
