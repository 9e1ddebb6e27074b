"""Choosing between the two templates for a convolution that either can make."""

import itertools

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel
from . import contraction, direct
from .frame import Frame

Settings = direct.Settings | contraction.Settings

work = contraction.work


def accepts(kernel: Kernel, spec: DeviceSpec) -> bool:
    return direct.accepts(kernel, spec)


def choose(kernel: Kernel, spec: DeviceSpec) -> Settings:
    return direct.choose(kernel, spec) if direct.pays(kernel, spec) else contraction.choose(kernel, spec)


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[Settings]:
    """In turns, so that even a short search tries both."""
    unfolded = contraction.choose(kernel, spec), *contraction.ranked(kernel, spec)
    turns = itertools.zip_longest(direct.ranked(kernel, spec), unfolded)
    return [each for turn in turns for each in turn if each]


def write(f: Frame, settings: Settings) -> None:
    if isinstance(settings, direct.Settings):
        direct.write(f, settings)
    else:
        contraction.write(f, settings)
