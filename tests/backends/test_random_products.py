"""Convolutions and matmuls of few rows, of random, mostly odd sizes.

GRADKILN_TEST_PRODUCTS sets how many.
"""

import os
import random

from gradkiln.backends import compile_launches, settings_space
from gradkiln.backends.devices import open_device

from support.kernel_cases import convolutions, swapped
from support.kernels import case, compare, execute

COUNT = int(os.environ.get("GRADKILN_TEST_PRODUCTS", "3"))


def random_convolutions(chance):
    def pair(*choices):
        return chance.choice(choices), chance.choice(choices)

    groups, window, dilation = (
        chance.choice([1, 1, 2, 5, 19]),
        pair(1, 2, 3, 3, 5, 7, 11),
        pair(1, 1, 1, 2, 3),
    )
    n_in, n_out = pair(1, 1, 2, 3, 4, 7)
    size = [d * (k - 1) + chance.choice([1, 2, 7, 16, 21]) for k, d in zip(window, dilation, strict=True)]
    x, w = (chance.choice([1, 3]), groups * n_in, *size), (groups * n_out, n_in, *window)
    options = pair(1, 1, 2, 3), pair(0, 1, 3), dilation, groups
    return convolutions(f"{x}-{w}-{options}", x, w, *options)


def random_matmul(chance):
    m, (k, n) = chance.choice([1, 2, 3, 4, 5, 53]), chance.sample([1, 3, 16, 37, 129, 272, 2049, 4144], 2)
    batch, turned = chance.choice([(), (), (3,)]) if k * n < 10**5 else (), chance.random() < 0.5

    def layer(b, x, w, bias):
        return b.emit("relu", x @ (swapped(b, w) if turned else w) + bias)

    shapes = (*batch, m, k), (*batch, n, k) if turned else (*batch, k, n), (n,)
    return case(f"{shapes}-{turned}", layer, *shapes)


def test_they_are_right_under_any_settings(device):
    target = open_device(device)
    for seed in range(COUNT):
        chance = random.Random(seed)
        cases = [*random_convolutions(chance), random_matmul(chance)]
        kernels = [each.launch[0] for each in cases]
        varied = kernels if device == "cpu" and seed % 2 else ()
        chosen = {k.key: chance.choice(list(settings_space(k, target.spec))) for k in varied}
        binaries, codes = compile_launches([each.launch for each in cases], target.spec, chosen)
        for each, function, code in zip(cases, target.load(binaries, codes), codes, strict=True):
            compare(each, execute(device, each, function, code))
