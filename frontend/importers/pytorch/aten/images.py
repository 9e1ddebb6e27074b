"""PyTorch's convolutions, pools, resizing and sampling at grids."""

import math
from collections.abc import Callable
from typing import Any

from ....operators.resizing import pytorch_resampling
from ....sizes import Dim
from ....tensor import Tensor
from ...common import indexing, windows
from ...common.refusals import refuse_unless
from .call import Call, Converter

_UPSAMPLINGS = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    **{f"upsample_{name}": "linear" for name in ("linear1d", "bilinear2d", "trilinear3d")},
    "upsample_bicubic2d": "bicubic",
    **{f"_upsample_{mode}2d_aa": mode for mode in ("bilinear", "bicubic", "lanczos")},
}
_GRID_MODES, _GRID_PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


def _for_each_axis(value: Any, rank: int) -> list[Dim]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * (rank // len(values))


def _windows(c: Call, rank: int, sizes: Any = None) -> list[windows.Window]:
    sizes = sizes or c["kernel_size"]
    fields = sizes, c["stride"] or sizes, c.args.get("dilation", 1), c["padding"], c["padding"]
    return [windows.Window(*axis) for axis in zip(*(_for_each_axis(x, rank) for x in fields), strict=True)]


def _batched(rank: int, convert: Callable[[Call, Tensor, int], Any]) -> Converter:
    """For an operator over `rank` axes, whose operand may lack the batch axis."""

    def converter(c: Call) -> Any:
        if len(c.x.shape) == rank + 2:
            return convert(c, c.x, rank)
        result = convert(c, c.x[None], rank)
        return tuple(x[0] for x in result) if isinstance(result, tuple) else result[0]

    return converter


def _convolution(c: Call) -> Tensor:
    g, x, w, rank = c.g, c.x, c.tensor("weight"), len(c.x.shape) - 2
    steps = _windows(c, rank, w.shape[2:])
    if c["transposed"]:
        extra = _for_each_axis(c["output_padding"], rank)
        y = windows.transposed_convolution(g, x, w, steps, c["groups"], extra)
    else:
        y = windows.convolution(g, x, w, steps, c["groups"])
    return y if c["bias"] is None else y + g.reshape(c.tensor("bias"), (1, -1, *(1,) * rank))


def _wants_places(c: Call) -> bool:
    return any(user.args[1:] != (0,) and user.users for user in c.node.users)


def _max_pool(c: Call, x: Tensor, rank: int) -> tuple[Tensor, ...]:
    refuse_unless(x.dtype == "float32", "a pool of integers is not supported")
    steps = _windows(c, rank)
    largest = windows.pool(c.g, x, steps, True, c["ceil_mode"], False)
    return (largest, windows.pool_places(c.g, x, steps, c["ceil_mode"])) if _wants_places(c) else (largest,)


def _adaptive_max_pool(c: Call, x: Tensor, rank: int) -> tuple[Tensor, ...]:
    sizes = _for_each_axis(c["output_size"], rank)
    largest = c.g.adaptive_max_pool(x, sizes)
    return (largest, windows.adaptive_places(c.g, x, sizes)) if _wants_places(c) else (largest,)


def _average_pool(c: Call, x: Tensor, rank: int) -> Tensor:
    g, steps, divisor = c.g, _windows(c, rank), c["divisor_override"]
    if divisor is None:
        return windows.pool(g, x, steps, False, c["ceil_mode"], c["count_include_pad"])
    if c["ceil_mode"]:
        axes = zip(steps, x.shape[2:], strict=True)
        steps = [step._replace(after=step.after + windows.overhang(step, size)) for step, size in axes]
    return windows.pool(g, x, steps, False, False, True) * (math.prod(step.size for step in steps) / divisor)


def _to_places(c: Call, rank: int, reduction: str) -> Tensor:
    """Puts each element back where a pool's indices say."""
    g, x = c.g, c.x
    planes = math.prod(x.shape[:-rank])
    values, places = (g.reshape(each, (planes, -1)) for each in (x, c.tensor("indices")))
    empty = g.broadcast_to(0.0, (planes, math.prod(c.shape[-rank:])))
    return g.reshape(indexing.scattered(g, empty, [g._iota(planes, 1), places], values, reduction), c.shape)


def _from_columns(c: Call) -> Tensor:
    x = c.x if len(c.x.shape) == 3 else c.x[None]
    return c.g._reshape(windows.from_columns(c.g, x, _windows(c, 2), c["output_size"]), c.shape)


def _upsample(mode: str, antialias: bool) -> Converter:
    def convert(c: Call) -> Tensor:
        x, how = c.x, pytorch_resampling(mode, bool(c.args.get("align_corners")), antialias)
        refuse_unless(x.dtype == "float32" or how.mode == "nearest", "resize floats, not integers")
        scales = [scale for name, scale in c.args.items() if name.startswith("scales")]
        for axis, scale in enumerate(scales or c["scale_factors"] or [None] * (len(x.shape) - 2), 2):
            x = c.g._resized(x, axis, c.shape[axis], scale, how)
        return x

    return convert


def _grid_sample(c: Call) -> Tensor:
    mode, padding = _GRID_MODES[c["interpolation_mode"]], _GRID_PADDINGS[c["padding_mode"]]
    return c.g.grid_sample(c.x, c.tensor("grid"), mode, padding, c["align_corners"])


def _of_rank(rank: int) -> dict[str, Converter]:
    return {
        f"max_pool{rank}d_with_indices.default": _batched(rank, _max_pool),
        f"adaptive_max_pool{rank}d.default": _batched(rank, _adaptive_max_pool),
        f"avg_pool{rank}d.default": _batched(rank, _average_pool),
        f"_adaptive_avg_pool{rank}d.default": lambda c: c.g._bin_means(c.x, c["output_size"]),
        f"max_unpool{rank}d.default": lambda c: _to_places(c, rank, "none"),
        f"max_pool{rank}d_with_indices_backward.default": lambda c: _to_places(c, rank, "add"),
        f"grid_sampler_{rank}d.default": _grid_sample,
    }


IMAGES: dict[str, Converter] = {
    "convolution.default": _convolution,
    **_of_rank(2),
    **_of_rank(3),
    "im2col.default": _batched(2, lambda c, x, rank: windows.columns(c.g, x, _windows(c, rank))),
    "col2im.default": _from_columns,
    **{
        f"{name}.{overload}": _upsample(mode, name.endswith("_aa"))
        for name, mode in _UPSAMPLINGS.items()
        for overload in ("vec", "default")
    },
    "grid_sampler.default": _grid_sample,
    "affine_grid_generator.default": lambda c: c.g.affine_grid(c.x, c["size"], c["align_corners"]),
}
