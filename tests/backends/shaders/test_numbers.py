"""The ways in which a shader's source, or a Vulkan driver, could give a wrong number, on both routes."""

import dataclasses
import re

import numpy as np
import pytest

from gradkiln.backends import compile_launches
from gradkiln.backends.gpu.pointwise import Pointwise
from gradkiln.backends.gpu.reduction import RowReduction
from gradkiln.backends.shaders.scalar import ShaderMath
from gradkiln.backends.table import back_end_of
from gradkiln.backends.tir.scalar import Math
from gradkiln.backends.tir.writer import dtype_of
from gradkiln.ir.device import DeviceSpec
from gradkiln.ir.support.errors import DeviceError

from support.kernels import case, check, compare, execute

NAN, INF = np.nan, np.inf
SPEC = DeviceSpec("vulkan", "an adapter", "discrete", 100, 4, 1e6, 1.5e7, max_grid=65535)


@pytest.fixture
def gpu(route):
    return route


def magnitudes(low, high, count=4000):
    return np.geomspace(low, high, count).astype("float32")


def signed(low, high):
    return np.concatenate([magnitudes(low, high), -magnitudes(low, high), np.float32([0, INF, -INF, NAN])])


NEAR_ONE = 1 + signed(1e-7, 0.5)
RANGES = {
    "exp": signed(1e-30, 120),
    "log": np.concatenate([signed(1e-37, 3e38), NEAR_ONE]),
    "log1p": np.concatenate([signed(1e-30, 3e38), signed(0.01, 1), -NEAR_ONE]),
    "sqrt": signed(1e-37, 3e38),
    "tanh": np.concatenate([signed(1e-30, 3e38), signed(0.1, 12)]),
    "erf": np.concatenate([signed(1e-30, 3e38), signed(0.1, 5)]),
    "sigmoid": signed(1e-30, 3e38),
    "sin": np.concatenate([signed(1e-30, 3e38), np.arange(5000, dtype="float32") * np.float32(np.pi / 2)]),
}
RANGES["cos"] = RANGES["sin"]
for name in ("expm1", "sinh", "cosh", "asin", "acos", "asinh", "acosh", "atanh"):
    RANGES[name] = np.concatenate([signed(1e-30, 3e38), signed(0.1, 100), NEAR_ONE, -NEAR_ONE])


@pytest.mark.parametrize("op", RANGES)
def test_functions_keep_their_relative_accuracy_over_the_whole_range(gpu, op):
    check("vulkan", [case(op, lambda b, x: b.emit(op, x), RANGES[op], rtol=1e-6, atol=0)])


@pytest.mark.parametrize("as_on_a_card", [False, True])
def test_whole_quotients_are_exact(gpu, as_on_a_card, monkeypatch):
    def by_reciprocal(m, a, b):
        if dtype_of(a) != "float32":
            return Math.div(m, a, b)
        return m.mul(a, m.from_bits(m.to_bits(Math.div(m, m.real(1), b)) - m.unsigned(1)))

    if as_on_a_card:
        monkeypatch.setattr(ShaderMath, "div", by_reciprocal)
    whole, divisor = np.meshgrid(np.float32([0, 1, -1, 3, 7, -41, 1000]), np.arange(1, 4000, 7, "float32"))
    check(
        "vulkan", [case("div", lambda b, x, y: b.emit("div", x, y), whole * divisor, divisor, rtol=0, atol=0)]
    )


def test_pow(gpu):
    special = np.float32(
        [0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 4, 5, -7, 2.5, 1e10, -1e10, INF, -INF, NAN]
    )

    def power(b, x, y):
        return b.emit("pow", x, y)

    wide = case("wide", power, magnitudes(1e-30, 1e30, 301)[:, None], np.linspace(-9, 9, 73, dtype="f"))
    decay = case("decay", power, np.float32([[0.9], [0.999], [0.99999]]), magnitudes(1, 1e4))
    check("vulkan", [case("special", power, special[:, None], special.copy(), rtol=1e-6, atol=0)])
    check(
        "vulkan",
        [dataclasses.replace(wide, rtol=2e-6, atol=0), dataclasses.replace(decay, rtol=2e-5, atol=0)],
    )


def test_literals_keep_every_bit(gpu):
    values = [np.pi, 1 + 2**-23, 16777215.0, 3.4028234e38, 1.17549435e-38, INF, -INF, NAN]

    def literals(b):
        ends = [b.full(value, (3,), "int32") for value in (-(2**31), 2**31 - 1)]
        return [b.full(value, (3,)) for value in values] + ends

    check("vulkan", [case("literals", literals, rtol=0, atol=0)])


def test_arithmetic_on_constants_is_not_a_compile_error(gpu):
    def constants(b):
        zero, one, huge = (b.full(value, (3,)) for value in (0.0, 1.0, 3e38))
        seed = b.full(2**31 - 5, (3,), "int32")
        bits = b.emit("random_bits", seed, seed, seed, seed)
        return [one / zero, huge * huge, b.emit("log", zero), b.emit("sqrt", -one), b.emit("exp", huge), bits]

    check("vulkan", [case("constants", constants)])


