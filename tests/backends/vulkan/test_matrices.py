"""The templates for cooperative matrices: run on the device's own, and compiled for those of other cards."""

import dataclasses
import shutil
import subprocess

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.gpu.launch import device_function
from gradkiln.backends.vulkan import glslang
from gradkiln.backends.vulkan.kernels import contraction
from gradkiln.backends.vulkan.kernels.functions import c_target
from gradkiln.backends.vulkan.kernels.scalar import GlslMath
from gradkiln.backends.vulkan.shader import decode_shader
from gradkiln.ir.program import Builder
from gradkiln.ir.state.schema import StateSchema
from gradkiln.ir.types import TensorType
from gradkiln.passes.context import PassContext
from gradkiln.train.build.compiler import RUN, Compiler, Entry, compile_ir
from gradkiln.train.build.options import precision_for

from support.kernel_cases import half_attention, tiled
from support.kernel_cases.half_attention import Problem
from support.kernel_cases.matrices import CARDS, GROUPS, offered, tile_sums
from support.kernels import Case, Half, case, check_forced, compile_forced


@pytest.mark.parametrize("group", GROUPS)
def test_matches_the_reference(matrices, group):
    """A card runs all the variants. A software adapter compiles slowly, so there the cases share them out."""
    spec, pairs = matrices.spec, []
    for shape in spec.matrices:
        for n, each in enumerate(group(shape.dtype)):
            found = offered(each, spec)
            pairs += [(each, one) for one in ([found[n % len(found)]] if spec.is_processor else found)]
    check_forced("vulkan", pairs)


def test_a_long_product_of_parts_in_tiles_of_three_matrices(matrices):
    spec, dtype = matrices.spec, matrices.spec.matrices[0].dtype

    def build(b, x, y, z, w):
        return b.emit("concat", x, y, z, axis=1) @ w

    each = case(
        "parts", build, *(Half(dtype, shape) for shape in [(40, 200), (40, 24), (40, 304), (528, 200)])
    )
    ranked = contraction.ranked(each.launch[0], spec)
    check_forced("vulkan", [(each, next(one for one in ranked if one.tile[1] == 192 and one.depth == 16))])


def test_a_product_shares_a_launch(matrices):
    dtype = matrices.spec.matrices[0].dtype
    members = tiled.product("NT", dtype, 40, 24, 56), tiled.product("NN", "tf32", 9, 20, 7)
    members += (case("sums", lambda b, x: b.emit("sum", x, axes=(1,)), (5, 700)),)
    joined = Case("joined", [each.parts[0] for each in members])
    assert decode_shader(compile_forced([(joined, None)], matrices.spec)[0][0]).matrices
    check_forced("vulkan", [(joined, None)])


@pytest.mark.skipif(not glslang.library_path(), reason="needs the vulkan extra")
@pytest.mark.skipif(not shutil.which("spirv-val"), reason="needs spirv-val, of spirv-tools")
@pytest.mark.parametrize("spec", CARDS, ids=lambda spec: spec.name)
def test_kernels_for_other_cards_are_valid(spec):
    shape = spec.matrices[CARDS.index(spec) % len(spec.matrices)]
    cases = [tiled.product("TN", shape.dtype, 2048, 96, 2048), next(tile_sums(shape.dtype))]
    cases += half_attention.cases("", Problem(shape.dtype, (1, 1, 64, 64), (1, 1, 64, 64), 64, causal=True))
    for binary in compile_forced([(each, None) for each in cases], spec)[0]:
        shader = decode_shader(binary)
        assert (shader.matrices, shader.subgroup_size) == ((shape,), spec.subgroup_size)
        command = ["spirv-val", "--target-env", "vulkan1.3", "-"]
        done = subprocess.run(command, input=shader.spirv, capture_output=True, check=False)
        assert not done.returncode, done.stdout + done.stderr


@pytest.mark.skipif(not glslang.library_path(), reason="needs the vulkan extra")
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "cooperative matrices"),
        ({"matrices": CARDS[2].matrices}, "this card has them only for float16"),
        ({"matrices": (), "tensor_cores": ""}, "none on NVIDIA"),
        (
            {"matrices": (), "tensor_cores": "", "spirv": False},
            "none through wgpu; pip install 'gradkiln[vulkan]'",
        ),
    ],
)
def test_the_report_of_a_bf16_build_says_what_a_card_gets(changes, words):
    g = gk.Graph()
    x = g.input("x", [64, 64])
    g.set_outputs([x @ x])
    compiler = Compiler(
        g, dataclasses.replace(CARDS[0], **changes), None, precision_for(g, "bf16", False, None)[0]
    )
    compiler.plan(Entry(RUN, (0,)), StateSchema({}))
    assert f"tensor cores   matmul ({words}" in str(compiler.report)


def test_blocks_of_a_crowded_launch_leave_room_for_each_other():
    members = tiled.product("TN", "float32", 784, 64, 256), tiled.product("TN", "float32", 256, 64, 256)
    launch = tuple(each.launch[0] for each in members)

    def shared_bytes(spec):
        return device_function(launch, spec, "kernel", c_target(), GlslMath).shared_bytes

    through_wgpu = dataclasses.replace(CARDS[0], spirv=False, cores=132)
    assert (
        shared_bytes(dataclasses.replace(through_wgpu, spirv=True)) <= 24 * 1024 < shared_bytes(through_wgpu)
    )


@pytest.mark.parametrize(("columns", "fused"), [(64, False), (4096, True)])
@pytest.mark.skipif(not glslang.library_path(), reason="needs the vulkan extra")
def test_only_a_product_with_many_tiles_also_sums_them(columns, fused):
    b = Builder()
    x, w = (
        b.slot(name, TensorType(shape, "bfloat16"))
        for name, shape in [("x", (128, 64)), ("w", (64, columns))]
    )
    y = x @ w
    module = b.finish({"y": y, "sums": b.emit("sum", b.reshape(y, (1, 128, columns)), axes=(1,))})
    plan = compile_ir(lambda: module, PassContext(CARDS[0]), "sums")
    assert (len(plan.dispatches) == 1) == fused


def test_a_step_on_matrices_has_the_right_gradients(matrices):
    rng, g = np.random.default_rng(0), gk.Graph()
    x, w = (rng.standard_normal(shape) / 4 for shape in [(37, 50), (50, 21)])
    g.set_outputs([g.sum(g.tanh(g.input("x", x.shape) @ g.parameter("w", w.shape))) / 1024])
    session, report = gk.build_session_with_report(
        g, device="vulkan", precision="fp16", optimizer=gk.Optimizer.sgd(1.0)
    )
    with session:
        session.set_parameter("w", w)
        session.step({"x": x})
        change = w - session.read_param("w")
    assert report.tensor_cores == {"matmul (cooperative matrices)": 2}
    np.testing.assert_allclose(1024 * change, x.T @ (1 - np.tanh(x @ w) ** 2), atol=5e-3)
