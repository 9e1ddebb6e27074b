"""Strided views, volumes, pools, resizing and grids, read from ATen and compared with PyTorch."""

import itertools

import pytest

import gradkiln as gk
from gradkiln.ir.support.errors import GraphError

torch = pytest.importorskip("torch")
fn = torch.nn.functional

from support.aten import assert_reads_alike, read
from support.importers import Lambda, assert_evaluates_alike, evaluated


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def tied(*shape):
    return draw(*shape).round()


def channels_last(x):
    return (x * 2).contiguous(memory_format=torch.channels_last)


def written_through_strides(x):
    y = x * 2
    y.as_strided((2, 2), (1, 7), 3).copy_(x[:2, :2].sin())
    return y


STRIDED = {
    "as it lies": (lambda x: channels_last(x).as_strided((2, 4, 5, 3), (60, 15, 3, 1)), (2, 3, 4, 5)),
    "in the order of memory": (lambda x: channels_last(x).as_strided((2, 60), (60, 1)), (2, 3, 4, 5)),
    "of a transpose": (lambda x: x.T.as_strided((3, 2), (1, 7), 2), (4, 5)),
    "overlapping": (lambda x: x.as_strided((3, 4, 2), (2, 1, 3), 1), (4, 5)),
    "equal strides": (lambda x: x.as_strided((3, 4), (1, 1)), (7,)),
    "repeating": (lambda x: x.as_strided((3, 1, 4), (0, 9, 2)), (9,)),
    "of a later row": (lambda x: x[1:].as_strided((2, 2), (6, 1)), (4, 5)),
    "of a view with gaps": (lambda x: x[1:, 1:4].as_strided((2, 2), (1, 5), 7), (4, 5)),
    "of an expansion": (lambda x: x.expand(3, 5).as_strided((2, 2), (2, 1)), (5,)),
    "no axes": (lambda x: x.as_strided((), (), 3), (5,)),
    "written": (written_through_strides, (4, 5)),
    "unfold": (lambda x: (x.unfold(0, 2, 2), x.unfold(1, 2, 3), x.unfold(-1, 4, 1)), (4, 7)),
    "diagonals": (lambda x: (x.diagonal(2), x.diagonal(-1, 2, 1), x.diag_embed(-1, 0, 2)), (3, 4, 5)),
    "a diagonal written": (lambda x: x.diagonal_scatter(x[1, :3].sin(), -1), (4, 6)),
    "a tall one": (lambda x: x.diagonal_scatter(x[1, :2].sin(), 1), (7, 3)),
    "columns": (lambda x: fn.unfold(x, (2, 3), (2, 1), (1, 0), (1, 2)), (2, 3, 5, 6)),
    "from columns": (lambda x: fn.fold(x, (5, 6), (2, 3), (2, 1), (1, 0), (1, 2)), (2, 12, 10)),
    "columns with no batch": (lambda x: fn.fold(fn.unfold(x, 2, stride=2), (5, 4), 2, stride=2), (3, 5, 4)),
}


@pytest.mark.parametrize("name", STRIDED)
def test_strided_views(name):
    function, shape = STRIDED[name]
    assert_reads_alike(function, draw(*shape))


def test_a_view_that_only_reorders_needs_no_windows():
    g, _ = read(STRIDED["in the order of memory"][0], draw(2, 3, 4, 5))
    assert {x._op for x in g._nodes} <= {"parameter", "full", "mul", "alias", "reshape", "transpose"}


@pytest.mark.parametrize("view", [lambda x: x[1:], lambda x: x[:, :2]])
def test_memory_outside_the_operand_is_refused(view):
    with pytest.raises(GraphError, match="no part of its operand"):
        read(lambda x: view(x).as_strided((4,), (1,), 0), draw(4, 5))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("rounds_up", [False, True])
def test_pools_and_their_indices(rank, rounds_up):
    largest, mean, adaptive, back = (
        getattr(fn, f"{name}{rank}d") for name in ("max_pool", "avg_pool", "adaptive_max_pool", "max_unpool")
    )

    def pools(x):
        values, places = largest(x, 3, 2, 1, ceil_mode=rounds_up, return_indices=True)
        dilated = largest(x[0], 2, 3, 1, 2, ceil_mode=rounds_up, return_indices=True)
        means = [mean(x, 3, 2, 1, rounds_up, counts) for counts in (True, False)]
        means += [mean(x, 3, 2, 1, rounds_up, divisor_override=5)] if rank > 1 else []
        apart = back(*largest(x, 2, return_indices=True), 2, output_size=x.shape)
        return values, places, dilated, means, adaptive(x, 4, return_indices=True), apart

    assert_reads_alike(pools, tied(2, 2, *(6, 7, 3)[:rank]))


def test_indices_of_nans_and_of_windows_with_nothing_finite():
    x = torch.full((1, 1, 4, 4), -torch.inf)
    x[0, 0, 2, 2:] = torch.nan
    assert_reads_alike(lambda x: fn.max_pool2d(x, 3, 2, 1, return_indices=True)[1], x)