def test_comparisons_see_a_nan(gpu):
    def compared(b, x, y):
        less = b.emit("less", x, y)
        picked = b.emit("where", b.emit("not", less), 1.0 + y, y)
        return [b.emit("equal", x, x), b.emit("not", less), b.emit("relu", x), b.emit("sign", x), picked]

    check("vulkan", [case("nan", compared, np.float32([NAN, 1, -INF, 5]), np.float32([2, 2, 2, 2]))])


def test_infinities_are_looked_for_in_the_bits_where_fast_math_cannot_fold_them(gpu):
    def tests(b, x):
        pairs = [("less", INF), ("greater", -INF), ("equal", INF), ("equal", -INF)]
        return [b.emit(op, x, limit) for op, limit in pairs] + [b.emit("less", b.full(-INF, (8,)), x)]

    special = case("special", tests, np.float32([NAN, -NAN, INF, -INF, 3.4028234e38, -3.4028234e38, 0, 1]))
    check("vulkan", [special])
    source = compile_launches([special.launch], SPEC)[0][0].decode()
    floats = "|".join(re.findall(r"let (\w+) : f32", source))
    assert not re.search(rf"\(({floats}) (<|>|==)|(<|>|==) ({floats})\)", source)


def test_a_maximum_tests_both_operands_for_nan(gpu):
    x = np.float32([NAN, 1, NAN, -INF, 2])
    both = case("both", lambda b, x, y: b.emit("maximum", x, y), x, np.roll(x, 2))
    check("vulkan", [both])
    source = compile_launches([both.launch], SPEC)[0][0].decode()
    assert len(set(re.findall(r"bitcast<u32>\((\w+)\)", source))) >= 2 * source.count("select(")


def test_values_shared_along_a_chain_compile_in_linear_time(gpu):
    def chain(b, x):
        for n in range(60):
            x = b.emit("maximum", x * x - 0.5, -x) if n % 2 else b.emit("minimum", x, 0.25 * x)
        return x

    check("vulkan", [case("chain", chain, np.linspace(-1, 1, 9, dtype="float32"))])


@pytest.mark.parametrize("blocks", [7, 8, 23, 49])
def test_a_folded_grid_runs_each_block_once_and_no_more(gpu, monkeypatch, blocks):
    monkeypatch.setattr(gpu, "spec", dataclasses.replace(gpu.spec, max_grid=7))
    check("vulkan", [case("folded", lambda b, x: x + 1.0, (blocks * 1024,), overwrites={0: 0})])


def test_a_grid_past_65535_blocks(gpu):
    long = case("long", lambda b: b.emit("iota", shape=(65537 * 256,)))
    binaries, (code,) = (
        back_end_of(gpu.spec).codegen().compile_launches([long.launch], gpu.spec, [[Pointwise(lanes=1)]])
    )
    assert code.blocks == 65537
    compare(long, execute("vulkan", long, gpu.load(binaries, [code])[0], code))


def test_operands_seen_as_elements_and_as_quads_still_fit_the_buffer_limit(gpu, monkeypatch):
    def both_ways(b, x, y):
        return x * y + b.emit("transpose", x + y, axes=(1, 0))

    mixed = case("mixed", both_ways, (64, 64), (64, 64))
    assert len(compile_launches([mixed.launch], gpu.spec)[1][0].arguments) == 5
    monkeypatch.setattr(gpu, "spec", dataclasses.replace(gpu.spec, max_operands=3))
    assert len(compile_launches([mixed.launch], gpu.spec)[1][0].arguments) == 3
    check("vulkan", [mixed])


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        ({"max_operands": 2}, "3 buffers"),
        ({"max_buffer_bytes": 1024}, "bytes in one buffer"),
        ({"shared_bytes": 64}, "bytes of shared memory"),
        ({"max_iterations": 2}, "loop iterations"),
        ({"max_grid": 1}, "blocks"),
    ],
)
def test_a_kernel_past_a_limit_is_refused(gpu, limit, words):
    rows = case("rows", lambda b, x, y: b.emit("sum", x * y, axes=(1,)), (3, 50_000), (50_000,))
    with pytest.raises(DeviceError, match=f"{words}.* past the limit .* on an adapter"):
        compile_launches([rows.launch], dataclasses.replace(SPEC, spirv=gpu.spec.spirv, **limit))


def test_a_loop_longer_than_old_drivers_allow_is_right_or_refused(gpu):
    def run(length):
        ones = case("ones", lambda b, x: b.emit("sum", x, axes=(0,)), np.ones(length, "f"), rtol=0, atol=0)
        binaries, (code,) = (
            back_end_of(gpu.spec)
            .codegen()
            .compile_launches([ones.launch], gpu.spec, [[RowReduction(1, 1, 1)]])
        )
        compare(ones, execute("vulkan", ones, gpu.load(binaries, [code])[0], code))

    run(65_534)
    if gpu.spec.max_iterations:
        with pytest.raises(DeviceError, match="loop iterations"):
            run(65_536)
    else:
        run(65_536)
