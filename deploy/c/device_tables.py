"""What cpu.c and cuda.c each need besides the common tables."""

from ...backends.cpu.binary import POOL_RUN, POOL_SERVE, SCRATCH_BYTES
from ...backends.cpu.runtime import pool
from ...backends.cuda.versions import overlaps_launches
from ...ir.plan import TensorMap
from .header import literal
from .tables import Tables

# What `__builtin_cpu_supports` must find. The others need only what their machine always has.
_FEATURES = {
    "x86-64-v3": ("avx2", "fma", "bmi2"),
    "x86-64-v4": ("avx2", "fma", "bmi2", "avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512cd"),
}


def cpu(tables: Tables, arch: str) -> None:
    supported = " && ".join(f'__builtin_cpu_supports("{each}")' for each in _FEATURES.get(arch, ())) or "1"
    tables.define(POOL_RUN=POOL_RUN, POOL_SERVE=POOL_SERVE, SCRATCH_BYTES=SCRATCH_BYTES, SUPPORTED=supported)
    tables.define(**{f"POOL_{name.upper()}": offset for name, offset in pool.LAYOUT.items()})
    # Under names of our own, since a kernel's could be one that C or the library has a use for.
    for n, symbol in enumerate(tables.kernels):
        tables.declare(f'Kernel kernel_{n} __asm__("{symbol}");')
    tables.array("Entry", "kernels", (f"kernel_{n}" for n in range(len(tables.kernels))))


def cuda(tables: Tables, arch: str) -> None:
    """The cubins, the kernels and the order of each plan's dispatches."""
    cubins = list(dict.fromkeys(binary for _, binary in tables.kernels.values()))
    tables.define(BINARIES=len(cubins), KERNELS=len(tables.kernels))
    tables.define(LEVEL=arch.removeprefix("sm_"), OVERLAPS=int(overlaps_launches(arch)))
    tables.array("int64_t", "binaries", (tables.store(memoryview(cubin)) for cubin in cubins))
    kernels = []
    for n, (code, cubin) in enumerate(tables.kernels.values()):
        maps = tables.array("TensorMap", f"maps_{n}", map(_map_row, code.tensor_maps))
        sizes = code.threads, code.dynamic_shared_bytes, len(code.arguments), len(code.tensor_maps)
        kernels.append((literal(code.name), cubins.index(cubin), *sizes, maps))
    tables.array("Kernel", "kernels", kernels)
    orders = []
    for n, plan in enumerate(tables.plans):
        edges = [(earlier, later) for later, after in enumerate(plan.dependencies()) for earlier in after]
        orders.append((tables.array("Edge", f"edges_{n}", edges), len(edges)))
    tables.array("Order", "orders", orders)


def _map_row(map: TensorMap) -> tuple[object, ...]:
    return map.parameter, len(map.shape), map.offset, map.shape, map.strides, map.box
