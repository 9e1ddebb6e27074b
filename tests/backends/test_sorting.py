"""Sorts, searches, gathers and running reductions: their templates under any settings."""

import random

import numpy as np
import pytest

from gradkiln.backends import settings_space
from gradkiln.backends.devices import open_device

from support.kernels import case, check_forced

EVERY_BACK_END = pytest.mark.parametrize("backend", ["cpu", "vulkan", "cuda"])


def keys(rng, *shape):
    """With many ties, and both ends of the range."""
    wide = rng.integers(-(2**31), 2**31, 40)
    return rng.choice([*wide, -(2**31), 2**31 - 1, -1, 0, 1], shape).astype("int32")


def ordering_cases(rng):
    for rows, length, count in [(3, 1, 1), (301, 8, 2), (7, 37, 37), (3, 300, 65), (2, 1000, 5)]:

        def both(b, x, payload, count=count):
            least, carried = b.emit_all("sort", x, payload, count=count)
            return least, b.emit("maximum", carried, 5)

        yield case(f"sort {length}", both, keys(rng, rows, length), keys(rng, rows, length))
    floats = rng.choice([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1e-30, -2.5, 3], (1, 90)).astype("f4")
    yield case(
        "sort floats",
        lambda b, x: b.emit("sort", b.emit("sort_key", x), b.emit("iota", shape=x.shape), count=90, result=1),
        floats,
    )
    for rows, length, count in [(2, 1, 2), (5, 37, 74), (1, 700, 901)]:
        yield case(
            f"merge {length}",
            lambda b, *xs, count=count: tuple(b.emit_all("merge", *xs, count=count)),
            np.sort(keys(rng, rows, 2, length)),
            keys(rng, rows, 2, length),
        )
    for right, rows, values in [(True, (1,), (9,)), (False, (64,), (5, 70)), (True, (3, 37), (3, 21))]:
        yield case(
            f"search {rows}",
            lambda b, *xs, right=right: b.emit("search", *xs, right=right),
            np.sort(rng.integers(-9, 9, rows, "int32")),
            rng.integers(-11, 11, values, "int32"),
        )
    for axis, shape in [(0, (9, 20)), (1, (5, 33))]:
        wild = rng.choice([0, 1, 2, 4, -1, 20, 2**31 - 1, -(2**31)], shape).astype("int32")
        yield case(
            f"gather {axis}", lambda b, *xs, axis=axis: b.emit("gather", *xs, axis=axis), (5, 20), wild
        )


def running_cases(rng):
    for n, (shape, axis) in enumerate([((5, 37), 1), ((2, 1500), 1), ((45, 20), 0)]):
        x = rng.uniform(0.97, 1.03, shape).astype("float32")
        for number, reduction in enumerate(("sum", "prod", "max", "min", "logsumexp"), n):
            yield case(
                f"running {reduction} {shape}",
                lambda b, *xs, attrs={"axis": axis, "reduction": reduction}: b.emit("running", *xs, **attrs),
                x,
                *[rng.random(shape) < 0.05] * (number % 2),
            )
        yield case(
            f"recurrence {shape}",
            lambda b, *xs, n=n, axis=axis: b.emit("recurrence", *xs, axis=axis, reverse=n != 0),
            x * (rng.random(shape) < 0.95),
            x,
        )
    wild = np.full((3, 70), 1e10, "float32")
    wild[:, :2] = (0, 1), (-np.inf, -np.inf), (2, np.nan)
    for reduction in ("prod", "logsumexp", "max"):
        yield case(
            f"wild {reduction}", lambda b, x, r=reduction: b.emit("running", x, axis=1, reduction=r), wild
        )


@EVERY_BACK_END
@pytest.mark.parametrize("cases", [ordering_cases, running_cases])
def test_any_settings_match_the_reference(need_or_emulate, backend, cases):
    spec, chance, pairs = open_device(need_or_emulate(backend)).spec, random.Random(0), []
    for n, each in enumerate(cases(np.random.default_rng(0))):
        offered = list(settings_space(each.launch[0], spec).values())
        pairs.append((each, chance.choice(offered) if n % 2 else offered[0]))
    check_forced(backend, pairs)
