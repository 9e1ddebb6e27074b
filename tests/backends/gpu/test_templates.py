"""Attention and scatter_add under settings that their defaults choose only for large work."""

from collections import Counter

import numpy as np
import pytest

from gradkiln.backends import compile_launches
from gradkiln.backends.cuda import codegen
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.backends.devices import open_device
from gradkiln.backends.gpu import attention, contraction, scatter
from gradkiln.backends.gpu.attention import FlashAttention
from gradkiln.backends.gpu.launch import device_function
from gradkiln.backends.gpu.scatter import Scatter
from gradkiln.backends.tir.scalar import Math
from gradkiln.ir.device import DeviceSpec
from gradkiln.ir.program import Builder, kernel_of
from gradkiln.ir.support.errors import DeviceError
from gradkiln.ir.types import TensorType

from support.kernel_cases import attentions, integers, normal, one
from support.kernels import Case, Half, case, check_forced, compare, execute, part


@pytest.fixture(params=["vulkan", "cuda"])
def gpu(request, need):
    return need(request.param)


def run(name, cases, settings=None):
    return check_forced(name, ((each, settings) for each in cases))


def card(shared_bytes, spirv=False):
    return DeviceSpec(
        "vulkan", "a card", "discrete", 100, 4, 1e6, 1.5e7, shared_bytes=shared_bytes, spirv=spirv
    )


def kernel(op, *types, **attrs):
    b = Builder()
    slots = [b.slot(f"x{n}", type) for n, type in enumerate(types)]
    result = b.emit(op, *slots, **attrs)
    return kernel_of(slots, [result], [result])


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (FlashAttention(16, 4, 8), {"causal": True}),
        (FlashAttention(4, 2, 2), {"window": 30}),
        (FlashAttention(32, 1, 4), {"causal": True, "window": 40, "mask": normal(141, 203) > -0.5}),
    ],
    ids=["tall", "narrow", "wide"],
)
def test_attention_tilings(gpu, settings, options):
    run(gpu, list(attentions("tiled", (1, 2, 141, 36), (1, 1, 203, 36), value_dim=20, **options)), settings)


def test_attention_with_wide_heads(gpu):
    run(gpu, list(attentions("wide", (1, 1, 37, 256), (1, 1, 70, 256), value_dim=259)))


@pytest.mark.parametrize("shared_bytes", [16384, 49152])
@pytest.mark.parametrize("dim", [1, 80, 256, 512])
def test_attention_defaults_fit_shared_memory(dim, shared_bytes):
    x = TensorType((8, 8, 1024, dim))
    made = kernel("attention", x, x, x, scale=1.0, causal=True, window=0)
    assert 16 * sum(attention.default(made, card(shared_bytes)).regions(dim)) <= shared_bytes


def row_statistics(b, x):
    centred = x - b.emit("sum", x, axes=(1,))
    return [b.emit(op, y, axes=(1,)) for op, y in [("sum", centred * centred), ("max", x), ("min", centred)]]


def crowded(*product):
    return [
        part(lambda b, x, w: x @ w, *product),
        part(lambda b, x: b.emit("sum", x, axes=(0,)), (128, 8192)),
        part(row_statistics, (4, 8192)),
    ]


def test_kernels_that_each_fit_shared_memory_fit_it_in_one_launch(need):
    device, each = open_device(need("vulkan")), Case("joined", crowded((64, 784), (784, 256)))
    assert 16 * contraction.default(each.launch[0], card(16384)).shared_quads == 16384
    binaries, codes = compile_launches([each.launch], card(16384, device.spec.spirv))
    compare(each, execute("vulkan", each, *device.load(binaries, codes), *codes))


def test_a_launch_that_cannot_fit_is_refused_with_the_real_limit():
    with pytest.raises(DeviceError, match="past the limit of 9,000"):
        compile_launches([Case("joined", crowded((64, 784), (784, 256))).launch], card(9000))


@pytest.mark.parametrize(("arch", "limit"), [("sm_75", 48 * 1024), ("sm_86", 99 * 1024)])
def test_they_fit_beside_a_product_of_halves(arch, limit, monkeypatch):
    pytest.importorskip("cuda.bindings", reason="needs the cuda extra")
    made = []
    monkeypatch.setattr(codegen, "device_function", lambda *a: made.append(device_function(*a)) or made[-1])
    halves = part(lambda b, x, w: x @ w + 1, Half("float16", (64, 256)), Half("float16", (256, 64)))
    launch = Case("joined", [halves, *crowded((128, 256), (256, 256))]).launch
    compile_launches([launch], spec_for(arch), None, Counter())
    assert made[0].shared_bytes + made[0].dynamic_shared_bytes <= limit


def test_a_head_too_wide_for_shared_memory_is_refused():
    x = TensorType((1, 1, 4, 8192))
    with pytest.raises(DeviceError, match="heads of size 8192"):
        attention.default(kernel("attention", x, x, x, scale=1.0, causal=False, window=0), card(49152))


@pytest.mark.parametrize(
    "settings", [Scatter(8, 32, 1), Scatter(16, 1, 8), Scatter(256, 1, 2), Scatter(2, 4, 4)], ids=str
)
def test_scatter_settings(gpu, settings):
    ids = integers(-2, 150, 7001)
    ids[::3] = 5
    cases = [
        case("quads", one("scatter_add", axis=0), (139, 44), ids, (7001, 44)),
        case("singles", one("scatter_add", axis=1), (3, 139, 3), ids, (3, 7001, 3)),
    ]
    first, again = (run(gpu, cases[-n:], settings)[0][0] for n in (2, 1))
    np.testing.assert_array_equal(first.view("int32"), again.view("int32"))


def test_a_nan_update_stays_in_its_row(gpu):
    updates = normal(9, 8)
    updates[2], updates[7] = np.nan, np.inf
    ids = np.int32([0, 1, 2, 3, 4, 5, 6, 99, 0])
    run(gpu, [case("nan", one("scatter_add", axis=0), (7, 8), ids, updates)], Scatter(2, 2, 8))


def test_scatter_defaults_stay_under_a_drivers_loop_limit():
    spec = DeviceSpec("vulkan", "old", "software", 4, 30, 4e3, 5e3, max_iterations=65535)
    types = TensorType((50_000, 64)), TensorType((200_000,), "int32"), TensorType((200_000, 64))
    made = kernel("scatter_add", *types, axis=0)
    assert scatter.default(made, spec).slices > 1
    assert device_function((made,), spec, "scatter", "webgpu", Math).iterations <= 65535
