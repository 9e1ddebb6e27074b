"""Convolution, pooling and upsampling, on [batch, channels, height, width]. Options are ints or pairs."""

import math
from typing import TYPE_CHECKING, Any

from ...ir.ops import OPS
from ...ir.types import Shape, TensorType
from ..arguments import as_int, as_pair, need
from ..recorder import Recorder, operator
from ..sizes import Size
from ..tensor import Operand, Tensor

if TYPE_CHECKING:
    from ..graph import Graph


def _is_empty(shape: tuple[Any, ...]) -> bool:
    return any(not isinstance(size, Size) and size < 1 for size in shape)


class Images(Recorder):
    def _image(self, x: Operand) -> Tensor:
        x = self._float(x)
        need(len(x.shape) == 4, "[batch, channels, height, width]", x)
        return x

    @operator
    def conv2d(
        self, x: Operand, w: Operand, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
    ) -> Tensor:
        """Cross-correlation with weights [out, in / groups, height, width], over zero padding."""
        x, w = self._float(x), self._float(w)
        attrs: dict[str, Any] = {
            "stride": as_pair(stride, "stride", 1),
            "padding": as_pair(padding, "padding", 0),
            "dilation": as_pair(dilation, "dilation", 1),
            "groups": as_int(groups, "groups", 1),
        }
        type = OPS["conv2d"].infer(x._type, w._type, **attrs)
        need(not _is_empty(type.shape), "a window that fits in the padded input", x, w)
        return self._node("conv2d", (x, w), type, **attrs)

    @operator
    def conv1d(
        self, x: Operand, w: Operand, stride: int = 1, padding: int = 0, dilation: int = 1, groups: int = 1
    ) -> Tensor:
        """`conv2d` for [batch, channels, length], with weights [out, in / groups, length]."""
        x, w, groups = self._float(x), self._float(w), as_int(groups, "groups", 1)
        need(len(x.shape) == len(w.shape) == 3, "[batch, channels, length] and 3-D weights", x, w)
        fits = x.shape[1] == w.shape[1] * groups and w.shape[0] % groups == 0
        need(fits, f"weights [out, channels / groups, length] with out divisible by groups={groups}", x, w)
        stride, dilation = as_int(stride, "stride", 1), as_int(dilation, "dilation", 1)
        spare = x.shape[2] + 2 * as_int(padding, "padding", 0) - dilation * (w.shape[2] - 1)
        need(not _is_empty((spare,)), "a window that fits in the padded input", x, w)
        return self.conv2d(x[:, :, None], w[:, :, None], (1, stride), (0, padding), (1, dilation), groups)[
            :, :, 0
        ]

    @operator
    def conv_transpose2d(
        self: "Graph",
        x: Operand,
        w: Operand,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Tensor:
        """The transpose of `conv2d`, with weights [in, out / groups, height, width]."""
        x, w, groups = self._image(x), self._float(w), as_int(groups, "groups", 1)
        stride, dilation = as_pair(stride, "stride", 1), as_pair(dilation, "dilation", 1)
        padding, extra = as_pair(padding, "padding", 0), as_pair(output_padding, "output_padding", 0)
        fits = len(w.shape) == 4 and x.shape[1] == w.shape[0] and w.shape[0] % groups == 0
        need(fits, f"weights [channels, out / groups, h, w] with channels divisible by groups={groups}", x, w)
        fits = all(e < max(s, d) for e, s, d in zip(extra, stride, dilation, strict=True))
        need(fits, "output_padding below the stride or the dilation", output_padding)
        axes = zip(x.shape[2:], w.shape[2:], stride, padding, dilation, extra, strict=True)
        size = tuple((n - 1) * s - 2 * p + d * (k - 1) + e + 1 for n, k, s, p, d, e in axes)
        # The primitive takes exactly as many windows as a convolution of the result would give.
        x = self.pad(x, [(0, 0), (0, 0), *((0, e // s) for e, s in zip(extra, stride, strict=True))])
        attrs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        return self._emit("conv2d_input_grad", x, w, size=size, **attrs)

    def _windows(self, x: Operand, kernel_size: Any, stride: Any, padding: Any, fill: float) -> Tensor:
        x, window = self._image(x), as_pair(kernel_size, "kernel_size", 1)
        stride = window if stride is None else as_pair(stride, "stride", 1)
        pads = as_pair(padding, "padding", 0)
        fits = all(2 * pad <= size for pad, size in zip(pads, window, strict=True))
        need(fits, "padding of at most half the window", padding)
        attrs = {"window": window, "stride": stride, "padding": pads, "fill": fill}
        type: TensorType = OPS["windows"].infer(x._type, **attrs)
        need(not _is_empty(type.shape), f"a padded input that holds a window of {window}", x)
        return self._node("windows", (x,), type, **attrs)

    def _first_largest(self: "Graph", windows: Tensor, axes: Shape) -> Tensor:
        """Over the last axes."""
        # Kernels move floats in vectors, and can keep small whole numbers as halves.
        taps = math.prod(windows.shape[axes[0] :])
        dtype = "float32" if isinstance(taps, int) and taps <= 2**24 else "int32"
        chosen = self.where(self.equal(*self._first_max(windows, axes, dtype)), windows, 0.0)
        largest = self._emit("surrogate", self.max(windows, axes, True), self.sum(chosen, axes, True))
        return self._reshape(largest, windows.shape[: axes[0]])

    @operator
    def max_pool_2d(
        self: "Graph", x: Operand, kernel_size: Any, stride: Any = None, padding: Any = 0
    ) -> Tensor:
        """The largest of each window; `stride` is the window by default. The first gets the gradient."""
        return self._first_largest(self._windows(x, kernel_size, stride, padding, -math.inf), (4, 5))

    @operator
    def avg_pool_2d(
        self: "Graph", x: Operand, kernel_size: Any, stride: Any = None, padding: Any = 0
    ) -> Tensor:
        """The mean of each window, counting padding as zeros; `stride` is the window by default."""
        return self.mean(self._windows(x, kernel_size, stride, padding, 0.0), (4, 5))

    @operator
    def global_avg_pool(self: "Graph", x: Operand, keepdims: bool = False) -> Tensor:
        """The mean over height and width, as [batch, channels]."""
        return self.mean(self._image(x), (2, 3), keepdims)

    @operator
    def upsample_2x(self, x: Operand) -> Tensor:
        """Twice the height and width, each pixel repeated."""
        x = self._image(x)
        batch, channels, height, width = x.shape
        doubled = self._broadcast(x[:, :, :, None, :, None], (batch, channels, height, 2, width, 2))
        return self._reshape(doubled, (batch, channels, 2 * height, 2 * width))
