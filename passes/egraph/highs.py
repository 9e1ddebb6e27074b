"""Linear and integer programs, solved by the HiGHS inside SciPy.

Importing `scipy.optimize` takes as long as solving a model's windows, and `milp` adds half to each of those.
So SciPy's binding is called directly, in the releases that are known to have it. Both ways give one solution.
"""

import functools
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np

from ...ir.support.imports import import_extension, uninterrupted

_RELEASES_WITH_BINDING = ("1.15.", "1.16.", "1.17.")


class Constraints(NamedTuple):
    """A sparse matrix by columns, each from its entry of `starts` on, and the bounds of its rows."""

    starts: list[int]
    rows: list[int]
    factors: list[float]
    lower: list[float]
    upper: list[float]


def minimize(
    costs: np.ndarray, constraints: Constraints, floor: np.ndarray, ceiling: np.ndarray, branches: int = 0
) -> np.ndarray | None:
    """The cheapest variables within their bounds, if any are found. With `branches` they are integers."""
    return (_by_binding if _binding() else _by_milp)(costs, constraints, floor, ceiling, branches)


@functools.cache
def _binding() -> Any:
    try:
        is_known = metadata.version("scipy").startswith(_RELEASES_WITH_BINDING)
    except metadata.PackageNotFoundError:
        is_known = False
    return import_extension("scipy.optimize._highspy._core") if is_known else None


def _by_binding(
    costs: np.ndarray, constraints: Constraints, floor: np.ndarray, ceiling: np.ndarray, branches: int
) -> np.ndarray | None:
    highs = _binding()
    model, solver, status = highs.HighsLp(), highs._Highs(), highs.HighsModelStatus
    matrix = model.a_matrix_
    model.num_col_ = matrix.num_col_ = len(costs)
    model.num_row_ = matrix.num_row_ = len(constraints.lower)
    matrix.format_ = highs.MatrixFormat.kColwise
    matrix.start_, matrix.index_, matrix.value_, model.row_lower_, model.row_upper_ = constraints
    model.col_cost_, model.col_lower_, model.col_upper_ = costs, floor.tolist(), ceiling.tolist()
    solver.setOptionValue("log_to_console", False)
    if branches:
        model.integrality_ = [highs.HighsVarType.kInteger] * len(costs)
        solver.setOptionValue("mip_max_nodes", branches)
        solver.setOptionValue("mip_rel_gap", 0.0)
    if highs.HighsStatus.kError in (solver.passModel(model), solver.run()):
        return None
    stopped = branches and solver.getModelStatus() in (status.kIterationLimit, status.kSolutionLimit)
    is_feasible = stopped and solver.getInfo().objective_function_value != highs.kHighsInf
    is_found = is_feasible or solver.getModelStatus() == status.kOptimal
    return np.array(solver.getSolution().col_value) if is_found else None


def _by_milp(
    costs: np.ndarray, constraints: Constraints, floor: np.ndarray, ceiling: np.ndarray, branches: int
) -> np.ndarray | None:
    with uninterrupted():
        from scipy.optimize import Bounds, LinearConstraint, milp
        from scipy.sparse import csc_array

    starts, rows, factors, lower, upper = constraints
    columns = np.array(factors), np.array(rows, np.int32), np.array(starts, np.int32)
    found = milp(
        costs,
        constraints=LinearConstraint(csc_array(columns, shape=(len(lower), len(costs))), lower, upper),
        bounds=Bounds(floor, ceiling),
        integrality=int(branches > 0),
        options={"node_limit": branches, "mip_rel_gap": 0} if branches else None,
    )
    return found.x
