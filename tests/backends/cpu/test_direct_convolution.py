"""The CPU's convolutions over a staged image. GRADKILN_TEST_PRODUCTS sets how many are random."""

import dataclasses
import os
import random

import numpy as np
import pytest

from gradkiln.backends import settings_space
from gradkiln.backends.cpu import host
from gradkiln.backends.cpu.kernels import contraction, convolution, direct
from gradkiln.backends.cpu.kernels.patches import Patches
from gradkiln.backends.devices import open_device
from gradkiln.backends.settings import as_text
from gradkiln.backends.templates import template_for

from support.kernel_cases import convolutions
from support.kernels import Half, case, check_forced, compile_forced, execute, load, pretend

COUNT = int(os.environ.get("GRADKILN_TEST_PRODUCTS", "6"))
SAME = {"stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), "groups": 1}


@pytest.fixture(autouse=True)
def cpu(need):
    need("cpu")


def random_convolutions(chance):
    def pair(*choices):
        return chance.choice(choices), chance.choice(choices)

    groups, window, dilation = chance.choice([1, 1, 2]), pair(1, 2, 3, 3, 5), pair(1, 1, 2)
    n_in, n_out = pair(5, 8, 16, 19, 32, 70)
    size = [d * (k - 1) + chance.choice([1, 2, 7, 16, 21]) for k, d in zip(window, dilation, strict=True)]
    images, parts = chance.choice([(1, 1), (3, 1), (4, 2)])
    x, w = (images, groups * n_in, *size), (groups * n_out, n_in, *window)
    options = chance.choice([(1, 1), pair(1, 2, 3)]), pair(0, 1, 3), dilation, groups, parts
    return [c for c in convolutions(f"{x}-{w}-{options}", x, w, *options) if Patches.suits(c.launch[0])]


@pytest.mark.parametrize("seed", range(COUNT))
def test_any_shape_is_right_in_any_blocks(monkeypatch, seed):
    chance = random.Random(seed)
    sets = host.instruction_sets()
    pretend(monkeypatch, arch=sets[seed % len(sets)])
    monkeypatch.setattr(direct, "accepts", lambda kernel, spec: True)
    sizes = (1, 13, 50, 300), (1, 32, 200), (1, 20, 100, 256)
    cases = random_convolutions(chance)
    check_forced("cpu", [(each, direct.Settings(*map(chance.choice, sizes))) for each in cases])


def fused():
    def block(b, x, scale, w, skip):
        image = b.emit("exp", x * scale)
        total = b.emit("conv2d", image, b.emit("tanh", w), **SAME) + skip
        return total, b.emit("relu", total)

    def update(b, x, g, w):
        gradient = b.emit("conv2d_weight_grad", b.emit("exp", x), g * g, window=(3, 3), parts=1, **SAME)
        return w - 0.1 * gradient

    def from_halves(b, x, w):
        return b.emit("conv2d", x, w, **SAME)

    x, w, y = (3, 33, 9, 11), (48, 33, 3, 3), (3, 48, 9, 11)
    yield case("block", block, x, (33, 1, 1), w, y, overwrites={0: 3})
    yield case("update", update, x, y, w, overwrites={0: 2})
    yield case("halves", from_halves, Half("bfloat16", x), Half("bfloat16", w))


def test_prologues_and_epilogues_run_and_padding_stays_zero():
    spec = open_device("cpu").spec
    assert all(isinstance(convolution.default(each.launch[0], spec), direct.Settings) for each in fused())
    check_forced("cpu", [(each, None) for each in fused()])


def test_an_infinite_pixel_reaches_only_the_windows_that_hold_it():
    image = np.ones((2, 16, 7, 7), "float32")
    image[0, 3, 6, 6] = np.inf
    weights = np.ones((16, 16, 3, 3), "float32")
    each = case("infinite", lambda b, x, w: b.emit("conv2d", x, w, **SAME), image, weights)
    ((result,),) = execute("cpu", each, *load("cpu", [each])[each])
    wanted = np.zeros(image.shape, bool)
    wanted[0, :, 5:, 5:] = True
    np.testing.assert_array_equal(~np.isfinite(result.reshape(image.shape)), wanted)


def test_results_do_not_depend_on_the_thread_count(monkeypatch):
    cases, results = list(convolutions("deep", (3, 48, 13, 13), (80, 48, 3, 3), padding=(1, 1))), []
    for cores in (1, 48):
        pretend(monkeypatch, cores=cores)
        runs = (execute("cpu", each, *loaded) for each, loaded in load("cpu", cases).items())
        results.append([output.tobytes() for (outputs,) in runs for output in outputs])
    assert results[0] == results[1]


@pytest.mark.parametrize("arch", ["x86-64-v4", "aarch64"])
def test_it_compiles_for_other_instruction_sets(arch):
    spec = dataclasses.replace(host.describe(), arch=arch)
    cases = list(convolutions("deep", (2, 70, 14, 14), (80, 70, 3, 3), padding=(1, 1)))
    assert all(isinstance(convolution.default(each.launch[0], spec), direct.Settings) for each in cases)
    _, codes = compile_forced([(each, None) for each in cases], spec)
    assert len(codes) == len(cases)


def test_tuning_records_of_the_unfolding_template_still_apply():
    spec, kernel = open_device("cpu").spec, next(fused()).launch[0]
    stored = contraction.default(kernel, spec), *contraction.ranked(kernel, spec)
    assert {as_text(dataclasses.asdict(each)) for each in stored} < settings_space(kernel, spec).keys()


def test_the_largest_blocks_of_a_wide_window_fit_the_scratch_memory():
    spec = dataclasses.replace(host.describe(), arch="x86-64-v4")
    wide = next(convolutions("wide", (1, 1, 513, 496), (192, 1, 2, 495)))
    largest = max(direct.ranked(wide.launch[0], spec), key=dataclasses.astuple)
    assert direct.accepts(wide.launch[0], spec) and compile_forced([(wide, largest)], spec)[1]


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((1, 16, 3, 100_000), (16, 16, 3, 3), {}),
        ((1, 16, 900, 300), (16, 16, 3, 3), {"dilation": (400, 1)}),
        ((1, 16, 28, 28), (16, 16, 1, 1), {}),
    ],
)
def test_an_image_that_is_no_smaller_staged_is_unfolded(x, w, options):
    kernel = next(convolutions("large", x, w, **options)).launch[0]
    assert template_for(kernel, open_device("cpu").spec) is contraction
