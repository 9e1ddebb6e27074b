"""Reductions over any axes, of operands that are broadcast in any way, under any settings.

GRADKILN_TEST_REDUCTIONS sets how many.
"""

import math
import os
import random

import pytest

from gradkiln.backends import settings_space
from gradkiln.backends.devices import open_device

from support.kernels import case, check_forced

COUNT = int(os.environ.get("GRADKILN_TEST_REDUCTIONS", "96"))
TOGETHER = 24
SIZES = 1, 2, 3, 4, 4, 8, 9, 12, 16, 20, 37, 64, 132


def product(b, x, y, axes):
    return b.emit("sum", x * y, axes=axes)


def softmax(b, x, y, axes):
    powers = b.emit("exp", x + y - b.emit("max", x + y, axes=axes))
    return powers / b.emit("sum", powers, axes=axes)


def weighted(b, x, y, axes):
    least = b.emit("min", x, axes=axes)
    return least, b.emit("sum", b.emit("tanh", x - least) * y, axes=axes)


def random_case(chance):
    while True:
        shape = tuple(chance.choices(SIZES, k=chance.randint(2, 4)))
        axes = tuple(axis for axis, size in enumerate(shape) if size > 1 and chance.random() < 0.6)
        if axes and math.prod(shape) <= 40_000:
            break
    # Half the time, every row reads the same vector.
    kept = axes if chance.random() < 0.5 else [axis for axis in range(len(shape)) if chance.random() < 0.5]
    other = tuple(size if axis in kept else 1 for axis, size in enumerate(shape))
    form = chance.choice([product, softmax, weighted])
    return case(f"{form.__name__} {shape} {other} {axes}", lambda b, x, y: form(b, x, y, axes), shape, other)


@pytest.mark.parametrize("backend", ["cpu", "vulkan", "cuda"])
def test_they_match_the_reference(need_or_emulate, backend):
    spec, pairs = open_device(need_or_emulate(backend)).spec, []
    for seed in range(COUNT):
        chance = random.Random(seed)
        each = random_case(chance)
        offered = list(settings_space(each.launch[0], spec).values())
        pairs.append((each, chance.choice(offered) if seed % 2 else offered[0]))
    for first in range(0, COUNT, TOGETHER):
        check_forced(backend, pairs[first : first + TOGETHER])
