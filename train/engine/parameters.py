"""A parameter on the device, which several Sessions may share."""

import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from ...backends.runtime import Device, Memory
from ...ir.state.packed import Packed
from ...ir.types import TensorType
from .arrays import from_bytes

if TYPE_CHECKING:
    from .state import State


@dataclass(eq=False)
class Parameter:
    """Sessions that share a parameter hold the same one of these.

    `type` is the graph's, though with a `storage` the memory holds it in fewer bits.
    `copies` has its half copies, by type, and `copiers` the States that read one. It is `edited` from
    when it is set until the ranks have compared their values. `checksum` is remembered until it changes.
    """

    memory: Memory
    type: TensorType
    storage: str | None = None
    is_set: bool = False
    edited: bool = False
    holds_average: bool = False
    checksum: int | None = None
    copies: dict[str, Memory] = field(default_factory=dict)
    copiers: "weakref.WeakSet[State]" = field(default_factory=weakref.WeakSet)

    def read(self, device: Device) -> np.ndarray | Packed:
        """As it is held."""
        raw = device.read(self.memory)
        return (
            Packed.from_bytes(raw, self.type.shape, self.storage)
            if self.storage
            else from_bytes(raw, self.type)
        )

    def changed(self, except_copy: str | None = None) -> None:
        """Notes that its half copies are out of date, but for the one of that type."""
        self.checksum = None
        for state in self.copiers:
            state.copies_stale |= state.schema.precision.dtype != except_copy
