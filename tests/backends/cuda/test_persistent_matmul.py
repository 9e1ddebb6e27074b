"""Hopper's persistent matmul, on so few blocks that each makes several tiles."""

import dataclasses
import itertools
import os
import random
from collections import Counter

import numpy as np
import pytest

from gradkiln.backends import compile_launches, settings_space
from gradkiln.backends.cuda import codegen
from gradkiln.backends.cuda.kernels.boxes import STRIP, boxes_of
from gradkiln.backends.cuda.kernels.persistent import PersistentMatmul
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.backends.devices import open_device
from gradkiln.backends.settings import distance
from gradkiln.backends.tir.index import ALWAYS, Index
from gradkiln.ir.reference import run_kernel

from support.kernels import Half, case, check, compare, execute

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")

HOPPER = spec_for("sm_90")
SAMPLES = int(os.environ.get("GRADKILN_TEST_SETTINGS", "2"))


def bf16(*shape):
    return Half("bfloat16", shape)


def turn(b, x):
    rank = len(x.shape)
    return b.emit("transpose", x, axes=(*range(rank - 2), rank - 1, rank - 2))


def merge_heads(b, x):
    batch, heads, length, dim = x.shape
    return b.reshape(b.emit("transpose", x, axes=(0, 2, 1, 3)), (batch * length, heads * dim))


def first_columns(b, x, count, start=0):
    return b.emit("slice", x, starts=(0, start), steps=(1, 1), shape=(x.shape[0], count))


