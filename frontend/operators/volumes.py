"""Convolution and pooling on [batch, channels, depth, height, width]. Options are ints or triples.

A convolution is one `conv2d` of all the slices, whose channels hold the window's depth as well.
"""

from typing import TYPE_CHECKING, Any

from ..arguments import as_int, as_ints, need
from ..recorder import Recorder, operator
from ..sizes import Size
from ..tensor import Operand, Tensor

if TYPE_CHECKING:
    from ..graph import Graph


def _along_depth(before: int, after: int) -> list[tuple[int, int]]:
    return [(0, 0), (0, 0), (before, after), (0, 0), (0, 0)]


class Volumes(Recorder):
    def _volume(self, x: Operand) -> Tensor:
        x = self._float(x)
        need(len(x.shape) == 5, "[batch, channels, depth, height, width]", x)
        return x

    @operator
    def conv3d(
        self: "Graph",
        x: Operand,
        w: Operand,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        """Cross-correlation with weights [out, in / groups, depth, height, width], over zero padding."""
        x, w, groups = self._volume(x), self._float(w), as_int(groups, "groups", 1)
        stride, dilation = as_ints(stride, "stride", 3, 1), as_ints(dilation, "dilation", 3, 1)
        padding = as_ints(padding, "padding", 3, 0)
        fits = len(w.shape) == 5 and x.shape[1] == w.shape[1] * groups and w.shape[0] % groups == 0
        need(fits, f"weights [out, channels / groups, d, h, w] with out divisible by groups={groups}", x, w)
        axes = zip(x.shape[2:], w.shape[2:], padding, dilation, strict=True)
        spare = [n + 2 * p - d * (k - 1) for n, k, p, d in axes]
        need(all(isinstance(n, Size) or n > 0 for n in spare), "a window that fits in the padded input", x, w)
        x = self.pad(x, _along_depth(padding[0], padding[0]))
        x = self.transpose(self._unfolded(x, 2, w.shape[2], stride[0], dilation[0]), (0, 2, 1, 5, 3, 4))
        batch, depth, channels, taps, *plane = x.shape
        slices = self._reshape(x, (batch * depth, channels * taps, *plane))
        w = self._reshape(w, (w.shape[0], w.shape[1] * taps, *w.shape[3:]))
        y = self.conv2d(slices, w, stride[1:], padding[1:], dilation[1:], groups)
        return self.transpose(self._reshape(y, (batch, depth, *y.shape[1:])), (0, 2, 1, 3, 4))

    @operator
    def conv_transpose3d(
        self: "Graph",
        x: Operand,
        w: Operand,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Tensor:
        """The transpose of `conv3d`, with weights [in, out / groups, depth, height, width]."""
        x, w, groups = self._volume(x), self._float(w), as_int(groups, "groups", 1)
        stride, dilation = as_ints(stride, "stride", 3, 1), as_ints(dilation, "dilation", 3, 1)
        padding, extra = as_ints(padding, "padding", 3, 0), as_ints(output_padding, "output_padding", 3, 0)
        fits = len(w.shape) == 5 and x.shape[1] == w.shape[0] and w.shape[0] % groups == 0
        need(fits, f"weights [in, out / groups, d, h, w] with in divisible by groups={groups}", x, w)
        fits = all(e < max(s, d) for e, s, d in zip(extra, stride, dilation, strict=True))
        need(fits, "output_padding below the stride or the dilation", output_padding)
        (batch, channels, depth, *plane), (outputs, taps) = x.shape, w.shape[1:3]
        slices = self._reshape(self.transpose(x, (0, 2, 1, 3, 4)), (batch * depth, channels, *plane))
        w = self._reshape(w, (channels, outputs * taps, *w.shape[3:]))
        y = self.conv_transpose2d(slices, w, stride[1:], padding[1:], extra[1:], groups, dilation[1:])
        y = self._reshape(y, (batch, depth, outputs * groups, taps, *y.shape[2:]))
        y = self._folded(self.transpose(y, (0, 2, 1, 4, 5, 3)), 2, stride[0], dilation[0])
        return self.slice(self.pad(y, _along_depth(0, extra[0])), 2, padding[0], -padding[0] or None)

    def _boxes(self: "Graph", x: Operand, kernel_size: Any, stride: Any, padding: Any, fill: float) -> Tensor:
        x, window = self._volume(x), as_ints(kernel_size, "kernel_size", 3, 1)
        stride = window if stride is None else as_ints(stride, "stride", 3, 1)
        pads = as_ints(padding, "padding", 3, 0)
        fits = all(2 * pad <= size for pad, size in zip(pads, window, strict=True))
        need(fits, "padding of at most half the window", padding)
        x = self.pad(x, [(pad, pad) for pad in (0, 0, *pads)], fill)
        for axis, (size, step) in enumerate(zip(window, stride, strict=True), 2):
            x = self._unfolded(x, axis, size, step)
        return x

    @operator
    def max_pool_3d(
        self: "Graph", x: Operand, kernel_size: Any, stride: Any = None, padding: Any = 0
    ) -> Tensor:
        """The largest of each window; `stride` is the window by default. The first gets the gradient."""
        return self._first_largest(self._boxes(x, kernel_size, stride, padding, float("-inf")), (5, 6, 7))

    @operator
    def avg_pool_3d(
        self: "Graph", x: Operand, kernel_size: Any, stride: Any = None, padding: Any = 0
    ) -> Tensor:
        """The mean of each window, counting padding as zeros; `stride` is the window by default."""
        return self.mean(self._boxes(x, kernel_size, stride, padding, 0.0), (5, 6, 7))
