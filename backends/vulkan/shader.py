"""A kernel's binary: a line of JSON that says what the code counts on, and then its SPIR-V."""

import json
import zlib
from typing import NamedTuple

from ...ir.device import DeviceSpec, MatrixShape
from ...ir.support.errors import DeviceError

_MAGIC = b"SPIR-V "


class Shader(NamedTuple):
    """`flops` is rough, and serves to cut submissions.

    `subgroup_size` is exact for code with `matrices`, and otherwise the least that will do.
    """

    spirv: bytes
    bindings: int
    flops: int
    matrices: tuple[MatrixShape, ...] = ()
    subgroup_size: int = 0

    def lack(self, spec: DeviceSpec) -> str:
        """What it needs and the device has not, or nothing."""
        if not self.matrices and self.subgroup_size > spec.subgroup_size:
            return f"it counts on subgroups of {self.subgroup_size} threads or more, which {spec.name} lacks"
        if not self.matrices or (
            set(self.matrices) <= set(spec.matrices) and self.subgroup_size == spec.subgroup_size
        ):
            return ""
        has = describe_matrices(spec.matrices, spec.subgroup_size)
        needs = describe_matrices(self.matrices, self.subgroup_size)
        return f"it counts on matrices of {needs}, and {spec.name} has {has}"


def describe_matrices(matrices: tuple[MatrixShape, ...], subgroup_size: int) -> str:
    return f"{', '.join(map(str, matrices))} in subgroups of {subgroup_size}" if matrices else "none"


def is_shader(binary: bytes) -> bool:
    return binary.startswith(_MAGIC)


def encode_shader(shader: Shader) -> bytes:
    return _MAGIC + json.dumps([zlib.crc32(shader.spirv), *shader[1:]]).encode() + b"\n" + shader.spirv


def decode_shader(binary: bytes) -> Shader:
    """Drivers do not check SPIR-V, and may crash on what is damaged."""
    line, _, spirv = binary.removeprefix(_MAGIC).partition(b"\n")
    try:
        checksum, bindings, flops, shapes, size = json.loads(line)
        matrices = tuple(MatrixShape(str(dtype), *map(int, sizes)) for dtype, *sizes in shapes)
        if is_shader(binary) and spirv and checksum == zlib.crc32(spirv):
            return Shader(spirv, int(bindings), int(flops), matrices, int(size))
    except (ValueError, TypeError, OverflowError, RecursionError):
        pass
    raise DeviceError("a kernel's code is damaged, or is not SPIR-V")
