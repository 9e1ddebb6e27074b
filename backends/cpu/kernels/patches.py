"""The image of a convolution, padded in scratch memory but not unfolded.

What a tap meets at a pixel then lies at the sum of two offsets, the pixel's and the tap's.
"""

import math
from typing import Any

from ....ir.kernel import Kernel
from ....ir.types import ceil_div, round_up
from ...tir.index import Index, unflatten, within
from .axes import Axis, Block
from .frame import Frame
from .routines import Staged


class Patches:
    """A channel's padded images stand one below another, each as `height` lines of `width`.

    A weight gradient sums over the pixels, and the others over the taps, of which a filter has `window` for
    each channel. An input gradient is a convolution with its taps reversed.
    """

    def __init__(self, view: Any) -> None:
        self.view, self.taps = view, view.taps
        self.sums_pixels = view.kernel.name == "conv2d_weight_grad"
        self.reversed = view.kernel.name == "conv2d_input_grad"
        self.pixels = view.pixels if self.sums_pixels else (view.images, *view.size)
        self.window = math.prod(self.taps[1:])
        self.reach = [(count - 1) * gap + 1 for count, gap in zip(self.taps[1:], view.dilation, strict=True)]
        self.margin = [self.reach[i] - 1 - p if self.reversed else p for i, p in enumerate(view.padding)]
        self.height, self.width = ((self.pixels[1 + i] - 1) * view.stride[i] + self.reach[i] for i in (0, 1))

    @staticmethod
    def suits(kernel: Kernel) -> bool:
        attr = kernel.nodes[kernel.anchors[0]].attr
        if kernel.name == "matmul" or "channels_last" in attr:
            return False
        return kernel.name != "conv2d_input_grad" or max(attr["stride"]) == 1

    def most_lines(self, pixels: int) -> int:
        """That so many neighbouring pixels read, wherever they start."""
        (images, height, width), stride = self.pixels, self.view.stride[0]
        steps = min(ceil_div(pixels - 1, width), images * height - 1)
        between_images = min(ceil_div(steps, height), images - 1)
        return steps * stride + between_images * max(self.reach[0] - stride, 0) + self.reach[0]

    def most_channels(self, taps: int) -> int:
        return min(ceil_div(taps - 1, self.window) + 1, self.taps[0])

    def room(self, places: int, terms: int, lanes: int) -> int:
        """The floats that a block of the product's columns and terms is staged in."""
        pixels, taps = (terms, places) if self.sums_pixels else (places, terms)
        return self.most_channels(taps) * self.most_lines(pixels) * round_up(self.width, lanes)

    def _line(self, pixel: Index) -> Index:
        image, y, _ = unflatten(pixel, self.pixels)
        return image * self.height + y * self.view.stride[0]

    def stage(self, f: Frame, batch: Index, places: Block, terms: Block) -> Staged:
        pixels, taps = (terms, places) if self.sums_pixels else (places, terms)
        w, view, pitch = f.w, self.view, round_up(self.width, f.w.lanes)
        most_lines, most_channels = self.most_lines(pixels.axis.size), self.most_channels(taps.axis.size)
        image = f.planes(most_channels, most_lines * pitch)
        (first_pixel, last_pixel), (first_tap, last_tap) = pixels.ends, taps.ends
        top, first_channel = self._line(first_pixel), first_tap // self.window
        lines = w.narrowed(self._line(last_pixel) - top + self.reach[0], most_lines + 1)
        channels = w.narrowed(last_tap // self.window - first_channel + 1, most_channels + 1)
        part, group = divmod(batch, view.groups)
        along_line = Axis(w, self.width, self.width, pitch).block(Index())
        with w.loop(channels) as c, w.loop(lines) as line, along_line.walk(vectors=True) as place:
            number, y = divmod(w.narrowed(top + line, self.pixels[0] * self.height), self.height)
            y, guard = within(y - self.margin[0], view.shapes[0][2], place.guard)
            x, guard = within(place.index - self.margin[1], view.shapes[0][3], guard)
            channel = group * self.taps[0] + w.narrowed(first_channel + c, self.taps[0])
            where = part * self.pixels[0] + number, channel, y, x
            image[c, line * pitch + place.local] = f.e.at(view.left, where, guard)

        offsets = {block: w.array(block.axis.size, "int32") for block in (pixels, taps)}
        with pixels.walk(vectors=False) as pixel:
            across = pixel.index % self.pixels[2] * view.stride[1]
            offsets[pixels][pixel.local] = w.index((self._line(pixel.index) - top) * pitch + across)
        with taps.walk(vectors=False) as tap:
            channel, *at = unflatten(tap.index, self.taps)
            y, x = (at[i] * view.dilation[i] for i in (0, 1))
            if self.reversed:
                y, x = self.reach[0] - 1 - y, self.reach[1] - 1 - x
            offsets[taps][tap.local] = w.index((channel - first_channel) * image.row + y * pitch + x)
        return Staged(image, offsets[places], offsets[terms])
