"""Grids far outside an image, half precisions, and what the image operators refuse."""

import numpy as np
import pytest

import gradkiln as gk

from support.operator_cases import Draw


def test_points_far_outside_read_the_padding(device):
    g = gk.Graph()
    image = g.parameter("image", [1, 1, 2, 3], np.arange(1, 7))
    grid = g.input("grid", [1, 1, 4, 2])
    zeros, border = (g.grid_sample(image, grid, padding_mode=each) for each in ("zeros", "border"))
    g.set_outputs([zeros, border, g.grad(g.sum(zeros + border), image)])
    points = np.float32([[[[3e38, -1e10], [-np.inf, np.inf], [5e9, 2.0], [-7, -7]]]])
    with gk.build_inference_session(g, device=device) as session:
        found = [each.ravel().tolist() for each in session.run({"grid": points})]
    assert found == [[0, 0, 0, 0], [3, 4, 6, 1], [1, 0, 1, 1, 0, 1]]


def test_positions_are_not_rounded_in_a_half_precision(device):
    g, columns = gk.Graph(), np.arange(601, dtype="float32") % 2
    image = g.conv2d(g.input("x", [1, 1, 1, 601]), g.parameter("w", [1, 1, 1, 1], 1.0))
    grid = g.affine_grid(g.parameter("theta", [1, 2, 3], np.eye(2, 3)[None]), image.shape, True)
    g.set_outputs([g.conv2d(g.grid_sample(image, grid, align_corners=True), np.ones((1, 1, 1, 1)))])
    with gk.build_inference_session(g, device=device, precision="bf16") as session:
        np.testing.assert_allclose(session.run({"x": columns})[0].ravel(), columns, atol=1e-3)


REFUSED = {
    "unfold needs a window of 5 that fits axis 2": lambda g, x: g.unfold(x, 2, 5),
    "diagonal needs two different axes": lambda g, x: g.diagonal(x, 0, 1, -4),
    "diagonal needs a diagonal at offset=2": lambda g, x: g.diagonal(x, 2),
    "conv3d needs a window that fits": lambda g, x: g.conv3d(x, Draw("w")(1, 2, 4, 1, 1)),
    "conv3d needs stride to be an int or a triple": lambda g, x: g.conv3d(x, x, (1, 2)),
    "interpolate needs .* one for each of those axes": lambda g, x: g.interpolate(x, (2, 2)),
    "interpolate needs another mode": lambda g, x: g.interpolate(x, 2, antialias=True),
    "grid_sample needs .* a coordinate for each axis": lambda g, x: g.grid_sample(x, x),
    "affine_grid needs": lambda g, x: g.affine_grid(x[0, :1, :2, :3, 0], x.shape),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    g = gk.Graph()
    with pytest.raises(gk.ShapeError, match=message):
        REFUSED[message](g, g.input("x", [1, 2, 3, 4, 5]))
