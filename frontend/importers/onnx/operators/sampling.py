"""Resizing images, and sampling them at given places."""

import math
from typing import Any

import numpy as np

from ....tensor import Tensor
from ...common.refusals import refuse_unless
from ...common.resizing import Crop, Resampling, resized
from ..node import Converter, Node


def _resize(n: Node) -> Tensor:
    x, mode, old = n.tensor(0), n.attrs.text("mode", "nearest"), n.opset < 11
    how = Resampling(
        mode,
        n.attrs.text("coordinate_transformation_mode", "asymmetric" if old else "half_pixel"),
        n.attrs.text("nearest_mode", "floor" if old else "round_prefer_floor"),
        n.attrs.get("cubic_coeff_a", -0.75),
        bool(n.attrs.get("antialias")),
        bool(n.attrs.get("exclude_outside")),
    )
    axes = [n.as_axis(axis) for axis in n.attrs.get("axes", range(len(x.shape)))]
    sizes, policy = [x.shape[axis] for axis in axes], n.attrs.text("keep_aspect_ratio_policy", "stretch")
    scales, counts = n.setting("scales", 1 if old else 2), n.setting("sizes", 3)
    refuse_unless(len(scales or counts or ()) == len(axes), f"needs {len(axes)} scales, or as many sizes")
    if scales:
        refuse_unless(not (old and mode == "nearest" and min(scales) < 1), "shrinking needs operator set 11")
        pairs = zip(sizes, scales, strict=True)
        counts = [
            size * int(by) if by == int(by) else math.floor(np.float32(by) * int(size)) for size, by in pairs
        ]
    elif policy == "stretch":
        scales = [None] * len(axes)
    else:
        ratios = [int(count) / int(size) for count, size in zip(counts, sizes, strict=True)]
        scales = [min(ratios) if policy == "not_larger" else max(ratios)] * len(axes)
        counts = [math.floor(size * scales[0] + 0.5) for size in sizes]
    crops: list[Any] = [None] * len(axes)
    if how.coordinates == "tf_crop_and_resize":
        corners, beyond = n.setting("roi", 1), n.attrs.get("extrapolation_value", 0.0)
        crops = [Crop(*ends, beyond) for ends in zip(corners[: len(axes)], corners[len(axes) :], strict=True)]
    for axis, count, scale, crop in zip(axes, counts, scales, crops, strict=True):
        x = resized(n.g, x, axis, count, scale, how._replace(crop=crop))
    return x


def _grid_sample(n: Node) -> Tensor:
    mode = n.attrs.choice("mode", "linear", "bilinear", "nearest", "cubic", "bicubic")
    return n.g.grid_sample(
        n.tensor(0),
        n.tensor(1),
        {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode),
        n.attrs.choice("padding_mode", "zeros", "border", "reflection"),
        bool(n.attrs.get("align_corners")),
    )


CONVERTERS: dict[str, Converter] = {
    "Resize": _resize,
    "Upsample": _resize,
    "GridSample": _grid_sample,
    "AffineGrid": lambda n: n.g.affine_grid(
        n.tensor(0), n.setting("size", 1), bool(n.attrs.get("align_corners"))
    ),
}
