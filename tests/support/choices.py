"""Seeded choices, for what draws random graphs."""

import numpy as np


class Choices:
    def __init__(self, *seed):
        self.random = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def chance(self, p):
        return bool(self.random.random() < p)
