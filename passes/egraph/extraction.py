"""DAG-aware extraction from an acyclic e-graph of any size.

It starts from a valid choice and solves one window of e-classes at a time, with the rest fixed.
Windows are cut by content, so repeated layers pose one problem: it is solved once, and they come out alike.
"""

import functools
import hashlib
import itertools
import marshal
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...ir.support.cache_folder import SOLUTION, CacheFolder, Stored
from . import ilp

CHUNK = 400  # e-nodes; a window is two chunks, each of one to three times this
WHOLE = 3000  # an e-graph of up to this many e-nodes is one window
FRINGE_DEPTH = 2  # how far a window follows its operands, to see what dropping them would save
FEW_USERS = 8
LEAST_STORED = 200  # e-classes; a smaller problem is solved too soon to be worth a file


@dataclass(slots=True, eq=False)
class ENode:
    """`children` are distinct e-classes. While it is chosen, an e-node takes one unit of its `resource`.

    A `duty` is work that every extraction does somewhere. Knowing that keeps the solver's relaxation from
    taking two ways to a value by halves, and paying only half for the work that both need.
    """

    cost: float
    children: tuple[int, ...]
    label: Any
    resource: Hashable = None
    duty: Hashable = None


def extract(
    eclasses: Sequence[Sequence[ENode]],
    roots: Iterable[int],
    stages: Sequence[int],
    start: Sequence[int],
    capacities: Mapping[Any, int] | None = None,
    cache: CacheFolder | None = None,
) -> dict[int, ENode]:
    """The e-node chosen for each e-class that the roots need.

    E-classes are numbered in program order, and windows never split a run of equal `stages`.
    `start` picks an e-node of each e-class, within the `capacities` of the resources.
    The `cache` keeps the windows' solutions, for the layers that an edit leaves as they were.
    """
    selection = _Selection(eclasses, roots, start, capacities or {}, cache)
    if sum(map(len, eclasses)) <= WHOLE:
        selection.improve(0, len(eclasses), fair=False)
    else:
        cuts = _cuts(eclasses, stages)
        for sweep in (0, 1):
            edges = sorted({0, *cuts[sweep::2], len(eclasses)})
            for first, last in itertools.pairwise(edges):
                selection.improve(first, last, fair=sweep == 0)
    return {eclass: selection.chosen[eclass] for eclass, users in enumerate(selection.users) if users}


def _cuts(eclasses: Sequence[Sequence[ENode]], stages: Sequence[int]) -> list[int]:
    """Each chunk ends where the hash of the costs that follow is least, among the places that fit."""
    starts = [n for n in range(len(stages)) if n == 0 or stages[n] != stages[n - 1]]
    before = [0, *itertools.accumulate(map(len, eclasses))]
    mark = functools.cache(lambda *run: zlib.crc32(repr(list(run)).encode()))
    costs = [nodes[0].cost for nodes in eclasses]
    marks = [mark(*costs[n : n + 24]) for n in starts]
    cuts: list[int] = []
    last = 0
    while before[-1] - before[starts[last]] > 3 * CHUNK:
        fitting: list[int] = []
        for stage in range(last + 1, len(starts)):
            size = before[starts[stage]] - before[starts[last]]
            if size > 3 * CHUNK and fitting:
                break
            if size >= CHUNK:
                fitting.append(stage)
        if not fitting:
            break
        last = min(fitting, key=marks.__getitem__)
        cuts.append(starts[last])
    return cuts


