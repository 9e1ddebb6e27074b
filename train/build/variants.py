"""Other ways to compile one step, for where the cost model may have misjudged the device."""

import dataclasses
from typing import NamedTuple

from ...ir.device import DeviceSpec
from ...passes.context import PassContext

DEFAULT = "default"


class _Variant(NamedTuple):
    launch_price: float = 1.0
    without: tuple[str, ...] = ()
    branches: bool = True
    tile_sums: bool = True

    def suits(self, spec: DeviceSpec) -> bool:
        return (self.branches or spec.branches) and (self.tile_sums or spec.has_blocks)


VARIANTS = {
    DEFAULT: _Variant(),
    "dear launches": _Variant(launch_price=3.0),
    "no tile sums": _Variant(tile_sums=False),
    "no branches": _Variant(branches=False),
    "cheap launches": _Variant(launch_price=1 / 3),
    "no rewrite": _Variant(without=("rewrite",)),
    "no join": _Variant(without=("join",)),
}


def variants_for(spec: DeviceSpec) -> list[str]:
    return [name for name, variant in VARIANTS.items() if variant.suits(spec)]


def apply_variant(name: str, context: PassContext) -> None:
    variant, spec = VARIANTS[name], context.spec
    context.spec = dataclasses.replace(
        spec, launch_us=spec.launch_us * variant.launch_price, branches=spec.branches and variant.branches
    )
    context.disabled = tuple(sorted({*context.disabled, *variant.without}))
    context.tile_sums = variant.tile_sums
