"""PyTorch's distances between tensors, and between the rows of matrices."""

import math

import numpy as np

from ....sizes import Size
from ....tensor import Tensor
from ...common.refusals import refuse_unless
from .call import Call, Converter
from .reductions import REDUCTIONS


def _norm(c: Call, differences: Tensor, axes: list[int] | None) -> Tensor:
    c.args = {"self": differences, "ord": c["p"], "dim": axes, "keepdim": False, "dtype": None}
    return REDUCTIONS["linalg_vector_norm.default"](c)


def _of_rows(c: Call, differences: Tensor) -> Tensor:
    """Unlike in a norm, each of several largest differences gets the whole gradient."""
    if c["p"] != math.inf:
        return _norm(c, differences, [-1])
    g, sizes = c.g, c.g.abs(differences)
    largest = g.where(g.equal(sizes, g.max(sizes, -1, True)), sizes, 0.0)
    return g._emit("surrogate", g.max(sizes, -1), g.sum(largest, -1))


def _between_all_rows(c: Call) -> Tensor:
    return _of_rows(c, c.x[..., None, :] - c.tensor("x2")[..., None, :, :])


def _between_own_rows(c: Call) -> Tensor:
    g, rows = c.g, c["self"].shape[0]
    refuse_unless(not isinstance(rows, Size), "the number of rows must be fixed: use torch.cdist")
    first, second = (g.take(c.x, g.constant(ids), 0) for ids in np.triu_indices(rows, 1))
    return _of_rows(c, first - second)


DISTANCES: dict[str, Converter] = {
    "dist.default": lambda c: _norm(c, c.x - c.tensor("other"), None),
    "_cdist_forward.default": _between_all_rows,
    "_pdist_forward.default": _between_own_rows,
}
