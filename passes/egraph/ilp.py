"""Extraction from a small acyclic e-graph, as an integer program."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csr_array

# The search is limited by counts, never by time, so that every machine finds the same plan.
BRANCH_LIMIT = 100
FEW_VARIABLES = 300  # a problem this small is searched whole
FEW_FRACTIONS = 150
MAX_DIVES = 40
# The solver's tolerances are absolute, and a small operator costs far less than a microsecond.
COST_SCALE = 1e4


class Problem(NamedTuple):
    """E-classes are numbered from zero; each lists its e-nodes as (cost, children).

    A limit is (fewest, most, e-nodes) and bounds how many of those are used; each is an e-class and the
    number of one of its e-nodes.
    """

    eclasses: tuple[tuple[tuple[float, tuple[int, ...]], ...], ...]
    roots: tuple[int, ...]
    limits: tuple[tuple[int, int, tuple[tuple[int, int], ...]], ...]


def needed(problem: Problem, picks: Sequence[int]) -> list[int]:
    """The e-classes that the roots reach through the picked e-nodes."""
    found = list(problem.roots)
    seen = set(found)
    for eclass in found:
        for child in problem.eclasses[eclass][picks[eclass]][1]:
            if child not in seen:
                seen.add(child)
                found.append(child)
    return found


def solve(problem: Problem) -> list[int] | None:
    """The cheapest e-node for each e-class, counting shared ones once; None if the search gave up."""
    count = len(problem.eclasses)
    if all(len(nodes) == 1 for nodes in problem.eclasses):
        return [0] * count
    # Variable c says whether e-class c is used. Where there is a choice, each e-node has a variable too.
    costs = [0.0] * count
    variables: list[Sequence[int]] = []
    # The constraints are the rows of a sparse matrix, each from its entry of `starts` on.
    columns: list[int] = []
    factors: list[float] = []
    starts = [0]
    lower: list[float] = []
    upper: list[float] = []

    def constrain(summed: Sequence[int], less: int | None, low: float, high: float) -> None:
        columns.extend(summed)
        factors.extend([1.0] * len(summed))
        if less is not None:
            columns.append(less)
            factors.append(-1.0)
        starts.append(len(columns))
        lower.append(low)
        upper.append(high)

    for eclass, nodes in enumerate(problem.eclasses):
        if len(nodes) == 1:
            variables.append([eclass])
            costs[eclass] = nodes[0][0]
        else:
            variables.append(range(len(costs), len(costs) + len(nodes)))
            costs.extend(cost for cost, _ in nodes)
            constrain(variables[-1], eclass, 0, 0)
        users: dict[int, list[int]] = {}
        for variable, (_, children) in zip(variables[-1], nodes, strict=True):
            for child in children:
                users.setdefault(child, []).append(variable)
        for child, summed in users.items():
            constrain(summed, child, -np.inf, 0)
    for fewest, most, claims in problem.limits:
        constrain([variables[eclass][node] for eclass, node in claims], None, fewest, most)

    rows = np.array(factors), np.array(columns, np.int32), np.array(starts, np.int32)
    matrix = csr_array(rows, shape=(len(lower), len(costs)))
    floor = np.zeros(len(costs))
    floor[list(problem.roots)] = 1
    x = _search(np.array(costs) * COST_SCALE, LinearConstraint(matrix, lower, upper), floor)
    if x is None:
        return None
    chosen = x.tolist()
    return [max(range(len(own)), key=lambda n: chosen[own[n]]) if len(own) > 1 else 0 for own in variables]


def _search(costs: np.ndarray, constraints: LinearConstraint, floor: np.ndarray) -> np.ndarray | None:
    """Solves the relaxation, and then branches on what it left fractional.

    That is usually little or nothing. In a long uniform chain it is most of the window, and branching could
    take minutes, so the dearest fractions are first settled one at a time.
    """
    ceiling = np.ones(len(costs))
    guess = None
    for _ in range(MAX_DIVES):
        x = milp(costs, constraints=constraints, bounds=Bounds(floor, ceiling)).x
        if x is None:
            if guess is None:
                return None
            floor[guess], ceiling[guess], guess = 0, 0, None
            continue
        fractional = np.abs(x - x.round()) > 1e-6
        if not fractional.any():
            return np.asarray(x)
        if fractional.sum() <= FEW_FRACTIONS:
            free = fractional | (len(costs) <= FEW_VARIABLES)
            bounds = Bounds(np.where(free, floor, x.round()), np.where(free, ceiling, x.round()))
            options = {"node_limit": BRANCH_LIMIT, "mip_rel_gap": 0}
            whole = milp(costs, constraints=constraints, bounds=bounds, integrality=1, options=options).x
            if whole is not None:
                return np.asarray(whole)
        guess = int(np.argmax(np.where(fractional, (x * costs).round(3), -1)))
        floor[guess] = 1
    return None
