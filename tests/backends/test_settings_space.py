"""Settings other than the defaults, and the inputs that the tuner checks them on."""

import os
import pickle
import random

import numpy as np
import pytest

from gradkiln.backends import compile_launches, settings_space
from gradkiln.backends.devices import open_device
from gradkiln.ir.device import DeviceSpec
from gradkiln.ir.support.errors import DeviceError
from gradkiln.tools.tune import bench, samples

from support.kernel_cases import GROUPS, cases
from support.kernels import compare, execute, part

SAMPLES = int(os.environ.get("GRADKILN_TEST_SETTINGS", "2"))


@pytest.mark.parametrize(
    ("backend", "arch"), [("cuda", "sm_90"), ("vulkan", "discrete"), ("cpu", "x86-64-v4")]
)
@pytest.mark.parametrize(("m", "k", "n"), [(64, 784, 256), (256, 256, 256), (1000, 500, 700)])
def test_a_matmul_has_a_hundred_settings(backend, arch, m, k, n):
    spec = DeviceSpec(backend, "any", arch, 16, 1.0, 1e6, 1e7)
    assert len(settings_space(part(lambda b, x, w: x @ w, (m, k), (k, n)).kernel, spec)) >= 100


@pytest.mark.parametrize("group", GROUPS)
def test_random_settings_are_right(device, group):
    target, chance = open_device(device), random.Random(group)
    for case in chance.choices(cases(group), k=SAMPLES):
        chosen = {k.key: chance.choice(list(settings_space(k, target.spec))) for k in case.launch}
        try:
            binaries, codes = compile_launches([case.launch], target.spec, chosen)
        except DeviceError as error:
            assert "needs" in str(error)
            continue
        print(case.name, chosen)
        compare(case, execute(device, case, *target.load(binaries, codes), *codes))


def test_every_kernel_reaches_a_worker_whole():
    for launch in (case.launch for group in GROUPS for case in cases(group)):
        for sent, got in zip(launch, pickle.loads(pickle.dumps(launch)), strict=True):
            # Equality would only compare the digests, which travel with them.
            assert repr(got) == repr(sent) and got.key == sent.key


def test_bench_inputs_keep_outputs_finite_and_varied():
    def update(b, x, g, w, moment):
        gradient = b.emit("tanh", x @ g)
        return w - gradient / b.emit("sqrt", moment)

    kernel = part(update, (30, 2000), (2000, 20), (30, 20), (30, 20)).kernel
    x, g, _, _ = samples.inputs(kernel)
    assert 0.5 < (x @ g).std() < 2
    assert np.isfinite(np.frombuffer(*samples.reference(kernel), "float32")).all()


def test_bench_inputs_give_partial_variances_a_positive_total():
    def scale(b, squares, means):
        return b.emit("rsqrt", b.emit("sum", squares + means * means, axes=(0,)) / 4096.0 + 1e-5)

    kernel = part(scale, (3, 200), (3, 200)).kernel
    assert np.isfinite(np.frombuffer(*samples.reference(kernel), "float32")).all()
    assert samples.inputs(kernel)[1].min() < 0


def test_one_bad_element_is_found():
    wanted = np.random.default_rng(0).standard_normal(200_001, "float32")
    wanted[:2] = np.nan, np.inf
    assert bench.mismatches(wanted * np.float32(1 + 1e-5), wanted) == 0
    for place, value in [(0, 1), (1, 1), (1, -np.inf), (-1, np.nan), (-1, wanted[-1] + 1e-3)]:
        got = wanted.copy()
        got[place] = value
        assert bench.mismatches(got, wanted) == 1
