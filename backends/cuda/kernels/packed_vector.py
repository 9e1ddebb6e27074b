"""Codes times a vector on CUDA, where an NF4 level is one shuffle from the lane that holds it."""

from dataclasses import dataclass
from typing import ClassVar

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel
from ...gpu import packed_vector
from ...gpu.block import Block
from ...gpu.packed_vector import PackedEmitter, PackedVector
from ...tir.writer import Expr, integer
from . import instructions
from .matrix_vector import Prefetching

_WARP = 32


@dataclass(frozen=True)
class ShuffledVector(PackedVector, Prefetching):
    """The registers of `resident` blocks fit a multiprocessor."""

    resident: int = 2

    prefetched_bytes: ClassVar[int] = 24 * 2**20

    def emit(self, kernel: Kernel, block: Block) -> None:
        instructions.do(block.writer, "release_dependents")
        block.reserve_dynamic(0, self.resident)
        _Emitter(self, kernel, block, _WARP).emit()


class _Emitter(PackedEmitter):
    def shuffle(self, x: Expr, mask: int) -> Expr:
        return instructions.get(self.w, "float32", "from_lane", x, integer(mask))

    def keep_levels(self) -> None:
        self._own = self.own_level()

    def level(self, word: Expr, plane: int) -> Expr:
        if self.layout.bits == 8:
            return instructions.get(self.w, "float32", "int8_level", word, integer(plane))
        return instructions.get(self.w, "float32", "level_of_lane", self._own, word >> integer(plane * 4))


accepts = packed_vector.accepts


def default(kernel: Kernel, spec: DeviceSpec) -> ShuffledVector:
    return ShuffledVector(**vars(packed_vector.default(kernel, spec)))


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[ShuffledVector]:
    return [ShuffledVector(**vars(each)) for each in packed_vector.ranked(kernel, spec)]
