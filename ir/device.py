"""What the compiler knows about a device."""

from dataclasses import dataclass
from typing import NamedTuple

# Of a GPU's block, in every template that can share a launch.
BLOCK_THREADS = 256


class MatrixShape(NamedTuple):
    """A product that a subgroup's tensor cores take: [m, k] by [k, n] of `dtype`, summed in float32."""

    dtype: str
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.dtype} {self.m}x{self.n}x{self.k}"


@dataclass(frozen=True)
class DeviceSpec:
    """All of it shapes the code, so all of it is part of a plan's key.

    backend            "cuda", "vulkan", "metal" or "cpu"
    arch               "sm_90", the adapter's kind, or the processor's instruction set
    cores              multiprocessors, or threads on the CPU
    launch_us          the cost model's price of one more dispatch
    bytes_per_us       ... of memory traffic
    flops_per_us       ... and of arithmetic
    alignment          of every buffer, in bytes
    max_operands       buffers that one launch may bind
    max_buffer_bytes   the largest tensor, and the largest arena
    shared_bytes       shared memory per block
    max_grid           blocks along one axis of a grid
    max_iterations     loop iterations that one thread may run in all, or 0 for no limit
    branches           whether independent dispatches can run at the same time
    tensor_cores       their best instruction, "wgmma", "mma" or "coopmat", or "" for none
    dynamic_shared_bytes  shared memory per block for the kernels that use them
    spirv              whether Vulkan is given SPIR-V directly, and not WGSL through wgpu
    matrices           for "coopmat", the shape in which each type that has one is multiplied
    subgroup_size      with `spirv`, the threads that share such a matrix and can swap values, or 0
    """

    backend: str
    name: str
    arch: str
    cores: int
    launch_us: float
    bytes_per_us: float
    flops_per_us: float
    alignment: int = 256
    max_operands: int = 128
    max_buffer_bytes: int = 2**40
    shared_bytes: int = 48 * 1024
    max_grid: int = 2**31 - 1
    max_iterations: int = 0
    branches: bool = False
    tensor_cores: str = ""
    dynamic_shared_bytes: int = 0
    spirv: bool = False
    matrices: tuple[MatrixShape, ...] = ()
    subgroup_size: int = 0

    def matrix_for(self, dtype: str) -> MatrixShape | None:
        return next((shape for shape in self.matrices if shape.dtype == dtype), None)

    # What follows from the back end is no field, since modules and tuning records store the fields.
    @property
    def has_blocks(self) -> bool:
        """Whether a kernel is many blocks of threads with shared memory, and not a few tasks on vectors."""
        return self.backend != "cpu"

    @property
    def is_processor(self) -> bool:
        """Whether kernels run on the host's own cores, as those of a software adapter do too."""
        return self.backend == "cpu" or self.arch == "software"

    @property
    def has_int64(self) -> bool:
        """Whether kernels can compute 64-bit offsets."""
        return not self.runs_shaders

    @property
    def runs_shaders(self) -> bool:
        """Whether a graphics driver compiles each kernel as it loads, and binds few buffers to it."""
        return self.backend in ("vulkan", "metal")
