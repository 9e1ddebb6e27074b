"""Special functions, parts of floats, distances, histograms and small solvers, against PyTorch."""

import math

import numpy as np
import pytest

import gradkiln as gk

torch = pytest.importorskip("torch")

from support.aten import assert_reads_alike, read
from support.importers import Lambda, assert_evaluates_alike, assert_trains_alike, evaluated

EDGES = [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.75, 1e-30, -1e-30, 3e38, -3e38, math.inf, -math.inf, math.nan]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def compiled(function, *inputs):
    g, _ = read(function, *inputs)
    with gk.build_inference_session(g, device="cpu") as session:
        return session.run({})


def test_special_functions_keep_their_digits_over_their_range():
    def functions(wide, tail, unit):
        gammas = wide.lgamma(), wide.digamma(), wide.polygamma(1), wide.abs().polygamma(4)
        return *gammas, tail.erfc(), (tail * 8).i0(), unit.erfinv()

    wide = torch.cat([torch.logspace(-4, 6, 61), torch.arange(-20, 0) + 0.3125])
    sizes = torch.cat([torch.logspace(-20, -0.01, 41), 1 - torch.logspace(-7, -1, 13)])
    inputs = wide, torch.linspace(-9, 9, 73), torch.cat([sizes, -sizes])
    expected = functions(*(x.double() for x in inputs))
    for number, pair in enumerate(zip(compiled(functions, *inputs), expected, strict=True)):
        # The first two have roots, near which only the absolute error is small.
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=3e-6 * (number < 2), err_msg=str(number))


def test_special_functions_have_pytorchs_gradients():
    assert_reads_alike(
        lambda x: (x.lgamma(), x.digamma(), x.polygamma(2), x.erfc(), x.i0(), (x / 8).erfinv()),
        torch.tensor([-6.4, -0.7, 0.3, 1.0, 2.0, 4.0, 7.5]),
    )


def test_parts_of_floats_are_exact():
    def functions(a, b):
        plain = a.nan_to_num(1.0, math.inf, -math.inf), b.nan_to_num(1.0, math.inf, -math.inf)
        whole = torch.arange(-14.0, 14.0, 2.0) * 9 + b.nan_to_num(0, 0, 0).sign()
        signs = plain[0].signbit(), a.copysign(plain[1]), a.fmax(b), a.fmin(b)
        return *signs, *plain[0].clamp(-1e30, 1e30).frexp(), a.nextafter(b), whole.clamp(-126, 127).exp2()

    a, b = torch.tensor(EDGES)[:, None], torch.tensor(EDGES)
    for number, pair in enumerate(zip(compiled(functions, a, b), functions(a, b), strict=True)):
        np.testing.assert_array_equal(*pair, err_msg=str(number))


def test_hypot_does_not_overflow():
    a, b = torch.tensor([3e30, 3e-30, math.inf, 0.0]), torch.tensor([4e30, 4e-30, math.nan, 0.0])
    np.testing.assert_allclose(compiled(torch.hypot, a, b)[0], [5e30, 5e-30, math.inf, 0], 1e-6)


def test_distances_and_contractions():
    def functions(a, b, w):
        rows = [torch.cdist(a, b, p) for p in (1, 3, math.inf)]
        products = torch.bilinear(a, a, w, None), torch.addmv(a[:, 0], a, b[0], beta=2, alpha=3)
        return *rows, *products, torch.pdist(a), torch.dist(a, b[0], 1.5)

    assert_reads_alike(functions, normal(5, 3), normal(7, 3), normal(2, 3, 3))


def test_histograms_and_segments():
    def functions(x, lengths):
        fixed = x.detach()
        counts = fixed.histc(7), fixed.histc(4, -1, 1), *fixed.histogram(5, density=True)
        segments = [torch.segment_reduce(x, how, lengths=lengths, initial=0) for how in ("mean", "max")]
        return *counts, *segments, torch.nonzero_static(x > 1, size=9)

    assert_reads_alike(functions, normal(9, 3), torch.tensor([2, 0, 4, 3]))


def test_solvers():
    def functions(a, b):
        square = a @ a.mT + torch.eye(5)
        factor = torch.linalg.cholesky_ex(square).L
        solved = torch.cholesky_solve(b, factor), torch.linalg.solve_triangular(square, b, upper=True)
        return (
            factor,
            *solved,
            torch.cholesky_inverse(factor),
            *torch.slogdet(a),
            torch.linalg.cholesky_ex(a).info,
        )

    assert_reads_alike(functions, normal(2, 5, 5), normal(5, 3))


def test_what_pytorch_computes_by_looking_at_values():
    def forward(module, x, counts, place):
        y = x * module.scale
        statistics = y.cov(fweights=counts, aweights=x[0].abs()), torch.corrcoef(y)
        return *statistics, torch.combinations(y[0], 3), y.take(place), torch.linspace(x[0, 0], x[1, 1], 5)

    module = Lambda(forward, scale=torch.nn.Parameter(normal(5)))
    inputs = normal(3, 5), torch.tensor([1, 0, 2, 3, 1]), torch.tensor(-2)
    g = gk.from_torch(module, inputs, named_sizes={})
    assert_evaluates_alike(g, module, inputs)
    assert_trains_alike(g, module, inputs)


def test_an_input_with_no_elements_is_not_asked_for():
    module, x = Lambda(lambda _, past, x: torch.cat([past, x], 1) * 2), normal(3, 2)
    g = gk.from_torch(module, (torch.zeros(3, 0), x))
    assert len(g.inputs) == 1
    np.testing.assert_array_equal(evaluated(g, [x[:2]])[0], x[:2] * 2)


def test_one_row_is_written_wherever_a_mask_holds():
    mask = torch.tensor([True, False, True])
    assert_reads_alike(
        lambda x, row, mask: (x.index_put((mask,), row), x.index_put((mask,), row[None], accumulate=True)),
        *(normal(3, 4), normal(4), mask),
    )


def test_a_hidden_row_of_a_safe_softmax_has_no_gradient():
    x = normal(3, 5).index_fill(0, torch.tensor(1), -math.inf)
    assert_reads_alike(lambda x: (torch.ops.aten._safe_softmax(x, 1), torch.tril_indices(4, 3, -1)), x)


def test_a_large_matrix_is_refused():
    with pytest.raises(gk.GraphError, match="at most 64 rows, but has 65"):
        gk.from_torch(Lambda(lambda _, x: torch.logdet(x)), torch.eye(65), named_sizes={})
