"""Chooses the kernels of a deep program on a few of its layers, and stamps one layer's on those left out.

Finding the layers is guesswork. So each stamped kernel is checked against the whole program, and if they
do not make it up exactly, the caller solves the whole.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ...ir.ops import Kind
from ...ir.program import Value
from .choices import Step
from .facts import EDGES, Description
from .groups import Kernels, Steps
from .repeats import Layers, Wiring, find_layers, seeds, wiring_of
from .survey import Survey

MARGIN = 1  # alike layers that stay on each side of the one that is stamped
LEAST_LEFT_OUT = 1500  # values; fewer are solved sooner than the layers are found
LEAST_SHARE = 1 / 3  # of the values, since the time is lost where the stamps do not fit


class Shortened:
    """`described` lacks `count` layers after the layer `last`, and its later ones have moved up."""

    def __init__(self, whole: Description, wiring: Wiring, layers: Layers) -> None:
        self._whole, self._wiring, self._layers = whole, wiring, layers
        self._last, self._count = layers.alike.start + MARGIN, len(layers.alike) - 2 * MARGIN - 1
        left_out = range(self._last + 1, self._last + 1 + self._count)
        gone = {t for t, (_, layer) in layers.places.items() if layer in left_out}
        self._kept = [t for t in range(len(whole.values)) if t not in gone]
        self._number = {t: n for n, t in enumerate(self._kept)}
        self.described = Description(maps=whole.maps, accesses=whole.accesses)

    def describe(self) -> bool:
        """Says whether it is a program, and short enough to be worth it."""
        whole, short, number = self._whole, self.described, self._number
        if len(whole.values) - len(number) < max(LEAST_LEFT_OUT, LEAST_SHARE * len(whole.values)):
            return False
        short.values = [whole.values[t] for t in self._kept]
        short.stages = [whole.stages[t] for t in self._kept]
        short.number = {value: n for n, value in enumerate(short.values) if value}
        own: list[tuple[Any, ...]]
        for relation, rows in whole.facts.items():
            if relation == "same-call":
                own = [(self._source(t, first), number[t]) for first, t in rows if t in number]
            else:
                own = [(number[row[0]], *row[1:]) for row in rows if row[0] in number]
            if relation in EDGES:
                own = [(n, p, self._source(self._kept[n], a), *rest) for n, p, a, *rest in own]
            elif relation == "home":
                own = [(n, self._source(self._kept[n], home) if home >= 0 else home) for n, home in own]
            elif relation == "reach":
                own = [(n, n + last - self._kept[n]) for n, last in own]
            short.facts[relation] = own
        edges = [(row[0], row[2]) for relation in EDGES for row in short.facts[relation]]
        edges += [(n, first) for first, n in short.facts["same-call"]]
        return all(a < n for n, a in edges) and all(home <= n for n, home in short.facts["home"])

    def _source(self, user: int, t: int) -> int:
        """The number of what stands for `t` across the gap. If nothing does, it comes after every user."""
        places = self._layers.places
        if t not in self._number and user in places:
            role, layer = places[t]
            across = layer + self._count if places[user][1] <= self._last else layer - self._count
            t = self._layers.values.get((role, across), t)
        return self._number.get(t, len(self._kept))

    def stamped(self, kernels: Kernels, results: Collection[int]) -> Kernels | None:
        """The whole program's kernels, from those of `described`."""
        for offset in sorted(range(-MARGIN, MARGIN + 1), key=abs):
            made = dict(self._stamps(kernels, self._last + offset))
            if self._are_whole(made, results):
                return made
        return None

    def _stamps(self, kernels: Kernels, model: int) -> Iterator[tuple[int, Steps]]:
        """Those of the layer `model` are repeated. A kernel that does not fit its place is left out."""
        places, values = self._layers.places, self._layers.values
        for k, steps in kernels.items():
            own = {n: self._kept[n] for n in (k, *[step.value for _, step in steps])}
            spots = {n: self._short_place(t) for n, t in own.items() if t in places}
            if k in spots:
                layer = spots[k][1]
                shifts = range(self._count * (layer > model), self._count * (layer >= model) + 1)
                moves = [{n: values.get((r, at + by), -1) for n, (r, at) in spots.items()} for by in shifts]
            else:
                moves = [{}]
            for moved in moves:
                if self._fits(steps, own, whole := own | moved):
                    t = whole[k]
                    yield t, [(e, Step(x.action, t, whole[x.value], x.operands)) for e, x in steps]

    def _short_place(self, t: int) -> tuple[int, int]:
        role, layer = self._layers.places[t]
        return role, layer - self._count * (layer > self._last)

    def _fits(self, steps: Steps, own: Mapping[int, int], whole: Mapping[int, int]) -> bool:
        """Whether the steps, on the values `whole`, compute each of those from its true operands."""
        kinds, operands = self._wiring
        if any(t < 0 or kinds[t] != kinds[own[n]] for n, t in whole.items()):
            return False
        held = {eclass: whole[step.value] for eclass, step in steps}
        for _, (action, _, n, given) in steps:
            if action == "Beside":
                if held[given[0]] != operands[whole[n]][-1]:
                    return False
            elif (
                action not in ("Load", "Store")
                and [held[e] for e in given] != operands[whole[n]][: len(given)]
            ):
                return False
        return True

    def _are_whole(self, kernels: Kernels, results: Collection[int]) -> bool:
        """Whether just what is needed is stored, once, and before it is loaded."""
        values, stored, needed = self._whole.values, set[int](), set(results)
        for k in sorted(kernels):
            loads = (step.value for _, step in kernels[k] if step.action == "Load")
            computed = [t for t in loads if (value := values[t]) and value.kind is not Kind.LEAF]
            stores = [step.value for _, step in kernels[k] if step.action == "Store"]
            if not stored.issuperset(computed) or not stored.isdisjoint(stores):
                return False
            needed.update(computed)
            stored.update(stores)
        return stored == needed


def shortened(described: Description, found: Survey, results: Collection[Value]) -> Shortened | None:
    wiring = None
    for seed in seeds(described) if len(described.values) > LEAST_LEFT_OUT else ():
        wiring = wiring or wiring_of(described, [results, found.scalars])
        if (short := Shortened(described, wiring, find_layers(wiring, seed))).describe():
            return short
    return None
