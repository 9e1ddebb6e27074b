"""Cholesky factors, triangular solves and determinants of small matrices, unrolled row by row."""

from ....graph import Graph
from ....tensor import Tensor
from ...common import indexing
from ...common.refusals import refuse_unless
from ...common.values import is_empty
from .call import Call, Converter, each

_MOST_ROWS = 64


def _rows(matrix: Tensor) -> range:
    count = matrix.shape[-1]
    fits = isinstance(count, int) and count <= _MOST_ROWS
    refuse_unless(fits, f"the matrix must have a fixed size of at most {_MOST_ROWS} rows, but has {count}")
    return range(int(count))


def _swapped(g: Graph, x: Tensor, wanted: bool = True) -> Tensor:
    rank = len(x.shape)
    return g.transpose(x, [*range(rank - 2), rank - 1, rank - 2]) if wanted else x


def _substituted(g: Graph, a: Tensor, b: Tensor, upper: bool, unit: bool = False) -> Tensor:
    """The `x` of `a @ x = b`. Only one triangle of `a` is read."""
    row, solved = g._iota(a.shape[-1], 1), {}
    b = b + g.broadcast_to(0.0, (*a.shape[:-1], 1))
    for k in reversed(_rows(a)) if upper else _rows(a):
        solved[k] = b[..., k : k + 1, :] if unit else b[..., k : k + 1, :] / a[..., k : k + 1, k : k + 1]
        b = b - g.where(row < k if upper else row > k, a[..., k : k + 1], 0.0) * solved[k]
    return g.concat([solved[k] for k in _rows(a)], -2)


def _solve_triangular(c: Call) -> Tensor:
    g, right = c.g, not c["left"]
    a, b = _swapped(g, c.x, right), _swapped(g, c.tensor("B"), right)
    return _swapped(g, _substituted(g, a, b, c["upper"] != right, c["unitriangular"]), right)


def _triangular_solve(c: Call) -> tuple[Tensor, Tensor]:
    g, a = c.g, c.tensor("A")
    x = _substituted(g, _swapped(g, a, c["transpose"]), c.x, c["upper"] != c["transpose"], c["unitriangular"])
    return x, g.broadcast_to(a, (*x.shape[:-2], *a.shape[-2:]))


def _cholesky(c: Call) -> tuple[Tensor, Tensor]:
    """The factor, and the first pivot that is not positive, counting from 1, or else 0.

    It reads one triangle, but its gradient is that of a symmetric matrix, as PyTorch's is.
    """
    g, a = c.g, _swapped(c.g, c.x, c["upper"])
    row, columns, failed = g._iota(a.shape[-1], 1), [], g.scalar(0, "int32")
    mirrored = g.where(row < g._iota(a.shape[-1]), _swapped(g, a), a)
    rest = g._emit("surrogate", mirrored, (a + _swapped(g, a)) * 0.5)
    for k in _rows(a):
        pivot = rest[..., k : k + 1, k : k + 1]
        columns.append(g.where(row < k, 0.0, rest[..., k : k + 1]) / g.sqrt(pivot))
        rest = rest - columns[-1] * _swapped(g, columns[-1])
        failed = g.where((failed > 0) | (pivot > 0.0), failed, k + 1)
    factor = g.concat(columns, -1)
    if c.args.get("check_errors", True):
        factor = g._asserted(factor, g.equal(g.max(failed), 0), "the matrix is not positive definite")
    return _swapped(g, factor, c["upper"]), g.reshape(failed, a.shape[:-2])


def _by_factor(g: Graph, factor: Tensor, b: Tensor, upper: bool) -> Tensor:
    """The `x` of `L @ L.mT @ x = b`. PyTorch gives the triangle that is not read a gradient too."""

    def solve(lower: Tensor, b: Tensor) -> Tensor:
        return _substituted(g, _swapped(g, lower), _substituted(g, lower, b, False), True)

    def backward(incoming: Tensor, x: Tensor, lower: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        of_b = solve(lower, incoming)
        half = of_b @ _swapped(g, x)
        return -(half + _swapped(g, half)) @ lower, of_b

    lower = _swapped(g, factor, upper)
    batch = (lower[..., :1, :1] + b[..., :1, :1]).shape[:-2]
    return g.custom_gradient(solve, backward)(*(g.broadcast_to(x, batch + x.shape[-2:]) for x in (lower, b)))


def _cholesky_inverse(c: Call) -> Tensor:
    g, size = c.g, c.shape[-1]
    return _by_factor(g, c.x, g.cast(g.equal(g._iota(size, 1), g._iota(size)), "float32"), c["upper"])


def _signed_log_determinant(c: Call) -> tuple[Tensor, Tensor]:
    """Elimination, in which the row with the largest entry changes places with the first."""
    g, shape = c.g, c["A"].shape[:-2]
    sign, logarithm = g.broadcast_to(1.0, (*shape, 1, 1)), g.broadcast_to(0.0, (*shape, 1, 1))
    rest = c["A"] if is_empty(c["A"]) else c.x
    for _ in _rows(rest):
        best = g.argmax(g.abs(rest[..., :1]), -2, True)
        chosen = g.equal(indexing.along(g, rest.shape, len(shape)), best)
        top = g.sum(g.where(chosen, rest, 0.0), -2, True)
        pivot = top[..., :1]
        sign, logarithm = sign * g.sign(g.where(best > 0, -pivot, pivot)), logarithm + g.log(g.abs(pivot))
        if rest.shape[-1] != 1:
            below = g.where(chosen, rest[..., :1, :], rest)[..., 1:, :]
            rest = below[..., 1:] - below[..., :1] / g.where(g.equal(pivot, 0.0), 1.0, pivot) * top[..., 1:]
    return g.reshape(sign, shape), g.reshape(logarithm, shape)


SOLVERS: dict[str, Converter] = {
    **each("cholesky linalg_cholesky", lambda c: _cholesky(c)[0]),
    "linalg_cholesky_ex.default": _cholesky,
    "cholesky_solve.default": lambda c: _by_factor(c.g, c.tensor("input2"), c.x, c["upper"]),
    "cholesky_inverse.default": _cholesky_inverse,
    "triangular_solve.default": _triangular_solve,
    "linalg_solve_triangular.default": _solve_triangular,
    "_linalg_slogdet.default": _signed_log_determinant,
}
