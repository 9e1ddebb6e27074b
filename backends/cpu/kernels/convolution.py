"""Choosing between the two templates for a convolution that either can make."""

import itertools

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel
from . import contraction, direct

Settings = direct.Settings | contraction.Settings


def accepts(kernel: Kernel, spec: DeviceSpec) -> bool:
    return direct.accepts(kernel, spec)


def default(kernel: Kernel, spec: DeviceSpec) -> Settings:
    return direct.default(kernel, spec) if direct.pays(kernel, spec) else contraction.default(kernel, spec)


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[Settings]:
    """In turns, so that even a short search tries both."""
    unfolded = contraction.default(kernel, spec), *contraction.ranked(kernel, spec)
    turns = itertools.zip_longest(direct.ranked(kernel, spec), unfolded)
    return [each for turn in turns for each in turn if each]
