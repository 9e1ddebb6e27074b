"""ONNX's convolutions, pools, norms, dropout, attention and resizing."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...arguments import as_axis
from ...sizes import Size
from ...tensor import Tensor
from ..common import windows
from ..common.attention import attend
from ..common.refusals import refuse_unless
from ..common.resizing import Crop, Resampling, resized
from .node import Node


def _steps(n: Node, kernel: Any) -> list[windows.Window]:
    """Its windows, with no padding yet."""
    strides, dilations = (n.attrs.get(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    return [windows.Window(*each, 0, 0) for each in zip(kernel, strides, dilations, strict=True)]


def _halved(totals: list[int], more_after: bool) -> list[int]:
    before = [total // 2 if more_after else total - total // 2 for total in totals]
    return before + [total - first for total, first in zip(totals, before, strict=True)]


def _with_explicit_pads(n: Node) -> Any:
    """TVM's own `auto_pad` makes a kernel, or miscounts."""
    shape, mode = n.inputs[0].shape[2:], n.attrs.pop("auto_pad", b"NOTSET").decode()
    if mode.startswith("SAME"):
        totals = []
        for window, size in zip(
            _steps(n, n.attrs.get("kernel_shape") or n.inputs[1].shape[2:]), shape, strict=True
        ):
            refuse_unless(window.stride == 1 or not isinstance(size, Size), f"{mode} needs fixed sizes")
            totals.append(max(window.reach - 1 - (size - 1) % window.stride, 0))
        n.attrs["pads"] = _halved(totals, mode == "SAME_UPPER")
    if mode != "NOTSET":
        n.attrs.pop("ceil_mode", None)
    return n.by_tvm()


def _padded_steps(n: Node, kernel: Any, pads: list[int]) -> list[windows.Window]:
    steps = enumerate(_steps(n, kernel))
    return [step._replace(before=pads[axis], after=pads[len(kernel) + axis]) for axis, step in steps]


def _pads(n: Node) -> list[int]:
    return list(n.attrs.get("pads", [0] * 2 * len(n.inputs[0].shape[2:])))


def _overhangs(n: Node) -> list[int]:
    """How far `ceil_mode` takes the last window past the padding, on each axis."""
    if not n.attrs.get("ceil_mode") or n.attrs.text("auto_pad", "NOTSET") != "NOTSET":
        return []
    return list(
        map(windows.overhang, _padded_steps(n, n.attrs["kernel_shape"], _pads(n)), n.inputs[0].shape[2:])
    )


def _average_pool(n: Node) -> Any:
    refuse_unless(
        not n.attrs.get("count_include_pad") or n.from_torch or not any(_overhangs(n)),
        "count_include_pad with a window past the padding is ambiguous: runtimes disagree on it",
    )
    return _with_explicit_pads(n)


def _lp_pool(n: Node) -> Any:
    """TVM scales a mean by the whole window, so what hangs over must count as padding."""
    if more := _overhangs(n):
        n.attrs.update(pads=np.add(_pads(n), [0] * len(more) + more).tolist(), ceil_mode=0)
    return _with_explicit_pads(n)


def _conv_transpose(n: Node) -> Tensor:
    """TVM ignores `output_shape`, and Relax refuses the negative pads that it can call for."""
    g, x, w, bias = n.g, n.tensor(0), n.tensor(1), n.optional(2)
    steps, rank = _steps(n, w.shape[2:]), len(w.shape) - 2
    extra, pads = n.attrs.get("output_padding", [0] * rank), _pads(n)
    mode, wanted = n.attrs.text("auto_pad", "NOTSET"), n.attrs.get("output_shape")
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


def _batch_norm(n: Node) -> tuple[Tensor, ...]:
    """With stored statistics it follows the Session's mode. With computed ones it follows the node's."""
    g, (x, weight, bias, mean, variance) = n.g, map(n.tensor, range(5))
    eps, kept = n.attrs.get("epsilon", 1e-5), n.attrs.get("momentum", 0.9)
    training = n.attrs.get("training_mode", len(n.outputs) > 1)
    if mean._op == variance._op == "parameter":
        return (g.batch_norm(x, weight, bias, mean, variance, min(max(1 - kept, 0), 1), eps),)
    if training:
        axes = (0, *range(2, len(x.shape)))
        moved = [old * kept + new(x, axes) * (1 - kept) for old, new in ((mean, g.mean), (variance, g.var))]
        return g.batch_norm(x, weight, bias, eps=eps), *moved
    weight, bias, mean, variance = (
        g.reshape(each, (-1, *(1 for _ in x.shape[2:]))) for each in (weight, bias, mean, variance)
    )
    return ((x - mean) * g.rsqrt(variance + eps) * weight + bias,)


