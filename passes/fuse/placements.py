"""Runs the rules that list where each value may be computed.

What one kernel may do depends on the program alone, and not on what others may. So the kernels of a large
program are shared out among several e-graphs, each on a thread, and the rows are the same for any number.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...ir.support.threads import Workers, core_count
from .. import cost
from ..egraph.engine import EGraph, Table, as_facts
from .facts import Description

SCHEDULE = (
    "(run classify) (saturate (run survey)) (saturate (run join)) (run start) (saturate (run descend))"
    " (run connect) (run build)"
)
ACTIONS = ("Load", "Op0", "Op1", "Op2", "Op3", "Beside")
INDICES: dict[str, tuple[int, ...]] = {"Own": (-3,), "Result": (-2,), "Anywhere": (-1,)}
# Each e-graph surveys the whole program again, so more or smaller parts gain nothing.
MOST_PARTS, LEAST_VALUES = 4, 1000


@dataclass
class Placements:
    """An e-class has a meaning only among the rows of its own kernel.

    steps   by kernel: (value, the index's path, the action's number, the index's root, access, e-class,
            operands). No two agree in the first four, and sorted by those each comes after its operands
    stores  by value: (kernel, the e-class that it stores)
    """

    steps: dict[int, list[tuple[Any, ...]]] = field(default_factory=lambda: defaultdict(list))
    stores: dict[int, list[tuple[int, Any]]] = field(default_factory=lambda: defaultdict(list))


def list_placements(described: Description, rules: Path) -> Placements:
    count = max(1, min(MOST_PARTS, core_count() // 2, len(described.values) // LEAST_VALUES))
    of_kernels = {name: described.facts[name] for name in ("reach", "allowance")}
    common = as_facts({name: rows for name, rows in described.facts.items() if name not in of_kernels})

    def saturated(part: int) -> dict[str, Table]:
        own = {name: rows[part::count] for name, rows in of_kernels.items()}
        egraph = EGraph([rules / "placement.egg", rules / "fusion.egg"], common | as_facts(own))
        egraph.run(SCHEDULE)
        return egraph.tables([*INDICES, "Through", "Store", *ACTIONS])

    found = Placements()
    with Workers(count) as pool:
        for tables in pool.map(saturated, range(count)) if count > 1 else [saturated(0)]:
            _add_rows(found, tables, described)
    return found


def _add_rows(found: Placements, tables: Mapping[str, Table], described: Description) -> None:
    known = _read_indices(tables, described)
    for rank, action in enumerate(ACTIONS):
        (kernels, values, indices, *given), eclasses, _ = tables[action]
        operands = zip(*given, strict=True) if given else itertools.repeat(())
        for k, t, index, eclass, own in zip(kernels, values, indices, eclasses, operands, strict=False):
            path, root, access = known[index]
            found.steps[k].append((t, path, rank, root, access, eclass, own))
    for k, t, _, source in zip(*tables["Store"].inputs, strict=True):
        found.stores[t].append((k, source))


def _read_indices(
    tables: Mapping[str, Table], described: Description
) -> dict[Any, tuple[tuple[int, ...], tuple[int, ...], cost.Access]]:
    """Each index as the maps that lead to it, the index where they start, and how often it is visited."""
    known = {
        index: (path, root, cost.Access(0.0, 0.0) if name == "Anywhere" else cost.Access())
        for name, path in INDICES.items()
        for root, index, _ in tables[name].rows()
    }
    behind: dict[Any, list[tuple[int, Any]]] = {}
    for (outer, map), index, _ in tables["Through"].rows():
        behind.setdefault(outer, []).append((map, index))
    pending = list(known)
    for outer in pending:
        path, root, access = known[outer]
        for map, index in behind.get(outer, ()):
            known[index] = (*path, map), root, access.through(described.accesses[map])
            pending.append(index)
    return known
