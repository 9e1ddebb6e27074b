"""Launches to cubins: TVM writes the CUDA C, and NVRTC compiles it. Neither needs a GPU."""

import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

import tvm
from tvm import tirx

from ...ir.device import DeviceSpec
from ...ir.kernel import Launch
from ...ir.ops import Kind
from ...ir.plan import KernelCode
from ...ir.support.errors import CompileError, DeviceError
from ...ir.support.threads import Workers, core_count
from ..gpu.block import Settings
from ..gpu.c_source import c_source
from ..gpu.launch import DeviceFunction, device_function
from ..kernel_cache import Choices, Compiled, compile_missing, symbol
from ..tir.writer import Writer, extern, integer
from . import nvrtc
from .kernels import instructions
from .kernels.scalar import FUNCTIONS, CudaMath

# In place of TVM's preamble, whose headers these kernels never use and which take most of a second to parse.
_TYPES = r"""
typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned long long Stamp;
struct __align__(64) CUtensorMap { unsigned long long opaque[16]; };
"""

_WAITS_AND_STAMPS = r"""
__device__ __forceinline__ Stamp nanoseconds() {
  Stamp now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now) : : "memory");
  return now;
}

// A kernel may be launched before those that it depends on have finished, and waits for them here.
// With `release`, the kernels after it are launched while it runs, and not only as its blocks end.
// `stamps` is null unless the run is timed. Both start at zero, so the first holds the start's complement.
__device__ __forceinline__ void await_inputs(Stamp* stamps, bool release) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (release) asm volatile("griddepcontrol.launch_dependents;");
#endif
  if (stamps && threadIdx.x == 0) atomicMax(stamps, ~nanoseconds());
}

__device__ __forceinline__ void stamp_end(Stamp* stamps) {
  if (stamps) {
    __syncthreads();
    if (threadIdx.x == 0) atomicMax(stamps + 1, nanoseconds());
  }
}
"""

_LONG_TYPES = "typedef long long int64_t;\ntypedef unsigned long long uint64_t;\n"

_LAUNCHES_PER_PROGRAM = 16


def _await_inputs(cores: int, writer: Writer, blocks: int) -> None:
    # Blocks that are launched into a full device crowd onto the few idle cores, and the step slows down.
    release = integer(int(2 * blocks <= cores))
    writer.emit(tirx.Evaluate(extern("int32", "await_inputs", release)))


def _with_stamps(source: str) -> str:
    """Gives a kernel its last parameter. TVM's kernels never return early, so every thread meets the end."""
    head, _, body = source.rstrip().partition(") {\n")
    if "\n" in head or not body.endswith("}") or body.count("await_inputs(") != 1 or "return" in body:
        raise CompileError(f"TVM {tvm.__version__} lays out a CUDA kernel in an unknown way")
    body = body[:-1].replace("await_inputs(", "await_inputs(stamps, ")
    return f"{head}, Stamp* stamps) {{\n{body}  stamp_end(stamps);\n}}\n\n"


def _target(spec: DeviceSpec) -> tvm.target.Target:
    return tvm.target.Target({"kind": "cuda", "arch": spec.arch})


def _function(
    launch: Launch, spec: DeviceSpec, name: str, choices: Sequence[Settings] | None
) -> DeviceFunction:
    preamble = functools.partial(_await_inputs, spec.cores)
    made = device_function(launch, spec, name, _target(spec), CudaMath, preamble, choices)
    if (excess := made.shared_bytes - made.shared_limit(spec)) > 0:
        raise DeviceError(f"{name} needs {excess:,} bytes more shared memory than {spec.name} has for it")
    return made


def _source(functions: Mapping[str, DeviceFunction], spec: DeviceSpec) -> str:
    target = _target(spec)
    kernels = "".join(_with_stamps(c_source(name, made.function, target)) for name, made in functions.items())
    longs = _LONG_TYPES if "int64_t" in kernels else ""
    return f"{_TYPES}{FUNCTIONS}{_WAITS_AND_STAMPS}{longs}\n{instructions.definitions(kernels)}{kernels}"


def program_source(launch: Launch, spec: DeviceSpec, choices: Sequence[Settings] | None) -> str:
    name = symbol(*launch)
    with Workers(1) as pool:
        return pool.submit(_source, {name: _function(launch, spec, name, choices)}, spec).result()


def _cubin(functions: Mapping[str, DeviceFunction], spec: DeviceSpec) -> bytes:
    # Only code for exactly this chip may use wgmma.
    return nvrtc.compile_cubin(_source(functions, spec), spec.arch + "a" * (spec.tensor_cores == "wgmma"))


def compile_launches(
    launches: Sequence[Launch], spec: DeviceSpec, choices: Choices = None, apart: bool = False
) -> Compiled:
    """Launches that are not kept `apart` share programs, which saves NVRTC a little time."""
    workers = core_count()
    size = 1 if apart else max(1, min(_LAUNCHES_PER_PROGRAM, len(launches) // (2 * workers)))
    batches = [launches[first : first + size] for first in range(0, len(launches), size)]
    programs: dict[int, Future[bytes]] = {}
    kernels: dict[int, KernelCode] = {}
    with Workers(workers) as pool:
        # The longest first, so that NVRTC is nearly done when the last has been written.
        for program in sorted(range(len(batches)), key=lambda n: -sum(map(_effort, batches[n]))):
            functions = {}
            for number, launch in enumerate(batches[program], program * size):
                name = symbol(*launch) if apart else f"{launch[0].name}_{number}"
                made = functions[name] = _function(launch, spec, name, choices[number] if choices else None)
                shape = made.blocks, made.threads, made.arguments, made.dynamic_shared_bytes, made.tensor_maps
                kernels[number] = KernelCode(name, program, *shape)
            programs[program] = pool.submit(_cubin, functions, spec)
        return [programs[n].result() for n in sorted(programs)], [kernels[n] for n in sorted(kernels)]


compile_cached = functools.partial(compile_missing, functools.partial(compile_launches, apart=True))


def _effort(launch: Launch) -> int:
    """Roughly how much code it makes. A tile's loops are unrolled, with the epilogue in them."""
    tiled = Kind.CONTRACTION, Kind.ATTENTION
    return sum(8 * (len(k.nodes) + 16) if k.kind in tiled else len(k.nodes) for k in launch)
