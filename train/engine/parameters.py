"""A parameter on the device, which several Sessions may share."""

import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...backends.runtime import Memory
from ...ir.types import TensorType

if TYPE_CHECKING:
    from .state import State


@dataclass(eq=False)
class Parameter:
    """Sessions that share a parameter hold the same one of these.

    `copies` has its half copies, by type, and `copiers` the States that read one. It is `edited` from
    when it is set until the ranks have compared their values.
    """

    memory: Memory
    type: TensorType
    is_set: bool = False
    edited: bool = False
    holds_average: bool = False
    copies: dict[str, Memory] = field(default_factory=dict)
    copiers: "weakref.WeakSet[State]" = field(default_factory=weakref.WeakSet)

    def changed(self, except_copy: str | None = None) -> None:
        """Notes that its half copies are out of date, but for the one of that type."""
        for state in self.copiers:
            state.copies_stale |= state.schema.precision.dtype != except_copy
