"""PyTorch's convolutions, pools and resizing."""

from collections.abc import Callable
from typing import Any

from ....tensor import Tensor
from ...common import windows
from ...common.refusals import refuse_unless
from ...common.resizing import Resampling, resized
from .call import Call, Converter

_UPSAMPLINGS = {
    **{f"nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **dict.fromkeys(("linear1d", "bilinear2d", "trilinear3d"), "linear"),
    "bicubic2d": "cubic",
}


def _for_each_axis(c: Call, rank: int, *names: str) -> None:
    for name in names:
        if name in c.args and len(c[name]) == 1:
            c.args[name] = list(c[name]) * rank


def _convolution(c: Call) -> Tensor:
    _for_each_axis(c, len(c.x.shape) - 2, "stride", "padding", "dilation", "output_padding")
    return c.by_tvm()


def _pool(rank: int) -> Callable[[Call], Any]:
    def convert(c: Call) -> Any:
        refuse_unless(c.args.get("divisor_override") is None, "divisor_override is not supported")
        c.args["stride"] = c["stride"] or c["kernel_size"]
        _for_each_axis(c, rank, "kernel_size", "stride", "padding", "dilation")
        result = c.by_tvm()
        # The indices that TVM gives are zeros.
        return result[:1] if isinstance(result, tuple) else result

    return convert


def _upsample(mode: str) -> Callable[[Call], Tensor]:
    def convert(c: Call) -> Tensor:
        corners = c.args.get("align_corners")
        how = Resampling(
            mode, "pytorch_nearest" if mode == "nearest" else "align_corners" if corners else "half_pixel"
        )
        x, scales = c.x, c["scale_factors"] or [None] * (len(c.x.shape) - 2)
        for axis, scale in enumerate(scales, 2):
            whole = scale is not None and scale == int(scale)
            count = x.shape[axis] * int(scale) if whole else c.shape[axis]
            # PyTorch ignores a factor that leaves the size as it is, except in bicubic mode.
            if count != x.shape[axis] or mode == "cubic":
                x = resized(c.g, x, axis, count, scale, how)
        return x

    return convert


IMAGES: dict[str, Converter] = {
    "convolution.default": _convolution,
    **{f"max_pool{rank}d_with_indices.default": _pool(rank) for rank in (2, 3)},
    **{f"avg_pool{rank}d.default": _pool(rank) for rank in (2, 3)},
    **{
        f"_adaptive_avg_pool{rank}d.default": lambda c: windows.adaptive_mean(c.g, c.x, c["output_size"])
        for rank in (2, 3)
    },
    **{f"upsample_{name}.vec": _upsample(mode) for name, mode in _UPSAMPLINGS.items()},
}
