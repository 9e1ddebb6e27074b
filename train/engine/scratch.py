"""The scratch memory that the plans of one Engine share. They run in one queue, so never at once."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable

from ...backends.runtime import Device, Memory
from ...ir.plan import ExecutionPlan


class Scratch:
    """Each block is as large as its largest user needs, and lasts as long as a plan is bound to it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._blocks: weakref.WeakValueDictionary[Hashable, Memory] = weakref.WeakValueDictionary()

    def arenas(self, plan: ExecutionPlan, vacate: Callable[[Memory], None]) -> list[Memory]:
        """`vacate` lets go of a block that is too small, so that it is free before a larger one is made."""
        needs = dict(zip(_keys(plan), plan.arenas, strict=True))
        blocks = {key: block for key, block in self._blocks.items() if key in needs}
        for key, nbytes in needs.items():
            if key in blocks and blocks[key].nbytes < nbytes:
                vacate(blocks.pop(key))
            if key not in blocks:
                blocks[key] = self._blocks[key] = self._device.allocate(nbytes)
        return [blocks[key] for key in needs]


def _keys(plan: ExecutionPlan) -> list[Hashable]:
    """Arenas with equal keys can be the same memory."""
    constants = plan.constant_arenas
    # An exchange sends a whole arena, with the zeros between its tensors.
    exchanged = defaultdict(list)
    for dispatch in plan.dispatches:
        for n in dispatch.operands if dispatch.collective else ():
            exchanged[plan.buffers[n].arena].append((plan.buffers[n].offset, plan.buffers[n].type))
    keys: list[Hashable] = []
    counts: defaultdict[Hashable, int] = defaultdict(int)
    for arena in range(len(plan.arenas)):
        kind = object() if arena in constants else tuple(exchanged[arena])
        keys.append((kind, counts[kind]))
        counts[kind] += 1
    return keys
