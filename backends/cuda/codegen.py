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
from ...ir.support.cache_folder import CacheFolder
from ...ir.support.errors import CompileError, DeviceError
from ...ir.support.threads import Workers, core_count
from ..gpu.block import Settings
from ..gpu.c_source import c_source
from ..gpu.launch import DeviceFunction, device_function
from ..kernel_cache import compile_missing, symbol
from ..tir.scalar import Math
from ..tir.writer import Expr, Writer, dtype_of, extern, integer, pure_extern
from . import nvrtc
from .kernels import instructions

# In place of TVM's preamble, whose headers these kernels never use and which take most of a second to parse.
_PREAMBLE = r"""
typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned long long Stamp;
struct __align__(64) CUtensorMap { unsigned long long opaque[16]; };

__device__ __forceinline__ uint narrow_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
  ushort bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  uint bits = __float_as_uint(x);
  return x != x ? 0x7fc0u : (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
#endif
}

__device__ __forceinline__ uint narrow_float16(float x) {
  ushort bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

__device__ __forceinline__ float widen_bfloat16(uint bits) { return __uint_as_float(bits << 16); }

__device__ __forceinline__ float widen_float16(uint bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((ushort)bits));
  return x;
}

__device__ __forceinline__ float exp2_or_zero(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float coarse_sigmoidf(float x) {
  return __fdividef(1.0f, 1.0f + exp2_or_zero(-1.44269504f * x));
}

// Minimax fits of erf(x) / x and of log2(1 - erf(x)). Each is within 4e-7 of erf, relatively.
__device__ __forceinline__ float coarse_erff(float x) {
  float a = fabsf(x), s = x * x;
  float near = x * (((-0.0243893204f * s + 0.112456296f) * s - 0.376107341f) * s + 1.12837902f);
  float power = ((-0.00246954938f * a + 0.0270250688f) * a - 0.143506577f) * a - 0.923329927f;
  float far = 1.0f - exp2_or_zero((power * a - 1.62579206f) * a - 0.000342256671f);
  return a < 0.5f ? near : copysignf(far, x);
}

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


class CudaMath(Math):
    def from_bits(self, bits: Expr) -> Expr:
        return pure_extern("float32", "__uint_as_float", bits)

    def to_bits(self, x: Expr, dtype: str = "uint32") -> Expr:
        if dtype_of(x) != "float32":
            # C++'s conversion, which keeps the bits. TVM would take its own to keep the sign.
            return pure_extern(dtype, dtype.removesuffix("32"), x)
        return self.cast(pure_extern("uint32", "__float_as_uint", x), dtype)

    def _narrow(self, x: Expr, dtype: str) -> Expr:
        return pure_extern("uint32", f"narrow_{dtype}", x)

    def _widen(self, bits: Expr, dtype: str) -> Expr:
        return pure_extern("float32", f"widen_{dtype}", bits)

    def exp(self, x: Expr) -> Expr:
        return self.call("__exp" if self.coarse else "exp", x)

    def sigmoid(self, x: Expr) -> Expr:
        return self.call("coarse_sigmoid", x) if self.coarse else super().sigmoid(x)

    def erf(self, x: Expr) -> Expr:
        return self.call("coarse_erf" if self.coarse else "erf", x)

    def call(self, function: str, *args: Expr) -> Expr:
        """By their C names, since TVM would pick the inexact intrinsic for some."""
        return pure_extern("float32", f"{function}f", *args)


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
    return f"{_PREAMBLE}{longs}\n{instructions.definitions(kernels)}{kernels}"


def program_source(launch: Launch, spec: DeviceSpec, choices: Sequence[Settings] | None) -> str:
    name = launch[0].name
    with Workers(1) as pool:
        return pool.submit(_source, {name: _function(launch, spec, name, choices)}, spec).result()


def _cubin(functions: Mapping[str, DeviceFunction], spec: DeviceSpec) -> bytes:
    # Only code for exactly this chip may use wgmma.
    return nvrtc.compile_cubin(_source(functions, spec), spec.arch + "a" * (spec.tensor_cores == "wgmma"))


def compile_launches(
    launches: Sequence[Launch],
    spec: DeviceSpec,
    choices: Sequence[Sequence[Settings] | None] | None = None,
    cache: CacheFolder | None = None,
) -> tuple[list[bytes], list[KernelCode]]:
    if cache:
        return compile_missing(
            cache, launches, choices, lambda new, own: _compile(new, spec, own, apart=True)
        )
    return _compile(launches, spec, choices, apart=False)


def _compile(
    launches: Sequence[Launch],
    spec: DeviceSpec,
    choices: Sequence[Sequence[Settings] | None] | None,
    apart: bool,
) -> tuple[list[bytes], list[KernelCode]]:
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


def _effort(launch: Launch) -> int:
    """Roughly how much code it makes. A tile's loops are unrolled, with the epilogue in them."""
    tiled = Kind.CONTRACTION, Kind.ATTENTION
    return sum(8 * (len(k.nodes) + 16) if k.kind in tiled else len(k.nodes) for k in launch)
