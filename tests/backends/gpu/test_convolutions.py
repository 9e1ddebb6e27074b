"""Channels-last convolutions and column reductions on the GPU templates, at odd sizes and forced settings."""

import pytest

from gradkiln.backends.cuda.kernels import halo
from gradkiln.backends.cuda.kernels.convolution import TensorConvolution
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.backends.devices import open_device
from gradkiln.backends.gpu.columns import ColumnReduction
from gradkiln.backends.gpu.reduction import RowReduction
from gradkiln.backends.gpu.tiles import TiledContraction

from support.kernel_cases.tiled import convolutions
from support.kernels import case, check_forced, compile_forced


def on_tensor_cores(wgmma):
    tiles = (
        [(256, 64), (64, 256), (128, 32), (64, 128)] if wgmma else [(128, 64), (32, 128), (64, 32), (32, 32)]
    )
    shapes = [
        ("bfloat16", (3, 13, 11, 24), (128, 3, 3, 24), (2, 2), (1, 1), (1, 1), 1, 2),
        ("float16", (2, 9, 15, 64), (72, 3, 2, 64), (1, 1), (2, 0), (2, 3), 1, 3),
        ("bfloat16", (2, 17, 12, 16), (128, 5, 4, 8), (3, 4), (2, 3), (2, 2), 2),
        ("bfloat16", (2, 8, 7, 6), (10, 1, 3, 3), (2, 1), (0, 1), (1, 1), 2),
    ]
    for n, (shape, tile) in enumerate(zip(shapes, tiles, strict=True)):
        settings = TensorConvolution(tile, 2 + n % 3, wgmma, (n % 2 == 0, n % 2 == 1))
        yield from ((each, settings) for each in convolutions(*shape))


def with_halos():
    for shape, tile, stages in [
        (("bfloat16", (3, 13, 11, 136), (72, 3, 3, 136), (1, 1), (1, 1)), (128, 128), 4),
        (("float16", (2, 19, 15, 24), (40, 3, 2, 24), (1, 1), (5, 0), (2, 3)), (256, 32), 3),
    ]:
        for each in list(convolutions(*shape))[:2]:
            yield each, halo.fitted(each.launch[0], tile, stages)


def in_f32():
    staged, direct = TiledContraction((64, 64), (4, 4), 2, True), TiledContraction((32, 32), (4, 4), 1, False)
    for shape, settings in [
        (((3, 7, 9, 4), (16, 3, 3, 4), (2, 2), (1, 1), (1, 1), 1, 2), staged),
        (((2, 11, 12, 6), (32, 5, 3, 3), (3, 4), (2, 3), (2, 2), 2), direct),
    ]:
        yield from ((each, settings) for each in convolutions("float32", *shape))


def columns():
    def standardised(b, x):
        mean = b.emit("sum", x, axes=(1,)) * (1 / x.shape[1])
        squares = b.emit("sum", (x - mean) * (x - mean), axes=(1,))
        return mean, b.emit("max", x, axes=(1,)), (x - mean) * b.emit("rsqrt", squares)

    def grouped(b, x):
        return x - b.emit("sum", x, axes=(1, 3))

    yield case("in-registers", standardised, (5, 61, 12)), ColumnReduction(32, 2)
    yield case("in-trips", standardised, (3, 45, 100)), ColumnReduction(4, 3)
    yield case("alone", standardised, (70, 5, 24)), ColumnReduction(1, 5, 2)
    yield case("groups", grouped, (3, 37, 5, 4)), RowReduction(16, 4, 2)
    yield case("odd-groups", grouped, (2, 70, 3, 6)), RowReduction(128, 6, 1)


GROUPS = {
    "mma": lambda: on_tensor_cores(False),
    "wgmma": lambda: on_tensor_cores(True),
    "halo": with_halos,
    "f32": in_f32,
    "columns": columns,
}


@pytest.mark.parametrize("group", ["mma", "wgmma", "halo"])
def test_images_reach_tensor_cores_by_asynchronous_copies(group):
    pytest.importorskip("cuda.bindings", reason="needs the cuda extra")
    from gradkiln.backends.cuda.codegen import program_source

    spec, pairs = spec_for("sm_80" if group == "mma" else "sm_90"), list(GROUPS[group]())
    for each, settings in pairs[:9]:
        assert "widen_" not in program_source(each.launch, spec, [settings]).partition("__global__")[2], (
            each.name
        )
    assert compile_forced(pairs[:3], spec)[0]


@pytest.mark.parametrize(
    ("backend", "group"), [*(("cuda", group) for group in GROUPS), ("vulkan", "f32"), ("vulkan", "columns")]
)
def test_matches_the_reference(need_or_emulate, backend, group):
    device = open_device(need_or_emulate(backend))
    if group in ("mma", "wgmma", "halo") and device.spec.tensor_cores not in ("wgmma", group):
        pytest.skip(f"{device.spec.name} lacks these instructions")
    check_forced(backend, GROUPS[group]())
