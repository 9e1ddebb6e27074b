"""Which template writes each kernel. Importing this imports the compiler."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ..ir.device import DeviceSpec
from ..ir.kernel import Kernel
from ..ir.ops import Kind
from ..ir.ops.reduce import CUMULATIVE
from .cpu.kernels import attention as cpu_attention
from .cpu.kernels import contraction as cpu_contraction
from .cpu.kernels import convolution as cpu_convolution
from .cpu.kernels import cumulative as cpu_cumulative
from .cpu.kernels import grouped as cpu_grouped
from .cpu.kernels import pointwise as cpu_pointwise
from .cpu.kernels import reduction as cpu_reduction
from .cpu.kernels import scatter as cpu_scatter
from .cpu.kernels import sorting as cpu_sorting
from .cpu.kernels import sweep as cpu_sweep
from .cpu.kernels import thin
from .cuda.kernels import attention as cuda_attention
from .cuda.kernels import contraction as cuda_contraction
from .cuda.kernels import convolution as cuda_convolution
from .cuda.kernels import matmul, matrix_vector, short_product
from .cuda.kernels import packed_vector as cuda_packed_vector
from .gpu import (
    attention,
    contraction,
    cumulative,
    depthwise,
    packed_vector,
    pointwise,
    reduction,
    scatter,
    sorting,
    sweep,
    turned_codes,
)
from .vulkan.kernels import attention as vulkan_attention
from .vulkan.kernels import contraction as vulkan_contraction


class Template(Protocol):
    """A module that offers settings: `ranked` lists those to tune over, the most promising first.

    Settings are a frozen dataclass whose `emit(kernel, where)` writes the kernel, into a Frame on the CPU
    and a Block on a GPU. Tuning records hold its fields.
    """

    def default(self, kernel: Kernel, spec: DeviceSpec) -> Any: ...

    def ranked(self, kernel: Kernel, spec: DeviceSpec) -> Sequence[Any]: ...


class Special(Template, Protocol):
    def accepts(self, kernel: Kernel, spec: DeviceSpec) -> bool: ...


class Row(NamedTuple):
    """Two that take every kernel, and for some back ends those to try first, in order."""

    cpu: Template
    gpu: Template
    special: Mapping[str, Sequence[Special]] = {}


# By the anchor's operator, whichever of its results a kernel makes, or else by its kind.
TEMPLATES: dict[str | Kind, Row] = {
    Kind.POINTWISE: Row(cpu_pointwise, pointwise, {"cuda": [turned_codes], "vulkan": [turned_codes]}),
    Kind.REDUCE: Row(
        cpu_reduction, reduction, {"cuda": [cuda_packed_vector, matrix_vector], "vulkan": [packed_vector]}
    ),
    Kind.CONTRACTION: Row(
        cpu_contraction,
        contraction,
        {
            "cpu": [cpu_grouped, thin, cpu_convolution],
            "cuda": [short_product, depthwise, matmul, cuda_convolution, cuda_contraction],
            "vulkan": [depthwise, vulkan_contraction],
            "metal": [depthwise],
        },
    ),
    Kind.ATTENTION: Row(cpu_attention, attention, {"cuda": [cuda_attention], "vulkan": [vulkan_attention]}),
    Kind.SCATTER: Row(cpu_scatter, scatter),
    **dict.fromkeys((*CUMULATIVE, "running", "recurrence"), Row(cpu_cumulative, cumulative)),
    "sweep": Row(cpu_sweep, sweep),
    **dict.fromkeys(("sort", "merge", "search"), Row(cpu_sorting, sorting)),
}


def template_for(kernel: Kernel, spec: DeviceSpec) -> Template:
    op = kernel.nodes[kernel.anchors[0]].op if kernel.anchors else kernel.kind
    row = TEMPLATES.get(op) or TEMPLATES[kernel.kind]
    accepting = (each for each in row.special.get(spec.backend, ()) if each.accepts(kernel, spec))
    return next(accepting, row.gpu if spec.has_blocks else row.cpu)
