"""Layout: convolutions, and all that lies between them, work on images with the channels last.

Slots stay as users see them. A value is transposed only where it comes from one, or meets an operator that
this pass cannot move, and kernels read through most of those transposes.
"""

import math
from typing import NamedTuple

from ....ir.copier import Copier
from ....ir.ops import Kind
from ....ir.ops.contraction import TO_FIRST
from ....ir.program import IRModule, Program, Value, read
from ....ir.types import Shape, with_rank
from ...context import PassContext
from .convolutions import CONVOLUTIONS, channels_last, transposed


class Channels(NamedTuple):
    """The run of a value's axes that lies last in memory. The others keep their order."""

    start: int
    stop: int

    def order(self, rank: int) -> Shape:
        return (*range(self.start), *range(self.stop, rank), *range(self.start, self.stop))

    def arrange(self, per_axis: Shape) -> Shape:
        return tuple(per_axis[axis] for axis in self.order(len(per_axis)))

    def reshaped(self, before: Shape, after: Shape) -> "Channels | None":
        """The axes that hold the same elements after a reshape, unless it mixes them with others."""
        ends = [math.prod(after[:axis]) for axis in range(len(after) + 1)]
        outer, through = (math.prod(before[:axis]) for axis in self)
        if outer == through or outer not in ends or through not in ends:
            return None
        return Channels(len(ends) - 1 - ends[::-1].index(outer), ends.index(through))


IMAGE = Channels(1, 2)


def layout(ir_module: IRModule, context: PassContext) -> IRModule:
    program = read(ir_module)
    if not any(map(_is_channels_first, program.values)):
        return ir_module
    moved = _Moved(program, context)
    moved.b.run(moved.visit)
    return moved.b.finish({slot: moved.plain(value) for slot, value in program.results.items()})


def _is_channels_first(value: Value) -> bool:
    return value.op in CONVOLUTIONS and "channels_last" not in value.attrs


class _Moved:
    """Each value has a copy, which is in the order of its `Channels` if it has any."""

    def __init__(self, program: Program, context: PassContext) -> None:
        self.b, self.spec = Copier(program), context.spec
        self.copies = self.b.copies
        self.channels: dict[Value, Channels] = {}

    def plain(self, value: Value) -> Value:
        if value not in self.channels:
            return self.copies[value]
        order = self.channels[value].order(len(value.shape))
        return transposed(self.b, self.copies[value], tuple(map(order.index, range(len(order)))))

    def laid(self, value: Value, channels: Channels, rank: int) -> Value:
        """In that order, as an operand that broadcasts to `rank` axes."""
        b, shape = self.b, with_rank(value.shape, rank)
        if not value.shape or (shape, channels) == (value.shape, self.channels.get(value)):
            return self.copies[value]
        if value not in self.channels:
            if value.op == "broadcast_to":
                return b.broadcast_to(self.laid(value.args[0], channels, rank), channels.arrange(shape))
            if value.op == "reshape" and (inner := channels.reshaped(shape, value.args[0].shape)):
                source = self.laid(value.args[0], inner, len(value.args[0].shape))
                return b.reshape(source, channels.arrange(shape))
        return transposed(b, b.reshape(self.plain(value), shape), channels.order(rank))

    def visit(self, value: Value) -> Value:
        if _is_channels_first(value):
            left, right = (self.laid(arg, IMAGE, 4) for arg in value.args)
            made = channels_last(self.b, value.op, left, right, value.attrs, self.spec)
            if value.op == "conv2d_weight_grad":
                # The update reads and writes slots, so it had better keep their order.
                return transposed(self.b, made, (0, 3, 1, 2))
            self.channels[value] = IMAGE
            return made
        if value.op == "transpose" and value.attrs["axes"] == TO_FIRST:
            # The model itself had the channels last, as around a norm or a linear layer over them.
            self.channels[value] = IMAGE
            return self.plain(value.args[0])
        if channels := self._inherited(value):
            self.channels[value] = channels
            return self._follow(value, channels)
        return self.b.copy(value, {arg: self.plain(arg) for arg in value.args})

    def _inherited(self, value: Value) -> Channels | None:
        source = max((x for x in value.args if x in self.channels), key=lambda x: x.type.size, default=None)
        if source is None:
            return None
        channels = self.channels[source]
        if value.op == "reshape":
            found = channels.reshaped(source.shape, value.shape)
            return found if found and found.stop < len(value.shape) else None
        if value.op in ("windows", "overlaps"):
            return channels if channels == IMAGE else None
        follows = value.kind is Kind.REDUCE or value.op in ("broadcast_to", "slice", "place", "concat")
        leads = value.kind is Kind.POINTWISE and all(x.type.size <= source.type.size for x in value.args)
        return channels if (follows or leads) and len(source.shape) == len(value.shape) else None

    def _follow(self, value: Value, channels: Channels) -> Value:
        b, rank, attrs = self.b, len(value.shape), dict(value.attrs)
        order = channels.order(rank)
        if value.op == "reshape":
            return b.reshape(self.copies[value.args[0]], channels.arrange(value.shape))
        if value.op in ("windows", "overlaps"):
            # Within a kernel the two transposes cancel.
            return transposed(b, b.emit(value.op, self.plain(value.args[0]), **attrs), order)
        attrs |= {
            name: channels.arrange(attrs[name]) for name in ("starts", "steps", "shape") if name in attrs
        }
        if value.op == "concat":
            attrs["axis"] = order.index(attrs["axis"])
        if value.kind is Kind.REDUCE:
            attrs["axes"] = tuple(sorted(map(order.index, attrs["axes"])))
        return b.emit(value.op, *(self.laid(arg, channels, rank) for arg in value.args), **attrs)