class _Selection:
    """One e-node for each e-class, with a count of each e-class's users."""

    def __init__(
        self,
        eclasses: Sequence[Sequence[ENode]],
        roots: Iterable[int],
        start: Sequence[int],
        capacities: Mapping[Any, int],
        cache: CacheFolder | None,
    ) -> None:
        self.eclasses, self.capacities = eclasses, capacities
        self.chosen = [nodes[pick] for nodes, pick in zip(eclasses, start, strict=True)]
        self.users = [0] * len(eclasses)
        self.claimed: dict[Hashable, int] = defaultdict(int)
        self.done: dict[Hashable, int] = defaultdict(int)
        self.solved = functools.cache(functools.partial(_solve, cache))
        self._count(roots, 1)

    def _count(self, eclasses: Iterable[int], change: int) -> None:
        users, threshold = self.users, int(change > 0)
        stack = list(eclasses)
        while stack:
            eclass = stack.pop()
            users[eclass] += change
            if users[eclass] == threshold:
                node = self.chosen[eclass]
                self.claimed[node.resource] += change
                self.done[node.duty] += change
                stack += node.children

    def _choose(self, eclass: int, node: ENode) -> None:
        old, self.chosen[eclass] = self.chosen[eclass], node
        if self.users[eclass]:
            self.claimed[old.resource] -= 1
            self.claimed[node.resource] += 1
            self.done[old.duty] -= 1
            self.done[node.duty] += 1
            self._count(node.children, 1)
            self._count(old.children, -1)

    def improve(self, first: int, last: int, fair: bool) -> None:
        """Re-solves the e-classes from `first` up to `last`.

        With `fair` the window pays its share of an operand that a few others use too. Otherwise each of two
        windows would take that operand as free, and neither would ever drop it.
        """
        users, chosen = self.users, self.chosen
        live = [eclass for eclass in range(first, last) if users[eclass]]
        inside = Counter([child for eclass in live for child in chosen[eclass].children])
        roots = [eclass for eclass in live if users[eclass] > inside.get(eclass, 0)]
        if not roots:
            return
        shares = self._fringe({c: n for c, n in inside.items() if not first <= c < last}, first, last, fair)
        members, options, problem = self._problem(roots, first, last, shares)
        cost, picks = self.solved(problem)
        present = sum([chosen[c].cost for c in live]) + sum(chosen[c].cost * s for c, s in shares.items())
        if cost <= present * (1 + 1e-9):
            changes = [
                (members[m], options[m][n]) for m, n in picks if chosen[members[m]] is not options[m][n]
            ]
            # Unused e-classes go first, so that they come into use with the right operands.
            for eclass, node in sorted(changes, key=lambda change: users[change[0]] > 0):
                self._choose(eclass, node)

    def _fringe(self, uses: Mapping[int, float], first: int, last: int, fair: bool) -> dict[int, float]:
        """E-classes outside the window that it pays for, with its share of each."""
        shares: dict[int, float] = {}
        for _ in range(FRINGE_DEPTH):
            deeper: dict[int, float] = {}
            for eclass, count in uses.items():
                users = self.users[eclass]
                if eclass not in shares and (count == users or (fair and users <= FEW_USERS)):
                    shares[eclass] = count / users
                    for child in self.chosen[eclass].children:
                        if not first <= child < last:
                            deeper[child] = deeper.get(child, 0) + count / users
            uses = deeper
        return shares

    def _problem(
        self, roots: list[int], first: int, last: int, shares: Mapping[int, float]
    ) -> tuple[list[int], list[Sequence[ENode]], ilp.Problem]:
        users, eclasses = self.users, self.eclasses
        revivable: dict[int, list[ENode]] = {}

        def within_reach(eclass: int) -> bool:
            # An unused e-class outside can come back only on operands that are in use or in the window.
            if eclass not in revivable:
                revivable[eclass] = [
                    node
                    for node in eclasses[eclass]
                    if all(users[child] or first <= child < last for child in node.children)
                ]
            return bool(revivable[eclass])

        members = list(roots)
        number = {eclass: n for n, eclass in enumerate(members)}
        options: list[Sequence[ENode]] = []
        described = []
        claims: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
        duties: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
        for member, eclass in enumerate(members):
            if first <= eclass < last:
                nodes, share, is_shared = eclasses[eclass], 1.0, False
            elif is_shared := eclass in shares:
                nodes, share = [self.chosen[eclass]], shares[eclass]
            else:
                nodes, share = revivable[eclass], 1.0
            kept: list[ENode] = []
            rows = []
            for node in nodes:
                children: tuple[int, ...] = ()
                for child in node.children:
                    if not first <= child < last and child not in shares:
                        if users[child]:
                            continue
                        if not within_reach(child):
                            break
                    if (n := number.get(child)) is None:
                        n = number[child] = len(members)
                        members.append(child)
                    children += (n,)
                else:
                    if not is_shared:
                        place = member, len(kept)
                        claims[node.resource].append(place)
                        if node.duty is not None:
                            duties[node.duty].append(place)
                    kept.append(node)
                    rows.append((node.cost * share, children))
            options.append(kept)
            described.append(tuple(rows))

        def in_use(nodes: list[tuple[int, int]]) -> int:
            return sum([self.chosen[members[m]] is options[m][n] for m, n in nodes if users[members[m]]])

        limits = [
            (1, len(own), tuple(own)) for duty, own in duties.items() if 0 < self.done[duty] == in_use(own)
        ]
        for resource, own in claims.items():
            if resource in self.capacities:
                spare = self.capacities[resource] - self.claimed[resource]
                if len(own) > spare and len(own) > (room := spare + in_use(own)):
                    limits.append((0, room, tuple(own)))
        return members, options, ilp.Problem(tuple(described), tuple(range(len(roots))), tuple(limits))


def _picks(cache: CacheFolder | None, problem: ilp.Problem) -> list[int] | None:
    if cache is None or len(problem.eclasses) < LEAST_STORED:
        return ilp.solve(problem)
    # Many times quicker than its repr. Later formats would also tell which equal parts are one object.
    key = hashlib.sha256(marshal.dumps(tuple(problem), 2)).hexdigest()
    if (stored := cache.read(SOLUTION, key)) is None:
        cache.write(SOLUTION, key, stored := Stored(ilp.solve(problem), ()))
    return stored.facts


def _solve(cache: CacheFolder | None, problem: ilp.Problem) -> tuple[float, list[tuple[int, int]]]:
    picks = _picks(cache, problem)
    if picks is None:
        return float("inf"), []
    used = [(eclass, picks[eclass]) for eclass in ilp.needed(problem, picks)]
    return sum(problem.eclasses[eclass][pick][0] for eclass, pick in used), used
