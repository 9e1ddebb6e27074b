"""Convolutions and pools, and the operators that put windows back."""

import math
from typing import Any

from ....arguments import check_countable
from ....sizes import Size
from ....tensor import Tensor
from ...common import arithmetic, indexing, windows
from ...common.refusals import refuse_unless
from ..node import Converter, Node


def _image_rank(n: Node) -> int:
    return n.inputs[1].shape[0] if n.op == "Col2Im" else len(n.inputs[0].shape) - 2


def _steps(n: Node, kernel: Any) -> list[windows.Window]:
    """Its windows, with no padding yet."""
    strides, dilations = (n.attrs.get(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    axes = _image_rank(n)
    fits = (
        len(kernel) == len(strides) == len(dilations) == axes > 0 and min(*kernel, *strides, *dilations) > 0
    )
    refuse_unless(fits, f"needs a positive window, stride and dilation for each of the image's {axes} axes")
    return [windows.Window(*each, 0, 0) for each in zip(kernel, strides, dilations, strict=True)]


def _halved(totals: list[int], more_after: bool) -> list[int]:
    before = [total // 2 if more_after else total - total // 2 for total in totals]
    return before + [total - first for total, first in zip(totals, before, strict=True)]


def _padded_steps(n: Node, kernel: Any, pads: list[int]) -> list[windows.Window]:
    steps = enumerate(_steps(n, kernel))
    refuse_unless(len(pads) == 2 * len(kernel), f"needs two pads for each axis of the image, but got {pads}")
    return [step._replace(before=pads[axis], after=pads[len(kernel) + axis]) for axis, step in steps]


def _pads(n: Node) -> list[int]:
    return list(n.attrs.get("pads", [0] * 2 * _image_rank(n)))


def _auto_pad(n: Node) -> str:
    return n.attrs.choice("auto_pad", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")


def _windows(n: Node, kernel: Any) -> list[windows.Window]:
    pads, mode = _pads(n), _auto_pad(n)
    if mode.startswith("SAME"):
        totals = []
        for window, size in zip(_steps(n, kernel), n.inputs[0].shape[2:], strict=True):
            refuse_unless(window.stride == 1 or not isinstance(size, Size), f"{mode} needs fixed sizes")
            totals.append(max(window.reach - 1 - (size - 1) % window.stride, 0))
        pads = _halved(totals, mode == "SAME_UPPER")
    return _padded_steps(n, kernel, pads)


def _conv(n: Node) -> Tensor:
    g, x, w, bias = n.g, n.tensor(0), n.tensor(1), n.optional(2)
    result = windows.convolution(g, x, w, _windows(n, w.shape[2:]), n.attrs.get("group", 1))
    return result if bias is None else result + g.reshape(bias, (1, -1, *(1 for _ in x.shape[2:])))


def _conv_transpose(n: Node) -> Tensor:
    """An `output_shape` can call for negative pads."""
    g, x, w, bias = n.g, n.tensor(0), n.tensor(1), n.optional(2)
    steps, rank = _steps(n, w.shape[2:]), len(w.shape) - 2
    extra, pads = n.attrs.get("output_padding", [0] * rank), _pads(n)
    mode, wanted = _auto_pad(n), n.attrs.get("output_shape")
    if wanted or mode.startswith("SAME"):
        wanted = (
            wanted[-rank:]
            if wanted
            else [size * s.stride for size, s in zip(x.shape[2:], steps, strict=True)]
        )
        axes = zip(steps, x.shape[2:], extra, wanted, strict=True)
        totals = [s.stride * (size - 1) + more + s.reach - length for s, size, more, length in axes]
        cut = _halved([max(total, 0) for total in totals], mode == "SAME_UPPER")
        pads = cut[:rank] + [after + min(total, 0) for after, total in zip(cut[rank:], totals, strict=True)]
    steps = _padded_steps(n, w.shape[2:], pads)
    result = windows.transposed_convolution(g, x, w, steps, n.attrs.get("group", 1), extra)
    return result if bias is None else result + g.reshape(bias, (-1, *(1,) * rank))


def _pool_windows(n: Node) -> tuple[list[windows.Window], bool]:
    """Also whether their count rounds up."""
    return _windows(n, n.attrs["kernel_shape"]), bool(n.attrs.get("ceil_mode")) and _auto_pad(n) == "NOTSET"


def _grown_to_fit(n: Node) -> list[windows.Window]:
    """Its windows, with what the last hangs over as padding."""
    steps, rounds_up = _pool_windows(n)
    axes = zip(steps, n.inputs[0].shape[2:], strict=True)
    return [s._replace(after=s.after + windows.overhang(s, size)) if rounds_up else s for s, size in axes]


def _average_pool(n: Node) -> Tensor:
    (steps, rounds_up), counts_padding = _pool_windows(n), bool(n.attrs.get("count_include_pad"))
    refuse_unless(
        not counts_padding or n.from_torch or steps == _grown_to_fit(n),
        "count_include_pad with a window past the padding is ambiguous: runtimes disagree on it",
    )
    return windows.pool(n.g, n.tensor(0), steps, False, rounds_up, counts_padding)


def _places_of_largest(n: Node) -> Tensor:
    """Where the first largest of each window lies in the flattened input."""
    g, x = n.g, n.tensor(0)
    places, image = windows.pool_places(g, x, *_pool_windows(n)), x.shape[2:]
    if n.attrs.get("storage_order"):
        by_columns = g.reshape(g.transpose(g._iota(*image[::-1])), -1)
        places = g._emit("take", by_columns, places, axis=0)
    check_countable(x.shape)
    return places + g._iota(*x.shape[:2], *(1 for _ in image)) * math.prod(image)


def _max_pool(n: Node) -> tuple[Tensor, ...]:
    steps, rounds_up = _pool_windows(n)
    largest = windows.pool(n.g, n.tensor(0), steps, True, rounds_up, False)
    return (largest, _places_of_largest(n)) if any(n.outputs[1:]) else (largest,)


def _max_unpool(n: Node) -> Tensor:
    g, x = n.g, n.tensor(0)
    axes = zip(_padded_steps(n, n.attrs["kernel_shape"], _pads(n)), x.shape[2:], strict=True)
    shape = (*x.shape[:2], *((size - 1) * s.stride + s.size - s.before - s.after for s, size in axes))
    shape = n.setting("output_shape", 2, shape)
    zeros = g.broadcast_to(0.0, [math.prod(shape)])
    return g.reshape(indexing.scattered(g, zeros, [n.tensor(1)], x, "none"), shape)


def _col2im(n: Node) -> Tensor:
    steps = _padded_steps(n, n.setting("block_shape", 2), _pads(n))
    return windows.from_columns(n.g, n.tensor(0), steps, n.setting("image_shape", 1))


def _lp_pool(n: Node) -> Tensor:
    g, order, steps = n.g, n.attrs.get("p", 2), _grown_to_fit(n)
    means = windows.pool(g, g.abs(n.tensor(0)) ** order, steps, False, False, True)
    return arithmetic.root(g, means * math.prod(step.size for step in steps), order)


def _image_axes(n: Node) -> range:
    return range(2, len(n.inputs[0].shape))


def _global_lp_pool(n: Node) -> Tensor:
    g, order = n.g, n.attrs.get("p", 2)
    return arithmetic.root(g, g.sum(g.abs(n.tensor(0)) ** order, _image_axes(n), True), order)


CONVERTERS: dict[str, Converter] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "AveragePool": _average_pool,
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
    "Col2Im": _col2im,
    "LpPool": _lp_pool,
    "GlobalAveragePool": lambda n: n.g.mean(n.tensor(0), _image_axes(n), True),
    "GlobalMaxPool": lambda n: n.g.max(n.tensor(0), _image_axes(n), True),
    "GlobalLpPool": _global_lp_pool,
}
