"""Launches to SPIR-V: TVM writes C, which becomes GLSL, and glslang compiles that. It needs no adapter."""

import functools
import re
from collections.abc import Iterator, Sequence

from ...ir.device import DeviceSpec, MatrixShape
from ...ir.kernel import Kernel, Launch
from ...ir.ops import OPS
from ...ir.plan import KernelCode
from ...ir.support.threads import Workers, core_count
from ..gpu.block import Settings
from ..gpu.c_source import c_source
from ..gpu.launch import DeviceFunction, device_function
from ..kernel_cache import Choices, Compiled, compile_missing
from ..shaders.functions import functions_called
from ..shaders.grid import fold
from ..shaders.limits import check_limits
from .glsl import translate
from .glslang import compile_glsl
from .kernels.functions import c_target, definition
from .kernels.scalar import GlslMath
from .shader import Shader, encode_shader

_EXTENSIONS = "EXT_control_flow_attributes", "EXT_shader_16bit_storage", "EXT_spirv_intrinsics"
_MATRIX_EXTENSIONS = (
    *("KHR_cooperative_matrix", "KHR_memory_scope_semantics"),
    "EXT_shader_explicit_arithmetic_types_float16",
)
_SUBGROUP_BARRIER = """#pragma use_vulkan_memory_model
void subgroup_barrier() {
  controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
}"""
# SPIR-V's Aliased. An update writes its own operand, and one may be seen both as elements and as vectors.
_MAY_ALIAS = "spirv_decorate(20)"
_LOOP_END = re.compile(r"^( *(?:\[\[dont_unroll\]\] )?for \(int \w+ = 0; \w+ < \d+)", re.MULTILINE)


def _matrices_in(source: str, spec: DeviceSpec) -> tuple[MatrixShape, ...]:
    return tuple(shape for shape in spec.matrices if f"coopmat<{shape.dtype}_t" in source)


def _uses_subgroups(source: str) -> bool:
    return "coopmat<" in source or "subgroupShuffle" in source


def _opening(made: DeviceFunction, spec: DeviceSpec, body: str) -> Iterator[str]:
    """Nothing promises that a subgroup is a run of threads, so a kernel that counts on it renumbers them."""
    width, depth = fold(made.blocks, spec.max_grid)
    thread = "gl_LocalInvocationID.x"
    if _uses_subgroups(body):
        # Shuffles alone also work in larger subgroups than they were written for.
        size = f"{spec.subgroup_size}u" if _matrices_in(body, spec) else "gl_SubgroupSize"
        thread = f"gl_SubgroupID * {size} + gl_SubgroupInvocationID"
    yield f"layout(local_size_x = {made.threads}) in;\nvoid main() {{"
    yield f"  int thread = int({thread});"
    yield f"  int block = int({f'gl_WorkGroupID.z * {width}u + ' * (depth > 1)}gl_WorkGroupID.x);"
    if width * depth > made.blocks:
        yield f"  if (block >= {made.blocks}) return;"


def _qualifiers(launch: Launch) -> list[str]:
    """For each operand. An input whose memory no output can take may be read through a faster cache."""

    def is_constant(kernel: Kernel, n: int) -> bool:
        outputs = range(len(kernel.outputs))
        return n < kernel.inputs and not any(kernel.may_overwrite(n, output) for output in outputs)

    return [
        _MAY_ALIAS + " readonly" * is_constant(kernel, n)
        for kernel in launch
        for n in range(len(kernel.operands))
    ]


def _source(launch: Launch, made: DeviceFunction, spec: DeviceSpec) -> str:
    buffers, shared, body = translate(c_source("kernel", made.function, c_target()))
    matrices, qualifiers = _matrices_in(body, spec), _qualifiers(launch)
    extensions = [*_EXTENSIONS, *(_MATRIX_EXTENSIONS if matrices else ())]
    extensions += ["KHR_shader_subgroup_shuffle"] * _uses_subgroups(body)
    extensions += ["EXT_bfloat16" for shape in matrices if shape.dtype == "bfloat16"]
    if spec.arch == "software":
        # Unrolled loops take such a driver seconds to compile. The grid's height is 1, which it cannot know.
        body = _LOOP_END.sub(r"\1 * int(gl_NumWorkGroups.y)", body)
    lines = [
        "#version 460",
        *(f"#extension GL_{name} : require" for name in extensions),
        *[_SUBGROUP_BARRIER] * bool(matrices),
        *(
            f"layout(binding = {n}) {qualifiers[made.arguments[n]]} buffer Buffer{n} {{ {type} {name}[]; }};"
            for n, (type, name) in enumerate(buffers)
        ),
        *(f"shared {declaration}" for declaration in shared),
        *map(definition, functions_called(body)),
        *_opening(made, spec, body),
        body,
    ]
    return "\n".join(lines) + "\n"


def _function(launch: Launch, spec: DeviceSpec, choices: Sequence[Settings] | None) -> DeviceFunction:
    math = functools.partial(GlslMath, subgroup_size=spec.subgroup_size)
    made = device_function(launch, spec, "kernel", c_target(), math, None, choices)
    check_limits(launch, made, spec)
    return made


def _flops(launch: Launch) -> int:
    return sum(
        OPS[node.op].cost(node.type, [kernel.nodes[arg].type for arg in node.args]).flops
        for kernel in launch
        for node in kernel.nodes[kernel.inputs :]
    )


def _binary(launch: Launch, made: DeviceFunction, spec: DeviceSpec) -> bytes:
    source = _source(launch, made, spec)
    matrices = _matrices_in(source, spec)
    lanes = spec.subgroup_size if _uses_subgroups(source) else 0
    return encode_shader(Shader(compile_glsl(source), len(made.arguments), _flops(launch), matrices, lanes))


def program_source(launch: Launch, spec: DeviceSpec, choices: Sequence[Settings] | None) -> str:
    with Workers(1) as pool:
        return pool.submit(_source, launch, _function(launch, spec, choices), spec).result()


def compile_launches(launches: Sequence[Launch], spec: DeviceSpec, choices: Choices = None) -> Compiled:
    binaries, kernels = [], []
    with Workers(min(4, core_count())) as pool:
        for number, launch in enumerate(launches):
            made = _function(launch, spec, choices[number] if choices else None)
            binaries.append(pool.submit(_binary, launch, made, spec))
            kernels.append(
                KernelCode(f"{launch[0].name}_kernel", number, made.blocks, made.threads, made.arguments)
            )
        return [binary.result() for binary in binaries], kernels


compile_cached = functools.partial(compile_missing, compile_launches)
