"""The templates for products of groups of rows, under any settings, beside the float64 reference."""

import random

import numpy as np
import pytest

from gradkiln.backends import settings_space
from gradkiln.backends.devices import open_device
from gradkiln.tools.tune import samples

from support.kernels import Half, case, check_forced, compile_forced, execute

EVERY_BACK_END = pytest.mark.parametrize("backend", ["cpu", "vulkan", "cuda"])
# Rows, inner, columns, and the sizes of the groups. Rows may be left over.
SHAPES = [
    (1, 1, 1, [1]),
    (137, 13, 9, [0, 137, 0]),
    (301, 72, 40, [129, 0, 1, 128, 30]),
    (530, 8, 136, [3, 0, 0, 400, 127, 0, 0, 0]),
]


def forward(b, x, w, ends, bias):
    return b.emit("grouped_matmul", x, w, ends) + bias


def backward(b, x, w, ends):
    return b.emit("grouped_matmul", x, b.emit("transpose", w, axes=(0, 2, 1)), ends)


def to_weights(b, x, g, ends, old):
    return b.emit("grouped_weight_grad", x, g, ends) + old


def with_prologues(b, x, g, ends):
    """They are not zero where their loads are skipped."""
    return b.emit("grouped_weight_grad", b.emit("cos", b.emit("transpose", x, axes=(1, 0))), g + 1.0, ends)


def cases(rows, inner, columns, ends, half):
    def given(*shape):
        return Half("bfloat16", shape) if half else shape

    name, weights = f"{rows} rows that end at {ends}, {half=}", (len(ends), inner, columns)
    x, g = given(rows, inner), given(rows, columns)
    yield case(f"forward, {name}", forward, x, given(*weights), ends, (columns,))
    yield case(f"backward, {name}", backward, g, given(*weights), ends)
    yield case(f"weights, {name}", to_weights, x, g, ends, weights, overwrites={0: 3})
    if not half:
        yield case(f"prologues, {name}", with_prologues, (inner, rows), g, ends)


@EVERY_BACK_END
@pytest.mark.parametrize("half", [False, True])
def test_any_settings_match_the_reference(need_or_emulate, backend, half):
    spec, chance, pairs = open_device(need_or_emulate(backend)).spec, random.Random(0), []
    for *shape, sizes in SHAPES[1:] if half and backend == "cuda" else SHAPES[2:3] if half else SHAPES:
        for each in cases(*shape, np.cumsum(sizes, dtype="int32"), half):
            offered = list(settings_space(each.launch[0], spec).values())
            quick = offered[:8] if backend == "vulkan" else offered
            pairs.append((each, chance.choice(quick) if len(pairs) % 3 == 1 else offered[0]))
    check_forced(backend, pairs)


@EVERY_BACK_END
def test_wild_ends_touch_no_other_memory(need_or_emulate, backend):
    device, ends = (
        open_device(need_or_emulate(backend)),
        np.array([2**31 - 1, -(2**31), 90, 7, 5000], "int32"),
    )
    x, weights = (150, 8), (5, 8, 8)

    def added(b, x, w, ends, old):
        return b.emit("grouped_matmul", x, w, ends) + old

    wild = [
        case("rows", added, x, weights, ends, x, overwrites={0: 3}),
        case("weights", to_weights, x, x, ends, weights, overwrites={0: 3}),
    ]
    binaries, codes = compile_forced([(each, None) for each in wild], device.spec)
    for each, function, code in zip(wild, device.load(binaries, codes), codes, strict=True):
        ((result,),) = execute(backend, each, function, code)
        assert np.isfinite(result).all()


def test_the_tuner_shares_all_the_rows_among_the_groups():
    for each in cases(300, 8, 8, np.zeros(5, "int32"), half=False):
        ends = samples.inputs(each.launch[0])[2]
        assert ends[-1] == 300 and (np.diff(ends, prepend=0) > 30).all()
