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

_WARP, _LOADS = 32, 8
# With up to so many registers of operands, three blocks fit a multiprocessor and nothing spills.
_FEW_HELD = 48


@dataclass(frozen=True)
class ShuffledVector(PackedVector, Prefetching):
    prefetched_bytes: ClassVar[int] = 24 * 2**20

    def emit(self, kernel: Kernel, block: Block) -> None:
        instructions.do(block.writer, "release_dependents")
        block.reserve_dynamic(0, 3 if self.held(kernel) <= _FEW_HELD else 2)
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


def default(kernel: Kernel, spec: DeviceSpec) -> PackedVector:
    return ShuffledVector(**vars(packed_vector.filling(kernel, spec.cores, _WARP, _LOADS)))


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[PackedVector]:
    return packed_vector.around(default(kernel, spec), kernel, _WARP)