def _trailing_norm(n: Node) -> tuple[Tensor, ...]:
    """TVM takes the axes from the weight's shape, and gives zeros for the mean and the deviation."""
    g, x, eps = n.g, n.tensor(0), n.attrs.get("epsilon", 1e-5)
    first = as_axis(n.attrs.get("axis", -1), x)
    axes, weight, bias = range(first, len(x.shape)), n.tensor(1), n.optional(2)
    norm = g.rms_norm if n.op == "RMSNormalization" else g.layer_norm
    if weight.shape == x.shape[first:]:
        result = norm(x, weight, eps=eps)
    else:
        result = g.reshape(norm(g.reshape(x, (*x.shape[:first], -1)), eps=eps), x.shape) * weight
    result = result if bias is None else result + bias
    if len(n.outputs) == 1:
        return (result,)
    return result, g.mean(x, axes, True), g.rsqrt(g.var(x, axes, True) + eps)


def _instance_norm(n: Node) -> Tensor:
    x = n.tensor(0)
    return n.g.group_norm(x, x.shape[1], n.tensor(1), n.tensor(2), n.attrs.get("epsilon", 1e-5))


def _dropout(n: Node) -> tuple[Tensor, ...]:
    """It follows the Session's mode, whatever the node's is. TVM's mask is wrong."""
    g, x, (ratio,) = n.g, n.tensor(0), n.setting("ratio", 1, [0.5])
    if len(n.outputs) == 1:
        return (g.dropout(x, ratio),)
    factors = g.dropout(g.broadcast_to(1.0, x.shape), ratio)
    return x * factors, factors > 0.0


def _attention(n: Node) -> tuple[Tensor, ...] | None:
    """None where the operator's own definition must serve."""
    g, q, k, v, mask = n.g, n.tensor(0), n.tensor(1), n.tensor(2), n.optional(3)
    windowed = any(n.attrs.get(f"{side}_window_size", -1) != -1 for side in ("left", "right"))
    if windowed or n.attrs.get("softcap") or n.input(6) is not None or any(n.outputs[3:]):
        return None
    if n.attrs.get("softmax_precision", 1) != 1 or (mask is not None and mask.dtype == "int32"):
        return None
    counts, merged = [n.attrs.get(f"{kind}_num_heads") for kind in ("q", "kv", "kv")], len(q.shape) == 3
    if merged:
        split = zip((q, k, v), counts, strict=True)
        q, k, v = (g.transpose(g.reshape(x, (*x.shape[:2], heads, -1)), (0, 2, 1, 3)) for x, heads in split)
    causal, past = bool(n.attrs.get("is_causal")), n.input(4) is not None
    if past:
        k, v = g.concat([n.tensor(4), k], 2), g.concat([n.tensor(5), v], 2)
    if (causal and past) or (mask is not None and mask.shape[-1] != k.shape[2]):
        return None
    result = attend(g, q, k, v, mask, causal, n.attrs.get("scale"))
    if merged:
        result = g.reshape(g.transpose(result, (0, 2, 1, 3)), (q.shape[0], q.shape[2], -1))
    return result, k, v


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
    axes = [as_axis(axis, x) for axis in n.attrs.get("axes", range(len(x.shape)))]
    sizes, policy = [x.shape[axis] for axis in axes], n.attrs.text("keep_aspect_ratio_policy", "stretch")
    scales, counts = n.setting("scales", 1 if old else 2), n.setting("sizes", 3)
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


LAYERS: dict[str, Callable[[Node], Any]] = {
    **dict.fromkeys(("Conv", "MaxPool"), _with_explicit_pads),
    "LpPool": _lp_pool,
    "AveragePool": _average_pool,
    "ConvTranspose": _conv_transpose,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _trailing_norm,
    "RMSNormalization": _trailing_norm,
    "InstanceNormalization": _instance_norm,
    "Dropout": _dropout,
    "Attention": _attention,
    "Resize": _resize,
    "Upsample": _resize,
}