def test_unpooling_to_one_place_twice():
    places = torch.tensor([[[[0, 5], [5, 5]], [[3, 3], [9, 1]]]])
    assert_reads_alike(lambda x, places: fn.max_unpool2d(x, places, 2), draw(1, 2, 2, 2), places)


def test_the_gradient_of_a_pool_as_an_operator():
    def backward(x):
        y, places = fn.max_pool2d(x, 3, 1, return_indices=True)
        return torch.ops.aten.max_pool2d_with_indices_backward(y, x, [3], [1], [0], [1], False, places)

    assert_reads_alike(backward, draw(2, 2, 5, 4))


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding_a_volume(mode):
    assert_reads_alike(lambda x: fn.pad(x, (1, 2, 0, 1, 2, -1), mode), draw(1, 2, 4, 2, 3))


def test_convolving_volumes():
    def both(x, w, b):
        y = fn.conv3d(x, w, b, (2, 1, 1), (1, 0, 2), (1, 1, 2), 2)
        return y, fn.conv_transpose3d(y, w, b, 1, (1, 0, 1), (1, 0, 0), 2, (2, 1, 1))

    assert_reads_alike(both, draw(2, 4, 5, 3, 4), draw(4, 2, 3, 1, 2), draw(4))


@pytest.mark.parametrize("size", [{"size": (3, 11)}, {"size": (1, 7)}, {"scale_factor": (0.6, 1.7)}])
def test_resizing(size):
    def every_way(x):
        options = itertools.product(("bilinear", "bicubic"), (False, True), (False, True))
        smooth = [fn.interpolate(x, **size, mode=m, align_corners=c, antialias=a) for m, c, a in options]
        return smooth, [fn.interpolate(x, **size, mode=mode) for mode in ("nearest", "nearest-exact", "area")]

    assert_reads_alike(every_way, draw(1, 2, 13, 7))


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("sizes", [(4, 5), (1, 3), (2, 3, 5)])
def test_sampling_at_grids(sizes, padding, corners):
    """Quarters fall on pixels, between them and on borders, where rounding and gradients have choices."""
    rank = len(sizes)
    modes = ["bilinear", "nearest", "bicubic"][: 5 - rank]
    points = draw(2, *(3, 8, 2)[:rank], rank) * 1.5
    for grid in (points, (points * 4).round() / 4):
        assert_reads_alike(
            lambda x, grid: [fn.grid_sample(x, grid, mode, padding, corners) for mode in modes],
            draw(2, 3, *sizes),
            grid,
        )


@pytest.mark.parametrize("size", [(2, 1, 3, 4), (2, 1, 2, 3, 4)])
def test_affine_grids(size):
    theta = draw(2, len(size) - 2, len(size) - 1)
    assert_reads_alike(lambda theta: [fn.affine_grid(theta, size, each) for each in (False, True)], theta)


def test_strides_are_those_of_the_example():
    module, x = Lambda(lambda m, x: (x * 2).as_strided((x.shape[0], 5), (24, 2))), draw(2, 3, 4, 2)
    x = x.contiguous(memory_format=torch.channels_last)
    assert_evaluates_alike(gk.from_torch(module, x), module, [x])


def test_pools_and_resizing_of_named_sizes():
    def function(m, x):
        pooled = fn.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1)
        small = fn.interpolate(x, (3, 3), mode="bicubic", antialias=True) + fn.adaptive_max_pool2d(x, 3)
        start = (x.shape[2] - 4) // 2
        return pooled, small, fn.interpolate(x, scale_factor=1.5, mode="bilinear"), x[:, :, start : start + 4]

    module = Lambda(function)
    g = gk.from_torch(module, draw(2, 3, 8, 7), named_sizes={"inputs.0": {0: "batch", 2: "h", 3: "w"}})
    for shape in ((1, 3, 5, 9), (3, 3, 13, 2)):
        assert_evaluates_alike(g, module, [draw(*shape)])


def test_a_slice_is_shorter_where_a_named_size_is():
    module, length = Lambda(lambda m, x: (x[:, :4].sin(), x[:, -3:].mean(1))), {"inputs.0": {1: "n"}}
    g = gk.from_torch(module, draw(2, 8), named_sizes=length)
    for n in 1, 3, 4, 9:
        if n <= 4 and torch.__version__ < "2.13":  # It traces a slice for one side of its bound only.
            with pytest.raises(gk.ShapeError, match=f"n={n}"):
                evaluated(g, [draw(2, n)])
        else:
            assert_evaluates_alike(g, module, [draw(2, n)])
    module = Lambda(lambda m, x: m.layer(x[:, :4]), layer=torch.nn.Linear(4, 2))
    g = gk.from_torch(module, draw(2, 8), named_sizes=length)
    assert_evaluates_alike(g, module, [draw(2, 6)])
    with pytest.raises(gk.ShapeError, match="n=3"):
        evaluated(g, [draw(2, 3)])
