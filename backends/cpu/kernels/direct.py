"""Convolutions with vectors along the channels, whose image is read where it was staged and never unfolded.

The other operand, and the sums before their epilogue, are transposed a register tile's width at a time.
"""

import functools
import itertools
import math
from dataclasses import dataclass

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel
from ....ir.types import ceil_div, round_up
from ...settings import nearest_first
from ...tir.contraction import Contraction
from ...tir.index import at_least, unflatten
from ..host import INSTRUCTION_SETS
from . import contraction
from .axes import Axis, anywhere
from .frame import Frame
from .lanes import LaneWriter
from .patches import Patches
from .products import epilogue, epilogue_run, stored, view_of
from .routines import MOST_ROWS, multiply_patches, panel_vectors, transpose

# In floats: a panel of the other operand stays in the first-level cache, and a task's sums in the second.
PANEL, SUMS = 8192, 49152
BLOCK, MOST_PLACES = 256, 1024
# In multiply-adds, for each element.
TRANSPOSE_COST, STAGE_COST = 6, 8
# The part of a task that threads are expected to end apart, which favours the smaller of two even cuts.
UNEVEN = 0.05
LEAST_LANES_USED, LEAST_PIXELS = 0.7, 32
_HEIGHTS, _DEPTHS = (64, 128, 256, 512, MOST_PLACES), (64, 128, 256, 512)


@dataclass(frozen=True)
class Settings:
    """A task makes `places` pixels (of a weight gradient, taps) of `channels`, `depth` terms at a time."""

    places: int
    channels: int
    depth: int

    def emit(self, kernel: Kernel, f: Frame) -> None:
        f.work = contraction.work(kernel)
        w, view = f.w, view_of(kernel)
        finish, patches, panel = epilogue(f, view), Patches(view), panel_vectors(w.isa) * w.lanes
        somewhere = anywhere(view.batch), anywhere(view.m)
        n_run = epilogue_run(f, view, finish)
        k_run = f.best_run(view.k, lambda k, guard: view.a(f.e, *somewhere, k, guard)).run
        # The routine transposes whole vectors, which must not pass the end of their buffer.
        whole = view.m % w.lanes == view.k % w.lanes == 0 and k_run == view.k
        dense = stored(f, view, 0) if whole else None
        m_axis = Axis(w, view.m, view.m, panel, panel)
        n_axis, k_axis = Axis(w, view.n, n_run, self.places), Axis(w, view.k, k_run, self.depth)
        panels = min(ceil_div(self.channels, panel), m_axis.blocks)
        grid = view.batch, n_axis.blocks, ceil_div(m_axis.blocks, panels)
        batch, block, band = unflatten(f.task(math.prod(grid)), grid)

        # With one block of k, a panel is finished before the next begins.
        height = round_up(n_axis.size + MOST_ROWS, w.lanes)
        kept = height if k_axis.blocks > 1 else 0
        sums, turned = f.panel(height + kept * (panels - 1)), f.panel(k_axis.size)
        places = n_axis.block(block)
        with w.loop(k_axis.blocks) as step:
            terms = k_axis.block(step)
            image = patches.stage(f, batch, places, terms)
            with w.loop(w.least(m_axis.blocks - band * panels, panels)) as number:
                channels = m_axis.block(band * panels + number)
                if dense:
                    a = dense._replace(start=dense.at(batch * view.m + channels.start, terms.start))
                else:
                    a = f.matrix(panel, k_axis.room)
                    f.fill(a, channels, terms, functools.partial(view.a, f.e, batch))
                transpose(turned, a, channels.size, terms.size)
                c = sums._replace(start=sums.at(number * kept, 0))
                multiply_patches(c, image, turned, places.size, channels.size, terms.size, add=step)
                with w.when(at_least(step, k_axis.blocks - 1)):
                    result = f.matrix(panel, n_axis.room)
                    transpose(result, c, places.size, channels.size)
                    with channels.walk(vectors=False) as m, places.walk(vectors=True) as n:
                        finish(batch, m.index, n.index, n.guard, result[m.local, n.local])


def accepts(kernel: Kernel, spec: DeviceSpec) -> bool:
    """If a block takes less room staged than unfolded, which also keeps it within the scratch memory."""
    if not Patches.suits(kernel):
        return False
    view = view_of(kernel)
    places, terms = min(view.n, BLOCK), min(view.k, BLOCK)
    return Patches(view).room(places, terms, INSTRUCTION_SETS[spec.arch].lanes) < places * terms


def pays(kernel: Kernel, spec: DeviceSpec) -> bool:
    """If the channels fill their vectors, and sums and weights are used enough to be worth transposing."""
    view, lanes = view_of(kernel), INSTRUCTION_SETS[spec.arch].lanes
    if not Patches(view).sums_pixels and view.n < LEAST_PIXELS:
        return False
    return view.m >= LEAST_LANES_USED * round_up(view.m, lanes) and view.k >= 2 * lanes


def _widths(view: Contraction, panel: int) -> list[int]:
    """Those that cut the channels evenly into panels."""
    panels = ceil_div(view.m, panel)
    return sorted({ceil_div(panels, cuts) * panel for cuts in range(1, panels + 1)})


def default(kernel: Kernel, spec: DeviceSpec) -> Settings:
    view, isa = view_of(kernel), INSTRUCTION_SETS[spec.arch]
    panel, patches, w = panel_vectors(isa) * isa.lanes, Patches(view), LaneWriter(isa)
    depth = min(PANEL // panel, BLOCK)
    run, terms = view.n if patches.sums_pixels else math.prod(patches.pixels[1:]), min(depth, view.k)

    def cost(settings: Settings) -> float:
        """For each term, on the busiest thread."""
        places = Axis(w, view.n, run, settings.places)
        tasks = view.batch * places.blocks * ceil_div(view.m, settings.channels)
        staging = STAGE_COST * patches.room(places.size, terms, isa.lanes) / terms
        task = settings.channels * (places.size + TRANSPOSE_COST) + staging
        return task * (ceil_div(tasks, spec.cores) + UNEVEN)

    found = []
    for width in _widths(view, panel):
        fewest = ceil_div(view.n, min(max(SUMS // width, isa.lanes), MOST_PLACES))
        heights = {round_up(ceil_div(view.n, fewest + more), isa.lanes) for more in range(2 * spec.cores)}
        found += [Settings(height, width, depth) for height in sorted(heights)]
    return min(found, key=cost)


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[Settings]:
    view, isa = view_of(kernel), INSTRUCTION_SETS[spec.arch]
    heights = {round_up(ceil_div(view.n, ceil_div(view.n, most)), isa.lanes) for most in _HEIGHTS}
    depths = {round_up(ceil_div(view.k, ceil_div(view.k, most)), isa.lanes) for most in _DEPTHS}
    widths = _widths(view, panel_vectors(isa) * isa.lanes)
    found = itertools.starmap(Settings, itertools.product(sorted(heights), widths, sorted(depths)))
    usual = default(kernel, spec)
    return nearest_first(usual, [usual, *(s for s in found if s.places * s.channels <= 4 * SUMS)])
