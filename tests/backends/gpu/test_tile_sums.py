"""Products that also reduce their results down the columns, on each GPU template and at forced settings."""

import dataclasses

import numpy as np
import pytest

from gradkiln.backends import settings_space
from gradkiln.backends.cuda.kernels.contraction import TensorContraction
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.backends.devices import open_device
from gradkiln.backends.gpu.tiles import TiledContraction
from gradkiln.ir.support.errors import CompileError

from support.kernel_cases.tiled import backward, cut, forward, softmax
from support.kernels import Case, case, check_forced, compile_forced, part


def one_trip():
    """No barrier of the product's own loop lies between its last read of the operands and the sums."""

    def build(b, x, w):
        y = x @ w
        return y, b.emit("sum", cut(b, y, y), axes=(1,))

    return case("one trip", build, (256, 8), (8, 32))


def on_tensor_cores(wgmma):
    """Three runs leave half of the last tile empty where a tile holds two."""
    tiles = (
        [(256, 64), (128, 256), (64, 128), (128, 32)]
        if wgmma
        else [(128, 64), (128, 32), (64, 32), (128, 128)]
    )
    cases = [
        forward("bfloat16", (4, 8, 12, 8), 72),
        backward("float16", (3, 8, 8, 16), 264),
        forward("float16", (1, 16, 12, 24), 20),
        softmax("bfloat16", 320, 44),
    ]
    return [(each, TensorContraction(tile, 2, wgmma)) for each, tile in zip(cases, tiles, strict=True)]


def in_f32():
    return [
        (forward("float32", (4, 8, 12, 3), 36), TiledContraction((128, 32), (4, 4), 1, True)),
        (backward("float32", (3, 8, 8, 5), 132), TiledContraction((64, 128), (4, 8), 1, True)),
        (softmax("float32", 256, 68), TiledContraction((128, 64), (8, 4), 1, True)),
        (one_trip(), TiledContraction((128, 32), (4, 4), 2, True)),
    ]


GROUPS = {"mma": lambda: on_tensor_cores(False), "wgmma": lambda: on_tensor_cores(True), "f32": in_f32}


@pytest.mark.parametrize(("backend", "group"), [*(("cuda", group) for group in GROUPS), ("vulkan", "f32")])
def test_matches_the_reference(need_or_emulate, backend, group):
    spec = open_device(need_or_emulate(backend)).spec
    if group != "f32" and spec.tensor_cores not in ("wgmma", group):
        pytest.skip(f"{spec.name} lacks these instructions")
    check_forced(backend, GROUPS[group]())


@pytest.mark.parametrize("backend", ["cuda", "vulkan"])
def test_two_such_kernels_share_a_launch(need_or_emulate, backend):
    both = forward("bfloat16", (1, 8, 8, 8), 12), backward("float32", (2, 8, 8, 4), 8)
    check_forced(need_or_emulate(backend), [(Case("joined", [each.parts[0] for each in both]), None)])


@pytest.mark.parametrize("group", GROUPS)
def test_nvrtc_compiles_them(group):
    pytest.importorskip("cuda.bindings", reason="needs the cuda extra")
    pairs = GROUPS[group]()
    assert len(compile_forced(pairs, spec_for("sm_90" if group == "wgmma" else "sm_80"))[1]) == len(pairs)


@pytest.mark.parametrize("arch", ["sm_75", "sm_86", "sm_90"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_tuner_is_offered_only_tiles_of_whole_runs(arch, dtype):
    for each in (forward(dtype, (8, 16, 16, 64), 192), softmax(dtype, 320, 96)):
        (kernel,) = each.launch
        offered = settings_space(kernel, spec_for(arch)).values()
        assert len(offered) > 1
        for settings in offered:
            rows, columns = settings.tile
            assert rows % kernel.swept.shape[1] == 0 and columns.bit_count() == 1
            assert "cells" not in dataclasses.asdict(settings) and "TMA" not in getattr(
                settings, "instruction", ""
            )


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [((4, 64, 8), (1,), "float32"), ((2, 128, 8), (0,), "float32"), ((2, 128, 8), (1,), "int32")],
)
def test_other_reductions_cannot_follow_a_product(shape, axes, dtype):
    def build(b, x, w):
        y = b.reshape(x @ w, shape)
        return b.emit("sum", y if dtype == "float32" else b.emit("cast", y, dtype=dtype), axes=axes)

    with pytest.raises(CompileError, match="do not fit"):
        part(build, np.zeros((256, 3), "float32"), (3, 8))


def test_a_product_cannot_read_a_reduction_of_its_own_kernel():
    def build(b, x, w):
        return b.reshape(x - b.emit("sum", x, axes=(1,)), (256, 8)) @ w

    with pytest.raises(CompileError, match="leaves its anchor's order"):
        part(build, (2, 128, 8), (8, 8))
