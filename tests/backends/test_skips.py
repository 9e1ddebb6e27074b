"""Templates leave out what a kernel's Skips allow, and nothing else."""

import dataclasses

import numpy as np
import pytest

from gradkiln.backends import compile_launches, settings_space
from gradkiln.backends.cuda.kernels import matmul
from gradkiln.backends.cuda.kernels.persistent import PersistentMatmul
from gradkiln.backends.devices import open_device
from gradkiln.ir.kernel import Skips, Span, TrueSize
from gradkiln.ir.reference import run_kernel

from support.kernels import Case, Half, execute, part

TEXTS, BOUND, WIDTH = 2, 384, 24
# The second true size, less one.
LENGTH = TrueSize(1, 1, -1)


def skipping(name, skips, build, *inputs):
    made = part(lambda b, _, *xs: build(b, *xs), np.zeros(2, "int32"), *inputs)
    kernel = dataclasses.replace(made.kernel, skips=skips)
    return Case(name, [made._replace(kernel=kernel)])


def norm(b, x):
    total = b.emit("sum", x * x, axes=(1,))
    return [x / total, total]


def product(b, x, y):
    return b.emit("matmul", x, y)


def cases(halves):
    rows, along = TEXTS * BOUND, (Span(1, BOUND, LENGTH),)
    operand = (lambda *shape: Half(halves, shape)) if halves else lambda *shape: shape
    # With an odd width, Hopper's copy engine cannot fetch them.
    products = [
        skipping("rows", Skips(along), product, operand(rows, 21), operand(21, WIDTH)),
        skipping("terms", Skips((), along), product, operand(WIDTH, rows), operand(rows, 21)),
    ]
    others = [
        skipping("pointwise", Skips((Span(WIDTH, BOUND, LENGTH),)), lambda b, x: x + 1.0, (rows, WIDTH)),
        skipping("norm", Skips(along), norm, (rows, WIDTH)),
    ]
    return products if halves else products + others


def loaded(device, case):
    """With the first settings whose trips divide the bound, since no others can skip terms."""
    device, (kernel,) = open_device(device), case.launch
    offered = settings_space(kernel, device.spec).items()
    text = next(text for text, each in offered if 128 % getattr(each, "depth", 1) == 0)
    binaries, codes = compile_launches([case.launch], device.spec, {kernel.key: text})
    return device.load(binaries, codes)[0], codes[0]


@pytest.mark.parametrize(
    ("backend", "halves"),
    [("cpu", ""), ("vulkan", ""), ("vulkan", "float16"), ("cuda", ""), ("cuda", "bfloat16")],
)
def test_what_lies_well_beyond_the_true_size_is_skipped(need_or_emulate, backend, halves):
    device = need_or_emulate(backend)
    for case in cases(halves):
        check(device, case, loaded(device, case))


@pytest.mark.parametrize(("height", "helpers"), [(64, 1), (128, 5)])
def test_the_copy_engine_skips_with_the_warps_that_multiply(need_or_emulate, monkeypatch, height, helpers):
    """Two blocks take all the tiles, so their ring of stages goes on behind one that was skipped."""
    device, rows, along = need_or_emulate("cuda"), TEXTS * BOUND, (Span(1, BOUND, LENGTH),)
    if open_device(device).spec.tensor_cores != "wgmma":
        pytest.skip("only Hopper has the copy engine")
    monkeypatch.setattr(matmul, "ranked", lambda *_: [PersistentMatmul((height, 32), 3, helpers, 2, False)])

    def joined(b, x, u, w, v):
        return product(b, b.emit("concat", x, u, axis=1), b.emit("concat", w, v, axis=0))

    for name, skips, build, *shapes in (
        ("rows", Skips(along), product, (rows, 136), (136, 40)),
        ("terms", Skips((), along), product, (WIDTH, rows), (rows, 136)),
        ("joined", Skips(along), joined, (rows, 72), (rows, 8), (72, 40), (8, 40)),
    ):
        case = skipping(name, skips, build, *(Half("bfloat16", shape) for shape in shapes))
        binaries, codes = compile_launches([case.launch], open_device(device).spec, {})
        assert codes[0].tensor_maps
        check(device, case, (open_device(device).load(binaries, codes)[0], codes[0]))


def check(device, case, code):
    kernel, (sizes, *arrays), _ = case.parts[0]
    whole, places = [x.copy() for x in arrays], np.arange(TEXTS * BOUND) % BOUND
    for length in BOUND, 129, 0:
        sizes[:] = 7, length + 1
        beyond, far = places >= length, (places >= 256) & (length <= 129)
        if case.name == "terms":
            arrays[0][:], arrays[1][:] = whole[0] * ~beyond, whole[1] * ~beyond[:, None]
        wanted = run_kernel(kernel, [sizes, *arrays])
        if case.name == "terms":
            arrays[0][:, far] = np.nan
        for got, want in zip(execute(device, case, *code)[0], wanted, strict=True):
            got = got.reshape(want.shape)
            if case.name != "terms":
                assert (got == 0).any() == (length < BOUND), case.name
                want = np.where(beyond[:, None] & (got == 0), 0, want)
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, err_msg=case.name)
