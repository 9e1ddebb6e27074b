"""Launches to WGSL, through TVM's generator. It needs no adapter: the driver compiles the text on loading."""

import functools
import re
from collections.abc import Sequence

import tvm
from tvm import tirx

from ...ir.device import DeviceSpec
from ...ir.kernel import Launch
from ...ir.plan import KernelCode
from ...ir.support.errors import CompileError
from ..gpu.block import THREADS, Settings
from ..gpu.launch import LONE_HALVES, DeviceFunction, device_function
from ..kernel_cache import Choices, Compiled, compile_missing
from ..shaders.grid import fold
from ..shaders.limits import check_limits
from .kernels.functions import link
from .kernels.scalar import WgslMath, seal_bindings

_GRID_UNIFORM = re.compile(r"struct PODArgs \{.*?var<uniform> podArgs : PODArgs;\n", re.DOTALL)
_GRID_TEST = re.compile(r"  if \(blockIdx\.z .* podArgs\.packGridDimX\) \{ return; \}\n")
_LOOP_END = re.compile(r"(for \(var [^;]*; \w+ < \d+i)")
_HALVES_BUFFER = re.compile(rf"\b({LONE_HALVES}\d+ : array)<u32>")
_HALF_STORE = re.compile(rf"^( *)({LONE_HALVES}\d+)\[(.*)\] = (.*);$", re.MULTILINE)
_BLOCK_NUMBER = "blockIdx.z * gridDim.x + blockIdx.x"


def _fix_grid(source: str, blocks: int, spec: DeviceSpec) -> str:
    """TVM reads the last block's number from a uniform. Knowing it here saves every launch a binding."""
    width, depth = fold(blocks, spec.max_grid)
    test = f"  if ({_BLOCK_NUMBER} >= {blocks}u) {{ return; }}\n" if width * depth > blocks else ""
    source, uniforms = _GRID_UNIFORM.subn("", source)
    source, tests = _GRID_TEST.subn(test, source)
    if (uniforms, tests) != (1, 1):
        raise CompileError(f"TVM {tvm.__version__} lays out a WGSL kernel's grid in an unknown way")
    return source.replace(
        _BLOCK_NUMBER, "blockIdx.x" if depth == 1 else f"blockIdx.z * {width}u + blockIdx.x"
    )


def _store_halves_atomically(source: str) -> str:
    """Another thread may own the other half of the word, so each one clears and sets only its own bits."""
    store = (
        r"\1{ let at = u32(\3); let shift = (at & 1u) << 4u; "
        r"atomicAnd(&\2[at >> 1u], ~(0xffffu << shift)); atomicOr(&\2[at >> 1u], (\4) << shift); }"
    )
    return _HALF_STORE.sub(store, _HALVES_BUFFER.sub(r"\1<atomic<u32>>", source))


def _generate(
    launch: Launch, spec: DeviceSpec, name: str, choices: Sequence[Settings] | None
) -> tuple[str, DeviceFunction]:
    target = tvm.target.Target({"kind": "webgpu", "max_shared_memory_per_block": spec.shared_bytes})
    made = device_function(launch, spec, name, target, WgslMath, seal_bindings, choices)
    check_limits(launch, made, spec)
    # WGSL has no way to ask for unrolling.
    module = tirx.transform.UnrollLoop()(tvm.IRModule({name: made.function}))
    source = tvm.get_global_func("target.build.webgpu")(module, target).inspect_source("wgsl")
    source = _store_halves_atomically(source.replace("var<storage, read>", "var<storage, read_write>"))
    if spec.arch == "software":
        # Unrolled loops take such a driver seconds to compile. The grid's height is 1, which it cannot know.
        source = _LOOP_END.sub(r"\1 * i32(gridDim.y)", source)
    return link(_fix_grid(source, made.blocks, spec)), made


def program_source(launch: Launch, spec: DeviceSpec, choices: Sequence[Settings] | None) -> str:
    return compile_launches([launch], spec, [choices])[0][0].decode()


def compile_launches(launches: Sequence[Launch], spec: DeviceSpec, choices: Choices = None) -> Compiled:
    binaries, kernels = [], []
    for number, launch in enumerate(launches):
        name = f"{launch[0].name}_kernel"
        source, made = _generate(launch, spec, name, choices[number] if choices else None)
        binaries.append(source.encode())
        kernels.append(KernelCode(name, number, made.blocks, THREADS, made.arguments))
    return binaries, kernels


compile_cached = functools.partial(compile_missing, compile_launches)