def in_layout(form, m, k, n, batch=()):
    """Rows in memory are padded to a multiple of eight, so that the sizes themselves can be odd."""
    shapes = ((k, m) if form[0] == "T" else (m, k)), ((n, k) if form[1] == "T" else (k, n))

    def product(b, *stored):
        whole = (0,) * (len(batch) + 2), (1,) * (len(batch) + 2)
        x, y = (
            b.emit("slice", z, starts=whole[0], steps=whole[1], shape=(*batch, *shape))
            for z, shape in zip(stored, shapes, strict=True)
        )
        return (turn(b, x) if form[0] == "T" else x) @ (turn(b, y) if form[1] == "T" else y)

    return product, *((*batch, rows, -(-columns // 8) * 8) for rows, columns in shapes)


def in_parts(b, x, y):
    return b.emit("transpose", b.reshape(turn(b, x), (x.shape[1], 2, x.shape[0] // 2)), axes=(1, 0, 2)) @ (
        b.reshape(merge_heads(b, y), (2, x.shape[0] // 2, y.shape[1] * y.shape[3]))
    )


def joined_along_k(b, q, k, *weights):
    left = b.emit("concat", merge_heads(b, q), merge_heads(b, k), axis=1)
    return left @ b.emit("concat", *(turn(b, w) for w in weights), axis=0)


# Each is a function and the shapes of its operands.
PRODUCTS = {
    "NN": in_layout("NN", 331, 203, 392),
    "NT": in_layout("NT", 400, 328, 299),
    "TN": in_layout("TN", 395, 130, 264),
    "TT": in_layout("TT", 131, 57, 141, batch=(3,)),
    "heads": (lambda b, x, w: merge_heads(b, x) @ w, (3, 2, 100, 40), (80, 136)),
    "heads in parts": (in_parts, (400, 136), (4, 3, 100, 64)),
    "joined along k": (joined_along_k, (2, 2, 128, 64), (2, 1, 128, 72), (200, 64), (200, 136)),
    "joined across": (
        lambda b, x, *w: x @ b.emit("concat", *w, axis=1),
        (150, 72),
        (72, 128),
        (72, 64),
        (72, 40),
    ),
    "shared by a batch": (lambda b, x, w: x @ b.broadcast_to(w, (3, 72, 96)), (3, 70, 72), (72, 96)),
    "offset": (lambda b, x, w: first_columns(b, x, 90, start=16) @ w, (1, 120), (90, 48)),
    "one row": in_layout("NN", 1, 64, 128),
}


def rounded(b, y):
    return b.emit("cast", y, dtype="bfloat16")


def widened(b, x):
    return b.emit("cast", x, dtype="float32")


def gated(b, y, gate):
    return rounded(b, y), rounded(b, widened(b, rounded(b, y)) * b.emit("tanh", widened(b, gate)))


def updated(b, y, weight, moment):
    moment = moment + y * y
    return weight - y * b.emit("rsqrt", b.emit("abs", moment)), moment, rounded(b, weight - y)


# Each is a function, its further operands for a product of some shape, and the outputs that overwrite those.
EPILOGUES = {
    "none": (lambda b, y: y, lambda shape: [], {}),
    "half": (rounded, lambda shape: [], {}),
    "bias": (lambda b, y, bias: y + bias, lambda shape: [shape[-1:]], {}),
    "gate": (gated, lambda shape: [bf16(*shape)], {}),
    "residual": (lambda b, y, x: rounded(b, widened(b, rounded(b, y)) + x), lambda shape: [shape], {}),
    "update": (updated, lambda shape: [shape, np.ones(shape, "float32")], {0: 0, 1: 1}),
}


def fused(product, epilogue, dtype="bfloat16"):
    (multiply, *shapes), (finish, extras, overwrites) = PRODUCTS[product], EPILOGUES[epilogue]
    operands, count = [Half(dtype, shape) for shape in shapes], len(shapes)
    shape = case("", multiply, *operands).launch[0].domain.shape
    return case(
        f"{product}, {epilogue}",
        lambda b, *values: finish(b, multiply(b, *values[:count]), *values[count:]),
        *operands,
        *extras(shape),
        overwrites={output: count + extra for output, extra in overwrites.items()},
        # A sum that lies midway between two halves may round to either before the epilogue goes on.
        atol=2.0**-6 if epilogue in ("gate", "residual") else 1e-4,
    )


CASES = [
    (("NN", "gate"), ((128, 192), 3, 8, 2, True)),
    (("TN", "update"), ((192, 128), 3, 1, 2, True)),
    (("NT", "half", "float16"), ((128, 256), 3, 4, 2, False)),
    (("joined along k", "residual"), ((192, 128), 3, 4, 3, True)),
    (("NN", "residual"), ((128, 144), 4, 1, 4, True)),
    (("NN", "update"), ((128, 96), 3, 12, 2, True)),
    (("NT", "bias"), ((64, 32), 8, 4, 6, False)),
    (("NT", "gate"), ((256, 128), 3, 1, 1, False)),
    (("TN", "none"), ((128, 256), 4, 1, 2, False)),
    (("TT", "half"), ((64, 96), 3, 12, 5, False)),
    (("heads", "gate"), ((128, 64), 6, 8, 2, True)),
    (("heads in parts", "none"), ((128, 128), 4, 4, 2, False)),
    (("joined across", "half"), ((64, 192), 4, 1, 2, False)),
    (("shared by a batch", "bias"), ((64, 64), 3, 8, 132, False)),
    (("offset", "half"), ((64, 64), 3, 1, 132, False)),
    # All of a slab's rows have that row's position, where whole tiles fit across.
    (("one row", "update"), ((64, 32), 2, 1, 132, True)),
    (("one row", "residual"), ((64, 64), 3, 4, 132, True)),
]


def compiled(chosen, spec):
    cases = [fused(*names) for names, _ in chosen]
    settings = [[PersistentMatmul(*fields)] for _, fields in chosen]
    return cases, *codegen.compile_launches([each.launch for each in cases], spec, settings)


def test_compiles_without_a_gpu():
    _, binaries, codes = compiled(CASES[:4], HOPPER)
    assert all(code.name.encode() in binaries[code.binary] for code in codes)
    assert [(code.threads, len(code.tensor_maps)) for code in codes] == [
        (512, 2),
        (416, 2),
        (384, 2),
        (512, 6),
    ]


@pytest.fixture
def hopper(need_or_emulate):
    device = open_device(need_or_emulate("cuda"))
    if device.spec.tensor_cores != "wgmma":
        pytest.skip(f"{device.spec.name} lacks these instructions")
    return device


@pytest.mark.parametrize("chosen", CASES, ids=lambda chosen: ", ".join(chosen[0]))
def test_matches_the_reference(hopper, chosen):
    (each,), binaries, codes = compiled([chosen], hopper.spec)
    compare(each, execute("cuda", each, *hopper.load(binaries, codes), *codes))


def drawn(seed, spec):
    """A case, and any of the settings that the tuner would be offered for it on a card of few cores."""
    chance = random.Random(seed)
    each = fused(*map(chance.choice, (list(PRODUCTS), list(EPILOGUES), ["bfloat16", "float16"])))
    space = settings_space(each.launch[0], dataclasses.replace(spec, cores=chance.choice([1, 2, 3, 132])))
    return each, chance.choice([x for x in space.values() if isinstance(x, PersistentMatmul)])


@pytest.mark.parametrize("seed", range(4 * SAMPLES))
def test_random_settings_are_right(hopper, seed):
    each, settings = drawn(seed, hopper.spec)
    print(each.name, settings)
    binaries, codes = codegen.compile_launches([each.launch], hopper.spec, [[settings]])
    compare(each, execute("cuda", each, *hopper.load(binaries, codes), *codes))


def test_the_tuner_is_offered_both_templates():
    space = settings_space(fused("NN", "gate").launch[0], HOPPER)
    recorded = space['{"stages": 3, "tile": [128, 128], "wgmma": true}']
    persistent = [each for each in space.values() if isinstance(each, PersistentMatmul)]
    assert len(persistent) >= 100
    assert distance(*persistent[:2]) < distance(persistent[0], recorded)


def test_a_shared_launch_takes_the_other_template():
    (kernel,) = case("", lambda b, x, w: x @ w, bf16(2048, 2048), bf16(2048, 2048)).launch
    used = Counter()
    _, codes = compile_launches([(kernel,), (kernel, kernel)], HOPPER, None, used)
    assert [len(code.tensor_maps) for code in codes] == [2, 0]
    assert used == {"matmul (wgmma with TMA)": 1, "matmul (wgmma)": 1}


def test_the_quick_erf_and_sigmoid_round_to_the_right_halves(need_or_emulate):
    x = np.geomspace(1e-30, 1e30, 4000, dtype="float32")
    x = np.concatenate([x, -x, np.linspace(-6, 6, 8000, dtype="float32"), [0, np.inf, -np.inf, np.nan]])

    def both(b, x):
        return [b.emit("cast", b.emit(op, x), dtype="float16") for op in ("erf", "sigmoid")]

    check(need_or_emulate("cuda"), [case("quick", both, x.astype("float32"), atol=0)])


def fetch(source, arrays, batch, across, k):
    """What the copy engine would bring: a strip across k by a strip along it."""
    map = source.map(STRIP)
    corner = [at.const for at in source.corner(*map_of_indices(batch, across, k))]
    at = np.ix_(*(start + np.arange(size) for start, size in zip(corner, map.box, strict=True)))
    inside = np.logical_and.reduce(np.broadcast_arrays(*(i < n for i, n in zip(at, map.shape, strict=True))))
    nbytes = map.offset + sum(i * stride for i, stride in zip(at, (2, *map.strides), strict=True))
    box = np.where(inside, arrays[map.parameter].ravel()[nbytes // 2 * inside], 0).reshape(STRIP, STRIP)
    return box if source.turned else box.T


def map_of_indices(*numbers):
    return map(Index.of, numbers)


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_boxes_multiply_to_the_product(name):
    ((kernel, arrays, _),) = fused(name, "none").parts
    boxes, (wanted,) = boxes_of(kernel), run_kernel(kernel, arrays)
    strips = [range(0, runs.padded, STRIP) for runs in boxes.across]
    sums = np.zeros((boxes.batch, *(len(each) * STRIP for each in strips)))
    for batch, *corner, stretch in itertools.product(range(boxes.batch), *strips, boxes.stretches):
        sources = [
            [s for s in side if s.start <= at][-1] for side, at in zip(stretch.sources, corner, strict=True)
        ]
        for k in range(0, stretch.trips * STRIP, STRIP):
            x, y = (fetch(s, arrays, batch, at, k) for s, at in zip(sources, corner, strict=True))
            sums[batch, corner[0] :, corner[1] :][:STRIP, :STRIP] += x.astype("float64") @ y.T
    rows, columns = (
        [i for i in range(runs.padded) if not runs.place(Index.of(i), ALWAYS)[1]] for runs in boxes.across
    )
    np.testing.assert_allclose(sums[:, rows][:, :, columns].reshape(wanted.shape), wanted, atol=1e-4)


@pytest.mark.parametrize(
    "product",
    [
        (lambda b, x, w: x @ w, (64, 65), (65, 64)),
        (lambda b, x, w: first_columns(b, x, 64, start=4) @ w, (64, 72), (64, 64)),
        (lambda b, x, w: rounded(b, widened(b, x) * widened(b, x)) @ w, (64, 64), (64, 64)),
        (lambda b, x, *w: x @ b.emit("concat", *w, axis=1), (64, 64), (64, 24), (64, 48)),
        (lambda b, x, v, w: x @ b.emit("concat", v, turn(b, w), axis=1), (64, 64), (64, 64), (64, 64)),
        (
            lambda b, x, w: b.emit("slice", x, starts=(63, 0), steps=(-1, 1), shape=(64, 64)) @ w,
            (64, 64),
            (64, 64),
        ),
    ],
    ids=["odd rows", "odd offset", "computed", "seam in a strip", "two layouts", "backwards"],
)
def test_what_the_engine_cannot_follow_has_no_boxes(product):
    assert boxes_of(case("", product[0], *(bf16(*shape) for shape in product[1:])).launch[0]) is None
